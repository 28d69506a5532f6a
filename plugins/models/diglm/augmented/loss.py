"""The loss by which the mean is fitted and judged, before the label's spread is known.

For an exponential dispersion family it is the deviance, which needs no dispersion. Its minimum is at the true mean
even where the family is the wrong one (Wedderburn, "Quasi-likelihood functions", 1974).
"""

from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array, Tensor
from karush.core.glm import GLM
from karush.plugins.glm.dispersion import dispersion_only_scales
from karush.plugins.glm.family import Dispersed, Family, is_least_squares
from karush.plugins.glm.links import Squareplus
from karush.toolkit.data import Dataset
from karush.toolkit.families import fit_family_parameters, initial_predictor, likelihood_terms

_ROWS_FOR_PARAMETERS = 2000


@attrs.frozen(eq=False)
class MeanCriterion:
    """The loss of a `family` whose parameters are on the host, and stay as they are."""

    family: GLM
    is_quasi: bool = False
    """Whether the labels may be outside the family's support, as amounts are for the Poisson deviance."""

    @classmethod
    def of(cls, family: GLM, y: Array) -> Self:
        """With any parameter that the loss depends on at its best for a constant mean of the labels `y`."""
        fixed = family.on_host()
        if not dispersion_only_scales(fixed):
            some = y[:: len(y) // _ROWS_FOR_PARAMETERS + 1]
            fixed.load_state(fit_family_parameters(fixed, _constant_predictor(fixed, some), some, np.ones(len(some))))
        if isinstance(fixed, Dispersed):
            fixed.dispersion = float(fixed.current_dispersion(y))
        return cls(fixed)

    @property
    def has_classes(self) -> bool:
        outputs = self.family.outputs
        return self.family.most_likely(np.zeros((1, outputs) if outputs else 1)) is not None

    @property
    def has_free_scale(self) -> bool:
        """Whether the loss is a deviance that has yet to be divided by the rows' dispersion."""
        return isinstance(self.family, Family) and not self.has_classes

    @property
    def is_nearly_linear(self) -> bool:
        """Whether the mean is close to the linear predictor itself."""
        family = self.family
        return is_least_squares(family) or (isinstance(family, Family) and family.link.acts_as(Squareplus))

    def losses(self, eta: Tensor, y: Tensor) -> Tensor:
        """Each row's negative log-likelihood at a dispersion of 1, up to a term in y alone."""
        if isinstance(self.family, Family):
            return self.family.deviance(eta, y) / 2
        return -self.family.log_likelihood(eta, y)

    def mean_loss(self, eta: Array, rows: Dataset) -> float:
        with np.errstate(all="ignore"):
            loss = float(np.average(self.losses(eta, rows.y), weights=rows.total_weights))
        return loss if np.isfinite(loss) else np.inf

    def is_clearly_better(self, eta: Array, other_eta: Array, rows: Dataset) -> bool:
        """Whether the mean loss at `eta` is below that at the other by more than a standard error."""
        weights = rows.total_weights / rows.total_weights.sum()
        with np.errstate(all="ignore"):
            gains = self.losses(other_eta, rows.y) - self.losses(eta, rows.y)
            gain = weights @ gains
            variance = (weights * rows.unit_weights / rows.total_weights.sum()) @ (gains - gain) ** 2
        return not gain <= np.sqrt(variance)

    def score_and_information(self, eta: Array, y: Array) -> tuple[Array, Array]:
        """Each row's slope of the log-likelihood, and its curvature in each output by itself, in the shape of `eta`."""
        terms = likelihood_terms(self.family, float(initial_predictor(self.family, y).std()) or 1.0)
        score, information = terms.working(eta, y)
        return score, np.diagonal(information, axis1=1, axis2=2) if self.family.outputs else information

    def typical_information(self, y: Array) -> float:
        """The curvature of one row's loss in the linear predictor, at a constant one."""
        some = y[:: len(y) // _ROWS_FOR_PARAMETERS + 1]
        _, information = self.score_and_information(_constant_predictor(self.family, y)[: len(some)], some)
        return float(np.abs(information).mean()) or 1.0


def _constant_predictor(family: GLM, y: Array) -> Array:
    rough = initial_predictor(family, y)
    return np.asarray(np.zeros_like(rough) + rough.mean(0))
