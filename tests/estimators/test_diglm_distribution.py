"""The label's whole distribution from the DIGLM estimators, on tables whose true one is known."""

import attrs
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import karush as ks
from karush import glm
from karush.estimators import DIGLMClassifier, DIGLMRegressor
from karush.plugins.models.diglm.augmented.columns import NumericColumn
from karush.toolkit.data import lazy
from karush.toolkit.tables import table

SMALL_FLOW = {"layers": 1, "hidden": (16,)}


def prices(rows, seed):
    """Lognormal prices. Their spread depends on a column that leaves the median alone, and `width` follows `size`."""
    random = np.random.default_rng(seed)
    size = random.normal(size=rows)
    frame = pd.DataFrame(
        {
            "size": size,
            "width": size + random.normal(0, 0.5, rows),
            "risk": random.uniform(-1, 1, rows),
            "town": random.choice(["Ulm", "Rom"], rows),
        }
    )
    median = 100 * np.exp(0.6 * size + 0.4 * np.sin(3 * size) * (frame["town"] == "Ulm"))
    truth = stats.lognorm(0.15 * np.exp(frame["risk"]), scale=median)
    return frame, pd.Series(truth.rvs(random_state=random).round(2), name="price"), truth


FRESH, FRESH_PRICES, TRUTH = prices(3000, 1)


@pytest.fixture(scope="module", params=["torch", "tensorflow"])
def model(request):
    frame, y, _ = prices(3000, 0)
    return DIGLMRegressor(backend=request.param, **SMALL_FLOW).fit(frame, y)


def is_covered(model, frame, y, level=0.9):
    lower, upper = model.predict_interval(frame, level).T
    return (lower <= y) & (y <= upper)


def test_it_is_near_the_truth_and_far_from_its_plain_glm(model):
    best = TRUTH.logpdf(FRESH_PRICES).mean()
    assert model.label_log_prob(FRESH, FRESH_PRICES).mean() > best - 0.1
    assert model.baseline().label_log_prob(FRESH, FRESH_PRICES).mean() < best - 0.3
    assert np.median(np.abs(model.predict(FRESH) / TRUTH.mean() - 1)) < 0.04


def test_intervals_hold_in_each_segment_and_quantiles_keep_their_order_and_sign(model):
    by_risk = is_covered(model, FRESH, FRESH_PRICES).groupby(pd.qcut(FRESH["risk"], 3), observed=True).mean()
    assert by_risk.between(0.85, 0.95).all()
    quantiles = model.predict_quantiles(FRESH, [1e-4, 0.05, 0.5, 0.95])
    assert (np.diff(quantiles, prepend=0) > 0).all()
    np.testing.assert_allclose(quantiles[:, [1, 3]], model.predict_interval(FRESH, 0.9))


@pytest.mark.parametrize("levels", [[0.5, 1.0], [], 0.5, [5, 95], ["low"], [np.nan]])
def test_bad_levels(model, levels):
    with pytest.raises(ks.InputError, match="levels must be a list of numbers between 0 and 1"):
        model.predict_quantiles(FRESH, levels)


def test_a_missing_label_has_no_term_and_an_impossible_one_no_probability(model):
    assert model.label_log_prob(FRESH[:2], [np.nan, -1.0]).tolist() == [0, -np.inf]


@pytest.mark.filterwarnings("ignore:Most rows of the column")
@pytest.mark.parametrize("column", ["size", "town"])
def test_a_missing_value_widens_the_interval_enough(model, column):
    frame, y = FRESH[:500], FRESH_PRICES[:500]
    without = frame.assign(**{column: None})
    assert 0.85 < is_covered(model, without, y).mean() < 0.96
    assert np.diff(model.predict_interval(without)).mean() > 1.1 * np.diff(model.predict_interval(frame)).mean()
    assert model.predict(without).mean() == pytest.approx(model.predict(frame).mean(), rel=0.05)
    assert -np.inf < model.label_log_prob(without, y).mean() < model.label_log_prob(frame, y).mean()


def test_rows_with_and_without_missing_values_do_not_affect_each_other(model):
    mixed = FRESH[:6].assign(size=[np.nan, 1, 0, np.nan, 0, np.nan])
    one_by_one = [model.predict_interval(mixed[row : row + 1])[0] for row in range(6)]
    np.testing.assert_allclose(model.predict_interval(mixed), one_by_one, rtol=1e-6)


def test_an_imputed_value_is_near_its_conditional_mean(model):
    frame = FRESH[:200]
    filled = pd.DataFrame(model.impute(frame.assign(size=frame["size"].where(frame.index < 100))))
    pd.testing.assert_frame_equal(filled[:100], frame[:100], check_dtype=False)
    assert np.abs(filled["size"] - 0.8 * frame["width"])[100:].mean() < 0.15


def test_samples_follow_what_is_given_and_keep_the_labels_sign_and_decimals(model):
    columns, y = model.sample(2000, given={"town": "Rom", "width": 1.0}, random_state=0)
    assert (set(columns["town"]), set(columns["width"])) == ({"Rom"}, {1.0})
    assert columns["size"].mean() == pytest.approx(0.8, abs=0.15)
    assert (y > 0).all()
    np.testing.assert_array_equal(y, y.round(2))
    columns, y = model.sample(500, given={"price": 200, "town": "Rom"}, random_state=0)
    assert set(y) == {200}
    assert np.median(columns["size"]) == pytest.approx(np.log(2) / 0.6, abs=0.15)


def test_the_predictor_is_linear_in_the_latent_code(model):
    x = model.encoder_.matrix(model._table(FRESH))
    code = np.column_stack([model.model_.latent(x), np.ones(len(x))])
    predictor = model.model_(x)[:, 0]
    np.testing.assert_allclose(code @ np.linalg.lstsq(code, predictor)[0], predictor, atol=1e-6)


def test_a_file_has_the_same_distribution_and_none_of_the_rows_values(model, tmp_path):
    model.save(tmp_path / "model.karush")
    loaded = ks.load(tmp_path / "model.karush")
    rows = FRESH[:10].assign(size=[np.nan, *range(9)])
    for pair in ((loaded, model), (loaded.baseline(), model.baseline())):
        np.testing.assert_array_equal(*(each.predict_interval(rows) for each in pair))
    frame, _, _ = prices(3000, 0)
    knots = np.concatenate([column.knots for column in loaded.model_.columns.numeric])
    assert len(knots) > 100
    assert np.intersect1d(knots, frame[["size", "width", "risk"]]).tolist() == []


def test_on_linear_rows_it_is_as_good_as_the_plain_glm():
    random = np.random.default_rng(0)
    x = random.normal(size=(2400, 6))
    mean = x @ np.arange(6) / 5
    y = mean + random.normal(size=2400)
    fitted = DIGLMRegressor(**SMALL_FLOW).fit(x[:400], y[:400])
    ours, plain = (np.mean((each.predict(x[400:]) - y[400:]) ** 2) for each in (fitted, glm.fit(x[:400], y[:400])))
    assert ours < 1.05 * plain


@pytest.mark.parametrize("kind", ["counts", "zeros", "shares", "negative"])
def test_the_default_keeps_to_the_labels_support(kind):
    random = np.random.default_rng(0)
    x = random.normal(size=(1600, 2))
    counts = random.poisson(np.exp(x[:, 0]))
    amounts = random.gamma(2, 1, 1600)
    y = {"counts": counts, "zeros": counts * amounts, "shares": special.expit(3 * x[:, 0] + amounts - 2)}.get(
        kind, -amounts
    )
    fitted = DIGLMRegressor(**SMALL_FLOW).fit(x[:600], y[:600])
    low, high = {"shares": (0, 1), "negative": (-np.inf, 0)}.get(kind, (0, np.inf))
    for values in (fitted.predict(3 * x), fitted.predict_interval(3 * x, 0.99), fitted.sample(500, random_state=0)[1]):
        assert low <= values.min() <= values.max() <= high
    assert is_covered(fitted, x[600:], y[600:]).mean() > 0.85


def test_a_named_family_gets_a_dispersion_for_each_row():
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (2000, 2))
    fitted = DIGLMRegressor("gaussian", **SMALL_FLOW).fit(x, random.normal(x[:, 0], np.exp(x[:, 1])))
    calm, wild = np.diff(fitted.predict_interval([[0, -0.7], [0, 0.7]]))[:, 0]
    assert wild / calm == pytest.approx(np.exp(1.4), rel=0.3)


def test_negative_weights_take_a_part_of_a_class_away(backend):
    """Class 1 is N(0, 1) less 0.4 of N(0, 0.5²), class 0 is 0.6 of N(1, 1), and a fifth of the weights are negative."""
    random = np.random.default_rng(0)
    part = random.choice(3, 30_000, p=[0.5, 0.2, 0.3])
    x = random.normal(np.array([0, 0, 1])[part], np.array([1, 0.5, 1])[part])
    fitted = DIGLMClassifier(layers=2, hidden=(16,))
    fitted.fit(x[:, None], part < 2, sample_weight=np.where(part == 1, -1, 1))
    grid = np.linspace(-1.5, 2, 36)
    ones = stats.norm.pdf(grid) - 0.4 * stats.norm.pdf(grid, 0, 0.5)
    zeros = 0.6 * stats.norm.pdf(grid, 1)
    assert np.abs(fitted.predict_proba(grid[:, None])[:, 1] - ones / (ones + zeros)).mean() < 0.03
    assert np.abs(np.exp(fitted.score_samples(grid[:, None])) - (ones + zeros) / 1.2).mean() < 0.025


def test_negative_weights_cancel_a_background_in_a_joint_fit(backend):
    """The classes are N(0, 1) and N(1.5, 1). The other rows are a background of class 1, half of weight -1."""
    random = np.random.default_rng(0)
    part = random.choice(4, 30_000, p=[0.3, 0.3, 0.2, 0.2])
    x = random.normal(np.array([0, 1.5, 0.3, 0.3])[part], np.array([1, 1, 0.7, 0.7])[part])
    fitted = DIGLMClassifier(density_weight=0.5, steps=300, **SMALL_FLOW)
    fitted.fit(x[:, None], part > 0, sample_weight=np.where(part == 3, -1, 1))
    grid = np.linspace(-1, 2.5, 36)
    assert np.abs(fitted.predict_proba(grid[:, None])[:, 1] - special.expit(1.5 * grid - 1.125)).mean() < 0.03


def test_a_category_of_many_levels_predicts_and_is_sampled_whole(tmp_path):
    random = np.random.default_rng(0)
    codes = random.permutation(np.repeat(np.arange(900), 10))
    frame = pd.DataFrame({"shop": [f"shop {code}" for code in codes]})
    y = random.normal(size=900)[codes] + random.normal(0, 0.3, 9000)
    DIGLMRegressor(steps=30, **SMALL_FLOW).fit(frame[:8500], y[:8500]).save(tmp_path / "model.karush")
    fitted = ks.load(tmp_path / "model.karush")
    assert fitted.score(frame[8500:], y[8500:]) > 0.85
    assert np.exp(fitted.score_samples(frame.drop_duplicates())).sum() == pytest.approx(1, abs=1e-3)
    assert fitted.is_outlier(frame[8500:]).mean() < 0.1
    assert len(set(fitted.sample(10_000, random_state=0)[0]["shop"])) > 890
    for shop in frame["shop"][:3]:
        _, drawn = fitted.sample(100, given={"shop": shop}, random_state=0)
        assert drawn.mean() == pytest.approx(y[frame["shop"] == shop].mean(), abs=0.4)
    lower, upper = fitted.predict_interval({"shop": None})[0]
    assert upper - lower == pytest.approx(4 * y.std(), rel=0.3)


def test_the_unit_and_origin_of_the_label_change_no_likelihood():
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 2))
    y = np.sin(2 * x[:, 0]) + random.normal(0, 0.3, 400)
    found = []
    for unit, origin in ((1, 0), (1e-20, 0), (1, 1e6)):
        fitted = DIGLMRegressor(steps=28, **SMALL_FLOW).fit(x, unit * y + origin)
        found.append(fitted.label_log_prob(x, unit * y + origin).mean() + np.log(unit))
    assert np.ptp(found) < 0.01


def test_a_table_that_is_read_from_disk_in_parts(monkeypatch):
    monkeypatch.setattr(table, "PART_CELLS", 4000)
    monkeypatch.setattr(lazy, "MAX_BYTES", 300_000)
    frame, y, _ = prices(3000, 0)
    frame["shop"] = [f"shop {row % 550}" for row in range(3000)]
    frame["log_size"] = 0.0
    fitted = DIGLMRegressor(steps=100, offset="log_size", **SMALL_FLOW).fit(frame, y, sample_weight=1 + frame["risk"])
    fresh = FRESH.assign(shop="shop 7", log_size=0.0)
    assert fitted.label_log_prob(fresh, FRESH_PRICES).mean() > TRUTH.logpdf(FRESH_PRICES).mean() - 0.3


@pytest.mark.parametrize("others", [np.zeros(300), np.linspace(20, 60, 300)], ids=["zeros", "ages"])
def test_what_is_kept_of_a_column_does_not_tell_one_wild_value_from_another(others):
    first, second = (NumericColumn.fit(0, np.r_[others, wild], None, 256) for wild in (918_273_645, 900_000_000))
    np.testing.assert_equal(attrs.astuple(first), attrs.astuple(second))


def test_intervals_from_sixty_rows_cover_about_their_level():
    fits = (DIGLMRegressor(layers=1, hidden=(4,)).fit(*prices(60, seed)[:2]) for seed in range(2, 8))
    assert np.mean([is_covered(fitted, FRESH, FRESH_PRICES).mean() for fitted in fits]) > 0.8
