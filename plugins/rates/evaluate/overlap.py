"""Keeps the rows of a fit out of its certificate, without letting a saved file give those rows away.

While a classifier is in the process that fitted it, it knows the fingerprints of its rows, and matches are exact. A
file holds only a Bloom filter with one hash, each bit of which was flipped at random (randomised response: Warner,
1965). No single answer of that filter is proof. But its error rates are known, so a weight for each answer makes the
rows of the fit count for 0 on average and new rows for 1, and the noise of those weights widens the bounds.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.storage import Record
from karush.plugins.rates.compile.rows import CodedRows
from karush.plugins.rates.evaluate.fingerprints import (
    Grid,
    choose_grid,
    feature_numbers,
    fingerprints,
    refuse_coarser_rounding,
)
from karush.toolkit.data import Dataset, Values, concatenate, full_column, map_once, row_blocks, row_hashes

EPSILON = 2.0
"""One row changes the probability of any filter by a factor of at most exp(EPSILON): differential privacy."""
_FLIP_PROBABILITY = 1 / (1 + math.exp(EPSILON))
_BITS_PER_ROW = 16
_MIN_BYTES = 256
_MAX_ROWS = 2**19
"""A filter of 1 MB. Of a larger fit, only the rows with the lowest fingerprints are kept, which are a fair sample."""
_MAX_HASH = 2**64 - 1
_MAX_CHANCE_MATCHES = 0.5
"""If more new rows than this equal a row of the fit by chance, a match says too little to leave a row out."""
_MOSTLY = 0.5
"""A table is refused if more than this share of its rows come from the fit."""
_SIGNIFICANCE = 5.0
"""In standard errors, so that new rows are refused less than once in a million times."""
_TAG_BITS = 16
"""The low bits of a fingerprint that are given up to tell its rows apart."""
_VERSION_1_HASHES = 2048


@attrs.frozen(eq=False)
class Coverage:
    """How the fingerprints of a fit were made, and what a match with one is worth.

    Attributes:
        grid: How rows are rounded. None stands for the exact hashes that a version 1 file had.
        cutoff: Only the fingerprints up to this one are known.
        chance: The share of new rows that match by chance, by the estimate of Good and Turing.
        rows: The number of rows behind that estimate.
    """

    grid: Grid | None
    cutoff: int
    chance: float
    rows: float

    @property
    def identifies_rows(self) -> bool:
        """Whether each row can be checked, as opposed to a table as a whole."""
        return self.grid is not None and self.cutoff == _MAX_HASH and self.chance < _MAX_CHANCE_MATCHES


class SeenRows(ABC):
    """What a classifier knows of the rows of its fit."""

    @property
    @abstractmethod
    def coverage(self) -> Coverage: ...

    @property
    @abstractmethod
    def match_rates(self) -> tuple[float, float]:
        """The probabilities that `matches` is true for another fingerprint, and for one of the fit."""

    @abstractmethod
    def matches(self, hashes: Array) -> Array: ...

    @abstractmethod
    def describe(self, matches: Values) -> str:
        """A sentence for the certificate on what was done about the rows that match."""

    @abstractmethod
    def to_filter(self) -> "NoisyFilter":
        """The form that may be saved."""

    def screen(self, data: Dataset) -> Values:
        """Refuse rows that are plainly those of the fit. Returns 1.0 for each row that matches, and 0.0 for others."""
        if self.coverage.grid is not None:
            refuse_coarser_rounding(feature_numbers(data.x), self.coverage.grid)
        hashes, counts = _fingerprints_and_counts(data, self.coverage.grid)
        cutoff = min(self.coverage.cutoff, _cutoff_for(len(hashes)))
        distinct, sizes = _count_distinct(hashes, counts, cutoff)
        chance = self.coverage.chance
        tolerated = chance + _MOSTLY * (1 - chance) if self.coverage.identifies_rows else chance
        # The variance of the estimate of Good and Turing is at most about twice that of a binomial share.
        self._refuse_above(tolerated, distinct, sizes, 2 * (chance * (1 - chance) + 1 / self.coverage.rows))
        if chance >= _MAX_CHANCE_MATCHES:
            repeats = _repeat_fingerprints(distinct, sizes)
            self._refuse_above(_MOSTLY, repeats, np.ones(len(repeats)), 0.0)
        return map_once(lambda block: self.matches(block).astype(float), hashes)

    def newness(self, matches: Values) -> Values:
        """A weight for each row whose mean is 1 if the row is new, and 0 if the fit saw it."""
        false_positive, true_positive = self.match_rates
        return (true_positive - matches) / (true_positive - false_positive)

    def _refuse_above(self, tolerated: float, distinct: Array, sizes: Array, variance_of_chance: float) -> None:
        if not len(distinct):
            return
        shares = sizes / sizes.sum()
        seen = 1 - float(shares @ self.newness(self.matches(distinct)))
        false_positive, true_positive = self.match_rates
        noise = false_positive * (1 - false_positive) / (true_positive - false_positive) ** 2
        # The filter errs once for each distinct row, while the rows are drawn one by one.
        variance = noise * (shares @ shares) + tolerated * (1 - tolerated) / sizes.sum()
        variance += variance_of_chance / self.coverage.rows
        if seen > tolerated + _SIGNIFICANCE * math.sqrt(variance):
            raise InputError(
                f"About {min(seen, 1):.0%} of these rows were used in the fit, so they say nothing about new data. "
                "Certify on rows that played no part in it."
            )


@attrs.frozen(eq=False, slots=False)
class ExactRows(SeenRows):
    """The rows themselves. They are hashed only when a certificate or a file needs that."""

    given: Sequence[Dataset]
    """Each data set as the user gave it, with its columns in the order of the fit."""
    coded: CodedRows
    """The main one, which tells whether equal rows are copies or chance."""

    @property
    def coverage(self) -> Coverage:
        return self._summary[0]

    @property
    def match_rates(self) -> tuple[float, float]:
        return 0.0, 1.0

    def matches(self, hashes: Array) -> Array:
        # `np.isin` would sort the known fingerprints anew at each call.
        known = self._summary[1]
        if not len(known):
            return np.zeros(len(hashes), bool)
        return np.asarray(known.take(known.searchsorted(hashes), mode="clip") == hashes)

    def describe(self, matches: Values) -> str:
        return f"Rows that equal rows of the fit were left out: {matches.sum():,.0f}."

    def to_filter(self) -> "NoisyFilter":
        return NoisyFilter.of(*self._summary)

    @cached_property
    def _summary(self) -> tuple[Coverage, Array, bytes]:
        """The coverage, the sorted known fingerprints, and a secret that only the holder of every row can work out."""
        grid = choose_grid(feature_numbers(self.given[0].x))
        columns = zip(*(_fingerprints_and_counts(each, grid) for each in self.given), strict=True)
        hashes, counts = map(concatenate, columns)
        cutoff = _cutoff_for(len(hashes))
        distinct, sizes = _count_distinct(hashes, counts, cutoff)
        # In a coarse table, equal rows are independent draws. In any other they are copies, and count once.
        draws = sizes if self.coded.data.copies.is_coarse else self._count_unequal_rows(hashes, counts, cutoff)
        rows = max(float(draws.sum()), 1.0)
        chance = float(draws[draws > 1].sum()) / rows
        known = distinct
        if chance >= _MAX_CHANCE_MATCHES:
            known = np.sort(np.append(distinct, _repeat_fingerprints(distinct, sizes)))
        secret = hashlib.sha256(sizes.tobytes())
        for block in row_blocks(hashes):
            secret.update(hashes[block].tobytes())
        return Coverage(grid, cutoff, chance, rows), known, secret.digest()

    def _count_unequal_rows(self, hashes: Values, counts: Values, cutoff: int) -> Array:
        """For each fingerprint, how many of its rows differed before they were rounded."""

        def exact_hashes(block: Array) -> Array:
            return row_hashes(block, np.zeros(len(block), np.uint64), np.float64)

        exact = concatenate([map_once(exact_hashes, feature_numbers(each.x)) for each in self.given])
        distinct, _ = _count_distinct(hashes ^ (exact >> np.uint64(64 - _TAG_BITS)), counts, cutoff)
        return np.unique(distinct >> np.uint64(_TAG_BITS), return_counts=True)[1]


@attrs.frozen(eq=False, slots=False)
class NoisyFilter(SeenRows):
    """A Bloom filter with one hash, whose bits were flipped at random."""

    _coverage: Coverage
    bits: Array
    """Packed into uint8."""

    @classmethod
    def of(cls, coverage: Coverage, known: Array, secret: bytes) -> Self:
        """The noise follows from `secret`, so a second file of the same fit tells nothing that the first did not."""
        size = 8 * max(_MIN_BYTES, len(known) * _BITS_PER_ROW // 8)
        # A reader can guess most of the flips, so the stream must be cryptographic.
        uniform = np.frombuffer(hashlib.shake_256(secret).digest(2 * size), "<u2")
        bits = uniform < math.ceil(_FLIP_PROBABILITY * 2**16)
        bits[np.unique(known % np.uint64(size))] ^= True
        return cls(coverage, np.packbits(bits))

    @classmethod
    def from_version_1(cls, sketch: Record) -> Self:
        """From the lowest exact hashes that such a file holds, which could be inverted."""
        hashes = sketch["hashes"]
        # The last hash is itself a row's, so only its leading bits are kept.
        cutoff = _leading_bits(int(hashes[-1])) if len(hashes) == _VERSION_1_HASHES else _MAX_HASH
        coverage = Coverage(None, cutoff, sketch["repeated"], float(max(len(hashes), 1)))
        return cls.of(coverage, hashes, hashlib.sha256(hashes.tobytes()).digest())

    @classmethod
    def from_record(cls, record: Record) -> Self:
        grid = record["grid"] and Grid(**record["grid"])
        coverage = Coverage(grid, int(record["cutoff"], 16), record["chance"], record["rows"])
        loaded = cls(coverage, np.asarray(record["bits"], np.uint8).ravel())
        if len(loaded.bits) < _MIN_BYTES or loaded.match_rates[0] > _MOSTLY or not coverage.rows >= 1:
            raise InputError("its filter of the rows of the fit is damaged.")
        return loaded

    def to_record(self) -> Record:
        coverage = attrs.asdict(self._coverage)
        return {**coverage, "cutoff": hex(self._coverage.cutoff), "bits": self.bits}

    @property
    def coverage(self) -> Coverage:
        return self._coverage

    @property
    def match_rates(self) -> tuple[float, float]:
        return float(self._is_set.mean()), 1 - _FLIP_PROBABILITY

    def matches(self, hashes: Array) -> Array:
        return np.asarray(self._is_set[hashes % np.uint64(len(self._is_set))])

    def describe(self, matches: Values) -> str:
        return "A saved model knows its rows only through noise, so the bounds allow for any that are among these."

    def to_filter(self) -> "NoisyFilter":
        return self

    @cached_property
    def _is_set(self) -> Array:
        return np.unpackbits(self.bits).astype(bool)


def _fingerprints_and_counts(data: Dataset, grid: Grid | None) -> tuple[Values, Values]:
    """Each line's fingerprint, and how many rows it stands for, which is 0 if it has no weight."""
    table = feature_numbers(data.x)
    checked = Dataset(table, weights=data.weights, counts=data.counts, key=data.key).check(features="as given")
    counts = full_column(table, 1.0) if checked.counts is None else checked.counts
    if checked.weights is not None:
        counts = counts * np.sign(checked.weights)
    if grid is None:
        return checked.with_hashes().hashes, counts
    return fingerprints(table, grid), counts


def _leading_bits(value: int, count: int = 4) -> int:
    dropped = max(value.bit_length() - count, 0)
    return value >> dropped << dropped


def _cutoff_for(rows: int) -> int:
    return _MAX_HASH if rows <= _MAX_ROWS else _MAX_HASH // rows * _MAX_ROWS


def _count_distinct(hashes: Values, counts: Values, cutoff: int) -> tuple[Array, Array]:
    """The distinct hashes up to `cutoff`, and the number of rows with each."""
    distinct = np.zeros(0, np.uint64)
    sizes: Array = np.zeros(0)
    for block in row_blocks(hashes, counts):
        is_kept = (hashes[block] <= np.uint64(cutoff)) & (counts[block] > 0)
        distinct, places = np.unique(np.append(distinct, hashes[block][is_kept]), return_inverse=True)
        sizes = np.bincount(places, np.append(sizes, counts[block][is_kept]))
    return distinct, sizes


def _repeat_fingerprints(distinct: Array, sizes: Array) -> Array:
    """A hash of each repeated row with its count, which differs in a new sample and not in a pasted copy."""
    counts = sizes.astype(np.int64)
    counts //= max(int(np.gcd.reduce(counts)), 1)
    return row_hashes(counts[counts > 1, None], distinct[counts > 1], np.float64)
