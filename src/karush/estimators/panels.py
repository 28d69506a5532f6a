"""Protects the individuals in panel data, such as a customer with a row for each month.

A value is stored if five rows hold it, and one customer can have five rows. A density would then tie the name to the
customer's salary and date of birth, and its samples would repeat them together. So a fit finds the column
that names the individual, and keeps fewer rows of each.
"""

from collections.abc import Iterator

import numpy as np

from karush.core.arrays import Array
from karush.estimators.rows import LabelledRows, TrainingRows
from karush.toolkit.tables import MIN_ROWS_TO_STORE, Category, Survey, TableEncoder

ROWS_KEPT = MIN_ROWS_TO_STORE - 1
"""Of each individual. No value of theirs alone is then held by enough rows to be stored."""
_MIN_INDIVIDUALS = 20
_MAX_ROWS_PER_INDIVIDUAL = 36
"""Three years of monthly rows. Larger levels are taken for products or places, which have values of their own too."""
_MIN_CONSTANT_SHARE = 0.9
"""Of the pairs of rows within a level. An attribute such as a salary changes now and then."""
_MIN_DISTINCT_SHARE = 0.5


def find_panel_keys(encoder: TableEncoder, survey: Survey) -> dict[Category, str]:
    """Each category of many small levels, with another column in which most of those have a value of their own."""
    values = encoder.values(survey.sample)
    keys = {}
    for position, column in enumerate(encoder.columns):
        if not isinstance(column, Category) or len(column.levels) < _MIN_INDIVIDUALS:
            continue
        rows = values[values[:, position] < len(column.levels)]
        rows = rows[np.argsort(rows[:, position], kind="stable")]
        _, level_sizes = np.unique(rows[:, position], return_counts=True)
        if np.median(level_sizes) * survey.rows / survey.sample.rows > _MAX_ROWS_PER_INDIVIDUAL:
            continue
        for other, name in enumerate(encoder.names):
            if other != position and _is_own_attribute(rows[:, position], rows[:, other]):
                keys[column] = name
                break
    return keys


def thin_individuals(rows: TrainingRows, key: Category, seed: int) -> TrainingRows:
    """With `ROWS_KEPT` random rows of each level of `key`, and all rows that have no level."""
    codes = np.concatenate([key.read(part.table) for part in rows.parts()])
    order = np.lexsort((np.random.default_rng(seed).random(len(codes)), codes))
    rank_in_level = np.empty(len(codes), int)
    rank_in_level[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    is_kept = (rank_in_level < ROWS_KEPT) | (codes == len(key.levels)) | (codes == key.missing_code)

    def kept_parts() -> Iterator[LabelledRows]:
        start = 0
        for part in rows.parts():
            (kept,) = is_kept[start : start + part.table.rows].nonzero()
            start += part.table.rows
            if len(kept):
                yield part.take(kept)

    return TrainingRows.read(kept_parts, count_labels=False)


def _is_own_attribute(sorted_codes: Array, values: Array) -> bool:
    """Whether the values are nearly constant within a level, and mostly differ between levels."""
    is_same_level = np.diff(sorted_codes) == 0
    if not is_same_level.any():
        return False
    constant_share = (np.diff(values) == 0)[is_same_level].mean()
    first_values = values[np.r_[True, ~is_same_level]]
    distinct_share = len(np.unique(first_values)) / len(first_values)
    return bool(constant_share >= _MIN_CONSTANT_SHARE and distinct_share > _MIN_DISTINCT_SHARE)
