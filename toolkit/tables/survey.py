"""A few of a large file's rows, from which an encoder learns what it would from all of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.toolkit.tables import cells, coded
from karush.toolkit.tables.columns import MAX_CATEGORIES
from karush.toolkit.tables.table import Table, joined, part_rows

_MAX_LABELS = 1000
_GOLDEN = (5**0.5 - 1) / 2


def survey(parts: Iterable[Table], target: str) -> Table:
    """An evenly spread sample, and the first row with each label, each category and each column's gap.

    Values are followed only until a column has more than any model takes.
    """
    share, done, draws, sample, firsts = 1.0, 0, np.zeros(0), list[Table](), list[Table]()
    seen: dict[str, set[str]] = defaultdict(set)
    for part in parts:
        firsts = [joined([*firsts, _first_rows(part, target, seen)])]
        # Multiples of the golden ratio are evenly spread, and follow no period that the rows may have.
        own = np.arange(done, done := done + part.rows) * _GOLDEN % 1
        sample, draws = [joined([*sample, part.take(own < share)])], np.append(draws, own[own < share])
        while len(draws) > part_rows(len(part.columns)):
            kept = draws < (share := share * 0.75)
            sample, draws = [sample[0].take(kept)], draws[kept]
    # Only what the sample lacks is added, or the top of the file would count for more than the rest.
    seen.clear()
    _first_rows(sample[0], target, seen)
    return joined([*sample, _first_rows(firsts[0], target, seen)])


def _first_rows(table: Table, target: str, seen: Mapping[str, set[str]]) -> Table:
    limits = dict.fromkeys(table.columns, MAX_CATEGORIES) | {table.name(target): _MAX_LABELS}
    rows = [row for name, most in limits.items() for row in _news(table.columns[name], seen[name], most)]
    return table.take(np.unique(rows).astype(int))


def _news(column: Any, seen: set[str], most: int) -> list[int]:
    """The first row of each value that is not among those `seen`, which then has it. Past `most`, only a gap counts."""
    rows = []
    if len(seen) <= most:
        values, positions = coded.distinct(column)
        for position, value in enumerate(values):
            if len(seen) > most:
                break
            if (key := cells.fold(cells.spelling(value))) not in seen:
                seen.add(key)
                rows.append(int((positions == position).argmax()))
    if len(seen) > most and "" not in seen and (gaps := _gaps(column)).any():
        seen.add("")
        rows.append(int(gaps.argmax()))
    return rows


def _gaps(column: Any) -> Array:
    if column.dtype.kind != "O":
        return np.asarray(column != column)
    values, positions = coded.distinct(column)
    return np.array([str(value).strip().lower() in cells.NO_VALUE for value in values.tolist()], bool)[positions]
