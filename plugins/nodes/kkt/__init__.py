"""Verifies a solve by its optimality conditions, and falls back on another solver where it fails."""
