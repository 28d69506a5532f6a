"""Adapters that let `estimator=` stand where a model that fits itself does.

Only the label comes from the outside model. Any groups and amounts are estimated by Karush's own, which are saved.
"""

from collections.abc import Sequence
from typing import Any, Self

import attrs
import numpy as np
from scipy.special import logit
from sklearn import get_config
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.model import ForeignModel, SelfFittingModel
from karush.core.storage import Record
from karush.plugins.models.tabular.linear import LinearModel
from karush.plugins.models.tabular.trees import BoostedTrees
from karush.toolkit.data import python_value, take_rows
from karush.toolkit.tables import TableEncoder, as_table

_SMALLEST_PROBABILITY = 1e-4
"""It is added to each probability, so that a forest's 0 and 1 have finite logits."""
_ABSENT_CLASS_SCORE = -20.0
_FINGERPRINT_ROWS = 32
_FINGERPRINT_TOLERANCE = 1e-5


def categorical_positions(encoder: TableEncoder) -> list[int]:
    """Where `encoder.ordinal` has the codes of categories."""
    return [position for position, column in enumerate(encoder.ordinal_columns) if column.is_categorical]


def _own_models(categorical: Sequence[int]) -> list[SelfFittingModel]:
    return [LinearModel(categorical=categorical), BoostedTrees(categorical=categorical)]


@attrs.frozen(eq=False, kw_only=True)
class OutsideEstimator(ForeignModel):
    """A scikit-learn classifier. A file holds its place, and `architecture=` gives it back.

    Attributes:
        estimator: The user's, or once this is fitted, a fitted clone.
        labels: The classes in the order of the fit, as the estimator is to see them.
        is_weighted: Whether the user gave weights or counts. If not, a weight is a number of copies of a row.
        takes_numbers: Whether x is encoded already. If not, the `encoder` gives the auxiliary models their numbers.
    """

    estimator: Any
    labels: list[Any]
    is_weighted: bool = False
    takes_numbers: bool = True
    encoder: TableEncoder | None = None

    @property
    def is_frozen(self) -> bool:
        return isinstance(self.estimator, FrozenEstimator)

    def fit_classifier(self, x: Any, labels: Array, *, classes: int, weights: Array, seed: int) -> Self:
        if self.is_frozen:
            return self
        y = np.array(self.labels, object if isinstance(self.labels[0], str) else None)[labels]
        estimator = clone(self.estimator)
        if (weights == weights[0]).all():
            estimator.fit(x, y)
        elif self.is_weighted:
            estimator.fit(x, y, **{_weight_parameter(estimator): weights})
        else:
            copies = np.repeat(np.arange(len(y)), weights.astype(np.int64))
            estimator.fit(take_rows(x, copies), y[copies])
        return attrs.evolve(self, estimator=estimator)

    def fit_regressor(self, x: Array, targets: Array, *, weights: Array, seed: int) -> Self:
        raise InputError(f"{type(self.estimator).__name__} is a classifier, and estimates no amount.")

    def scores(self, x: Any) -> Array:
        own_labels = list(map(python_value, self.estimator.classes_))
        if not set(own_labels) <= set(self.labels):
            raise InputError(f"The estimator's classes are {own_labels}, but the labels are {self.labels}.")
        scores = np.full((np.shape(x)[0], len(self.labels)), _ABSENT_CLASS_SCORE)
        if len(scores):
            scores[:, [self.labels.index(label) for label in own_labels]] = _class_scores(self.estimator, x)
        return scores[:, 1] - scores[:, 0] if len(self.labels) == 2 else scores

    def contributions(self, x: Array) -> Array:
        raise InputError(f"Karush cannot look into {type(self.estimator).__name__} to explain its scores.")

    def as_numbers(self, x: Any) -> Array:
        if self.takes_numbers:
            return np.asarray(x)
        return np.zeros((np.shape(x)[0], 1)) if self.encoder is None else self.encoder.ordinal(as_table(x))

    def auxiliary_models(self) -> list[SelfFittingModel]:
        return _own_models([] if self.encoder is None else categorical_positions(self.encoder))

    def to_record(self) -> Record:
        encoder = None if self.encoder is None else self.encoder.to_record()
        return {"labels": self.labels, "takes_numbers": self.takes_numbers, "encoder": encoder}

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        if architecture is None:
            raise InputError("it was fitted on an estimator of your own, so pass its estimator_ as architecture=.")
        encoder = None if record["encoder"] is None else TableEncoder.from_record(record["encoder"])
        return cls(**{**record, "encoder": encoder}, estimator=architecture)


@attrs.frozen(eq=False, kw_only=True)
class ScoreColumn(ForeignModel):
    """The scores that any other model left in a column of x, which are higher where the label is likelier positive."""

    position: int
    categorical: list[int]
    is_probability: bool = False

    @property
    def is_frozen(self) -> bool:
        return True

    def fit_classifier(self, x: Array, labels: Array, *, classes: int, weights: Array, seed: int) -> Self:
        if classes > 2:
            raise InputError(f"One column of scores serves two classes, but y has {classes}.")
        return self

    def fit_regressor(self, x: Array, targets: Array, *, weights: Array, seed: int) -> Self:
        raise InputError("A column of scores estimates no amount.")

    def scores(self, x: Array) -> Array:
        scores = x[:, self.position]
        if np.isnan(scores).any():
            raise InputError(f"The column of scores has no number in row {np.isnan(scores).argmax()}.")
        if not self.is_probability:
            return scores
        return np.asarray(logit((np.clip(scores, 0, 1) + _SMALLEST_PROBABILITY) / (1 + 2 * _SMALLEST_PROBABILITY)))

    def contributions(self, x: Array) -> Array:
        contributions = np.zeros((len(x), x.shape[1] + 1))
        contributions[:, self.position] = self.scores(x)
        return contributions

    def as_numbers(self, x: Any) -> Array:
        return np.asarray(x)

    def auxiliary_models(self) -> list[SelfFittingModel]:
        return _own_models(self.categorical)

    def to_record(self) -> Record:
        return attrs.asdict(self)

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        return cls(**record)


def encodes_columns(estimator: Any) -> bool:
    """Whether it is, or holds, a pipeline or a frozen estimator, and so takes the columns as they came."""
    parts = [estimator, *estimator.get_params(deep=True).values()]
    return any(isinstance(part, Pipeline | FrozenEstimator) for part in parts)


def fingerprint(estimator: Any, encoder: TableEncoder | None) -> Array:
    """Scores on made-up rows, by which the estimator is known again. One with its own encoding gives none."""
    if encoder is None or not hasattr(estimator, "n_features_in_"):
        return np.zeros(0)
    made_up = np.sin(np.arange(_FINGERPRINT_ROWS * estimator.n_features_in_) ** 2)
    rows = made_up.reshape(_FINGERPRINT_ROWS, -1).astype(np.float32)
    score = estimator.decision_function if hasattr(estimator, "decision_function") else estimator.predict_proba
    return np.ravel(score(rows))


def check_same(estimator: Any, encoder: TableEncoder | None, saved: Array) -> None:
    """Refuse an estimator that is not fitted, or whose fingerprint is not the `saved` one."""
    try:
        check_is_fitted(estimator)
    except (NotFittedError, TypeError) as error:
        raise InputError("architecture= must be the fitted estimator_ that it was saved with.") from error
    found = fingerprint(estimator, encoder)
    if found.shape != saved.shape or not np.allclose(found, saved, atol=_FINGERPRINT_TOLERANCE):
        raise InputError("its thresholds and verdict are for another estimator than architecture=. Fit them again.")


def _class_scores(estimator: Any, x: Any) -> Array:
    """A column for each of its classes. A margin does not saturate, but of several classes it need be no logit."""
    has_probabilities = hasattr(estimator, "predict_proba")
    if hasattr(estimator, "decision_function") and (len(estimator.classes_) == 2 or not has_probabilities):
        margins = np.asarray(estimator.decision_function(x), float)
        return np.column_stack([np.zeros(len(margins)), margins]) if margins.ndim == 1 else margins
    if not has_probabilities:
        raise InputError(f"{type(estimator).__name__} has neither decision_function nor predict_proba.")
    probabilities = np.asarray(estimator.predict_proba(x), float)
    return np.asarray(np.log(probabilities + _SMALLEST_PROBABILITY))


def _weight_parameter(estimator: Any) -> str:
    """The name under which its `fit` takes the weights."""
    if has_fit_parameter(estimator, "sample_weight") or get_config()["enable_metadata_routing"]:
        return "sample_weight"
    if isinstance(estimator, Pipeline):
        name, last_step = estimator.steps[-1]
        return f"{name}__{_weight_parameter(last_step)}"
    # A search passes its arguments on to the estimator that it tunes.
    inner = estimator.get_params(deep=False).get("estimator")
    if inner is None:
        raise InputError(f"{type(estimator).__name__} takes no sample_weight. Fit it yourself, as a FrozenEstimator.")
    return _weight_parameter(inner)
