"""Randomised thresholds for each group, on fixed scores.

The counts of a randomised threshold are linear in its probabilities, so one linear program finds the best for all
groups (Hardt, Price and Srebro, "Equality of opportunity in supervised learning", 2016).
"""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np
from scipy import sparse

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.problem import Batch, Evaluation, Problem
from karush.core.selector import TOLERANCE, Linearization
from karush.core.solver import Run, Solver, Training
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.postprocess.fixed_scores import ThresholdScorer
from karush.plugins.rates.select.candidates import RateCandidates
from karush.plugins.rates.select.threshold_sweep import candidate_thresholds, tables_at
from karush.toolkit.selection import best_mixture

_MAX_THRESHOLDS = 8000
"""Over all groups. Each is a variable of the linear program."""
_MIN_THRESHOLDS_PER_GROUP = 16
_MAX_BREAKPOINTS = 65
"""Past this many, each group's probabilities are rounded to even steps."""
_BREAKPOINT_DECIMALS = 12
"""Cumulative probabilities that agree this far differ by rounding alone."""
_EXTRA_MARGINS = (0.0, 0.002, 0.006, 0.02)
"""Tighter solutions give the selector room, in case the drawn decisions or single thresholds miss the exact one."""


class ThresholdProblem(Problem):
    """Fixed `scores`, with a threshold for each of the `groups`. It has no derivative, and needs no framework."""

    def __init__(self, compiled: CompiledProblem, scorer: ThresholdScorer, margins: Array) -> None:
        self.compiled = compiled
        self.margins = margins
        self.scores = np.asarray(scorer.source_scores(compiled.rows))
        self.groups = scorer.group_numbers(compiled.rows)
        self.variables = [np.zeros(len(scorer.groups))]
        self.inequalities = compiled.names

    def table(self, thresholds: Array) -> Array:
        """The table of counts for a threshold in each group."""
        return self.compiled.cells.table(self.scores > thresholds[self.groups])

    def evaluate(self, batch: Batch, training: bool = True) -> Evaluation:
        objective, violations = self.compiled.violations(self.compiled.values(self.table(self.variables[0])))

        def loss(weights: Tensor) -> Tensor:
            return ops.vecdot(weights, np.append(objective, violations))

        return Evaluation(objective, violations, loss)


def _column_names(by: str | Sequence[str] | None) -> tuple[str, ...] | None:
    if by is None:
        return None
    return (by,) if isinstance(by, str) else tuple(by)


@attrs.frozen
class Thresholds(Solver):
    """Gives each group a distribution over thresholds.

    Args:
        by: The columns whose combinations are the groups. By default, those that the problem slices by. `by=()` gives
            all rows one threshold, so that predictions need no groups.
    """

    by: tuple[str, ...] | None = attrs.field(default=None, converter=_column_names)
    trains = False

    def group_columns(self) -> tuple[str, ...] | None:
        return self.by

    def supports(self, problem: Problem) -> bool:
        return isinstance(problem, ThresholdProblem)

    def solve(self, problem: Problem, training: Training) -> Run:
        if not isinstance(problem, ThresholdProblem):
            raise InputError("The solver 'thresholds' needs a rate problem on fixed scores. Use it through rates.fit.")
        linear_program = _ThresholdProgram(problem)
        extra_margins = _EXTRA_MARGINS if problem.constraints else (0.0,)
        solutions = [linear_program.solve(problem.margins + extra) for extra in extra_margins]
        vectors = np.unique(np.concatenate(solutions), axis=0)
        problem.variables[0][:] = vectors[-1]
        tables = np.array([problem.table(vector) for vector in vectors])
        _, excess = problem.compiled.excess(problem.compiled.values(tables))
        if (excess > TOLERANCE).any(1).all():
            # Scores with few values may leave no other single classifier that is feasible.
            constants = linear_program.constants()
            vectors = np.vstack([constants, vectors])
            tables = np.vstack([[problem.table(vector) for vector in constants], tables])
        candidates = RateCandidates.of(problem.compiled, *problem.compiled.counts(tables))
        stated = candidates.as_stated()
        history = {
            "step": np.arange(len(vectors)),
            "objective": stated.objectives,
            "violations": stated.violations,
        }
        return Run(candidates, [[vector] for vector in vectors], history)


class _GroupSweep(NamedTuple):
    """One group's thresholds, a row of counts for each, and the places of those counts in the table."""

    thresholds: Array
    counts: Array
    places: Array
    positives: Array
    """The weight of the rows above each threshold."""


class _ThresholdProgram:
    """The linear program. Its variables are the probabilities of each pair of a group and a threshold."""

    def __init__(self, problem: ThresholdProblem) -> None:
        compiled = problem.compiled
        sweeps = _sweep_groups(problem)
        self._compiled = compiled
        self._thresholds = [sweep.thresholds for sweep in sweeps]
        self._positives = [sweep.positives for sweep in sweeps]
        self._group_of_pair = np.repeat(np.arange(len(sweeps)), [len(each) for each in self._thresholds])

        counts = np.concatenate([sweep.counts.ravel() for sweep in sweeps])
        places = np.concatenate([sweep.places.ravel() for sweep in sweeps])
        widths = np.array([sweep.counts.shape[1] for sweep in sweeps])
        starts = np.cumsum(np.append(0, widths[self._group_of_pair]))
        self._tables = sparse.csr_array((counts, places, starts), (len(self._group_of_pair), compiled.cells.table_size))
        self._tables.eliminate_zeros()

        scales = sparse.diags_array(1 / compiled.sizes)
        to_statistics = sparse.vstack(
            [scales @ compiled.numerators, (scales @ compiled.denominators)[compiled.denominator_varies]]
        )
        self._statistics = self._tables @ to_statistics.T

    def solve(self, margins: Array) -> Array:
        """Vectors (k, groups) of thresholds, of which some mixture gives each group its best distribution."""
        compiled = self._compiled

        def linearize(probabilities: Array) -> Linearization:
            return compiled.linearize(self._statistics, probabilities, margins)

        def mix(probabilities: Array) -> tuple[float, Array]:
            objective, excess = compiled.excess(compiled.values(probabilities @ self._tables))
            return float(objective), excess + margins

        sizes = np.bincount(self._group_of_pair)
        uniform = 1 / sizes[self._group_of_pair]
        probabilities = best_mixture(linearize, mix, uniform, self._group_of_pair)
        distributions = np.split(probabilities, np.cumsum(sizes)[:-1])
        return np.vstack([self._couple_groups(distributions), self._round(distributions)])

    def constants(self) -> Array:
        """The two vectors of thresholds that give every row the same decision."""
        return np.array([[each[end] for each in self._thresholds] for end in (0, -1)])

    def _round(self, distributions: Sequence[Array]) -> Array:
        """One threshold for each group, with about as many positive decisions as its distribution has."""
        nearest = []
        for thresholds, positives, distribution in zip(self._thresholds, self._positives, distributions, strict=True):
            expected_positives = distribution @ positives
            nearest.append(thresholds[np.abs(positives - expected_positives).argmin()])
        return np.array(nearest)

    def _couple_groups(self, distributions: Sequence[Array]) -> Array:
        """One uniform draw picks every group's threshold, so the vector changes only where some group's does."""
        cumulative = [np.cumsum(each) for each in distributions]
        breakpoints = np.unique(np.concatenate([[0, 1], *cumulative]).round(_BREAKPOINT_DECIMALS))
        if len(breakpoints) > _MAX_BREAKPOINTS:
            breakpoints = np.linspace(0, 1, _MAX_BREAKPOINTS)
        draws = (breakpoints[1:] + breakpoints[:-1]) / 2
        by_group = [
            thresholds[np.searchsorted(levels[:-1], draws)]
            for thresholds, levels in zip(self._thresholds, cumulative, strict=True)
        ]
        return np.transpose(by_group)


def _sweep_groups(problem: ThresholdProblem) -> list[_GroupSweep]:
    compiled = problem.compiled
    labels = np.asarray(compiled.rows.labels)
    weights = np.asarray(compiled.cells.weights)
    cells = np.asarray(compiled.cells.of_row)
    sizes = np.bincount(problem.groups, minlength=len(problem.variables[0]))
    rows_by_group = np.split(np.lexsort((problem.scores, problem.groups)), np.cumsum(sizes)[:-1])
    limit = max(_MIN_THRESHOLDS_PER_GROUP, _MAX_THRESHOLDS // len(sizes))
    # A group that is only among rows that are set aside gets a threshold that is typical of the rest.
    typical = np.array([float(np.median(problem.scores))])
    absent_group = _GroupSweep(typical, np.zeros((1, 0)), np.zeros((1, 0), int), np.zeros(1))
    return [
        _sweep_group(problem.scores[rows], labels[rows], weights[rows], cells[rows], compiled.cells.cell_count, limit)
        if len(rows)
        else absent_group
        for rows in rows_by_group
    ]


def _sweep_group(
    scores: Array, labels: Array, weights: Array, cells: Array, cell_count: int, limit: int
) -> _GroupSweep:
    """From one group's rows, sorted by score."""
    thresholds = candidate_thresholds(scores, labels, limit)
    own_cells, renumbered = np.unique(cells, return_inverse=True)
    counts = tables_at(thresholds, scores, renumbered, weights, len(own_cells)).reshape(len(thresholds), -1)
    in_each_measure = np.arange(weights.shape[1])[:, None] * cell_count + own_cells
    places = (in_each_measure[..., None] * 2 + np.arange(2)).ravel()
    positives = counts[:, 1 : 2 * len(own_cells) : 2].sum(1)
    return _GroupSweep(thresholds, counts, np.broadcast_to(places, counts.shape), positives)
