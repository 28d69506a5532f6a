"""What the estimators share: scikit-learn's conventions, the way from a table to a fit, reports and saving."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral
from typing import Any, ClassVar, Self

import attrs
import narwhals.stable.v2 as nw
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, is_classifier
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.solver import History
from karush.core.storage import Record, Saveable, encode
from karush.estimators.explaining import REASONS
from karush.estimators.rows import LabelledRows, TrainingRows
from karush.report import Assessment, ModelFacts, Report, fit_origin
from karush.toolkit.data import is_stream
from karush.toolkit.tables import NumberFormat, Table, TableEncoder, as_table, distinct_values
from karush.toolkit.training.workers import distributed_fit

_MIN_ROWS_COMPARED = 20
_MAX_ROWS_COMPARED = 200
"""How many rows of a later table are compared with the fit, to warn of a changed export. Fewer would be chance."""


class TableEstimator(BaseEstimator, Saveable):  # type: ignore[misc]
    """An estimator for raw tables. A subclass supplies `_fit`, `assess_parts`, `details` and its predictions.

    Attributes:
        model_: The fitted Karush model.
        encoder_: Makes the model's inputs. It is None if an outside estimator encodes the columns by itself.
        roles_: The names of the "target", "weights" and "counts" columns, where they are known.
        formats_: By name, how the fit's table spelt the numeric columns that are no features.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "columns": [dict, None],
        "hidden": [list, tuple],
        "bins": [Integral],
        "steps": [Integral, None],
        "batch_size": [Integral, None],
        "random_state": ["random_state"],
    }
    _saved: ClassVar[tuple[str, ...]] = ("model_", "n_features_in_", "roles_", "_origin")
    """The fitted attributes that go into the file as they are."""
    _has_target: ClassVar[bool] = True
    _takes_signed_weights: ClassVar[bool] = False
    """If so, `_fit` must read `LabelledRows.signed_weights`."""

    backend: str | None
    random_state: Any
    model_: Any = None
    encoder_: TableEncoder | None
    roles_: dict[str, str]
    formats_: dict[str, NumberFormat]
    _column_names: list[str] | None = None
    _origin: dict[str, Any]
    """What `fit_origin` records for a report."""

    @property
    def feature_names_in_(self) -> Array:
        """The names of the fit's columns. As in scikit-learn, the attribute is absent if they had none."""
        if self._column_names is None:
            raise AttributeError("feature_names_in_ is set only by a fit on named columns.")
        return np.array(self._column_names, object)

    @property
    def history_(self) -> History:
        history: History = self.model_.history
        return history

    @property
    def needed_columns(self) -> list[str]:
        """The columns that `predict` reads."""
        return self.encoder_.names if self.encoder_ else []

    @property
    def constraint_names(self) -> tuple[str, ...]:
        return ()

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, counts: Any = None) -> Self:
        """Fit on a table.

        Args:
            X: A data frame, an array or a sparse matrix, of the shape (rows, columns).
            y: The labels, of the shape (rows,).
            sample_weight: How much each row matters, as survey weights or money do. They are not evidence.
            counts: How many observations each row stands for, as whole numbers. They are evidence.
        """
        self._reset()
        if is_stream(X):
            raise InputError(
                "An estimator takes a table. Give a stream to rates.fit or DIGLM.fit, or a file to karush fit."
            )
        table = as_table(X)
        if table.rows < 2:
            raise InputError(f"A fit needs at least 2 rows, but got n_samples={table.rows}.")
        rows = self._label(table, X, y, sample_weight, counts)
        self.fit_parts(lambda: self._parts(rows))
        target = _name_of(y)
        self.roles_ = {"target": target} if target else {}
        return self

    def fit_parts(self, parts: Callable[[], Iterable[LabelledRows]]) -> Self:
        """Fit on rows that come in parts, as those of a large file do. Each call of `parts` gives all of them anew."""
        self._reset()
        with distributed_fit(backend=self.backend, trains=self._trains_network):
            rows = TrainingRows.read(parts, count_labels=is_classifier(self))
            sample = rows.survey.sample
            self.n_features_in_ = len(sample.columns)
            self._column_names = list(sample.columns) if sample.named else None
            self.roles_ = {}
            self.formats_ = {}
            self._origin = fit_origin(rows.survey)
            self._fit(rows)
        return self

    def assess(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, counts: Any = None, title: str = "the rows given"
    ) -> Assessment:
        """What a report says of these rows, and of their labels if the model has a target."""
        return self.assess_parts(self._labelled_parts(X, y, sample_weight, counts), title)

    @abstractmethod
    def assess_parts(self, parts: Iterable[LabelledRows], title: str) -> Assessment:
        """`assess` for rows that come in parts."""

    @abstractmethod
    def details(self, X: Any) -> dict[str, Array]:
        """Named columns that say more of each prediction."""

    def reason_codes(self, X: Any, count: int = REASONS) -> dict[str, Array]:
        """Named columns with the `count` columns that moved each prediction most. A model with no label has none."""
        return {}

    def report(self, X: Any, y: Any = None, sample_weight: Any = None, *, counts: Any = None) -> Report:
        """A page about these rows. It shows in a notebook, and its `save` writes one HTML file."""
        assessment = self.assess(X, y, sample_weight, counts=counts)
        return Report(repr(self), [assessment], self.history_, self.constraint_names)

    def describe(self) -> str:
        """How each column of the fit is used, and the kind of model."""
        lines = [self.encoder_.describe(self._names_in())] if self.encoder_ else []
        return "\n".join([*lines, f"model: {type(self).__name__}"])

    def to_record(self) -> Record:
        check_is_fitted(self)
        encoder = self._encoder_without_rare_values()
        return {
            "options": {name: value for name, value in self.get_params(deep=False).items() if _is_storable(value)},
            "encoder": None if encoder is None else encoder.to_record(),
            "fitted": {name: getattr(self, name) for name in self._saved},
            "formats": {name: attrs.asdict(number_format) for name, number_format in self.formats_.items()},
            "lists": {} if self._column_names is None else {"feature_names_in_": self._column_names},
        }

    @classmethod
    def upgrade_record(cls, record: Record, version: int) -> Record:
        return {"formats": {}, **record, "fitted": {**record["fitted"], "_origin": {}}}

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        estimator = cls(**record["options"])
        estimator.encoder_ = None if record["encoder"] is None else TableEncoder.from_record(record["encoder"])
        for name in cls._saved:
            setattr(estimator, name, record["fitted"][name])
        estimator.formats_ = {name: NumberFormat(**fields) for name, fields in record["formats"].items()}
        estimator._column_names = record["lists"].get("feature_names_in_")
        return estimator

    def __sklearn_is_fitted__(self) -> bool:
        return self.model_ is not None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.input_tags.sparse = True
        return tags

    @abstractmethod
    def _fit(self, rows: TrainingRows) -> None:
        """Set `encoder_` from `rows.survey`, and then `model_` from `rows.parts()`."""

    @property
    def _trains_network(self) -> bool:
        """Whether a fit needs a framework, and so may be shared among workers."""
        return True

    @property
    def _facts(self) -> ModelFacts:
        return ModelFacts(self.describe(), **self._origin)

    def _parts(self, rows: LabelledRows) -> Iterable[LabelledRows]:
        """The parts in which a table in memory is encoded."""
        return rows.parts()

    def _common_codes(self) -> Mapping[str, Collection[int]]:
        """By column, the levels that the model shows to be common, and whose text it needs."""
        return {}

    def _encoder_without_rare_values(self) -> TableEncoder | None:
        if self.encoder_ is None or not self.encoder_.may_hold_rare_values:
            return self.encoder_
        return self.encoder_.conceal(self._common_codes())

    def _reset(self) -> None:
        """Forget any earlier fit, so that a failed one leaves nothing to predict with."""
        self.model_ = None
        try:
            self._validate_params()
        except ValueError as error:
            raise InputError(str(error)) from error

    def _label(self, table: Table, X: Any, y: Any, sample_weight: Any, counts: Any) -> LabelledRows:
        if y is None and self._has_target:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        return LabelledRows.of(table, X, y, sample_weight, counts, signed=self._takes_signed_weights)

    def _labelled_parts(self, X: Any, y: Any, sample_weight: Any, counts: Any) -> Iterable[LabelledRows]:
        """The arguments of a call after the fit."""
        return self._parts(self._label(self._table(X), X, y, sample_weight, counts))

    def _names_in(self) -> list[str]:
        return self._column_names or [f"x{index}" for index in range(self.n_features_in_)]

    def _table(self, X: Any) -> Table:
        check_is_fitted(self)
        return self._named_table(X)

    def _named_table(self, X: Any) -> Table:
        """X under the fit's names, with its text parsed. Columns match by position unless both tables have names."""
        table = as_table(X)
        if not table.named or self._column_names is None:
            if len(table.columns) != self.n_features_in_:
                raise InputError(
                    f"X has {len(table.columns)} features, but {type(self).__name__} is expecting "
                    f"{self.n_features_in_} features as input."
                )
            table = attrs.evolve(table, columns=dict(zip(self._names_in(), table.columns.values(), strict=True)))
        return self.encoder_.parse(table) if self.encoder_ else table

    def _by_blocks(self, function: Callable[[Table], Array], X: Any) -> Array:
        """A function of each row of X, computed a part at a time."""
        table = self._table(X)
        if self.encoder_ and table.rows >= _MIN_ROWS_COMPARED:
            _warn_if_unlike(self.encoder_, table.take(slice(None, None, 1 + table.rows // _MAX_ROWS_COMPARED)))
        return np.concatenate([function(part) for part in table.parts()])

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31))


class TableClassifier(ClassifierMixin, TableEstimator):  # type: ignore[misc]
    """A `TableEstimator` whose labels are classes. They match in any letter case or spacing.

    Attributes:
        classes_: The sorted distinct labels.
    """

    classes_: Array

    def label_codes(self, table: Table, name: str) -> Array:
        """Each label's position in `classes_` as a float, with NaN for a gap. Any other label is an error."""
        classes = self.classes_.tolist()
        labels, positions = distinct_values(table, name, classes)
        codes = {None: np.nan} | {label: code for code, label in enumerate(classes)}
        is_unknown = np.array([label not in codes for label in labels.tolist()], bool)
        if is_unknown.any():
            raise table.error(name, is_unknown[positions], f"is not among the labels {classes}.")
        return np.array([codes[label] for label in labels.tolist()], float)[positions]

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, counts: Any = None) -> float:
        """The share of the labelled rows that `predict` gets right."""
        predicted = self.predict(X)
        rows = self._label(as_table(X), X, y, sample_weight, counts)
        labels, positions = distinct_values(rows.labels, "y", self.classes_.tolist())
        masses = np.where(np.equal(labels, np.array(None))[positions], 0, rows.table.row_masses())
        is_right = labels.astype(object)[positions] == predicted.astype(object)
        return float(np.average(is_right, weights=masses))

    def to_record(self) -> Record:
        record = super().to_record()
        return {**record, "lists": {**record["lists"], "classes_": self.classes_.tolist()}}

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        classifier = super().from_record(record, architecture)
        classes = record["lists"]["classes_"]
        classifier.classes_ = np.array(classes, object if isinstance(classes[0], str) else None)
        return classifier


def _warn_if_unlike(encoder: TableEncoder, table: Table) -> None:
    for name, is_unseen in encoder.unseen(table).items():
        if is_unseen.mean() > 0.5:
            warnings.warn(f"Most rows of the column {name!r} hold values or gaps that the fit never saw.", stacklevel=4)
    for name in encoder.rescaled(table):
        warnings.warn(f"The numbers in the column {name!r} are of another size than at the fit.", stacklevel=4)


def _name_of(y: Any) -> str | None:
    series = nw.from_native(y, series_only=True, pass_through=True)
    return series.name if isinstance(series, nw.Series) and isinstance(series.name, str) else None


def _is_storable(value: Any) -> bool:
    """A file holds plain values and registered components. Other arguments only matter to a new fit."""
    try:
        encode(value, {})
    except InputError:
        return False
    return True
