"""A model that Karush does not train, with a threshold on its scores for each group."""

from collections.abc import Collection, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array
from karush.core.dispatch import backend_of, get_backend
from karush.core.errors import InputError, unknown
from karush.core.module import Module
from karush.core.problem import Batch, Evaluation, Problem
from karush.core.solver import Snapshot
from karush.core.storage import Record
from karush.plugins.rates.compile.columns import ABSENT, combinations
from karush.plugins.rates.compile.counts import MAX_GROUPS, Group
from karush.plugins.rates.compile.program import Program, ratio
from karush.plugins.rates.compile.rows import Dataset, Rows, hashes_of, read_features, read_rows
from karush.plugins.rates.language.expressions import Criterion
from karush.plugins.rates.scorers import Scorer
from karush.plugins.rates.train.scoring import as_scores, score
from karush.toolkit.data.host import host_array, opened, plain
from karush.toolkit.data.lazy import Values, filled, is_lazy, lazily
from karush.toolkit.data.spool import computed
from karush.toolkit.training.networks import as_network


@attrs.frozen(eq=False)
class ThresholdScorer(Scorer):
    """`source` is a network, an estimator or a function of x. None means that x holds the scores."""

    source: Any
    classes: Array
    columns: tuple[str, ...] = ()
    groups: tuple[Group, ...] = ()
    _numbers: WeakKeyDictionary[Rows, Values] = attrs.field(init=False, factory=WeakKeyDictionary)
    """Each member of a mixture asks for the groups of the same rows."""

    def read(self, data: Dataset, columns: Collection[str]) -> Rows:
        """The rows hold their scores in place of their features."""
        scores = self._scores(data.x)
        rows = read_rows(self.classes, attrs.evolve(data, x=scores), columns)
        try:
            features = lazily(lambda block: np.nan_to_num(block.astype(np.float32), nan=-1e30), opened(data.x))
            hashes = hashes_of(features, data.key)
        except (TypeError, ValueError):
            return rows
        return attrs.evolve(rows, hashes=hashes if is_lazy(rows.x) else np.asarray(hashes))

    def for_groups_in(self, rows: Rows) -> "ThresholdScorer":
        groups = tuple(self._combinations(rows)[1])
        if len(groups) > MAX_GROUPS:
            raise InputError(f"{self.columns} make {len(groups):,} groups, which is above the limit of {MAX_GROUPS:,}.")
        return attrs.evolve(self, groups=groups)

    def group_numbers(self, rows: Rows) -> Values:
        if rows not in self._numbers:
            self._numbers[rows] = self._look_up(rows)
        return self._numbers[rows]

    def _look_up(self, rows: Rows) -> Values:
        numbers, found = self._combinations(rows)
        known = {group: number for number, group in enumerate(self.groups)}
        if strangers := [group for group in found if group not in known]:
            error = unknown(f"group of {', '.join(self.columns)}:", _shown(strangers[0]), map(_shown, known))
            raise InputError(f"Only the groups in the fit have a threshold. {error}")
        return np.asarray(np.array([known[group] for group in found], int)[np.asarray(numbers)])

    def decide(self, values: Snapshot, rows: Rows, chosen: Array | None = None) -> Array:
        decisions: Array = (rows.x[:, 0] > values[0][self.group_numbers(rows)]).astype(np.uint8)
        return decisions if chosen is None else decisions[chosen]

    def criteria(self, values: Snapshot, rows: Rows, criteria: Sequence[Criterion]) -> list[float]:
        raise InputError(f"Thresholds cannot change {criteria[0]}. Use an objective made of rates.")

    def model(self, values: Snapshot, alone: bool) -> Any:
        """The threshold for each group."""
        return dict(zip(map(_shown, self.groups), values[0].tolist(), strict=True))

    def to_record(self, values: Snapshot) -> Record:
        layout = {"columns": self.columns, "groups": self.groups}
        return {"kind": "thresholds", "model": self.source, "needs_model": self.source is not None, **layout}

    def _combinations(self, rows: Rows) -> tuple[Values, list[Group]]:
        columns = [rows.columns[name] for name in self.columns]
        if any((column.codes == ABSENT).any() for column in columns):
            raise InputError(f"Every data set needs the columns {self.columns}, which choose a row's threshold.")
        numbers, examples = combinations([filled(rows.x, 0), *(column.codes for column in columns)])
        return numbers, [tuple(column.values[column.codes[row]] for column in columns) for row in examples]

    def _scores(self, x: Any) -> Values:
        if isinstance(self.source, Module) or backend_of(self.source):
            features = read_features(x)
            return score(as_network(self.source, features[:1], get_backend(self.source, x)), features, 2)
        scores = host_array(x if self.source is None else self._call(x))
        if scores.dtype.kind not in "biuf":
            raise InputError(f"Scores must be numbers, but got the dtype {scores.dtype}.")
        scores = np.asarray(as_scores(scores if scores.dtype == np.float32 else scores.astype(float), 2))
        if not np.isfinite(scores).all():
            raise InputError(f"The score for row {(row := np.isfinite(scores).argmin())} is {scores[row]}.")
        return -scores if self._is_reversed() else scores

    def _call(self, x: Any) -> Any:
        if is_lazy(x):
            return computed(lambda block: host_array(self._call(block)), x)
        for name in ("decision_function", "predict_proba", "__call__"):
            if hasattr(self.source, name):
                return getattr(self.source, name)(x)
        raise InputError(
            "For thresholds, the model must have decision_function or predict_proba, be a function of x, "
            f"or be None if x holds the scores, but got {type(self.source).__name__}."
        )

    def _is_reversed(self) -> bool:
        """An estimator scores its second class, which need not be the positive one."""
        own = getattr(self.source, "classes_", None)
        return own is not None and [*map(plain, own)] == [*map(plain, self.classes[::-1])]


class ThresholdProblem(Problem):
    """Fixed `scores`, with a threshold for each of the `groups`. It has no derivative, and needs no framework."""

    def __init__(self, program: Program, scorer: ThresholdScorer, margins: Array) -> None:
        self.program, self.margins = program, margins
        self.scores, self.groups = np.asarray(program.rows.x[:, 0]), scorer.group_numbers(program.rows)
        self.variables, self.inequalities = [np.zeros(len(scorer.groups))], program.names

    def table(self, thresholds: Array) -> Array:
        return self.program.tally.table(self.scores > thresholds[self.groups])

    def evaluate(self, batch: Batch, training: bool = True) -> Evaluation:
        objective, violations = self.program.read(ratio(*self.program.counts(self.table(self.variables[0]))))
        return Evaluation(objective, violations, lambda weights: ops.vecdot(weights, np.append(objective, violations)))


def _shown(group: Group) -> Any:
    return group[0] if len(group) == 1 else group
