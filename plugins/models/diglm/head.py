"""The GLM's side of a DIGLM: from latent codes to the linear predictor and a label's likelihood."""

from functools import partial
from typing import NamedTuple

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.glm import GLM
from karush.core.module import Module
from karush.plugins.flows.bijectors.base import set_buffer
from karush.plugins.flows.bijectors.conditioner import Conditioner
from karush.plugins.flows.tabular import LatentRows
from karush.toolkit.data import Dataset, is_unlabelled
from karush.toolkit.families import fit_family_parameters, initial_predictor, with_neutral_shape

_COEFFICIENT_SCALE = 20.0
"""The coefficients are stored divided by up to this, so that one learning rate moves them faster than the flow."""
_EMBEDDING_HIDDEN = (64,)


class HeadShape(NamedTuple):
    features: int
    latent: int
    """The width of the latent code: one for each numeric column."""
    embedding_inputs: int
    outputs: int | None
    is_distributional: bool


class GLMHead(Module):
    """eta = origin + unit (z b + c + e), where `origin` and `unit` come from the labels.

    Discrete columns have no latent code. In a table that has some, e is a small network of the row, through
    which they interact with each other and with the numeric columns. Otherwise it is absent.
    """

    def __init__(self, shape: HeadShape) -> None:
        self.shape = shape
        width = shape.outputs or 1
        # Where the density has little weight, noisy coefficients would make the flow squash z. So wide tables get less.
        self._scale = _COEFFICIENT_SCALE * min(1, 2 / shape.features)
        if shape.embedding_inputs:
            self._scale /= 4
        self.add_parameter("coefficients", partial(_initial_coefficients, (shape.latent, width)))
        self.add_parameter("intercept", np.zeros(width))
        self.add_buffer("origin", np.zeros(width))
        self.add_buffer("unit", np.ones(width))
        self.add_buffer("some_label", np.ones(()))
        self.embedding = None
        if shape.embedding_inputs:
            self.embedding = Conditioner(shape.embedding_inputs, width, _EMBEDDING_HIDDEN)

    def prepare(self, family: GLM, labelled: Dataset) -> None:
        """Scale the predictor to the `labelled` rows, and start the family at its best for a constant one."""
        y = labelled.y
        weights = labelled.total_weights
        offset = 0.0 if labelled.offset is None else with_neutral_shape(family, labelled.offset)
        rough = initial_predictor(family, y) - offset
        origin = np.average(rough, 0, weights)
        spread = rough.std(0)
        set_buffer(self, "origin", np.reshape(origin, -1))
        set_buffer(self, "unit", np.reshape(np.where(spread > 0, 2 * spread, 1.0), -1))
        set_buffer(self, "some_label", placeholder_label(family, y.flat[0]))
        family.load_state(fit_family_parameters(family, np.zeros_like(rough) + origin + offset, y, weights))

    def __call__(self, latent: LatentRows, offset: Tensor, like: Tensor) -> Tensor:
        """The linear predictor, (n,) or (n, outputs), in the dtype of `like`."""
        z = latent.z
        standard = ops.linear(z, self.read("coefficients", z), self.read("intercept", z)) * self._scale
        if self.embedding:
            standard = standard + self.embedding(latent.inputs)
        eta = ops.asarray(standard, like) * self.read("unit", like) + self.read("origin", like)
        if not self.shape.outputs:
            eta = eta[:, 0]
        if offset is None:
            return eta
        offset = ops.asarray(offset, eta)
        return eta + (_in_first_column(offset, self.shape.outputs) if self.shape.is_distributional else offset)

    def prior(self, like: Tensor) -> Tensor:
        """A heavy-tailed penalty on the coefficients: a ridge while they are small, but clean data can be sharp."""
        count = max(self.shape.latent, 1)
        squared_norms = ops.sum(ops.square(self.read("coefficients", like) * self._scale), 0)
        return count / 2 * ops.sum(ops.log1p(squared_norms / count))

    def log_likelihood(self, family: GLM, eta: Tensor, y: Tensor) -> Tensor:
        """0 for an unlabelled row. Its NaN is replaced first, or it would reach the gradient."""
        y = ops.asarray(y, eta)
        log_likelihood = family.log_likelihood(eta, ops.where(ops.isnan(y), self.read("some_label", y), y))
        return ops.where(is_unlabelled(y), ops.zeros_like(log_likelihood), log_likelihood)


def placeholder_label(family: GLM, example: float) -> Array:
    """A valid label to stand in for a missing one. It is saved, so it is as round as the family allows."""
    rounded = [float(f"{example:.{digits}e}") for digits in range(17)]
    candidates = np.array([1.0, 0.0, 0.5, *rounded])
    with np.errstate(all="ignore"):
        return np.array(candidates[np.argmax(family.valid(candidates))])


def _in_first_column(values: Tensor, columns: int | None) -> Tensor:
    return values[:, None] * ops.asarray(np.eye(1, columns), values)


def _initial_coefficients(shape: tuple[int, int], random: np.random.Generator) -> Array:
    """From zero, the flow would get no signal from the labels, and a pattern such as XOR would never be found."""
    directions = random.normal(size=shape)
    return np.asarray(directions / np.linalg.norm(directions, axis=0) / _COEFFICIENT_SCALE)
