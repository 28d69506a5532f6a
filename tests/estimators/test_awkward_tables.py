"""Labels, codes and dates that a careless encoding would lose."""

import numpy as np
import pandas as pd
import pytest

import karush as ks
from karush.estimators import ConstrainedClassifier, DIGLMClassifier, DIGLMRegressor

X = np.random.default_rng(0).normal(size=(300, 1))
IS_HIGH = X[:, 0] > 0
CLASSIFIERS = [ConstrainedClassifier(steps=100), DIGLMClassifier(layers=1, hidden=(8,), steps=100)]


@pytest.mark.parametrize("classifier", CLASSIFIERS, ids=["constrained", "diglm"])
@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (np.where(IS_HIGH, np.where(np.arange(300) % 9, "Yes", "yes "), "No"), ["No", "Yes"]),
        (np.where(IS_HIGH, 2.5, 1.5), [1.5, 2.5]),
        (np.where(IS_HIGH, "3.10", "3.1"), ["3.1", "3.10"]),
    ],
    ids=["spellings", "fractions", "versions"],
)
@pytest.mark.filterwarnings("ignore:In the column 'y'")
def test_two_labels_are_two_classes(classifier, y, classes):
    classifier.fit(X, y)
    assert classifier.classes_.tolist() == classifier.predict([[-2.0], [2.0]]).tolist() == classes
    assert classifier.score(X, y) > 0.95


@pytest.mark.parametrize(
    "groups", [["3.1", "3.10"], pd.array([2**53, 2**53 + 1, None], "Int64")], ids=["versions", "long ids"]
)
def test_groups_that_differ_get_a_requirement_each(groups):
    frame = pd.DataFrame({"x": X[:, 0], "g": pd.Series(groups).take(np.arange(300) % len(groups)).array})
    model = ConstrainedClassifier(subject_to=["recall(by='g') >= 0.5"], steps=50).fit(frame, IS_HIGH)
    assert len(model.verdict_.violations) == len(groups)


def test_a_misspelt_value_among_several_is_refused():
    frame = pd.DataFrame({"x": X[:, 0], "race": ["Black", "Asian", "White"] * 100})
    model = ConstrainedClassifier(subject_to=["recall(where={'race': ['Black', 'Asain']}) >= 0.5"], steps=50)
    with pytest.raises(ks.InputError, match="Did you mean 'Asian'"):
        model.fit(frame, IS_HIGH)


def test_masked_cells_are_missing():
    hidden = np.ma.array(np.where(np.arange(300)[:, None] % 10, X, 1e9), mask=np.arange(300) % 10 == 0)
    masked, with_gaps = (ConstrainedClassifier(steps=50).fit(x, IS_HIGH) for x in (hidden, hidden.filled(np.nan)))
    np.testing.assert_array_equal(masked.predict(hidden), with_gaps.predict(hidden.filled(np.nan)))


def test_400_codes_decide_the_label():
    random = np.random.default_rng(0)
    codes = random.integers(0, 400, 8000)
    frame = pd.DataFrame({"code": [f"c{code}" for code in codes], "noise": random.normal(size=8000)})
    y = (random.random(400) < 0.5)[codes]
    assert ConstrainedClassifier(steps=300).fit(frame[:6000], y[:6000]).score(frame[6000:], y[6000:]) > 0.99


def stays(rows, seed):
    random = np.random.default_rng(seed)
    admitted = pd.Timestamp("2019-01-01") + pd.to_timedelta(random.integers(0, 1826, rows), "D")
    nights = 1 + random.poisson(6, rows)
    frame = pd.DataFrame({"admitted": admitted, "discharged": admitted + pd.to_timedelta(nights, "D")})
    return frame, nights + random.normal(0, 0.3, rows)


def test_a_long_stay_is_learnt_from_two_dates():
    (frame, length), (fresh, fresh_length) = stays(2000, 0), stays(2000, 1)
    model = ConstrainedClassifier(steps=300).fit(frame, length > 7.5)
    assert model.score(fresh, fresh_length > 7.5) > 0.97


def test_a_diglm_learns_the_length_of_a_stay_and_nobody_leaves_before_arriving():
    model = DIGLMRegressor(layers=1, hidden=(16,), steps=300).fit(*stays(2000, 0))
    assert model.score(*stays(2000, 1)) > 0.97
    columns, _ = model.sample(5000, random_state=0)
    assert (columns["discharged"] > columns["admitted"]).all()


def test_numbers_in_another_unit_are_pointed_out():
    model = ConstrainedClassifier(steps=20).fit(pd.DataFrame({"height": 170 + 9 * X[:, 0]}), IS_HIGH)
    with pytest.warns(UserWarning, match="'height' are of another size than at the fit"):
        model.predict(pd.DataFrame({"height": 1.7 + 0.09 * X[:, 0]}))
