"""The rows of one individual count as one, and those of a product or a place do not."""

import attrs
import numpy as np
import pandas as pd
import pytest

from karush.toolkit.tables import Survey, TableEncoder, as_table
from karush.toolkit.tables.encoding import survey

pytestmark = pytest.mark.filterwarnings("ignore:.*(is left out|count as one)")


def panel(individuals=100, months=12):
    """The index is the individual."""
    random = np.random.default_rng(0)
    customers = pd.DataFrame(
        {
            "name": [f"Person {number}" for number in range(individuals)],
            "number": 10**6 + random.permutation(individuals),
            "salary": random.lognormal(10, 0.5, individuals).round(2),
            "birth": np.datetime64("1950-01-01") + random.choice(18_000, individuals, replace=False),
            "age": random.integers(20, 60, individuals),
            "town": random.choice(["Rom", "Ulm", "Oslo"], individuals),
        }
    )
    customers.loc[:3, "town"] = "Four"
    customers.loc[4:8, "town"] = "Five"
    rows = customers.loc[customers.index.repeat(months)]
    return rows.assign(month=np.tile(np.arange(months), individuals), balance=random.normal(size=len(rows)))


def uneven(frame):
    return frame[np.random.default_rng(0).random(len(frame)) < 0.2 + 0.1 * (frame.index % 8)]


def with_raises(frame):
    return frame.assign(salary=(frame["salary"] * 1.03 ** (frame["month"] // 12)).round(2))


def sales(products, rows=6000):
    random = np.random.default_rng(0)
    product = random.integers(products, size=rows)
    prices = random.lognormal(3, 1, products).round(2)
    return pd.DataFrame(
        {"sku": [f"S{each}" for each in product], "price": prices[product], "sold": random.random(rows)}
    )


def individuals_in(frame):
    return Survey.of(as_table(frame).parts).individuals


PANELS = {
    "no key": panel()[["salary", "birth", "balance"]],
    "numeric key": panel()[["number", "salary", "balance"]],
    "coarse attributes": panel(300)[["name", "age", "town", "month", "balance"]],
    "long, with a period": uneven(panel(40, 150))[["name", "salary", "month", "balance"]],
    "long, with a date": uneven(panel(40, 150))[["salary", "birth", "balance"]],
    "long and balanced": panel(40, 80)[["name", "salary", "balance"]],
    "short and uneven": uneven(panel(200, 24))[["name", "salary", "balance"]],
    "raises": with_raises(panel(100, 120))[["salary", "birth", "month", "balance"]],
    "raises, for few": with_raises(panel(30, 120))[["name", "salary", "month", "balance"]],
    "text": panel()[["salary", "birth", "balance"]].astype(str),
}


@pytest.mark.parametrize("kind", PANELS)
def test_each_individual_of_a_panel_is_found(kind):
    frame = PANELS[kind].sample(frac=1, random_state=0)
    np.testing.assert_array_equal(pd.factorize(individuals_in(frame))[0], pd.factorize(frame.index)[0])


def test_a_name_is_the_same_individual_however_it_is_typed():
    frame = panel()[["name", "salary", "month", "balance"]].astype({"name": object})
    clean = individuals_in(frame)
    frame.iloc[:3, 0] = ["PERSON 0", "Person\N{NO-BREAK SPACE}0", " Person 0"]
    np.testing.assert_array_equal(individuals_in(frame), clean)


def test_a_second_key_stands_in_where_the_first_is_missing_or_common():
    frame = panel(200)[["salary", "birth", "month", "balance"]]
    frame.loc[frame.index % 4 == 0, "birth"] = pd.NaT
    frame.loc[frame.index % 4 == 1, "salary"] = 0.0
    np.testing.assert_array_equal(pd.factorize(individuals_in(frame))[0], frame.index)


def test_the_label_can_be_the_attribute_that_shows_a_key():
    frame = panel()
    table = as_table(frame[["name", "balance"]])
    assert TableEncoder.fit(table).names == ["name", "balance"]
    assert TableEncoder.fit(attrs.evolve(table, labels=frame["salary"].to_numpy())).names == ["balance"]


def ordinary_tables():
    random = np.random.default_rng(0)
    noise = random.normal(size=6000)
    amount = random.lognormal(5, 1, 6000).round()
    angle = np.arange(6000) % 365 * 2 * np.pi / 365
    day = np.arange(6000) // 20
    weather = {name: random.normal(size=300)[day] for name in ("temperature", "rain")}
    postcode = random.integers(600, size=6000)
    measured = pd.DataFrame(random.normal(size=(3000, 3)), columns=list("abc"))
    working_days = pd.bdate_range("2020", periods=300)
    months = pd.date_range("2000", periods=300, freq="MS")
    bill = np.where(random.random(6000) < 0.5, random.choice(150, 6000) * 10.0, random.lognormal(8, 1, 6000).round(2))
    paid = np.where(noise > -1, np.sin(bill), amount)
    position = {name: random.normal(size=600).round(4)[postcode] for name in ("latitude", "longitude")}
    return {
        "coordinates": pd.DataFrame({**position, "z": noise}),
        "round amounts": pd.DataFrame({"bill": bill, "paid": paid, "z": noise}),
        "merchants": sales(300).set_axis(["Merchant ID", "latitude", "amount"], axis=1),
        "products": sales(60).rename(columns={"sku": "model"}),
        "seldom sold products": sales(300),
        "numbered products": panel()[["number", "salary", "month"]].set_axis(["Item No", "price", "week"], axis=1),
        "small places": sales(300).set_axis(["postcode", "altitude", "rent"], axis=1),
        "working days": pd.DataFrame({"day": working_days[day], **weather, "z": noise}),
        "months": pd.DataFrame({"month": months[day], **weather, "z": noise}),
        "derived numbers": pd.DataFrame({"amount": amount, "log": np.log(amount), "band": amount // 10, "z": noise}),
        "seasons": pd.DataFrame({"sine": np.sin(angle), "cosine": np.cos(angle), "z": noise}),
        "daily weather": pd.DataFrame({"day": np.datetime64("2020-01-01") + day, **weather, "z": noise}),
        "hierarchy": pd.DataFrame({"postcode": postcode, "county": [f"C{each % 40}" for each in postcode], "z": noise}),
        "some near copies": pd.concat([measured, measured[:1000].assign(c=noise[:1000])]),
    }


@pytest.mark.parametrize("kind", ordinary_tables())
def test_an_ordinary_table_has_no_individuals(kind):
    assert individuals_in(ordinary_tables()[kind]) is None


@pytest.mark.parametrize(
    ("columns", "header"),
    [
        (["name", "salary"], "store_manager"),
        (["name", "salary"], "postcode"),
        (["name", "birth"], "shop"),
        (["number", "name"], "shop"),
    ],
)
def test_a_header_does_not_spare_what_may_be_a_person(columns, header):
    frame = panel()[[*columns, "month", "balance"]].rename(columns={columns[0]: header})
    assert len(np.unique(individuals_in(frame))) == 100


def test_customers_who_share_a_product_are_found():
    frame = panel()[["number", "salary", "month", "balance"]]
    frame["product"] = [f"P{each % 70}" for each in frame.index]
    assert individuals_in(frame) is not None


def test_customers_are_found_among_more_products():
    frame = panel(100, 60)[["name", "birth"]]
    frame[["sku", "price", "sold"]] = sales(300).set_index(frame.index)
    np.testing.assert_array_equal(pd.factorize(individuals_in(frame))[0], frame.index)


def test_a_salary_that_strangers_share_is_still_a_key():
    random = np.random.default_rng(0)
    salaries = random.lognormal(10.5, 0.5, 100_000).round()
    births = np.datetime64("1950-01-01") + random.integers(18_000, size=100_000)
    customer = np.repeat(np.arange(100_000), 6)
    frame = pd.DataFrame({"salary": salaries[customer], "birth": births[customer], "month": np.arange(600_000) % 6})
    assert individuals_in(frame) is not None


@pytest.mark.parametrize("sample_rows", [2**16, 1500])
@pytest.mark.parametrize("order", ["name", "month"])
def test_the_encoder_stores_what_five_individuals_hold(order, sample_rows, monkeypatch):
    monkeypatch.setattr(survey, "MAX_SAMPLE_ROWS", sample_rows)
    frame = panel(600, 24)[["name", "salary", "town", "month", "balance"]].sort_values(order)
    frame["bonus"] = np.where(frame.index < 4, 100.0 + frame.index, np.nan)
    table = as_table(frame)
    parts = [table.take(slice(start, start + 999)) for start in range(0, table.rows, 999)]
    encoder = TableEncoder.fit(Survey.of(parts.__iter__), bins=8)
    assert encoder.names == ["salary", "town", "month", "balance"]
    salary, town, *_ = encoder.columns
    assert town.levels == ["Five", "Oslo", "Rom", "Ulm"]
    assert np.abs(frame["salary"].to_numpy() - salary.median).min() > 0.005
    np.testing.assert_equal(TableEncoder.fit(table, bins=8).to_record(), encoder.to_record())


def test_a_key_that_is_left_out_of_the_features_still_tells_the_individuals():
    rows = Survey.of(as_table(panel()[["name", "salary", "town", "balance"]]).parts)
    town, _ = TableEncoder.fit(rows.without(["name", "salary"])).columns
    assert town.levels == ["Five", "Oslo", "Rom", "Ulm"]


def test_the_warning_says_how_to_keep_a_product():
    table = as_table(sales(300).rename(columns={"sku": "model"}))
    with pytest.warns(UserWarning, match="'model' is left out.*one individual.*columns={'model': 'categorical'}"):
        assert TableEncoder.fit(table).names == ["price", "sold"]
    assert len(TableEncoder.fit(table, {"MODEL": "categorical"}).columns[0].levels) == 300


@pytest.mark.parametrize("kinds", [{"number": "categorical"}, {"birth": "date"}, {"town": "categorical"}])
def test_declaring_another_column_does_not_store_the_names(kinds):
    assert "name" not in TableEncoder.fit(as_table(panel()), kinds).names
