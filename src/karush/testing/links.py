"""The promises of a `Link`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from karush.core.arrays import Tensor
from karush.core.backend import Backend
from karush.core.link import Link
from karush.testing.promises import (
    DIFFERENCE_STEP,
    ROUNDING,
    fresh,
    on_every_backend,
    require,
    require_close,
    require_storable,
    require_tensors,
)

_SLOPE_TOLERANCE = 1e-6


def check_link(link: Any, /, means: Sequence[float] = (0.05, 0.3, 0.6, 0.9), **options: Any) -> None:
    """Check that a link's two directions invert each other, and that its slope and logarithms belong to them.

    Args:
        link: A registered name, a class or an unused instance.
        means: Increasing means inside the link's range.
        **options: The constructor's arguments.

    Example:
        >>> check_link("power", exponent=0.25)
    """
    on_every_backend(lambda backend: _check(fresh("link", link, Link, **options), means, backend))


def _check(link: Link, means: Sequence[float], backend: Backend) -> None:
    require_storable(link)
    mean = np.array(means, float)
    eta = link.to_predictor(mean)
    require_close(link.to_mean(eta), mean, ROUNDING, "to_mean is the inverse of to_predictor")
    require(abs(np.sign(np.diff(eta)).sum()) == len(eta) - 1, "the link is strictly monotone")
    step = DIFFERENCE_STEP * np.maximum(np.abs(eta), 1)
    difference = (link.to_mean(eta + step) - link.to_mean(eta - step)) / (2 * step)
    require_close(link.slope(eta, mean), difference, _SLOPE_TOLERANCE, "slope is the derivative of to_mean")
    if link.symmetric:
        require_close(link.to_mean(-eta), 1 - mean, ROUNDING, "a symmetric link gives 1 - mean at -eta")

    is_positive = mean > 0
    require_close(link.log_mean(eta[is_positive]), np.log(mean[is_positive]), ROUNDING, "log_mean is log(mean)")
    is_probability = is_positive & (mean < 1)
    complement = 1 - mean[is_probability]
    promise = "log_complement is log(1 - mean)"
    require_close(link.log_complement(eta[is_probability]), np.log(complement), ROUNDING, promise)
    probabilities = np.array(link.probabilities(eta[is_probability]))
    expected = np.array([1 - complement, complement])
    require_close(probabilities, expected, ROUNDING, "probabilities gives mean and 1 - mean")
    require_tensors(backend, partial(_formulas, link), [eta])


def _formulas(link: Link, eta: Tensor) -> list[Tensor]:
    return [link.to_mean(eta), link.log_mean(eta)]
