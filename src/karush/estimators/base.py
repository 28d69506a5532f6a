"""What the estimators share: checks in scikit-learn's manner, the encoder, reports and the file."""

import hashlib
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from numbers import Integral
from typing import Any, ClassVar, Self

import attrs
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.solver import History
from karush.core.storage import Record, Saveable, encode
from karush.report import Assessment, Report
from karush.toolkit.data.inputs import row_weights
from karush.toolkit.data.streams import is_stream, spool
from karush.toolkit.tables import coded
from karush.toolkit.tables.encoder import TableEncoder
from karush.toolkit.tables.table import Table, as_column, as_table
from karush.toolkit.training.workers import current_workers, distributed_fit, require_same

_CHECKED_ROWS, _MIN_CHECKED = 200, 20


@attrs.frozen(eq=False)
class Labelled:
    """Rows with their labels and weights. `given` is the table in the user's own form."""

    table: Table
    y: Array
    weights: Array | None = None
    given: Any = None

    @property
    def counted_labels(self) -> Array:
        return self.y if self.weights is None else self.y[self.weights > 0]

    def parts(self) -> Iterator["Labelled"]:
        for rows in self.table.parts():
            yield Labelled(self.table.take(rows), self.y[rows], None if self.weights is None else self.weights[rows])


class TableEstimator(BaseEstimator, Saveable):  # type: ignore[misc]
    """After `fit`, `model_` is the fitted Karush model and `encoder_` makes its inputs."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "columns": [dict, None],
        "hidden": [list, tuple],
        "bins": [Integral],
        "steps": [Integral, None],
        "batch_size": [Integral, None],
        "random_state": ["random_state"],
    }
    _saved: ClassVar[tuple[str, ...]] = ("model_", "n_features_in_", "roles_")
    encoder_: TableEncoder | None
    roles_: dict[str, str]
    """The names of the "target" and "weights" columns, where they are known."""

    @property
    def history_(self) -> History:
        history: History = self.model_.history
        return history

    @property
    def needed_columns(self) -> list[str]:
        """The columns that `predict` reads."""
        return self.encoder_.names if self.encoder_ else []

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        rows = self._begin(X, y, sample_weight)
        self._fit_together(rows, self._parts(rows))
        return self

    def fit_parts(self, survey: Labelled, parts: Iterable[Labelled]) -> Self:
        """Fit on rows that come in parts. The encoder learns from `survey`, which must have each of the labels."""
        self._fit_together(self._begin(survey.table, survey.y, survey.weights), parts)
        return self

    def assess(self, X: Any, y: Any, sample_weight: Any = None, *, title: str = "the rows given") -> Assessment:
        """What a report says of these labelled rows."""
        return self.assess_parts(self._parts(self._labelled(X, y, sample_weight)), title)

    @abstractmethod
    def assess_parts(self, parts: Iterable[Labelled], title: str) -> Assessment: ...

    @abstractmethod
    def details(self, X: Any) -> dict[str, Array]:
        """Named columns that say more of each prediction."""

    def report(self, X: Any, y: Any, sample_weight: Any = None) -> Report:
        """A page about these labelled rows. It shows in a notebook, and its `save` writes one HTML file."""
        return Report(repr(self), [self.assess(X, y, sample_weight)], self.history_, self.constraint_names)

    @property
    def constraint_names(self) -> tuple[str, ...]:
        return ()

    def to_record(self) -> Record:
        check_is_fitted(self)
        fitted = {name: getattr(self, name) for name in self._saved}
        listed = {
            name: getattr(self, name).tolist() for name in ("classes_", "feature_names_in_") if hasattr(self, name)
        }
        options = {name: value for name, value in self.get_params(deep=False).items() if _is_storable(value)}
        return {
            "options": options,
            "encoder": self.encoder_ and self.encoder_.to_record(),
            "fitted": fitted,
            "lists": listed,
        }

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        estimator = cls(**record["options"])
        estimator.encoder_ = record["encoder"] and TableEncoder.from_record(record["encoder"])
        for name in cls._saved:
            setattr(estimator, name, record["fitted"][name])
        for name in {"classes_", "feature_names_in_"} & record["lists"].keys():
            values = record["lists"][name]
            setattr(estimator, name, np.array(values, object if isinstance(values[0], str) else None))
        return estimator

    def __sklearn_is_fitted__(self) -> bool:
        return getattr(self, "model_", None) is not None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    @abstractmethod
    def _fit(self, survey: Labelled, parts: Iterable[Labelled]) -> None: ...

    def _fit_together(self, survey: Labelled, parts: Iterable[Labelled]) -> None:
        """Encoders that learnt from different shards would give one feature different meanings."""
        with distributed_fit(backend=self.backend, trains=getattr(self, "estimator", None) is None):
            if current_workers().size > 1:
                digest = hashlib.sha256()
                for column in (*survey.table.columns.values(), survey.y):
                    digest.update(repr(np.asarray(column).tolist()).encode())
                require_same(digest.digest(), "their tables, of which an estimator needs all rows on each")
            self._fit(survey, parts)

    def _parts(self, rows: Labelled) -> Iterable[Labelled]:
        return rows.parts()

    def _begin(self, X: Any, y: Any, sample_weight: Any) -> Labelled:
        """Check the arguments of `fit`, and forget any earlier one."""
        self.model_: Any = None
        try:
            self._validate_params()
        except ValueError as error:
            raise InputError(str(error)) from error
        if is_stream(X):
            raise InputError(
                "An estimator takes a table. Give a stream to rates.fit or DIGLM.fit, or a file to karush fit."
            )
        table = as_table(X)
        if table.rows < 2:
            raise InputError(f"A fit needs at least 2 rows, but got n_samples={table.rows}.")
        self.n_features_in_ = len(table.columns)
        self.__dict__.pop("feature_names_in_", None)
        if table.named:
            self.feature_names_in_ = np.array(list(table.columns), object)
        self.roles_ = {"target": y.name} if isinstance(getattr(y, "name", None), str) and y.name else {}
        return Labelled(table, self._labels(y, table.rows), _weights(sample_weight, table.rows), X)

    def _labelled(self, X: Any, y: Any, sample_weight: Any) -> Labelled:
        table = self._table(X)
        return Labelled(table, self._labels(y, table.rows), _weights(sample_weight, table.rows), X)

    def _labels(self, y: Any, rows: int) -> Array:
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        labels: Array = column_or_1d(as_column(y), warn=True)
        if len(labels) != rows:
            raise InputError(f"X has {rows} rows, but y has {len(labels)}.")
        return labels

    def _table(self, X: Any) -> Table:
        """Columns are matched by name if both tables have names, and otherwise by position."""
        check_is_fitted(self)
        table, names = as_table(X), getattr(self, "feature_names_in_", None)
        if table.named and names is not None:
            return table
        if len(table.columns) != self.n_features_in_:
            raise InputError(
                f"X has {len(table.columns)} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        names = [f"x{index}" for index in range(self.n_features_in_)] if names is None else names
        return attrs.evolve(table, columns=dict(zip(names, table.columns.values(), strict=True)))

    def _by_blocks(self, function: Callable[[Table], Array], X: Any) -> Array:
        table = self._table(X)
        if table.rows >= _MIN_CHECKED:
            self._warn_if_unlike(table.take(slice(_CHECKED_ROWS)))
        parts = list(table.parts())
        return np.concatenate([function(table.take(rows) if len(parts) > 1 else table) for rows in parts])

    def _warn_if_unlike(self, table: Table) -> None:
        for name, unseen in self.encoder_.unseen(table).items() if self.encoder_ else ():
            if unseen.mean() > 0.5:
                warnings.warn(
                    f"Most rows of the column {name!r} hold values or gaps that the fit never saw.", stacklevel=2
                )

    def _seed(self) -> int:
        given = self.random_state
        return int(given if isinstance(given, Integral) else check_random_state(given).randint(2**31))


def gathered(batches: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """One batch as it is. More go to temporary files, from which a fit reads only what it needs at the time."""
    batches = iter(batches)
    if len(first := list(islice(batches, 2))) == 1:
        return first[0]
    return spool(**dict.fromkeys(first[0]) | {"x": chain(first, batches)})


def _weights(sample_weight: Any, rows: int) -> Array | None:
    if sample_weight is not None and not np.any(as_column(sample_weight)):
        raise InputError("Every sample_weight is zero, so no row is left.")
    return None if sample_weight is None else row_weights(as_column(sample_weight), rows)


def classes_of(y: Array) -> Array:
    """The sorted distinct labels, without the missing ones."""
    known = y[~is_missing(y)]
    if y.dtype.kind == "O" and not any(isinstance(label, str) for label in known):
        known = np.array(known.tolist())
    known = coded.distinct(known)[0] if known.dtype.kind == "O" else known
    check_classification_targets(known)
    if len(classes := np.unique(known)) < 2:
        raise InputError(f"A classifier needs two classes or more, but y has {len(classes)} class.")
    return classes


def is_missing(y: Array) -> Array:
    return np.asarray((y != y) | np.equal(y, np.array(None)) if y.dtype.kind in "fO" else np.zeros(len(y), bool))


def _is_storable(value: Any) -> bool:
    """A file holds plain values and registered components. Other arguments only matter to a new fit."""
    try:
        encode(value, {})
    except InputError:
        return False
    return True
