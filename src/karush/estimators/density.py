"""`TableDensity`: a generative model of a raw table, for synthetic data, imputation and outlier detection."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import DensityMixin
from sklearn.utils.validation import check_is_fitted

from karush.core.arrays import Array
from karush.estimators import missing
from karush.estimators.assessing.density import assess_density
from karush.estimators.base import TableEstimator
from karush.estimators.rows import LabelledRows, TrainingRows, gather_parts
from karush.plugins.flows.autoregressive import AutoregressiveDensity, Levels
from karush.report import DensityAssessment
from karush.report.density.assessment import FALSE_ALARM_RATE
from karush.toolkit.data import Dataset
from karush.toolkit.tables import Category, Table, TableEncoder

_MAX_LEVELS = 10_000
"""Of all categories together. Each level costs an output of the network for every row."""


class TableDensity(DensityMixin, TableEstimator):  # type: ignore[misc]
    """The joint distribution of a table's numbers, dates and categories, any of which may be missing.

    p(x) = prod_j p(x_j | x_1, ..., x_j-1), where one network gives each cell given any set of the others. Samples keep
    each column's range, decimals and point masses, and sums and products among the columns.

    Args:
        columns: Kinds by name, where the values mislead: "number", "date" or "categorical".
        hidden: The width of the network's state, and then that of each residual layer. The default is (64, 128, 128).
        steps: By default as many as the rows bear, within about a minute, or fewer if the held-out loss keeps rising.
        batch_size: By default 128, or fewer for a wide table.
        optimizer: A `karush.Optimizer`. The default is AdamW with a cosine schedule.
        validation: The share of rows to hold out, for early stopping and for the thresholds of `is_outlier`.
        backend: The framework that fits it. Everything after the fit needs only NumPy.
        random_state: Fixes the initial parameters and the batches.

    Example:
        >>> size = np.random.default_rng(0).lognormal(4, 0.3, 300).round(1)
        >>> table = {"size": size, "kind": np.where(size > 55, "house", "flat")}
        >>> model = TableDensity(hidden=(16, 16), steps=20).fit(table)
        >>> model.sample(2, given={"kind": "flat"})["kind"].tolist()
        ['flat', 'flat']
        >>> model.is_outlier({"size": np.array([50.0, 5000.0]), "kind": np.array(["flat", "flat"])}).tolist()
        [False, True]
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "columns": [dict, None],
        "hidden": [list, tuple, None],
        "steps": [Integral, None],
        "batch_size": [Integral, None],
        "random_state": ["random_state"],
    }
    _has_target = False
    _takes_signed_weights = True

    encoder_: TableEncoder

    def __init__(
        self,
        *,
        columns: Mapping[str, str] | None = None,
        hidden: Sequence[int] | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        optimizer: Any = None,
        validation: float | None = None,
        backend: str | None = None,
        random_state: Any = 0,
    ) -> None:
        self.columns = columns
        self.hidden = hidden
        self.steps = steps
        self.batch_size = batch_size
        self.optimizer = optimizer
        self.validation = validation
        self.backend = backend
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, counts: Any = None) -> Self:
        """Fit on a table.

        Args:
            X: A data frame, a dict of NumPy arrays or an array, of the shape (rows, columns).
            y: Ignored, as in scikit-learn. To model a target, leave it among the columns.
            sample_weight: How much each row matters. Some may be negative, if the density that they add up to is not.
            counts: How many observations each row stands for, as whole numbers.
        """
        return super().fit(X, None, sample_weight, counts=counts)

    def sample(
        self, rows: int, *, given: Mapping[str, Any] | None = None, random_state: int | None = None
    ) -> dict[str, Array]:
        """Draw new rows. A category that only a few training rows held comes out as "(other)".

        Args:
            rows: How many.
            given: A value for each of some columns. The rest are drawn given these.
            random_state: Makes the rows the same each time.

        Returns:
            Named columns of the shape (rows,), which any data frame takes. Values are missing as often as at the fit.
        """
        check_is_fitted(self)
        known = missing.given_values(self.encoder_, given)
        return self.encoder_.to_cells(self.model_.sample(rows, known, np.random.default_rng(random_state)))

    def log_prob(self, X: Any) -> Array:
        """log p(x) for each row, (rows,): of a probability for categories and whole numbers, and else of a density.

        In a column that had missing values at the fit, one is an outcome with its own probability. In any other it is
        integrated out.
        """
        return self._by_blocks(lambda table: self.model_.log_prob(*self._inputs(table)), X)

    def score_samples(self, X: Any) -> Array:
        """scikit-learn's name for `log_prob`."""
        return self.log_prob(X)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `log_prob`, by which a search can choose among settings."""
        return float(self.log_prob(X).mean())

    def is_outlier(self, X: Any, false_alarm_rate: float = 0.05) -> Array:
        """Which rows are unlike the training data, (rows,). Of rows like it, the share `false_alarm_rate` is flagged.

        So is a row with a missing value in a column that had none at the fit.
        """
        return self._by_blocks(lambda table: self.model_.is_outlier(*self._inputs(table), false_alarm_rate), X)

    def impute(self, X: Any, *, random_state: int | None = None) -> dict[str, Array]:
        """Fill in each missing value from the other cells of its row.

        Args:
            X: A table with the columns of the fit.
            random_state: Without one, a number becomes its conditional mean, to the nearest value that it can have, and
                a category its likeliest level. With one, they are drawn, as multiple imputation needs.

        Returns:
            The columns of X, each of the shape (rows,).
        """
        table = self._table(X)
        return missing.impute(self.encoder_, table, self.model_.sample_missing, random_state)

    def details(self, X: Any) -> dict[str, Array]:
        columns = {"log density": self.log_prob(X)}
        if self.model_.calibration and self.model_.calibration.can_test(FALSE_ALARM_RATE):
            columns["outlier"] = self.is_outlier(X, FALSE_ALARM_RATE)
        return columns

    def assess_parts(self, parts: Iterable[LabelledRows], title: str) -> DensityAssessment:
        return assess_density(self, parts, title, self._facts)

    def _fit(self, rows: TrainingRows) -> None:
        survey = rows.survey.with_declared(self.columns)
        self.encoder_ = TableEncoder.fit(survey, self.columns, max_levels=_MAX_LEVELS)
        arguments = gather_parts(
            {
                "x": self.encoder_.values(part.table),
                "weights": part.signed_weights,
                "counts": part.table.counts,
                "individuals": survey.identify(part.table),
            }
            for part in rows.parts()
        )
        categories = {
            position: Levels(len(column.levels), column.missing_code)
            for position, column in enumerate(self.encoder_.columns)
            if isinstance(column, Category)
        }
        self.model_ = AutoregressiveDensity.fit(
            Dataset(**arguments),
            categories,
            hidden=self.hidden,
            steps=self.steps,
            batch_size=self.batch_size,
            optimizer=self.optimizer,
            validation=self.validation,
            backend=self.backend,
            seed=self._seed(),
        )

    def _inputs(self, table: Table) -> tuple[Array, Array]:
        """The table's values, and which of them are unknown."""
        values = self.encoder_.values(table)
        return values, self.encoder_.gaps(table, values) & ~self.encoder_.models_gaps
