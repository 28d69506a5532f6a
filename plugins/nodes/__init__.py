"""Optimisation problems as differentiable layers."""
