"""The rate language: rates, objectives and constraints, in Python or as text."""
