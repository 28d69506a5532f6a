"""Every snapshot of a binary classifier at many thresholds, from which any margins can pick their own."""

from collections.abc import Sequence
from functools import cached_property, partial

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE
from karush.core.solver import Snapshot
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.scorer import Scorer
from karush.plugins.rates.select.candidates import ShiftedSnapshots
from karush.plugins.rates.select.threshold_sweep import candidate_thresholds, tables_at
from karush.toolkit.data import Values, sample_positions, sum_blocks

_MIN_THRESHOLDS = 64
_MAX_THRESHOLDS = 1024
_MAX_TABLE_ENTRIES = 2**16


@attrs.frozen(eq=False, slots=False)
class SnapshotSweeps:
    """The constraints count on all `compiled_problems`. The margins and the objective count on the last."""

    scorer: Scorer
    snapshots: Sequence[Snapshot]
    compiled_problems: Sequence[CompiledProblem]

    def best_shifts(self, margins: Array) -> ShiftedSnapshots:
        """For each snapshot, the best threshold that keeps the margins, or the nearest that keeps the constraints."""
        shifts = []
        tables = []
        for thresholds, by_problem in self._sweeps:
            pairs = zip(self.compiled_problems, by_problem, strict=True)
            outcomes = [compiled.excess(compiled.values(each)) for compiled, each in pairs]
            objectives, excess = outcomes[-1]
            worst = np.max([each.max(1, initial=TOLERANCE) for _, each in outcomes], 0)
            best = np.lexsort((objectives, (excess + margins).max(1, initial=TOLERANCE), worst))[0]
            shifts.append(-thresholds[best])
            tables.append(by_problem[-1][best])
        numerators, denominators = self.compiled_problems[-1].counts(np.array(tables))
        return ShiftedSnapshots(
            origins=np.arange(len(shifts)), shifts=np.array(shifts), numerators=numerators, denominators=denominators
        )

    @cached_property
    def _sweeps(self) -> list[tuple[Array, list[Array]]]:
        """For each snapshot, its thresholds and each compiled problem's tables at them."""
        judged = self.compiled_problems[-1]
        limit = int(np.clip(_MAX_TABLE_ENTRIES // judged.cells.table_size, _MIN_THRESHOLDS, _MAX_THRESHOLDS))
        sweeps = []
        for snapshot in self.snapshots:
            scores = [self.scorer.scores(snapshot, compiled.rows) for compiled in self.compiled_problems]
            sample = sample_positions(scores[-1])
            order = np.argsort(scores[-1][sample])
            thresholds = candidate_thresholds(scores[-1][sample][order], judged.rows.labels[sample][order], limit)
            sweeps.append((thresholds, list(map(partial(sweep_tables, thresholds), self.compiled_problems, scores))))
        return sweeps


def sweep_tables(thresholds: Array, compiled: CompiledProblem, scores: Values) -> Array:
    """The table of counts at each threshold, (thresholds, table size)."""
    cells = compiled.cells

    def count_block(block_scores: Array, block_cells: Array, weights: Array) -> Array:
        order = np.argsort(block_scores)
        return tables_at(thresholds, block_scores[order], block_cells[order], weights[order], cells.cell_count)

    return np.asarray(sum_blocks(count_block, scores, cells.of_row, cells.weights)).reshape(len(thresholds), -1)
