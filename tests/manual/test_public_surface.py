"""The names and calls that users rely on, as they would write them."""

import numpy as np
import pytest

import karush as ks
from karush import flows, glm, nodes, ops, rates

random = np.random.default_rng(0)
X, HELD = random.normal(size=(2, 600, 2))
Y, Y_HELD = (x[:, 0] + random.normal(size=600) > 0 for x in (X, HELD))
GROUPS = {"sex": random.choice(["F", "M"], 600), "race": random.choice(["Black", "White"], 600)}


def test_components_by_name():
    assert {"gradient", "lagrangian", "proxy_lagrangian", "augmented_lagrangian"} < set(ks.available("solver"))
    assert isinstance(ks.create("solver", "proxy_lagrangian", regret="swap"), ks.Solver)
    assert all(issubclass(error, ks.KarushError) for error in (ks.InputError, ks.SolveError, ks.InfeasibleError))
    assert issubclass(ks.InputError, ValueError)


def test_rates(backend, tmp_path):
    problem = rates.RateProblem(
        minimize=rates.error(),
        subject_to={
            "by sex": rates.recall(by="sex") >= rates.recall() - 0.05,
            "black": rates.recall(where={"race": "Black"}) >= rates.recall() - 0.05,
        },
    )
    model = ks.MLP(hidden=(5,))
    classifier = rates.fit(model, problem, X, Y, groups=GROUPS, solver="proxy_lagrangian", selector="shrink", seed=0)
    decisions, verdict = classifier.predict(X), classifier.evaluate(X, Y, groups=GROUPS)
    black = decisions[Y & (GROUPS["race"] == "Black")].mean()
    assert verdict.feasible
    assert verdict.decisions.violations["black"] == pytest.approx(decisions[Y].mean() - 0.05 - black)
    assert verdict.objective == pytest.approx(np.abs(classifier.decision_probability(X) - Y).mean())
    assert not classifier.certify(HELD, Y_HELD, groups=GROUPS, confidence=0.95).certified
    assert len(classifier.weights) == len(classifier.candidates) >= len(classifier.history["step"])
    best = classifier.reselect("best")
    np.testing.assert_array_equal(best.model(X)[:, 0] > 0, best.predict(X))
    classifier.save(tmp_path / "model.karush")
    np.testing.assert_array_equal(ks.load(tmp_path / "model.karush", backend="torch").predict(X), decisions)


class MinKL(nodes.DeclarativeNode):
    def objective(self, x, u):
        return -ops.sum(x * ops.log(u))

    def equalities(self, x, u):
        return ops.sum(u) - 1

    def start(self, x):
        return ops.ones_like(x) / x.shape[0]


def test_nodes(backend):
    import cvxpy

    x = np.array([1.0, 2.0, 3.0])
    p, u = cvxpy.Parameter(3, nonneg=True), cvxpy.Variable(3)
    convex = nodes.Convex(
        cvxpy.Problem(cvxpy.Minimize(-p @ cvxpy.log(u)), [sum(u) == 1]), parameters=[p], variables=[u]
    )
    for node in (MinKL(), MinKL(solver="scipy"), MinKL(starts=8), convex):
        np.testing.assert_allclose(node(x), x / 6, rtol=1e-8)
    np.testing.assert_allclose(MinKL().jacobian(x)[0], np.array([5, -1, -1]) / 36)
    solution = MinKL(on_failure="mask").solve(np.stack([x, x * np.nan]))
    assert (solution.ok.tolist(), solution.status[0], solution.value[1].any()) == ([True, False], "optimal", False)
    assert (solution.multipliers[0], solution.residual[0]) == (pytest.approx([6]), pytest.approx(0, abs=1e-9))
    simplex = nodes.QP()(np.eye(3), -x / 2, G=-np.eye(3), h=np.zeros(3), A=np.ones((1, 3)), b=np.ones(1))
    np.testing.assert_allclose([simplex, nodes.Sparsemax()(x / 2)], [[0, 0.25, 0.75]] * 2, atol=1e-12)


def test_flows_and_glms(backend):
    flow = flows.SplineFlow(features=2, layers=1, bins=16, hidden=(64, 64))
    z, log_det = flow.fit(X, steps=20).to_latent(X)
    np.testing.assert_allclose(flow.from_latent(z)[0], X, atol=1e-9)
    np.testing.assert_allclose(flow.log_prob(X), log_det - (z**2).sum(axis=1) / 2 - np.log(2 * np.pi), atol=1e-9)
    assert (flow.sample(1000, seed=0).shape, len(flow.parameters()) > 0) == ((1000, 2), True)

    model = ks.DIGLM(flow, family="bernoulli").fit(X, Y, density_weight=1.0, seed=0)
    mean = model.predict(X)
    np.testing.assert_allclose(model.variance(X), mean * (1 - mean))
    np.testing.assert_allclose(model.label_log_prob(X, Y), np.log(np.where(Y, mean, 1 - mean)))
    assert model.loss(X, Y) == pytest.approx(-np.mean(model.log_prob(X) + model.label_log_prob(X, Y)))
    assert [part.shape for part in model.sample(1000, seed=0)] == [(1000, 2), (1000,)]
    assert model.is_outlier(HELD, false_alarm_rate=0.05).mean() < 0.12


def test_a_plain_glm():
    offset, weights = random.random(600), random.integers(1, 3, 600)
    result = glm.fit(
        X, random.poisson(np.exp(1 + 0.5 * X[:, 0] + offset)), family="poisson", offset=offset, weights=weights
    )
    assert (abs(result.coefficients - [0.5, 0]) < 5 * result.standard_errors).all()
    assert abs(result.intercept - 1) < 5 * result.intercept_standard_error
