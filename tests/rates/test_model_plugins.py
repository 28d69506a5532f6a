"""Models that fit themselves, and the checks of models and surrogates."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from rate_data import two_groups

import karush as ks
from karush import flows, ops, rates, testing
from karush.core import registry

X, Y, GROUPS = two_groups(600)
FLOOR = rates.RateProblem("fpr()", ["recall() >= 0.9"])


@dataclass(frozen=True)
class LeastSquares(ks.SelfFittingModel):
    coefficients: np.ndarray | None = None
    seen: list = field(default_factory=list, repr=False)

    def fit_regressor(self, x, targets, *, weights, seed):
        self.seen.append(x)
        design = np.column_stack([x, np.ones(len(x))])
        return replace(self, coefficients=np.linalg.solve(design.T * weights @ design, design.T * weights @ targets))

    def fit_classifier(self, x, labels, *, classes, weights, seed):
        indicators = labels if classes == 2 else np.eye(classes)[labels]
        return self.fit_regressor(x, 4 * indicators - 2.0, weights=weights, seed=seed)

    def scores(self, x):
        return x @ self.coefficients[:-1] + self.coefficients[-1]

    def to_record(self):
        return {"coefficients": self.coefficients}

    @classmethod
    def from_record(cls, record, architecture=None):
        return cls(**record)


def test_a_self_fitting_model_gets_a_threshold_on_the_mean_of_its_folds():
    model = LeastSquares()
    classifier = rates.fit(model, FLOOR, X, Y, selector="best")
    assert model.coefficients is None
    scores = np.mean([each.scores(X) for each in classifier.scoring_model.models], 0)
    decided = classifier.predict(X)
    assert scores[decided == 1].min() > scores[decided == 0].max()
    assert 0.9 <= decided[Y == 1].mean() <= 0.92


@pytest.mark.parametrize(("solver", "columns"), [(None, ()), ("thresholds", ("g",))])
def test_groups_are_needed_to_predict_only_if_asked_for(solver, columns):
    problem = rates.RateProblem("error()", ["recall(by='g') >= 0.8"])
    classifier = rates.fit(LeastSquares(), problem, X, Y, groups=GROUPS, solver=solver)
    assert classifier.columns == columns
    decided = classifier.predict(X, groups={name: GROUPS[name] for name in columns})
    assert min(decided[(Y == 1) & (GROUPS["g"] == group)].mean() for group in "ab") >= 0.8


@pytest.mark.filterwarnings("ignore:The classifier meets")
def test_the_model_sees_no_held_out_row():
    model = LeastSquares()
    problem = rates.RateProblem("fpr()", ["positive_rate() >= 0.3"])
    classifier = rates.fit(model, problem, X, Y, validation=0.3, confidence=0.9, on_infeasible="keep")
    seen = np.unique(np.concatenate(model.seen), axis=0)
    assert len(seen) == pytest.approx((len(X) - classifier.certificate.rows) * 0.7, rel=0.1)


def test_a_self_fitting_model_is_saved_if_registered_and_else_known_again(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_in_process", {})
    classifier, path = rates.fit(LeastSquares(), FLOOR, X, Y), tmp_path / "model.karush"
    classifier.save(path)
    np.testing.assert_array_equal(
        ks.load(path, architecture=classifier.scoring_model).predict(X), classifier.predict(X)
    )
    with pytest.raises(ks.InputError, match="other scores"):
        ks.load(path, architecture=rates.fit(LeastSquares(), FLOOR, X[:300], Y[:300]).scoring_model)
    ks.register(ks.Spec("model", "least_squares", LeastSquares))
    classifier.save(path)
    np.testing.assert_array_equal(ks.load(path).predict(X), classifier.predict(X))
    with pytest.raises(ks.InputError, match="rows of the shape"):
        ks.load(path).predict(X[:, :2])


@pytest.mark.parametrize(
    ("problem", "y", "options", "message"),
    [
        (FLOOR, Y, {"solver": "lagrangian"}, "fits itself"),
        (rates.RateProblem("error()"), Y + (X[:, 1] > 1), {"solver": "thresholds"}, "two classes"),
        (rates.RateProblem("cross_entropy()"), Y, {}, "made of rates"),
        (rates.RateProblem("positive_rate()"), None, {}, "y is None"),
    ],
)
def test_what_such_a_model_cannot_do_is_refused_before_the_fit(problem, y, options, message):
    model = LeastSquares()
    with pytest.raises(ks.InputError, match=message):
        rates.fit(model, problem, X, y, **options)
    assert not model.seen


def test_predict_leaves_a_backward_pass_intact():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    classifier = rates.fit(model, FLOOR, X, Y, steps=20, on_infeasible="keep")
    rows = torch.tensor(X, dtype=torch.float32)
    expected = torch.autograd.grad(model(rows).square().sum(), model[0].weight)
    loss = model(rows).square().sum()
    classifier.predict(X)
    torch.testing.assert_close(torch.autograd.grad(loss, model[0].weight), expected)


def test_models_pass_their_check():
    testing.check_model("mlp", hidden=(4,), outputs=3)
    testing.check_model(ks.DIGLM(flows.SplineFlow(3, layers=1)))
    testing.check_model(LeastSquares)


@pytest.mark.parametrize("name", ["logistic", "hinge", "sigmoid"])
def test_surrogates_pass_their_check(name):
    testing.check_surrogate(name)


class IgnoresWeights(LeastSquares):
    def fit_regressor(self, x, targets, *, weights, seed):
        return super().fit_regressor(x, targets, weights=np.ones(len(x)), seed=seed)


class KeepsAnObject(LeastSquares):
    def to_record(self):
        return {"coefficients": object()}


class Misattributes(LeastSquares):
    def contributions(self, x):
        return np.zeros((*self.scores(x).shape, 4))


class CentresItsBatch(ks.MLP):
    def __call__(self, x):
        return super().__call__(x - ops.mean(x, 0))


class CutsItsGradient(ks.MLP):
    def __call__(self, x):
        return ops.stop_gradient(super().__call__(x))


@pytest.mark.parametrize(
    ("model", "promise"),
    [
        (IgnoresWeights, "heeds the weights"),
        (KeepsAnObject, "only numbers"),
        (Misattributes, "sum to the scores"),
        (CentresItsBatch, "no other row"),
        (CutsItsGradient, "finite differences"),
        (dict, "a model is"),
    ],
)
def test_a_broken_model_fails_its_check(model, promise):
    with pytest.raises(AssertionError, match=promise):
        testing.check_model(model)


@pytest.mark.parametrize(
    ("penalty", "slope", "promise"),
    [
        (ops.exp, None, "finite"),
        (ops.square, None, "never falls"),
        (ops.relu, None, "above 0"),
        (ops.softplus, ops.tanh, "slope"),
    ],
)
def test_a_broken_surrogate_fails_its_check(penalty, slope, promise):
    @dataclass(frozen=True)
    class Broken(rates.Surrogate):
        def __call__(self, lead):
            return penalty(lead)

        def slope(self, lead):
            return slope and slope(lead)

    with pytest.raises(AssertionError, match=promise):
        testing.check_surrogate(Broken)
