import math

import numpy as np

import karush as ks
from karush import ops


class StudentT(ks.GLM):
    """y = eta + scale t, where t has `degrees` degrees of freedom and the scale is trained."""

    def __init__(self, degrees: float = 5.0) -> None:
        if not degrees > 2:
            raise ks.InputError(f"degrees must be above 2, for the variance to exist, but got {degrees!r}.")
        self.degrees = degrees
        self.add_parameter("log_scale", 0.0)

    def mean(self, eta: ks.Tensor) -> ks.Tensor:
        return eta

    def variance(self, eta: ks.Tensor) -> ks.Tensor:
        return ops.exp(2 * self.read("log_scale", eta)) * ops.ones_like(eta) * self.degrees / (self.degrees - 2)

    def log_likelihood(self, eta: ks.Tensor, y: ks.Tensor) -> ks.Tensor:
        log_scale = self.read("log_scale", eta)
        half = self.degrees / 2
        constant = math.lgamma(half + 0.5) - math.lgamma(half) - math.log(math.pi * self.degrees) / 2
        t = (y - eta) * ops.exp(-log_scale)
        return constant - log_scale - (half + 0.5) * ops.log1p(ops.square(t) / self.degrees)

    def sample(self, eta: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return eta + np.exp(self.read("log_scale", eta)) * random.standard_t(self.degrees, eta.shape)
