"""The fitted models of a cross-fit: one estimate of the label, and one for each group or amount that a rule needs."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import attrs
import numpy as np
from scipy.special import expit

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.model import SelfFittingModel
from karush.core.storage import Record, Saveable
from karush.plugins.rates.crossfit.calibration import to_probabilities

EstimateKind = Literal["label", "membership", "amount"]


def checked_scores(model: SelfFittingModel, x: Any, outputs: int) -> Array:
    """The model's scores as (n, outputs)."""
    scores = np.asarray(model.scores(x), float)
    rows = np.shape(x)[0]
    shape = (rows,) if outputs == 1 else (rows, outputs)
    if scores.shape != shape:
        raise InputError(f"{type(model).__name__}.scores must have the shape {shape}, but has {scores.shape}.")
    if not np.isfinite(scores).all():
        raise InputError(f"{type(model).__name__} gave a score that is not finite.")
    return scores.reshape(rows, outputs)


@attrs.frozen(eq=False, kw_only=True)
class Estimate:
    """The mean score of some models, and the affine map that calibrates it.

    Attributes:
        kind: For a "label" or a "membership", the calibrated score is a logit. For an "amount", it is the amount over
            its mean.
        models: One for each fold, or one for all.
        column: With no model, the feature that is the amount itself, in some unit.
        intercepts: One for each output.
    """

    kind: EstimateKind
    models: Sequence[SelfFittingModel] = ()
    column: int | None = None
    slope: float = 1.0
    intercepts: Array = attrs.field(factory=lambda: np.zeros(1))

    def scores(self, x: Any) -> Array:
        """Before calibration, (n, outputs)."""
        if self.column is not None:
            values = np.asarray(x[:, [self.column]], float)
            return np.where(np.isnan(values), self._mean_of_column, values)
        total = sum(checked_scores(model, x, len(self.intercepts)) for model in self.models)
        return np.asarray(total / len(self.models))

    def contributions(self, x: Array) -> Array:
        """What each column and an intercept add to the `scores`, (n, outputs, columns + 1)."""
        shape = len(x), len(self.intercepts), x.shape[1] + 1
        if self.column is None:
            return np.asarray(sum(model.contributions(x) for model in self.models) / len(self.models)).reshape(shape)
        contributions = np.zeros((len(x), 1, x.shape[1] + 1))
        contributions[..., self.column] = self.scores(x) - self._mean_of_column
        contributions[..., -1] = self._mean_of_column
        return contributions

    def factors(self, scores: Array) -> Array:
        """The probability of each class or of membership, or the amount: (n, classes) or (n, 1)."""
        calibrated = self.slope * scores + self.intercepts
        if self.kind == "label":
            return to_probabilities(calibrated)
        return np.asarray(expit(calibrated) if self.kind == "membership" else np.maximum(calibrated, 0))

    @property
    def _mean_of_column(self) -> float:
        return float((1 - self.intercepts[0]) / self.slope)


@attrs.frozen(eq=False)
class RowEstimates(Saveable):
    """All models of a classifier that was fitted from a `SelfFittingModel`. It is the classifier's `scoring_model`.

    Attributes:
        label: The estimate of the label.
        auxiliary: Those of groups and amounts.
        factors: As in `Directions`.
    """

    label: Estimate
    auxiliary: Sequence[Estimate] = ()
    factors: Sequence[Sequence[int]] = ()

    @property
    def models(self) -> list[SelfFittingModel]:
        return [model for estimate in (self.label, *self.auxiliary) for model in estimate.models]

    @property
    def label_outputs(self) -> int:
        """How many of the first columns of `scores` are the label's."""
        return len(self.label.intercepts)

    def scores(self, given: Any, numbers: Array) -> Array:
        """All estimates' scores side by side. The label's model takes the rows as `given`, and the others `numbers`."""
        return np.hstack([self.label.scores(given), *(estimate.scores(numbers) for estimate in self.auxiliary)])

    def label_probabilities(self, scores: Array) -> Array:
        """(n, classes), from the result of `scores`."""
        return self.label.factors(scores[:, : self.label_outputs])

    def directions(self, scores: Array) -> Array:
        """The mean of each direction given a row's features, (directions, n), from the result of `scores`."""
        factors = list(self.label_probabilities(scores).T)
        for column, estimate in enumerate(self.auxiliary, self.label_outputs):
            factors.append(estimate.factors(scores[:, column : column + 1])[:, 0])
        directions = np.ones((len(self.factors), len(scores)))
        for direction, own_factors in zip(directions, self.factors, strict=True):
            for factor in own_factors:
                direction *= factors[factor]
        return directions

    def contributions(self, x: Array) -> Array:
        """(n, scores, columns + 1)."""
        return np.concatenate([estimate.contributions(x) for estimate in (self.label, *self.auxiliary)], 1)

    def to_record(self) -> Record:
        estimates = [attrs.asdict(estimate, recurse=False) for estimate in (self.label, *self.auxiliary)]
        return {"estimates": estimates, "factors": self.factors}

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        label, *auxiliary = (Estimate(**fields) for fields in record["estimates"])
        return cls(label, auxiliary, record["factors"])
