"""Solvers for the batches of problems that nodes pose."""
