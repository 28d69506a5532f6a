"""The multiplier solvers, on problems with no rates."""

import numpy as np
import pytest
from scipy.optimize import minimize

import karush as ks
from karush import ops

TARGET = np.array([2.0, 1.0, -1.0])
VIOLATIONS = np.array([0.5, -0.25])


def nearest_point(backend):
    """The point nearest TARGET in the unit ball, on the plane where the entries sum to 1."""
    u = backend.variable(np.zeros(3))
    return ks.FunctionProblem(
        [u],
        lambda _: ops.sum(ops.square(u - backend.tensor(TARGET))) / 4,
        inequalities={"ball": lambda _: ops.sum(u * u) - 1, "slack": lambda _: u[0] - 5},
        equalities={"plane": lambda _: ops.sum(u) - 1},
    )


def exact():
    constraints = [{"type": "ineq", "fun": lambda u: 1 - u @ u}, {"type": "eq", "fun": lambda u: u.sum() - 1}]
    return minimize(lambda u: np.sum((u - TARGET) ** 2), np.zeros(3), constraints=constraints, tol=1e-12).x


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("augmented_lagrangian", {}, 1e-5),
        ("lagrangian", {}, 0.03),
        ("proxy_lagrangian", {"regret": "swap"}, 0.03),
        ("proxy_lagrangian", {"regret": "external", "update": "additive"}, 0.03),
    ],
)
def test_it_reaches_scipys_answer(backend, name, options, tolerance):
    run = ks.create("solver", name, **options).solve(nearest_point(backend), ks.Training(steps=1500, snapshots=50))
    late = np.mean([snapshot[0] for snapshot in run.snapshots[-15:]], 0)
    np.testing.assert_allclose(late, exact(), atol=tolerance)


def one_step(backend, name, rate=0.4, **options):
    """The weights that the loss was given, and the next state, under plain ascent on VIOLATIONS."""
    u = backend.variable(np.zeros(1))
    problem = ks.FunctionProblem([u], lambda _: u[0], inequalities={"a": lambda _: u[0], "b": lambda _: u[0]})
    solver = ks.create("solver", name, optimizer=ks.Optimizer("sgd", rate), **options)
    evaluation = ks.Evaluation(None, backend.tensor(VIOLATIONS), lambda weights: weights)
    weights, state = solver.step(solver.init(problem), evaluation)
    return (
        ops.to_numpy(weights),
        {name: ops.to_numpy(value) for name, value in state.items()},
        solver,
        state,
        evaluation,
    )


def test_a_lagrangian_step(backend):
    weights, state, *_ = one_step(backend, "lagrangian")
    assert (weights.tolist(), state["multipliers"].tolist()) == ([1, 0, 0], [0.2, 0])


def test_an_augmented_step(backend):
    weights, state, *_ = one_step(backend, "augmented_lagrangian", penalty=4)
    assert (weights.tolist(), state["multipliers"].tolist()) == ([1, 2, 0], [0.2, 0])


def test_a_swap_regret_step(backend):
    weights, state, *_ = one_step(backend, "proxy_lagrangian", regret="swap")
    np.testing.assert_allclose(weights, [0.9, 0.05, 0.05])
    matrix = weights[:, None] * np.exp(0.4 * np.outer([0, *VIOLATIONS], weights))
    np.testing.assert_allclose(state["transitions"].T, matrix / matrix.sum(0), atol=1e-5)


def test_the_weights_track_the_stationary_vector(backend):
    *_, solver, state, evaluation = one_step(backend, "proxy_lagrangian", rate=0.05)
    for _ in range(100):
        state = solver.step(state, evaluation)[1]
    values, vectors = np.linalg.eig(ops.to_numpy(state["transitions"]).T)
    stationary = vectors[:, values.real.argmax()].real
    np.testing.assert_allclose(ops.to_numpy(state["multipliers"]), stationary / stationary.sum(), atol=2e-3)


def test_external_regret_steps(backend):
    grown = np.array([0.9, 0.05, 0.05]) * np.exp(0.4 * np.array([0, *VIOLATIONS]))
    state = one_step(backend, "proxy_lagrangian", regret="external")[1]
    np.testing.assert_allclose(state["multipliers"], grown / grown.sum(), atol=1e-5)
    # (0.9, 0.05, 0.05) + (0, 0.2, -0.1) loses its last entry, and 0.075 from each of the others.
    state = one_step(backend, "proxy_lagrangian", rate=8, regret="external", update="additive")[1]
    np.testing.assert_allclose(state["multipliers"], [0.825, 0.175, 0], atol=1e-12)


def test_adam_on_the_multipliers_starts_at_its_rate(backend):
    _, _, _, _, evaluation = one_step(backend, "lagrangian")
    u = backend.variable(np.zeros(1))
    problem = ks.FunctionProblem([u], lambda _: u[0], equalities={"a": lambda _: u[0], "b": lambda _: u[0]})
    solver = ks.create("solver", "lagrangian", optimizer=ks.Optimizer("adam", 0.1))
    state = solver.step(solver.step(solver.init(problem), evaluation)[1], evaluation)[1]
    np.testing.assert_allclose(ops.to_numpy(state["multipliers"]), [0.2, -0.2])


def test_the_multipliers_follow_the_true_value_and_not_the_proxy(backend):
    u = backend.variable(np.zeros(1))
    constraint = ks.Proxied(value=lambda _: u[0] - 1, proxy=lambda _: 3 * u[0] + 10)
    problem = ks.FunctionProblem([u], lambda _: ops.square(u[0] - 2), inequalities={"cap": constraint})
    run = ks.create("solver", "augmented_lagrangian").solve(problem, ks.Training(steps=1000))
    assert run.snapshots[-1][0][0] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("options", [{"regret": "swop"}, {"update": "add"}, {"optimizer": "adm"}, {"regert": "swap"}])
def test_a_misspelt_option_is_refused(options):
    with pytest.raises(ks.InputError, match="Unknown"):
        ks.create("solver", "proxy_lagrangian", **options)
