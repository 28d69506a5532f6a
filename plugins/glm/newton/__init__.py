"""Newton's method for the coefficients of a GLM: plain, with a lasso penalty, and under constraints."""
