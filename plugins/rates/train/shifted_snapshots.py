"""Counts the rates of a snapshot, which is the model at one point of training, and of copies with a shifted threshold.

Training circles the boundary of the feasible set. Shifted copies cost one sort, and land on that boundary. A shift is
added to every score, so it is minus the threshold. Only a binary classifier has them.

`compiled` is the rate problem compiled for the rows. It turns a table into the rates' numerators and denominators. A
table holds the weight of each decision in each cell, which is the set of rows with one label and one value of every
group column. A constraint's excess is at most 0 where it holds.
"""

from collections.abc import Sequence

import attrs
import numpy as np
from scipy.optimize import isotonic_regression

from karush.core.arrays import Array, Tensor
from karush.core.network import Network
from karush.core.problem import Measurement
from karush.core.selector import TOLERANCE
from karush.plugins.rates.compile.arithmetic import safe_divide
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.language.expressions import terms_of
from karush.plugins.rates.select.candidates import ShiftedSnapshots
from karush.plugins.rates.select.threshold_sweep import candidate_thresholds, tables_at
from karush.plugins.rates.train.criteria import ignores_threshold
from karush.plugins.rates.train.scoring import criterion_value, decide, score
from karush.toolkit.data import Values, sample_positions, sum_blocks

_MIN_THRESHOLDS = 32
_MAX_THRESHOLDS = 512
_MAX_TABLE_ENTRIES = 2**15
"""With many cells, fewer thresholds are counted, so that a sweep stays cheaper than the scores."""
_MAX_METRICS = 64
"""The history lists the objective's terms only if there are this few."""
_VIOLATION_PRICE = 0.1
"""How much objective a unit of violation is worth, in choosing which thresholds to keep."""
_MAX_DISTANCE = 0.1
"""Thresholds stay within this of the best one's true and false positive rates. Far ones would mostly fit noise."""
_MAX_CORNERS = 8
_TINY = 1e-300
"""Isotonic regression needs positive weights, also where no row lies between two thresholds."""


@attrs.frozen(eq=False, kw_only=True)
class RateMeasurement(Measurement):
    """The counts are (1 + shifts, terms). Row 0 is the snapshot's own, and the rest belong to `shifts`."""

    numerators: Array
    denominators: Array
    shifts: Array


def measure_with_shifts(network: Network, compiled: CompiledProblem, x: Tensor) -> RateMeasurement:
    """Count the network's decisions on all rows of `compiled`, whose features are `x`."""
    classes = len(compiled.cells.classes)
    scores = score(network, x, classes)
    criteria = np.array([criterion_value(each, network, compiled.rows, scores) for each in compiled.criteria])
    tables = compiled.cells.table(decide(scores))[None]
    shifts = np.zeros(0)
    if classes == 2:
        shifts, shifted_tables = _promising_shifts(compiled, scores)
        tables = np.concatenate([tables, shifted_tables])
        if compiled.criteria:
            shifted_criteria = [_shifted_criteria(network, compiled, scores + shift, criteria) for shift in shifts]
            criteria = np.vstack([criteria, *shifted_criteria])

    numerators, denominators = compiled.counts(tables, criteria)
    values = safe_divide(numerators[0], denominators[0])
    objective, violations = compiled.violations(values)
    terms = terms_of(compiled.objective)
    metrics = {}
    if len(terms) <= _MAX_METRICS:
        metrics = {repr(term): float(values[compiled.terms[term]]) for term in terms}
    return RateMeasurement(
        float(objective), violations, metrics, numerators=numerators, denominators=denominators, shifts=shifts
    )


def gather_shifted(measurements: Sequence[RateMeasurement]) -> ShiftedSnapshots:
    """The shifted copies of all snapshots."""
    return ShiftedSnapshots(
        origins=np.repeat(np.arange(len(measurements)), [len(each.shifts) for each in measurements]),
        shifts=np.concatenate([each.shifts for each in measurements]),
        numerators=np.concatenate([each.numerators[1:] for each in measurements]),
        denominators=np.concatenate([each.denominators[1:] for each in measurements]),
    )


def _shifted_criteria(
    network: Network, compiled: CompiledProblem, shifted_scores: Values, unshifted: Array
) -> list[float]:
    return [
        value if ignores_threshold([each]) else criterion_value(each, network, compiled.rows, shifted_scores)
        for each, value in zip(compiled.criteria, unshifted, strict=True)
    ]


def _promising_shifts(compiled: CompiledProblem, scores: Values) -> tuple[Array, Array]:
    """Shifts and their tables: the best threshold and its neighbours, some good ones, and the two constants."""
    thresholds, counts = _sweep(compiled, scores)
    tables = counts.reshape(len(thresholds), -1)
    objectives, excess = compiled.excess(compiled.values(tables))
    worst = excess.max(1, initial=TOLERANCE)
    distances = np.abs(np.arange(len(thresholds)) - np.searchsorted(thresholds, 0))
    if ignores_threshold(compiled.criteria):
        # Under an AUC all thresholds are equal. The one with the most room would be a constant, so take the nearest.
        picks = np.lexsort((distances, objectives, worst))[:1]
    else:
        # Of equal thresholds, take the one that leaves the most room.
        best = np.lexsort((distances, excess.max(1, initial=-np.inf), objectives, worst))[0]
        # Often only a constant is feasible by itself, while a mixture wants thresholds that are good and nearly so.
        compromise = np.lexsort((distances, objectives + worst * _VIOLATION_PRICE))[0]
        labels = compiled.cells.labels
        roc_curve = np.array([labels == 1, labels != 1]) @ counts[:, : len(labels), 0].T
        around_best = best + np.arange(-1, 2)
        constants = [0, len(thresholds) - 1]
        picks = np.concatenate([around_best, _hull_corners(compromise, roc_curve), constants])
    picks = np.unique(np.clip(picks, 0, len(thresholds) - 1).astype(int))
    return -thresholds[picks], tables[picks]


def _sweep(compiled: CompiledProblem, scores: Values) -> tuple[Array, Array]:
    """Thresholds between the scores of a sample, and the exact counts (thresholds, cells, 2) of all rows at them."""
    rows = compiled.rows
    cells = compiled.cells
    sample = sample_positions(scores)
    sample_order = np.argsort(scores[sample])
    limit = int(np.clip(_MAX_TABLE_ENTRIES // cells.table_size, _MIN_THRESHOLDS, _MAX_THRESHOLDS))
    thresholds = candidate_thresholds(scores[sample][sample_order], rows.labels[sample][sample_order], limit)

    def count_block(block_scores: Array, block_cells: Array, weights: Array) -> Array:
        is_the_sample = len(block_scores) == len(sample_order) == len(scores)
        order = sample_order if is_the_sample else np.argsort(block_scores)
        return tables_at(thresholds, block_scores[order], block_cells[order], weights[order], cells.cell_count)

    return thresholds, sum_blocks(count_block, scores, cells.of_row, cells.weights)


def _hull_corners(centre: int, roc_curve: Array) -> Array:
    """Thresholds near `centre` that no mixture of their neighbours beats: corners of the ROC curve's convex hull.

    `roc_curve` holds the weight of positive and of negative rows below each threshold.
    """
    is_near = np.abs(roc_curve - roc_curve[:, [centre]]) <= _MAX_DISTANCE * roc_curve[:, [-1]]
    near = np.flatnonzero(is_near.all(0))
    if len(near) < 2:
        return near
    positives, negatives = np.diff(roc_curve[:, near])
    totals = np.maximum(positives + negatives, _TINY)
    # Pooling adjacent violators gives the hull (Fawcett and Niculescu-Mizil, 2007).
    corners = near[isotonic_regression(positives / totals, weights=totals).blocks]
    evenly_spaced = np.linspace(0, len(corners) - 1, _MAX_CORNERS).round().astype(int)
    return np.asarray(corners[evenly_spaced])
