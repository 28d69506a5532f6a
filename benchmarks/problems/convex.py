"""Problems for `Convex`, each with a way to draw the values of its parameters."""

from collections.abc import Callable
from typing import NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse


class Case(NamedTuple):
    problem: cp.Problem
    parameters: list[cp.Parameter]
    variable: cp.Variable
    draw: Callable[[np.random.Generator, int], list[np.ndarray]]
    """From a generator and a batch size to the parameters' values."""


def portfolio(assets):
    """Long only, with a factor model of risk. The expected returns are predicted."""
    fixed = np.random.default_rng(0)
    loadings = fixed.normal(0, 0.1, (assets, max(assets // 25, 5)))
    specific_risk = fixed.uniform(0.1, 0.3, assets)
    returns = cp.Parameter(assets)
    weights = cp.Variable(assets)
    risk = cp.sum_squares(loadings.T @ weights) + cp.sum_squares(cp.multiply(specific_risk, weights))
    problem = cp.Problem(cp.Maximize(returns @ weights - 2 * risk), [cp.sum(weights) == 1, weights >= 0])
    return Case(problem, [returns], weights, lambda random, samples: [random.normal(0, 0.02, (samples, assets))])


def mpc(horizon, states=8, inputs=3):
    """Linear dynamics, with limits on the states and the controls. The first state is given."""
    fixed = np.random.default_rng(0)
    dynamics = np.eye(states) + 0.1 * fixed.normal(size=(states, states))
    dynamics /= np.abs(np.linalg.eigvals(dynamics)).max()
    gains = fixed.normal(0, 0.3, (states, inputs))
    first = cp.Parameter(states)
    x = cp.Variable((states, horizon + 1))
    u = cp.Variable((inputs, horizon))
    constraints = [x[:, 0] == first, x[:, 1:] == dynamics @ x[:, :-1] + gains @ u, u <= 0.5, u >= -0.5, x <= 8, x >= -8]
    problem = cp.Problem(cp.Minimize(cp.sum_squares(x) + 0.1 * cp.sum_squares(u)), constraints)
    return Case(problem, [first], u, lambda random, samples: [random.normal(size=(samples, states))])


def total_variation(points):
    """Denoise a signal that is constant in pieces. The weight is shared by the batch."""
    signal = cp.Parameter(points)
    weight = cp.Parameter(nonneg=True)
    u = cp.Variable(points)

    def draw(random, samples):
        jumps = random.normal(size=(samples, points)) * (random.random((samples, points)) < 0.02)
        return [jumps.cumsum(axis=1) + random.normal(0, 0.3, (samples, points)), np.array(0.7)]

    problem = cp.Problem(cp.Minimize(cp.sum_squares(u - signal) / 2 + weight * cp.norm1(cp.diff(u))))
    return Case(problem, [signal, weight], u, draw)


def power_flow(buses):
    """DC optimal power flow on a synthetic grid: a ring, with half as many short chords. The demand is given."""
    fixed = np.random.default_rng(0)
    chords = fixed.choice(buses, buses // 2, replace=False)
    starts = np.concatenate([np.arange(buses), chords])
    ends = np.concatenate([np.arange(buses) + 1, chords + fixed.integers(2, 12, len(chords))]) % buses
    buses_of = sparse.eye_array(buses, format="csr")
    incidence = buses_of[starts] - buses_of[ends]
    plants = buses_of[:, ::3]
    count = plants.shape[1]
    demand = cp.Parameter(buses)
    output = cp.Variable(count)
    angles = cp.Variable(buses)
    flows = cp.multiply(fixed.uniform(5, 20, len(starts)), incidence @ angles)
    cost = fixed.uniform(0.5, 2, count) @ cp.square(output) + fixed.uniform(1, 5, count) @ output
    balance = plants @ output - demand == incidence.T @ flows
    constraints = [balance, angles[0] == 0, flows <= 0.8, flows >= -0.8, output >= 0, output <= 2.5]
    problem = cp.Problem(cp.Minimize(cost), constraints)
    return Case(problem, [demand], output, lambda random, samples: [random.uniform(0.2, 0.5, (samples, buses))])


def safety_filter():
    """The control nearest to a proposed one that meets a barrier condition and the actuators' limits."""
    proposed = cp.Parameter(2)
    normal = cp.Parameter(2)
    margin = cp.Parameter()
    u = cp.Variable(2)

    def draw(random, samples):
        return [random.normal(size=(samples, 2)), random.normal(size=(samples, 2)), random.uniform(0, 1, samples)]

    problem = cp.Problem(cp.Minimize(cp.sum_squares(u - proposed)), [normal @ u <= margin, u <= 1, u >= -1])
    return Case(problem, [proposed, normal, margin], u, draw)


def dense_qp(size):
    """OptNet's layer, in which all data differ between samples."""
    root = cp.Parameter((size, size))
    linear = cp.Parameter(size)
    matrix = cp.Parameter((size // 2, size))
    limits = cp.Parameter(size // 2)
    u = cp.Variable(size)

    def draw(random, samples):
        roots = np.eye(size) + random.normal(0, 0.3 / size**0.5, (samples, size, size))
        others = [random.normal(size=(samples, *parameter.shape)) for parameter in (linear, matrix)]
        return [roots, *others, random.uniform(0, 1, (samples, size // 2))]

    problem = cp.Problem(cp.Minimize(cp.sum_squares(root @ u) / 2 + linear @ u), [matrix @ u <= limits])
    return Case(problem, [root, linear, matrix, limits], u, draw)


def limited_multi_label(size):
    """Amos, Koltun and Kolter (2019): a soft choice of a tenth of the labels."""
    scores = cp.Parameter(size)
    u = cp.Variable(size)
    entropy = cp.sum(cp.entr(u) + cp.entr(1 - u))
    problem = cp.Problem(cp.Maximize(scores @ u + entropy), [cp.sum(u) == size // 10])
    return Case(problem, [scores], u, lambda random, samples: [random.normal(size=(samples, size))])


def logistic_regression(rows, columns):
    """With a ridge, and differentiated in the features."""
    labels = np.random.default_rng(0).integers(2, size=rows)
    features = cp.Parameter((rows, columns))
    weights = cp.Variable(columns)
    scores = features @ weights
    loss = cp.sum(cp.logistic(scores) - cp.multiply(labels, scores)) / rows
    problem = cp.Problem(cp.Minimize(loss + 0.1 * cp.sum_squares(weights)))
    return Case(problem, [features], weights, lambda random, samples: [random.normal(size=(samples, rows, columns))])


def nearest_correlation(side):
    target = cp.Parameter((side, side))
    matrix = cp.Variable((side, side), symmetric=True)

    def draw(random, samples):
        entries = random.uniform(-1, 1, (samples, side, side))
        return [(entries + entries.mT) / 2]

    problem = cp.Problem(cp.Minimize(cp.sum_squares(matrix - target)), [matrix >> 0, cp.diag(matrix) == 1])
    return Case(problem, [target], matrix, draw)


def robust_regression(size):
    matrix = cp.Parameter((2 * size, size))
    target = cp.Parameter(2 * size)
    u = cp.Variable(size)

    def draw(random, samples):
        return [random.normal(size=(samples, *parameter.shape)) for parameter in (matrix, target)]

    problem = cp.Problem(cp.Minimize(cp.norm(matrix @ u - target)), [cp.norm(u) <= 0.5, u >= 0])
    return Case(problem, [matrix, target], u, draw)
