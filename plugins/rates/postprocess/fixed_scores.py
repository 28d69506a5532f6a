"""Decisions by a threshold for each group, on the scores of a model that Karush does not change."""

from collections.abc import Collection, Sequence
from typing import Any, Self
from weakref import WeakKeyDictionary

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array
from karush.core.dispatch import backend_for_loading, backend_of, get_backend, holder_of
from karush.core.errors import InputError, unknown
from karush.core.module import Module
from karush.core.solver import Snapshot
from karush.core.storage import Record, Saveable
from karush.plugins.rates.compile.cells import MAX_GROUPS, Group
from karush.plugins.rates.compile.rows import CodedRows, read_rows
from karush.plugins.rates.evaluate.disclosure import is_small
from karush.plugins.rates.language.expressions import Criterion
from karush.plugins.rates.scorer import Scorer
from karush.plugins.rates.train.scoring import as_scores, score
from karush.toolkit.data import (
    ABSENT,
    Dataset,
    InputLayout,
    Values,
    as_values,
    check_aligned,
    full_column,
    map_lazily,
    map_once,
    number_combinations,
    python_value,
    to_array,
)
from karush.toolkit.training import as_network

_SCORE_METHODS = ("decision_function", "predict_proba", "__call__")
"""How another library's model gives its scores, in order of preference."""
_OTHERS: Group = ()
"""Stands for every group with no threshold of its own. With no columns, that is all rows."""
_MISSING_VALUE = -1e30
"""Stands for NaN in a row's hash, since NaN has many bit patterns."""


@attrs.frozen(eq=False)
class ThresholdScorer(Scorer):
    """A candidate is one array, with a threshold for each of the `groups`. A decision is positive above it."""

    source: Any
    """A network, an estimator or a function of x. None means that x holds the scores."""
    classes: Array
    columns: tuple[str, ...] = ()
    groups: tuple[Group, ...] = ()
    _group_numbers: WeakKeyDictionary[CodedRows, Values] = attrs.field(init=False, factory=WeakKeyDictionary)
    """Each candidate asks for the groups of the same rows."""

    @classmethod
    def from_record(cls, record: Record, model: Any, classes: Array, values: Snapshot) -> Self:
        if isinstance(record["model"], Module) and not model.is_placed:
            _restore_variables(model, record)
        return cls(model, classes, record["columns"], record["groups"])

    def for_groups_in(self, rows: CodedRows) -> Self:
        """The same scorer, with the groups that `rows` have. Those that are too small to hide a row are pooled."""
        numbers, groups = self._find_groups(rows)
        if len(groups) > MAX_GROUPS:
            raise InputError(f"{self.columns} make {len(groups):,} groups, which is above the limit of {MAX_GROUPS:,}.")
        sizes = np.bincount(np.asarray(numbers), None if rows.data.counts is None else np.asarray(rows.data.counts))
        pooled = (_OTHERS if is_small(size) else group for group, size in zip(groups, sizes, strict=True))
        return attrs.evolve(self, groups=tuple(dict.fromkeys(pooled)))

    def read(self, data: Dataset, columns: Collection[str]) -> CodedRows:
        """The rows hold their scores in place of their features, which may be anything that the source takes."""
        check_aligned(x=data.x, y=data.y, groups=data.groups, weights=data.weights, counts=data.counts, key=data.key)
        scored = data.replace(x=self._score_features(data.x, data.layout), layout=None)
        # Distinct rows may share a score, so their features tell them apart wherever those are numbers.
        return read_rows(self.classes, scored, columns, hashed=_numeric_features(data.x))

    def source_scores(self, rows: CodedRows) -> Values:
        """The scores that the thresholds apply to, (n,)."""
        return rows.x[:, 0]

    def group_numbers(self, rows: CodedRows) -> Values:
        """Each row's position among the `groups`."""
        if rows not in self._group_numbers:
            self._group_numbers[rows] = self._look_up_groups(rows)
        return self._group_numbers[rows]

    def scores(self, values: Snapshot, rows: CodedRows) -> Values:
        return self.source_scores(rows) - values[0][self.group_numbers(rows)]

    def group_effects(self, values: Snapshot, rows: CodedRows) -> Values:
        return (values[0].mean() - values[0])[self.group_numbers(rows)]

    def decide(self, values: Snapshot, rows: CodedRows, chosen: Array | None = None) -> Array:
        thresholds = values[0][self.group_numbers(rows)]
        decisions: Array = (self.source_scores(rows) > thresholds).astype(np.uint8)
        return decisions if chosen is None else decisions[chosen]

    def criteria(self, values: Snapshot, rows: CodedRows, criteria: Sequence[Criterion]) -> list[float]:
        raise InputError(f"Thresholds cannot change {criteria[0]}. Use an objective made of rates.")

    def add_shift(self, values: Snapshot, shift: float | Array) -> Snapshot:
        return [values[0] - shift]

    def model(self, values: Snapshot, is_only_member: bool) -> Any:
        """The threshold for each group."""
        return dict(zip(map(_group_name, self.groups), values[0].tolist(), strict=True))

    @property
    def scoring_model(self) -> Any:
        return self.source

    def to_record(self, values: Snapshot) -> Record:
        return {
            "kind": "thresholds",
            "model": self.source,
            "needs_model": self.source is not None,
            "columns": self.columns,
            "groups": self.groups,
            **_variables_record(self.source),
        }

    def _find_groups(self, rows: CodedRows) -> tuple[Values, list[Group]]:
        """The combinations of the `columns` that `rows` have, after each row's position among them."""
        columns = [rows.columns[name] for name in self.columns]
        if any((column.codes == ABSENT).any() for column in columns):
            raise InputError(f"Every data set needs the columns {self.columns}, which choose a row's threshold.")
        numbers, examples = number_combinations([full_column(rows.x, 0), *(column.codes for column in columns)])
        return numbers, [tuple(column.values[column.codes[row]] for column in columns) for row in examples]

    def _look_up_groups(self, rows: CodedRows) -> Values:
        numbers, found = self._find_groups(rows)
        known = {group: number for number, group in enumerate(self.groups)}
        for group in found:
            if group not in known and _OTHERS not in known:
                error = unknown(f"group of {', '.join(self.columns)}:", _group_name(group), map(_group_name, known))
                raise InputError(f"Only the groups in the fit have a threshold. {error}")
        renumbering = np.array([known[group if group in known else _OTHERS] for group in found], int)
        return np.asarray(renumbering[np.asarray(numbers)])

    def _score_features(self, x: Any, layout: InputLayout | None) -> Values:
        if isinstance(self.source, Module) or backend_of(self.source):
            features = Dataset(x).check().x
            is_placed = isinstance(self.source, Module) and self.source.is_placed
            backend = holder_of(self.source) if is_placed and not backend_of(x) else get_backend(self.source, x)
            network = as_network(self.source, features[:1], backend, layout=layout)
            return score(network, features, classes=2)
        if self.source is not None:
            unpack = layout.unpack if layout else lambda block: block
            x = map_once(lambda block: to_array(_call_estimator(self.source, unpack(block))), x)
        output = to_array(x)
        if output.dtype.kind not in "biuf":
            raise InputError(f"Scores must be numbers, but got the dtype {output.dtype}.")
        if output.dtype != np.float32:
            output = output.astype(float)
        scores = np.asarray(as_scores(output, classes=2))
        is_finite = np.isfinite(scores)
        if not is_finite.all():
            row = is_finite.argmin()
            raise InputError(f"The score for row {row} is {scores[row]}.")
        return -scores if _scores_negative_class(self.source, self.classes) else scores


def _variables_record(source: Any) -> Record:
    """A file names a registered module and its arguments, which say nothing of what it has learnt."""
    if not isinstance(source, Module) or isinstance(source, Saveable):
        return {}
    is_float64 = any(ops.dtype(parameter) == "float64" for parameter in source.stored_parameters())
    return {"state": source.state(), "dtype": "float64" if is_float64 else "float32"}


def _restore_variables(model: Module, record: Record) -> None:
    if "state" not in record:
        raise InputError(f"it lacks the parameters of the {type(model).__name__} under its thresholds. Fit it again.")
    model.build(backend=backend_for_loading(), dtype=record["dtype"]).load_state(record["state"])


def _numeric_features(x: Any) -> Values:
    """x as numbers with no NaN, or None if it holds anything else."""

    def without_nan(block: Array) -> Array:
        return block if block.dtype.kind in "biu" else np.nan_to_num(block.astype(float), nan=_MISSING_VALUE)

    try:
        return map_lazily(without_nan, as_values(x))
    except (TypeError, ValueError):
        return None


def _call_estimator(estimator: Any, x: Any) -> Any:
    for name in _SCORE_METHODS:
        if hasattr(estimator, name):
            return getattr(estimator, name)(x)
    raise InputError(
        "For thresholds, the model must have decision_function or predict_proba, be a function of x, "
        f"or be None if x holds the scores, but got {type(estimator).__name__}."
    )


def _scores_negative_class(estimator: Any, classes: Array) -> bool:
    """A scikit-learn estimator scores the second of its `classes_`, which need not be the positive one."""
    own_classes = getattr(estimator, "classes_", None)
    return own_classes is not None and [*map(python_value, own_classes)] == [*map(python_value, classes[::-1])]


def _group_name(group: Group) -> object:
    """The value itself where there is one column, and else the tuple."""
    return group[0] if len(group) == 1 else group
