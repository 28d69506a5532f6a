"""Searches for a shift of each class's score that makes a snapshot meet the constraints.

With two classes, one sort tries every threshold. With more, one sort tries every shift of some classes against the
rest. The search is a coordinate descent of such line searches, on a weighted sum of the violations.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from operator import attrgetter
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE
from karush.core.solver import Snapshot
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.scorer import Scorer
from karush.plugins.rates.select.threshold_sweep import candidate_thresholds, tables_at
from karush.toolkit.data import Values, sample_positions

_MIN_MOVES = 100
_MOVES_PER_CLASS = 3
_MIN_SEARCHES = 3
_MAX_WORK = 2**30
"""Past about this many entries read, no more snapshots are searched."""
_SORTING_WORK = 40
"""About how many entries a sort reads for each row."""
_STEP_SIZES = 24
"""How many steps are tried on each side of the present shift, and near each end. They grow geometrically."""
_PENALTY_GROWTH = 1.5
"""What a round multiplies a constraint's penalty by if it still fails, so that the search leaves a dead end."""


@attrs.frozen(eq=False)
class ClassShift:
    """What to add to the scores of the snapshot `origin`. `merit` is the largest shortfall, then the objective."""

    origin: int
    by_class: Array
    merit: tuple[float, float]


@attrs.frozen(eq=False)
class _ScoredSample:
    """A snapshot's scores on the rows of `compiled`, or on a sample of very many."""

    compiled: CompiledProblem
    scores: Array
    cells: Array
    weights: Array

    @classmethod
    def of(cls, compiled: CompiledProblem, scores: Values) -> Self:
        sample = sample_positions(scores)
        return cls(compiled, scores[sample], compiled.cells.of_row[sample], compiled.cells.weights[sample])

    @property
    def work(self) -> int:
        """About how many entries one move reads."""
        return self.scores.size + _SORTING_WORK * len(self.scores) + 8 * _STEP_SIZES * self.compiled.cells.table_size


def find_class_shifts(
    scorer: Scorer,
    snapshots: Mapping[int, Snapshot],
    compiled_problems: Sequence[CompiledProblem],
    margins: Array,
    random: np.random.Generator,
) -> list[ClassShift]:
    """A shift for as many of the first `snapshots` as is affordable, best first.

    The constraints count on all `compiled_problems`, and the objective on the last.
    """
    moves = max(_MIN_MOVES, _MOVES_PER_CLASS * len(scorer.classes))
    tightenings = [margins, np.zeros_like(margins)] if margins.any() else [margins]
    work = 0
    found: list[ClassShift] = []
    for searched, (origin, values) in enumerate(snapshots.items()):
        if searched >= _MIN_SEARCHES and work > _MAX_WORK:
            break
        samples = [_ScoredSample.of(compiled, scorer.scores(values, compiled.rows)) for compiled in compiled_problems]
        for tightening in tightenings:
            visited = list(islice(_descend(origin, samples, np.tile(tightening, len(samples)), random), moves))
            found.append(min(visited, key=attrgetter("merit")))
            work += len(visited) * sum(sample.work for sample in samples)
    return sorted(found, key=attrgetter("merit"))


def _descend(
    origin: int, samples: Sequence[_ScoredSample], margins: Array, random: np.random.Generator
) -> Iterator[ClassShift]:
    """The shift after each move. It ends once the constraints hold and a round gains nothing."""
    shift = np.zeros_like(samples[0].scores[0])
    penalties = np.ones(len(margins))
    best_objective = np.inf
    while True:
        for moved in _directions(len(shift), random):
            steps, objectives, excess = _line_search(samples, shift, moved)
            shortfalls = np.where(excess + margins > TOLERANCE, excess + margins, 0)
            best = np.lexsort((np.abs(steps), objectives, shortfalls @ penalties))[0]
            shift = (shift - steps[best] * moved).astype(shift.dtype)
            yield ClassShift(origin, shift, (float(shortfalls[best].max(initial=0)), float(objectives[best])))
        if shortfalls[best].any():
            penalties = np.where(shortfalls[best] > 0, penalties * _PENALTY_GROWTH, penalties)
        elif objectives[best] < best_objective:
            best_objective = objectives[best]
        else:
            return


def _directions(classes: int, random: np.random.Generator) -> Iterator[Array]:
    """Masks of the classes to move: each alone, and then a few sets, which can move where no one of them can."""
    for label in random.permutation(classes):
        yield np.arange(classes) == label
    # Of three classes, moving two is the same as moving the third.
    if classes > 3:
        for _ in range(classes // 2):
            yield random.permutation(classes) < random.integers(2, classes // 2 + 1)


def _line_search(samples: Sequence[_ScoredSample], shift: Array, moved: Array) -> tuple[Array, Array, Array]:
    """Amounts to take off the `moved` classes, with the objective and each constraint's excess at each."""
    rankings = [_LeadRanking.of(sample, shift, moved) for sample in samples]
    steps = _trial_steps(np.sort(np.concatenate([each.leads for each in rankings]), kind="stable"))
    excesses = []
    for sample, ranking in zip(samples, rankings, strict=True):
        compiled = sample.compiled
        objectives, excess = compiled.excess(compiled.values(ranking.tables(steps, compiled.cells.table_size)))
        excesses.append(excess)
    return steps, objectives, np.hstack(excesses)


@attrs.frozen(eq=False)
class _LeadRanking:
    """Rows in order of how far their best moved class leads their best other one, and their places in the table."""

    leads: Array
    weights: Array
    place_if_moved_wins: Array
    place_otherwise: Array

    @classmethod
    def of(cls, sample: _ScoredSample, shift: Array, moved: Array) -> Self:
        scores = sample.scores + shift
        rows = np.arange(len(scores))
        best_moved = np.flatnonzero(moved)[scores[:, moved].argmax(1)]
        best_other = np.flatnonzero(~moved)[scores[:, ~moved].argmax(1)]
        leads = scores[rows, best_moved] - scores[rows, best_other]
        order = np.argsort(leads)
        starts = sample.cells * len(moved)
        return cls(leads[order], sample.weights[order], (starts + best_moved)[order], (starts + best_other)[order])

    def tables(self, steps: Array, table_size: int) -> Array:
        size = table_size // self.weights.shape[1]
        still_ahead = tables_at(steps, self.leads, self.place_if_moved_wins, self.weights, size)[..., 1]
        behind = tables_at(steps, self.leads, self.place_otherwise, self.weights, size)[..., 0]
        return np.asarray(still_ahead + behind)


def _trial_steps(leads: Array) -> Array:
    """They are finest near 0, and near the ends, where a precision rests on a few rows."""
    # A shift far beyond the scores would round them away.
    steps = np.clip(candidate_thresholds(leads, leads, len(leads)), leads[0] - 1, leads[-1] + 1)
    distances = np.geomspace(1, len(steps), _STEP_SIZES).astype(int)
    centres = np.array([0, np.searchsorted(steps, 0), len(steps) - 1])
    kept = centres[:, None] + np.concatenate([-distances, [0], distances])
    return np.asarray(steps[np.unique(np.clip(kept, 0, len(steps) - 1))])
