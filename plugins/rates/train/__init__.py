"""Trains a differentiable model under rate constraints."""
