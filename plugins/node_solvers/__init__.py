"""Solvers for the batches of small problems that nodes pose."""
