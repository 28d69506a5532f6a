"""Chooses a stochastic classifier's draws so that its decisions on the fit's rows meet the constraints too.

A mixture that is just feasible in expectation fails about half of its draws. Rows fall into buckets by their hashes,
and each bucket's draws can be rotated (`row_draws.py`). This is a coordinate descent over those rotations, on the sum
of the violations. It leaves every new row's probabilities as they were.
"""

from collections.abc import Sequence
from functools import reduce

import attrs
import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE
from karush.plugins.rates.compile.arithmetic import safe_divide
from karush.plugins.rates.compile.cells import Cells, sum_by_place
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.select.row_draws import ROTATIONS, bucket_of, draw_members
from karush.plugins.rates.select.stochastic_classifier import StochasticClassifier

_BUCKETS_PER_RATE = 4
_MIN_BUCKETS = 256
_MAX_BUCKETS = 4096
_RESTARTS = 4
"""Only the smallest searches are cheap enough to restart."""
_MAX_SWEEPS = 6
_SLOW_PROGRESS = 0.9
"""A sweep that leaves more than this share of the penalty is the last."""
_PATIENCE = 20
"""A sweep ends after this many batches of buckets in a row that did not help."""
_MAX_ENTRIES = 2**16
"""The size of the dense array that holds one batch of buckets."""
_MIN_GAIN = 1e-9
"""A smaller relative gain is rounding."""
_OBJECTIVE_WEIGHT = 1e-4
"""The drawn objective should be no worse than the expected one, but the constraints come first."""


def derandomise(
    classifier: StochasticClassifier, compiled_problems: Sequence[CompiledProblem], random: np.random.Generator
) -> StochasticClassifier:
    """The same classifier, with the best rotations found for the rows of all `compiled_problems`."""
    if len(classifier.weights) == 1:
        return classifier
    buckets = min(max(_BUCKETS_PER_RATE * len(compiled_problems[0].rates), _MIN_BUCKETS), _MAX_BUCKETS)
    effects = [_RotationEffects(classifier, compiled, buckets) for compiled in compiled_problems]
    is_hopeless = not all(each.holds_in_expectation for each in effects)
    searches = []
    for _ in range(_RESTARTS if buckets == _MIN_BUCKETS else 1):
        search = _Descent(random.integers(ROTATIONS, size=buckets), effects)
        search.run()
        if is_hopeless or search.holds():
            break
        searches.append(search)
    else:
        search = min(searches, key=lambda each: each.penalty)
    return attrs.evolve(classifier, rotations=search.rotations.astype(np.uint8))


class _RotationEffects:
    """What each bucket adds to one problem's counts under each rotation. Counts are numerators, then denominators."""

    def __init__(self, classifier: StochasticClassifier, compiled: CompiledProblem, buckets: int) -> None:
        blocks = (_count_block(classifier, cells, buckets) for cells in compiled.cells.blocks())
        expected, fixed, tables = next(blocks)
        for block_expected, block_fixed, block_tables in blocks:
            expected = expected + block_expected
            fixed = fixed + block_fixed
            tables = tables + block_tables
        self._compiled = compiled
        self._expected_objective, excess = compiled.excess(compiled.values(expected))
        self.holds_in_expectation = bool(excess.max(initial=0) <= TOLERANCE)

        to_counts = sparse.vstack([compiled.numerators, compiled.denominators], "csr")
        self._unrotated_counts = to_counts @ (fixed + tables[::ROTATIONS].sum(0))
        # Measured from each bucket's first rotation, most changes are zero.
        unrotated_tables = tables[np.repeat(np.arange(buckets) * ROTATIONS, ROTATIONS)]
        self.changes = sparse.csr_array((tables - unrotated_tables) @ to_counts.T)
        """A row for each bucket and rotation."""
        self.changes.eliminate_zeros()

    def counts(self, rotations: Array) -> Array:
        chosen = np.arange(len(rotations)) * ROTATIONS + rotations
        return np.asarray(self._unrotated_counts + self.changes[chosen].sum(0))

    def holds(self, rotations: Array) -> bool:
        _, excess = self._compiled.excess(self._values(self.counts(rotations)))
        return bool(excess.max(initial=0) <= TOLERANCE)

    def penalty(self, counts: Array) -> Array:
        objective, excess = self._compiled.excess(self._values(counts))
        shortfall = np.where(excess > TOLERANCE, excess, 0).sum(-1)
        objective_loss = np.maximum(objective - self._expected_objective - TOLERANCE, 0)
        return np.asarray(shortfall + _OBJECTIVE_WEIGHT * objective_loss)

    def linear_effects(self, counts: Array) -> Array:
        """What each bucket and rotation adds to the penalty, to first order, (buckets, rotations)."""
        values = self._values(counts)
        _, denominators = np.split(counts, 2)
        rate_count = len(denominators)
        objective, _ = self._compiled.excess(values)
        objective_weight = _OBJECTIVE_WEIGHT if objective > self._expected_objective + TOLERANCE else 0.0
        by_numerator = safe_divide(self._compiled.excess_slopes(values, objective_weight)[:rate_count], denominators)
        by_denominator = -by_numerator * values[:rate_count]
        return np.asarray(self.changes @ np.append(by_numerator, by_denominator)).reshape(-1, ROTATIONS)

    def _values(self, counts: Array) -> Array:
        """The rates, and zeros for the AUCs and losses, which no draw changes."""
        rates = safe_divide(*np.split(counts, 2, -1))
        criteria = np.zeros((*rates.shape[:-1], len(self._compiled.criteria)))
        return np.concatenate([rates, criteria], -1)


def _count_block(classifier: StochasticClassifier, cells: Cells, buckets: int) -> tuple[Array, Array, sparse.csr_array]:
    """The expected table, that of the rows which no rotation changes, and the others' for each bucket and rotation."""
    rows = cells.rows
    classes = len(cells.classes)
    drawn = np.array(
        [draw_members(rows.hashes, each, classifier.weights).astype(np.uint16) for each in range(ROTATIONS)]
    )
    expected, decisions, _ = classifier.outcomes(cells, drawn)
    can_change = (decisions != decisions[0]).any(0)
    layer_size = cells.cell_count * classes
    fixed = sum_by_place(cells.places(decisions[0]), np.where(can_change[:, None], 0, cells.weights), layer_size)
    choices = bucket_of(rows.hashes[can_change], buckets) * ROTATIONS + np.arange(ROTATIONS)[:, None]
    places = cells.of_row[can_change] * classes + decisions[:, can_change]
    entries = choices.ravel(), places.ravel()
    shape = buckets * ROTATIONS, layer_size
    layers = [sparse.csr_array((np.tile(each, ROTATIONS), entries), shape) for each in cells.weights[can_change].T]
    tables = sparse.hstack(layers, "csr")
    return expected, fixed, tables


class _Descent:
    """Changes one bucket's rotation at a time, while that lowers the penalty."""

    def __init__(self, rotations: Array, effects: Sequence[_RotationEffects]) -> None:
        self.rotations = rotations
        self._effects = effects
        self._counts = [each.counts(rotations) for each in effects]
        self.penalty = float(self._total_penalty(self._counts))
        self._batch_size = int(np.clip(_MAX_ENTRIES // (ROTATIONS * len(self._counts[0])), 1, len(rotations)))

    def run(self) -> None:
        for _ in range(_MAX_SWEEPS):
            before = self.penalty
            self._sweep()
            if self.penalty > _SLOW_PROGRESS * before or self.holds():
                return

    def holds(self) -> bool:
        return all(each.holds(self.rotations) for each in self._effects)

    def _sweep(self) -> None:
        """Try each bucket at most once, in batches of the most promising."""
        untried = np.ones(len(self.rotations), bool)
        misses = 0
        while self.penalty > 0 and misses < _PATIENCE:
            batch = self._promising_buckets(untried)[: self._batch_size]
            if not len(batch):
                return
            untried[batch] = False
            before = self.rotations[batch]
            self._improve(batch)
            misses = misses + 1 if np.array_equal(before, self.rotations[batch]) else 0

    def _promising_buckets(self, untried: Array) -> Array:
        """The buckets that some other rotation may improve, best first."""
        pairs = zip(self._effects, self._counts, strict=True)
        effects = np.sum([each.linear_effects(counts) for each, counts in pairs], 0)
        current = effects[np.arange(len(self.rotations)), self.rotations]
        # On so short an axis, this is faster than `min`.
        gains = current - reduce(np.minimum, effects.T)
        found = np.flatnonzero(untried & (gains > 0))
        return found[np.argsort(-gains[found])]

    def _improve(self, batch: Array) -> None:
        """Take the best single change among these buckets, again and again."""
        choices = (batch[:, None] * ROTATIONS + np.arange(ROTATIONS)).ravel()
        changes = [each.changes[choices].toarray().reshape(len(batch), ROTATIONS, -1) for each in self._effects]
        for _ in batch:
            neighbours = []
            for counts, change in zip(self._counts, changes, strict=True):
                current = change[np.arange(len(batch)), self.rotations[batch], None]
                neighbours.append((counts + change - current).reshape(-1, len(counts)))
            penalties = self._total_penalty(neighbours)
            best = int(penalties.argmin())
            if penalties[best] >= self.penalty * (1 - _MIN_GAIN):
                return
            bucket, rotation = divmod(best, ROTATIONS)
            self.rotations[batch[bucket]] = rotation
            self.penalty = float(penalties[best])
            self._counts = [each[best] for each in neighbours]

    def _total_penalty(self, counts: Sequence[Array]) -> Array:
        return np.asarray(np.sum([each.penalty(own) for each, own in zip(self._effects, counts, strict=True)], 0))
