"""Normalizing flows.

`bijectors` has the invertible layers, `kernels` their compiled form for the CPU, and `tabular` the density model for
tables that is built of them.
"""
