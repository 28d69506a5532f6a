"""Families of problems with closed forms, whose answers have entries from 1e-14 to 1e6."""

from typing import NamedTuple

import cvxpy as cp
import numpy as np
from scipy import special

from karush import nodes, ops

SIZE = 4
EYE = np.eye(SIZE)


class Family(NamedTuple):
    node: object
    x: np.ndarray
    value: np.ndarray
    derivative: np.ndarray
    sensitivity: np.ndarray
    """The size of a natural change in each input, by which the columns of a Jacobian are compared."""


def declare(objective, start=ops.ones_like, **methods):
    methods = {"objective": objective, "start": start, **methods}
    return type("Own", (nodes.DeclarativeNode,), {k: staticmethod(v) for k, v in methods.items()})(on_failure="mask")


def convex(objective, constraints=lambda u: [], **attributes):
    x, u = cp.Parameter(SIZE, **attributes), cp.Variable(SIZE)
    return nodes.Convex(cp.Problem(cp.Minimize(objective(x, u)), constraints(u)), [x], [u], on_failure="mask")


def spanning(random, samples, most=6):
    """Half of the samples span the whole range, and the others a random part of it."""
    ends = np.sort(random.uniform(-14, most, (samples, 2)), axis=1)
    ends[::2] = -14, most
    return 10 ** random.uniform(ends[:, :1], ends[:, 1:], (samples, SIZE))


def diagonal(x):
    return x[..., None] * EYE


def uniform(x):
    return ops.ones_like(x) / SIZE


def sums_to_one(x, u):
    return ops.sum(u) - 1


def entropy(x, u):
    return ops.sum(u * ops.log(u) - x * u)


def cross_entropy(x, u):
    return -ops.sum(x * ops.log(u))


def softmax(node, random, samples):
    x = np.log(spanning(random, samples, 0))
    u = special.softmax(x, -1)
    others = u @ (1 - EYE)  # 1 - u would lose the digits that are under test.
    return Family(node, x, u, np.where(EYE, diagonal(u * others), -u[..., None] * u[:, None]), np.ones_like(x))


def normalization(node, random, samples):
    x = spanning(random, samples)
    x = np.maximum(x, 1e-14 * x.max(1, keepdims=True))
    total = x.sum(1, keepdims=True)
    derivative = np.where(EYE, diagonal(x @ (1 - EYE)), -x[..., None]) / total[..., None] ** 2
    return Family(node, x, x / total, derivative, x)


def exponential(node, random, samples):
    u = spanning(random, samples)
    return Family(node, np.log(u) + 1, u, diagonal(u), np.ones_like(u))


def power(exponent):
    def make(node, random, samples):
        u = spanning(random, samples)
        x = u ** (1 / exponent)
        return Family(node, x, u, diagonal(exponent * u / x), x)

    return make


def positive_part(node, random, samples):
    x = spanning(random, samples) * random.choice([1, 1, -1], (samples, SIZE))
    return Family(node, x, np.maximum(x, 0), diagonal(1.0 * (x > 0)), np.abs(x))


def ball(node, random, samples):
    x = spanning(random, samples) * random.choice([1, -1], (samples, SIZE))
    radius = np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1)
    u = x / radius
    tangent = np.where(EYE, diagonal(u**2 @ (1 - EYE)), -u[..., None] * u[:, None])
    return Family(node, x, u, np.where(radius[..., None] > 1, tangent, EYE) / radius[..., None], np.abs(x))


class Projection:
    """The QP that projects x onto u >= 0."""

    def solve(self, x):
        return nodes.QP(on_failure="mask").solve(EYE, -x, -EYE, np.zeros(SIZE))

    def jacobian(self, x):
        return -nodes.QP(on_failure="mask").jacobian(EYE, -x, -EYE, np.zeros(SIZE), argument="q")


def distance(x, u):
    return ops.sum((u - x) ** 2)


def nonnegative(x):
    return 0, None


FAMILIES = {
    "softmax": (softmax, lambda: declare(entropy, uniform, equalities=sums_to_one)),
    "softmax with bounds": (softmax, lambda: declare(entropy, uniform, equalities=sums_to_one, bounds=nonnegative)),
    "softmax with a repeated equality": (
        softmax,
        lambda: declare(entropy, uniform, equalities=lambda x, u: [sums_to_one(x, u), 3 * sums_to_one(x, u)]),
    ),
    "kl": (normalization, lambda: declare(cross_entropy, uniform, equalities=sums_to_one)),
    "kl with a budget": (
        normalization,
        lambda: declare(cross_entropy, uniform, inequalities=sums_to_one, bounds=nonnegative),
    ),
    "exponential": (exponential, lambda: declare(entropy)),
    "reciprocal": (power(-1), lambda: declare(lambda x, u: ops.sum(x * u - ops.log(u)))),
    "cube root": (power(1 / 3), lambda: declare(lambda x, u: ops.sum(u**4 / 4 - x * u))),
    "square root": (power(1 / 2), lambda: declare(lambda x, u: 0 * ops.sum(u), equalities=lambda x, u: u**2 - x)),
    "positive part": (positive_part, lambda: declare(distance, bounds=nonnegative)),
    "ball": (ball, lambda: declare(distance, ops.zeros_like, inequalities=lambda x, u: ops.sum(u**2) - 1)),
    "positive part, QP": (positive_part, Projection),
    "positive part, Convex": (positive_part, lambda: convex(lambda x, u: cp.sum_squares(u - x), lambda u: [u >= 0])),
    "ball, Convex": (ball, lambda: convex(lambda x, u: cp.sum_squares(u - x), lambda u: [cp.norm(u) <= 1])),
    "softmax, Convex": (
        softmax,
        lambda: convex(lambda x, u: -x @ u - cp.sum(cp.entr(u)), lambda u: [cp.sum(u) == 1]),
    ),
    "kl, Convex": (
        normalization,
        lambda: convex(lambda x, u: -x @ cp.log(u), lambda u: [cp.sum(u) == 1], nonneg=True),
    ),
    "exponential, Convex": (exponential, lambda: convex(lambda x, u: -x @ u - cp.sum(cp.entr(u)))),
    "reciprocal, Convex": (power(-1), lambda: convex(lambda x, u: x @ u - cp.sum(cp.log(u)))),
}


def errors(name, seed, samples):
    """The `Solution`, and each sample's worst error in the value or the Jacobian, against each entry's own size."""
    draw, make = FAMILIES[name]
    case = draw(make(), np.random.default_rng(seed), samples)
    solution = case.node.solve(case.x)
    sizes = np.abs(case.value) + np.where(case.value == 0, np.abs(case.x), 0)
    in_value = np.abs(solution.value - case.value) / sizes
    in_jacobian = np.abs(case.node.jacobian(case.x) - case.derivative) * case.sensitivity[:, None] / sizes[..., None]
    return solution, np.maximum(in_value.max(1), in_jacobian.max((1, 2)))
