"""A `FunctionProblem` has the same answer whatever the units of its terms."""

import numpy as np
import pytest

import karush as ks
from karush import ops

TRAINING = {"steps": 600, "optimizer": ks.Optimizer("adam", 0.03, ks.schedules.Cosine())}


def nearest_point(backend, objective_unit=1.0, constraint_unit=1.0, start=0.0, **options):
    """The point nearest (1, 0.5) whose entries sum to at most 1. It is (0.75, 0.25), at a multiplier of 0.5."""
    u = backend.variable(np.full(2, start))
    return ks.FunctionProblem(
        [u],
        lambda _: objective_unit * ops.sum(ops.square(ops.subtract(u, [1.0, 0.5]))),
        inequalities={"sum": lambda _: constraint_unit * (ops.sum(u) - 1)},
        **options,
    )


@pytest.mark.parametrize("solver", ["lagrangian", "augmented_lagrangian", "proxy_lagrangian"])
@pytest.mark.parametrize("units", [(1e3, 1), (1e-4, 1), (1, 1e4), (1e6, 1e-3)])
def test_the_answer_does_not_depend_on_the_units(solver, units):
    problem = nearest_point(ks.get_backend(backend="torch"), *units)
    run = ks.create("solver", solver).solve(problem, ks.Training(**TRAINING))
    weights = ks.create("selector", "shrink").select(run.candidates)
    mixed = weights @ [snapshot[0] for snapshot in run.snapshots]
    np.testing.assert_allclose(mixed, [0.75, 0.25], atol=0.01)


def test_multipliers_are_prices_in_the_users_units_and_a_checkpoint_keeps_the_units(backend, tmp_path):
    def solve(problem, **options):
        return ks.create("solver", "augmented_lagrangian").solve(problem, ks.Training(**TRAINING, **options))

    whole = solve(nearest_point(backend, 1e3, 1e-3))
    assert whole.history["multipliers"][-1, 0] == pytest.approx(0.5e6, rel=1e-3)
    assert whole.history["objective"][-1] == pytest.approx(125, rel=1e-3)
    problem = nearest_point(backend, 1e3, 1e-3)
    solve(problem, checkpoint=tmp_path, callback=lambda at: at.step == 60)
    np.testing.assert_equal(solve(problem, checkpoint=tmp_path).history, whole.history)


@pytest.mark.parametrize("start", [0.0, 1.0, 100.0])
def test_an_ordinary_problem_is_left_as_it_was_written(backend, start):
    problem = nearest_point(backend, start=start)
    assert problem.units({}).tolist() == [1, 1]
    assert ops.to_numpy(problem.variables[0]).tolist() == [start, start]


def test_given_units_replace_the_estimate(backend):
    assert nearest_point(backend, 1e3, units={"sum": 5}).units({}).tolist() == [1, 5]
    with pytest.raises(ks.InputError, match="Did you mean 'sum'"):
        nearest_point(backend, units={"sun": 5})


@pytest.mark.parametrize("unit", [1e-15, 1e-8, 1, 1e8, 1e20])
def test_the_best_mixture_does_not_depend_on_the_objectives_unit(unit):
    candidates = ks.Candidates(unit * np.array([1.0, 3.0, 2.0]), [[0.1], [-0.3], [-0.01]])
    np.testing.assert_allclose(ks.create("selector", "shrink").select(candidates), [0.75, 0.25, 0])
