"""Minibatches that depend on the seed and the step alone, so that a fit can resume at any step.

Rows that fit into memory live on the device, and a batch is a list of their indices. Rows that do not are read from
the host in windows, and a batch is the rows themselves.
"""

import math
from collections.abc import Mapping

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.problem import Batch
from karush.toolkit.data import Values, concatenate, lazy
from karush.toolkit.data.lazy import is_lazy, row_bytes

_MAX_DRAWN_BYTES = 2**23
"""The most that is drawn ahead for the steps of one call to the backend."""
_INDEX_BYTES = 8
_STRIPES_PER_WINDOW = 512
"""Enough for a window to be a fair sample of a sorted file."""
_WINDOWS_IN_MEMORY = 4
"""A window takes this fraction of the memory for rows, since reading and shuffling it make copies."""


@attrs.frozen(eq=False)
class HostColumn:
    """A column that stays off the device. Indexing it gives a tensor in the dtype and on the device of `like`.

    Example:
        >>> import numpy as np
        >>> HostColumn(np.arange(5), like=np.zeros(0, np.float32))[1:3]
        array([1., 2.], dtype=float32)
    """

    values: Values
    like: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def __getitem__(self, rows: slice | Array) -> Tensor:
        return ops.asarray(np.asarray(self.values[rows]), self.like)


def place_columns(columns: Mapping[str, tuple[Values, Tensor]]) -> Batch:
    """Columns as the `data` of a problem.

    Args:
        columns: For each name, the values with a row each on the first axis, and a tensor whose dtype and device they
            are to have.

    Returns:
        Each column as a tensor, or each as a `HostColumn` if they are on disk and together too large for memory.

    Example:
        >>> import numpy as np
        >>> import karush as ks
        >>> data = place_columns({"x": (np.arange(3), ks.get_backend().tensor(0.0, "float32"))})
        >>> ks.ops.dtype(data["x"])
        'float32'
    """
    on_host = {name: HostColumn(values, like) for name, (values, like) in columns.items()}
    all_values = [column.values for column in on_host.values()]
    size = sum(len(values) * row_bytes(values) for values in all_values)
    if is_lazy(*all_values) and size > lazy.MAX_BYTES:
        return on_host
    return _on_device(on_host)


def host_values(column: Tensor) -> Values:
    """The values of a tensor or a `HostColumn`, on the host. Those on disk are not read."""
    return column.values if isinstance(column, HostColumn) else ops.to_numpy(column)


def minibatches(data: Batch, size: int | None, seed: tuple[int, ...]) -> "Minibatches":
    """The source of batches that suits `data`, whose columns are tensors or come from `place_columns`.

    Args:
        data: Columns with a row each on the first axis.
        size: The rows in a batch. With None, or at least as many as there are, every batch is all of `data`.
        seed: Fixes the order of the rows.

    Example:
        >>> import numpy as np
        >>> source = minibatches({"x": np.arange(6.0)}, size=3, seed=(0,))
        >>> drawn = source.draw(range(2))
        >>> sorted(drawn["rows"].ravel().tolist())
        [0, 1, 2, 3, 4, 5]
    """
    if not any(isinstance(column, HostColumn) for column in data.values()):
        return Minibatches(data, size, seed)
    source = WindowedMinibatches(data, size, seed)
    if source.size is None:
        return Minibatches(_on_device(data), size, seed)
    return source


class Minibatches:
    """Cuts batches from one shuffle of the rows after another, so that every row is used equally often.

    `draw` runs on the host for many steps at once. `take` runs in each step, and may be traced.
    """

    def __init__(self, data: Batch, size: int | None, seed: tuple[int, ...]) -> None:
        lengths = {name: int(column.shape[0]) for name, column in data.items()}
        if len(set(lengths.values())) > 1 or 0 in lengths.values():
            raise InputError(f"Every column needs the same number of rows, and at least one, but got {lengths}.")
        self.data = data
        self._seed = seed
        self._rows = max(lengths.values(), default=0)
        self.size = size if size and size < self._rows else None
        """The rows in a batch, or None if that is all of them."""
        self._drawn_row_bytes = _INDEX_BYTES
        # An epoch is a sequence of windows, which are shuffled one by one. Here a single window holds all rows.
        self._window_ends = np.array([self._rows])
        self._open_key: tuple[int, int] | None = None
        self._open_window: Mapping[str, Array] = {}

    @property
    def capacity(self) -> int:
        """The most steps to draw at once."""
        step_bytes = (self.size or 1) * self._drawn_row_bytes
        return max(1, _MAX_DRAWN_BYTES // step_bytes)

    def draw(self, steps: range) -> dict[str, Array]:
        """What `take` needs, with a row for each of the steps."""
        if self.size is None:
            return {}
        position = steps.start * self.size
        end = steps.stop * self.size
        parts = []
        while position < end:
            epoch, offset = divmod(position, self._rows)
            window = int(np.searchsorted(self._window_ends, offset, "right"))
            self._open(epoch, window)
            remaining = int(self._window_ends[window]) - offset
            # A copy, so that the window can be freed.
            wanted = end - position
            parts.append({name: column[-remaining:][:wanted].copy() for name, column in self._open_window.items()})
            position += remaining
        columns = {name: concatenate([part[name] for part in parts]) for name in parts[0]}
        return {name: column.reshape(len(steps), self.size, *column.shape[1:]) for name, column in columns.items()}

    def take(self, drawn: Mapping[str, Tensor]) -> Batch:
        """The batch for one step's row of what `draw` gave."""
        if not drawn:
            return self.data
        return {name: ops.take(each, ops.asarray(drawn["rows"], each, "int64")) for name, each in self.data.items()}

    def _open(self, epoch: int, window: int) -> None:
        if self._open_key == (epoch, window):
            return
        # One window is freed before the next is read.
        self._open_key = None
        self._open_window = {}
        self._open_window = self._read_shuffled(epoch, window)
        self._open_key = (epoch, window)

    def _read_shuffled(self, epoch: int, window: int) -> Mapping[str, Array]:
        return {"rows": np.random.default_rng((*self._seed, epoch)).permutation(self._rows)}


class WindowedMinibatches(Minibatches):
    """Holds one window of the rows at a time. The rows are cut into stripes, and of k windows each has every k-th.

    So the disk is read in long runs, and yet a window is a cross-section of a file that is sorted.
    """

    def __init__(self, data: Batch, size: int | None, seed: tuple[int, ...]) -> None:
        super().__init__(data, size, seed)
        self._drawn_row_bytes = sum(row_bytes(column.values) for column in data.values())
        window_rows = max(lazy.MAX_BYTES // _WINDOWS_IN_MEMORY // self._drawn_row_bytes, self.size or 1)
        self._windows = math.ceil(self._rows / window_rows)
        self._stripe_rows = max(1, window_rows // _STRIPES_PER_WINDOW)
        full_stripes, leftover_rows = divmod(self._rows, self._windows * self._stripe_rows)
        last_stripe_rows = np.clip(leftover_rows - np.arange(self._windows) * self._stripe_rows, 0, self._stripe_rows)
        # A short fit must not see only the first windows, which are neighbours in the file.
        self._order = np.random.default_rng(self._seed).permutation(self._windows)
        self._window_ends = np.cumsum(full_stripes * self._stripe_rows + last_stripe_rows[self._order])

    def take(self, drawn: Mapping[str, Tensor]) -> Batch:
        return {name: ops.asarray(drawn[name], column.like) for name, column in self.data.items()}

    def _read_shuffled(self, epoch: int, window: int) -> Mapping[str, Array]:
        first_row = self._order[window] * self._stripe_rows
        stripe_starts = np.arange(first_row, self._rows, self._windows * self._stripe_rows)
        rows = np.add.outer(stripe_starts, np.arange(self._stripe_rows)).ravel()
        rows = rows[rows < self._rows]
        order = np.random.default_rng((*self._seed, epoch, window)).permutation(len(rows))
        return {name: column.values[rows].take(order, 0) for name, column in self.data.items()}


def _on_device(columns: Batch) -> Batch:
    return {name: column[:] for name, column in columns.items()}
