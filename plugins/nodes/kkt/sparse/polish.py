"""Takes one sample from a point near its answer to the answer itself, by primal-dual active-set steps.

Each step solves the KKT equations of a guessed active set, adds the constraints that the result breaks, and drops those
with a negative multiplier: Hintermüller, Ito and Kunisch (2002). After an interior-point method one step is usual, and
after a warm start a few. Such steps can cycle, so later ones stop at the first constraints that change, as a parametric
active-set method does. Everything here is in equilibrated units.
"""

import time
from typing import NamedTuple

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.sparse.system import ActiveSetSystem, Refined

_FULL_STEPS = 8
_NEARLY_FIRST = 10.0
"""Constraints that change within this many times the step to the first one change together with it."""
_REGULARIZATIONS = (tol.PIVOTED_REGULARIZATION, tol.NEGLIGIBLE)
"""For the LU factorisations that follow if refinement stalls. The last is for a regular but ill-conditioned matrix."""


class Polished(NamedTuple):
    """A point that meets the KKT conditions."""

    z: Array
    kept: Array
    """The variables, and the constraints that hold with equality."""
    weak: Array
    """Those of the constraints whose multiplier is zero."""
    is_singular: bool
    residual: float
    objective: float
    slope_error: float
    """The largest slope that could hide in the Lagrangian's gradient, as a share of the largest entry of q."""
    relative_curvature: float
    """uᵀQ u as a share of the sum of the sizes of its terms."""


@attrs.define(eq=False)
class Polisher:
    """For the sample whose matrix `system` has loaded.

    Attributes:
        right: -q and then the limits, all finite.
        is_inequality: For each unknown.
        rounding: By what share of their terms dependent constraints may conflict, and still count as meeting.
        deadline: As in `SparseProblem`.
    """

    system: ActiveSetSystem
    right: Array
    is_inequality: Array
    rounding: float
    deadline: float

    def run(self, start: Array, kept: Array, max_steps: int) -> Polished | None:
        """The answer, or None if that many steps from the point `start` and the active set `kept` did not find it."""
        system = self.system
        regularizations = iter(_REGULARIZATIONS)
        regularization = None
        nearly_right = None
        for step in range(max_steps):
            if time.monotonic() >= self.deadline:
                break
            if regularization is None:
                system.factor(kept)
            else:
                system.factor_pivoted(kept, regularization)
            found = system.refine(start, self.right)
            is_solved = found.error <= tol.STRICT_TOLERANCE
            margins = self._margins(found)
            wrong = margins < -tol.KKT_TOLERANCE
            if wrong.any() and np.isfinite(found.error):
                if is_solved and step < _FULL_STEPS:
                    start = found.z
                else:
                    start, wrong = self._advance(start, found, wrong)
                kept = kept ^ wrong
                continue
            if is_solved or (found.error <= self.rounding and system.is_singular()):
                doubtful = margins < tol.KKT_TOLERANCE
                wrong, weak = self._resolve(found, doubtful) if doubtful.any() else (doubtful, doubtful)
                if self._closes_gap(found):
                    nearly_right = self._finish(found, margins, weak | wrong)
                    if not wrong.any():
                        break
                if wrong.any():
                    start = found.z
                    kept = kept ^ wrong
                    continue
            regularization = next(regularizations, None)
            if regularization is None:
                break
        return nearly_right

    def _margins(self, found: Refined) -> Array:
        """Each active inequality's share in the gradient, and each other's relative slack. None may be negative."""
        size = self.system.pattern.variables
        inverse_scales = 1 / found.scales
        slacks = -found.values * inverse_scales
        inverse_scales[size:] = 0
        shares = found.z * (self.system.magnitudes @ inverse_scales)
        return np.where(self.is_inequality, np.where(self.system.kept, shares, slacks), np.inf)

    def _advance(self, start: Array, found: Refined, wrong: Array) -> tuple[Array, Array]:
        """The point on the way to `found` at which the first of the `wrong` constraints change, and their mask."""
        kept = self.system.kept
        start = np.where(kept, start, 0)
        before = np.where(kept, start, self.right - self.system.matrix @ start).clip(0)
        after = np.where(kept, found.z, -found.values)
        lengths = np.where(wrong, before / (before - after), np.inf)
        shortest = lengths.min()
        return start + shortest * (found.z - start), lengths <= _NEARLY_FIRST * shortest

    def _resolve(self, found: Refined, doubtful: Array) -> tuple[Array, Array]:
        """Of the slacks and multipliers that are tiny beside the largest terms: the negative ones, and the zeros."""
        system = self.system
        # The floors let refinement stop before the tiny entries were accurate.
        found = system.refine(found.z, self.right)
        bounds = system.bound_errors(found, self.right)
        amounts = np.where(system.kept, found.z, -found.values)
        reach = np.where(system.kept, bounds, system.magnitudes @ bounds + np.abs(self.right))
        last_change = np.where(system.kept, np.abs(found.last_step), system.magnitudes @ np.abs(found.last_step))
        noise = tol.RESOLUTION * reach + last_change + tol.NEGLIGIBLE
        return doubtful & (amounts < -noise), doubtful & (np.abs(amounts) <= noise)

    def _closes_gap(self, found: Refined) -> bool:
        """Whether the errors in the equations are small beside the objective too."""
        size = self.system.pattern.variables
        sizes = np.abs(found.z)
        errors = np.abs(found.values)
        errors[size:] -= (self.rounding - tol.KKT_TOLERANCE) * found.scales[size:]
        gap = sizes @ (errors - tol.FLOAT64_ROUNDING * found.scales).clip(0)
        terms = sizes[:size] @ (np.abs(self.right[:size]) + np.abs(self._curvature_terms(found.z)))
        return bool(gap <= tol.GAP_TOLERANCE * terms + tol.NEGLIGIBLE) or not terms

    def _curvature_terms(self, z: Array) -> Array:
        """Q u."""
        size = self.system.pattern.variables
        variables_alone = z.copy()
        variables_alone[size:] = 0
        product: Array = (self.system.matrix @ variables_alone)[:size]
        return product

    def _finish(self, found: Refined, margins: Array, weak: Array) -> Polished:
        system = self.system
        size = system.pattern.variables
        kept = system.kept
        is_singular = system.is_singular()
        if is_singular is None and not system.is_pivoted and not weak.any():
            system.factor_pivoted(kept)
            is_singular = system.is_singular()
        z = np.where(weak, 0, found.z)
        u = z[:size]
        minus_q = self.right[:size]
        slope_errors = np.abs(found.values[:size]) + tol.REFINEMENT_GOAL * found.scales[:size]
        curvature = u @ self._curvature_terms(z)
        sizes = np.abs(z)
        sizes[size:] = 0
        curvature_sizes = sizes @ (system.magnitudes @ sizes)
        return Polished(
            z,
            kept | weak,
            weak,
            is_singular=is_singular is not False,
            residual=max(found.error, -margins.min()),
            objective=curvature / 2 - u @ minus_q,
            relative_curvature=curvature / curvature_sizes if curvature_sizes else 1.0,
            slope_error=slope_errors.max() / (np.abs(minus_q).max() or np.inf),
        )


def guess_active(system: ActiveSetSystem, z: Array, right: Array) -> Array:
    """The constraints whose multiplier is larger than their slack, each beside the terms of its own equation."""
    size = system.pattern.variables
    sizes = np.abs(z)
    scales = system.magnitudes @ sizes + np.abs(right)
    scales[size:] += tol.RESIDUAL_FLOOR * sizes[:size].max()
    slacks = right - system.matrix @ z
    is_tight: Array = slacks <= tol.FLOAT32_ROUNDING * scales
    if not z[size:].any():
        return is_tight
    ratio = (sizes[:size].max() + tol.NEGLIGIBLE) / (scales[:size].max() + tol.NEGLIGIBLE)
    outweighs_slack: Array = z * ratio > slacks
    return outweighs_slack
