"""Verdicts on some rows, and certificates for the population."""
