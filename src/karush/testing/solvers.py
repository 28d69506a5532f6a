"""Conformance checks for a `Solver` and for a `CandidateSelector`, for their authors to call from pytest.

A solver trains under constraints, and reports the models that it passed through as candidates. It is given a small
quadratic with a known answer or, if it only moves thresholds, a floor on recall. A selector turns the candidates'
objectives and violations into the weights of a mixture.
"""

import copy
from typing import Any

import numpy as np

from karush import rates
from karush.core import ops
from karush.core.arrays import Array
from karush.core.backend import Backend
from karush.core.optimizer import Optimizer
from karush.core.problem import Problem
from karush.core.selector import Candidates, CandidateSelector
from karush.core.solver import Solver, StepRule, Training
from karush.testing.promises import (
    ROUNDING,
    SOLVE_TOLERANCE,
    fresh,
    on_every_backend,
    require,
    require_close,
)
from karush.toolkit.training import Cosine, FunctionProblem

_TARGET = np.array([1.0, 0.5])
_ANSWERS = {"no constraint": _TARGET, "an inequality": _TARGET - 0.25, "an equality": _TARGET + 0.25}
_EXACT = 1e-12
_NEAR = 0.03
"""How near a solver must come to the answer, at its default settings."""
_CANDIDATE_SETS = [(1, 0, 0), (1, 2, 0), (9, 0, 0), (9, 1, -1), (30, 3, 0), (9, 2, 9)]
"""The number of candidates, the number of constraints, and the mean violation."""


def check_selector(selector: Any, /, **options: Any) -> None:
    """Check the weights for random candidates: one or many, feasible or not, tied, and with no constraints.

    Args:
        selector: A registered name, a class or an instance.
        **options: Arguments for its constructor.

    Example:
        >>> check_selector("best")
    """
    made = fresh("selector", selector, CandidateSelector, **options)
    random = np.random.default_rng(0)
    for count, constraints, mean_violation in _CANDIDATE_SETS:
        # Rounding makes ties.
        violations = random.normal(mean_violation, 1, (count, constraints)).round(1)
        candidates = Candidates(random.random(count).round(1), violations, tuple("abc"[:constraints]))
        before = copy.deepcopy(candidates)
        weights = np.asarray(made.select(candidates))
        require(weights.shape == (count,), "there is a weight for each candidate", f"the shape is {weights.shape}")
        require((weights >= 0).all(), "no weight is negative or NaN", f"they are {weights}")
        require_close(weights.sum(), 1.0, ROUNDING, "the weights sum to 1")
        if made.picks_one:
            require(np.count_nonzero(weights) == 1, "with picks_one, one candidate has all the weight")
        require_close(candidates.objectives, before.objectives, 0, "select leaves the candidates unchanged")
        require_close(candidates.violations, before.violations, 0, "select leaves the candidates unchanged")
        require_close(made.select(candidates), weights, 0, "the same candidates get the same weights")


def check_solver(solver: Any, /, **options: Any) -> None:
    """Check that on the small problems that it supports, it reports its candidates truly and reaches the answer.

    Args:
        solver: A registered name, a class or an instance.
        **options: Arguments for its constructor.

    Example:
        >>> check_solver("thresholds")
    """
    made = fresh("solver", solver, Solver, **options)
    if made.multiplier_optimizer() is not None:
        optimizer = Optimizer("sgd", 0.125)
        changed = made.with_multiplier_optimizer(optimizer)
        require(
            changed.multiplier_optimizer() == optimizer, "with_multiplier_optimizer sets the multipliers' optimizer"
        )
    if made.trains:
        on_every_backend(lambda backend: _check_training(made, backend))
    else:
        _check_on_scores(made)


def _check_training(solver: Solver, backend: Backend) -> None:
    problems = {name: _problem(name, backend) for name in _ANSWERS}
    supported = {name: problem for name, problem in problems.items() if solver.supports(problem)}
    require(supported, "a solver supports a smooth problem with an inequality, an equality or neither")
    for name, problem in supported.items():
        if isinstance(solver, StepRule):
            _check_state(solver, problem)
        run = solver.solve(problem, Training(steps=1000, optimizer=Optimizer("adam", 0.03, Cosine())))
        require(len(run.snapshots) == len(run.candidates), "there is a snapshot for each candidate")
        points = np.array([snapshot[0] for snapshot in run.snapshots])
        require_close(problem.variables[0], points[-1], _EXACT, "the variables are left at the last candidate")
        objectives, violations = _truth(name, points)
        truly = f"with {name}, each candidate is reported truly, so that no success is false"
        require_close(run.candidates.objectives, objectives, SOLVE_TOLERANCE, truly)
        require_close(run.candidates.violations, violations, SOLVE_TOLERANCE, truly)
        nearest = points[np.abs(points - _ANSWERS[name]).sum(axis=1).argmin()]
        require_close(nearest, _ANSWERS[name], _NEAR, f"with {name}, some candidate comes near the minimum")


def _check_state(rule: StepRule, problem: Problem) -> None:
    """A compiled loop and a checkpoint both need a state of one layout."""
    state = rule.init(problem)
    _, next_state = rule.step(state, problem.evaluate({}))
    before = {name: tuple(np.shape(value)) for name, value in state.items()}
    after = {name: tuple(np.shape(value)) for name, value in next_state.items()}
    require(before == after, "step keeps the names and shapes of the state", f"{before} became {after}")


def _problem(name: str, backend: Backend) -> FunctionProblem:
    """Minimise |u - target|² with sum(u) <= 1, or with sum(u) = 2."""
    u = backend.variable(np.zeros(2))
    return FunctionProblem(
        [u],
        lambda _: ops.sum(ops.square(ops.subtract(u, _TARGET))),
        inequalities={"sum": lambda _: ops.sum(u) - 1} if name == "an inequality" else None,
        equalities={"sum": lambda _: ops.sum(u) - 2} if name == "an equality" else None,
    )


def _truth(name: str, points: Array) -> tuple[Array, Array]:
    """The objective and the violations at each of the points."""
    sums = points.sum(axis=1, keepdims=True)
    violations = {"no constraint": sums[:, :0], "an inequality": sums - 1, "an equality": abs(sums - 2)}
    return np.square(points - _TARGET).sum(axis=1), violations[name]


def _check_on_scores(solver: Solver) -> None:
    random = np.random.default_rng(0)
    y = random.random(500) < 0.3
    scores = random.normal(2.0 * y - 1)[:, None]
    problem = rates.RateProblem(rates.fpr(), [rates.recall() >= 0.9])
    decisions = rates.fit(None, problem, scores, y, solver=solver, on_infeasible="keep").predict(scores)
    require(decisions[y].mean() >= 0.9, "a constraint that a threshold can meet is met")
    least = np.mean(scores[~y] >= np.quantile(scores[y], 0.1, method="lower"))
    require(decisions[~y].mean() <= least + _NEAR, "the objective comes near the best threshold's")
