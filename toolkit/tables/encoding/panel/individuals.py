"""Says whose each row of a panel is, by the keys that a search has found."""

from collections.abc import Collection
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.toolkit.data.hashing import key_hashes, scramble
from karush.toolkit.tables.cells import fold, is_missing_number
from karush.toolkit.tables.encoding.panel.search import KeySearch
from karush.toolkit.tables.table import Table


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
    """By name, the surest first, each with the hashes of its values that identify nobody."""
    text_keys: frozenset[str]

    @classmethod
    def find(cls, probe: Table, sample: Table, rows: int) -> Self | None:
        """From a random `probe` and an even `sample` of a table of so many `rows`. It is None for any other table."""
        if (probe.row_counts() > 1).any():
            # The user has said that the rows are separate observations.
            return None
        keys = KeySearch(probe, sample, rows).find_keys()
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
            # The lookup table of NumPy 2.0 overflows on a large hash.
            is_unknown = is_gap | np.isin(hashes, common, kind="sort")
            unknown = unknown[is_unknown]
            if not len(unknown):
                return individuals
            table = table.take(is_unknown)
        # A row with no key is an individual of its own, together with its copies.
        for name in sorted(table.columns):
            individuals[unknown] = scramble(individuals[unknown] + _hash_cells(table, name)[0])
        return individuals

    def is_declared(self, categories: Collection[str]) -> bool:
        """Whether the user has declared its keys to be `categories`, as those of products or places are."""
        return bool(self.keys.keys() & categories) and self.text_keys.issubset(categories)


def _hash_cells(table: Table, name: str) -> tuple[Array, Array]:
    """A hash of each cell that is the same in every kind of file and letter case, and which cells are gaps."""
    spellings, positions = table.spellings(name)
    hashes = key_hashes(np.array(list(map(fold, spellings)), object), len(spellings))
    is_gap = np.fromiter(map(is_missing_number, spellings), bool, len(spellings))
    return hashes[positions], is_gap[positions]
