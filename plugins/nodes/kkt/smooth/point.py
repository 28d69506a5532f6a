"""A batch of points with their KKT residuals, and the role of each constraint there.

The terms are those of Nocedal and Wright (2006), definition 12.5 and after: an active constraint is strongly active if
its multiplier is positive, and weakly active if that is zero. An equality counts as strongly active.
"""

from typing import NamedTuple, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node_solver import Expansion, NodeProblem
from karush.plugins.nodes.kkt.residual import gradient_share, kkt_residual, strict_residual
from karush.plugins.nodes.kkt.tolerances import KKT_TOLERANCE
from karush.toolkit.jit.kernels import inner, kernel, run_on_all_cores

INACTIVE = 0
WEAKLY_ACTIVE = 1
STRONGLY_ACTIVE = 2


class Derivatives(NamedTuple):
    """An `Expansion` as kernels take it. A matrix may have one row that all samples share."""

    gradient: Array
    constraints: Array
    jacobian: Array
    hessian: Array

    @classmethod
    def of(cls, local: Expansion) -> Self:
        return cls(local.gradient, local.constraints, local.jacobian, local.hessian)


class _Measures(NamedTuple):
    residual: Array
    strict_residual: Array
    gradient_scales: Array
    roles: Array


@attrs.frozen(eq=False)
class KKTPoint:
    """Every array has a row for each sample.

    Attributes:
        local: The problem's expansion at `u` and `multipliers`.
        residual: See `kkt_residual`.
        strict_residual: See `strict_residual`. Like `roles`, it is filled in only where `residual` is within tolerance.
        gradient_scales: The size of the terms in each entry of the Lagrangian's gradient.
        roles: `INACTIVE`, `WEAKLY_ACTIVE` or `STRONGLY_ACTIVE`, for each constraint.
    """

    u: Array
    multipliers: Array
    local: Expansion
    residual: Array
    strict_residual: Array
    gradient_scales: Array
    roles: Array

    @classmethod
    def measure(cls, problem: NodeProblem, u: Array, multipliers: Array) -> Self:
        local = problem.expand(u, multipliers)
        samples, size = u.shape
        rows = problem.constraints
        roles = np.full((samples, rows), INACTIVE, np.int8)
        measures = _Measures(np.empty(samples), np.full(samples, np.inf), np.empty((samples, size)), roles)
        arguments = u, multipliers, Derivatives.of(local), problem.equalities, measures
        run_on_all_cores(_measure_range, samples, size * (size + rows), *arguments, scratch=[rows, (2, size)])
        return cls(u, multipliers, local, *measures)

    @property
    def active(self) -> Array:
        active: Array = self.roles != INACTIVE
        return active

    def take(self, samples: Array) -> "KKTPoint":
        return KKTPoint(
            self.u[samples],
            self.multipliers[samples],
            self.local.take(samples),
            self.residual[samples],
            self.strict_residual[samples],
            self.gradient_scales[samples],
            self.roles[samples],
        )


@kernel
def _measure_range(
    first: int,
    last: int,
    u: Array,
    multipliers: Array,
    local: Derivatives,
    equalities: int,
    out: _Measures,
    constraint_scales: Array,
    scratch: Array,
) -> None:
    for b in range(first, last):
        values = local.constraints[b]
        jacobian = local.jacobian[b % len(local.jacobian)]
        hessian = local.hessian[b % len(local.hessian)]
        point = u[b], multipliers[b], local.gradient[b], values, jacobian, hessian
        scales = out.gradient_scales[b], constraint_scales
        out.residual[b] = kkt_residual(*point, equalities, *scales, scratch)
        if out.residual[b] <= KKT_TOLERANCE:
            assign_roles(multipliers[b], values, jacobian, equalities, *scales, out.roles[b])
            out.strict_residual[b] = strict_residual(*point, out.roles[b])


@inner
def assign_roles(
    multipliers: Array,
    values: Array,
    jacobian: Array,
    equalities: int,
    gradient_scales: Array,
    constraint_scales: Array,
    roles: Array,
) -> None:
    """Fill in one sample's `roles`, from the scales that `kkt_residual` left."""
    for j in range(len(values)):
        if j < equalities:
            roles[j] = STRONGLY_ACTIVE
        elif -values[j] > KKT_TOLERANCE * constraint_scales[j]:
            roles[j] = INACTIVE
        elif gradient_share(multipliers[j], jacobian[j], gradient_scales, KKT_TOLERANCE) > KKT_TOLERANCE:
            roles[j] = STRONGLY_ACTIVE
        else:
            roles[j] = WEAKLY_ACTIVE
