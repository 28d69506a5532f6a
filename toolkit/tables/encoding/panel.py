"""Recognises panel data, in which an individual has several rows, such as a customer with one for each month.

Such rows must count as one, or a single customer would lift a name or a salary over the bar for being stored. A column
is a key of individuals if two things hold:

1. Its values have attributes of their own. Rows that agree in it agree in other columns far more often than chance
   explains, and those columns tell most of its values apart. A salary is such a key where a date of birth goes with it.
2. Its rows look like a history. Products and places have attributes too, but their rows are many, and fall at random.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Self

import attrs
import numpy as np
from scipy.stats import rankdata

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.data.hashing import key_hashes
from karush.toolkit.tables import coded
from karush.toolkit.tables.cells import is_missing_number
from karush.toolkit.tables.encoding.evidence import hash_rows
from karush.toolkit.tables.parsing.dates import DateFormat
from karush.toolkit.tables.parsing.kinds import kind_of
from karush.toolkit.tables.parsing.numbers import NumberFormat
from karush.toolkit.tables.table import Table

_MIN_INDIVIDUALS = 20
"""A column of fewer values is an ordinary category."""
_COMMON_SHARE = 0.1
"""A value that fills more of its column, such as a salary of 0, identifies nobody."""
_MAX_PAIRS = 256
_MAX_KEYS_TRIED = 256
"""These two bound the time that a very wide table takes."""
_MIN_AGREEMENT = 0.5
"""Cohen's kappa of an attribute between two rows of a key. It is below 1, as salaries change and birthdays coincide."""
_RARE_TIE_PROBABILITY = 1e-3
_MIN_AGREEMENT_IF_RARE = 0.1
"""Among 100,000 customers, most who share a salary are strangers. So less will do in a column that seldom ties."""
_MIN_STANDARD_ERRORS = 4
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
_MAX_ROUGHNESS = 0.35
"""How far the ranks of a smooth function move between neighbouring values, as a share of their move at random."""
_MIN_SHARE_OF_REGULAR_STEPS = 0.7
"""A calendar of working days has 0.8."""
_STEP_TOLERANCE = 1.15
"""Months have 28 to 31 days."""
_MIN_AGREEMENT_IN_PERIOD = 0.95


@attrs.frozen(eq=False)
class Panel:
    """The columns by which the rows of one individual are known.

    Example:
        >>> random = np.random.default_rng(0)
        >>> customer = np.repeat(np.arange(50), 6)
        >>> pay, height = random.normal(size=(2, 50))
        >>> table = Table.of({"pay": pay[customer], "height": height[customer], "spent": random.normal(size=300)})
        >>> len(np.unique(Panel.find(table, table, table.rows).identify(table)))
        50
    """

    keys: dict[str, Array]
    """By name, the steadiest first, each with the hashes of its values that identify nobody."""
    text_keys: frozenset[str]

    @classmethod
    def find(cls, probe: Table, sample: Table, rows: int) -> Self | None:
        """From a random `probe` and an even `sample` of a table of so many `rows`. It is None for any other table."""
        if (probe.row_counts() > 1).any():
            # The user has said that the rows are separate observations.
            return None
        keys = _KeySearch(probe, sample, rows).find_keys()
        if not keys:
            return None
        common = {key.name: np.unique(_hash_cells(key.table, key.name)[0][key.is_common]) for key in keys}
        return cls(common, frozenset(key.name for key in keys if key.kind == "categorical"))

    def identify(self, table: Table) -> Array:
        """A uint64 for each row's individual, which is the same in any part of the table."""
        individuals = np.zeros(table.rows, np.uint64)
        unknown = np.arange(table.rows)
        for name, common in self.keys.items():
            hashes, is_gap = _hash_cells(table, name)
            individuals[unknown] = hashes
            is_unknown = is_gap | np.isin(hashes, common)
            unknown = unknown[is_unknown]
            if not len(unknown):
                return individuals
            table = table.take(is_unknown)
        individuals[unknown] = hash_rows(attrs.evolve(table, labels=None))
        return individuals

    def is_declared(self, categories: Collection[str]) -> bool:
        """Whether the user has declared its keys to be `categories`, as those of products or places are."""
        return bool(self.keys.keys() & categories) and self.text_keys.issubset(categories)


def _hash_cells(table: Table, name: str) -> tuple[Array, Array]:
    """A hash of each cell that is the same in every kind of file, and which cells are gaps."""
    spellings, positions = table.spellings(name)
    hashes = key_hashes(np.array(spellings, object), len(spellings))
    is_gap = np.fromiter(map(is_missing_number, spellings), bool, len(spellings))
    return hashes[positions], is_gap[positions]


@attrs.frozen(eq=False, slots=False)
class _Column:
    """A column of the probe, as each row's position among the distinct `cells`."""

    table: Table
    name: str
    cells: Array
    codes: Array

    @cached_property
    def sizes(self) -> Array:
        return np.bincount(self.codes)

    @property
    def is_common(self) -> Array:
        return np.asarray(self.sizes[self.codes] > _COMMON_SHARE * len(self.codes))

    @cached_property
    def identifying_rows(self) -> Array:
        return np.flatnonzero(self._is_identifying[self.codes])

    @cached_property
    def _is_identifying(self) -> Array:
        """Which of the `cells` could be an individual's."""
        is_excluded = self.sizes > _COMMON_SHARE * len(self.codes)
        # A gap matters only if it outnumbers the values.
        commonest = int(np.where(is_excluded, 0, self.sizes).argmax())
        is_excluded[commonest] |= is_missing_number(self.cells[commonest])
        return np.asarray(~is_excluded)

    @cached_property
    def pairs(self) -> Array:
        """The first and the last row of some of the values that repeat, (2, pairs)."""
        codes = np.flatnonzero(self._is_identifying & (self.sizes > 1))
        codes = codes[:: 1 + len(codes) // _MAX_PAIRS]
        positions = np.arange(len(self.codes))
        first_rows = np.full(len(self.cells), len(self.codes))
        last_rows = np.zeros(len(self.cells), int)
        np.minimum.at(first_rows, self.codes, positions)
        np.maximum.at(last_rows, self.codes, positions)
        return np.array([first_rows[codes], last_rows[codes]])

    @cached_property
    def kind(self) -> str:
        return kind_of(self.table, self.name)

    @cached_property
    def numbers(self) -> Array | None:
        return None if self.kind == "categorical" else self.read(self.table)

    def read(self, table: Table) -> Array | None:
        """The column's numbers or days. An unreadable cell is left for the encoder to report."""
        # What a few rows show of a decimal mark or a date order must not bind the later parts.
        table = attrs.evolve(table, source=attrs.evolve(table.source, conventions={}))
        with suppress(InputError):
            return (DateFormat if self.kind == "date" else NumberFormat).fit(table, self.name)[0]
        return None

    def agreement_within(self, key: "_Column") -> float:
        """How often two rows with one value of `key` agree in this column."""
        first, second = self.codes[key.pairs]
        return float(np.mean(first == second))


class _KeySearch:
    """Tries each column of many repeated values as a key."""

    def __init__(self, probe: Table, sample: Table, rows: int) -> None:
        # In a sorted table, the first and last rows of a value would be no random pair.
        self._probe = probe.take(np.random.default_rng(0).permutation(probe.rows))
        self._features = list(_varying_columns(self._probe))
        # The label may be an attribute too, though later rows lack it, so that it can be no key.
        labels = {} if self._probe.labels is None else {"y": self._probe.labels}
        self._columns = [*self._features, *_varying_columns(attrs.evolve(self._probe, columns=labels))]
        self._sample = sample
        self._rows = rows

    def find_keys(self) -> list[_Column]:
        """The finest key of individuals, with any others of the same individuals. The steadiest comes first."""
        for key in self._candidates:
            attributes = self._attributes(key)
            if attributes and not self._belongs_to_period(key) and self._is_individual(key, attributes):
                keys = [key, *(other for other in attributes if self._is_second_key(other, key))]
                return sorted(keys, key=lambda each: -sum(map(each.agreement_within, keys)))
        return []

    @cached_property
    def _candidates(self) -> list[_Column]:
        repeating = [column for column in self._features if np.count_nonzero(column.sizes > 1) >= _MIN_INDIVIDUALS]
        return sorted(repeating, key=lambda column: (-len(column.cells), column.name))[:_MAX_KEYS_TRIED]

    @cached_property
    def _codes(self) -> Array:
        """Shape (rows, columns)."""
        return np.column_stack([column.codes.astype(np.int32) for column in self._columns])

    @cached_property
    def _tie_probabilities(self) -> Array:
        """For each column, that two rows hold the same cell."""
        pairs = math.comb(self._probe.rows, 2)
        return np.array([_count_pairs(column.sizes) / pairs for column in self._columns])

    def _attributes(self, key: _Column) -> list[_Column]:
        """The columns that stay the same within a value of the key, and are no mere function of it."""
        first, second = self._codes[key.pairs]
        agrees = first == second
        # Whole copies of a row count as one already.
        agrees = agrees[~agrees.all(1)]
        if len(agrees) < _MIN_INDIVIDUALS:
            return []
        # Rows of one key may be unusual, so chance is also measured among them.
        mismatched = (first == np.roll(second, len(second) // 2, axis=0)).mean(0)
        chance = np.maximum(mismatched, self._tie_probabilities)
        excess = agrees.mean(0) - chance
        standard_errors = np.sqrt(chance * (1 - chance) / len(agrees))
        seldom_ties = self._tie_probabilities < _RARE_TIE_PROBABILITY
        min_agreement = np.where(seldom_ties, _MIN_AGREEMENT_IF_RARE, _MIN_AGREEMENT)
        is_steady = (excess >= min_agreement * (1 - chance)) & (excess > _MIN_STANDARD_ERRORS * standard_errors)
        steady = [column for column, keep in zip(self._columns, is_steady, strict=True) if keep and column is not key]
        return [column for column in steady if not _is_derived(column, key)]

    def _is_individual(self, key: _Column, attributes: list[_Column]) -> bool:
        rows = key.identifying_rows
        finest = max(attributes, key=lambda each: len(each.cells))
        joint_codes = (key.codes * len(finest.cells) + finest.codes)[rows]
        if self._history_length(joint_codes) < _MIN_HISTORY:
            return False
        one_row_each = rows[np.unique(key.codes[rows], return_index=True)[1]]
        profiles = len(np.unique(np.column_stack([each.codes[one_row_each] for each in attributes]), axis=0))
        if profiles < _MIN_INDIVIDUALS:
            return False
        if self._avoid_ties(rows, joint_codes) or self._has_one_row_per_period(finest):
            return True
        if profiles <= _MIN_DISTINCT_SHARE * len(one_row_each):
            return False
        is_short = self._history_length(key.codes[rows]) <= _MAX_SHORT_HISTORY
        has_own_date = any(each.kind == "date" and self._is_second_key(each, key) for each in attributes)
        return is_short or has_own_date or self._is_balanced(key)

    def _is_second_key(self, column: _Column, key: _Column) -> bool:
        """Whether an attribute also tells the individuals apart, as a town, which they share, does not."""
        if column not in self._candidates:
            return False
        return len(column.cells) > _MIN_DISTINCT_SHARE * len(key.cells) or self._has_one_row_per_period(column)

    def _history_length(self, codes: Array) -> float:
        """How many rows of the whole table have the code of an average row of the probe."""
        others_in_probe = 2 * _count_ties(codes) / len(codes)
        return 1 + others_in_probe * self._rows / self._probe.rows

    def _has_one_row_per_period(self, key: _Column) -> bool:
        rows = key.identifying_rows
        return key in self._candidates and self._avoid_ties(rows, key.codes[rows])

    def _avoid_ties(self, rows: Array, groups: Array) -> bool:
        """Whether those of the `rows` that are in one group avoid one another in some column, such as the month."""
        pairs = _count_ties(groups)
        for column in self._columns:
            codes = column.codes[rows]
            expected_ties = pairs * _count_ties(codes) / math.comb(len(rows), 2)
            is_testable = expected_ties >= _MIN_EXPECTED_TIES
            if is_testable and _count_ties(groups * len(column.cells) + codes) < _MAX_TIES_IN_PERIOD * expected_ties:
                return True
        return False

    def _is_balanced(self, key: _Column) -> bool:
        """Whether most values have about the same number of rows."""
        sizes = np.bincount(self._sample.distinct(key.name)[1])
        typical = np.median(sizes)
        return bool(np.quantile(np.square(sizes - typical), 0.75) < _MAX_BALANCED_DISPERSION * typical)

    def _belongs_to_period(self, key: _Column) -> bool:
        """Whether the key is the table's calendar, or a number that goes with it, such as the day's temperature."""
        if key.kind == "categorical":
            return False
        for column in self._candidates:
            is_implied = key.agreement_within(column) >= _MIN_AGREEMENT_IN_PERIOD
            if is_implied and column.kind == "date" and _is_regular(column.read(self._sample)):
                return True
        return False


def _varying_columns(table: Table) -> Iterator[_Column]:
    for name, column in table.columns.items():
        # A pipeline may take cells that cannot be compared, such as lists.
        with suppress(TypeError):
            cells, codes = coded.distinct(column)
            if len(cells) > 1:
                yield _Column(table, name, cells, codes.astype(np.int64))


def _count_pairs(sizes: Array) -> int:
    """The pairs of rows within groups of these sizes."""
    return int(sizes @ (sizes - 1)) // 2


def _count_ties(codes: Array) -> int:
    """The pairs of rows that have the same code."""
    return _count_pairs(np.unique(codes, return_counts=True)[1])


def _is_derived(column: _Column, key: _Column) -> bool:
    """Whether two numbers agree only because one follows from the other, as its logarithm, its band or its sine."""
    if key.numbers is None or column.numbers is None:
        return False
    first, second = key.pairs
    rows = first[column.codes[first] == column.codes[second]]
    numbers = np.array([key.numbers[rows], column.numbers[rows]])
    keys, values = numbers[:, ~np.isnan(numbers).any(0)]
    return bool(np.array_equal(keys, values)) or _is_smooth_function(keys, values) or _is_smooth_function(values, keys)


def _is_smooth_function(arguments: Array, results: Array) -> bool:
    _, in_order = np.unique(arguments, return_index=True)
    if len(in_order) < _MIN_INDIVIDUALS:
        return False
    results = results[in_order]
    # Against its sine, an angle's cosine has two branches, which differ only in their sign.
    for ranks in map(rankdata, (results, np.abs(results))):
        random_step = np.abs(ranks[:, None] - ranks).mean()
        if np.abs(np.diff(ranks)).mean() < _MAX_ROUGHNESS * random_step:
            return True
    return False


def _is_regular(days: Array | None) -> bool:
    """Whether most dates follow one another at the same step."""
    if days is None:
        return False
    steps = np.diff(np.unique(days[~np.isnan(days)]))
    return bool(len(steps) and np.mean(steps <= _STEP_TOLERANCE * steps.min()) >= _MIN_SHARE_OF_REGULAR_STEPS)
