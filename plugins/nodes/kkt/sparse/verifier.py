"""Judges attempts at a batch of sparse QPs, in units that are found once for the matrices that the batch shares."""

from collections.abc import Iterator
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.core.node_solver import Attempt, SparseProblem, take_rows
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.fallback import Verifier
from karush.plugins.nodes.kkt.sparse.adjoint import ActiveSetUnits
from karush.plugins.nodes.kkt.sparse.certificates import Solve, find_cause, look_for_ray
from karush.plugins.nodes.kkt.sparse.curvature import has_minimum_on, is_convex, rests_on_rounding
from karush.plugins.nodes.kkt.sparse.matrix import KKTPattern, analyze, balance_linear_program, equilibrate
from karush.plugins.nodes.kkt.sparse.polish import Polished, Polisher, guess_active
from karush.plugins.nodes.kkt.sparse.system import ActiveSetSystem, get_system
from karush.plugins.nodes.kkt.verified import AnyVerified, Verified

_MAX_POLISH_STEPS = 30
_MAX_WARM_STEPS = 8
"""Beyond about this many factorisations, the interior-point method would have been as fast."""
_FARTHEST_LIMIT = 1e200
"""Stands for an infinite limit, so that no product with it is NaN."""


@attrs.frozen(eq=False)
class SparseVerifier(Verifier[SparseProblem]):
    """`problem` and the points of its answers are in equilibrated units.

    Attributes:
        pattern: That of the KKT matrix.
        entries: Its entries.
        units: (samples, unknowns): a point times these is in the user's units.
        rounding: As for `Polisher`.
        curvature_noise: A smaller negative curvature is rounding in Q.
        solve_other: Solves the problems that explain a failure, or is None if none is to be explained.
    """

    pattern: KKTPattern
    entries: Array
    units: Array
    rounding: float
    curvature_noise: float
    solve_other: Solve | None

    @classmethod
    def of(cls, given: SparseProblem, rounding: float, curvature_noise: float, solve_other: Solve | None) -> Self:
        """The data must be finite, but for limits that turn a row off."""
        pattern = analyze(given.hessian_pattern, given.jacobian_pattern)
        size = pattern.variables
        entries = pattern.assemble(given.hessian, given.jacobian)
        units = equilibrate(pattern, entries)
        entries = pattern.scale(entries, units)
        hessian = entries[:, pattern.hessian_entries]
        units = np.broadcast_to(units, (len(given.linear), pattern.unknowns)).copy()
        is_linear = ~hessian.any(axis=1)
        if is_linear.any():
            balance = balance_linear_program(given.linear * units[:, :size], given.limits * units[:, size:])
            units[:, :size] *= np.where(is_linear, balance, 1)[:, None]
            units[:, size:] /= np.where(is_linear, balance, 1)[:, None]
        problem = attrs.evolve(
            given,
            hessian_pattern=pattern.hessian,
            hessian=hessian,
            linear=given.linear * units[:, :size],
            jacobian_pattern=pattern.jacobian,
            jacobian=entries[:, pattern.jacobian_entries],
            limits=given.limits * units[:, size:],
        )
        return cls(problem, pattern, entries, units, rounding, curvature_noise, solve_other)

    @property
    def shape(self) -> tuple[int, int, int]:
        samples, variables = self.problem.linear.shape
        return samples, variables, self.problem.limits.shape[1]

    def take(self, samples: Array) -> Self:
        entries = take_rows(self.entries, samples)
        return attrs.evolve(self, problem=self.problem.take(samples), entries=entries, units=self.units[samples])

    def verify(self, attempt: Attempt) -> Verified[ActiveSetUnits]:
        multipliers = np.zeros(self.problem.limits.shape) if attempt.multipliers is None else attempt.multipliers
        found = self.make_unsolved(np.concatenate([attempt.value, multipliers], axis=1))
        if attempt.causes is not None:
            self._explain(found, attempt.causes != Status.NOT_CONVERGED)
        self._polish(found, _MAX_POLISH_STEPS)
        return found

    def solve_from(self, start: Array) -> Verified[ActiveSetUnits]:
        """A warm start, from points in the user's units: u alone, or with the multipliers."""
        points = np.zeros(self.units.shape)
        points[:, : start.shape[1]] = start
        found = self.make_unsolved(points / self.units)
        self._polish(found, _MAX_WARM_STEPS)
        return found

    def make_unsolved(self, points: Array) -> Verified[ActiveSetUnits]:
        samples = len(points)
        code = np.full(samples, Status.NOT_CONVERGED.value)
        nowhere = ActiveSetUnits(np.zeros(points.shape))
        return Verified(code, np.full(samples, np.inf), np.full(samples, np.nan), points, nowhere)

    def worth_retrying(self, found: AnyVerified) -> Array:
        unexplained: Array = found.code == Status.NOT_CONVERGED.value
        return unexplained

    def diagnose(self, found: AnyVerified) -> None:
        self._explain(found, self.worth_retrying(found))

    def _explain(self, found: AnyVerified, chosen: Array) -> None:
        if self.solve_other is not None:
            for sample in np.flatnonzero(chosen):
                one = self.problem.take(np.array([sample]))
                found.code[sample] = find_cause(one, self.rounding, self.curvature_noise, self.solve_other)

    def _load_each(self, samples: Array) -> Iterator[tuple[int, ActiveSetSystem, bool]]:
        """Each sample, with the system that holds its matrix, and whether it is convex."""
        system = get_system(self.pattern)
        for count, sample in enumerate(samples):
            if len(self.entries) > 1 or not count:
                system.load(self.entries[sample % len(self.entries)])
                convex = is_convex(system, self.problem.equalities, self.curvature_noise)
            yield sample, system, convex

    def _polish(self, found: Verified[ActiveSetUnits], max_steps: int) -> None:
        """Replace each unsolved point by the answer that it leads to."""
        problem = self.problem
        size = self.pattern.variables
        right = np.concatenate([-problem.linear, np.minimum(problem.limits, _FARTHEST_LIMIT)], axis=1)
        is_inequality = np.arange(self.pattern.unknowns) >= size + problem.equalities
        (samples,) = (self.worth_retrying(found) & np.isfinite(found.point).all(axis=1)).nonzero()
        for sample, system, convex in self._load_each(samples):
            start = found.point[sample]
            kept = ~is_inequality | guess_active(system, start, right[sample])
            if self.rounding > tol.KKT_TOLERANCE:
                # Rows that are dependent but for rounding hold u only with huge multipliers, which this takes away.
                start = start.copy()
                start[size : size + problem.equalities] = 0
            polisher = Polisher(system, right[sample], is_inequality, self.rounding, problem.deadline)
            answer = polisher.run(start, kept, max_steps)
            if answer is not None:
                found.code[sample] = _judge(system, answer, convex, self.curvature_noise)
                found.point[sample] = answer.z
                found.residual[sample] = answer.residual
                found.objective[sample] = answer.objective
                found.factorization.units[sample] = np.where(answer.kept, self.units[sample], 0)
                if convex and self._may_hide_ray(answer):
                    cause = look_for_ray(problem.take(np.array([sample])), self.curvature_noise)
                    found.code[sample] = cause or found.code[sample]
        self._snap_to_bounds(found)

    def _may_hide_ray(self, answer: Polished) -> bool:
        """Whether a slope could be lost in the rounding of the gradient, or be balanced by the rounding of Q alone."""
        if answer.is_singular and answer.slope_error > tol.MIN_RAY_SLOPE:
            return True
        is_rounded = self.curvature_noise > tol.FLAT_CURVATURE
        return is_rounded and answer.relative_curvature < np.sqrt(self.curvature_noise)

    def _snap_to_bounds(self, found: Verified[ActiveSetUnits]) -> None:
        """Solve each active constraint on a single variable for it. The units are powers of two, so this is exact."""
        problem = self.problem
        size = self.pattern.variables
        counts = self.pattern.reduce_rows(np.add, np.abs(np.sign(self.entries)))[:, size:]
        rows = problem.jacobian_pattern.rows
        (entries,) = (counts == 1).any(axis=0)[rows].nonzero()
        rows = rows[entries]
        slopes = np.broadcast_to(problem.jacobian[:, entries], (len(found.code), len(entries)))
        is_active = found.factorization.units[:, size + rows] != 0
        samples, places = (is_active & (counts[:, rows] == 1) & (slopes != 0)).nonzero()
        variables = problem.jacobian_pattern.columns[entries[places]]
        # Adding zero turns -0.0 into 0.0.
        found.point[samples, variables] = problem.limits[samples, rows[places]] / slopes[samples, places] + 0.0


def _judge(system: ActiveSetSystem, answer: Polished, convex: bool, curvature_noise: float) -> Status:
    if not convex:
        return Status.LOCAL_MINIMUM if has_minimum_on(system, answer.kept & ~answer.weak) else Status.NOT_A_MINIMUM
    if answer.is_singular or answer.weak.any():
        return Status.DEGENERATE
    is_rounded = curvature_noise > tol.FLAT_CURVATURE
    if is_rounded and rests_on_rounding(system, answer.kept, curvature_noise):
        return Status.DEGENERATE
    return Status.OPTIMAL
