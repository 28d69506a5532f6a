"""What every DIGLM does once it has a flow for p(x), a family, and linear predictors for a row."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Self

import numpy as np

from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_choice
from karush.core.flow import Flow
from karush.core.glm import GLM
from karush.core.link import Link
from karush.core.solver import History
from karush.core.storage import Saveable
from karush.plugins.flows.tabular import SplineFlow, check_sample_size, hold_out
from karush.plugins.glm.family import resolve_family
from karush.plugins.models.diglm.conformal import RankCalibration
from karush.plugins.models.diglm.sampling import sample_rows
from karush.toolkit.data import (
    Dataset,
    as_row_values,
    check_labels,
    check_offset,
    is_stream,
    is_unlabelled,
    representative_rows,
    to_float64,
)
from karush.toolkit.families import interval_tails, label_quantiles, randomised_ranks
from karush.toolkit.training import gather_dataset

DATASET_FIELDS = ("x", "y", "offset", "weights", "counts", "individuals")
_MIN_LABELS_TO_CALIBRATE = 3
"""Even so few held-out labels say more of new rows than the training rows do, whose residuals are too small."""
_MIN_LABELS_TO_SPLIT = 50


class BaseDIGLM(Saveable):
    """A model of p(x) and p(y | x). A subclass fits it, and gives the linear predictors."""

    def __init__(self, flow: Flow, family: str | GLM, *, link: str | Link | None = None) -> None:
        if not isinstance(flow, Flow):
            raise InputError(f"flow must be a Flow, such as flows.SplineFlow(features=2), but got {flow!r}.")
        self.flow = flow if isinstance(flow, SplineFlow) else SplineFlow(flow.features, flow)
        if self.flow.context:
            raise InputError("A DIGLM's flow takes no context. Add the context to x, as columns.")
        self.family = resolve_family(family, link)
        self.has_offset: bool | None = None
        self.history: History = {}
        self.rank_calibration: RankCalibration | None = None

    @abstractmethod
    def __call__(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        """The linear predictor, (n,) or (n, outputs), for rows of the shape (n, features)."""

    def predict(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        """The mean of y, (n,): for Bernoulli the probability of a 1. For k classes, their probabilities, (n, k)."""
        return self.family.mean(self(x, offset=offset))

    def variance(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        """The variance of y given each row, in the shape of `predict`."""
        return self.family.variance(self(x, offset=offset))

    def quantiles(self, x: Tensor, levels: Sequence[float] | Array, *, offset: Tensor = None) -> Array:
        """The label's quantiles, (n, levels). They are conformal if the fit held out some labels."""
        return label_quantiles(self.family, to_float64(self(x, offset=offset)), self.calibrated_levels(levels))

    def interval(self, x: Tensor, level: float = 0.95, *, offset: Tensor = None) -> tuple[Array, Array]:
        """The lower and upper ends of the central prediction interval, each (n,)."""
        lower, upper = self.quantiles(x, interval_tails(level), offset=offset).T
        return lower, upper

    def calibrated_levels(self, levels: Sequence[float] | Array) -> Array:
        """The levels of the family's quantiles below which these shares of the held-out labels lay."""
        checked = np.asarray(levels)
        if checked.dtype.kind != "f" or checked.ndim != 1 or not len(checked) or not all((checked > 0) & (checked < 1)):
            raise InputError(f"levels must be a list of numbers between 0 and 1, but got {levels!r}.")
        checked = checked.astype(float)
        return self.rank_calibration.adjust(checked) if self.rank_calibration else checked

    def log_prob(self, x: Tensor) -> Tensor:
        """log p(x), (n,). It is a lower bound where `flow.log_prob_is_bound` says so."""
        return self.flow.log_prob(x)

    def label_log_prob(self, x: Tensor, y: Tensor, *, offset: Tensor = None) -> Tensor:
        """log p(y | x), (n,), which is 0 for an unlabelled row."""
        eta = self(x, offset=offset)
        return log_likelihoods(self.family, eta, check_labels(y, len(eta), self.family, unlabelled=True))

    def sample(
        self, rows: int, *, label: float | None = None, offset: Tensor = None, seed: int | None = None
    ) -> tuple[Array, Array]:
        """Draws of x, (rows, features), and y, (rows,). With a `label`, draws from p(x | y = label)."""
        check_sample_size(rows, self.flow.features)
        return sample_rows(self, self.draw_features, rows, label, offset, seed)

    def draw_features(self, rows: int, random: np.random.Generator, given: Mapping[int, float] | None = None) -> Array:
        """Draws of x alone, (rows, features), with the `given` values at some positions."""
        return self.flow.sample(rows, given=given, seed=int(random.integers(2**63)))

    def baseline(self) -> Self | None:
        """The plain GLM that the fit started from, if it started from one."""
        return None

    def is_outlier(self, x: Tensor, false_alarm_rate: float = 0.05) -> Array:
        """Which rows to abstain on. Of rows like the training data, the share `false_alarm_rate` is flagged."""
        return self.flow.is_outlier(x, false_alarm_rate)

    def calibrate(self, x: Tensor, *, weights: Tensor = None, counts: Tensor = None) -> Self:
        """Set the thresholds of `is_outlier` from rows that the model was not trained on. `fit` does this itself."""
        self.flow.calibrate(x, weights=weights, counts=counts)
        return self

    def _check_training_rows(self, given: Dataset) -> Dataset:
        """As `_check_labels`, once the names, the classes and the use of an offset have been taken from the rows."""
        self.flow.adopt_names(given.x)
        dataset = self._check_columns(given)
        labelled = labelled_rows(dataset.drop_weightless())
        if not len(labelled):
            raise InputError("No row has a label. To fit a density alone, fit the flow.")
        (labels,) = representative_rows(labelled.y)
        self.family.prepare(labels)
        self.has_offset = given.offset is not None
        dataset = self._check_labels(dataset)
        if not np.ptp(labels, axis=0).any():
            raise InputError(f"Every labelled row has the label {labels[0]}, so there is only one class or value.")
        return dataset

    def _check_columns(self, given: Dataset) -> Dataset:
        if given.y is None:
            raise InputError("A DIGLM needs labels, as y or in the batches of x. To fit a density alone, fit the flow.")
        dataset = self.flow.check_dataset(given)
        return dataset.replace(y=to_float64(as_row_values("y", dataset.y, len(dataset), self.family.label_columns)))

    def _check_labels(self, dataset: Dataset) -> Dataset:
        """The rows that have a weight, with their labels and offset checked against the family."""
        check_labels(dataset.y, len(dataset), self.family, unlabelled=True, counted=dataset.total_weights != 0)
        offset = check_offset(dataset.offset, dataset.x, self.family, self.has_offset)
        return dataset.replace(offset=offset).drop_weightless()

    def _split(self, dataset: Dataset, validation: object) -> tuple[Dataset, Dataset | None]:
        if validation is not None and not isinstance(validation, Real):
            given = gather_dataset(self._validation_dataset(validation), DATASET_FIELDS)
            return dataset, self._check_labels(self._check_columns(given))
        # Where labels are scarce and other rows are not, training gets all the labels.
        labels = labelled_rows(dataset).row_count
        are_scarce = labels < min(_MIN_LABELS_TO_SPLIT, dataset.row_count - labels)
        return hold_out(dataset, validation, is_unlabelled(dataset.y) if are_scarce else None)

    def _validation_dataset(self, validation: object) -> Dataset:
        if is_stream(validation):
            return Dataset(validation)
        if isinstance(validation, Mapping) and {"x", "y"} <= validation.keys():
            for name in validation:
                check_choice("option", name, DATASET_FIELDS)
            return Dataset(**validation)
        if isinstance(validation, tuple | list) and len(validation) == 2:
            if self.has_offset:
                raise InputError("The held-out rows need an offset too. Pass validation as a dict of x, y and offset.")
            return Dataset(*validation)
        raise InputError(
            f"validation must be a share, a stream, (x, y) or a dict with both, but got {type(validation)}."
        )

    def _calibrate_ranks(self, held_out: Dataset | None) -> None:
        """Make quantiles conformal, if the labels have an order and enough of them were held out."""
        self.rank_calibration = None
        if held_out is None or labelled_rows(held_out).row_count < _MIN_LABELS_TO_CALIBRATE:
            return
        rows = labelled_rows(held_out).sample().in_memory()
        eta = self(rows.x, offset=rows.offset)
        if rows.y.ndim == 1 and self.family.most_likely(eta) is None:
            weights = rows.total_weights
            independent_rows = weights.sum() ** 2 / (weights @ rows.unit_weights)
            ranks = randomised_ranks(self.family, eta, rows.y)
            self.rank_calibration = RankCalibration.of(ranks, weights, independent_rows)


def labelled_rows(dataset: Dataset) -> Dataset:
    return dataset.filter(~is_unlabelled(dataset.y))


def log_likelihoods(family: GLM, eta: Array, y: Array) -> Array:
    """In NumPy: 0 for an unlabelled row, and -inf for a label outside the family's support."""
    is_valid = family.valid(y)
    values = np.where(is_unlabelled(y), 0.0, -np.inf)
    values[is_valid] = family.log_likelihood(eta[is_valid], y[is_valid])
    return values
