"""Measures a snapshot, along with a few copies of it whose threshold is shifted.

The game circles the boundary of the feasible set. Shifted copies cost one sort, and land on that boundary.
"""

from collections.abc import Sequence

import attrs
import numpy as np
from scipy.optimize import isotonic_regression

from karush.core.arrays import Array, Tensor
from karush.core.network import Network
from karush.core.problem import Measurement
from karush.core.selector import TOLERANCE
from karush.plugins.rates.compile.program import Program, leaves_of, ratio
from karush.plugins.rates.select.candidates import Variants
from karush.plugins.rates.select.threshold_sweep import cut_points, tables_at
from karush.plugins.rates.train.criteria import ignores_threshold
from karush.plugins.rates.train.scoring import criterion_value, decide, score
from karush.toolkit.data.lazy import Values, is_lazy, sample_of, total

_MAX_CUTS, _MAX_ENTRIES = 512, 2**15
_MAX_METRICS = 64
_PRICE = 0.1
"""How much objective a unit of violation is worth, in choosing which cuts to keep."""
_REACH, _MAX_CORNERS = 0.1, 8
"""Cuts stay within this of the best one's true and false positive rates. Far ones would mostly fit noise."""


@attrs.frozen(eq=False, kw_only=True)
class RateMeasurement(Measurement):
    """Row 0 of the counts is the snapshot's own, and the rest belong to `shifts`."""

    numerators: Array
    denominators: Array
    shifts: Array


def measure_with_variants(network: Network, program: Program, x: Tensor) -> RateMeasurement:
    rows, classes = program.rows, len(program.tally.classes)
    scores = score(network, x, classes)
    criteria = np.array([criterion_value(each, network, rows, scores) for each in program.criteria])
    tables, shifts = program.tally.table(decide(scores))[None], np.zeros(0)
    if classes == 2:
        shifts, shifted = _promising(program, scores)
        tables = np.concatenate([tables, shifted])
        if program.criteria:
            criteria = np.vstack([criteria, *(_moved(network, program, scores + shift, criteria) for shift in shifts)])
    numerators, denominators = program.counts(tables, criteria)
    values = ratio(numerators[0], denominators[0])
    objective, violations = program.read(values)
    terms = leaves_of(program.objective)
    metrics = {repr(term): float(values[program.terms[term]]) for term in terms if len(terms) <= _MAX_METRICS}
    return RateMeasurement(
        float(objective), violations, metrics, numerators=numerators, denominators=denominators, shifts=shifts
    )


def gather_variants(measurements: Sequence[RateMeasurement]) -> Variants:
    return Variants(
        origins=np.repeat(np.arange(len(measurements)), [len(each.shifts) for each in measurements]),
        shifts=np.concatenate([each.shifts for each in measurements]),
        numerators=np.concatenate([each.numerators[1:] for each in measurements]),
        denominators=np.concatenate([each.denominators[1:] for each in measurements]),
    )


def _moved(network: Network, program: Program, scores: Values, before: Array) -> list[float]:
    return [
        value if ignores_threshold([each]) else criterion_value(each, network, program.rows, scores)
        for each, value in zip(program.criteria, before, strict=True)
    ]


def _promising(program: Program, scores: Values) -> tuple[Array, Array]:
    """The best cut and its neighbours, some near the snapshot's own, and the two constant classifiers."""
    tally = program.tally
    cuts, by_cell = _counted_cuts(program, scores)
    tables = by_cell.reshape(len(cuts), -1)
    objectives, excess = program.excess(ratio(*program.counts(tables)))
    worst, distances = excess.max(1, initial=TOLERANCE), np.abs(np.arange(len(cuts)) - np.searchsorted(cuts, 0))
    # Of equal cuts, take the one that leaves the most room. Under an AUC all are equal, and that would be a constant.
    is_blind = ignores_threshold(program.criteria)
    best = np.lexsort((distances, distances if is_blind else excess.max(1, initial=-np.inf), objectives, worst))[0]
    # Often only a constant is feasible by itself, while a mixture wants cuts that are good and nearly so.
    compromise = np.lexsort((distances, objectives + worst * _PRICE))[0]
    if is_blind:
        picks = np.array([best])
    else:
        curve = np.array([tally.labels == 1, tally.labels != 1]) @ by_cell[..., 0].T
        picks = np.concatenate([best + np.arange(-1, 2), _corners(compromise, curve), [0, len(cuts)]])
    picks = np.unique(np.clip(picks, 0, len(cuts) - 1).astype(int))
    return -cuts[picks], tables[picks]


def _counted_cuts(program: Program, scores: Values) -> tuple[Array, Array]:
    """Cuts between the scores of a sample, and the exact tables that all rows have at them."""
    rows, tally, sample = program.rows, program.tally, sample_of(scores)
    order = np.argsort(scores[sample])
    most = int(np.clip(_MAX_ENTRIES // tally.size, 32, _MAX_CUTS))
    cuts = cut_points(scores[sample][order], rows.labels[sample][order], most)

    def count(*block: Array) -> Array:
        rising = np.argsort(block[0]) if is_lazy(scores, tally.cells, rows.weights) else order
        ordered, cells, weights = (column[rising] for column in block)
        return tables_at(cuts, ordered, cells, weights, tally.size // 2)

    return cuts, total(count, scores, tally.cells, rows.weights)


def _corners(centre: int, curve: Array) -> Array:
    """Cuts near `centre` that no mixture of their neighbours beats: the corners of the ROC curve's hull there.

    `curve` holds the weight of positive and of negative rows below each cut.
    """
    near = np.flatnonzero((np.abs(curve - curve[:, [centre]]) <= _REACH * curve[:, [-1]]).all(0))
    if len(near) < 2:
        return near
    positives, negatives = np.diff(curve[:, near])
    totals = np.maximum(positives + negatives, 1e-300)
    corners = near[isotonic_regression(positives / totals, weights=totals).blocks]
    return np.asarray(corners[np.linspace(0, len(corners) - 1, _MAX_CORNERS).round().astype(int)])
