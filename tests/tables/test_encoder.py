import datetime

import attrs
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import karush as ks
from karush.toolkit.tables import NumberFormat, Survey, Table, TableEncoder, as_table, kind_of, plain_values
from karush.toolkit.tables.encoding import survey

COLUMNS = {
    "size": [1.0, None, 3.0, 8.0],
    "count": [1, 2, None, 2],
    "colour": ["red", "blue", None, "red"],
    "paid": [True, False, None, True],
    "day": [datetime.date(1970, 1, 2), None, datetime.date(1970, 1, 4), datetime.date(1970, 1, 9)],
}
MATRIX = [[1, 0, 1, 0, 2, 2, 1, 0], [0, 1, 2, 0, 1, 1, 0, 1], [3, 0, 0, 1, 0, 0, 3, 0], [8, 0, 2, 0, 2, 2, 8, 0]]
FRAMES = {
    "pandas": pd.DataFrame,
    "nullable pandas": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "objects": lambda columns: np.array(list(columns.values()), object).T,
}


def fitted(columns, kinds=None, weights=None, counts=None, **options):
    table = attrs.evolve(as_table(pd.DataFrame(columns)), weights=weights, counts=counts)
    return TableEncoder.fit(table, kinds, **options)


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_every_kind_of_frame_gives_the_same_numbers(frame):
    table = as_table(frame(COLUMNS))
    np.testing.assert_array_equal(TableEncoder.fit(table, {}).matrix(table), MATRIX)


def test_decoding_restores_values_and_gaps():
    decoded = fitted(COLUMNS).decode(np.array(MATRIX, float))
    np.testing.assert_array_equal(decoded["size"], [1, np.nan, 3, 8])
    assert (decoded["colour"].tolist(), decoded["day"].tolist()) == (COLUMNS["colour"], COLUMNS["day"])


def test_columns_match_by_name_and_a_missing_one_is_an_error():
    encoder, frame = fitted(COLUMNS), pd.DataFrame(COLUMNS)
    shuffled = frame[frame.columns[::-1]].rename(columns=str.upper).assign(extra=1)
    np.testing.assert_array_equal(encoder.features(as_table(shuffled)), encoder.features(as_table(frame)))
    with pytest.raises(ks.InputError, match=r"column 'colour'.*Did you mean 'color'"):
        encoder.features(as_table(frame.rename(columns={"colour": "color"})))


def test_an_unseen_category_sets_no_feature():
    encoder, table = fitted({"code": ["007", "b"]}), as_table(pd.DataFrame({"code": ["B", "new", 7]}))
    assert encoder.features(table).tolist() == [[0, 1], [0, 0], [1, 0]]
    assert encoder.unseen(table)["code"].tolist() == [False, True, False]


def test_declared_categories_are_not_numbers():
    for encoder in (fitted({"a": pd.Categorical([5, 9])}), fitted({"a": [5, 9]}, {"A": "categorical"})):
        assert encoder.features(as_table(pd.DataFrame({"a": [9.0, 5.0]}))).tolist() == [[0, 1], [1, 0]]


def test_identifiers_add_no_features_and_wide_columns_share_a_limit():
    rows = np.arange(30_000)
    codes = {name: [f"c{row % count}" for row in rows] for name, count in (("shop", 5000), ("part", 400))}
    frame = pd.DataFrame({"id": [f"u{row}" for row in rows], **codes})
    with pytest.warns(UserWarning, match="'shop', values that are not among its 1,600 commonest count as one"):
        encoder = fitted(frame)
    assert {column.name: len(column.levels) for column in encoder.columns} == {"shop": 1600, "part": 400}


def test_a_column_of_mostly_zeros_keeps_its_bins():
    values = np.concatenate([np.zeros(9500), np.arange(1.0, 501)])
    features = fitted({"gain": values}, bins=16).features(as_table(pd.DataFrame({"gain": values})))
    np.testing.assert_allclose(features[:, 0], (values - values.mean()) / values.std(), atol=1e-5)
    sizes = features[:, 1:].sum(axis=0)
    assert len(sizes) == 16
    assert 9500 <= sizes[0] <= 9510
    assert (abs(sizes[1:] - 500 / 15) < 10).all()


def test_counts_are_repeated_rows_and_weights_have_no_unit():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.normal(size=200), "b": random.choice(list("xyz"), 200)})
    frame.loc[0, "b"] = "rare"
    table, counts = as_table(frame), np.append(5, random.integers(0, 4, 199))
    counted = fitted(frame, counts=counts.astype(float), bins=8)
    repeated = fitted(frame.loc[frame.index.repeat(counts)], bins=8)
    # The five rows with "rare" are copies, so that level alone is missing.
    rare = counted.feature_sources.index(("b",)) + counted.columns[1].levels.index("rare")
    np.testing.assert_array_equal(np.delete(counted.features(table), rare, axis=1), repeated.features(table))
    light, heavy = (fitted(frame, weights=counts * unit, bins=8) for unit in (1e-3, 1e6))
    np.testing.assert_allclose(light.features(table), heavy.features(table), atol=1e-6)
    assert ("rare" in counted.columns[1].levels, "rare" in heavy.columns[1].levels) == (True, False)


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["0", "1", "2", "3+"] * 20, "categorical"),
        ([f"A/{row}" if row % 4 == 0 else str(row) for row in range(200)], "categorical"),
        ([f"{row}.5 kg" if row % 4 == 0 else f"{row}.5" for row in range(200)], "number"),
        (["0", "1", "2"] * 20 + ["l"], "number"),
        ([str(18 + row % 70) for row in range(3000)] + ["05"], "number"),
        ([str(18 + row) for row in range(30)] + ["05"], "number"),
        ([f"{row * 97:05}" for row in range(1000)], "categorical"),
        ([10**17 + row for row in range(50)], "categorical"),
        ([str(10**17 + row) for row in range(50)], "categorical"),
        ([None] * 9000 + ["a note"], "categorical"),
        (["31.01.24", "01.02.24"], "date"),
        (["31.01.2024 10:00 UTC"], "date"),
        (["1.2.10", "1.3.11"], "categorical"),
        (["10.0.0.1", "192.168.1.20"], "categorical"),
    ],
)
def test_codes_among_numbers_are_told_from_slips(cells, kind):
    assert kind_of(as_table(pd.DataFrame({"a": cells})), "a") == kind


def test_flags_match_as_numbers_and_come_back_as_flags():
    encoder = fitted({"paid": [True, False]})
    assert encoder.matrix(as_table(pd.DataFrame({"paid": [0, 1]}))).tolist() == [[0], [1]]
    np.testing.assert_array_equal(encoder.decode(np.array([[0], [1]]))["paid"], [False, True], strict=True)


def test_times_of_day_and_large_integers_are_numbers():
    columns = {"at": [datetime.time(6, 30), datetime.time(18, 0, 36)], "big": pd.Series([10**16, 0], dtype=object)}
    np.testing.assert_allclose(fitted(columns).matrix(as_table(pd.DataFrame(columns))), [[6.5, 1e16], [18.01, 0]])


def test_merged_spellings_and_left_out_columns_are_told():
    with pytest.warns(UserWarning, match="'A' and 'a' count as the same"):
        fitted({"grade": ["A", "a", "b"]})
    with pytest.warns(UserWarning, match="'mass' is left out"):
        assert fitted({"mass": [f"{row % 90} kg" for row in range(100)], "a": range(100)}).names == ["a"]


def test_features_do_not_depend_on_the_order_of_the_training_columns():
    table, backwards = as_table(pd.DataFrame(COLUMNS)), dict(reversed(COLUMNS.items()))
    np.testing.assert_array_equal(fitted(backwards).features(table), fitted(COLUMNS).features(table))


def test_a_long_frame_gives_the_same_numbers_as_a_short_one():
    long = pd.DataFrame({name: values * 600 for name, values in COLUMNS.items()})
    for frame in (long, long.astype({"colour": "category"}), pl.from_pandas(long), pa.table(long)):
        np.testing.assert_array_equal(fitted(COLUMNS).matrix(as_table(frame)), MATRIX * 600)
    mixed = as_table(pd.DataFrame({"code": ["a"] * 2400 + [7] * 5}))
    assert TableEncoder.fit(mixed, {}).columns[0].levels == ["7", "a"]


@pytest.mark.parametrize("cells", [50, 10**6])
def test_a_sparse_matrix_is_its_dense_array(monkeypatch, cells):
    monkeypatch.setattr("karush.toolkit.tables.table.PART_CELLS", cells)
    dense = np.random.default_rng(0).poisson(0.3, (100, 10)).astype(float)
    table = as_table(sparse.csr_array(dense))
    found = TableEncoder.fit(table, {}).features(table.take(slice(30, 200)))
    np.testing.assert_allclose(found, ((dense - dense.mean(0)) / dense.std(0))[30:], atol=1e-6)
    np.testing.assert_array_equal(fitted(dense).matrix(as_table(pd.DataFrame(dense))), dense)


def test_the_gap_of_pandas_is_missing_in_an_array_too():
    assert plain_values(as_table(np.array([["a"], [pd.NA], [pd.NaT]], object)), "x0").tolist() == ["a", None, None]


def test_a_masked_cell_is_missing():
    for dtype in (float, int):
        hidden = np.ma.array([[1, 999], [2, 5]], dtype, mask=[[False, True], [False, False]])
        np.testing.assert_array_equal(NumberFormat().read(as_table(hidden), "x1"), [np.nan, 5])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.from_pandas, pa.table], ids=["pandas", "polars", "arrow"])
def test_groups_that_differ_stay_apart(frame):
    ids = [2**53, 2**53 + 1, None]
    table = as_table(frame(pd.DataFrame({"id": pd.array(ids, "Int64"), "version": ["3.1", "3.10", "3.1"]})))
    assert plain_values(table, "id").tolist() == ids
    assert plain_values(table, "version").tolist() == ["3.1", "3.10", "3.1"]
    assert plain_values(table, "version", known=[3.1]).tolist() == [3.1, "3.10", 3.1]


def test_a_frame_in_float32_has_the_very_same_features():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"exact": random.normal(size=3000), "rounded": random.normal(170, 9, 3000).round(1)})
    expected = fitted(frame[:500], bins=16).features(as_table(frame))
    for training in (frame[:500], frame[:500].astype("float32")):
        np.testing.assert_array_equal(fitted(training, bins=16).features(as_table(frame.astype("float32"))), expected)


def test_a_large_offset_keeps_its_detail():
    values = 1.7e9 + np.arange(100.0)
    features = fitted({"at": values}).features(Table.of({"at": values}))
    np.testing.assert_allclose(features[:, 0], (values - values.mean()) / values.std(), atol=1e-6)


def test_no_statistic_is_a_value_that_few_rows_hold():
    for rows in (200, 201):
        values = np.random.default_rng(rows).lognormal(10, 1, rows)
        (column,) = fitted({"pay": values}, bins=16).columns
        stored = np.array([column.median, column.mean, *column.edges])
        assert np.abs(stored[:, None] / values - 1).min() > 1e-6
        assert column.median == pytest.approx(np.median(values), rel=0.05)
    with pytest.warns(UserWarning, match="'bonus' is left out"):
        assert fitted({"a": np.arange(100), "bonus": [123456.0] + [np.nan] * 99}).names == ["a"]


def stays(gaps=0):
    random = np.random.default_rng(0)
    admitted = pd.Timestamp("2019-01-01") + pd.to_timedelta(random.integers(0, 1800, 300), "D")
    nights = pd.Series(random.integers(1, 14, 300)).mask(np.arange(300) < gaps)
    return pd.DataFrame({"left": admitted + pd.to_timedelta(nights, "D"), "came": admitted}), nights


@pytest.mark.parametrize("gaps", [0, 20])
def test_the_days_between_close_dates_are_an_input_of_every_form(gaps):
    frame, nights = stays(gaps)
    encoder, table = fitted(frame), as_table(frame)
    assert encoder.ordinal_columns[-1] == ("left - came", ("came", "left"), False)
    np.testing.assert_array_equal(encoder.ordinal(table)[:, -1], nights)
    feature = encoder.features(table)[gaps:, encoder.feature_sources.index(("came", "left"))]
    np.testing.assert_allclose(feature, (nights[gaps:] - nights.mean()) / nights.std(ddof=0), atol=1e-6)
    np.testing.assert_array_equal(encoder.matrix(table)[:, 0], nights.fillna(0))
    np.testing.assert_array_equal(encoder.decode(encoder.matrix(table))["left"], frame["left"].to_numpy("M8[D]"))


def test_trees_get_numbers_with_their_gaps_and_codes():
    encoder = fitted({name: COLUMNS[name] for name in ("size", "colour")})
    later = as_table(pd.DataFrame({"size": [None, 2.5], "colour": ["RED", "green"]}))
    np.testing.assert_array_equal(encoder.ordinal(later), [[2, np.nan], [3, 2.5]])
    assert encoder.ordinal_columns == [("colour", ("colour",), True), ("size", ("size",), False)]


def test_the_size_of_the_parts_does_not_change_the_encoder(monkeypatch):
    monkeypatch.setattr(survey, "MAX_SAMPLE_ROWS", 300)
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"pay": random.lognormal(size=5000), "town": random.choice(["a", "b"], 5000)})
    frame.loc[4001:4005, "town"], frame.loc[4999, "pay"], frame.loc[4998, "pay"] = "late", np.nan, 1e4
    table = as_table(frame)
    whole = TableEncoder.fit(table, bins=8)
    for size in (70, 999):
        parts = [table.take(slice(start, start + size)) for start in range(0, 5000, size)]
        np.testing.assert_equal(TableEncoder.fit(Survey.of(parts.__iter__), bins=8).to_record(), whole.to_record())
    pay, town = whole.columns
    assert (pay.mean, pay.scale) == pytest.approx((frame["pay"].mean(), frame["pay"].std(ddof=0)), rel=1e-5)
    assert (pay.has_missing, town.levels) == (True, ["a", "b", "late"])


@pytest.mark.parametrize(
    ("pattern", "is_amount"), [("{}.5 kg", True), ("EUR {}", True), ("US${}", True), ("id{}", False), ("{:05}", False)]
)
def test_amounts_with_a_unit_are_left_out_with_advice(pattern, is_amount):
    table = Table.of({"a": np.array([pattern.format(row) for row in range(100)], object), "b": np.arange(100.0)})
    with pytest.warns(UserWarning, match="'a' is left out") as notes:
        TableEncoder.fit(table)
    assert ("remove the units" in str(notes[0].message)) == is_amount
