"""A conformance check for a `Surrogate`, a differentiable bound on the 0-1 loss, for its author to call from pytest.

Its argument is the lead: how far a row's score lies on the side of the wrong decision.
"""

from typing import Any

import numpy as np

from karush.core import ops
from karush.core.backend import Backend
from karush.core.surrogate import Surrogate
from karush.testing.promises import (
    DIFFERENCE_STEP,
    fresh,
    on_every_backend,
    require,
    require_close,
    require_storable,
    require_tensors,
)

_FAR_LEAD = 1e4
"""Scores grow this large on separable rows, or where a threshold is shifted to a constant."""
_SLOPE_TOLERANCE = 1e-5


def check_surrogate(surrogate: Any, /, **options: Any) -> None:
    """Check that a surrogate bounds the 0-1 loss, stays finite, and has the right derivatives.

    Args:
        surrogate: A registered name, a class or an instance.
        **options: Arguments for its constructor.

    Example:
        >>> check_surrogate("hinge")
    """

    def check(backend: Backend) -> None:
        made = fresh("surrogate", surrogate, Surrogate, **options)
        twin = fresh("surrogate", surrogate, Surrogate, **options)
        require(repr(made) == repr(twin), "equal settings give the same repr", f"they gave {made!r} and {twin!r}")
        require_storable(made)
        _check_bound(made, backend)
        _check_derivatives(made, backend)

    on_every_backend(check)


def _check_bound(surrogate: Surrogate, backend: Backend) -> None:
    leads = np.concatenate([[-_FAR_LEAD], np.linspace(-20, 20, 401), [_FAR_LEAD]])
    penalties = ops.to_numpy(surrogate(backend.tensor(leads, "float32")))
    require(penalties.shape == leads.shape, "there is a penalty for each entry", f"the shape is {penalties.shape}")
    require(np.isfinite(penalties).all(), f"the penalty is finite in float32 for leads up to {_FAR_LEAD:g}")
    require((penalties >= 0).all(), "the penalty is never negative")
    rounding = 4 * np.finfo(np.float32).eps * penalties[1:]
    require((np.diff(penalties) >= -rounding).all(), "the penalty never falls as the lead grows")
    require(float(surrogate(np.zeros(()))) > 0, "the penalty at a lead of 0 is above 0")
    require(penalties[-1] > penalties[0], "a wrong decision costs more than a right one")


def _check_derivatives(surrogate: Surrogate, backend: Backend) -> None:
    # Random leads miss any kink.
    leads = np.random.default_rng(0).normal(0, 2, (20, 3))
    require_tensors(backend, lambda lead: [surrogate(lead)], [leads])
    differences = (surrogate(leads + DIFFERENCE_STEP) - surrogate(leads - DIFFERENCE_STEP)) / (2 * DIFFERENCE_STEP)
    for given in (leads, backend.tensor(leads)):
        slope = surrogate.slope(given)
        if slope is not None:
            require_close(slope, differences, _SLOPE_TOLERANCE, "slope is the penalty's derivative")
