"""The generated problems of flows and DIGLMs."""

import numpy as np

XOR_TRAINING_ROWS = 32_768
XOR_TEST_ROWS = 16_384


def normal_rows(count, features):
    return np.random.default_rng(0).normal(size=(count, features)).astype("float32")


def xor_rows(seed):
    """Training rows and labels, then test rows and labels. The label says whether the two signs differ."""
    points = np.random.default_rng(seed).uniform(-1, 1, (XOR_TRAINING_ROWS + XOR_TEST_ROWS, 2))
    x, test_x = np.split(points, [XOR_TRAINING_ROWS])
    y, test_y = np.split(points.prod(1) < 0, [XOR_TRAINING_ROWS])
    return x, y, test_x, test_y
