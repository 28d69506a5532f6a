"""Minibatches that depend on the seed and the step alone, from rows on the device or from rows that are too many."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.problem import Batch
from karush.toolkit.data import lazy
from karush.toolkit.data.lazy import Values, is_lazy, joined, row_bytes

_MAX_INPUT_BYTES = 2**23
_PIECES = 512
"""A window holds this many stretches of rows."""


@attrs.frozen(eq=False)
class HostColumn:
    """A column that stays off the device. Indexing it gives a tensor in the dtype and on the device of `like`."""

    values: Values
    like: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def __getitem__(self, where: Any) -> Tensor:
        return ops.asarray(np.asarray(self.values[where]), self.like)


def place_columns(columns: Mapping[str, tuple[Values, Tensor]]) -> Batch:
    """Each column as a tensor like the one beside it, or as a `HostColumn` if together they are too large."""
    size = sum(len(values) * row_bytes(values) for values, _ in columns.values())
    stay = is_lazy(*(values for values, _ in columns.values())) and size > lazy.MAX_BYTES
    held = {name: HostColumn(*pair) for name, pair in columns.items()}
    return held if stay else {name: column[:] for name, column in held.items()}


placed = place_columns  # ALIAS


def host_values(column: Tensor) -> Values:
    return column.values if isinstance(column, HostColumn) else ops.to_numpy(column)


def minibatches(data: Batch, size: int | None, seed: tuple[int, ...]) -> "Minibatches":
    if not any(isinstance(column, HostColumn) for column in data.values()):
        return Minibatches(data, size, seed)
    source = WindowedMinibatches(data, size, seed)
    return source if source.size else Minibatches({name: column[:] for name, column in data.items()}, size, seed)


class Minibatches:
    """Cuts batches from one shuffle of the rows after another, so that every row is used equally often."""

    def __init__(self, data: Batch, size: int | None, seed: tuple[int, ...]) -> None:
        lengths = {name: int(column.shape[0]) for name, column in data.items()}
        if len(set(lengths.values())) > 1 or 0 in lengths.values():
            raise InputError(f"Every column needs the same number of rows, and at least one, but got {lengths}.")
        self.data, self._seed = data, seed
        self._rows = max(lengths.values(), default=0)
        self.size = size if size and size < self._rows else None
        self._window_ends, self._drawn_row_bytes = np.array([self._rows]), 8
        self._open: tuple[tuple[int, int], Mapping[str, Array]] = (-1, -1), {}

    @property
    def capacity(self) -> int:
        """The most steps to draw at once."""
        return max(1, _MAX_INPUT_BYTES // ((self.size or 1) * self._drawn_row_bytes))

    def draw(self, steps: range) -> dict[str, Array]:
        """What `take` needs, with a row for each of the steps."""
        if self.size is None:
            return {}
        at, last, pieces = steps.start * self.size, steps.stop * self.size, []
        while at < last:
            epoch, place = divmod(at, self._rows)
            window = int(np.searchsorted(self._window_ends, place, "right"))
            if self._open[0] != (epoch, window):
                self._open = (-1, -1), {}  # Frees one window before the next is read.
                self._open = (epoch, window), self._shuffled(epoch, window)
            left = int(self._window_ends[window]) - place
            pieces.append({name: column[-left:][: last - at].copy() for name, column in self._open[1].items()})
            at += left
        whole = {name: joined([piece[name] for piece in pieces]) for name in pieces[0]}
        return {name: column.reshape(len(steps), self.size, *column.shape[1:]) for name, column in whole.items()}

    def take(self, drawn: Mapping[str, Tensor]) -> Batch:
        if not drawn:
            return self.data
        return {name: ops.take(each, ops.asarray(drawn["rows"], each, "int64")) for name, each in self.data.items()}

    def _shuffled(self, epoch: int, window: int) -> Mapping[str, Array]:
        return {"rows": np.random.default_rng((*self._seed, epoch)).permutation(self._rows)}


class WindowedMinibatches(Minibatches):
    """Holds one window of the rows at a time. Of k windows, each has every k-th stretch of rows.

    So the disk is read in long pieces, and yet a window is a cross-section of a file that is sorted.
    """

    def __init__(self, data: Batch, size: int | None, seed: tuple[int, ...]) -> None:
        super().__init__(data, size, seed)
        self._drawn_row_bytes = sum(row_bytes(column.values) for column in data.values())
        window_rows = max(lazy.MAX_BYTES // 4 // self._drawn_row_bytes, self.size or 1)
        self._count, self._stretch = -(-self._rows // window_rows), max(1, window_rows // _PIECES)
        rounds, rest = divmod(self._rows, self._count * self._stretch)
        tails = np.clip(rest - np.arange(self._count) * self._stretch, 0, self._stretch)
        # A short fit must not see only the first windows, which are neighbours in the file.
        self._order = np.random.default_rng(self._seed).permutation(self._count)
        self._window_ends = np.cumsum(rounds * self._stretch + tails[self._order])

    def take(self, drawn: Mapping[str, Tensor]) -> Batch:
        return {name: ops.asarray(drawn[name], column.like) for name, column in self.data.items()}

    def _shuffled(self, epoch: int, window: int) -> Mapping[str, Array]:
        starts = np.arange(self._order[window] * self._stretch, self._rows, self._count * self._stretch)
        rows = np.add.outer(starts, np.arange(self._stretch)).ravel()
        rows = rows[rows < self._rows]
        order = np.random.default_rng((*self._seed, epoch, window)).permutation(len(rows))
        return {name: column.values[rows].take(order, 0) for name, column in self.data.items()}
