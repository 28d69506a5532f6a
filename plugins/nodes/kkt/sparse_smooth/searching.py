"""Runs a search for each sample of a batch, while the framework evaluates all their points in one call.

A search is a generator: it yields a point z = (u, multipliers), is sent its problem's expansion there, and returns the
point at which it ended. So it reads as the algorithm for one problem. It works in units in which the derivatives at the
start are about one, and so is the first step.
"""

from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from karush.core.arrays import Array
from karush.core.node_solver import NodeProblem, SparseExpansion
from karush.plugins.nodes.kkt.scaling import nearest_power_of_two, one_if_zero
from karush.plugins.nodes.kkt.sparse.matrix import KKTPattern, analyze, equilibrate
from karush.plugins.nodes.kkt.sparse.system import ActiveSetSystem, get_system


class LocalModel(NamedTuple):
    """One sample's expansion. `entries` are those of its KKT matrix [[H, Jᵀ], [J, 0]]."""

    objective: float
    gradient: Array
    constraints: Array
    pattern: KKTPattern
    entries: Array

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.objective + self.gradient.sum() + self.constraints.sum() + self.entries.sum()))

    def multiply(self, u: Array | None = None, multipliers: Array | None = None) -> Array:
        """The KKT matrix times (u, multipliers), of which the part that is left out is zero."""
        z = np.zeros(self.pattern.unknowns)
        if u is not None:
            z[: len(u)] = u
        if multipliers is not None:
            z[self.pattern.variables :] = multipliers
        matrix = get_system(self.pattern).matrix
        matrix.data = self.entries
        product: Array = matrix @ z
        return product

    def weigh_constraints(self, multipliers: Array) -> Array:
        """Jᵀ multipliers."""
        return self.multiply(multipliers=multipliers)[: self.pattern.variables]

    def load(self, diagonal: Array | float = 0.0) -> ActiveSetSystem:
        """The system of this thread, which then holds the KKT matrix plus a diagonal."""
        entries = self.entries.copy()
        entries[self.pattern.diagonal] += diagonal
        system = get_system(self.pattern)
        system.load(entries)
        return system

    def in_units(self, units: Array, objective_unit: float = 1.0) -> "LocalModel":
        """The model in the unknowns z / `units`, with the objective divided by its unit."""
        size = self.pattern.variables
        return LocalModel(
            self.objective / objective_unit,
            self.gradient * units[:size] / objective_unit,
            self.constraints * units[size:] / objective_unit,
            self.pattern,
            self.pattern.scale(self.entries, units / np.sqrt(objective_unit)),
        )


Result = TypeVar("Result")
Search: TypeAlias = Generator[Array, LocalModel, Result]

_ENTRIES_WORTH_SKIPPING = 20_000
"""A smaller batch is evaluated whole to the end, because a new size needs a new trace."""


def split_samples(local: SparseExpansion, samples: Array) -> Iterator[LocalModel]:
    """The models of some samples, one at a time."""
    pattern = analyze(local.hessian_pattern, local.jacobian_pattern)
    for sample in samples:
        (entries,) = pattern.assemble(local.hessian[sample, None], local.jacobian[sample, None])
        yield LocalModel(local.objective[sample], local.gradient[sample], local.constraints[sample], pattern, entries)


def run_searches(problem: NodeProblem, searches: list[Search[Result]]) -> list[Result]:
    """What each sample's search returns."""
    size = problem.start.shape[1]
    points = np.stack([next(search) for search in searches])
    results: dict[int, Result] = {}
    samples = np.arange(len(searches))
    running = samples
    while len(running):
        most_are_done = len(samples) >= 4 * len(running)
        if most_are_done and points.size > _ENTRIES_WORTH_SKIPPING:
            problem = problem.take(running)
            points = points[running]
            samples = samples[running]
            running = np.arange(len(running))
        local = problem.expand_sparse(points[:, :size], points[:, size:])
        for row, model in zip(running, split_samples(local, running), strict=True):
            try:
                points[row] = searches[samples[row]].send(model)
            except StopIteration as finished:
                results[samples[row]] = finished.value
        running = np.array([row for row in running if samples[row] not in results], int)
    return [results[sample] for sample in range(len(searches))]


def search_in_even_units(
    search: Callable[[Array, LocalModel], Search[tuple[Array, Result]]], start: Array, constraints: int, equalities: int
) -> Search[tuple[Array, Result | None]]:
    """`search(u, model)`, which returns a point and a finding. A start that is not finite has none."""
    z = np.concatenate([start, np.zeros(constraints)])
    model = yield z
    if not model.is_finite():
        return z, None
    units, objective_unit = _choose_units(model, equalities)
    inner = search(start / units[: len(start)], model.in_units(units, objective_unit))
    try:
        trial = next(inner)
        while True:
            model = yield trial * units
            trial = inner.send(model.in_units(units, objective_unit))
    except StopIteration as finished:
        z, finding = finished.value
        return z * units, finding


def measure_violations(values: Array, equalities: int) -> Array:
    """Each equality's value, and each inequality's if that is positive."""
    return np.concatenate([values[:equalities], np.maximum(values[equalities:], 0)])


def _choose_units(model: LocalModel, equalities: int) -> tuple[Array, float]:
    """Those of z and of the objective. They equilibrate the matrix, and give the gradient and a step the size one."""
    pattern = model.pattern
    size = pattern.variables
    (units,) = equilibrate(pattern, model.entries[None])
    even = model.in_units(units)
    has_slope = pattern.reduce_rows(np.logical_or, even.entries)[size:]
    values = np.where(has_slope, even.constraints, 0)
    violation = np.abs(measure_violations(values, equalities)).max(initial=0)
    steepest = np.abs(even.gradient).max()
    curvature = np.abs(even.entries[pattern.hessian_entries]).max(initial=0)
    if curvature:
        reach = steepest / curvature
    elif values.any():
        reach = np.median(np.abs(values[values != 0]))
    else:
        reach = 0.0
    length = nearest_power_of_two(np.array(max(violation, reach) or 1.0))
    slope = nearest_power_of_two(np.array(max(steepest, curvature * length) or 1.0))
    units[:size] *= length
    # A constraint with no slope here has only its value to be measured by.
    units[size:] = slope * np.where(has_slope, units[size:], length / one_if_zero(np.abs(model.constraints)))
    return units, float(length * slope)
