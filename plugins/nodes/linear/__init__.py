"""Linear and integer programs, and the losses that let a model learn through them."""
