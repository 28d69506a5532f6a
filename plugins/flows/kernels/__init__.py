"""Compiled forward and backward passes for chains of bijectors on the CPU."""
