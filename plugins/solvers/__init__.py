"""Solvers for a `Problem`."""
