"""What the samples of a `TableDensity` keep of a table, on one that has every awkward kind of column."""

import numpy as np
import pandas as pd
import pytest

import karush as ks
from karush.estimators import TableDensity

REGION_OF_TOWN = {f"town {number}": ["north", "south", "west"][number % 3] for number in range(18)}
TAX_OF_REGION = {"north": 0.07, "south": 0.19, "west": 0.1}


def orders(rows, seed):
    random = np.random.default_rng(seed)
    town = pd.Series(random.choice(list(REGION_OF_TOWN), rows))
    region = town.map(REGION_OF_TOWN)
    quantity = 1 + random.poisson(3, rows)
    price = random.lognormal(np.where(region == "north", 3.5, 2.5), 0.3).round(2)
    tip = np.where(random.random(rows) < 0.6, 0, random.gamma(2, 2, rows).round(1))
    fee = random.gamma(3, 4, rows).round(2)
    ordered = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 1500, rows), "D")
    limit = 500 * random.integers(1, 60, rows)
    return pd.DataFrame(
        {
            "extras": (tip + fee).round(2),
            "goods": (quantity * price).round(2),
            "town": town,
            "region": region,
            "tax": region.map(TAX_OF_REGION),
            "quantity": quantity,
            "price": price,
            "tip": tip,
            "fee": fee,
            "ordered": ordered,
            "shipped": ordered + pd.to_timedelta(random.poisson(2, rows), "D"),
            "limit": limit,
            "used": (limit * random.random(rows)).round(),
            "age": np.where(random.random(rows) < 0.2, np.nan, random.integers(18, 80, rows)),
        }
    )


ORDERS = orders(1500, seed=0)


@pytest.fixture(scope="module", params=["torch", "tensorflow"])
def model(request):
    return TableDensity(hidden=(32, 32), steps=400, batch_size=64, backend=request.param).fit(ORDERS)


def assert_keeps_relations(rows):
    np.testing.assert_allclose(rows["extras"], rows["tip"] + rows["fee"], atol=1e-9)
    np.testing.assert_allclose(rows["goods"], rows["quantity"] * rows["price"], atol=0.011)
    assert (rows["region"] == rows["town"].map(REGION_OF_TOWN)).all()
    assert (rows["tax"] == rows["region"].map(TAX_OF_REGION)).all()
    assert (rows["used"] <= rows["limit"]).all()
    assert (rows["shipped"] - rows["ordered"]).dt.days.between(0, 12).all()


def test_samples_keep_support_decimals_and_point_masses(model):
    rows = pd.DataFrame(model.sample(4000, random_state=0))
    assert list(rows) == list(ORDERS)
    assert (rows[["price", "tip", "fee", "used"]] >= 0).all(axis=None)
    for name, decimals in {"price": 2, "goods": 2, "tip": 1, "age": 0}.items():
        assert rows[name].equals(rows[name].round(decimals))
    assert (rows["limit"] % 500 == 0).all()
    assert rows["quantity"].dtype.kind == "i"
    assert (rows["tip"] == 0).mean() == pytest.approx(0.6, abs=0.05)
    assert rows["age"].isna().mean() == pytest.approx(0.2, abs=0.04)


def test_samples_keep_relations_and_copy_no_row(model):
    rows = pd.DataFrame(model.sample(4000, random_state=0))
    assert_keeps_relations(rows)
    assert rows.merge(ORDERS, on=["price", "fee", "used"]).empty


@pytest.mark.parametrize(
    "given", [{"region": "north"}, {"extras": 25.5}, {"shipped": pd.Timestamp("2021-06-01"), "used": 20_000}]
)
def test_given_cells_are_kept_with_their_relations(model, given):
    rows = pd.DataFrame(model.sample(500, given=given, random_state=0))
    for name, value in given.items():
        assert (rows[name] == value).all()
    assert_keeps_relations(rows)


def test_given_conditions_in_either_direction(model):
    north = model.sample(2000, given={"region": "NORTH"}, random_state=0)
    assert np.log(north["price"]).mean() == pytest.approx(3.5, abs=0.1)
    dear = model.sample(2000, given={"price": 40.0}, random_state=0)
    # It is a third without the condition, and nearly 1 in truth. This network is small, and trained briefly.
    assert (dear["region"] == "north").mean() > 0.8


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"regoin": "north"}, "region"),
        ({"region": "east"}, "east"),
        ({"price": "cheap"}, "cheap"),
        ({"price": None}, "no value"),
        ({"price": [1, 2]}, "one value"),
        ("north", "dict"),
    ],
)
def test_a_bad_condition_names_its_cause(model, given, cause):
    with pytest.raises(ks.InputError, match=cause):
        model.sample(5, given=given)


def test_imputation_fills_only_the_gaps_and_uses_the_relations(model):
    truth = orders(200, seed=1)
    rows = truth.assign(note="kept")
    for start, name in enumerate(["fee", "region", "price", "ordered"]):
        rows.loc[start::4, name] = None
    filled = pd.DataFrame(model.impute(rows))
    assert filled.notna().all(axis=None)
    assert (filled == rows).equals(rows.notna())
    np.testing.assert_allclose(filled["fee"], truth["fee"])
    np.testing.assert_allclose(filled["price"], truth["price"], atol=0.011)
    assert (filled["region"] == truth["region"]).all()
    assert (filled["ordered"] - truth["ordered"]).dt.days.abs().max() <= 8
    pd.testing.assert_frame_equal(pd.DataFrame(model.impute(rows[:7])), filled[:7])


def test_a_seed_draws_the_imputations(model):
    rows = orders(300, seed=1).assign(age=np.nan)
    assert np.std(model.impute(rows)["age"]) < 8
    assert np.std(model.impute(rows, random_state=0)["age"]) == pytest.approx(62 / 12**0.5, abs=3)


def test_outliers_are_flagged_at_the_stated_rate(model):
    fresh = orders(2000, seed=2)
    assert model.is_outlier(fresh, 0.1).mean() == pytest.approx(0.1, abs=0.05)
    few = fresh[:15]
    for strange in (few.assign(fee=np.nan), few.assign(town="Atlantis"), few.assign(age=1e20)):
        assert model.is_outlier(strange).all()
        assert np.isfinite(model.log_prob(strange)).all()
    assert model.is_outlier(few.assign(extras=few["extras"] + 1)).mean() > 0.9


def test_a_saved_model_gives_the_same_answers(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = ks.load(tmp_path / "model")
    np.testing.assert_equal(loaded.sample(50, random_state=0), model.sample(50, random_state=0))
    np.testing.assert_equal(loaded.log_prob(ORDERS[:50]), model.log_prob(ORDERS[:50]))
    np.testing.assert_equal(loaded.is_outlier(ORDERS[:50]), model.is_outlier(ORDERS[:50]))
