"""What a report says of a DIGLM on some labelled rows."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import attrs
import numpy as np
from sklearn.base import is_classifier

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.estimators.assessing.density import RowSummary, ScoredPart, outlier_score, signed_masses, summarise_rows
from karush.estimators.assessing.predictors import ConstantPredictor, FittedPredictor, LabelFit, LabelPredictor
from karush.estimators.explaining import made_up_rows, with_values
from karush.estimators.rows import LabelledRows
from karush.plugins.flows.tabular.diagnostics import Rejection
from karush.report import DIGLMAssessment, ModelFacts
from karush.report.density.assessment import ACCURACY, FEATURE_LOSS, MEAN_ABSOLUTE_ERROR, ROOT_MEAN_SQUARED_ERROR
from karush.report.density.columns import ReportColumn
from karush.report.density.effects import ColumnEffect, column_effects
from karush.report.density.samples import SampleQuality, sample_count
from karush.report.density.segments import Segment, segment_means
from karush.report.disclosure import MIN_ROWS, is_small
from karush.toolkit.tables import Table, TableEncoder

if TYPE_CHECKING:
    from karush.estimators.diglm_base import DIGLMEstimator

_MIN_ROWS_FOR_CURVES = 20 * MIN_ROWS
"""Neighbouring points of the rejection curve differ by a twentieth of the rows."""
_SEGMENTED_COLUMNS = 3
_OF_BASELINE = "baseline: "
"""Before the name of each of the baseline's scores."""


@attrs.frozen(eq=False)
class DIGLMAssessor:
    """Runs a fitted estimator and its baseline on rows.

    Attributes:
        shown_encoder: The estimator's encoder, with the levels that a report may name.
        encode_labels: From a table with the column "y" to the labels as numbers, with NaN for a missing one.
    """

    estimator: "DIGLMEstimator"
    model: ModelFacts
    shown_encoder: TableEncoder
    encode_labels: Callable[[Table], Array]

    def assess(self, parts: Iterable[LabelledRows], title: str) -> DIGLMAssessment:
        with made_up_rows():
            parts = iter(parts)
            first = next(parts)
            predictors = FittedPredictor("This model", self.estimator), self._baseline(first)
            summary = summarise_rows(chain([first], parts), partial(self._score, *predictors))
            return self._describe(summary, predictors, title)

    @property
    def _classes(self) -> list[str] | None:
        return list(map(str, self.estimator.classes_)) if is_classifier(self.estimator) else None

    def _baseline(self, first: LabelledRows) -> LabelPredictor:
        plain = self.estimator.baseline()
        if plain is not None:
            return FittedPredictor("Plain GLM", plain)
        classes = None if self._classes is None else len(self._classes)
        return ConstantPredictor.fit(self.encode_labels(first.labels), signed_masses(first), classes)

    def _score(self, own: LabelPredictor, baseline: LabelPredictor, part: LabelledRows) -> ScoredPart:
        y = self.encode_labels(part.labels)
        qualifier = ", at most" if self.estimator.model_.flow.log_prob_is_bound else ""
        scores = {
            **own.row_scores(part, y),
            **{_OF_BASELINE + name: values for name, values in baseline.row_scores(part, y).items()},
            FEATURE_LOSS + qualifier: -self.estimator.score_samples(part.table),
            **outlier_score(self.estimator.is_outlier, part.table),
        }
        return ScoredPart(y, scores)

    def _describe(self, summary: RowSummary, predictors: Sequence[LabelPredictor], title: str) -> DIGLMAssessment:
        is_labelled = ~np.isnan(summary.y)
        table = summary.sample.take(is_labelled)
        y = summary.y[is_labelled]
        masses = summary.masses[is_labelled]
        if not masses.sum() > 0:
            raise InputError("A report needs labelled rows, whose weights add up to more than 0.")
        own, plain = (LabelFit.of(predictor, table, y, masses) for predictor in predictors)
        baseline_means = {name: mean for name, mean in summary.means.items() if name.startswith(_OF_BASELINE)}
        own_means = {name: mean for name, mean in summary.means.items() if name not in baseline_means}

        values = self.estimator.encoder_.values(summary.sample)
        shown_class = 1 if self._classes is None or len(self._classes) == 2 else np.bincount(y.astype(int)).argmax()
        what_ifs = [partial(self._what_if, predictor, summary.sample) for predictor in predictors]
        columns = list(map(ReportColumn.of, self.shown_encoder.columns))
        effects = column_effects(columns, values, summary.masses, what_ifs, int(shown_class))
        has_curves = len(y) >= _MIN_ROWS_FOR_CURVES and (masses > 0).all()
        return DIGLMAssessment(
            title,
            model=self.model,
            rows=summary.rows,
            charted=summary.sample.rows,
            figures=_figures(own_means, own, len(y)),
            baseline=predictors[1].name,
            baseline_figures=_figures(baseline_means, plain, len(y)),
            samples=self._sample_quality(columns, values, summary),
            prediction="mean prediction" if self._classes is None else f"probability of {self._classes[shown_class]}",
            segments=_segments(own, plain, y, masses, effects, values[is_labelled]),
            effects=effects,
            reliability=own.reliability if has_curves else None,
            rejection=_rejection(own.predicted, y, self.estimator.score_samples(table), masses) if has_curves else None,
        )

    def _what_if(self, predictor: LabelPredictor, sample: Table, rows: Array, values: Mapping[int, Array]) -> Array:
        return predictor.predict(with_values(sample.take(rows), self.estimator.encoder_, values))

    def _sample_quality(self, columns: list[ReportColumn], values: Array, summary: RowSummary) -> SampleQuality:
        """The label is compared too, unless some rows lack one, or an offset makes it unlike that of any sample."""
        estimator = self.estimator
        offset = 0.0 if estimator.offset else None
        drawn, labels = estimator.sample(sample_count(len(columns)), offset=offset, random_state=0)
        samples = estimator.encoder_.values(Table.of(drawn))
        if offset is None and not np.isnan(summary.y).any():
            columns = [*columns, ReportColumn(estimator.roles_.get("target", "(label)"), self._classes)]
            values = np.column_stack([values, summary.y])
            samples = np.column_stack([samples, self.encode_labels(Table.of({"y": labels}))])
        return SampleQuality.of(columns, values, summary.masses, samples)


def _figures(means: Mapping[str, float], fit: LabelFit, labelled_rows: int) -> dict[str, float]:
    figures = {name.removeprefix(_OF_BASELINE): mean for name, mean in means.items()}
    if ROOT_MEAN_SQUARED_ERROR in figures:
        figures[ROOT_MEAN_SQUARED_ERROR] = float(np.sqrt(np.maximum(figures[ROOT_MEAN_SQUARED_ERROR], 0)))
    return figures | (dict.fromkeys(fit.figures, math.nan) if is_small(labelled_rows) else fit.figures)


def _segments(
    own: LabelFit, plain: LabelFit, y: Array, masses: Array, effects: Sequence[ColumnEffect], values: Array
) -> list[Segment]:
    if own.is_covered is not None and plain.is_covered is not None:
        size = own.predicted
        coverages = {"Coverage": own.is_covered, "Baseline's coverage": plain.is_covered}
        figures = {"Mean label": y, "Mean prediction": size, **coverages}
    elif own.predicted.shape[1] == 2:
        size = own.predicted[:, 1]
        figures = {"Observed share": y, "Predicted share": size, "Baseline's share": plain.predicted[:, 1]}
    else:
        size = own.predicted.max(axis=1)
        is_right, is_baseline_right = (each.predicted.argmax(axis=1) == y for each in (own, plain))
        figures = {"Accuracy": is_right, "Predicted accuracy": size, "Baseline's accuracy": is_baseline_right}
    strongest = effects[:_SEGMENTED_COLUMNS]
    columns = [ReportColumn("Prediction"), *(each.column for each in strongest)]
    return segment_means(columns, [size, *(values[:, each.position] for each in strongest)], masses, figures)


def _rejection(predicted: Array, y: Array, log_prob: Array, masses: Array) -> Rejection:
    if predicted.ndim == 2:
        return Rejection.of_scores(ACCURACY, predicted.argmax(axis=1) == y, log_prob, masses)
    return Rejection.of_scores(MEAN_ABSOLUTE_ERROR, np.abs(predicted - y), log_prob, masses)
