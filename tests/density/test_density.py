"""`TableDensity` against densities that are known, and on tables at the edges of what it takes."""

import json

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from scipy import stats
from sklearn.utils.estimator_checks import check_estimator

import karush as ks
from karush import flows
from karush.estimators import DIGLMRegressor, TableDensity
from karush.plugins.flows.tabular.grid import DecimalGrid

SMALL = {"hidden": (16, 16), "steps": 150}
NORMAL = stats.multivariate_normal([50, 0], [[100, 8], [8, 1]])


def test_the_density_and_its_conditionals_are_those_of_a_normal(backend):
    x = NORMAL.rvs(4000, random_state=0)
    x[np.random.default_rng(0).random(len(x)) < 0.3, 1] = np.nan
    model = TableDensity(**SMALL).fit(x)
    fresh = NORMAL.rvs(2000, random_state=1)
    assert (NORMAL.logpdf(fresh) + np.log(0.7) - model.log_prob(fresh)).mean() == pytest.approx(0.02, abs=0.04)

    given = model.sample(4000, given={"x1": 1.0}, random_state=0)["x0"]
    assert given.mean() == pytest.approx(58, abs=1)
    drawn = model.impute(fresh * [np.nan, 1], random_state=0)["x0"]
    assert np.std(drawn - 8 * fresh[:, 1]) == pytest.approx(6, rel=0.1)
    only_second = fresh[:19] * [np.nan, 1]
    expected = stats.norm.logpdf(fresh[:19, 1]) + np.log(0.7)
    assert np.abs(model.log_prob(only_second) - expected).mean() < 0.15


def test_probabilities_sum_to_one_and_are_the_shares_of_samples():
    random = np.random.default_rng(0)
    kind = random.choice(["a", "b"], 1000)
    count = random.poisson(np.where(kind == "a", 3, 9))
    model = TableDensity(**SMALL).fit({"kind": kind, "count": count})
    cells = pd.MultiIndex.from_product([["a", "b"], range(-5, 60)], names=["kind", "count"])
    probabilities = np.exp(model.log_prob(cells.to_frame()))
    shares = pd.DataFrame(model.sample(50_000, random_state=0)).value_counts(normalize=True)
    assert probabilities.sum() == pytest.approx(1, abs=0.005)
    np.testing.assert_allclose(shares.reindex(cells, fill_value=0), probabilities, atol=0.005)


def signed_mixture(rows):
    """Four rows in five are N(0, 1) with the weight 1, and the rest N(0, 0.5²) with the weight -1."""
    random = np.random.default_rng(0)
    is_negative = random.random(rows) < 0.2
    first = random.normal(0, np.where(is_negative, 0.5, 1))
    return np.c_[first, first + random.normal(size=rows)], np.where(is_negative, -1.0, 1.0)


@pytest.mark.parametrize("kind", ["table", "flow"])
def test_signed_weights_give_the_density_that_they_add_up_to(backend, kind):
    x, weights = signed_mixture(20_000)
    if kind == "table":
        model = TableDensity(hidden=(16, 16), steps=200, batch_size=512).fit(x, sample_weight=weights)
    else:
        model = flows.SplineFlow(2, layers=2, hidden=(16,)).fit(x, weights=weights, steps=200)
    points = np.stack(np.meshgrid(np.linspace(-4, 4, 81), np.linspace(-7, 7, 71)), -1).reshape(-1, 2)
    given_first = stats.norm.pdf(points[:, 1] - points[:, 0])
    wide, narrow = stats.norm.pdf(points[:, 0]), stats.norm.pdf(points[:, 0], scale=0.5)
    fitted = np.exp(model.log_prob(points))

    def total_variation(first):
        return np.abs(fitted - first * given_first).sum() * 0.1 * 0.2 / 2

    assert total_variation((0.8 * wide - 0.2 * narrow) / 0.6) < 0.09
    assert total_variation(0.8 * wide + 0.2 * narrow) > 0.14


@pytest.mark.parametrize("kind", ["table", "flow"])
def test_a_region_of_negative_weight_cannot_drive_the_loss_away(kind):
    x = np.random.default_rng(0).normal(size=(400, 2))
    weights = np.where(x[:, 0] > 1, -1.0, 1.0)
    if kind == "table":
        history = TableDensity(validation=0, **SMALL).fit(x, sample_weight=weights).history_
    else:
        history = flows.SplineFlow(2, layers=2).fit(x, weights=weights, steps=150, validation=0, penalty=0).history
    # A fifth of the net weight is negative, and each cell of it can gain at most log(100).
    assert history["objective"][0] - history["objective"].min() < 4


def test_weights_that_cancel_are_refused():
    with pytest.raises(ks.InputError, match="sum above 0"):
        TableDensity().fit(np.arange(100.0)[:, None], sample_weight=np.resize([1.0, -1.5], 100))


@pytest.mark.parametrize("copies", [1, 6])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_neither_the_file_nor_a_sample_holds_a_single_rows_value(copies, tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"pay": random.lognormal(10, 1, 300), "town": random.choice(["Ulm", "Rom"], 300)})
    table["bonus"] = np.where(np.arange(300) < 3, random.lognormal(9, 1, 300), 0)
    table["wealth"] = random.lognormal(18, 1, 300).round()
    table.loc[0, ["pay", "town", "wealth"]] = [98765432.1, "Lonely Farm", 987654321987]
    model = TableDensity(hidden=(8,), steps=5).fit(pd.concat([table] * copies))
    model.save(tmp_path / "model")
    with safe_open(tmp_path / "model", "np") as file:
        text = file.metadata()["karush"]
        stored = [file.get_tensor(name).ravel() for name in file.keys()]  # noqa: SIM118
    json.loads(text, parse_float=lambda number: stored.append([float(number)]))
    samples = model.sample(2000, random_state=0)
    shown = np.concatenate([*stored, samples["pay"], samples["bonus"], samples["wealth"]])
    secrets = np.r_[table["pay"], table["bonus"][:3], table["wealth"]]
    assert not np.isclose(secrets[:, None], np.unique(shown), rtol=0, atol=1e-6).any()
    assert np.abs(shown - 987654321987).min() > 1e9
    assert "Lonely" not in text
    assert "Lonely Farm" not in samples["town"]


@pytest.mark.parametrize("kind", [TableDensity, DIGLMRegressor])
def test_samples_do_not_tell_the_size_of_one_extreme_value(kind):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"pay": random.lognormal(10.5, 0.5, 1000).round(), "age": random.integers(18, 80, 1000)})
    usual_greatest = table["pay"].max()
    table.loc[7, "pay"] = 5e8
    samples = (
        kind(hidden=(8,), steps=5).fit(table, table["age"] + random.normal(size=1000)).sample(20_000, random_state=0)
    )
    pay = (samples if kind is TableDensity else samples[0])["pay"]
    assert usual_greatest / 2 < pay.max() < 3 * usual_greatest


@pytest.mark.parametrize(
    "column",
    [
        np.full(60, 2.5),
        np.resize([True, False], 60),
        np.resize([10.0, 25.0, 100.0], 60),
        np.r_[np.full(52, np.nan), np.arange(8.0)],
        1e-30 * np.random.default_rng(0).normal(size=60),
        1e200 * np.random.default_rng(0).normal(size=60),
        1.7e18 + 1e9 * np.arange(60),
        np.random.default_rng(0).standard_cauchy(60).round(1).astype(np.float32),
    ],
    ids=["constant", "flag", "three values", "mostly missing", "tiny", "huge", "far from 0", "float32"],
)
def test_an_awkward_column_gives_finite_scores_and_samples_in_its_range(column):
    table = {"awkward": column, "other": np.random.default_rng(1).normal(size=60)}
    model = TableDensity(hidden=(8,), steps=10).fit(table)
    assert np.isfinite(model.log_prob(table)).all()
    drawn = model.sample(200, random_state=0)["awkward"].astype(float)
    assert np.nanmin(column) <= np.nanmin(drawn) <= np.nanmax(drawn) <= np.nanmax(column)
    if len(np.unique(column)) <= 3:
        assert set(drawn) == set(column.astype(float))


def test_a_wide_table_and_a_category_of_thousands_of_levels():
    random = np.random.default_rng(0)
    table = {f"x{column}": random.normal(size=12_500) for column in range(3)}
    table["shop"] = np.array([f"shop {row % 2500}" for row in range(12_500)], object)
    shops = TableDensity(hidden=(8,), steps=2).fit(table).sample(2000, random_state=0)["shop"]
    assert len(set(shops)) > 1000
    wide = random.normal(size=(100, 500))
    assert len(TableDensity(hidden=(8,), steps=2).fit(wide).sample(3)) == 500


def test_a_table_beyond_memory_gives_about_the_same_density(little_memory):
    model = TableDensity(**SMALL).fit(NORMAL.rvs(12_000, random_state=0))
    fresh = NORMAL.rvs(1000, random_state=1)
    assert model.score(fresh) == pytest.approx(NORMAL.logpdf(fresh).mean(), abs=0.08)


@pytest.mark.parametrize(
    ("values", "step"),
    [
        (np.arange(40) / 4, 0.25),
        (np.arange(40) * 0.1 + 0.2, 0.1),
        ((np.arange(40) / 100).astype(np.float32).astype(float), 0.01),
        (np.arange(40) * 5000.0, 5000),
        (19_000 + np.arange(40) / 24, 1 / 24),
        (np.random.default_rng(0).normal(size=40), None),
        (1e-20 * np.random.default_rng(0).normal(size=40), None),
    ],
)
def test_the_grid_of_a_column(values, step):
    grid = DecimalGrid.find(values)
    assert (grid and grid.step) == step


def test_the_detector_and_the_nearness_tell_good_samples_from_bad():
    training, held_out, good = NORMAL.rvs((3, 600), random_state=0)
    independent = np.random.default_rng(0).permuted(good, axis=0)
    assert flows.diagnostics.detector_auc(held_out, good, [False, False]) == pytest.approx(0.5, abs=0.06)
    assert flows.diagnostics.detector_auc(held_out, independent, [False, False]) > 0.65
    honest = flows.diagnostics.nearness(training, held_out, good, [False, False])
    assert honest.sample_distance == pytest.approx(honest.held_out_distance, rel=0.2)
    jittered = flows.diagnostics.nearness(training, held_out, training + 1e-6, [False, False])
    assert jittered.sample_copies == 0
    assert jittered.sample_distance < jittered.held_out_distance / 3


def test_scikit_learns_checks_pass():
    results = check_estimator(TableDensity(hidden=(4,), steps=2), on_fail=None, on_skip=None)
    assert {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"} == {}
