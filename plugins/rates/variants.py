"""Measures a snapshot, along with a few copies of it whose threshold is shifted.

The game circles the boundary of the feasible set. Shifted copies cost one sort, and land on that boundary.
"""

from collections.abc import Sequence

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.network import Network
from karush.core.problem import Measurement
from karush.core.selector import TOLERANCE
from karush.plugins.rates.candidates import Variants
from karush.plugins.rates.criteria import AUCS
from karush.plugins.rates.cuts import cut_points, tables_at
from karush.plugins.rates.program import Program, ratio
from karush.plugins.rates.scoring import criterion_value, decide, score

_MOST_CUTS, _MOST_ENTRIES = 512, 2**17
_NEARBY = np.array([-0.15, -0.05, -0.015, 0.015, 0.05, 0.15])
"""Distances from the snapshot's own threshold, as shares of the cuts."""


@attrs.frozen(eq=False, kw_only=True)
class RateMeasurement(Measurement):
    """Row 0 of the counts is the snapshot's own, and the rest belong to `shifts`."""

    numerators: Array
    denominators: Array
    shifts: Array


def measure_with_variants(network: Network, program: Program, x: Array, can_shift: bool) -> RateMeasurement:
    rows, classes = program.rows, len(program.tally.classes)
    scores = score(network, x, classes)
    criteria = np.array([criterion_value(each, network, rows, scores) for each in program.criteria])
    tables, shifts = program.tally.table(decide(scores))[None], np.zeros(0)
    if can_shift and classes == 2 and all(each.kind != "model_loss" for each in program.criteria):
        shifts, shifted = _promising(program, scores)
        tables = np.concatenate([tables, shifted])
        if program.criteria:
            others = [
                [criterion_value(each, network, rows, scores + shift) for each in program.criteria] for shift in shifts
            ]
            criteria = np.vstack([criteria, *others])
    numerators, denominators = program.counts(tables, criteria)
    objective, violations = program.read(ratio(numerators[0], denominators[0]))
    return RateMeasurement(
        float(objective), violations, numerators=numerators, denominators=denominators, shifts=shifts
    )


def gather_variants(measurements: Sequence[RateMeasurement]) -> Variants:
    return Variants(
        origins=np.repeat(np.arange(len(measurements)), [len(each.shifts) for each in measurements]),
        shifts=np.concatenate([each.shifts for each in measurements]),
        numerators=np.concatenate([each.numerators[1:] for each in measurements]),
        denominators=np.concatenate([each.denominators[1:] for each in measurements]),
    )


def _promising(program: Program, scores: Array) -> tuple[Array, Array]:
    """The best cut and its neighbours, some near the snapshot's own, and the two constant classifiers."""
    rows, tally = program.rows, program.tally
    cuts = cut_points(scores, rows.labels, int(np.clip(_MOST_ENTRIES // tally.size, 32, _MOST_CUTS)))
    tables = tables_at(cuts, scores, tally.cells, rows.weights, tally.size // 2).reshape(len(cuts), -1)
    objectives, excess = program.excess(ratio(*program.counts(tables)))
    own = np.searchsorted(cuts, 0)
    best = np.lexsort((np.abs(np.arange(len(cuts)) - own), objectives, excess.max(1, initial=TOLERANCE)))[0]
    if any(each.kind in AUCS for each in program.criteria):
        # Every cut has the same AUC, so a selector could not tell a useless one from a good one.
        picks = np.array([best])
    else:
        picks = np.concatenate([best + np.arange(-1, 2), own + np.round(_NEARBY * len(cuts)), [0, len(cuts)]])
    picks = np.unique(np.clip(picks, 0, len(cuts) - 1).astype(int))
    return -cuts[picks], tables[picks]
