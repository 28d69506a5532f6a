"""Randomised thresholds for each group, on fixed scores."""

from collections.abc import Iterator, Sequence

import attrs
import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.problem import Problem
from karush.core.solver import Run, Solver, Training
from karush.plugins.rates.candidates import RateCandidates
from karush.plugins.rates.cuts import cut_points, tables_at
from karush.plugins.rates.outside import ThresholdProblem
from karush.plugins.rates.program import ratio
from karush.plugins.selectors.mixing import best_mixture

_MOST_CUTS, _LEAST_CUTS = 8000, 16
_MOST_VECTORS = 65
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
        most = max(_LEAST_CUTS, _MOST_CUTS // len(members))
        self._cuts, tables = zip(*(_options(problem, rows, most) for rows in members), strict=True)
        self._tables = sparse.vstack(tables, "csr")
        self._families = np.repeat(np.arange(len(members)), [*map(len, self._cuts)])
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
        edges = edges if len(edges) <= _MOST_VECTORS else np.linspace(0, 1, _MOST_VECTORS)
        draws = (edges[1:] + edges[:-1]) / 2
        picked = [cuts[np.searchsorted(level[:-1], draws)] for cuts, level in zip(self._cuts, levels, strict=True)]
        return iter(np.transpose(picked))


def _options(problem: ThresholdProblem, rows: Array, most: int) -> tuple[Array, sparse.coo_array]:
    tally, scores = problem.program.tally, problem.scores[rows]
    if not len(rows):
        # The group is only among rows that are set aside, so it gets a threshold that is typical of the rest.
        return np.array([np.median(problem.scores)]), sparse.coo_array((1, tally.size))
    cuts = cut_points(scores, tally.rows.labels[rows], most)
    cells, local = np.unique(tally.cells[rows], return_inverse=True)
    counts = tables_at(cuts, scores, local, tally.rows.weights[rows], len(cells))
    cut, cell, decision = np.nonzero(counts)
    return cuts, sparse.coo_array(
        (counts[cut, cell, decision], (cut, cells[cell] * 2 + decision)), (len(cuts), tally.size)
    )
