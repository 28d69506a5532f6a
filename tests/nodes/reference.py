"""Nodes with known answers, and helpers that the node tests share."""

import numpy as np

from karush import nodes, ops


class MinKL(nodes.DeclarativeNode):
    def objective(self, x, u):
        return -ops.sum(x * ops.log(u))

    def equalities(self, x, u):
        return ops.sum(u) - 1

    def start(self, x):
        return ops.ones_like(x) / x.shape[0]


class Circle(nodes.DeclarativeNode):
    def objective(self, x, u):
        return ops.sum(x * u**2)

    def equalities(self, x, u):
        return [u[0] ** 2 + u[1] ** 2 - 1, ops.sum(u)]

    def start(self, x):
        return np.array([1, 3**0.5, -(3**0.5) - 1]) / 2


class OrderedCircle(Circle):
    def inequalities(self, x, u):
        return u[0] - u[1]


def kl_answer(x):
    total = x.sum(-1, keepdims=True)
    return x / total, (np.eye(x.shape[-1]) - (x / total)[..., None]) / total[..., None]


def circle_answer(x):
    """The value with u1 <= u2 and its Jacobian, from the perturbation of an eigenvector."""
    values, vectors = np.linalg.eigh([[x[0] + x[2], x[2]], [x[2], x[1] + x[2]]])
    low, high = vectors.T
    low = low if low[0] <= low[1] else -low
    changes = np.array([np.diag([1, 0]), np.diag([0, 1]), np.ones((2, 2))])
    lift = np.array([[1, 0], [0, 1], [-1, -1]])
    return lift @ low, lift @ np.outer(high, high @ changes @ low / (values[0] - values[1]))


def differences(function, x, step=1e-6):
    """The Jacobian by central differences, with the axes of the value first."""
    steps = step * np.eye(x.size).reshape(-1, *x.shape)
    columns = np.stack([(function(x + each) - function(x - each)) / (2 * step) for each in steps], axis=-1)
    return columns.reshape((*columns.shape[:-1], *x.shape))


def pull(backend, function, inputs, weights):
    """The gradients of sum(weights * function(*inputs)), in NumPy."""
    tensors = [backend.variable(np.asarray(x)) for x in inputs]
    _, gradients = backend.gradients(lambda: ops.sum(ops.multiply(function(*tensors), weights)), tensors)
    return [ops.to_numpy(gradient) for gradient in gradients]
