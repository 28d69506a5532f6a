"""`Convex` on problems that are too large for dense matrices, and its paths against each other."""

from functools import partial

import cvxpy as cp
import numpy as np
import pytest
import torch
from nodes.reference import differences, pull
from scipy import special

import karush as ks
from benchmarks.problems import convex as problems
from karush import nodes, ops
from karush.plugins.nodes.conic import epigraph, linear_systems, methods


def denoiser(points, **options):
    signal, weight, u = cp.Parameter(points), cp.Parameter(nonneg=True), cp.Variable(points)
    cost = (cp.sum(cp.square(u - signal)) + 2 * weight * cp.norm1(cp.diff(u))) / 2
    return nodes.Convex(cp.Problem(cp.Minimize(cost)), [signal, weight], [u], **options)


def test_total_variation_of_many_points_averages_its_cotangent_over_each_piece(backend):
    signal, cotangent = np.random.default_rng(0).normal(size=(2, 5000))
    node = denoiser(5000)
    u = node(signal, 2.0)
    jumps = np.abs(np.diff(u)) > 1e-10
    dual = np.cumsum(u - signal)
    assert np.abs(dual).max() < 2 + 1e-9
    np.testing.assert_allclose(dual[:-1][jumps], 2 * np.sign(np.diff(u))[jumps], atol=1e-9)
    pieces = np.concatenate([[0], jumps.cumsum()])
    means = np.bincount(pieces, cotangent) / np.bincount(pieces)
    np.testing.assert_allclose(pull(backend, lambda x: node(x, 2.0), [signal], cotangent)[0], means[pieces], atol=1e-9)


@pytest.mark.parametrize(
    "make_case",
    [
        partial(problems.portfolio, 100),
        partial(problems.mpc, 20),
        partial(problems.total_variation, 200),
        partial(problems.power_flow, 118),
        problems.safety_filter,
        partial(problems.dense_qp, 20),
    ],
    ids=["portfolio", "mpc", "total variation", "power flow", "safety filter", "dense"],
)
def test_the_benchmarked_problems_take_the_qp_path_and_match_differences(backend, make_case, monkeypatch):
    monkeypatch.setattr(methods, "solve_conic", None)
    random = np.random.default_rng(0)
    case = make_case()
    node = nodes.Convex(case.problem, case.parameters, [case.variable])
    inputs = case.draw(random, 2)
    weights = random.normal(size=(2, *case.variable.shape))
    directions = [random.normal(size=x.shape) for x in inputs]

    def loss(t):
        return np.sum(weights * node(*(x + t * d for x, d in zip(inputs, directions, strict=True))))

    slope = sum(map(np.vdot, pull(backend, node, inputs, weights), directions))
    assert slope == pytest.approx(differences(loss, np.array(0.0), 1e-7), rel=1e-6)
    for parameter, x in zip(case.parameters, inputs, strict=True):
        parameter.value = x[0] if x.ndim > parameter.ndim else x
    case.problem.solve("CLARABEL", tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
    np.testing.assert_allclose(node(*inputs)[0], case.variable.value, atol=1e-6)


def test_many_exponential_cones_give_the_softmax(backend):
    x, u = cp.Parameter(2000), cp.Variable(2000)
    node = nodes.Convex(cp.Problem(cp.Maximize(x @ u + cp.sum(cp.entr(u))), [cp.sum(u) == 1]), [x], [u])
    scores, cotangent = np.random.default_rng(0).normal(size=(2, 2000))
    exact = special.softmax(scores)
    np.testing.assert_allclose(node(scores), exact, rtol=1e-10)
    np.testing.assert_allclose(pull(backend, node, [scores], cotangent)[0], exact * (cotangent - exact @ cotangent))


def test_a_large_semidefinite_cone_clips_the_spectrum(backend, capfd):
    x, u = cp.Parameter((20, 20), symmetric=True), cp.Variable((20, 20), PSD=True)
    node = nodes.Convex(cp.Problem(cp.Minimize(cp.sum_squares(u - x))), [x], [u])
    matrix, cotangent, direction = np.random.default_rng(0).normal(size=(3, 20, 20))

    def clip(x):
        values, vectors = np.linalg.eigh((x + x.T) / 2)
        return vectors * np.maximum(values, 0) @ vectors.T

    np.testing.assert_allclose(node(matrix), clip(matrix), atol=1e-11)
    slope = differences(lambda t: np.sum(cotangent * clip(matrix + t * direction)), np.array(0.0))
    assert np.sum(pull(backend, node, [matrix], cotangent)[0] * direction) == pytest.approx(slope, abs=1e-6)
    assert not capfd.readouterr().out


def constrained_regression(curved, **options):
    """It has a doubled equality and a slack norm. A negative radius is infeasible, and a negative price unbounded."""
    matrix, radius, price = cp.Parameter((8, 5)), cp.Parameter(), cp.Parameter()
    u, extra = cp.Variable(5), cp.Variable(nonneg=True)
    ball = cp.norm(u) if curved else cp.norm1(u)
    constraints = [cp.sum(u) == 0.1, 2 * cp.sum(u) == 0.2, ball <= radius]
    problem = cp.Problem(cp.Minimize(cp.sum_squares(matrix @ u - 1) + price * extra), constraints)
    return nodes.Convex(problem, [matrix, radius, price], [u], on_failure="mask", **options)


@pytest.mark.parametrize("curved", [False, True])
def test_all_paths_agree_on_good_and_bad_samples(backend, curved, monkeypatch):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(6, 8, 5)), np.array([0.3, 0.4, 50, -1, 1, np.nan]), np.array([1.0, 1, 1, 1, -1, 1])
    weights, direction = random.normal(size=(6, 5)), random.normal(size=(6, 8, 5))

    def results(node):
        def gradient(matrix):
            return backend.vjp(lambda matrix: node(matrix, *inputs[1:]), [matrix], backend.tensor(weights))[0]

        solution = node.solve(*inputs)
        assert solution.ok[:3].all()
        assert solution.status[3:].tolist() == ["infeasible", "unbounded", "not_finite"]
        return solution.value, *pull(backend, node, inputs, weights), pull(backend, gradient, inputs[:1], direction)[0]

    default = results(constrained_regression(curved))
    inverted = results(constrained_regression(curved, solver="cvxpy"))
    monkeypatch.setattr(linear_systems, "MAX_DENSE_WIDTH", 0)
    factored = results(constrained_regression(curved, solver="cvxpy"))
    for other in (default, factored):
        for ours, expected, tolerance in zip(other, inverted, [1e-8] * 4 + [1e-6], strict=True):
            np.testing.assert_allclose(ours, expected, atol=tolerance)


def test_least_squares_keeps_its_digits_when_the_normal_equations_would_not():
    random = np.random.default_rng(0)
    left, right = np.linalg.qr(random.normal(size=(12, 4)))[0], np.linalg.qr(random.normal(size=(4, 4)))[0]
    features, exact = left * np.logspace(0, -5, 4) @ right, random.normal(size=4)
    target, u = cp.Parameter(12), cp.Variable(4)
    node = nodes.Convex(cp.Problem(cp.Minimize(cp.sum_squares(features @ u - target))), [target], [u])
    np.testing.assert_allclose(node(features @ exact), exact, atol=1e-9)


def test_the_detour_for_large_objectives_gives_the_same_program(monkeypatch):
    def solve():
        x, u = cp.Parameter(3), cp.Variable(3)
        limits = [u <= 0.4, cp.norm(u) <= 0.6]
        problem = cp.Problem(cp.Maximize(2 * (x @ u - cp.sum(cp.square(u - 1))) - cp.norm1(u) + 3), limits)
        duals = [limit.dual_variables[0] for limit in limits]
        solution = nodes.Convex(problem, [x], [u, *duals]).solve(np.array([5.0, -4, 0]))
        return np.concatenate([*solution.value, np.sort(solution.multipliers)], axis=None)

    plain = solve()
    monkeypatch.setattr(epigraph, "MAX_DENSE_TABLE", 0)
    np.testing.assert_allclose(solve(), plain, atol=1e-12)


def test_a_warm_start_spares_the_solver_and_a_bad_one_does_no_harm(backend, monkeypatch):
    signal = np.random.default_rng(0).normal(size=(2, 200))
    node = denoiser(200)
    previous = node.solve(signal, 1.0)
    nearby = signal * 1.0001
    expected = node(nearby, 1.0)
    for start in (np.zeros(200), np.full(200, np.nan), -1e6 * signal):
        np.testing.assert_allclose(node(nearby, 1.0, start=start), expected, atol=1e-12)
    with pytest.raises(ks.InputError, match="start must have the shapes"):
        node(nearby, 1.0, start=np.zeros(3))
    monkeypatch.setattr(type(ks.create("node_solver", "piqp")), "solve", lambda *_: pytest.fail("It solved afresh."))
    for start in (previous, previous.value):
        np.testing.assert_allclose(node(nearby, 1.0, start=start), expected, atol=1e-12)


def test_torch_takes_many_cotangents_through_factors_on_the_host():
    node = denoiser(20)
    signal = torch.tensor(np.random.default_rng(0).normal(size=(2, 20)))
    expected = differences(lambda x: node(x, 0.5), signal.numpy())
    vectorized = torch.autograd.functional.jacobian(lambda x: node(x, 0.5), signal, vectorize=True)
    for jacobian in (vectorized, torch.func.jacrev(lambda x: node(x, 0.5))(signal)):
        np.testing.assert_allclose(jacobian, expected, atol=1e-7)


def test_a_trace_that_runs_twice_before_its_backward_pass_has_both_gradients():
    tf = pytest.importorskip("tensorflow")
    node = denoiser(20)
    traced = tf.function(lambda x: tf.reduce_sum(node(x, 0.5) ** 3))
    signals = [tf.constant(x) for x in np.random.default_rng(0).normal(size=(2, 20))]
    with tf.GradientTape() as tape:
        tape.watch(signals)
        total = traced(signals[0]) + traced(signals[1])
    for signal, gradient in zip(signals, tape.gradient(total, signals), strict=True):
        expected = differences(lambda x: np.sum(node(x, 0.5) ** 3), ops.to_numpy(signal))
        np.testing.assert_allclose(gradient, expected, atol=1e-6)


def test_a_record_whose_terms_do_not_fit_is_refused():
    record = denoiser(4).to_record()
    record["form"]["rows"] = record["form"]["rows"] + 1
    with pytest.raises(ks.InputError, match="damaged"):
        nodes.Convex.from_record(record)


def test_a_point_of_size_1e12_is_projected_onto_the_unit_ball():
    x, u = cp.Parameter(3), cp.Variable(3)
    node = nodes.Convex(cp.Problem(cp.Minimize(cp.sum_squares(u - x)), [cp.norm(u) <= 1]), [x], [u])
    points = np.random.default_rng(0).normal(size=(4, 3)) * np.logspace(9, 12, 4)[:, None]
    radii = np.linalg.norm(points, axis=1, keepdims=True)
    exact = points / radii
    np.testing.assert_allclose(node(points), exact, atol=1e-13)
    tangents = np.eye(3) - exact[..., None] * exact[:, None]
    np.testing.assert_allclose(node.jacobian(points) * radii[..., None], tangents, atol=1e-9)
