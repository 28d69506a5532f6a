"""Searches for a shift of each class's score that makes a snapshot meet the constraints.

With two classes, one sort tries every threshold. With more, one sort tries every shift of some classes against the
rest, and the search makes one such move after another.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from operator import attrgetter

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE
from karush.core.solver import Snapshot
from karush.plugins.rates.compile.program import Program, ratio
from karush.plugins.rates.scorers import NetworkScorer
from karush.plugins.rates.select.threshold_sweep import cut_points, tables_at
from karush.toolkit.data.lazy import Values, sample_of

_MIN_MOVES, _MOVES_A_CLASS = 100, 3
_MAX_WORK, _MIN_SEARCHES = 2**30, 3
"""Past about this many entries read, no more snapshots are searched."""
_SORTING_WORK = 40
_SCALES = 24
"""How many cuts lie on each side of the present one, and near each end, at distances that grow geometrically."""
_GROWTH = 1.5
"""What a round multiplies the price of a constraint by if it still fails, so that the search leaves a dead end."""


@attrs.frozen(eq=False)
class Shift:
    """What to add to the scores of the snapshot `origin`. `merit` is the largest shortfall, then the objective."""

    origin: int
    by_class: Array
    merit: tuple[float, float]


@attrs.frozen(eq=False)
class _Scored:
    """A snapshot's scores on the rows of `program`, or on a sample of very many."""

    program: Program
    scores: Array
    cells: Array
    weights: Array

    @classmethod
    def of(cls, program: Program, scores: Values) -> "_Scored":
        sample = sample_of(scores)
        return cls(program, scores[sample], program.tally.cells[sample], program.rows.weights[sample])

    @property
    def work(self) -> int:
        """About how many entries one move reads."""
        return self.scores.size + _SORTING_WORK * len(self.scores) + 8 * _SCALES * self.program.tally.size


def find_shifts(
    scorer: NetworkScorer,
    snapshots: Mapping[int, Snapshot],
    programs: Sequence[Program],
    margins: Array,
    random: np.random.Generator,
) -> list[Shift]:
    """A shift for as many of the first `snapshots` as is affordable, best first.

    The constraints count on all `programs`, and the objective on the last.
    """
    moves, work = max(_MIN_MOVES, _MOVES_A_CLASS * len(scorer.classes)), 0
    found: list[Shift] = []
    for count, (origin, values) in enumerate(snapshots.items()):
        if count >= _MIN_SEARCHES and work > _MAX_WORK:
            break
        parts = [_Scored.of(program, scorer.scores(values, program.rows)) for program in programs]
        for tightening in (margins, 0 * margins) if margins.any() else (margins,):
            visited = list(islice(_walk(origin, parts, np.tile(tightening, len(parts)), random), moves))
            found.append(min(visited, key=attrgetter("merit")))
            work += len(visited) * sum(part.work for part in parts)
    return sorted(found, key=attrgetter("merit"))


def _walk(origin: int, parts: Sequence[_Scored], margins: Array, random: np.random.Generator) -> Iterator[Shift]:
    """The shift after each move. It ends once the constraints hold and a round gains nothing."""
    shift, prices, settled = np.zeros_like(parts[0].scores[0]), np.ones(len(margins)), np.inf
    while True:
        for moved in _sides(len(shift), random):
            cuts, objectives, excess = _along(parts, shift, moved)
            shortfalls = np.where(excess + margins > TOLERANCE, excess + margins, 0)
            best = np.lexsort((np.abs(cuts), objectives, shortfalls @ prices))[0]
            shift = (shift - cuts[best] * moved).astype(shift.dtype)
            yield Shift(origin, shift, (float(shortfalls[best].max(initial=0)), float(objectives[best])))
        if shortfalls[best].any():
            prices = np.where(shortfalls[best] > 0, prices * _GROWTH, prices)
        elif objectives[best] < settled:
            settled = objectives[best]
        else:
            return


def _sides(classes: int, random: np.random.Generator) -> Iterator[Array]:
    """Each class alone, and then a few sets of classes, which can move where no one of them can."""
    for label in random.permutation(classes):
        yield np.arange(classes) == label
    for _ in range(classes // 2 if classes > 3 else 0):
        yield random.permutation(classes) < random.integers(2, classes // 2 + 1)


def _along(parts: Sequence[_Scored], shift: Array, moved: Array) -> tuple[Array, Array, Array]:
    """Amounts to take off the `moved` classes, with the objective and each constraint's excess at each."""
    contests = [_Contest.of(part, shift, moved) for part in parts]
    cuts = _cuts(np.sort(np.concatenate([each.leads for each in contests]), kind="stable"))
    outcomes = [
        part.program.excess(ratio(*part.program.counts(each.tables(cuts, part.program.tally.size))))
        for part, each in zip(parts, contests, strict=True)
    ]
    return cuts, outcomes[-1][0], np.hstack([excess for _, excess in outcomes])


@attrs.frozen(eq=False)
class _Contest:
    """Rows in order of how far their best moved class leads their best other one, and their places in the table."""

    leads: Array
    weights: Array
    if_moved_wins: Array
    otherwise: Array

    @classmethod
    def of(cls, part: _Scored, shift: Array, moved: Array) -> "_Contest":
        scores, rows = part.scores + shift, np.arange(len(part.scores))
        inside, outside = (np.flatnonzero(side)[scores[:, side].argmax(1)] for side in (moved, ~moved))
        order = np.argsort(leads := scores[rows, inside] - scores[rows, outside])
        places = ((part.cells * len(moved) + decisions)[order] for decisions in (inside, outside))
        return cls(leads[order], part.weights[order], *places)

    def tables(self, cuts: Array, size: int) -> Array:
        above = tables_at(cuts, self.leads, self.if_moved_wins, self.weights, size)[..., 1]
        return np.asarray(above + tables_at(cuts, self.leads, self.otherwise, self.weights, size)[..., 0])


def _cuts(leads: Array) -> Array:
    """They are finest near the present one, and near the ends, where a precision rests on a few rows."""
    # A shift far beyond the scores would round them away.
    cuts = np.clip(cut_points(leads, leads, len(leads)), leads[0] - 1, leads[-1] + 1)
    distances = np.geomspace(1, len(cuts), _SCALES).astype(int)
    marks = np.array([0, np.searchsorted(cuts, 0), len(cuts) - 1])[:, None] + np.r_[-distances, 0, distances]
    return np.asarray(cuts[np.unique(np.clip(marks, 0, len(cuts) - 1))])
