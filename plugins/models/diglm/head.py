"""The GLM's side of a DIGLM: from latent codes to a label's likelihood."""

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.glm import GLM
from karush.core.module import Module
from karush.plugins.flows.bijectors.conditioner import Conditioner
from karush.plugins.flows.bijectors.standardise import set_buffer
from karush.plugins.flows.tabular.table_model import Encoding
from karush.plugins.glm import generic
from karush.toolkit.data.inputs import is_unlabelled

_RATE = 20.0
_EMBEDDING = (64,)


class Head(Module):
    """eta = origin + unit (z b + c + e), where `origin` and `unit` come from the labels.

    Discrete columns have no latent code. In a table that has some, e is a small network of the row, through
    which they interact with each other and with the numeric columns. Otherwise it is absent.
    """

    def __init__(self, features: int, numeric: int, beside: int, outputs: int | None) -> None:
        self.shape = features, numeric, beside, outputs
        width = outputs or 1
        # b is stored divided by this, so that one learning rate moves it faster than the flow. Where the density
        # has little weight, jittery coefficients would make the flow squash z, so wide tables get less.
        self._rate = _RATE * min(1, 2 / features) / (4 if beside else 1)
        # From zero, the flow would get no signal from the labels, and a pattern such as XOR would never be found.
        self.add_parameter("coefficients", lambda random: _unit_columns(random.normal(size=(numeric, width))) / _RATE)
        self.add_parameter("intercept", np.zeros(width))
        self.add_buffer("origin", np.zeros(width))
        self.add_buffer("unit", np.ones(width))
        self.add_buffer("some_label", np.ones(()))
        self.embedding = Conditioner(beside, width, _EMBEDDING) if beside else None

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
        steps = ops.linear(z, self.read("coefficients", z), self.read("intercept", z)) * self._rate
        steps = steps + self.embedding(latent.beside) if self.embedding else steps
        eta = ops.asarray(steps, like) * self.read("unit", like) + self.read("origin", like)
        eta = eta if self.shape[-1] else eta[:, 0]
        return eta if offset is None else eta + ops.asarray(offset, eta)

    def prior(self, like: Tensor) -> Tensor:
        """A heavy-tailed penalty on the coefficients: a ridge while they are small, but clean data can be sharp."""
        count = max(self.shape[1], 1)
        return (
            count / 2 * ops.sum(ops.log1p(ops.sum(ops.square(self.read("coefficients", like) * self._rate), 0) / count))
        )

    def log_likelihood(self, family: GLM, eta: Tensor, y: Tensor) -> Tensor:
        """0 for an unlabelled row. Its NaN is replaced first, or it would reach the gradient."""
        y = ops.asarray(y, eta)
        known = family.log_likelihood(eta, ops.where(ops.isnan(y), self.read("some_label", y), y))
        return ops.where(is_unlabelled(y), ops.zeros_like(known), known)


def _unit_columns(matrix: Array) -> Array:
    return matrix / np.linalg.norm(matrix, axis=0)  # type: ignore[no-any-return]
