"""Finds and verifies roots of a recorded residual F(x, u) = 0, with its dense Jacobian K = dF/du.

Newton's steps are damped by the natural monotonicity test, which does not depend on the units of the equations:
Deuflhard, "Newton methods for nonlinear problems". A point is judged by its backward error, and by how much K changes
over one more step. That is the quantity in Kantorovich's theorem, and it also bounds the error of the derivative.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.node import Status
from karush.toolkit.nodes.implicit import Equation, LinearSolve, vecmat
from karush.toolkit.nodes.recording import Recording

ResidualAndJacobian: TypeAlias = Callable[[Array], Sequence[Array]]
"""From u (samples, unknowns) to F (samples, unknowns) and K (samples, unknowns, unknowns)."""

MAX_DENSE_UNKNOWNS = 4096
"""One sample's K then takes 134 MB."""
ROOT_TOLERANCE = 1e-9
"""The largest backward error of a verified root."""
_FLOOR_SHARE = 1e-4
_MIN_SCALE = 0.1
"""In the backward error, each unknown counts as at least that share of the largest one, or of this size."""
_DAMPING_FACTOR = 4
"""A rejected step is shortened by this factor, and the step after an accepted one is lengthened by it."""
_CONVERGED_STEP = 1e-14
"""A step this small, relative to each unknown, is rounding."""
_SHORTEST_STEP = 1e-10
"""A search that must damp its step to this share of u is stuck."""
_SINGULAR = 1e-13
"""A smaller singular value of the equilibrated K counts as zero."""
_EXACT_DRIFT = 1e-6
"""If K changes by more over one step, the derivative has fewer digits than that, and the sample is degenerate."""
_LARGEST_DRIFT = 1e-2
"""If K changes by more, no root need be near. At a double root, or on a tail that only tends to zero, it is 0.5."""


class Roots(NamedTuple):
    """Each sample's status, backward error, point, and inverse of K (of least norm if K is singular)."""

    code: Array
    residual: Array
    value: Array
    inverse: Array


def flatten_residual(residual: Tensor | Sequence[Tensor], u: Tensor) -> Tensor:
    """A user's residual, which is an array or a list of them, as a vector with an entry for each entry of u."""
    parts = residual if isinstance(residual, list | tuple) else [residual]
    if not parts or not all(map(ops.is_tensor, parts)):
        raise InputError(f"residual must give tensors that are computed from u, but gave {residual!r}.")
    if any(ops.dtype(part) == "bool" for part in parts):
        raise InputError("residual must give numbers, not a comparison: for a == b, return a - b.")
    vector = ops.concat([ops.reshape(part, (-1,)) for part in parts])
    if vector.shape[0] != u.shape[0]:
        raise InputError(f"residual must give a number for each of the {u.shape[0]} unknowns, not {vector.shape[0]}.")
    return vector


def linearization(
    residual: Recording, shared: Sequence[bool], inputs: Sequence[Array], size: int
) -> ResidualAndJacobian:
    """For a recording of `(captured, *x, u) -> [F]`, where u and F have `size` entries. `captured` is an input."""
    return residual.on_host(_linearize, shared, inputs, [(size,), (size, size)], varying=1)


def _linearize(residual: Recording, u: Tensor, *inputs: Tensor) -> list[Tensor]:
    return list(residual.backend.linearize(lambda u: residual.run(*inputs, u)[0], u))


@lru_cache(128)
def root_equation(residual: Recording, shared: tuple[bool, ...], solve: LinearSolve) -> Equation:
    """The `Equation` of such a recording. It is kept, so that its backward pass is traced once."""

    def of_sample(u: Tensor, *inputs: Tensor) -> Tensor:
        return residual.run(*inputs, u)[0]

    of_batch = partial(residual.map_samples, of_sample, (False, *shared))
    return Equation(residual.backend, of_batch, solve).with_traced_vjp()


def find_roots(linearize: ResidualAndJacobian, start: Array, max_evaluations: int) -> Roots:
    """Damped Newton steps from `start`, for each sample until they are rounding, and then the verdict.

    Args:
        linearize: From u to the residual and its Jacobian.
        start: (samples, unknowns).
        max_evaluations: The most trial steps.

    Example:
        >>> import numpy as np
        >>> found = find_roots(lambda u: (u**2 - 2, 2 * u[..., None]), np.ones((1, 1)), max_evaluations=20)
        >>> found.value.round(6).tolist()
        [[1.414214]]
    """
    u = start.copy()
    values, jacobian = (np.array(each) for each in linearize(u))
    began_finite = _is_finite(values, jacobian)
    inverse, regular = _invert(jacobian)
    damping = np.ones(len(u))
    running = began_finite.copy()
    for _ in range(max_evaluations):
        step = -vecmat(values, inverse.mT)
        running &= (np.abs(step) > _CONVERGED_STEP * np.abs(u)).any(axis=1)
        if not running.any():
            break
        trial = np.where(running[:, None], u + damping[:, None] * step, u)
        trial_values, trial_jacobian = linearize(trial)
        next_step = vecmat(trial_values, inverse.mT)
        contracts = _longest(next_step) <= (1 - damping / 4) * _longest(step)
        # Near the root, the rounding of a large unknown would hide the progress of a small one.
        is_near = backward_error(u, values, jacobian) <= ROOT_TOLERANCE
        sizes = np.abs(u) + np.abs(step) + np.finfo(float).tiny
        contracts |= is_near & (_longest(next_step / sizes) <= _longest(step / sizes) / 2)
        accepted = running & contracts & _is_finite(trial_values, trial_jacobian)
        # There, a step that helps by neither measure has met the rounding of F.
        can_shorten = ~is_near & (damping * _longest(step) > _SHORTEST_STEP * _longest(u))
        running &= accepted | can_shorten
        damping = np.where(accepted, np.minimum(_DAMPING_FACTOR * damping, 1), damping / _DAMPING_FACTOR)
        u[accepted] = trial[accepted]
        values[accepted] = trial_values[accepted]
        jacobian[accepted] = trial_jacobian[accepted]
        inverse[accepted], regular[accepted] = _invert(jacobian[accepted])

    residual = backward_error(u, values, jacobian)
    drift = _drift(linearize, u - vecmat(values, inverse.mT), jacobian, inverse)
    converged = (residual <= ROOT_TOLERANCE) & (drift <= _LARGEST_DRIFT)
    code = np.select(
        [~began_finite, ~converged, ~regular | (drift > _EXACT_DRIFT)],
        [Status.NOT_FINITE, Status.NOT_CONVERGED, Status.DEGENERATE],
        Status.OPTIMAL,
    )
    return Roots(code, np.where(began_finite, residual, np.inf), u, inverse)


def backward_error(u: Array, values: Array, jacobian: Array) -> Array:
    """The largest |F| over the size of its terms |K| |u|. A small floor under |u| lets a root be zero."""
    floor = _FLOOR_SHARE * np.maximum(np.abs(u).max(axis=1, keepdims=True), _MIN_SCALE)
    terms = vecmat(np.abs(u) + floor, np.abs(jacobian).mT)
    errors: Array = (np.abs(values) / (terms + np.finfo(float).tiny)).max(axis=1)
    return errors


def _drift(linearize: ResidualAndJacobian, next_point: Array, jacobian: Array, inverse: Array) -> Array:
    """The size of the eigenvalues of K⁻¹ (K' - K), which no choice of units changes."""
    change = inverse @ (linearize(next_point)[1] - jacobian)
    size: Array = np.sqrt(np.abs(np.einsum("bij,bji->b", change, change)))
    return size


def _longest(vectors: Array) -> Array:
    lengths: Array = np.abs(vectors).max(axis=1)
    return lengths


def _is_finite(values: Array, jacobian: Array) -> Array:
    return np.asarray(np.isfinite(values).all(axis=1) & np.isfinite(jacobian).all(axis=(1, 2)))


def _invert(jacobian: Array) -> tuple[Array, Array]:
    """Each K's inverse or pseudo-inverse, and whether it is regular, whatever the units of its rows and columns."""
    identity = np.eye(jacobian.shape[1])
    jacobian = np.where(np.isfinite(jacobian), jacobian, 0.0)
    row_sizes = _sizes(jacobian, axis=2)
    column_sizes = _sizes(jacobian / row_sizes, axis=1)
    scaled = jacobian / row_sizes / column_sizes
    regular = np.linalg.slogdet(scaled).sign != 0
    inverse = np.linalg.inv(np.where(regular[:, None, None], scaled, identity))
    regular &= np.linalg.norm(inverse, axis=(1, 2)) * _SINGULAR < 1
    inverse /= column_sizes.mT
    if not regular.all():
        # Scaling the columns would change which solution has the least norm.
        inverse[~regular] = np.linalg.pinv((jacobian / row_sizes)[~regular], rtol=_SINGULAR)
    return inverse / row_sizes.mT, regular


def _sizes(matrices: Array, axis: int) -> Array:
    largest = np.abs(matrices).max(axis=axis, keepdims=True)
    return np.where(largest > 0, largest, 1.0)
