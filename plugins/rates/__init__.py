"""Classifiers trained under requirements on their rates."""
