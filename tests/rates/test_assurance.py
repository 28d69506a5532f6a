"""The plug-in rule, assurance and the fixed sequence, against populations whose rates are known."""

import attrs
import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

import karush as ks
from karush import rates

P = rates.RateProblem
FLOOR = P("fpr()", ["recall() >= 0.8"])


def draw(rows, seed):
    """Features, labels, named columns, and the probabilities of a positive label and of the group."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 3))
    of_group = expit(2 * x[:, 1] - 0.5)
    of_label = expit(1.5 * x[:, 0] + x[:, 1] - 0.5)
    columns = {
        "g": random.random(rows) < of_group,
        "price": 5 + x[:, 2],
        "loss": np.exp(x[:, 2] + random.normal(size=rows) / 2),
    }
    return x, random.random(rows) < of_label, columns, of_label, of_group


X, Y, COLUMNS, _, _ = draw(4000, 0)
NEW_X, NEW_Y, NEW_COLUMNS, OF_LABEL, OF_GROUP = draw(40_000, 1)


def fit(problem, rows=None, model="linear", **options):
    groups = {name: column[:rows] for name, column in COLUMNS.items()}
    return rates.fit(model, problem, X[:rows], Y[:rows], groups=groups, **{"selector": "best", **options})


def test_the_blind_rule_is_near_the_best_that_the_true_probabilities_allow():
    classifier = fit(P("error()", ["demographic_parity('g', gap_between_groups=0.05)"]))
    verdict = classifier.evaluate(NEW_X, NEW_Y, groups=NEW_COLUMNS)
    gap = verdict.requirements[0].value
    contrast = OF_GROUP / OF_GROUP.mean() - (1 - OF_GROUP) / (1 - OF_GROUP.mean())
    rules = (multiplier * contrast < 2 * OF_LABEL - 1 for multiplier in np.linspace(0, 1, 200))
    best = next(rule for rule in rules if np.mean(rule * contrast) <= gap)
    assert (classifier.columns, classifier.verdict.lot_share) == ((), 0)
    assert gap < 0.09
    assert verdict.objective < np.mean(best != NEW_Y) + 0.012


@pytest.mark.parametrize("model", ["linear", "trees"])
@pytest.mark.parametrize(
    "problem",
    [
        P(maximize="recall()", subject_to=["precision() >= 0.85"]),
        P("error()", ["equalized_odds('g', gap_between_groups=0.04)"]),
        P("error()", ["demographic_parity('g', ratio=0.9)"]),
        P("maximum(fnr(by='g'), fpr(by='g'))", ["positive_rate() <= 0.4"]),
        P("cost(fp='price', fn='loss')", ["recall(weight='loss') >= 0.8", "recall(where='price >= 6') >= 0.85"]),
    ],
    ids=lambda problem: problem.goal,
)
def test_constraints_of_every_form_are_just_met(problem, model):
    verdict = fit(problem, model=model).verdict
    assert not verdict.constant
    assert -0.012 < max(verdict.violations.values()) <= 0


def test_a_price_that_is_a_feature_gives_each_row_its_own_threshold():
    classifier = fit(P("cost(fp='price', fn=5)"))
    prices = NEW_COLUMNS["price"]
    expected = classifier.label_probability(NEW_X) > prices / (prices + 5)
    assert np.mean(classifier.predict(NEW_X) != expected) < 1e-3


@pytest.mark.parametrize("model", ["linear", "trees"])
def test_several_classes_and_a_rate_on_other_rows(model):
    y = np.digitize(X[:, 0] + np.random.default_rng(0).normal(size=len(X)), [-0.5, 1.5])
    problem = P("error()", ["recall(per_class=True) >= 0.45", "positive_rate(label=0, on='other') <= 0.25"])
    others = NEW_X[:2000] + np.array([0, 2, 0])
    classifier = rates.fit(model, problem, X, y, datasets={"other": rates.Dataset(others)}, selector="best")
    decided = classifier.predict(X)
    assert min(np.mean(decided[y == label] == label) for label in range(3)) >= 0.45
    assert 0.23 < np.mean(classifier.predict(others) == 0) <= 0.25
    np.testing.assert_allclose(classifier.explain(X).sum(-1), classifier.decision_function(X), atol=1e-8)


def test_the_label_probability_is_calibrated_and_not_moved():
    plain, bold = fit(P("error()")), fit(P("error()", ["recall() >= 0.99"]))
    np.testing.assert_array_equal(bold.label_probability(NEW_X), plain.label_probability(NEW_X))
    assert np.abs(plain.label_probability(NEW_X) - OF_LABEL).mean() < 0.03


def test_a_mixture_states_the_share_that_it_decides_by_lot():
    x = np.digitize(X[:, :1], [-0.5, 0.5])
    classifier = rates.fit("linear", P("fpr()", ["recall() >= 0.7"]), x, Y, key=np.arange(len(x)))
    chances = classifier.decision_probability(x)
    assert classifier.verdict.lot_share == pytest.approx(np.mean((chances > 0) & (chances < 1)))
    assert f"{100 * np.mean(x == 1):.3g}% of the rows are decided by lot" in str(classifier.verdict)


@pytest.mark.parametrize("assurance", [0.6, 0.9])
def test_the_stated_chance_is_what_happens(assurance):
    """A positive row's feature is normal around 1.5, so the true recall of a threshold is an integral."""
    positives = stats.norm.ppf(np.linspace(0, 1, 2002)[1:-1], 1.5)[:, None]
    stated, held = [], []
    for seed in range(60):
        random = np.random.default_rng(seed)
        y = random.random(400) < 0.4
        x = random.normal(1.5 * y)[:, None]
        classifier = rates.fit(ks.LinearModel(bins=0), FLOOR, x, y, assurance=assurance, selector="best")
        stated.append(classifier.verdict.assurance.chance)
        held.append(classifier.predict(positives).mean() >= 0.8)
    # One positive row moves the chance by up to 8 points.
    assert assurance <= np.mean(stated) <= assurance + 0.1
    # Three standard errors of a share of 60.
    assert abs(np.mean(held) - np.mean(stated)) < 3 * np.sqrt(assurance * (1 - assurance) / 60)


def test_cheap_margins_are_widened_for_a_test_set_and_dear_ones_are_not():
    """At the 90% quantile of a test set of equal size, the population's chance is that of 1.28 times root 2."""
    verdict = fit(P("fpr()", ["recall() >= 0.4"]), assurance=0.9).verdict
    cheap = verdict.assurance
    assert "wider than 90% needs" in str(verdict)
    dear = fit(P("fpr()", ["recall() >= 0.97"]), assurance=0.9).verdict.assurance
    assert cheap.chance == pytest.approx(stats.norm.cdf(np.sqrt(2) * stats.norm.ppf(0.9)), abs=0.01)
    assert 0.9 <= dear.chance < 0.94
    assert cheap.cost < 0.03 * (1 - cheap.objective) < dear.cost


def test_a_small_groups_margin_is_widened_by_at_most_two_points():
    verdict = fit(P("error()", ["recall(where='price >= 6.7') >= 0.7"]), assurance=0.99).verdict
    needed = stats.norm.ppf(0.99) * np.sqrt(0.7 * 0.3 / verdict.requirements[0].rows)
    two_rows = 2 / verdict.requirements[0].rows
    assert "wider than" in str(verdict)
    assert needed < -verdict.assurance.prospects[0].violation < needed + 0.02 + two_rows < np.sqrt(2) * needed


def test_the_chance_of_a_precision_allows_for_the_search_of_its_threshold():
    assurance = fit(P("fnr()", ["precision() >= 0.9"]), assurance=0.9).verdict.assurance
    margin = -assurance.prospects[0].violation
    decided_positive = (1 - assurance.objective) * Y.sum() / (0.9 + margin)
    standard_errors = margin / np.sqrt(0.9 * 0.1 / decided_positive)
    assert assurance.is_met
    assert stats.norm.ppf(assurance.chance) == pytest.approx(standard_errors - 0.4, abs=0.1)


@pytest.mark.parametrize("floor", [0.4, 0.8, 0.9])
def test_a_higher_assurance_never_gives_a_lower_chance(floor):
    problem = P("fpr()", [f"recall() >= {floor}"])
    chances = [fit(problem, assurance=level).verdict.assurance.chance for level in (0.5, 0.7, 0.9, 0.95, 0.99)]
    assert chances == sorted(chances)
    assert chances[0] < 0.6


def test_too_few_rows_give_a_useful_classifier_and_its_chance():
    verdict = fit(P("error()", ["demographic_parity('g', gap_between_groups=0.02)"]), 400, assurance=0.9).verdict
    assert verdict.objective < 0.35
    assert verdict.assurance.chance < 0.5
    assert f"about {verdict.assurance.rows_needed:,} rows would do" in str(verdict)
    assert 4000 < verdict.assurance.rows_needed < 200_000


def test_the_risk_goes_to_the_constraint_whose_margin_costs_more():
    """The group barely depends on the strongest feature, so the gap is cheap to narrow, and the recall is dear."""
    problem = P("fpr()", {"floor": "recall() >= 0.9", "gap": "demographic_parity('g', gap_between_groups=0.22)"})
    assurance = fit(problem, assurance=0.9).verdict.assurance
    floor, gap = assurance.chances.values()
    assert assurance.is_met
    assert floor + 0.03 < gap < 0.995


def test_neither_weights_nor_copies_nor_the_order_change_an_assurance():
    plain = rates.fit("auto", FLOOR, X[:600], Y[:600], assurance=0.9, selector="best")
    order = np.random.default_rng(0).permutation(1800) % 600
    copied = rates.fit("auto", FLOOR, X[order], Y[order], assurance=0.9, selector="best")
    weighted = rates.fit("auto", FLOOR, X[:600], Y[:600], weights=np.full(600, 1e3), assurance=0.9, selector="best")
    for other in (copied, weighted):
        assert other.verdict.assurance.chance == pytest.approx(plain.verdict.assurance.chance, abs=0.002)
        assert other.verdict.assurance.rows == pytest.approx(600)
        np.testing.assert_array_equal(other.predict(NEW_X), plain.predict(NEW_X))


def test_a_coarse_table_is_the_same_as_counts_or_as_rows():
    rows = np.column_stack([np.digitize(X, [-0.5, 0.5]), Y])
    lines, counts = np.unique(rows, axis=0, return_counts=True)
    written = rates.fit("auto", FLOOR, rows[:, :3], rows[:, 3], assurance=0.9, selector="best")
    counted = rates.fit("auto", FLOOR, lines[:, :3], lines[:, 3], counts=counts, assurance=0.9, selector="best")
    assert counted.verdict.assurance.rows == len(rows)
    np.testing.assert_allclose(counted.decision_function(lines[:, :3]), written.decision_function(lines[:, :3]))


def test_a_network_holds_rows_out_and_the_assurance_is_saved(backend, tmp_path):
    classifier = rates.fit(ks.MLP(hidden=()), FLOOR, X, Y, assurance=0.9, selector="best", steps=100)
    assurance = classifier.verdict.assurance
    assert (assurance.is_met, round(assurance.rows, -1)) == (True, 1330)
    assert 0.8 <= classifier.verdict.requirements[0].value < 0.88
    classifier.save(tmp_path / "model.karush")
    assert ks.load(tmp_path / "model.karush").verdict.assurance == assurance


def test_what_only_a_models_own_rows_allow_is_infeasible():
    x = np.random.default_rng(0).normal(size=(200, 150))
    problem = P("error()", ["recall() >= 0.85", "fpr() <= 0.15"])
    assert rates.fit("linear", problem, x, Y[:200]).verdict.feasible
    with pytest.raises(ks.InfeasibleError, match="held-out rows"):
        rates.fit("linear", problem, x, Y[:200], assurance=0.9)


@pytest.mark.parametrize("seed", range(3))
def test_the_fixed_sequence_ends_near_the_boldest_certified_classifier(seed):
    classifier = fit(FLOOR, confidence=0.95, seed=seed)
    (finding,) = classifier.certificate.findings
    assert classifier.certificate.certified
    one_sided_width = 1.645 * np.sqrt(0.8 * 0.2 / finding.rows)
    assert -finding.violation < one_sided_width + 0.03


@attrs.frozen
class Watched(ks.LinearModel):
    """Notes the first feature of each row that it is fitted on."""

    seen: set = attrs.field(factory=set, eq=False, kw_only=True)

    def fold_fitter(self, x, folds):
        self.seen.update(x[:, 0].tolist())
        return super().fold_fitter(x, folds)


@pytest.mark.parametrize(
    ("constraints", "is_counted"),
    [
        (["recall() >= 0.8"], Y),
        (["fpr(where={'g': True}) <= 0.2"], ~Y & COLUMNS["g"]),
        (["precision() >= 0.7"], np.ones(len(Y), bool)),
        ([], np.zeros(len(Y), bool)),
    ],
)
def test_a_certificate_takes_only_the_rows_that_it_counts(constraints, is_counted):
    model = Watched()
    classifier = fit(P("error()", constraints), model=model, confidence=0.95)
    was_seen = np.isin(X[:, 0].astype(np.float32), np.array(list(model.seen), np.float32))
    assert classifier.certificate.certified
    assert was_seen[~is_counted].all()
    assert np.sum(~was_seen) == pytest.approx(0.4 * is_counted.sum(), rel=0.15)
    assert ("went back into the fit" in str(classifier.certificate)) == (not is_counted.all())
    assert classifier.label_probability(NEW_X).mean() == pytest.approx(OF_LABEL.mean(), abs=0.025)


@pytest.mark.parametrize("value", [90, 1.0, 0.2, True])
def test_an_assurance_that_is_no_chance_is_refused(value):
    with pytest.raises(ks.InputError, match="assurance must be"):
        fit(FLOOR, assurance=value)
