"""Restores what rounding the inputs to float32 took away.

Dependent rows become independent, and constraints that just meet come apart. The exact answer to such data is made of
rounding errors, so the data are moved, by no more than those errors, to where the dependence is exact.
"""

from collections.abc import Mapping
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node_solver import Expansion, NodeProblem
from karush.toolkit.nodes.implicit import times

ROUNDING = 2 * float(np.finfo(np.float32).eps)
"""The relative error of a float32 number that took a few operations to make."""


def exactly_dependent(matrices: Array) -> Array:
    """The matrices without the singular values that are rounding, whatever the units of the rows and columns."""
    if matrices.shape[1] < 2 or not matrices.size:
        return matrices
    scaled, units = np.where(np.isfinite(matrices), matrices, 0), 1.0
    for axis in (2, 1, 2):
        lengths = np.linalg.norm(scaled, axis=axis, keepdims=True) + 1e-100
        scaled, units = scaled / lengths, units * lengths
    noise = ROUNDING * np.sqrt(min(matrices.shape[1:]))
    if _positive_definite(scaled @ scaled.mT - noise**2 * np.eye(matrices.shape[1])):
        return matrices
    left, singular, right = np.linalg.svd(scaled, full_matrices=False)
    lost = (singular < noise) & (singular > 1e-14)
    cleaned: Array = matrices - left * (singular * lost)[:, None] @ right * units
    return cleaned


def exactly_singular(data: Mapping[str, Array]) -> tuple[dict[str, Array], Array]:
    """A QP without the curvatures that are rounding, nor such slopes along them, and the samples that had any."""
    hessian = np.nan_to_num((data["Q"] + data["Q"].mT) / 2, posinf=0, neginf=0)
    units = np.sqrt(np.abs(np.einsum("bii->bi", hessian)))
    units[units == 0] = 1
    curvatures, directions = np.linalg.eigh(hessian / units[:, None] / units[..., None])
    noise = ROUNDING * np.sqrt(units.shape[1])
    flat, slopes = np.abs(curvatures) < noise, times(data["q"] / units, directions)
    level = np.linalg.norm(slopes * flat, axis=1, keepdims=True) < noise * np.linalg.norm(slopes, axis=1, keepdims=True)
    directions = directions * units[..., None]
    changes = {
        "Q": data["Q"] - directions * (curvatures * flat)[:, None] @ directions.mT,
        "q": data["q"] - times(slopes * (flat & level), directions.mT),
    }
    return {**data, **changes}, flat.any(axis=1)


def _positive_definite(matrices: Array) -> bool:
    try:
        np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return False
    return True


@attrs.frozen(eq=False)
class Reconciled(NodeProblem):
    """A problem with `offsets` taken from its constraints."""

    original: NodeProblem
    offsets: Array

    @classmethod
    def near(cls, problem: NodeProblem, u: Array) -> tuple[Self, Array]:
        """Spread the conflict at u over the constraints that meet there, and say where that is within rounding."""
        local = problem.expand(u, problem.no_multipliers())
        sizes = np.abs(u) + 1e-6 * np.abs(u).max(axis=1, keepdims=True) + 1e-100
        scales = times(sizes, np.abs(local.jacobian).mT) + 1e-300
        errors = local.constraints / scales
        meeting = (errors > -ROUNDING) | (np.arange(problem.constraints) < problem.equalities)
        rows = np.nan_to_num(local.jacobian * sizes[:, None] * (meeting / scales)[..., None], posinf=0, neginf=0)
        errors = errors * meeting
        errors -= times(times(errors, np.linalg.pinv(rows, rtol=1e-11).mT), rows.mT)
        worst = np.abs(errors).max(axis=1)
        settings = problem.start, problem.lower, problem.upper, problem.constraints, problem.equalities
        return cls(*settings, problem, errors * scales), (worst > 1e-14) & (worst < 2 * ROUNDING)

    @property
    def quadratic(self) -> bool:
        return self.original.quadratic

    def take(self, samples: Array) -> Self:
        return self._narrowed(samples, original=self.original.take(samples), offsets=self.offsets[samples])

    def _expand(self, u: Array, multipliers: Array) -> Expansion:
        local = self.original.expand(u, multipliers)
        return attrs.evolve(local, constraints=local.constraints - self.offsets)
