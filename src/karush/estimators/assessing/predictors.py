"""A DIGLM and its baseline behind one interface, and the figures that a report gives for each."""

import math
from abc import ABC, abstractmethod
from typing import Any, Self

import attrs
import numpy as np
from scipy import stats
from sklearn.base import is_classifier
from sklearn.metrics import roc_auc_score

from karush.core.arrays import Array
from karush.estimators.rows import LabelledRows
from karush.plugins.flows.tabular.diagnostics import Reliability
from karush.report.density.assessment import (
    ACCURACY,
    AUC,
    CALIBRATION_ERROR,
    COVERAGE,
    INTERVAL_LEVEL,
    LABEL_LOSS,
    MEAN_ABSOLUTE_ERROR,
    ROOT_MEAN_SQUARED_ERROR,
    WIDTH,
)
from karush.toolkit.tables import Table

_CHECKED_LEVELS = np.append(np.arange(1, 10) / 10, INTERVAL_LEVEL)
"""The intervals whose coverage makes up the calibration error."""


class LabelPredictor(ABC):
    name: str

    @abstractmethod
    def predict(self, table: Table) -> Array:
        """The mean label, (n,), or the probability of each class, (n, classes)."""

    @abstractmethod
    def log_prob(self, part: LabelledRows, y: Array) -> Array:
        """log p(y | x), where `y` are the part's labels as numbers."""

    @abstractmethod
    def quantiles(self, table: Table, levels: Array) -> Array:
        """(n, levels), for labels that are amounts."""

    def row_scores(self, part: LabelledRows, y: Array) -> dict[str, Array]:
        """Each row's term of the figures that are means, or NaN if it has no label. The root is still to be taken."""
        predicted = self.predict(part.table)
        if predicted.ndim == 2:
            scores = {ACCURACY: predicted.argmax(axis=1) == y}
        else:
            scores = {ROOT_MEAN_SQUARED_ERROR: (predicted - y) ** 2, MEAN_ABSOLUTE_ERROR: np.abs(predicted - y)}
        scores[LABEL_LOSS] = -self.log_prob(part, y)
        return {name: np.where(np.isnan(y), np.nan, values) for name, values in scores.items()}


@attrs.frozen(eq=False)
class FittedPredictor(LabelPredictor):
    name: str
    estimator: Any
    """A `DIGLMClassifier` or a `DIGLMRegressor`."""

    def predict(self, table: Table) -> Array:
        estimator = self.estimator
        return np.asarray(estimator.predict_proba(table) if is_classifier(estimator) else estimator.predict(table))

    def log_prob(self, part: LabelledRows, y: Array) -> Array:
        return np.asarray(self.estimator.label_log_prob(part.table, part.y))

    def quantiles(self, table: Table, levels: Array) -> Array:
        return np.asarray(self.estimator.predict_quantiles(table, levels))


@attrs.frozen(eq=False)
class ConstantPredictor(LabelPredictor):
    """The baseline of a model that kept no plain GLM: the classes' shares, or a normal with the labels' moments."""

    mean: Array
    deviation: float = math.nan
    name = "No features"

    @classmethod
    def fit(cls, y: Array, masses: Array, classes: int | None) -> Self:
        is_labelled = ~np.isnan(y)
        labels = y[is_labelled]
        weights = masses[is_labelled]
        if classes is not None:
            # A class that these rows lack gets the weight of half a row.
            half_row = np.abs(masses).mean() / 2
            totals = np.maximum(np.bincount(labels.astype(int), weights, classes), half_row)
            return cls(totals / totals.sum())
        if not weights.sum() > 0:
            return cls(np.array(math.nan))
        mean = np.average(labels, weights=weights)
        return cls(np.array(mean), math.sqrt(max(np.average((labels - mean) ** 2, weights=weights), 0)))

    def predict(self, table: Table) -> Array:
        return np.broadcast_to(self.mean, (table.rows, *self.mean.shape))

    def log_prob(self, part: LabelledRows, y: Array) -> Array:
        if self.mean.ndim:
            return np.asarray(np.log(self.mean)[np.nan_to_num(y).astype(int)])
        return np.asarray(stats.norm.logpdf(y, self.mean, self.deviation))

    def quantiles(self, table: Table, levels: Array) -> Array:
        return np.broadcast_to(self.mean + self.deviation * stats.norm.ppf(levels), (table.rows, len(levels)))


@attrs.frozen(eq=False)
class LabelFit:
    """One predictor on some labelled rows.

    Attributes:
        predicted: As `LabelPredictor.predict` gives it.
        figures: Those that need the rows side by side, or intervals.
        reliability: None if some weights are negative.
        is_covered: For amounts, whether each label is inside its interval.
    """

    predicted: Array
    figures: dict[str, float]
    reliability: Reliability | None
    is_covered: Array | None = None

    @classmethod
    def of(cls, predictor: LabelPredictor, table: Table, y: Array, masses: Array) -> Self:
        predicted = predictor.predict(table)
        if predicted.ndim == 2:
            return cls._of_classes(predicted, y, masses)
        lower, upper = np.split(predictor.quantiles(table, np.r_[1 - _CHECKED_LEVELS, 1 + _CHECKED_LEVELS] / 2), 2, 1)
        labels = y[:, None]
        is_inside = (lower <= labels) & (labels <= upper)
        with_ends = np.average(is_inside, 0, masses)
        without_ends = np.average((lower < labels) & (labels < upper), 0, masses)
        # Counts have a share at each end of an interval, so any coverage between those two is right.
        observed = np.clip(_CHECKED_LEVELS, without_ends, with_ends)
        reliability = Reliability(False, _CHECKED_LEVELS, observed, float(np.abs(observed - _CHECKED_LEVELS).mean()))
        figures = {
            CALIBRATION_ERROR: reliability.error,
            COVERAGE: float(with_ends[-1]),
            WIDTH: float(np.average(upper[:, -1] - lower[:, -1], weights=masses)),
        }
        return cls(predicted, figures, reliability, is_inside[:, -1])

    @classmethod
    def _of_classes(cls, probabilities: Array, y: Array, masses: Array) -> Self:
        if (masses < 0).any():
            return cls(probabilities, {}, None)
        is_binary = probabilities.shape[1] == 2
        reliability = Reliability.of_probabilities(probabilities[:, 1] if is_binary else probabilities, y, masses)
        figures = {CALIBRATION_ERROR: reliability.error}
        if is_binary and 0 < y.mean() < 1:
            figures[AUC] = float(roc_auc_score(y, probabilities[:, 1], sample_weight=masses))
        return cls(probabilities, figures, reliability)
