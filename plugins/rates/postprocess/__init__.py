"""Meets rate constraints on the scores of a model that is already fitted."""
