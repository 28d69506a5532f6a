"""A conformance check for a normalizing `Flow`, for its author to call from pytest.

A flow is a bijection z = f(x) that also gives log |det df/dx|. Its density is right only if that term is, so it is
compared with the determinant of a finite-difference Jacobian.
"""

from typing import Any

import numpy as np

from karush.core import ops
from karush.core.backend import Backend
from karush.core.flow import Flow
from karush.testing.promises import (
    CHECKED_ROWS,
    DIFFERENCE_STEP,
    ROUNDING,
    SOLVE_TOLERANCE,
    fresh,
    on_every_backend,
    require,
    require_close,
    require_storable,
    require_tensors,
)

_LOG_DET_TOLERANCE = 1e-5
"""What a Jacobian from central differences leaves of the log-determinant."""


def check_flow(flow: Any, /, **options: Any) -> None:
    """Check the inverse, the log-determinant and the derivatives, away from the initial parameters.

    Args:
        flow: A registered name, a class or an unused instance.
        **options: Arguments for its constructor. They default to `features=3`.

    Example:
        >>> check_flow("lu_linear")
    """
    on_every_backend(lambda backend: _check(fresh("flow", flow, Flow, **(options or {"features": 3})), backend))


def _check(flow: Flow, backend: Backend) -> None:
    require_storable(flow)
    random = np.random.default_rng(0)
    x = random.normal(size=(200, flow.features))
    context = random.normal(size=(200, flow.context)) if flow.context else None
    flow.build(dtype="float64", seed=0).prepare(x * 1.5 + 0.5, context)
    for parameter in flow.parameters():
        backend.assign(parameter, ops.to_numpy(parameter) + random.normal(0, 0.1, tuple(parameter.shape)))
    x = x[:CHECKED_ROWS]
    context = None if context is None else context[:CHECKED_ROWS]

    z, log_det = flow.to_latent(x, context)
    shapes = np.shape(z), np.shape(log_det)
    require(shapes == (x.shape, (len(x),)), "to_latent gives the shapes (n, features) and (n,)", f"it gave {shapes}")
    restored, inverse_log_det = flow.from_latent(z, context)
    require_close(restored, x, SOLVE_TOLERANCE, "from_latent undoes to_latent")
    steps = DIFFERENCE_STEP * np.eye(flow.features)
    differences = [flow.to_latent(x + step, context)[0] - flow.to_latent(x - step, context)[0] for step in steps]
    jacobians = np.stack(differences, axis=-1) / (2 * DIFFERENCE_STEP)
    exact = np.linalg.slogdet(jacobians)[1]
    require_close(log_det, exact, _LOG_DET_TOLERANCE, "the log-determinant is that of the Jacobian")
    require_close(
        inverse_log_det, -exact, _LOG_DET_TOLERANCE, "the log-determinant of from_latent is that of its own Jacobian"
    )
    first = flow.to_latent(x[:1], None if context is None else context[:1])[0]
    require_close(first, z[:1], ROUNDING, "a row's result depends on no other row")
    require_tensors(backend, lambda rows: flow.to_latent(rows, context), [x])
    require_tensors(backend, lambda rows: flow.from_latent(rows, context), [z])
