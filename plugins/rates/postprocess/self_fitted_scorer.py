"""Decisions by thresholds on a `SelfFittingModel` that the fit has fitted."""

from collections.abc import Collection
from typing import Any, Self
from weakref import WeakKeyDictionary

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.model import SelfFittingModel
from karush.core.solver import Snapshot
from karush.core.storage import Record
from karush.plugins.rates.compile.rows import CodedRows, read_rows
from karush.plugins.rates.postprocess.fixed_scores import ThresholdScorer
from karush.plugins.rates.scorer import require_row_shape
from karush.plugins.rates.train.scoring import require_finite
from karush.toolkit.data import Dataset, Values, map_once

_FINGERPRINT_ROWS = 32


@attrs.frozen(eq=False, kw_only=True)
class SelfFittedScorer(ThresholdScorer):
    """Thresholds on a fitted `SelfFittingModel`. Its rows keep their features, since they are split before the fit."""

    source: SelfFittingModel
    features: int
    _scores: WeakKeyDictionary[CodedRows, Values] = attrs.field(init=False, factory=WeakKeyDictionary)
    """Each candidate asks for the scores of the same rows."""

    @classmethod
    def from_record(cls, record: Record, model: Any, classes: Array, values: Snapshot) -> Self:
        if not isinstance(model, SelfFittingModel):
            raise InputError(f"architecture= must be the classifier's scoring_model, but got {model!r:.100}.")
        scorer = cls(
            source=model,
            classes=classes,
            columns=record["columns"],
            groups=record["groups"],
            features=record["features"],
        )
        if not np.allclose(scorer._fingerprint(), record["fingerprint"]):
            raise InputError("its thresholds are for a model with other scores. Pass the classifier's scoring_model.")
        return scorer

    @property
    def is_outside_model(self) -> bool:
        return False

    def read(self, data: Dataset, columns: Collection[str]) -> CodedRows:
        rows = read_rows(self.classes, data, columns)
        require_row_shape(rows, (self.features,), data.x)
        return rows

    def source_scores(self, rows: CodedRows) -> Values:
        if rows not in self._scores:
            scores = map_once(self._score_block, rows.x)
            require_finite(scores)
            self._scores[rows] = scores
        return self._scores[rows]

    def to_record(self, values: Snapshot) -> Record:
        record = super().to_record(values)
        return {**record, "kind": "self_fitted", "features": self.features, "fingerprint": self._fingerprint()}

    def _score_block(self, x: Array) -> Array:
        scores = np.asarray(self.source.scores(x), float)
        if scores.shape != (len(x),):
            name = type(self.source).__name__
            raise InputError(f"{name}.scores must give one score for each of {len(x)} rows, but gave {scores.shape}.")
        return scores

    def _fingerprint(self) -> Array:
        """Scores on made-up rows, by which the fitted model is known again."""
        made_up = np.sin(np.arange(_FINGERPRINT_ROWS * self.features) ** 2)
        return self._score_block(made_up.reshape(_FINGERPRINT_ROWS, self.features))
