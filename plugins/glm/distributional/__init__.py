"""Families for distributional regression, in which the spread and the shape of the label depend on the row too.

The first linear predictor sets the mean through the link, as in any GLM. The second is the logarithm of a factor on
the spread, and any others set the shape. See Rigby and Stasinopoulos, "Generalized additive models for location,
scale and shape" (2005).
"""
