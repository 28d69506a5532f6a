"""The units in which a KKT matrix [[H, Jᵀ], [J, 0]] has entries of about one, so that a threshold means something.

Ruiz's iteration (2001) alone is not enough, because it has many fixed points. Begun from the user's units, it can leave
most of H tiny beside J, and real curvature then passes for none. So it begins from units that H and J themselves
define, which move with the units of a variable, a constraint or the objective.

Arrays have a leading axis of samples, which may be 1 for a matrix that they share.
"""

from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.tolerances import NEGLIGIBLE, TINY

_COLUMN_FIT_SWEEPS = 4
_RUIZ_SWEEPS = 8
"""Each takes the square root of the imbalance that is left."""


class Scaling(NamedTuple):
    """The scaled problem has the variables u / `variables` and the constraints c * `constraints`."""

    variables: Array
    constraints: Array

    @property
    def unknowns(self) -> Array:
        """The units of u and then of the multipliers."""
        return np.concatenate([self.variables, self.constraints], axis=-1)

    def scale_hessian(self, hessian: Array) -> Array:
        scaled: Array = hessian * self.variables[..., None, :] * self.variables[..., None]
        return scaled

    def scale_jacobian(self, jacobian: Array) -> Array:
        scaled: Array = jacobian * self.variables[..., None, :] * self.constraints[..., None]
        return scaled


def equilibrate(hessian: Array, jacobian: Array) -> Scaling:
    """Units in which the largest entry of each row of the KKT matrix is about one. Pass only the active rows of J."""
    hessian = np.abs(hessian)
    jacobian = np.abs(jacobian)
    samples = max(len(hessian), len(jacobian))
    variables = np.broadcast_to(variable_units(hessian, jacobian), (samples, hessian.shape[1]))
    curvature = (hessian * variables[:, None] * variables[..., None]).max(axis=(1, 2))
    variables = variables / np.sqrt(one_if_zero(curvature))[:, None]
    scaling = Scaling(variables, 1 / one_if_zero((jacobian * variables[:, None]).max(axis=2)))
    for _ in range(_RUIZ_SWEEPS):
        rows = scaling.scale_jacobian(jacobian)
        column_sizes = np.maximum(scaling.scale_hessian(hessian).max(axis=2), rows.max(axis=1, initial=0))
        row_sizes = rows.max(axis=2)
        if all(((sizes == 0) | ((sizes > 0.5) & (sizes < 2))).all() for sizes in (column_sizes, row_sizes)):
            break
        scaling = Scaling(
            scaling.variables / np.sqrt(one_if_zero(column_sizes)),
            scaling.constraints / np.sqrt(one_if_zero(row_sizes)),
        )
    return scaling


def variable_units(hessian: Array, jacobian: Array) -> Array:
    """Units that give H a unit diagonal, as Jacobi's do. A variable with no curvature gets its unit from J."""
    root_curvatures = np.sqrt(np.abs(np.einsum("bii->bi", hessian)))
    curved = root_curvatures > NEGLIGIBLE
    by_curvature = 1 / one_if_zero(root_curvatures)
    if curved.all():
        return by_curvature
    by_constraints = units_from_constraints(jacobian)
    # J fixes only the ratios of the units. Their level is set to agree with the curved variables' on average.
    log_ratios = np.where(curved, np.log(by_curvature / by_constraints), 0)
    level = np.exp(log_ratios.sum(axis=1) / np.maximum(curved.sum(axis=1), 1))
    return np.where(curved, by_curvature, by_constraints * level[:, None])


def units_from_constraints(jacobian: Array) -> Array:
    """1 / c, for the factors c in a fit of |J[j, i]| by r[j] c[i]. A bound on one variable says nothing about them."""
    couples_variables = np.count_nonzero(jacobian, axis=2, keepdims=True) > 1
    entries = np.where(couples_variables, np.abs(jacobian), 0)
    counts = np.count_nonzero(entries, axis=1)
    sizes = np.ones(counts.shape)
    for _ in range(_COLUMN_FIT_SWEEPS):
        row_sizes = (entries / sizes[:, None]).max(axis=2, keepdims=True)
        sizes = one_if_zero((entries / (row_sizes + TINY)).sum(axis=1) / np.maximum(counts, 1))
    return 1 / sizes


def nearest_power_of_two(units: Array) -> Array:
    """Units by which scaling is exact, so that a bound that holds exactly in them does so in the user's too."""
    powers: Array = np.exp2(np.round(np.nan_to_num(np.log2(units), posinf=0, neginf=0)))
    return powers


def one_if_zero(sizes: Array) -> Array:
    """Sizes that are safe to divide by. NaN becomes one too, as does a number whose reciprocal could overflow."""
    return np.where(sizes > TINY, sizes, 1.0)
