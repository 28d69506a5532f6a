"""Whether a column holds numbers, dates or categories, by what most of its own cells look like.

A few unreadable cells among numbers are slips, such as typing errors. The column stays numeric, so that each slip gets
an error that names it, where a silent change to categories would spoil the model. Digits that only name something, such
as postcodes with leading zeros and long identifiers, are codes, and so categorical.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np

from karush.toolkit.tables.cells import is_missing_number, spelling
from karush.toolkit.tables.parsing.dates import looks_like_date
from karush.toolkit.tables.parsing.numbers import read_number, read_plain_numbers
from karush.toolkit.tables.table import Table

_CELLS_EXAMINED = 2000
_MAX_SHARE_OF_SLIPS = 0.4
_MAX_SCALE_STEPS = 12
"""A scale such as 0, 1, 2, 3+ has at most this many values."""
_MIN_DELIBERATE_CELLS = 5
"""A spelling that this many cells share is no slip."""
_MIN_REGISTER_CODES = 20
"""Whole numbers among more different codes than this, as in 113803 and A/5 21171, are codes too."""
_MAX_NUMBER_DIGITS = 15
"""A float holds no more, so a longer whole number is an identifier."""
_MIN_SHARE_PADDED = 0.2
_MIN_SHARE_PADDED_TO_ONE_WIDTH = 0.01


def kind_of(table: Table, name: str) -> str:
    """The kind of a column: "number", "date" or "categorical".

    Args:
        table: The rows to judge by.
        name: The column.

    Example:
        >>> table = Table.of({"zip": np.array(["01234", "99950"], object), "day": np.array(["31.01.24", ""], object)})
        >>> kind_of(table, "zip"), kind_of(table, "day")
        ('categorical', 'date')
    """
    dtype = table.column(name).dtype
    if table.name(name) in table.categorical or dtype.kind == "b":
        return "categorical"
    if dtype.kind == "M":
        return "date"
    if dtype.kind == "f":
        return "number"
    if dtype.kind in "iu":
        is_long = np.abs(table[name].astype(float)) >= 10**_MAX_NUMBER_DIGITS
        return "categorical" if table.rows and is_long.mean() > 0.5 else "number"
    texts = _filled_cells(table, name)
    if _are_codes(texts):
        return "categorical"
    if read_plain_numbers(list(texts)) is not None or _are_mostly(lambda text: read_number(text).is_number, texts):
        return "number"
    return "date" if _are_mostly(looks_like_date, texts) else "categorical"


def _filled_cells(table: Table, name: str) -> Counter[str]:
    """How often each spelling occurs among evenly spread cells that are no gaps."""
    cells, positions = table.distinct(name)
    is_filled = ~np.fromiter(map(is_missing_number, cells), bool, len(cells))
    rows = np.flatnonzero(is_filled[positions])
    rows = rows[:: 1 + len(rows) // _CELLS_EXAMINED]
    counts = np.bincount(positions[rows], table.row_counts()[rows])
    texts: Counter[str] = Counter()
    for position in np.flatnonzero(counts).tolist():
        texts[spelling(cells[position])] += round(counts[position])
    return texts


def _are_codes(texts: Counter[str]) -> bool:
    """Whether the digits would lose something as numbers: their precision, or leading zeros that are no slip."""
    digits = {text: count for text, count in texts.items() if text.isdigit()}
    long_cells = sum(count for text, count in digits.items() if len(text) > _MAX_NUMBER_DIGITS)
    padded_cells = sum(count for text, count in digits.items() if len(text) > 1 and text.startswith("0"))
    if long_cells > 0.5 * texts.total() or padded_cells > _MIN_SHARE_PADDED * texts.total():
        return True
    has_one_width = len(set(map(len, digits))) == 1
    return has_one_width and padded_cells >= max(_MIN_DELIBERATE_CELLS, _MIN_SHARE_PADDED_TO_ONE_WIDTH * texts.total())


def _are_mostly(is_readable: Callable[[str], bool], texts: Counter[str]) -> bool:
    """Whether the cells that are not readable look like slips, which get an error, and not like categories."""
    odd = Counter({text: count for text, count in texts.items() if not is_readable(text)})
    if not odd:
        return True
    is_scale = len(texts) <= _MAX_SCALE_STEPS and min(odd.values()) >= _MIN_DELIBERATE_CELLS
    is_register = len(odd) > _MIN_REGISTER_CODES and all(text.isdigit() or text in odd for text in texts)
    return odd.total() < _MAX_SHARE_OF_SLIPS * texts.total() and not is_scale and not is_register
