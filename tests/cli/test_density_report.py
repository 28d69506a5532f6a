"""The figures of a DIGLM's and a density model's report, counted again with scikit-learn and pandas."""

import html
import re

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from karush.estimators import DIGLMClassifier, DIGLMRegressor, TableDensity
from karush.report.density.columns import ReportColumn, rounded_quantiles
from karush.report.density.samples import SampleQuality
from karush.report.density.segments import segment_means

SMALL = {"layers": 1, "hidden": (8,), "steps": 80}


def shops(rows, seed):
    """Sales rise by 3 for each unit of the size, and by 2 in the city. The noise column has no effect."""
    random = np.random.default_rng(seed)
    columns = {"size": random.normal(size=rows), "noise": random.normal(size=rows)}
    frame = pd.DataFrame({**columns, "place": random.choice(["city", "town"], rows)})
    return frame, 3 * frame["size"] + 2 * (frame["place"] == "city") + random.normal(size=rows)


def test_a_regressor_beside_its_plain_glm():
    model = DIGLMRegressor(**SMALL).fit(*shops(600, 0))
    frame, y = shops(500, 1)
    weights = 1 + frame.index % 3
    report = model.report(frame, y, weights)
    summary = report.assessments[0].summary()
    for figures, estimator in ((summary, model), (summary["baseline"], model.baseline())):
        lower, upper = estimator.predict_interval(frame).T
        expected = {
            "root mean squared error": metrics.root_mean_squared_error(
                y, estimator.predict(frame), sample_weight=weights
            ),
            "label negative log-likelihood": -np.average(estimator.label_log_prob(frame, y), weights=weights),
            "coverage of 95% intervals": np.average(y.between(lower, upper), weights=weights),
            "mean width of 95% intervals": np.average(upper - lower, weights=weights),
        }
        assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=1e-4)

    (city,) = (each for each in summary["segments"] if each["name"] == "city")
    is_city = frame["place"] == "city"
    is_covered = y.between(*model.predict_interval(frame).T)
    assert city["rows"] == is_city.sum()
    assert city["means"]["Coverage"] == pytest.approx(np.average(is_covered[is_city], weights=weights[is_city]))

    # Two draws of a standard normal differ by 2 / sqrt(pi) on average, and half of the rows change their place.
    changes = {each["column"]: each["change"] for each in summary["effects"]}
    assert changes == pytest.approx({"size": 3 * 2 / np.sqrt(np.pi), "place": 1, "noise": 0}, abs=0.3)
    size = report.assessments[0].effects[0]
    assert np.polyfit(size.grid, size.curves[0], 1)[0] == pytest.approx(3, abs=0.2)

    page = html.unescape(report.html())
    for expected in [*str(report).splitlines()[:3], *re.findall(r"\d+\.\d{3,}", str(report)), "Plain GLM"]:
        assert expected in page


@pytest.mark.parametrize("edges", [[1], [-1, 3]])
def test_a_classifier_with_no_plain_glm_is_set_beside_the_shares_of_the_classes(edges):
    frame, amount = shops(400, 0)
    y = np.digitize(amount, edges)
    model = DIGLMClassifier(density_weight=0.1, **SMALL).fit(frame, y)
    summary = model.assess(frame, y).summary()
    shares = np.bincount(y) / len(y)
    assert summary["accuracy"] == pytest.approx(model.score(frame, y))
    assert (summary["baseline"]["name"], summary["baseline"]["accuracy"]) == ("No features", shares.max())
    assert summary["baseline"]["label negative log-likelihood"] == pytest.approx(-shares @ np.log(shares))
    assert summary["effects"][0]["column"] == "size"
    if len(edges) == 1:
        assert summary["AUC"] == pytest.approx(metrics.roc_auc_score(y, model.predict_proba(frame)[:, 1]))
    assert np.isnan(model.assess(frame[:3], y[:3]).summary()["accuracy"])


def test_a_density_gains_the_mutual_information_over_independent_columns():
    random = np.random.default_rng(0)
    first = random.choice(["a", "b"], 1000)
    frame = pd.DataFrame({"first": first, "same": first, "other": random.choice(["x", "y"], 1000)})
    summary = TableDensity(hidden=(8, 16), steps=200).fit(frame).assess(frame).summary()
    losses = [summary["negative log-likelihood"], summary["baseline"]["negative log-likelihood"]]
    assert losses == pytest.approx([2 * np.log(2), 3 * np.log(2)], abs=0.1)
    assert summary["samples"]["detector_auc"] < 0.6 < 0.7 < summary["samples"]["independent_auc"]


def test_samples_that_copy_the_rows_are_found_out():
    real, fresh = np.random.default_rng(0).normal(size=(2, 500, 3))
    columns = [ReportColumn(name) for name in "abc"]
    copied, honest = (SampleQuality.of(columns, real, np.ones(500), drawn).tests.nearness for drawn in (real, fresh))
    assert (copied.sample_copies, copied.held_out_copies, copied.sample_distance) == (0.8, 0, 0)
    assert (honest.sample_copies, honest.sample_distance) == (0, pytest.approx(honest.held_out_distance, rel=0.25))


def test_no_segment_or_edge_gives_away_a_row():
    codes = np.repeat([0.0, 1, 2], [60, 40, 1])
    segments = segment_means([ReportColumn("town", ["a", "b", "lone"])], [codes], np.ones(101), {"label": codes})
    assert [each.name for each in segments] == ["a"]
    salaries = np.random.default_rng(0).lognormal(11, 0.5, 101).round()
    assert (rounded_quantiles(salaries, [0.2, 0.4, 0.6, 0.8]) % 1000 == 0).all()
