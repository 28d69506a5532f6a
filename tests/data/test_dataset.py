import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from karush import InputError
from karush.toolkit.data import ABSENT, CodedColumn, Dataset, Lazy

RANDOM = np.random.default_rng(0)
FINE = RANDOM.normal(size=(1000, 5))
FINE_LABELS = RANDOM.random(1000) < 0.4
COARSE = RANDOM.integers(0, 3, (20_000, 3)).astype(float)
COARSE_LABELS = RANDOM.random(20_000) < 0.4


def counted(x, y):
    lines, counts = np.unique(np.column_stack([x, y]), axis=0, return_counts=True)
    return Dataset(lines[:, :-1], lines[:, -1], counts=counts).check()


def rows_of(data):
    return {row.tobytes() for row in np.asarray(data.x)}


@pytest.fixture(params=["in memory", "in blocks"])
def storage(request):
    if request.param == "in blocks":
        request.getfixturevalue("little_memory")
    return request.param


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": [[1.0, np.inf]]}, "x must be finite, but row 0, column 1 is inf"),
        ({"x": pd.DataFrame({"age": [1.0, np.nan]})}, "row 1, column 'age' is nan"),
        ({"x": np.ma.array([[1.0], [9.0]], mask=[[0], [1]])}, "row 1, column 0 is nan"),
        ({"x": [["a"]]}, "x must hold numbers"),
        ({"x": [[1j]]}, "x must hold numbers"),
        ({"x": [1, 2], "y": [1]}, "y needs one value for each of the 2 rows"),
        ({"x": [1, 2], "weights": [1, -1]}, "not negative, but row 1 is -1"),
        ({"x": [1, 2], "counts": [1, 1.5]}, "whole numbers of rows, but row 1 is 1.5"),
        ({"x": [1, 2], "offset": [0, np.nan]}, "offset must be finite, but row 1"),
        ({"x": [1, 2, 3], "context": np.ones((2, 1))}, "context must have 1 row or 3"),
    ],
)
def test_bad_rows_are_refused_with_their_place(arguments, message):
    with pytest.raises(InputError, match=message):
        Dataset(**arguments).check()


@pytest.mark.parametrize("name", ["y", "weights", "counts", "groups", "offset", "key"])
def test_the_same_index_in_another_order_is_refused(name):
    frame = pd.DataFrame({"a": np.arange(1, 21), "b": np.arange(20.0)})
    shuffled = frame.sample(frac=1, random_state=0)

    def check(source):
        column = {"a": source["a"]} if name == "groups" else source["a"]
        return Dataset(shuffled[["b"]], **{name: column}).check()

    with pytest.raises(InputError, match="same index as x, but in another order"):
        check(frame)
    assert len(check(shuffled)) == len(check(shuffled.set_axis(range(100, 120)))) == 20


@pytest.mark.parametrize(
    "make",
    [
        lambda ids: pd.Series(ids, dtype="Int64"),
        pl.Series,
        pa.array,
        list,
        lambda ids: np.ma.array([each or 0 for each in ids], mask=[each is None for each in ids]),
    ],
)
def test_large_ids_with_a_gap_stay_apart(make):
    assert CodedColumn.of("id", make([2**53, 2**53 + 1, None])).values == (2**53, 2**53 + 1, None)


def test_a_frame_is_put_in_the_order_of_the_fit():
    data = Dataset(pd.DataFrame({"b": [2.0], "a": [1.0]})).check(names=["a", "b"])
    assert (data.x.tolist(), data.feature_names) == ([[1.0, 2.0]], ("a", "b"))


def test_rows_are_lazy_exactly_if_they_are_many(little_memory):
    def stream(rows):
        return ((COARSE[at : at + 500], COARSE_LABELS[at : at + 500]) for at in range(0, rows, 500))

    few, many = Dataset(stream(1000)).check(), Dataset(stream(5000)).check()
    assert (type(few.x), type(few.y), type(many.x), type(many.y)) == (np.ndarray, np.ndarray, Lazy, Lazy)
    np.testing.assert_array_equal(np.concatenate([block.y for _, block in many.blocks()]), COARSE_LABELS[:5000])
    np.testing.assert_array_equal(many.with_hashes().hashes[:1000], few.with_hashes().hashes)


def test_copies_stay_on_one_side_and_count_once(storage):
    repeats = np.random.default_rng(1).integers(1, 6, 1000)
    order = np.random.default_rng(2).permutation(np.repeat(np.arange(1000), repeats))
    data = Dataset(FINE[order], FINE_LABELS[order]).check()
    assert isinstance(data.x, Lazy) == (storage == "in blocks")
    np.testing.assert_array_equal(data.unit_weights, repeats[order])
    for rest, held in (data.split(0.4, np.random.default_rng(0)), data.hold_out(300)):
        assert len(held) > 50
        assert not rows_of(rest) & rows_of(held)
        assert len(rows_of(rest) | rows_of(held)) == 1000
    dealt, folds = data.folds(4, np.random.default_rng(0))
    assert sum(len(rows_of(dealt.filter(folds == fold))) for fold in range(4)) == 1000
    assert len(data.distinct()) == 1000


def test_copies_of_rows_of_many_flags_or_with_text_are_found():
    flags = np.random.default_rng(0).random((500, 30)) < 0.5
    frame = pd.DataFrame({"name": [f"n{at}" for at in range(500)], "pay": FINE[:500, 0]})
    rows = np.repeat(np.arange(500), np.arange(500) % 3 + 1)
    for x in (flags[rows], sparse.csr_array(flags[rows]), frame.iloc[rows], pl.from_pandas(frame)[rows]):
        data = Dataset(x, FINE_LABELS[rows]).check(features="as given")
        np.testing.assert_array_equal(data.unit_weights, rows % 3 + 1)
        assert sum(map(len, data.split(0.5, np.random.default_rng(0)))) == len(rows)


def test_equal_rows_of_a_coarse_table_are_independent(storage):
    prototypes = np.random.default_rng(3).normal(size=(27, 4))
    for x in (COARSE, prototypes[(COARSE @ [1, 3, 9]).astype(int)]):
        data = Dataset(x, COARSE_LABELS).check()
        assert (np.asarray(data.unit_weights) == 1).all()
        rest, held = data.split(0.4, np.random.default_rng(0))
        assert rows_of(rest) == rows_of(held)


def test_a_coarse_table_that_was_pasted_twice_counts_once():
    data = Dataset(np.tile(COARSE, (2, 1)), np.tile(COARSE_LABELS, 2)).check()
    assert (data.unit_weights == 2).all()
    once = data.distinct()
    np.testing.assert_array_equal(counted(once.x, once.y).counts, counted(COARSE, COARSE_LABELS).counts)


def test_weights_are_not_evidence_but_counts_are():
    amounts = np.random.default_rng(0).integers(1, 10**6, 1000).astype(float)
    for name, rows in (("weights", amounts.sum() ** 2 / (amounts**2).sum()), ("counts", amounts.sum())):
        data = Dataset(FINE, **{name: amounts}).check()
        assert data.total_weights.sum() ** 2 / (data.total_weights @ data.unit_weights) == pytest.approx(rows)
    rest, held = Dataset(FINE, weights=amounts).check().split(0.4, np.random.default_rng(0))
    assert not rows_of(rest) & rows_of(held)


def test_counted_rows_are_split_one_by_one():
    data = counted(COARSE, COARSE_LABELS)
    rest, held = data.split(0.4, np.random.default_rng(0))
    np.testing.assert_array_equal(rest.counts + held.counts, data.counts)
    scores = (held.counts - 0.4 * data.counts) / np.sqrt(0.24 * data.counts)
    assert stats.kstest(scores, "norm").pvalue > 0.01


@pytest.mark.parametrize("scale", [1, 100, 0.001])
def test_a_table_of_counts_keeps_every_line_for_training(scale):
    lines = counted(COARSE, COARSE_LABELS)
    data = lines.replace(weights=lines.counts * scale, counts=None)
    rest, held = data.hold_out(len(data) // 10)
    np.testing.assert_allclose(rest.total_weights + held.total_weights, data.total_weights)
    assert held.total_weights.sum() / data.total_weights.sum() == pytest.approx(5 / 54, rel=0.1)


@given(st.integers(0, 100), st.integers(2, 5))
def test_folds_depend_on_neither_order_nor_units(seed, count):
    order = np.random.default_rng(seed).permutation(1000)
    _, folds = Dataset(FINE, FINE_LABELS).check().folds(count, np.random.default_rng(seed), FINE_LABELS)
    moved = Dataset(FINE[order] * 1000 + 1e6, FINE_LABELS[order]).check()
    np.testing.assert_array_equal(moved.folds(count, np.random.default_rng(seed), moved.y)[1], folds[order])
    assert np.ptp(np.bincount(folds[FINE_LABELS])) <= 1


def test_folds_of_counts_are_those_of_the_rows():
    def table(data):
        dealt, folds = data.folds(4, np.random.default_rng(0))
        cells = (np.column_stack([dealt.x, dealt.y, folds]) @ [1, 3, 9, 27, 54]).astype(int)
        return np.bincount(cells, dealt.total_weights)

    from_rows = table(Dataset(COARSE, COARSE_LABELS).check())
    np.testing.assert_array_equal(table(counted(COARSE, COARSE_LABELS)), from_rows)
    assert (from_rows.sum(), from_rows.min() > 0) == (20_000, True)


def test_concatenation_fills_what_a_part_lacks():
    first = Dataset([1, 2], groups={"g": ["b", "a"], "pay": [3, 4]}, counts=[2, 2]).check(
        categories=["g"], amounts=["pay"]
    )
    both = Dataset.concatenate([first, Dataset([5], weights=[0.5]).check()])
    assert both.groups["g"].codes.tolist() == [1, 0, ABSENT]
    assert (both.amounts["pay"].tolist(), both.total_weights.tolist()) == ([3, 4, 0], [2, 2, 0.5])


def test_sorted_rows_get_the_same_folds_as_shuffled_ones():
    random = np.random.default_rng(0)
    x = np.unique(np.column_stack([random.integers(5, size=200), random.normal(size=200)]), axis=0)
    labels = random.integers(2, size=200)
    order = random.permutation(200)
    _, of_sorted = Dataset(x, labels).check().folds(5, np.random.default_rng(1), labels)
    _, of_shuffled = Dataset(x[order], labels[order]).check().folds(5, np.random.default_rng(1), labels[order])
    np.testing.assert_array_equal(of_shuffled, of_sorted[order])
