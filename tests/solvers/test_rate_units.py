"""A rate problem gives the same classifier whatever the unit of its objective or of a constraint."""

import numpy as np
import pytest

import karush as ks
from karush import rates

RANDOM = np.random.default_rng(0)
GROUP = RANDOM.integers(2, size=600)
X = RANDOM.normal(size=(600, 2)) + GROUP[:, None] * [0.3, 1.5]
Y = X[:, 0] + RANDOM.logistic(size=600) > 1
BALANCE = RANDOM.lognormal(size=600)
SOLVERS = ["proxy_lagrangian", "lagrangian", "augmented_lagrangian", "thresholds"]


def fit(solver, objective, constraint_unit=1.0, money=1.0, **options):
    gap = rates.positive_rate(where={"group": 1}) - rates.positive_rate(where={"group": 0})
    problem = rates.RateProblem(objective, {"parity": constraint_unit * gap <= constraint_unit * 0.02})
    groups = {"group": GROUP, "balance": BALANCE * money}
    if solver == "thresholds":
        return rates.fit(None, problem, X[:, :1], Y, groups=groups, solver=solver)
    return rates.fit(ks.MLP(hidden=()), problem, X, Y, groups=groups, solver=solver, **{"steps": 100, **options})


def decisions(classifier, solver):
    return classifier.decision_probability(X[:, :1] if solver == "thresholds" else X, groups={"group": GROUP})


def cost(unit):
    return unit * (5 * Y.mean() * rates.fnr() + (1 - Y.mean()) * rates.fpr())


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_classifier_is_the_same_and_its_figures_are_in_the_stated_units(backend, solver):
    usual = fit(solver, cost(1))
    for objective_unit, constraint_unit in [(1e3, 1), (1e-6, 1e9), (7, 1e-12)]:
        scaled = fit(solver, cost(objective_unit), constraint_unit)
        np.testing.assert_allclose(decisions(scaled, solver), decisions(usual, solver), atol=1e-6)
        assert scaled.verdict.objective / objective_unit == pytest.approx(usual.verdict.objective)
        assert scaled.candidates.mix(scaled.weights)[0] / objective_unit == pytest.approx(usual.verdict.objective)
        np.testing.assert_allclose(scaled.history["objective"] / objective_unit, usual.history["objective"])
        np.testing.assert_allclose(
            scaled.history["violations"] / constraint_unit, usual.history["violations"], atol=1e-9
        )
        if solver == "lagrangian":
            prices = scaled.history["multipliers"] * (constraint_unit / objective_unit)
            np.testing.assert_allclose(prices, usual.history["multipliers"], rtol=1e-5)
            batch_objectives = scaled.history["batch_objective"] / objective_unit
            np.testing.assert_allclose(batch_objectives, usual.history["batch_objective"], rtol=1e-5)


@pytest.mark.parametrize("options", [{"steps": None}, {"confidence": 0.9}])
@pytest.mark.filterwarnings("ignore:The classifier meets")
def test_the_default_length_and_a_certificates_margins_do_not_depend_on_it(options):
    with ks.use_backend("torch"):
        usual = fit("proxy_lagrangian", cost(1), **options)
        scaled = fit("proxy_lagrangian", cost(1e3), 100, **options)
    np.testing.assert_allclose(scaled.decision_probability(X), usual.decision_probability(X), atol=1e-6)


def test_costs_in_another_currency_give_the_same_classifier(backend):
    usual = fit("proxy_lagrangian", rates.cost(fp=0.5, fn="balance"))
    scaled = fit("proxy_lagrangian", rates.cost(fp=512, fn="balance"), money=1024)
    np.testing.assert_allclose(scaled.decision_probability(X), usual.decision_probability(X), atol=1e-6)
    assert scaled.verdict.objective == pytest.approx(1024 * usual.verdict.objective)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_a_broken_constraint_neither_holds_nor_is_certified_in_any_unit(unit):
    problem = rates.RateProblem("error()", [unit * rates.recall() >= unit * 0.9])
    classifier = rates.fit(None, problem, np.where(Y, 1.0, -1.0) + X[:, 0] / 100, Y, solver="thresholds")
    misses_a_third = np.where(Y & (np.arange(len(Y)) % 3 > 0), 2.0, -2.0) + X[:, 1] / 100
    assert not classifier.evaluate(misses_a_third, Y).feasible
    assert classifier.certify(misses_a_third, Y).status == "violated"
