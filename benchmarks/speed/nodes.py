"""Small nodes beside their peers, forward and backward. The peers run on torch or NumPy: none serves TensorFlow."""

from contextlib import nullcontext
from functools import partial

import numpy as np

from benchmarks.harness import race
from benchmarks.problems.nodes import MinKL, cvxpy_layer, planted_qps, training_step
from karush import nodes, ops


def _compare(run, case, node, arrays, weights, peer_name, peer, exact, **options):
    """`exact` has the right value and, if known, the right gradient in the first input."""

    def describe_errors(result):
        errors = [
            np.abs(ops.to_numpy(found) - right).max() / np.abs(right).max()
            for found, right in zip(result, exact, strict=False)
        ]
        return ", ".join(f"{name} {error:.0e}" for name, error in zip(("value", "gradient"), errors, strict=False))

    ours = training_step(run.backend, node, [arrays], weights, run.device)
    return race(case, ours, peer_name, peer, accuracy=describe_errors, **options)


def _peer_step(run, layer, arrays, weights):
    return training_step("torch", layer, [arrays], weights, run.device)


def _moreau_step(arrays, weights):
    """Its active-set solver, which is its fastest here."""
    import moreau

    hessian, linear, matrix, limits = arrays
    samples, size = linear.shape
    pattern = np.arange(size + 1) * size, np.tile(np.arange(size), size)
    settings = moreau.Settings(batch_size=samples, enable_grad=True, device="cpu", solver="active_set")
    solver = moreau.CompiledSolver(size, size, *pattern, *pattern, moreau.Cones(num_nonneg_cones=size), settings)

    def step():
        solver.setup(hessian.reshape(samples, -1), matrix.reshape(samples, -1))
        value = solver.solve(linear, limits).x
        solver.backward(weights)
        return [value]

    return step


def dense_qps(run):
    random = np.random.default_rng(0)
    for samples, size, tuned in ((128, 10, True), (128, 50, True), (128, 100, True), (48, 24, False)):
        arrays, minimiser = planted_qps(random, samples, size)
        weights = random.normal(size=minimiser.shape)
        peer = _moreau_step(arrays, weights)
        options = {"calls": 1 + 2000 // size**2, "tuned": tuned}
        yield _compare(
            run,
            f"{samples} QPs of {size} variables",
            nodes.QP(),
            arrays,
            weights,
            "Moreau",
            peer,
            [minimiser],
            **options,
        )


def own_node(run):
    import cvxpy as cp

    random = np.random.default_rng(0)
    for samples, size, tuned in ((100, 5, True), (1000, 5, True), (250, 12, False)):
        parameter = cp.Parameter(size, nonneg=True)
        u = cp.Variable(size)
        layer = cvxpy_layer(cp.Problem(cp.Minimize(-parameter @ cp.log(u)), [cp.sum(u) == 1]), [parameter], u)
        x = random.uniform(0.1, 10, (samples, size))
        weights = random.normal(size=(samples, size))
        total = x.sum(1, keepdims=True)
        value = x / total
        gradient = (weights - (weights * value).sum(1, keepdims=True)) / total
        case = f"KL projection of {size} entries, batch {samples:,}"
        peer = _peer_step(run, layer, [x], weights)
        yield _compare(run, case, MinKL(), [x], weights, "cvxpylayers", peer, [value, gradient], calls=3, tuned=tuned)


def gallery(run):
    yield _sparsemax(run, 128, 100, tuned=True)
    yield _sparsemax(run, 400, 700, tuned=False)
    yield _transport(run, 32, 100, 0.1, tuned=True)
    yield _transport(run, 32, 100, 0.02, tuned=True)
    yield _transport(run, 12, 180, 0.05, tuned=False)


def _sparsemax(run, samples, size, tuned):
    import entmax

    x, weights = np.random.default_rng(0).normal(size=(2, samples, size))
    exact = [ops.to_numpy(each) for each in _peer_step(run, entmax.sparsemax, [x], weights)()]
    x = x.astype("float32")
    weights = weights.astype("float32")
    peer = _peer_step(run, entmax.sparsemax, [x], weights)
    case = f"Sparsemax, {samples} rows of {size}"
    return _compare(run, case, nodes.Sparsemax(), [x], weights, "entmax", peer, exact, calls=20, tuned=tuned)


def _transport(run, samples, size, regularization, tuned):
    import ot

    def sinkhorn(cost, tol=1e-9):
        # POT makes its first scaling on torch's default device.
        with nullcontext() if cost.is_cpu else cost.device:
            return ot.solve_batch(
                cost, regularization, method="sinkhorn", grad="autodiff", tol=tol, max_iter=10_000
            ).plan

    random = np.random.default_rng(0)
    sources, targets = random.random((2, samples, size, 2))
    cost = np.square(sources[:, :, None] - targets[:, None]).sum(-1)
    weights = random.normal(size=cost.shape)
    exact = [ops.to_numpy(x) for x in _peer_step(run, partial(sinkhorn, tol=1e-14), [cost], weights)()]
    peer = _peer_step(run, sinkhorn, [cost], weights)
    case = f"Optimal transport, {samples} of {size} points, regularisation {regularization}"
    node = nodes.OptimalTransport(regularization)
    return _compare(run, case, node, [cost], weights, "POT", peer, exact, rounds=5, tuned=tuned)
