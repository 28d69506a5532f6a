"""In panel data, an assurance and a certificate are about new individuals."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import karush as ks
from karush import rates
from karush.estimators import ConstrainedClassifier
from karush.toolkit.data import Dataset, as_lazy

pytestmark = pytest.mark.filterwarnings("ignore:.*'customer' is left out", "ignore:The classifier meets")

FLOOR = rates.RateProblem("fpr()", ["recall() >= 0.8"])
CUSTOMERS = 400
MONTHS = 10


def draw(customers, months, seed):
    """Trees can learn each customer's label by heart from the four steady columns."""
    random = np.random.default_rng(seed)
    steady = random.normal(size=(customers, 4))
    labels = steady[:, 0] + random.normal(size=customers) > 0
    customer = np.repeat(np.arange(customers), months)
    month = np.tile(np.arange(months), customers)
    return np.column_stack([steady[customer], month]), labels[customer], customer


X, Y, CUSTOMER = draw(CUSTOMERS, MONTHS, 0)
NEW_X, NEW_Y, _ = draw(5000, 1, 1)


def as_frame(x, customer):
    return pd.DataFrame(x).add_prefix("x").assign(customer=[f"C{number}" for number in customer])


def test_an_assurance_counts_individuals_and_holds_on_new_ones():
    told, untold = (
        rates.fit("trees", FLOOR, X, Y, individuals=individuals, assurance=0.9, selector="best")
        for individuals in (CUSTOMER, None)
    )
    assert told.verdict.assurance.rows == pytest.approx(CUSTOMERS)
    assert told.verdict.requirements[0].rows == pytest.approx(Y.sum() / MONTHS)
    assert told.predict(NEW_X)[NEW_Y].mean() > 0.78
    assert untold.predict(NEW_X)[NEW_Y].mean() < 0.6


def test_a_network_holds_out_whole_individuals(backend):
    classifier = rates.fit(ks.MLP(hidden=()), FLOOR, X, Y, individuals=CUSTOMER, assurance=0.9, steps=30)
    assert classifier.verdict.assurance.rows == pytest.approx(CUSTOMERS / 3, abs=1)


def test_rows_that_differ_within_an_individual_keep_their_worth_for_an_assurance_but_not_for_a_certificate():
    x, y, _ = draw(4000, 1, 2)
    by_shop = rates.fit("linear", FLOOR, x, y, individuals=np.arange(4000) // 10, assurance=0.9, selector="best")
    assurance = by_shop.verdict.assurance
    if_independent = stats.norm.ppf(assurance.chance) * np.sqrt(0.8 * 0.2 / y.sum())
    assert -assurance.prospects[0].violation == pytest.approx(if_independent, rel=0.15)
    assert by_shop.certify(NEW_X, NEW_Y, individuals=np.arange(5000) // 10).rows == pytest.approx(500)


def test_a_false_floor_is_seldom_certified_on_a_panel():
    """The true recall is 0.79. Counted by rows, a quarter of such samples would be certified."""
    classifier = rates.fit(None, FLOOR, np.repeat([0.0, 1.0], 5), np.repeat([0, 1], 5), solver="thresholds")
    random = np.random.default_rng(0)
    customer = np.repeat(np.arange(100), 20)
    certified = []
    for _ in range(100):
        scores = (random.random(100) < 0.79)[customer] + random.uniform(-0.01, 0.01, len(customer))
        certified.append(classifier.certify(scores, np.ones(len(customer), int), individuals=customer).certified)
    assert np.mean(certified) <= 0.05


@pytest.mark.parametrize("options", [{}, {"confidence": 0.95}], ids=["assurance", "certificate"])
def test_the_estimator_finds_the_individuals(options):
    model = ConstrainedClassifier("fpr()", ["recall() >= 0.8"], **options).fit(as_frame(X, CUSTOMER), Y)
    assert "Rows with the same 'customer' are one individual's" in str(model.verdict_)
    assert model.predict(as_frame(NEW_X, range(5000)))[NEW_Y].mean() > 0.78
    x, y, customer = draw(300, MONTHS, 3)
    assert model.certify(as_frame(x, customer), y).rows == pytest.approx(300)


@pytest.mark.parametrize("store", [np.asarray, as_lazy])
def test_no_split_parts_an_individual(store):
    data = Dataset(store(X), Y, individuals=CUSTOMER).check()
    random = np.random.default_rng(0)
    rest, held_out = data.split(0.4, random)
    assert len(held_out) == pytest.approx(0.4 * len(X), rel=0.2)
    assert len(rest) + len(held_out) == len(X)
    assert not np.isin(np.asarray(held_out.individuals), np.asarray(rest.individuals)).any()
    _, folds = data.folds(5, random, strata=Y.astype(int))
    assert not np.ptp(folds.reshape(CUSTOMERS, MONTHS), axis=1).any()
    assert np.ptp(np.bincount(folds, Y)) <= MONTHS


def test_another_data_set_does_not_hide_the_individuals():
    problem = rates.RateProblem("error()", ["recall() >= 0.8", "positive_rate(on='other') <= 0.9"])
    others = {"other": rates.Dataset(NEW_X[:500])}
    classifier = rates.fit("linear", problem, X, Y, individuals=CUSTOMER, datasets=others, assurance=0.9)
    assert classifier.verdict.assurance.rows == pytest.approx(CUSTOMERS + 500)
