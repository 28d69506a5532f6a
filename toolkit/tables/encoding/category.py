"""A column of text or codes: its levels, which are the values that enough rows hold, and each row's code.

A code is a position among the levels, and all rarer or new values share the code after the last. So a saved model holds
no value that could point to one person. `LevelTally` chooses the levels at the fit, and `Category` applies them.
Values are matched by their `fold`: their text without letter case or spacing.
"""

import hashlib
import re
import secrets
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.toolkit.data.privacy import is_repeat
from karush.toolkit.tables.cells import alias_of, fold, spelling
from karush.toolkit.tables.encoding.evidence import hash_rows
from karush.toolkit.tables.encoding.survey import MAX_SAMPLE_ROWS, Survey
from karush.toolkit.tables.labels import values_of_one_type, warn_of_merged_spellings
from karush.toolkit.tables.table import Table

OTHER = "(other)"
"""What a sample has in place of a value that is no level."""

_MAX_SPELLINGS_COUNTED = 2 * MAX_SAMPLE_ROWS
"""Past this many, only the values in the sample are counted on, so that memory stays level."""
_COMMON_SHARE = 0.05
"""If this share of the training rows has no level, the user is told, and later such rows are no surprise."""
_MIN_SHARE_WITH_LEVEL = 0.25
"""Text that differs in most rows is kept only if its levels cover this share of them."""
_MIN_IDENTIFIERS = 10
_AMOUNT = re.compile(r"([A-Z]{3} |[A-Z]{1,2}\$)?-?\d[\d.,]*( ?[^\d\s.,]{1,8})?")
"""A number with any unit, as in 12.5 kg, EUR 12 and US$5."""


@attrs.frozen(eq=False)
class Category:
    """What the encoder keeps of a column of categories. They match in any letter case or spacing, and a gap is "".

    Example:
        >>> towns = Category("town", ["Rom", "Ulm"])
        >>> towns.read(Table.of({"town": np.array(["ULM", "Oslo"], object)})).tolist()
        [1, 2]
    """

    name: str
    levels: list[str]
    has_other: bool = False
    """Whether some training values were too rare to be levels."""
    other_is_common: bool = attrs.field(default=attrs.Factory(lambda self: self.has_other, takes_self=True))
    """Whether such values filled enough rows for later ones to be no surprise."""
    digests: dict[str, int] = attrs.Factory(dict)
    """The codes of the levels that `conceal` replaced, by a hash of their text."""
    salt: str = ""

    def read(self, table: Table) -> Array:
        """Each row's position among the levels. Any other value gets `len(levels)`."""
        spellings, positions = table.spellings(self.name)
        return np.array([self._code_of(fold(text)) for text in spellings], int)[positions]

    @property
    def missing_code(self) -> int | None:
        """The code of an empty cell, if that is a level."""
        return self._codes.get("")

    @property
    def has_missing(self) -> bool:
        return self.missing_code is not None

    def gaps(self, table: Table) -> Array:
        """Which rows have an empty cell."""
        spellings, positions = table.spellings(self.name)
        return np.array([not fold(text) for text in spellings], bool)[positions]

    def unseen(self, codes: Array) -> Array:
        """Which rows hold a value of a kind that the fit hardly saw."""
        return np.zeros(len(codes), bool) if self.other_is_common else np.equal(codes, len(self.levels))

    # The encoder asks each column for three forms of input: `features` with their one-hot `widths` for networks,
    # `ordinal` for trees, and `encode` with its `layout` for flows. A category is its code in all three.

    @property
    def widths(self) -> list[int]:
        return [len(self.levels)]

    def features(self, codes: Array) -> Iterator[Array]:
        yield codes

    @property
    def ordinal_names(self) -> list[str]:
        return [self.name]

    def ordinal(self, codes: Array) -> Iterator[Array]:
        yield codes

    def layout(self) -> dict[str, str | None]:
        return {self.name: "categorical"}

    def encode(self, codes: Array) -> list[Array]:
        return [codes]

    def decode(self, codes: Array) -> Array:
        return codes

    def to_cells(self, codes: Array) -> Array:
        """The values that the codes stand for."""
        needs_other = self.has_other or (codes == len(self.levels)).any()
        spellings = [*self.levels, OTHER] if needs_other else self.levels
        return values_of_one_type(spellings).take(codes.astype(int))

    def conceal(self, codes: Collection[int]) -> Self:
        """With a salted hash in place of the text of these levels. Rows get the same codes as before."""
        salt = secrets.token_hex(16)
        digests = {_digest(salt, key): code for key, code in self._codes.items() if code in codes}
        levels = [OTHER if code in codes else level for code, level in enumerate(self.levels)]
        return attrs.evolve(self, levels=levels, digests=digests, salt=salt)

    def to_record(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def _code_of(self, key: str) -> int:
        if self.digests and key not in self._codes:
            return self.digests.get(_digest(self.salt, key), len(self.levels))
        return self._codes.get(key, len(self.levels))

    @cached_property
    def _codes(self) -> dict[str, int]:
        concealed = set(self.digests.values())
        codes = {fold(spelling(level)): code for code, level in enumerate(self.levels) if code not in concealed}
        for key, code in list(codes.items()):
            alias = alias_of(key)
            if alias is not None and _digest(self.salt, alias) not in self.digests:
                codes.setdefault(alias, code)
        return codes


class LevelTally:
    """Counts the rows that hold each value of a column, a part at a time, to choose its levels."""

    def __init__(self, name: str, survey: Survey) -> None:
        self.name = name
        self._survey = survey
        self._rows = 0.0
        self._counts: Counter[str] = Counter()
        self._sampled: set[str] | None = None
        """The spellings that are still counted, once there are too many. None stands for all."""
        self._distinct_rows: dict[str, dict[int, float]] = {}
        """For a value that is rare in the sample, the counts of its first few distinct rows or individuals, by hash."""

    def add(self, part: Table, individuals: Array | None) -> None:
        spellings, positions = part.spellings(self.name)
        counts = np.bincount(positions, part.row_counts())
        self._rows += counts.sum()
        for text, count in zip(spellings, counts.tolist(), strict=True):
            if self._sampled is None or text in self._sampled:
                self._counts[text] += count
        if self._seeks_copies_in_parts:
            self._note_distinct_rows(part, spellings, positions, individuals)
        if len(self._counts) > _MAX_SPELLINGS_COUNTED:
            self._sampled = set(self._survey.sample.spellings(self.name)[0])
            self._counts = Counter({text: self._counts[text] for text in self._sampled})
            self._distinct_rows = {text: rows for text, rows in self._distinct_rows.items() if text in self._sampled}

    @cached_property
    def frequent(self) -> list[str]:
        """The values that may be stored, from the commonest down."""
        min_rows = self._survey.min_rows
        candidates = [text for text, count in self._merged_counts.most_common() if count >= min_rows]
        if not candidates:
            return []
        independent_rows: Counter[str] = Counter()
        for text in self._counts:
            independent_rows[fold(text)] += self._independent_rows(text)
        return [text for text in candidates if independent_rows[fold(text)] >= min_rows]

    def result(self, max_levels: int) -> Category | None:
        """The column, or None after a warning if it has nothing to learn from."""
        warn_of_merged_spellings(self.name, self._counts)
        counts = self._merged_counts
        levels = self.frequent[:max_levels]
        other_share = 1 - sum(counts[level] for level in levels) / self._rows
        mostly_differs = self._sampled is not None or len(counts) > max(self._rows / 2, _MIN_IDENTIFIERS)
        if self._survey.panel and not levels:
            warn_left_out(self.name, "each of its values seems to belong to one individual or a few", self._advice())
            return None
        if not levels and max(counts.values()) >= self._survey.min_rows:
            advice = " If equal rows are separate observations, give each once, with its count."
            warn_left_out(self.name, "its values repeat only in copies of a row", advice)
            return None
        if not levels or (mostly_differs and other_share > 1 - _MIN_SHARE_WITH_LEVEL):
            warn_left_out(self.name, "its values differ in most rows", self._advice())
            return None
        if other_share >= _COMMON_SHARE:
            reason = (
                f"are not among its {max_levels:,} commonest"
                if len(self.frequent) > max_levels
                else f"occur in fewer than {self._survey.min_rows} {'individuals' if self._survey.panel else 'rows'}"
            )
            warnings.warn(
                f"In the column {self.name!r}, values that {reason} count as one. They fill {other_share:.0%} of it."
                + self._advice(),
                stacklevel=2,
            )
        has_other = self._sampled is not None or len(levels) < len(counts)
        return Category(self.name, sorted(levels, key=fold), has_other, bool(other_share >= _COMMON_SHARE))

    @property
    def _seeks_copies_in_parts(self) -> bool:
        return not self._survey.is_whole and (self._survey.panel is not None or not self._survey.evidence.is_coarse)

    @cached_property
    def _independent_in_sample(self) -> Counter[str]:
        spellings, positions = self._survey.sample.spellings(self.name)
        totals = np.bincount(positions, self._survey.evidence.counts_for(positions))
        rows: Counter[str] = Counter()
        for text, total in zip(spellings, totals.tolist(), strict=True):
            rows[text] += round(total)
        return rows

    def _independent_rows(self, text: str) -> int:
        """How many independent rows hold this spelling. Past the survey's `min_rows`, it may fall short."""
        if self._survey.is_whole:
            return self._independent_in_sample[text]
        if not self._seeks_copies_in_parts:
            return round(self._counts[text])
        in_parts = sum(self._distinct_rows.get(text, {}).values())
        return max(self._independent_in_sample[text], round(in_parts))

    def _note_distinct_rows(
        self, part: Table, spellings: list[str], positions: Array, individuals: Array | None
    ) -> None:
        """Only the rows of values that are still below the bar are hashed, which soon leaves few."""
        min_rows = self._survey.min_rows
        is_rare = [text in self._counts and self._independent_rows(text) < min_rows for text in spellings]
        rows = np.flatnonzero(np.array(is_rare, bool)[positions])
        if not len(rows):
            return
        if individuals is None:
            hashes = hash_rows(part.take(rows))
        else:
            rows = rows[~is_repeat(positions[rows], individuals[rows])]
            hashes = individuals[rows]
        for position, row_hash, count in zip(positions[rows], hashes.tolist(), part.row_counts()[rows], strict=True):
            distinct_rows = self._distinct_rows.setdefault(spellings[position], {})
            if len(distinct_rows) < min_rows:
                distinct_rows[row_hash] = count

    def _advice(self) -> str:
        """A further sentence if the column is the key of a panel, or looks like amounts that are spelt as text."""
        if self._survey.panel and self.name in self._survey.panel.keys:
            kinds = dict.fromkeys(sorted({self.name, *self._survey.panel.text_keys}), "categorical")
            return f" If it names products or places, and no people, keep it with columns={kinds}."
        amounts = sum(1 for text in self._counts if _AMOUNT.fullmatch(text))
        if amounts <= len(self._counts) / 2 or all(text.isdigit() for text in self._counts if text):
            return ""
        return " If it holds amounts, remove the units and words from its cells, so that they are read as numbers."

    @cached_property
    def _merged_counts(self) -> Counter[str]:
        """The rows of each value, under its commonest spelling. Ties go by the alphabet, and not by the rows' order."""
        usual_spellings: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for text in sorted(self._counts, key=lambda text: (-self._counts[text], text)):
            counts[usual_spellings.setdefault(fold(text), text)] += self._counts[text]
        return counts


def warn_left_out(name: str, reason: str, advice: str = "") -> None:
    warnings.warn(f"The column {name!r} is left out, because {reason}.{advice}", stacklevel=3)


def _digest(salt: str, key: str) -> str:
    return hashlib.blake2b((salt + key).encode(errors="replace"), digest_size=16).hexdigest()
