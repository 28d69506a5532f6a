"""Compiling kernels with Numba: their cache, vector types and threads."""
