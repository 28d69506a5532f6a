"""Bijectors, and the density model for tables that is built of them."""
