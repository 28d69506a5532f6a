"""Finds the column that names the individual in panel data, such as a customer with a row for each month.

A value is stored if five rows hold it, and one customer can have five rows. A density would then tie the name to the
customer's salary and date of birth, and its samples would repeat them together.
"""

import numpy as np

from karush.core.arrays import Array
from karush.toolkit.tables import Category, Survey, TableEncoder

_MIN_INDIVIDUALS = 20
_MAX_ROWS_PER_INDIVIDUAL = 36
"""Three years of monthly rows. Larger levels are taken for products or places, which have values of their own too."""
_MIN_CONSTANT_SHARE = 0.9
"""Of the pairs of rows within a level. An attribute such as a salary changes now and then."""
_MIN_DISTINCT_SHARE = 0.5


def find_panel_keys(encoder: TableEncoder, survey: Survey) -> dict[str, str]:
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
                keys[column.name] = name
                break
    return keys


def _is_own_attribute(sorted_codes: Array, values: Array) -> bool:
    """Whether the values are nearly constant within a level, and mostly differ between levels."""
    is_same_level = np.diff(sorted_codes) == 0
    if not is_same_level.any():
        return False
    constant_share = (np.diff(values) == 0)[is_same_level].mean()
    first_values = values[np.r_[True, ~is_same_level]]
    distinct_share = len(np.unique(first_values)) / len(first_values)
    return bool(constant_share >= _MIN_CONSTANT_SHARE and distinct_share > _MIN_DISTINCT_SHARE)
