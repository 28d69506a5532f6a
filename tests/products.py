"""Batched products of a matrix and a vector, which the lowest NumPy that Karush supports lacks."""

import numpy as np


def matvec(matrices, vectors):
    return (matrices @ np.asarray(vectors)[..., None])[..., 0]


def vecmat(vectors, matrices):
    return (np.asarray(vectors)[..., None, :] @ matrices)[..., 0, :]
