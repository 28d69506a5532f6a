"""Decisions from a cross-fit's estimates: by the plug-in rule, or by a threshold for each group.

Both scorers run the models once, as they read the rows, and keep the scores in the rows' `derived`. So the same rows
can also come with held-out scores.
"""

from collections.abc import Collection, Sequence
from typing import Any, Self

import attrs
import numpy as np

from karush.core import registry
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.model import ForeignModel, SelfFittingModel
from karush.core.solver import Snapshot
from karush.core.storage import Record
from karush.plugins.rates.compile.rows import CodedRows, read_rows
from karush.plugins.rates.crossfit.estimates import RowEstimates
from karush.plugins.rates.crossfit.multipliers import decisions_of, rule_scores
from karush.plugins.rates.evaluate.fingerprints import feature_numbers
from karush.plugins.rates.language.expressions import Criterion
from karush.plugins.rates.postprocess.fixed_scores import ThresholdScorer
from karush.plugins.rates.scorer import Scorer, require_row_shape
from karush.toolkit.data import Dataset, Values, check_aligned, map_lazily, map_once

_FINGERPRINT_ROWS = 32
_BITS_BEYOND_FLOAT64 = np.uint64(64 - 53)
"""Without this many of its bits, a 64-bit hash is exact as a float."""
_SMALLEST_CHANGE = 1e-9
"""A score this near to its intercept has no slope to speak of."""


def read_for(models: Sequence[SelfFittingModel], classes: Array, data: Dataset, columns: Collection[str]) -> CodedRows:
    """Rows whose x is a table of numbers that these models, or their auxiliary ones, take."""
    first = models[0]
    if isinstance(first, ForeignModel):
        check_aligned(x=data.x, y=data.y, groups=data.groups, weights=data.weights, counts=data.counts, key=data.key)
        # The numbers may leave out what the model reads, such as free text, so that tells rows apart as well.
        identities = Dataset(np.nan_to_num(np.asarray(feature_numbers(data.x), float))).with_hashes().hashes
        tags = (np.asarray(identities) >> _BITS_BEYOND_FLOAT64).astype(float)[:, None]
        return read_rows(classes, data.replace(x=first.as_numbers(data.x), context=tags), columns, tags, gaps=True)
    rows = read_rows(classes, data, columns, gaps=all(model.takes_gaps for model in models))
    if rows.x.ndim != 2:
        raise InputError(f"{type(first).__name__} takes a table of rows and columns, but x has {rows.x.ndim} axes.")
    return rows


class _EstimateScorer(Scorer):
    """What the two scorers share."""

    source: RowEstimates
    classes: Array
    features: int

    def read(self, data: Dataset, columns: Collection[str]) -> CodedRows:
        rows = read_for(self.source.label.models, self.classes, data, columns)
        require_row_shape(rows, (self.features,), data.x)
        if self._foreign_model is None:
            scores = map_once(lambda block: self.source.scores(block, block), rows.x)
        else:
            scores = self.source.scores(data.x, np.asarray(rows.x))
        return CodedRows(rows.data.replace(derived=scores))

    def label_probabilities(self, rows: CodedRows) -> Values:
        return map_lazily(self.source.label_probabilities, rows.data.derived)

    @property
    def is_outside_model(self) -> bool:
        return self._foreign_model is not None and self._foreign_model.is_frozen

    @property
    def scoring_model(self) -> RowEstimates:
        return self.source

    @property
    def can_store_model(self) -> bool:
        try:
            for kind in {type(model) for model in self.source.models}:
                registry.name_of(kind)
        except InputError:
            return False
        return True

    @property
    def _foreign_model(self) -> ForeignModel | None:
        model = self.source.label.models[0]
        return model if isinstance(model, ForeignModel) else None

    def _shared_record(self) -> Record:
        fingerprint = None if self.can_store_model else self._fingerprint()
        return {"model": self.source, "needs_model": True, "features": self.features, "fingerprint": fingerprint}

    def _require_same_model(self, record: Record) -> None:
        if not isinstance(self.source, RowEstimates):
            raise InputError(f"architecture= must be the classifier's scoring_model, but got {self.source!r:.100}.")
        saved = record["fingerprint"]
        if saved is not None and not _are_close(saved, self._fingerprint()):
            raise InputError("its decisions are for a model with other scores. Pass the classifier's scoring_model.")

    def _fingerprint(self) -> Array:
        """Scores on made-up rows, by which models that are not in the file are known again."""
        if self._foreign_model is not None:
            return np.zeros(0)
        made_up = np.sin(np.arange(_FINGERPRINT_ROWS * self.features) ** 2).reshape(_FINGERPRINT_ROWS, -1)
        return self.source.scores(made_up, made_up)


def _are_close(saved: Array, found: Array) -> bool:
    return saved.shape == found.shape and np.allclose(saved, found)


@attrs.frozen(eq=False, kw_only=True)
class PluginScorer(_EstimateScorer):
    """A candidate is one array, with a weight for each direction and decision. It needs no group column."""

    source: RowEstimates
    classes: Array
    features: int

    @classmethod
    def from_record(cls, record: Record, model: Any, classes: Array, values: Snapshot) -> Self:
        scorer = cls(source=model, classes=classes, features=record["features"])
        scorer._require_same_model(record)
        return scorer

    def scores(self, values: Snapshot, rows: CodedRows) -> Values:
        return map_lazily(lambda scores: self._apply(values, scores), rows.data.derived)

    def decide(self, values: Snapshot, rows: CodedRows, chosen: Array | None = None) -> Array:
        scores = np.asarray(rows.data.derived)
        return decisions_of(self._apply(values, scores if chosen is None else scores[chosen]))

    def contributions(self, values: Snapshot, rows: CodedRows) -> Array:
        """The rule is not linear in the models' scores, so each gets the slope of its chord from the intercepts."""
        by_score = self.source.contributions(np.asarray(rows.x))
        baseline = by_score[..., -1]
        scores = np.asarray(rows.data.derived)
        changes = scores - baseline
        at_baseline = self._apply(values, baseline).reshape(len(scores), -1)
        gains = np.zeros((*at_baseline.shape, scores.shape[1]))
        # What a score gains depends on which were moved before it, so this is the mean of two opposite orders.
        for order in (range(scores.shape[1]), reversed(range(scores.shape[1]))):
            moved = baseline.copy()
            before = at_baseline
            for column in order:
                moved[:, column] = scores[:, column]
                after = self._apply(values, moved).reshape(before.shape)
                gains[..., column] += (after - before) / 2
                before = after
        slopes = gains / np.where(np.abs(changes) > _SMALLEST_CHANGE, changes, np.inf)[:, None]
        contributions = slopes @ by_score
        contributions[..., -1] = at_baseline
        return np.asarray(contributions[:, 0] if len(self.classes) == 2 else contributions)

    def criteria(self, values: Snapshot, rows: CodedRows, criteria: Sequence[Criterion]) -> list[float]:
        raise InputError(f"A model that fits itself cannot optimise {criteria[0]}. Use an objective made of rates.")

    def add_shift(self, values: Snapshot, shift: float | Array) -> Snapshot:
        rule = values[0].copy()
        # The first directions are the classes' probabilities, which sum to 1.
        rule[: len(self.classes), -np.size(shift) :] += shift
        return [rule]

    def model(self, values: Snapshot, is_only_member: bool) -> Any:
        """The weights, (directions, classes)."""
        return values[0]

    def to_record(self, values: Snapshot) -> Record:
        return {"kind": "plug_in", **self._shared_record()}

    def _apply(self, values: Snapshot, scores: Array) -> Array:
        return rule_scores(values[0], self.source.directions(scores))


@attrs.frozen(eq=False, kw_only=True)
class EstimateThresholdScorer(_EstimateScorer, ThresholdScorer):
    """A threshold for each group on the score of the label's model."""

    source: RowEstimates
    features: int

    @classmethod
    def from_record(cls, record: Record, model: Any, classes: Array, values: Snapshot) -> Self:
        scorer = cls(
            source=model,
            classes=classes,
            features=record["features"],
            columns=record["columns"],
            groups=record["groups"],
        )
        scorer._require_same_model(record)
        return scorer

    def source_scores(self, rows: CodedRows) -> Values:
        return rows.data.derived[:, 0]

    def contributions(self, values: Snapshot, rows: CodedRows) -> Array:
        """The intercept holds the row's threshold."""
        contributions = self.source.contributions(np.asarray(rows.x))[:, 0]
        contributions[:, -1] -= values[0][self.group_numbers(rows)]
        return contributions

    def to_record(self, values: Snapshot) -> Record:
        return {"kind": "estimate_thresholds", **self._shared_record(), "columns": self.columns, "groups": self.groups}
