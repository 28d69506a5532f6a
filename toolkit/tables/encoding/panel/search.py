"""Finds the columns that tell the individuals of a panel apart. A column is such a key if three things hold:

1. Its values have attributes of their own. Rows that agree in it agree in other columns far more often than chance
   explains, and those columns tell most of its values apart. A salary is such a key where a date of birth goes with it.
2. Its rows look like a history. Products and places have attributes too, but their rows are many, and fall at random.
3. Its header names no thing. In its cells, a product with a price and a row a week is just like a customer.
"""

import math
import re
from functools import cached_property, partial

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.toolkit.tables.encoding.panel.column import (
    MIN_INDIVIDUALS,
    ProbeColumn,
    count_pairs,
    count_ties,
    varying_columns,
)
from karush.toolkit.tables.table import Table

_SUFFIX = r"[\W_]*(id|code|key|name|no|nbr|number)?"
_GOODS = "sku|product|item|article|brand|station|sensor"
_FIRMS = "store|shop|branch|warehouse|merchant|vendor|supplier|dealer|employer|company|hospital|school"
_THING = re.compile(rf"({_GOODS}|{_FIRMS}){_SUFFIX}", re.IGNORECASE)
_PLACE = re.compile(rf"(post[\W_]*code|postal|zip|city|town|district|county){_SUFFIX}", re.IGNORECASE)
"""An address may be all that names a customer, so a place is spared only if its rows fall at random."""
_MAX_KEYS_TRIED = 256
"""This bounds the time that a very wide table takes."""
_MIN_AGREEMENT = 0.5
"""Cohen's kappa of an attribute between two rows of a key. It is below 1, as salaries change and birthdays coincide."""
_RARE_TIE_PROBABILITY = 1e-3
_MIN_AGREEMENT_IF_RARE = 0.1
"""Among 100,000 customers, most who share a salary are strangers. So less will do in a column that seldom ties."""
_MIN_DISTINCT_SHARE = 0.5
_MIN_HISTORY = 2
"""Below this many rows for the individual of an average row, a table only has some near copies."""
_MAX_SHORT_HISTORY = 36
"""Up to three years of monthly rows, a key with its own attributes needs no further sign of being an individual's."""
_MAX_TIES_IN_PERIOD = 0.5
"""An individual has one row in a month. So its rows tie in that column less often than this share of chance..."""
_MIN_EXPECTED_TIES = 50
"""...which is five standard errors where this many ties are expected."""
_MAX_BALANCED_DISPERSION = 0.3
"""The upper quartile of (rows - median)² / median, over a key's values. Rows that fall at random give 1.3 or more."""
_MIN_SHARE_OF_REGULAR_STEPS = 0.7
"""A calendar of working days has 0.8."""
_STEP_TOLERANCE = 1.15
"""Months have 28 to 31 days."""


class KeySearch:
    """Tries each column of many repeated values as a key."""

    def __init__(self, probe: Table, sample: Table, rows: int) -> None:
        # In a sorted table, the first and last rows of a value would be no random pair.
        self._probe = probe.take(np.random.default_rng(0).permutation(probe.rows))
        self._features = list(varying_columns(self._probe))
        # The label may be an attribute too, though later rows lack it, so that it can be no key.
        labels = {} if self._probe.labels is None else {"y": self._probe.labels}
        self._columns = [*self._features, *varying_columns(attrs.evolve(self._probe, columns=labels))]
        self._sample = sample
        self._rows = rows

    def find_keys(self) -> list[ProbeColumn]:
        """The finest key of individuals, with any others of the same individuals. The surest comes first."""
        for key in self._candidates:
            attributes = self._attributes(key)
            if not attributes or self._belongs_to_period(key):
                continue
            keys = [key, *(other for other in attributes if self._is_second_key(other, key))]
            if not _are_headed(keys, _THING) and self._is_individual(keys, attributes):
                return sorted(keys, key=partial(self._sureness, keys), reverse=True)
        return []

    def _sureness(self, keys: list[ProbeColumn], key: ProbeColumn) -> tuple[bool, bool, float]:
        """Strangers who share a round amount meet in the same month. Otherwise a name or a steady key is best."""
        return self._has_one_row_per_period(key), key.kind == "categorical", sum(map(key.agreement_within, keys))

    @cached_property
    def _candidates(self) -> list[ProbeColumn]:
        repeating = [column for column in self._features if np.count_nonzero(column.sizes > 1) >= MIN_INDIVIDUALS]
        return sorted(repeating, key=lambda column: (-len(column.cells), column.name))[:_MAX_KEYS_TRIED]

    @cached_property
    def _codes(self) -> Array:
        """Shape (rows, columns)."""
        return np.column_stack([column.codes.astype(np.int32) for column in self._columns])

    @cached_property
    def _tie_probabilities(self) -> Array:
        """For each column, that two rows hold the same cell."""
        pairs = math.comb(self._probe.rows, 2)
        return np.array([count_pairs(column.sizes) / pairs for column in self._columns])

    def _attributes(self, key: ProbeColumn) -> list[ProbeColumn]:
        """The columns that stay the same within a value of the key, and are no mere function of it."""
        first, second = self._codes[key.pairs]
        agrees = first == second
        # Whole copies of a row count as one already.
        agrees = agrees[~agrees.all(1)]
        if len(agrees) < MIN_INDIVIDUALS:
            return []
        agreement = np.count_nonzero(agrees, axis=0) / len(agrees)
        # Few columns beat the least that chance gives, so only those are looked at further.
        least_agreement = self._tie_probabilities + _MIN_AGREEMENT_IF_RARE * (1 - self._tie_probabilities)
        (places,) = np.nonzero(agreement >= least_agreement)
        ties = self._tie_probabilities[places]
        # Rows of one key may be unusual, so chance is also measured among them.
        mismatched = (first[:, places] == np.roll(second[:, places], len(second) // 2, axis=0)).mean(0)
        chance = np.maximum(mismatched, ties)
        min_agreement = np.where(ties < _RARE_TIE_PROBABILITY, _MIN_AGREEMENT_IF_RARE, _MIN_AGREEMENT)
        is_steady = agreement[places] - chance >= min_agreement * (1 - chance)
        steady = [self._columns[place] for place in places[is_steady]]
        return [column for column in steady if column is not key and not column.is_derived_from(key)]

    def _is_individual(self, keys: list[ProbeColumn], attributes: list[ProbeColumn]) -> bool:
        """Whether the rows of each value of the first key look like a history."""
        key = keys[0]
        rows = key.identifying_rows
        finest = max(attributes, key=lambda each: len(each.cells))
        joint_codes = (key.codes * len(finest.cells) + finest.codes)[rows]
        if self._history_length(joint_codes) < _MIN_HISTORY:
            return False
        one_row_each = rows[np.unique(key.codes[rows], return_index=True)[1]]
        profiles = len(np.unique(np.column_stack([each.codes[one_row_each] for each in attributes]), axis=0))
        if profiles < MIN_INDIVIDUALS:
            return False
        if self._avoid_ties(rows, joint_codes) or self._has_one_row_per_period(finest):
            return True
        if profiles <= _MIN_DISTINCT_SHARE * len(one_row_each):
            return False
        if any(each.kind == "date" for each in keys[1:]) or self._is_balanced(key):
            return True
        is_short = self._history_length(key.codes[rows]) <= _MAX_SHORT_HISTORY
        # Numbers repeat together for many other reasons, as a town's latitude and longitude do.
        has_name_or_date = any(each.kind != "number" for each in keys)
        return is_short and has_name_or_date and not _are_headed(keys, _PLACE)

    def _is_second_key(self, column: ProbeColumn, key: ProbeColumn) -> bool:
        """Whether an attribute also tells the individuals apart, as a town, which they share, does not."""
        if column not in self._candidates:
            return False
        return len(column.cells) > _MIN_DISTINCT_SHARE * len(key.cells) or self._has_one_row_per_period(column)

    def _history_length(self, codes: Array) -> float:
        """How many rows of the whole table have the code of an average row of the probe."""
        others_in_probe = 2 * count_ties(codes) / len(codes)
        return 1 + others_in_probe * self._rows / self._probe.rows

    def _has_one_row_per_period(self, key: ProbeColumn) -> bool:
        rows = key.identifying_rows
        return key in self._candidates and self._avoid_ties(rows, key.codes[rows])

    def _avoid_ties(self, rows: Array, groups: Array) -> bool:
        """Whether those of the `rows` that are in one group avoid one another in some column, such as the month."""
        pairs = count_ties(groups)
        for column in self._columns:
            codes = column.codes[rows]
            expected_ties = pairs * count_ties(codes) / math.comb(len(rows), 2)
            is_testable = expected_ties >= _MIN_EXPECTED_TIES
            if is_testable and count_ties(groups * len(column.cells) + codes) < _MAX_TIES_IN_PERIOD * expected_ties:
                return True
        return False

    def _is_balanced(self, key: ProbeColumn) -> bool:
        """Whether most values have about the same number of rows, which is more than one."""
        sizes = np.bincount(self._sample.distinct(key.name)[1])
        typical = np.median(sizes)
        dispersion = np.quantile(np.square(sizes - typical), 0.75) / typical
        return bool(typical >= _MIN_HISTORY and dispersion < _MAX_BALANCED_DISPERSION)

    def _belongs_to_period(self, key: ProbeColumn) -> bool:
        """Whether the key is the table's calendar, or a number that goes with it, such as the day's temperature."""
        if key.kind == "categorical":
            return False
        for column in self._candidates:
            if key.agreement_within(column) == 1 and column.kind == "date" and _is_regular(column.read(self._sample)):
                return True
        return False


def _are_headed(keys: list[ProbeColumn], header: re.Pattern[str]) -> bool:
    """Whether a key with such a `header` is as fine as the first, and no other could be a name or a date of birth."""
    headed = [key for key in keys if header.fullmatch(key.name)]
    is_finest = any(len(key.cells) >= len(keys[0].cells) for key in headed)
    return is_finest and all(key in headed or key.kind == "number" for key in keys)


def _is_regular(days: Array | None) -> bool:
    """Whether most dates follow one another at the same step."""
    if days is None:
        return False
    steps = np.diff(np.unique(days[~np.isnan(days)]))
    return bool(len(steps) and np.mean(steps <= _STEP_TOLERANCE * steps.min()) >= _MIN_SHARE_OF_REGULAR_STEPS)
