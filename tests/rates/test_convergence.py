"""A default fit ends no worse than the plain method, whatever the columns' units."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import karush as ks
from karush import rates


def test_a_precision_floor_does_not_stop_a_network_from_learning(backend):
    x = np.random.default_rng(0).normal(size=(1500, 2))
    y = x[:, 0] * x[:, 1] > 0.2
    problem = rates.RateProblem("fnr()", ["precision() >= 0.9"])
    for seed in range(5 if backend.name == "torch" else 1):
        assert rates.fit(ks.MLP((32,)), problem, x, y, seed=seed).predict(x)[y].mean() == 1


def test_nearly_collinear_columns_are_learnt_as_logistic_regression_does(backend, tmp_path):
    random = np.random.default_rng(0)
    admitted, stay = random.uniform(18_000, 19_800, 3000), random.gamma(4, 1.75, 3000)
    x, y = np.column_stack([admitted, admitted + stay]), stay + random.logistic(size=3000) > 7
    plain = 1 - LogisticRegression().fit(stay[:, None], y).score(stay[:, None], y)
    classifier = rates.fit(ks.MLP(()), rates.RateProblem("error()", ["recall() >= 0.7"]), x, y)
    assert classifier.verdict.objective <= plain + 0.003
    classifier.save(tmp_path / "model.karush")
    np.testing.assert_array_equal(ks.load(tmp_path / "model.karush").predict(x), classifier.predict(x))


@pytest.mark.parametrize(("unit", "offset"), [(1, 1.7e9), (1e-9, 0), (1e12, -1e20)])
def test_a_unit_or_an_offset_changes_no_decision(backend, unit, offset):
    random = np.random.default_rng(0)
    x = random.uniform(0, 100, (1000, 2))
    y = x[:, 0] + random.normal(0, 5, 1000) > 60
    problem = rates.RateProblem("error()", ["recall() >= 0.95"])
    plain, moved = (rates.fit(ks.MLP(()), problem, z, y, selector="best").predict(z) for z in (x, x * unit + offset))
    np.testing.assert_array_equal(moved, plain)


def opposed_groups(seed, rows=3000):
    """The label is mostly 0, and the features tell the group better than they tell the label."""
    random = np.random.default_rng(seed)
    group = random.random(rows) < 0.2
    x = random.normal(size=(rows, 4)) + np.outer(group, [1.0, 0.5, 0, 0])
    return x, x[:, 0] + x[:, 2] + random.logistic(size=rows) > 3, {"g": group}


@pytest.mark.parametrize("seed", range(4))
def test_a_fit_with_validation_rows_is_never_worse_than_a_constant(seed):
    x, y, groups = opposed_groups(seed)
    problem = rates.RateProblem("error()", ["demographic_parity('g', gap_between_groups=0.005)"])
    classifier = rates.fit(ks.MLP((64,)), problem, x, y, groups=groups, validation=0.25, seed=seed)
    assert classifier.verdict.objective <= y.mean() + 0.005


def test_a_fit_goes_on_until_its_multipliers_have_settled_and_resumes_there(backend, tmp_path):
    x, y, groups = opposed_groups(0)
    problem = rates.RateProblem("fpr()", ["recall() >= 0.7", "demographic_parity('g', gap_between_groups=0.01)"])
    slow = {"groups": groups, "multiplier_optimizer": ks.Optimizer("rmsprop", 0.01)}
    seen = []
    whole = rates.fit(ks.MLP(()), problem, x, y, callback=lambda progress: seen.append(progress.step), **slow)
    short = rates.fit(ks.MLP(()), problem, x, y, steps=500, **slow)
    assert seen == whole.history["step"].tolist() == sorted(set(seen))
    assert seen[-1] > 500
    assert whole.verdict.objective < short.verdict.objective - 0.01

    stop = {"callback": lambda progress: progress.step > 700, "checkpoint": tmp_path}
    assert 700 < rates.fit(ks.MLP(()), problem, x, y, **stop, **slow).history["step"][-1] < 900
    assert rates.fit(ks.MLP(()), problem, x, y, checkpoint=tmp_path, **slow).verdict == whole.verdict
