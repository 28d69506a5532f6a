"""DIGLMs for raw tables: one model of p(y | x) and p(x), which predicts, samples and abstains."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from sklearn.base import RegressorMixin

from karush.core.arrays import MAX_EXACT_INTEGER, Array
from karush.estimators.base import TableClassifier
from karush.estimators.diglm_base import DIGLMEstimator
from karush.estimators.rows import TrainingRows
from karush.plugins.flows.tabular import ColumnSpec
from karush.plugins.models.diglm.marginal import marginal_quantiles
from karush.toolkit.data import representative_rows
from karush.toolkit.families import interval_tails
from karush.toolkit.tables import NumberFormat, Table


class DIGLMClassifier(TableClassifier, DIGLMEstimator):
    """A DIGLM for any labels. The family is Bernoulli for two classes, and categorical for more.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> model = DIGLMClassifier(layers=1, hidden=(8,), steps=50).fit(x, np.where(x[:, 0] > 0, "yes", "no"))
        >>> model.predict([[2.0, 0.0], [-2.0, 0.0]]).tolist()
        ['yes', 'no']
    """

    def predict_proba(self, X: Any) -> Array:
        """The probability of each of `classes_`, of the shape (rows, classes)."""
        mean = self._mean(X)
        return mean if mean.ndim == 2 else np.column_stack([1 - mean, mean])

    def predict(self, X: Any) -> Array:
        """The likeliest label of each row."""
        return self._decode_labels(self.predict_proba(X).argmax(axis=1))

    def details(self, X: Any) -> dict[str, Array]:
        columns = zip(self.classes_, self.predict_proba(X).T, strict=True)
        return {f"probability {label}": column for label, column in columns} | self._outlier_column(X)

    def _learn_labels(self, rows: TrainingRows) -> str:
        self.classes_ = rows.classes()
        return "bernoulli" if len(self.classes_) == 2 else "categorical"

    def _encode_labels(self, labels: Table) -> Array:
        """A row of weight 0 may hold any label."""
        has_weight = labels.row_masses() > 0
        codes = np.full(labels.rows, np.nan)
        codes[has_weight] = self.label_codes(labels.take(has_weight), "y")
        return codes

    def _decode_labels(self, y: Array) -> Array:
        return np.asarray(self.classes_[y.astype(int)])


class DIGLMRegressor(RegressorMixin, DIGLMEstimator):  # type: ignore[misc]
    """A DIGLM for amounts and counts, which gives the label's whole distribution for each row.

    With no `family`, held-out rows choose among those that have the labels' support: Gaussian, gamma, Tweedie, Poisson,
    negative binomial and "flow". A named family gets a dispersion that depends on the row, if those rows support one.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> model = DIGLMRegressor(layers=1, hidden=(8,), steps=50).fit(x, 3 * x[:, 0] + 0.1 * x[:, 1] ** 2)
        >>> model.predict([[1.0, 0.0]]).round().tolist(), model.predict_quantiles(x, [0.1, 0.5, 0.9]).shape
        ([3.0], (200, 3))
    """

    _saved = (*DIGLMEstimator._saved, "_label_column")
    _label_column: dict[str, Any] | None = None
    """The fields of a `ColumnSpec`: the labels' sign and decimals."""

    def predict(self, X: Any) -> Array:
        """The mean of y for each row."""
        mean = self._mean(X)
        return self._clip(mean) if self.family is None else mean

    def predict_quantiles(self, X: Any, levels: Sequence[float] | Array) -> Array:
        """The label's conformal quantiles at `levels` between 0 and 1, of the shape (rows, levels)."""
        quantiles = self._by_blocks(
            lambda table: marginal_quantiles(self.model_, levels=levels, **self._inputs(table)), X
        )
        return self._clip(quantiles)

    def predict_interval(self, X: Any, level: float = 0.95) -> Array:
        """The lower and upper end of the central conformal prediction interval, of the shape (rows, 2)."""
        return self.predict_quantiles(X, interval_tails(level))

    def details(self, X: Any) -> dict[str, Array]:
        lower, upper = self.predict_interval(X).T
        return {"lower 95%": lower, "upper 95%": upper} | self._outlier_column(X)

    def _learn_label_values(self, y: Array) -> None:
        (labels,) = representative_rows(y)
        labels = labels[np.isfinite(labels)]
        column = ColumnSpec.describe(labels, "continuous", "y") if len(labels) else ColumnSpec()
        # Rare counts, and labels with an offset, may pass 1 although no training row did.
        if column.high == 1 and (self.offset or (labels == labels.round()).all()):
            column = attrs.evolve(column, high=np.inf)
        self._label_column = attrs.asdict(column)

    def _nearest_valid(self, y: Array) -> Array:
        if self._label_column is None:
            return y
        valid = ColumnSpec(**self._label_column).nearest_valid(y)
        # Rounding must not make a 0 of a label that is always above it.
        return np.where(self.model_.family.valid(valid), valid, y)

    def _clip(self, y: Array) -> Array:
        """Keep the labels' sign, and keep shares below 1."""
        if self._label_column is None:
            return y
        return np.asarray(np.clip(y, self._label_column["low"], self._label_column["high"]))

    def _encode_labels(self, labels: Table) -> Array:
        return NumberFormat().read(labels, "y")

    def _decode_labels(self, y: Array) -> Array:
        is_whole = ((y == y.round()) & (abs(y) < MAX_EXACT_INTEGER)).all()
        return y.astype(np.int64) if is_whole else y
