"""Randomised thresholds for each group, on fixed scores."""

from collections.abc import Iterator, Sequence

import attrs
import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.problem import Problem
from karush.core.solver import Run, Solver, Training
from karush.plugins.rates.compile.program import ratio
from karush.plugins.rates.postprocess.fixed_scores import ThresholdProblem
from karush.plugins.rates.select.candidates import RateCandidates
from karush.plugins.rates.select.threshold_sweep import cut_points, tables_at
from karush.toolkit.selection.best_mixture import best_mixture

_MAX_CUTS, _MIN_CUTS = 8000, 16
_MAX_VECTORS = 65
"""Past this many, each group's chances are rounded to even steps."""
_SPARE_MARGINS = (0.0, 0.002, 0.02)
"""Tighter solutions give the selector room, in case the drawn decisions miss the exact one."""


def _columns(by: str | Sequence[str] | None) -> tuple[str, ...] | None:
    return None if by is None else (by,) if isinstance(by, str) else tuple(by)


@attrs.frozen
class Thresholds(Solver):
    """One linear program gives each group a distribution over thresholds (Hardt, Price and Srebro, 2016).

    The groups are the combinations of the columns `by`, which default to those that the problem slices by.
    `by=()` gives all rows one threshold, so that predictions need no groups.
    """

    by: tuple[str, ...] | None = attrs.field(default=None, converter=_columns)
    trains = False

    def supports(self, problem: Problem) -> bool:
        return isinstance(problem, ThresholdProblem)

    def solve(self, problem: Problem, training: Training) -> Run:
        if not isinstance(problem, ThresholdProblem):
            raise InputError("The solver 'thresholds' needs a rate problem on fixed scores. Use it through rates.fit.")
        choices = _Choices(problem)
        spares = _SPARE_MARGINS if problem.constraints else (0.0,)
        found = [each for spare in spares for each in choices.threshold_vectors(problem.margins + spare)]
        vectors = np.unique(found, axis=0)
        problem.variables[0][:] = vectors[-1]
        candidates = RateCandidates.of(
            problem.program, *problem.program.counts(np.array([*map(problem.table, vectors)]))
        )
        history = {
            "step": np.arange(len(vectors)),
            "objective": candidates.objectives,
            "violations": candidates.violations,
        }
        return Run(candidates, [[vector] for vector in vectors], history)


class _Choices:
    """Every pair of a group and a cut, with what it adds to the table of counts."""

    def __init__(self, problem: ThresholdProblem) -> None:
        self._program = program = problem.program
        sizes = np.bincount(problem.groups, minlength=len(problem.variables[0]))
        members = np.split(np.lexsort((problem.scores, problem.groups)), np.cumsum(sizes)[:-1])
        most = max(_MIN_CUTS, _MAX_CUTS // len(members))
        labels, weights, cells = map(np.asarray, (program.rows.labels, program.rows.weights, program.tally.cells))
        typical = float(np.median(problem.scores))
        options = (_options(problem.scores[at], labels[at], weights[at], cells[at], most, typical) for at in members)
        self._cuts, counts, places = zip(*options, strict=True)
        self._families = np.repeat(np.arange(len(members)), [*map(len, self._cuts)])
        starts = np.cumsum(np.append(0, np.array([each.shape[1] for each in counts])[self._families]))
        entries = np.concatenate(counts, None), np.concatenate(places, None), starts
        self._tables = sparse.csr_array(entries, (len(self._families), program.tally.size))
        self._tables.eliminate_zeros()
        scales = sparse.diags_array(1 / program.sizes)
        rows = sparse.vstack([scales @ program.numerators, (scales @ program.denominators)[program.varies]])
        self._statistics = self._tables @ rows.T

    def threshold_vectors(self, margins: Array) -> Iterator[Array]:
        """Thresholds for all groups at once, of which some mixture gives each group its best distribution."""
        program, counts = self._program, np.bincount(self._families)

        def mix(weights: Array) -> tuple[float, Array]:
            objective, excess = program.excess(ratio(*program.counts(weights @ self._tables)))
            return float(objective), excess + margins

        start = 1 / counts[self._families]
        weights = best_mixture(lambda at: program.linearize(self._statistics, at, margins), mix, start, self._families)
        # One uniform draw picks every group's cut, so the vector changes only where some group's cut does.
        levels = [np.cumsum(shares) for shares in np.split(weights, np.cumsum(counts)[:-1])]
        edges = np.unique(np.concatenate([[0, 1], *levels]).round(12))
        edges = edges if len(edges) <= _MAX_VECTORS else np.linspace(0, 1, _MAX_VECTORS)
        draws = (edges[1:] + edges[:-1]) / 2
        picked = [cuts[np.searchsorted(level[:-1], draws)] for cuts, level in zip(self._cuts, levels, strict=True)]
        return iter(np.transpose(picked))


def _options(
    scores: Array, labels: Array, weights: Array, cells: Array, most: int, typical: float
) -> tuple[Array, Array, Array]:
    """From one group's sorted rows: its cuts, a row of counts for each, and the places of those in the table."""
    if not len(scores):
        # The group is only among rows that are set aside, so it gets a threshold that is typical of the rest.
        return np.array([typical]), np.zeros((1, 0)), np.zeros((1, 0), int)
    cuts = cut_points(scores, labels, most)
    cells, local = np.unique(cells, return_inverse=True)
    counts = tables_at(cuts, scores, local, weights, len(cells)).reshape(len(cuts), -1)
    return cuts, counts, np.broadcast_to((cells[:, None] * 2 + np.arange(2)).ravel(), counts.shape)
