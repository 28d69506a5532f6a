"""The problems and the steps that the benchmarks of nodes share."""

import itertools

import numpy as np

from karush import nodes, ops


class MinKL(nodes.DeclarativeNode):
    def objective(self, x, u):
        return -ops.sum(x * ops.log(u))

    def equalities(self, x, u):
        return ops.sum(u) - 1

    def start(self, x):
        return ops.ones_like(x) / x.shape[0]


class Pendulum(nodes.DeclarativeNode):
    """Holds a pendulum upright with a limited torque, from the given first state."""

    def __init__(self, horizon):
        super().__init__()
        self.horizon = horizon

    def objective(self, first, u):
        states, torques = u[:, :2], u[:, 2]
        return ops.sum(states**2) + 0.1 * ops.sum(torques**2)

    def equalities(self, first, u):
        angles, speeds, torques = u[:-1, 0], u[:-1, 1], u[:-1, 2]
        rates = ops.stack([speeds, 10 * ops.sin(angles) + 3 * torques], 1)
        return [u[0, :2] - first, u[1:, :2] - u[:-1, :2] - 0.05 * rates]

    def bounds(self, first):
        return np.array([-np.inf, -np.inf, -2]), np.array([np.inf, np.inf, 2])

    def start(self, first):
        return np.zeros((self.horizon + 1, 3))


def planted_qps(random, samples, size, rows=None):
    """Q, q, G and h, with about 0.4 * size active rows, and the minimiser."""
    rows = rows or size
    factors, matrix = random.normal(size=(samples, size, size)), random.normal(size=(samples, rows, size))
    hessian = factors @ factors.mT / size + 0.1 * np.eye(size)
    u, active = random.normal(size=(samples, size)), random.random((samples, rows)) < 0.4 * size / rows
    multipliers, slacks = random.uniform(0.1, 1, (2, samples, rows)) * [active, ~active]
    linear = -np.matvec(hessian, u) - np.vecmat(multipliers, matrix)
    return [hessian, linear, matrix, np.matvec(matrix, u) + slacks], u


def training_step(backend, layer, batches, weights=None, device="cpu"):
    """A function that makes a forward and a backward pass, and gives the value and each input's gradient.

    Args:
        batches: Lists of the layer's inputs. Each call takes the next list.
        weights: The gradient of the loss in the value. The default is the value itself.
    """
    make_step = _torch_step if backend == "torch" else _tensorflow_step
    step, to_tensor = make_step(layer, weights, device)
    inputs = itertools.cycle([[to_tensor(x) for x in batch] for batch in batches])

    def next_step():
        return step(*next(inputs))

    return next_step


def _torch_step(layer, weights, device):
    import torch

    weights = None if weights is None else torch.tensor(weights, device=device)

    def step(*inputs):
        value = layer(*inputs)
        return value.detach(), *torch.autograd.grad(value, inputs, value.detach() if weights is None else weights)

    return step, lambda x: torch.tensor(x, requires_grad=True, device=device)


def _tensorflow_step(layer, weights, device):
    import tensorflow as tf

    weights = None if weights is None else tf.constant(weights)

    @tf.function
    def step(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            value = layer(*inputs)
        return value, *tape.gradient(value, inputs, value if weights is None else weights)

    return step, tf.constant


def cvxpy_layer(problem, parameters, variable, **options):
    from cvxpylayers.torch import CvxpyLayer

    layer = CvxpyLayer(problem, parameters, [variable], **options)
    return lambda *inputs: layer(*inputs)[0]
