"""The problems and the steps that the benchmarks of nodes share."""

import harness
import numpy as np

from karush import nodes, ops


class MinKL(nodes.DeclarativeNode):
    def objective(self, x, u):
        return -ops.sum(x * ops.log(u))

    def equalities(self, x, u):
        return ops.sum(u) - 1

    def start(self, x):
        return ops.ones_like(x) / x.shape[0]


def planted_qps(random, samples, size, rows=None):
    """Q, q, G and h, with about 0.4 * size active rows, and the minimiser."""
    rows = rows or size
    factors, matrix = random.normal(size=(samples, size, size)), random.normal(size=(samples, rows, size))
    hessian = factors @ factors.mT / size + 0.1 * np.eye(size)
    u, active = random.normal(size=(samples, size)), random.random((samples, rows)) < 0.4 * size / rows
    multipliers, slacks = random.uniform(0.1, 1, (2, samples, rows)) * [active, ~active]
    linear = -np.matvec(hessian, u) - np.vecmat(multipliers, matrix)
    return [hessian, linear, matrix, np.matvec(matrix, u) + slacks], u


def step_of(mode, function, arrays, weights=None):
    """A forward and a backward pass. The mode is "torch", "tensorflow", or "eager" for that without `tf.function`."""
    if mode == "torch":
        return _torch_step(function, arrays, weights)
    return _tensorflow_step(function, arrays, weights, eager=mode == "eager")


def _torch_step(function, arrays, weights):
    import torch

    inputs = [torch.tensor(x, requires_grad=True, device=harness.DEVICE) for x in arrays]
    weights = None if weights is None else torch.tensor(weights, device=harness.DEVICE)

    def step():
        value = function(*inputs)
        return value.detach(), *torch.autograd.grad(value, inputs, value.detach() if weights is None else weights)

    return step


def _tensorflow_step(function, arrays, weights, eager):
    import tensorflow as tf

    inputs, weights = [tf.constant(x) for x in arrays], None if weights is None else tf.constant(weights)

    def step(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            value = function(*inputs)
        return value, *tape.gradient(value, inputs, value if weights is None else weights)

    step = step if eager else tf.function(step)
    return lambda: step(*inputs)
