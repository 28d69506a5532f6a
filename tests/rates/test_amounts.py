"""Costs, `weight=` and comparisons in `where`, against direct counts."""

import copy

import numpy as np
import pandas as pd
import pytest
from rate_data import QUICK

import karush as ks
from karush import rates

PROFIT = rates.RateProblem("cost(fp='loss', fn='margin')", ["demographic_parity('g', gap_between_groups=0.02)"])


def loans(n, seed=0):
    """Every row has its own amounts. The second feature tells what a mistake costs, and nothing of the label."""
    random = np.random.default_rng(seed)
    group = random.random(n) < 0.4
    x = random.normal(size=(n, 2)) + np.outer(group, [0.5, 0])
    y = random.random(n) < 1 / (1 + np.exp(-2 * x[:, 0]))
    columns = {"loss": 1000 * np.exp(x[:, 1]), "margin": 1000 * np.exp(-x[:, 1]), "age": random.uniform(18, 90, n)}
    return x, y, {"g": group, **columns}


def cost_of(decided, y, groups):
    return np.mean((decided & ~y) * groups["loss"] + (~decided & y) * groups["margin"])


def bind(objective, x, y, **data):
    """A model whose score is the first feature."""
    model = ks.MLP(hidden=(), inputs=2).build(dtype="float64")
    model.load_state({"weight0": np.array([[1.0], [0.0]]), "bias0": np.zeros(1)})
    return rates.RateProblem(objective).bind(model, x, y, **data)


def test_each_is_counted_as_defined(backend):
    x, y, groups = loans(300)
    groups["age"][:10] = np.nan
    decided = x[:, 0] > 0
    age, loss = groups["age"], groups["loss"]
    wanted = {
        "cost(fp='loss', fn='margin')": cost_of(decided, y, groups),
        "cost(fp=2, fn=5)": np.mean(2 * (decided & ~y) + 5 * (~decided & y)),
        "cost(fp='loss', weight='margin')": np.average((decided & ~y) * loss, weights=groups["margin"]),
        "recall(weight='loss') + recall()": np.average(decided[y], weights=loss[y]) + decided[y].mean(),
        "precision(weight='loss')": np.average(y[decided], weights=loss[decided]),
        "positive_rate(where='age >= 62')": decided[age >= 62].mean(),
        "error(where=['25 < age <= 62', {'g': True}])": (decided != y)[(age > 25) & (age <= 62) & groups["g"]].mean(),
        "positive_rate(where='age != 30')": decided[10:].mean(),
    }
    for text, value in wanted.items():
        bound = bind(text, x, y, groups=groups)
        assert bound.compiled.violations(bound.compiled.values(bound.compiled.cells.table(decided)))[
            0
        ] == pytest.approx(value)
        assert float(bound.evaluate(bound.data).objective) == pytest.approx(value)
        assert bound.compiled.cells.cell_count <= 16


def test_row_costs_add_up_to_the_table(backend):
    x, y, groups = loans(100)
    cells = bind("cost(fp='loss', fn='margin')", x, y, groups=groups).compiled.cells
    costs = np.random.default_rng(0).normal(size=cells.table_size)
    decided = (x[:, 0] > 0).astype(int)
    assert cells.row_costs(costs)[np.arange(100), decided].sum() == pytest.approx(costs @ cells.table(decided))


def test_most_profit_with_parity_by_head_count(backend):
    x, y, groups = loans(4000)
    decided = rates.fit(ks.MLP(hidden=()), PROFIT, x, y, groups=groups, **QUICK).predict(x)
    assert abs(decided[groups["g"]].mean() - decided[~groups["g"]].mean()) <= 0.02
    by_error = rates.RateProblem("error()", PROFIT.subject_to)
    blind_to_money = rates.fit(ks.MLP(hidden=()), by_error, x, y, groups=groups, **QUICK).predict(x)
    assert cost_of(decided, y, groups) < 0.8 * cost_of(blind_to_money, y, groups)


def test_a_threshold_finds_the_least_cost():
    x, y, groups = loans(500)
    classifier = rates.fit(None, rates.RateProblem(PROFIT.minimize), x.sum(1), y, groups=groups, solver="thresholds")
    least = min(cost_of(x.sum(1) >= threshold, y, groups) for threshold in [*x.sum(1), np.inf])
    assert classifier.verdict.objective == pytest.approx(least)


def test_thresholds_may_follow_a_comparison():
    x, y, groups = loans(1000)
    problem = rates.RateProblem("error()", ["recall(where='age >= 62') >= 0.95"])
    classifier = copy.copy(rates.fit(None, problem, x[:, 0], y, groups=groups, solver="thresholds"))
    assert classifier.columns == ("age",)
    decided = classifier.predict(x[:, 0], groups={"age": groups["age"]})
    is_old = groups["age"] >= 62
    assert decided[y & is_old].mean() >= 0.95 > decided[y & ~is_old].mean()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("recall(where={'race': ['Black', 'Asain']}) >= 0.5", "Did you mean 'Asian'"),
        ("recall(where='race >= 3') >= 0.5", "needs numbers"),
        ("recall(where='agee >= 3') >= 0.5", "Did you mean 'age'"),
        ("recall(where='age > 3 > 2') >= 0.5", "one column with numbers"),
        ("recall(weight='race') >= 0.5", "must hold numbers"),
        ("recall(weight='change') >= 0.5", "cannot be negative"),
        ("cost(fp=-1) <= 0.5", "at least 0"),
        ("cost() <= 0.5", "needs fp= or fn="),
    ],
)
def test_bad_columns_are_named(rule, message):
    x, y, groups = loans(100)
    groups |= {"race": ["Black", "Asian"] * 50, "change": x[:, 0]}
    with pytest.raises(ks.InputError, match=message):
        rates.fit(None, rates.RateProblem("error()", [rule]), x[:, 0], y, groups=groups, solver="thresholds")


@pytest.mark.parametrize("values", [["3.1", "3.10"], pd.array([2**53, 2**53 + 1, None], "Int64")])
def test_groups_that_are_equal_as_floats_stay_apart(values):
    x, y, _ = loans(120)
    column = pd.Series(values).repeat(120 // len(values))
    problem = rates.RateProblem("error()", {"recall": "recall(by='g') >= 0.5"})
    verdict = rates.fit(None, problem, x[:, 0], y, groups={"g": column}, solver="thresholds").verdict
    assert list(verdict.violations)[:2] == [f"recall [g={value}]" for value in values[:2]]
