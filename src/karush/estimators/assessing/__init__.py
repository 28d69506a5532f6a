"""Runs each kind of estimator on some rows, for what its report says of them."""
