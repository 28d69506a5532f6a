"""An outside estimator whose scores get thresholds."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from karush import rates
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.tables import Table, TableEncoder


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
    share = validation or (0.5 if confidence else 0.25)
    held = np.random.default_rng(seed).permutation(len(data.y)) < share * len(data.y)
    training, unseen = _part(data, ~held), _part(data, held)
    weights = {} if data.weights is None else {"sample_weight": training.weights}
    fitted = clone(estimator).fit(training.x, training.y, **weights)
    return (fitted, unseen, None) if confidence else (fitted, data, unseen)


def unwanted(estimator: Any, table: Table, groups: Iterable[str]) -> list[int]:
    """The positions of the columns that an estimator with its own encoding must not get."""
    if isinstance(estimator, FrozenEstimator) or hasattr(estimator, "feature_names_in_"):
        wanted = set(map(table.name, getattr(estimator, "feature_names_in_", table.columns)))
    else:
        wanted = table.columns.keys() - set(map(table.name, groups))
    return [position for position, name in enumerate(table.columns) if name not in wanted]


def probe(estimator: Any, encoder: TableEncoder | None) -> Array:
    """Scores on made-up rows, by which the estimator is known again. One with its own encoding gives none."""
    if encoder is None or not hasattr(estimator, "n_features_in_"):
        return np.zeros(0)
    rows = np.sin(np.arange(32 * estimator.n_features_in_) ** 2).reshape(32, -1).astype(np.float32)
    return np.ravel((getattr(estimator, "decision_function", None) or estimator.predict_proba)(rows))


def check_same(estimator: Any, encoder: TableEncoder | None, saved: Array) -> None:
    try:
        check_is_fitted(estimator)
    except (NotFittedError, TypeError) as error:
        raise InputError("architecture= must be the fitted estimator_ that it was saved with.") from error
    if (found := probe(estimator, encoder)).shape != saved.shape or not np.allclose(found, saved, atol=1e-5):
        raise InputError("its thresholds and verdict are for another estimator than architecture=. Fit them again.")


def _part(data: rates.Dataset, rows: Array) -> rates.Dataset:
    groups = {name: values[rows] for name, values in data.groups.items()}
    weights = None if data.weights is None else data.weights[rows]
    return rates.Dataset(_safe_indexing(data.x, rows), data.y[rows], groups, weights)
