"""Models for tables that fit themselves and need no framework: boosted trees, and a linear model."""
