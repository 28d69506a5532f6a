"""The scaled KKT residual of one sample, compiled.

Each condition is divided by the sum of the sizes of its own terms, which gives the componentwise backward error of
Oettli and Prager (1964). That does not depend on the units of the objective, of a constraint or of a variable, but
it cannot tell a zero from rounding: -3e-29 breaks u >= 0 by all of its size. So there are two measures.
`kkt_residual` adds small floors to the divisors. Solvers follow it, and every answer must pass it.
`strict_residual` has no floors. An answer that fails it is refined before it is believed.
"""

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.dense import abs_dot, add_abs, add_multiple, dot, max_abs
from karush.plugins.nodes.kkt.tolerances import RESIDUAL_FLOOR, RESIDUAL_MIN_SIZE, TINY
from karush.toolkit.jit.kernels import inlined, inner


@inner
def kkt_residual(
    u: Array,
    multipliers: Array,
    gradient: Array,
    values: Array,
    jacobian: Array,
    hessian: Array,
    equalities: int,
    gradient_scales: Array,
    constraint_scales: Array,
    scratch: Array,
) -> float:
    """The worst of stationarity, feasibility and complementarity. It is infinite if anything is not finite.

    It leaves its divisors in `gradient_scales` and `constraint_scales`. `scratch` needs two rows.
    """
    size = len(u)
    lagrangian_gradient = scratch[0]
    hessian_row_sums = scratch[1]
    u_floor = RESIDUAL_FLOOR * max(max_abs(u, size), RESIDUAL_MIN_SIZE)
    for i in range(size):
        terms, hessian_row_sums[i] = abs_dot(hessian[i], u, size)
        lagrangian_gradient[i] = gradient[i]
        gradient_scales[i] = abs(gradient[i]) + terms
    for j in range(len(values)):
        terms, row_sum = abs_dot(jacobian[j], u, size)
        constraint_scales[j] = terms + u_floor * row_sum + abs(values[j]) + TINY
        if multipliers[j] != 0:
            add_multiple(lagrangian_gradient, multipliers[j], jacobian[j], size)
            add_abs(gradient_scales, multipliers[j], jacobian[j], size)

    # Where the objective is level, multipliers of zero are exact. A solver's only approach zero, so they do not count.
    has_slope = max_abs(gradient, size) > 0
    gradient_floor = RESIDUAL_FLOOR * max_abs(gradient_scales, size)
    residual = 0.0
    sum_of_scales = 0.0
    for i in range(size):
        gradient_scales[i] += gradient_floor + u_floor * hessian_row_sums[i] + TINY
        sum_of_scales += gradient_scales[i]
        if has_slope:
            residual = max(residual, abs(lagrangian_gradient[i]) / gradient_scales[i])
    for j in range(len(values)):
        violation = abs(values[j]) if j < equalities else values[j]
        residual = max(residual, violation / constraint_scales[j])
        sum_of_scales += constraint_scales[j]
        if j >= equalities and multipliers[j] != 0 and has_slope:
            # A negative multiplier is an error whatever the slack.
            slack = -values[j] / constraint_scales[j] if multipliers[j] > 0 else 1.0
            share = gradient_share(multipliers[j], jacobian[j], gradient_scales, slack)
            residual = max(residual, min(slack, share))
    return residual if sum_of_scales < np.inf else np.inf


@inlined
def gradient_share(multiplier: float, normal: Array, gradient_scales: Array, enough: float) -> float:
    """The largest share that a constraint has in any entry of the Lagrangian's gradient, or one above `enough`."""
    share = 0.0
    for i in range(len(normal)):
        share = max(share, abs(multiplier * normal[i]) / gradient_scales[i])
        if share > enough:
            break
    return share


@inner
def strict_residual(
    u: Array, multipliers: Array, gradient: Array, values: Array, jacobian: Array, hessian: Array, active: Array
) -> float:
    """The error of stationarity and of the `active` constraints, each against its own terms alone."""
    size = len(u)
    residual = 0.0
    for i in range(size):
        error = gradient[i]
        terms = abs(gradient[i]) + abs_dot(hessian[i], u, size)[0]
        for j in range(len(values)):
            if active[j]:
                error += multipliers[j] * jacobian[j, i]
                terms += abs(multipliers[j] * jacobian[j, i])
        residual = max(residual, abs(error) / (terms + TINY))
    for j in range(len(values)):
        if active[j]:
            # A bound of zero is met exactly once u is moved onto it.
            is_zero_bound = bounded_variable(jacobian[j]) >= 0 and values[j] == dot(jacobian[j], u, size)
            if not is_zero_bound:
                terms = abs(values[j]) + abs_dot(jacobian[j], u, size)[0]
                residual = max(residual, abs(values[j]) / (terms + TINY))
    return residual


@inlined
def bounded_variable(normal: Array) -> int:
    """The one variable that a constraint involves, or -1 if it involves none or several."""
    variable = -1
    for i in range(len(normal)):
        if normal[i] != 0:
            if variable >= 0:
                return -1
            variable = i
    return variable
