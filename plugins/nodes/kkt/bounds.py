"""Moves variables exactly onto their active bounds.

A linear solve leaves a weight of -3e-29 where the bound is zero. That is within every tolerance, but the next layer
may take its logarithm or refuse it.
"""

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.residual import bounded_variable
from karush.toolkit.jit.kernels import inner, kernel


@kernel
def snap_batch_to_bounds(points: Array, origins: Array, values: Array, jacobians: Array, active: Array) -> None:
    """`snap_to_bounds` for each sample. `jacobians` may have one row that they share."""
    for b in range(len(points)):
        snap_to_bounds(points[b], origins[b], values[b], jacobians[b % len(jacobians)], active[b])


@inner
def snap_to_bounds(u: Array, origin: Array, values: Array, jacobian: Array, active: Array) -> None:
    """Solve each `active` constraint on a single variable for it. The constraints have `values` at `origin`."""
    for j in range(len(values)):
        if active[j]:
            i = bounded_variable(jacobian[j])
            if i >= 0:
                slope = jacobian[j, i]
                # Multiplying by the slope and dividing again may round, so a bound of zero is recognised instead.
                u[i] = 0.0 if values[j] == slope * origin[i] else origin[i] - values[j] / slope
