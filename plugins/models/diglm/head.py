"""The GLM's side of a DIGLM: from latent codes to a label's likelihood."""

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.glm import GLM
from karush.core.module import Module
from karush.plugins.flows.conditioner import Conditioner
from karush.plugins.flows.standardise import set_buffer
from karush.plugins.flows.table_model import Encoding
from karush.plugins.glm import generic
from karush.plugins.models.inputs import is_unlabelled

_RATE = 20.0
"""The coefficients are stored divided by this, so that one learning rate moves them faster than the flow."""
_EMBEDDING = (64,)


class Head(Module):
    """eta = origin + unit (z b + c + e(discrete columns)), where `origin` and `unit` come from the labels.

    e is a small network, which lets discrete columns interact without bending the density.
    """

    def __init__(self, numeric: int, levels: int, outputs: int | None) -> None:
        self.shape = numeric, levels, outputs
        width = outputs or 1
        # From zero, the flow would get no signal from the labels, and a pattern such as XOR would never be found.
        self.add_parameter("coefficients", lambda random: _unit_columns(random.normal(size=(numeric, width))) / _RATE)
        self.add_parameter("intercept", np.zeros(width))
        self.add_buffer("origin", np.zeros(width))
        self.add_buffer("unit", np.ones(width))
        self.add_buffer("some_label", np.ones(()))
        self.embedding = Conditioner(levels, width, _EMBEDDING) if levels else None

    def prepare(self, family: GLM, y: Array, offset: Array | None, weights: Array) -> None:
        """Scale the predictor to the labelled rows, and start the family at its best for a constant one."""
        known = 0.0 if offset is None else offset
        rough = generic.start(family, y) - known
        origin, spread = np.average(rough, 0, weights), rough.std(0)
        set_buffer(self, "origin", np.reshape(origin, -1))
        set_buffer(self, "unit", np.reshape(np.where(spread > 0, 2 * spread, 1.0), -1))
        set_buffer(self, "some_label", np.array(y.flat[0]))
        family.load_state(generic.fit_parameters(family, np.zeros_like(rough) + origin + known, y, weights))

    def __call__(self, latent: Encoding, offset: Tensor, like: Tensor) -> Tensor:
        """The linear predictor, in the dtype of `like`."""
        z = latent.z
        steps = ops.linear(z, self.read("coefficients", z), self.read("intercept", z)) * _RATE
        steps = steps + self.embedding(latent.given) if self.embedding else steps
        eta = ops.asarray(steps, like) * self.read("unit", like) + self.read("origin", like)
        eta = eta if self.shape[-1] else eta[:, 0]
        return eta if offset is None else eta + ops.asarray(offset, eta)

    def log_likelihood(self, family: GLM, eta: Tensor, y: Tensor) -> Tensor:
        """0 for an unlabelled row. Its NaN is replaced first, or it would reach the gradient."""
        y = ops.asarray(y, eta)
        known = family.log_likelihood(eta, ops.where(ops.isnan(y), self.read("some_label", y), y))
        return ops.where(is_unlabelled(y), ops.zeros_like(known), known)


def _unit_columns(matrix: Array) -> Array:
    return matrix / np.linalg.norm(matrix, axis=0)  # type: ignore[no-any-return]
