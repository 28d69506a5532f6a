"""The loss of a DIGLM, as a `Problem`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import check_positive
from karush.core.optimizer import Schedule
from karush.core.problem import Batch
from karush.plugins.flows.tabular.fitting import Likelihood, network_weights
from karush.plugins.flows.tabular.rows import Rows
from karush.toolkit.data.inputs import is_unlabelled
from karush.toolkit.training.schedules import Linear

if TYPE_CHECKING:
    from karush.plugins.models.diglm.model import DIGLM


class JointLikelihood(Likelihood):
    """The mean of -(log p(y | x) + density_weight log p(x))."""

    def __init__(self, owner: "DIGLM", rows: Rows, density_weight: Schedule, penalty: float) -> None:
        model, self._head = owner.ready()
        super().__init__(owner, model, rows, penalty)
        # The prior is mostly a guard against memorised labels. Where few rows have one, the density needs freedom.
        self.penalty *= float((~is_unlabelled(rows["y"])).mean()) ** 0.5
        self._family = owner.family
        self.penalised += network_weights(self._head)
        self.schedules = {"density_weight": density_weight}

    def prior(self) -> Tensor:
        return super().prior() + self._head.prior(self.variables[0])

    def terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        x, y = batch["x"], batch["y"]
        latent = self.model.encode(x, None, batch["noise"], self.dtype)
        eta = self._head(latent, batch.get("offset"), x)
        label_nll = -self._head.log_likelihood(self._family, eta, y)
        terms = {"objective": ops.asarray(label_nll, latent.z) - batch["density_weight"] * latent.log_prob}
        if training:
            return terms
        blank = np.where(is_unlabelled(y), np.nan, 0.0)
        terms |= {"label_nll": label_nll + blank, "feature_nll": -latent.log_prob}
        most_likely: Callable[[Tensor], Tensor] | None = getattr(self._family, "most_likely", None)
        return terms | {"accuracy": (most_likely(eta) == y) + blank} if most_likely else terms


def as_schedule(density_weight: float | Schedule) -> Schedule:
    """A number above 0.3 is reached over the first tenth of the steps, so that the labels shape the flow first."""
    if callable(density_weight):
        for done in np.linspace(0, 1, 101).tolist():
            check_positive("density_weight", density_weight(done), or_zero=True)
        return density_weight
    check_positive("density_weight", density_weight, or_zero=True)
    return Linear(min(density_weight, 0.3), density_weight, until=0.1)
