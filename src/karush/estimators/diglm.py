"""DIGLMs for raw tables: they predict, sample and abstain."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from karush.core.arrays import Array
from karush.core.errors import unknown
from karush.estimators.base import Labelled, TableEstimator, classes_of, gathered
from karush.plugins.flows.tabular.spline_flow import SplineFlow
from karush.plugins.models.diglm import DIGLM
from karush.report import DensityAssessment
from karush.toolkit.tables.columns import distinct_values
from karush.toolkit.tables.encoder import TableEncoder
from karush.toolkit.tables.table import Table


class _DIGLMEstimator(TableEstimator):
    """Arguments that both estimators take.

    Args:
        family: A registered GLM family, or an instance of one.
        offset: The column of X that is added to the linear predictor. It is no feature.
        columns: Kinds by name, where the values mislead: "date", "categorical", or a flow's kind of numeric column.

    The others are those of `SplineFlow`, `DIGLM` and its `fit`. A missing label marks an unlabelled row.
    """

    encoder_: TableEncoder

    def __init__(
        self,
        family: Any = None,
        *,
        link: Any = None,
        density_weight: Any = None,
        penalty: float = 1.0,
        layers: int = 4,
        layer: str = "spline_coupling",
        bins: int = 8,
        hidden: Sequence[int] = (64, 64),
        columns: Mapping[str, str] | None = None,
        offset: str | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        optimizer: Any = None,
        validation: float | None = None,
        backend: str | None = None,
        random_state: Any = 0,
    ) -> None:
        self.family, self.link, self.density_weight = family, link, density_weight
        self.layers, self.layer, self.bins, self.hidden = layers, layer, bins, hidden
        self.penalty, self.columns, self.offset = penalty, columns, offset
        self.steps, self.batch_size, self.optimizer, self.validation = steps, batch_size, optimizer, validation
        self.backend, self.random_state = backend, random_state

    @property
    def needed_columns(self) -> list[str]:
        return [*super().needed_columns, *([self.offset] if self.offset else [])]

    def score_samples(self, X: Any) -> Array:
        """log p(x) for each row, in the units of its columns."""
        return self._by_blocks(lambda table: self.model_.log_prob(self.encoder_.matrix(table)), X)

    def is_outlier(self, X: Any, false_alarm_rate: float = 0.05) -> Array:
        """Which rows to abstain on. Of rows like the training data, the share `false_alarm_rate` is flagged."""
        return self._by_blocks(lambda table: self.model_.is_outlier(self.encoder_.matrix(table), false_alarm_rate), X)

    def sample(
        self, rows: int, *, offset: float | None = None, random_state: int | None = None
    ) -> tuple[dict[str, Array], Array]:
        """New rows as named columns, which any data frame takes, and their labels."""
        check_is_fitted(self)
        x, y = self.model_.sample(rows, offset=offset, seed=random_state)
        columns = self.encoder_.decode(x)
        if self.offset:
            columns[self.offset] = np.full(rows, offset)
        return columns, self._decode_labels(y)

    def assess_parts(self, parts: Iterable[Labelled], title: str) -> DensityAssessment:
        return DensityAssessment.of(title, self.model_, self.encoder_, **self._arguments(parts))

    def _fit(self, survey: Labelled, parts: Iterable[Labelled]) -> None:
        usual_family = self._learn_labels(survey.counted_labels)
        table = survey.table.without([self.offset] if self.offset else [])
        self.encoder_ = TableEncoder.fit(table, self.columns or {}, survey.weights)
        names, kinds = zip(*self.encoder_.layout(), strict=True)
        declared = {position: kind for position, kind in enumerate(kinds) if kind}
        flow = SplineFlow(
            len(names), self.layers, self.bins, self.hidden, columns=declared, names=names, layer=self.layer
        )
        model = DIGLM(flow, copy.deepcopy(self.family) or usual_family, link=self.link)
        options = {
            name: getattr(self, name)
            for name in ("density_weight", "penalty", "steps", "batch_size", "optimizer", "validation", "backend")
        }
        self.model_ = model.fit(**self._arguments(parts), seed=self._seed(), **options)

    def _arguments(self, parts: Iterable[Labelled]) -> dict[str, Any]:
        return gathered(
            {**self._inputs(part.table), "y": self._encode_labels(part.y), "weights": part.weights} for part in parts
        )

    def _inputs(self, table: Table) -> dict[str, Any]:
        return {"x": self.encoder_.matrix(table), "offset": table.numbers(self.offset) if self.offset else None}

    def _mean(self, X: Any) -> Array:
        return self._by_blocks(lambda table: self.model_.predict(**self._inputs(table)), X)

    def _outlier_column(self, X: Any) -> dict[str, Array]:
        return {"outlier": self.is_outlier(X)} if self.model_.flow.calibration else {}

    @abstractmethod
    def _learn_labels(self, y: Array) -> str:
        """Take what is needed from the training labels, and name the family that suits them."""

    @abstractmethod
    def _encode_labels(self, y: Array) -> Array: ...

    @abstractmethod
    def _decode_labels(self, y: Array) -> Array: ...


class DIGLMClassifier(ClassifierMixin, _DIGLMEstimator):  # type: ignore[misc]
    """A DIGLM for any labels. The family is Bernoulli for two classes, and categorical for more."""

    def predict_proba(self, X: Any) -> Array:
        """A column for each of `classes_`."""
        mean = self._mean(X)
        return mean if mean.ndim == 2 else np.column_stack([1 - mean, mean])

    def predict(self, X: Any) -> Array:
        return self._decode_labels(self.predict_proba(X).argmax(axis=1))

    def details(self, X: Any) -> dict[str, Array]:
        columns = zip(self.classes_, self.predict_proba(X).T, strict=True)
        return {f"probability {label}": column for label, column in columns} | self._outlier_column(X)

    def _learn_labels(self, y: Array) -> str:
        self.classes_ = classes_of(y)
        return "bernoulli" if len(self.classes_) == 2 else "categorical"

    def _encode_labels(self, y: Array) -> Array:
        codes = {None: np.nan} | {label: code for code, label in enumerate(self.classes_.tolist())}
        labels, positions = distinct_values(Table({"y": y}, np.arange(len(y))), "y", self.classes_.tolist())
        if strangers := set(labels.tolist()) - codes.keys():
            raise unknown("label", min(strangers, key=str), self.classes_)
        return np.array([codes[label] for label in labels.tolist()], float).take(positions)

    def _decode_labels(self, y: Array) -> Array:
        return np.asarray(self.classes_[y.astype(int)])


class DIGLMRegressor(RegressorMixin, _DIGLMEstimator):  # type: ignore[misc]
    """A DIGLM for amounts and counts. The family is Gaussian unless another is named."""

    def predict(self, X: Any) -> Array:
        """The mean of y."""
        return self._mean(X)

    def predict_interval(self, X: Any, level: float = 0.95) -> Array:
        """The lower and upper end of the central prediction interval, as two columns."""
        return self._by_blocks(
            lambda table: np.column_stack(self.model_.interval(level=level, **self._inputs(table))), X
        )

    def details(self, X: Any) -> dict[str, Array]:
        lower, upper = self.predict_interval(X).T
        return {"lower 95%": lower, "upper 95%": upper} | self._outlier_column(X)

    def _learn_labels(self, y: Array) -> str:
        return "gaussian"

    def _encode_labels(self, y: Array) -> Array:
        return Table({"y": y}, np.arange(len(y))).numbers("y")

    def _decode_labels(self, y: Array) -> Array:
        return y.astype(np.int64) if ((y == y.round()) & (abs(y) < 2**53)).all() else y
