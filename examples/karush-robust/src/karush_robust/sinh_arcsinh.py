import numpy as np

import karush as ks
from karush import ops


class SinhArcsinh(ks.Flow):
    """z = sinh(tail asinh(x) - skew) for each column. It starts as the identity."""

    def __init__(self, features: int) -> None:
        self.features = features
        self.add_parameter("log_tail", np.zeros(features))
        self.add_parameter("skew", np.zeros(features))

    def to_latent(self, x: ks.Tensor, context: ks.Tensor = None) -> tuple[ks.Tensor, ks.Tensor]:
        z = ops.sinh(ops.exp(self.read("log_tail", x)) * ops.asinh(x) - self.read("skew", x))
        return z, self._log_det(x, z)

    def from_latent(self, z: ks.Tensor, context: ks.Tensor = None) -> tuple[ks.Tensor, ks.Tensor]:
        x = ops.sinh((ops.asinh(z) + self.read("skew", z)) * ops.exp(-self.read("log_tail", z)))
        return x, -self._log_det(x, z)

    def _log_det(self, x: ks.Tensor, z: ks.Tensor) -> ks.Tensor:
        return ops.sum(self.read("log_tail", x) + (ops.log1p(z * z) - ops.log1p(x * x)) / 2, axis=1)
