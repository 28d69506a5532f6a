"""The linear solves of a sparse QP's derivative.

A factor is not kept from the forward pass: for a batch, the factors would outweigh the problem many times. Each sample
keeps its active set and its units, and is factored again, which costs a tenth of what its solve did.
"""

from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.sparse.matrix import KKTPattern
from karush.plugins.nodes.kkt.sparse.system import ActiveSetSystem, Refined, get_system
from karush.plugins.nodes.kkt.verified import Factorization

_PROJECTION_PASSES = 4
"""Each leaves the share of rounding in `PIVOTED_REGULARIZATION`."""
_POWER_STEPS = 3


@attrs.define(eq=False)
class ActiveSetUnits(Factorization):
    """`units` has the shape (samples, unknowns). It equilibrates the KKT matrix, and is zero for a slack constraint."""

    units: Array

    def replace(self, samples: Array, other: Self, chosen: Array) -> None:
        self.units[samples[chosen]] = other.units[chosen]

    def to_arrays(self) -> list[Array]:
        return [self.units]


def solve_active_sets(pattern: KKTPattern, entries: Array, units: Array, right: Array) -> Array:
    """K⁻¹ `right` for each sample's active set, or the solution of least norm if K is singular.

    Each array has a row for each sample, or one that they share. `units` is that of `ActiveSetUnits`.
    """
    samples = max(len(entries), len(units), len(right))
    solutions = np.zeros((samples, pattern.unknowns))
    system = get_system(pattern)
    factored = np.empty(0)
    for sample in range(samples):
        own_units = units[sample % len(units)]
        scaled_right = right[sample % len(right)] * own_units
        if not scaled_right.any():
            continue
        if not np.isfinite(scaled_right).all():
            solutions[sample] = np.nan
            continue
        # The rows of a Jacobian arrive as copies of one sample.
        scaled = pattern.scale(entries[sample % len(entries)], own_units)
        if not np.array_equal(scaled, factored):
            system.load(scaled)
            system.factor(own_units != 0)
            factored = scaled
        solution = _solve(system, scaled_right, own_units)
        is_residue = np.abs(solution) < tol.REFINEMENT_GOAL * tol.RIGHT_SIDE_FLOOR * np.abs(scaled_right).max()
        solutions[sample] = np.where(is_residue, 0, solution * own_units)
    return solutions


def _solve(system: ActiveSetSystem, right: Array, units: Array) -> Array:
    if not system.is_pivoted:
        found = system.refine(np.zeros(len(right)), right)
        if found.error <= tol.KKT_TOLERANCE and not _is_settled(found):
            found = system.refine(found.z, right)
        if _is_settled(found):
            return found.z
        system.factor_pivoted(system.kept, tol.PIVOTED_REGULARIZATION * _norm_weights(system, units))
    if system.is_singular() is False:  # It is only ill-conditioned.
        return system.refine(np.zeros(len(right)), right).z
    return _solve_least_norm(system, right)


def _is_settled(found: Refined) -> bool:
    """Where all of u or all multipliers vanish, the error stays above rounding, and only the step shows convergence."""
    movement = np.abs(found.last_step).max() / np.abs(found.z).max()
    if found.error <= tol.STRICT_TOLERANCE:
        return bool(movement <= tol.SETTLED_STEP)
    return bool(found.error <= tol.KKT_TOLERANCE and movement <= tol.STRICT_TOLERANCE)


def _norm_weights(system: ActiveSetSystem, units: Array) -> Array:
    """Weights that make the norm of u the one in the user's units, as far as they are even."""
    size = system.pattern.variables
    weights = np.ones(len(units))
    weights[:size] = np.minimum(units[:size] / units[:size].min(), tol.MAX_UNIT_SPREAD) ** 2
    return weights


def _solve_least_norm(system: ActiveSetSystem, right: Array) -> Array:
    """The pseudo-inverse. M⁻¹ (M - K) keeps the null space of K and shrinks all else, so its powers project on it."""

    def null_part(z: Array) -> Array:
        for _ in range(_POWER_STEPS):
            z = system.solve_regularized(system.shift * z)
        return z

    for _ in range(_PROJECTION_PASSES):
        right = right - system.shift * null_part(right / system.shift)
    z = system.refine(np.zeros(len(right)), right).z
    for _ in range(_PROJECTION_PASSES):
        z = z - null_part(z)
    return z
