import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import karush as ks
from karush.toolkit.tables.encoder import TableEncoder
from karush.toolkit.tables.table import as_table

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


def fitted(columns, kinds=None, **options):
    return TableEncoder.fit(as_table(pd.DataFrame(columns)), kinds or {}, **options)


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


def test_identifiers_add_no_features_and_wide_columns_are_capped():
    rows = np.arange(20_000)
    frame = pd.DataFrame({"id": [f"u{row}" for row in rows], "shop": [f"s{row % 5000}" for row in rows]})
    encoder = fitted(frame)
    assert (encoder.names, encoder.features(as_table(frame)).shape) == (["shop"], (20_000, 100))


def test_a_column_of_mostly_zeros_keeps_its_bins():
    values = np.concatenate([np.zeros(9500), np.arange(1.0, 501)])
    features = fitted({"gain": values}, bins=16).features(as_table(pd.DataFrame({"gain": values})))
    np.testing.assert_allclose(features[:, 0], (values - values.mean()) / values.std(), atol=1e-5)
    sizes = features[:, 1:].sum(axis=0)
    assert len(sizes) == 16
    assert 9500 <= sizes[0] <= 9510
    assert (abs(sizes[1:] - 500 / 15) < 10).all()


def test_weights_count_as_repeated_rows():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.normal(size=200), "b": random.choice(list("xyz"), 200)})
    weights = random.integers(0, 4, 200)
    weighted = fitted(frame, weights=weights.astype(float), bins=8)
    repeated = fitted(frame.loc[frame.index.repeat(weights)], bins=8)
    np.testing.assert_allclose(weighted.features(as_table(frame)), repeated.features(as_table(frame)), atol=1e-6)


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["0", "1", "2", "3+"] * 20, "categorical"),
        ([f"A/{row}" if row % 4 == 0 else str(row) for row in range(200)], "categorical"),
        ([f"{row}.5 kg" if row % 4 == 0 else f"{row}.5" for row in range(200)], "number"),
        (["0", "1", "2"] * 20 + ["l"], "number"),
    ],
)
def test_codes_among_numbers_are_told_from_slips(cells, kind):
    assert as_table(pd.DataFrame({"a": cells})).kind("a") == kind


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
    mixed = as_table(pd.DataFrame({"code": ["a"] * 2400 + [7]}))
    assert TableEncoder.fit(mixed, {}).columns[0].levels == ["7", "a"]


@pytest.mark.parametrize("cells", [50, 10**6])
def test_a_sparse_matrix_is_its_dense_array(monkeypatch, cells):
    monkeypatch.setattr("karush.toolkit.tables.table.PART_CELLS", cells)
    dense = np.random.default_rng(0).poisson(0.3, (100, 10)).astype(float)
    table = as_table(sparse.csr_array(dense))
    found = TableEncoder.fit(table, {}).features(table.take(slice(30, 200)))
    np.testing.assert_allclose(found, ((dense - dense.mean(0)) / dense.std(0))[30:], atol=1e-6)
    np.testing.assert_array_equal(fitted(dense).matrix(as_table(pd.DataFrame(dense))), dense)
