"""Nodes that a user states as an objective and constraints."""
