import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from karush.toolkit.data import Lazy, Spool, as_lazy, concatenate, first_true, representative_rows, true_positions
from karush.toolkit.data.spool import spool_pieces
from karush.toolkit.training.batches import HostColumn, minibatches

TABLE = np.random.default_rng(0).normal(size=(300, 3))
pytestmark = pytest.mark.usefixtures("little_memory")


@pytest.fixture(params=["file", "map", "sparse", "joined"])
def column(request, tmp_path):
    np.save(tmp_path / "table.npy", TABLE)
    return {
        "file": lambda: spool_pieces(np.array_split(TABLE, 7)),
        "map": lambda: as_lazy(np.load(tmp_path / "table.npy", mmap_mode="r")),
        "sparse": lambda: as_lazy(sparse.csc_array(TABLE)),
        "joined": lambda: concatenate([TABLE[:10], as_lazy(TABLE[10:200]), spool_pieces([TABLE[200:]])]),
    }[request.param]()


@given(st.slices(300) | st.lists(st.integers(0, 299)) | st.integers(-300, 299))
def test_indexing_agrees_with_numpy(column, where):
    np.testing.assert_array_equal(column[where], TABLE[where], strict=True)


def test_arithmetic_and_choices_stay_lazy_and_agree_with_numpy(column):
    chosen = (2 * column[:, 1] + TABLE[:, 0])[true_positions(column[:, 2] > 0)]
    wanted = (2 * TABLE[:, 1] + TABLE[:, 0])[TABLE[:, 2] > 0]
    assert isinstance(chosen, Lazy)
    np.testing.assert_array_equal(chosen, wanted)
    assert chosen.mean() == pytest.approx(wanted.mean())
    assert first_true(column[:, 0] > 2.5) == np.argmax(TABLE[:, 0] > 2.5) > 0


def test_a_column_keeps_text_gaps_and_a_later_wider_dtype():
    assert np.asarray(spool_pieces([np.array(["a"]), np.array(["long", None], object)])).tolist() == ["a", "long", None]
    assert np.asarray(spool_pieces([np.array([1]), np.array([2.5])])).tolist() == [1, 2.5]


def test_changes_to_a_copy_on_write_map_are_kept(tmp_path):
    np.save(tmp_path / "table.npy", TABLE)
    private = np.load(tmp_path / "table.npy", mmap_mode="c")
    private += 1
    np.testing.assert_array_equal(as_lazy(private), TABLE + 1)


def test_windows_use_every_row_once_an_epoch_mix_a_sorted_file_and_resume(backend):
    values = np.arange(50_003)
    data = {"v": HostColumn(as_lazy(values), backend.tensor(values[:1]))}
    drawn = minibatches(data, 500, (0, 0)).draw(range(202))["v"]
    for epoch in np.split(drawn.ravel(), [50_003, 100_006])[:2]:
        np.testing.assert_array_equal(np.sort(epoch), values)
    assert np.abs(drawn.mean(1) / values.mean() - 1).max() < 0.1
    np.testing.assert_array_equal(minibatches(data, 500, (0, 0)).draw(range(97, 120))["v"], drawn[97:120])


def test_a_sample_shows_rare_levels_extremes_and_fractions():
    random = np.random.default_rng(0)
    table = np.column_stack([random.integers(0, 2, 50_000) * 2, random.normal(size=50_000), np.arange(50_000.0)])
    table[31_234, 0], table[777, 2] = 1, 777.5
    (shown,) = representative_rows(as_lazy(table))
    assert len(shown) < 10_000
    assert set(shown[:, 0]) == {0, 1, 2}
    np.testing.assert_array_equal([shown.min(0), shown.max(0)], [table.min(0), table.max(0)])
    assert 777.5 in shown[:, 2]


def test_a_spool_takes_more_rows_after_some_were_read():
    spool = Spool()
    spool.append(np.arange(5))
    assert spool.column()[:1].tolist() == [0]
    spool.append(np.arange(5, 10))
    assert np.asarray(spool.column()).tolist() == list(range(10))
