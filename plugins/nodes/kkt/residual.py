"""The scaled KKT residual, by which every answer is judged.

Each condition is divided by the sum of the sizes of its own terms, so the units of the objective, of a constraint
or of a variable do not matter. It is the backward error of Oettli and Prager (1964), with small floors for zeros.
"""

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.dense import add_multiple, add_sizes, largest, weigh
from karush.toolkit.jit.kernels import inlined, inner

TOLERANCE = 1e-9
GOAL = 1e-13
"""Polishing stops here."""
_FLOOR = 1e-4


@inner
def measure(
    u: Array,
    multipliers: Array,
    gradient: Array,
    values: Array,
    jacobian: Array,
    hessian: Array,
    equalities: int,
    forces: Array,
    scales: Array,
    scratch: Array,
) -> float:
    """The residual of one sample, infinite if anything is not finite.

    It leaves the size of the terms in each entry of the Lagrangian's gradient in `forces`, and those of each
    constraint in `scales`. `scratch` needs two rows.
    """
    size, floor = len(u), _FLOOR * max(largest(u, len(u)), 0.1)
    imbalance, stiffness, total = scratch[0], scratch[1], 0.0
    for i in range(size):
        weighted, stiffness[i] = weigh(hessian[i], u, size)
        imbalance[i], forces[i] = gradient[i], abs(gradient[i]) + weighted
    for j in range(len(values)):
        weighted, plain = weigh(jacobian[j], u, size)
        scales[j] = weighted + floor * plain + abs(values[j]) + 1e-300
        if multipliers[j] != 0:
            add_multiple(imbalance, multipliers[j], jacobian[j], size)
            add_sizes(forces, multipliers[j], jacobian[j], size)
    residual, strongest = 0.0, largest(forces, size)
    for i in range(size):
        forces[i] += _FLOOR * strongest + floor * stiffness[i] + 1e-300
        residual, total = max(residual, abs(imbalance[i]) / forces[i]), total + forces[i]
    for j in range(len(values)):
        broken = abs(values[j]) if j < equalities else values[j]
        residual, total = max(residual, broken / scales[j]), total + scales[j]
        if j >= equalities and multipliers[j] != 0:
            slack = -values[j] / scales[j] if multipliers[j] > 0 else 1.0
            residual = max(residual, min(slack, pull(multipliers[j], jacobian[j], forces, slack)))
    return residual if total < np.inf else np.inf


@inlined
def pull(multiplier: float, normal: Array, forces: Array, enough: float) -> float:
    """The largest share that a constraint has in any entry of the Lagrangian's gradient, or one above `enough`."""
    share = 0.0
    for i in range(len(normal)):
        share = max(share, abs(multiplier * normal[i]) / forces[i])
        if share > enough:
            break
    return share
