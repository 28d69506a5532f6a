"""The loss of a DIGLM, as a `Problem`."""

from typing import TYPE_CHECKING

import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import check_positive
from karush.core.optimizer import Schedule
from karush.core.problem import Batch
from karush.plugins.flows.tabular import Likelihood
from karush.plugins.models.diglm.signed import cap_losses
from karush.toolkit.data import Dataset, is_unlabelled
from karush.toolkit.training import Linear

if TYPE_CHECKING:
    from karush.plugins.models.diglm.model import DIGLM

_MAX_FIRST_DENSITY_WEIGHT = 0.3


class JointLikelihood(Likelihood):
    """The weighted mean of -(log p(y | x) + density_weight log p(x))."""

    def __init__(self, owner: "DIGLM", dataset: Dataset, density_weight: Schedule, penalty: float) -> None:
        model, self._head = owner.ready()
        super().__init__(owner, model, dataset, penalty)
        # The prior is mostly a guard against memorised labels. Where few rows have one, the density needs freedom.
        labelled_share = float((~is_unlabelled(dataset.y)).mean())
        self.penalty *= labelled_share**0.5
        self.penalised += self._head.weight_matrices()
        self.schedules = {"density_weight": density_weight}
        self._family = owner.family

    def prior(self) -> Tensor:
        return super().prior() + self._head.prior(self.variables[0])

    def terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        x = batch["x"]
        y = batch["y"]
        latent = self.encode(batch)
        eta = self._head(latent, batch.get("offset"), x)
        label_nll = -self._head.log_likelihood(self._family, eta, y)
        if self.is_signed and training:
            label_nll = cap_losses(label_nll, batch["weights"])
        terms = {"objective": ops.asarray(label_nll, latent.z) - batch["density_weight"] * latent.log_prob}
        if training:
            return terms
        terms["label_nll"] = np.where(is_unlabelled(y), np.nan, label_nll)
        terms["feature_nll"] = -latent.log_prob
        decisions = self._family.most_likely(eta)
        if decisions is not None:
            terms["accuracy"] = np.where(is_unlabelled(y), np.nan, decisions == y)
        return terms


def as_schedule(density_weight: float | Schedule) -> Schedule:
    """A number above 0.3 is reached over the first tenth of the steps, so that the labels shape the flow first."""
    if callable(density_weight):
        for progress in np.linspace(0, 1, 101).tolist():
            check_positive("density_weight", density_weight(progress), or_zero=True)
        return density_weight
    check_positive("density_weight", density_weight, or_zero=True)
    return Linear(min(density_weight, _MAX_FIRST_DENSITY_WEIGHT), density_weight, until=0.1)
