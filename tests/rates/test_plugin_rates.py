"""An outsider's rate works wherever a built-in one does, and `check_rate` catches a faulty one."""

import attrs
import numpy as np
import pytest
from rate_data import QUICK
from sklearn import metrics

import karush as ks
from karush import rates, testing
from karush.core import registry


@attrs.frozen
class Tversky(rates.Rate):
    alpha: float = 1.0

    def ratios(self, cells):
        return [rates.Ratio(cells.tp, cells.tp + self.alpha * cells.fp + cells.fn)]


@pytest.fixture(autouse=True)
def tversky(monkeypatch):
    monkeypatch.setattr(registry, "_in_process", {})
    ks.register(ks.Spec("rate", "tversky", Tversky))


def draw(seed, n=1500):
    random = np.random.default_rng(seed)
    y = random.random(n) < 0.4
    return random.normal(1.5 * y, size=(2, n)).T, y, {"g": random.choice(["a", "b"], n)}


@pytest.mark.parametrize("solver", ["proxy_lagrangian", "thresholds"])
def test_it_is_trained_judged_certified_and_saved(backend, solver, tmp_path):
    x, y, groups = draw(0)
    model, options = (ks.MLP(hidden=()), QUICK) if solver != "thresholds" else (None, {})
    features = (lambda x: x) if model else (lambda x: x.sum(1))
    problem = rates.RateProblem("fpr()", {"jaccard": "tversky(by='g') >= 0.6"})
    classifier = rates.fit(model, problem, features(x), y, groups=groups, solver=solver, **options)
    decided = classifier.predict(features(x), groups=groups)
    for line, group in zip(classifier.verdict.requirements, "ab", strict=True):
        own = groups["g"] == group
        assert line.decided == pytest.approx(metrics.jaccard_score(y[own], decided[own]))
        assert 0.6 <= line.decided < 0.72

    classifier.save(tmp_path / "model.karush")
    x, y, groups = draw(1)
    for finding in ks.load(tmp_path / "model.karush").certify(features(x), y, groups=groups).findings:
        assert finding.violation - 0.1 < finding.low < finding.violation < finding.high < finding.violation + 0.1


def test_it_prints_as_text_that_builds_it():
    term = rates.rate("tversky", 0.5, per_class=True, where="age >= 62")
    assert str(term) == "tversky(where='age >= 62', per_class=True, alpha=0.5)"
    for each in (term, rates.rate("local:tversky")):
        assert rates.parse(str(each)) == each
    with pytest.raises(ks.InputError, match="Did you mean 'alpha'"):
        rates.parse("tversky(alpa=2)")
    with pytest.raises(ks.InputError, match="Did you mean 'tversky'"):
        rates.parse("tverski()")


def test_a_sound_rate_passes_the_check():
    testing.check_rate(Tversky, alpha=0.3, classes=3)


@pytest.mark.parametrize(
    ("ratios", "message"),
    [
        (lambda cells: rates.Ratio(cells.tp), "list of rates.Ratio"),
        (lambda cells: [rates.Ratio(cells.tp, cells.fp)], "0 wherever the denominator is"),
        (lambda cells: [rates.Ratio(cells.tp, cells.tp - cells.fn)], "none below 0"),
        (lambda cells: [rates.Ratio(np.ones(5))], "broadcast"),
        (lambda cells: [rates.Ratio(cells.decision == cells.baseline)], "baseline_column"),
        (lambda cells: [rates.Ratio(cells.fp, amount="price")], "amount_columns"),
        (lambda cells: [rates.Ratio(5 * cells.fp)], "within its bounds"),
    ],
)
def test_a_faulty_rate_fails_the_check(ratios, message):
    ks.register(ks.Spec("rate", "faulty", type("Faulty", (rates.Rate,), {"ratios": staticmethod(ratios)})))
    with pytest.raises(AssertionError, match=message):
        testing.check_rate("faulty")


def test_a_namesake_of_a_built_in_is_not_passed_unchecked():
    class Unbounded(rates.Rate):
        def ratios(self, cells):
            return [rates.Ratio(5 * cells.fp)]

    # A package can bring such a name, though `register` refuses it.
    registry._in_process["rate", "npv"] = ks.Spec("rate", "npv", Unbounded)
    with pytest.raises(AssertionError, match="within its bounds"):
        testing.check_rate(Unbounded)
    with pytest.warns(UserWarning, match="checks the built-in rate 'npv'.*'local:npv'"):
        testing.check_rate("npv")
