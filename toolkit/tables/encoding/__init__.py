"""The table encoder: what it learns of each column at the fit, and the numbers that it makes for a model."""
