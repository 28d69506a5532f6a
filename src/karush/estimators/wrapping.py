"""Fits a scikit-learn estimator whose scores get thresholds, and knows it again when a saved model is loaded."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from karush import rates
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.data import Dataset
from karush.toolkit.tables import Table, TableEncoder

_THRESHOLD_SHARE = 0.25
"""The share of the rows that the estimator does not see."""
_THRESHOLD_AND_CERTIFICATE_SHARE = 0.5
"""The same, where a certificate needs some of those rows too."""
_FINGERPRINT_ROWS = 32
_FINGERPRINT_TOLERANCE = 1e-5


def fit(
    estimator: Any, data: rates.Dataset, validation: float | None, confidence: float | None, seed: int
) -> tuple[Any, rates.Dataset, Any]:
    """The fitted estimator, then the rows and the validation rows for its thresholds.

    Scores on an estimator's own training rows flatter it, so the thresholds follow rows that it has not seen.
    """
    if isinstance(estimator, FrozenEstimator):
        return estimator, data, validation
    if data.weights is not None and not has_fit_parameter(estimator, "sample_weight"):
        raise InputError(f"{type(estimator).__name__} takes no sample_weight. Fit it yourself, as a FrozenEstimator.")
    share = validation or (_THRESHOLD_AND_CERTIFICATE_SHARE if confidence else _THRESHOLD_SHARE)
    checked = Dataset(data.x, data.y, data.groups, data.weights).check(features="as given", categories=data.groups)
    training, held_out = checked.split(share, np.random.default_rng(seed))
    weights = {} if data.weights is None else {"sample_weight": training.weights}
    fitted = clone(estimator).fit(training.x, training.y, **weights)
    groups = {name: np.array(column.values, object)[column.codes] for name, column in held_out.groups.items()}
    unseen = rates.Dataset(held_out.x, held_out.y, groups, held_out.weights)
    if confidence:
        return fitted, unseen, None
    return fitted, data, unseen


def unwanted_columns(estimator: Any, table: Table, groups: Iterable[str]) -> list[int]:
    """The positions of the columns that an estimator with its own encoding must not get."""
    if isinstance(estimator, FrozenEstimator) or hasattr(estimator, "feature_names_in_"):
        wanted = set(map(table.name, getattr(estimator, "feature_names_in_", table.columns)))
    else:
        wanted = table.columns.keys() - set(map(table.name, groups))
    return [position for position, name in enumerate(table.columns) if name not in wanted]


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
