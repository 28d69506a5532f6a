"""Solves batches of linear programs with one matrix, and keeps what makes the next batch faster.

Integer variables are found first. They are then fixed, so that the continuous ones end at a vertex with a basis, as in
any LP. Each sample is tried from the last basis, and if that answer is not verified, once more from scratch.
A small program that is solved for many costs takes a shortcut: a list of its points, or a dense tableau.
"""

import math
from collections import OrderedDict
from functools import cached_property

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status, is_ok
from karush.plugins.nodes.linear.enumeration import cheapest_points, list_feasible_points
from karush.plugins.nodes.linear.highs import HighsModel
from karush.plugins.nodes.linear.program import (
    Constraints,
    Limits,
    Vertex,
    VertexStatus,
    cost_units,
    group_samples,
    verify,
)
from karush.plugins.nodes.linear.tableau import MAX_TABLEAU_ENTRIES, Tableau, pivot_to_optima, tableau_at

_REMEMBERED_ENTRIES = 2**22
"""Recent answers are kept up to about 32 MB, because a loss such as SPO+ asks for the true costs' in every epoch."""
_ENTRIES_PER_ANSWER = 100
"""What Python's objects add to the size of each."""
_INTEGER_GAP = 1e-6
"""Rounding the integers may raise the objective by this share of its terms."""
_SOLVES_WORTH_LISTING = 8
"""A list of the feasible points, or the failed attempt at one, costs about as much as this many searches."""
_SOLVES_WORTH_A_TABLEAU = 256
"""A power of two. Fewer solves do not wait for the tableau's kernel to load or compile."""


@attrs.define(eq=False)
class _Region:
    """One feasible set, and what earlier solves have left for the next ones in it."""

    limits: Limits
    is_empty: bool
    solves: int = 0
    answers: OrderedDict[bytes, Vertex | Status] = attrs.Factory(OrderedDict)
    """By cost, from the least recently used. One that is recalled is verified like a new one."""
    points: Array | None = None
    tableau: Tableau | None = None


class LinearSolver:
    """The solver for one `Constraints`. It serves one thread at a time."""

    def __init__(self, constraints: Constraints, max_nodes: int) -> None:
        self.constraints = constraints
        self._has_integers = bool(constraints.integer.any())
        self._max_nodes = max_nodes
        self._region: _Region | None = None

    def solve(self, costs: Array, limits: Limits) -> tuple[Vertex, VertexStatus]:
        """`costs` has a row for each sample, and each of the limits has that or one row. No entry is NaN."""
        units = cost_units(costs)[:, None]
        unit_costs = costs / units
        vertices = self._blank_vertices(len(costs))
        causes = np.empty(len(costs), int)
        shares_limits = max(map(len, limits)) == 1

        def attempt(samples: Array, warm: bool) -> VertexStatus:
            for group in group_samples(samples, together=shares_limits):
                region = self._region_within(Limits(*(x[group[0] % len(x)] for x in limits)))
                found, causes[group] = self._solve_in(region, unit_costs[group], warm)
                _copy_into(vertices, group, found)
            np.clip(vertices.value, limits.lower, limits.upper, out=vertices.value)
            verdict = verify(self.constraints, unit_costs, limits, vertices)
            failed = causes != Status.OPTIMAL
            verdict.code[failed] = causes[failed]
            verdict.residual[failed] = np.inf
            return verdict

        verdict = attempt(np.arange(len(costs)), warm=True)
        unverified = np.flatnonzero(~is_ok(verdict.code))
        # A search for integers starts from scratch anyway, so a second one would end as the first did.
        if len(unverified) and not self.constraints.integer.all():
            verdict = attempt(unverified, warm=False)
        return vertices._replace(multipliers=vertices.multipliers * units), verdict

    @cached_property
    def _warm_model(self) -> HighsModel:
        return HighsModel(self.constraints, warm=True)

    @cached_property
    def _integer_model(self) -> HighsModel:
        return HighsModel(self.constraints, warm=False, max_nodes=self._max_nodes)

    def _region_within(self, limits: Limits) -> _Region:
        if self._region is None or not all(map(np.array_equal, limits, self._region.limits)):
            self._region = _Region(Limits(*map(np.copy, limits)), _is_empty(self.constraints, limits))
            if not (self._has_integers or self._region.is_empty):
                self._warm_model.set_limits(limits)
        return self._region

    def _solve_in(self, region: _Region, costs: Array, warm: bool) -> tuple[Vertex, Array | Status]:
        """A vertex for each row of costs, and `Status.OPTIMAL` or the reason why there is none."""
        vertices = self._blank_vertices(len(costs))
        if region.is_empty:
            return vertices, Status.INFEASIBLE
        if warm:
            self._prepare_shortcut(region, costs)
        if region.points is not None and len(region.points):
            return vertices._replace(value=cheapest_points(region.points, costs)), Status.OPTIMAL
        keys = [cost.tobytes() for cost in costs]
        new = [sample for sample, key in enumerate(keys) if not (warm and key in region.answers)]
        if region.tableau is not None and warm:
            pivoted = pivot_to_optima(self.constraints, region.tableau, costs[new])
            found: list[Vertex | Status] = [
                Vertex(u.copy(), y.copy(), basis.copy()) for u, y, basis in zip(*pivoted, strict=True)
            ]
        else:
            found = [self._solve_one(costs[sample], region.limits, warm) for sample in new]
        region.answers.update(zip((keys[sample] for sample in new), found, strict=True))

        causes = np.full(len(costs), Status.OPTIMAL)
        for sample, key in enumerate(keys):
            answer = region.answers[key]
            region.answers.move_to_end(key)
            if isinstance(answer, Status):
                causes[sample] = answer
            else:
                _copy_into(vertices, sample, answer)
        entries_of_each = 2 * costs.shape[1] + len(region.limits.right) + _ENTRIES_PER_ANSWER
        while len(region.answers) * entries_of_each > _REMEMBERED_ENTRIES:
            region.answers.popitem(last=False)
        return vertices, causes

    def _prepare_shortcut(self, region: _Region, costs: Array) -> None:
        """List the points or build the tableau, once a region has been asked about often enough to repay that."""
        before = region.solves
        region.solves += len(costs)
        if self.constraints.integer.all() and before < _SOLVES_WORTH_LISTING <= region.solves:
            region.points = list_feasible_points(self.constraints, region.limits)
        is_small = 0 < math.prod(self.constraints.matrix.shape) <= MAX_TABLEAU_ENTRIES
        # The predicted costs drift in training, so the tableau is built anew each time that the count doubles.
        has_doubled = region.solves >= _SOLVES_WORTH_A_TABLEAU and region.solves.bit_length() > before.bit_length()
        if is_small and has_doubled and not self._has_integers:
            vertex = self._solve_one(costs.mean(axis=0), region.limits, warm=True)
            if isinstance(vertex, Vertex):
                region.tableau = tableau_at(self.constraints, region.limits, vertex)

    def _solve_one(self, cost: Array, limits: Limits, warm: bool) -> Vertex | Status:
        if self._has_integers:
            return self._search_integers(cost, limits, warm)
        model = self._warm_model if warm else self._cold_model(limits)
        status = model.solve(cost)
        return model.vertex() if status == Status.OPTIMAL else status

    def _search_integers(self, cost: Array, limits: Limits, warm: bool) -> Vertex | Status:
        integer = self.constraints.integer
        self._integer_model.set_limits(limits)
        status = self._integer_model.solve(cost)
        if status != Status.OPTIMAL:
            return status
        found = self._integer_model.value()
        whole = np.round(found) + 0.0  # Adding zero turns -0 into 0.
        if integer.all():
            return self._blank_vertices()._replace(value=whole)
        fixed = Limits(limits.right, np.where(integer, whole, limits.lower), np.where(integer, whole, limits.upper))
        model = self._warm_model if warm else self._cold_model(fixed)
        model.set_limits(fixed)
        # The search takes a number near a whole one for whole. Times a big-M, the difference may be what made its
        # answer feasible or cheap, and then nothing is proved.
        if model.solve(cost) != Status.OPTIMAL:
            return Status.NOT_CONVERGED
        vertex = model.vertex()
        loss = cost @ (vertex.value - found)
        return vertex if loss <= _INTEGER_GAP * (np.abs(cost) @ np.abs(found) + 1) else Status.NOT_CONVERGED

    def _cold_model(self, limits: Limits) -> HighsModel:
        model = HighsModel(self.constraints, warm=False)
        model.set_limits(limits)
        return model

    def _blank_vertices(self, *samples: int) -> Vertex:
        """Zeros, with the basis of a pure integer program: every slack, and no variable."""
        rows, size = self.constraints.matrix.shape
        in_basis = np.zeros((*samples, size + rows), bool)
        in_basis[..., size:] = True
        return Vertex(np.zeros((*samples, size)), np.zeros((*samples, rows)), in_basis)


def _copy_into(batch: Vertex, samples: Array | int, found: Vertex) -> None:
    batch.value[samples] = found.value
    batch.multipliers[samples] = found.multipliers
    batch.in_basis[samples] = found.in_basis


def _is_empty(constraints: Constraints, limits: Limits) -> bool:
    """Whether the limits alone rule out every point, in ways that HiGHS takes for a mistake."""
    lower = np.where(constraints.integer, np.ceil(limits.lower), limits.lower)
    crossed = (lower > limits.upper) | (lower == np.inf) | (limits.upper == -np.inf)
    unreachable = np.where(constraints.is_equality, np.isinf(limits.right), limits.right == -np.inf)
    return bool(crossed.any() or unreachable.any())
