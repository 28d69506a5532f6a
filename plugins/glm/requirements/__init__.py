"""Requirements on a GLM: their text, and the constraints on the coefficients that they stand for."""
