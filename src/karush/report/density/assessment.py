"""The figures of a DIGLM or a `TableDensity` on one set of rows, each beside a plain baseline's, and their words."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs

from karush.plugins.flows.tabular.diagnostics import Rejection, Reliability
from karush.report.density.columns import format_figure
from karush.report.density.effects import ColumnEffect, effects_section
from karush.report.density.samples import SampleQuality
from karush.report.density.segments import MIN_SEGMENT_ROWS, Segment
from karush.report.document import (
    Chart,
    Charts,
    Document,
    FigureTable,
    Note,
    Paragraph,
    ReportBlock,
    Section,
    Subheading,
    format_count,
)
from karush.report.model_facts import ModelFacts
from karush.report.page import Assessment

FALSE_ALARM_RATE = 0.05
INTERVAL_LEVEL = 0.95

ACCURACY = "accuracy"
AUC = "AUC"
ROOT_MEAN_SQUARED_ERROR = "root mean squared error"
MEAN_ABSOLUTE_ERROR = "mean absolute error"
CALIBRATION_ERROR = "calibration error"
LABEL_LOSS = "label negative log-likelihood"
COVERAGE = f"coverage of {INTERVAL_LEVEL:.0%} intervals"
WIDTH = f"mean width of {INTERVAL_LEVEL:.0%} intervals"
FEATURE_LOSS = "feature negative log-likelihood"
ROW_LOSS = "negative log-likelihood"
OUTLIERS = "share of outliers"

_BEST = {ACCURACY: "higher", AUC: "higher", COVERAGE: f"near {INTERVAL_LEVEL}"}
"""For every other figure, lower is better."""


@attrs.frozen(eq=False, repr=False, kw_only=True)
class DensityAssessment(Assessment):
    """A model of whole rows on one set of them.

    Attributes:
        model: What the model is.
        rows: How many there are.
        charted: How many of them are behind whatever is not a plain mean.
        figures: By name. They are NaN if the rows are too few to hide one.
        baseline: The name of the plain model, whose figures are `baseline_figures`.
        samples: The model's samples beside these rows.
    """

    model: ModelFacts
    rows: int
    charted: int
    figures: Mapping[str, float]
    baseline: str
    baseline_figures: Mapping[str, float]
    samples: SampleQuality

    def summary(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            **self.figures,
            "baseline": {"name": self.baseline, **self.baseline_figures},
            **self.samples.summary(),
            "model": attrs.asdict(self.model),
        }

    def document(self, earlier: Sequence[Self] = ()) -> Document:
        tests = self.samples.tests
        headline = f"The model's {ROW_LOSS} is {format_figure(self.figures[ROW_LOSS])} on {self.title}"
        summary = [
            Paragraph("The model draws new rows, fills in missing values, and flags rows that are unlike its data.")
        ]
        if tests is not None:
            headline = f"The detector's AUC is {tests.detector_auc:.2f} on {self.title}"
            meaning = (
                "A detector tries to tell the model's samples from those rows. 0.5 means that it cannot, and 1 that it "
                f"always can. With independent columns it would be {tests.independent_auc:.2f}."
            )
            summary.insert(0, Paragraph(meaning))
        sections = [self.model.section(), self._figures_section(earlier), *self._sample_sections(earlier)]
        return Document("plain", headline, [*summary, *self._certainty()], sections)

    def _certainty(self) -> list[Paragraph]:
        text = (
            f"It is counted on {format_count(self.rows)} rows, and says how the model does on new data only if those "
            "played no part in the fit."
        )
        paragraphs = [Paragraph(text, lead="How sure is that?")]
        if self.figures.get(OUTLIERS, -1) >= 0:
            expected = f"For new rows from the training data's source, expect about {FALSE_ALARM_RATE:.0%}."
            paragraphs.append(Paragraph(f"{self.figures[OUTLIERS]:.1%} of them are flagged as outliers. {expected}"))
        return paragraphs

    def _figures_section(self, earlier: Sequence[Self]) -> Section:
        blocks: list[ReportBlock] = [Note(self._figures_note())]
        for each in (self, *reversed(earlier)):
            lines = [
                [name[0].upper() + name[1:], *map(format_figure, (each.figures[name], plain)), _BEST.get(name, "lower")]
                for name, plain in each.baseline_figures.items()
            ]
            blocks += [
                Subheading(f"On {each.title} ({format_count(each.rows)} rows)"),
                FigureTable(["Figure", "This model", each.baseline, "Better is"], lines),
            ]
            if each.charted < each.rows:
                charted = f"{format_count(each.charted)} evenly spread rows"
                blocks.append(Paragraph(f"The charts, and the figures that are no plain means, come from {charted}."))
        return Section("Figures", blocks)

    def _figures_note(self) -> str:
        return (
            "The negative log-likelihood is the mean surprise of a row, in nats. The baseline is the same model with "
            "no relation between its columns, and its distance from this one is estimated on some of the rows."
        )

    def _sample_sections(self, earlier: Sequence[Self]) -> list[Section]:
        """The detector needs new rows, and the test of copying needs the training rows, which come first."""
        first = earlier[0] if earlier else self
        return [first.samples.copying_section(first.title), self.samples.likeness_section(self.title)]


@attrs.frozen(eq=False, repr=False, kw_only=True)
class DIGLMAssessment(DensityAssessment):
    """A DIGLM on one set of labelled rows.

    Attributes:
        prediction: What to call the number that it predicts.
        segments: The label and the predictions, by the size of the prediction and by the strongest columns.
        effects: Each column's effect, strongest first.
        reliability: Whether the stated uncertainty is right. It is None if the labelled rows are too few to draw.
        rejection: What abstaining on unfamiliar rows gains, likewise.
    """

    prediction: str
    segments: Sequence[Segment]
    effects: Sequence[ColumnEffect]
    reliability: Reliability | None
    rejection: Rejection | None

    def summary(self) -> dict[str, Any]:
        effects = [
            {"column": each.column.name, "change": each.changes[0], "baseline_change": each.changes[1]}
            for each in self.effects
        ]
        return {**super().summary(), "segments": list(map(attrs.asdict, self.segments)), "effects": effects}

    def document(self, earlier: Sequence[Self] = ()) -> Document:
        metric = ACCURACY if ACCURACY in self.figures else MEAN_ABSOLUTE_ERROR
        headline = f"The model's {metric} is {format_figure(self.figures[metric])} on {self.title}"
        plain = format_figure(self.baseline_figures[metric])
        summary = [Paragraph(f"That of its baseline ({self.baseline}) is {plain}."), *self._coverage_summary()]
        sections = [
            self.model.section(),
            self._figures_section(earlier),
            self._segments_section(),
            effects_section(self.effects, self.prediction, self.baseline),
            *self._uncertainty_section(),
            *self._sample_sections(earlier),
        ]
        return Document("plain", headline, [*summary, *self._certainty()], sections)

    def _coverage_summary(self) -> list[Paragraph]:
        if not self.figures.get(COVERAGE, -1) >= 0:
            return []
        text = f"Its {INTERVAL_LEVEL:.0%} intervals cover {self.figures[COVERAGE]:.1%} of the labels."
        if self.segments:
            worst = min(self.segments, key=lambda each: each.means["Coverage"])
            text += f" The least in a segment is {worst.means['Coverage']:.1%} ({worst.column}: {worst.name})."
        return [Paragraph(text)]

    def _figures_note(self) -> str:
        note = (
            "The negative log-likelihood is the mean surprise of a label, in nats. The calibration error is how far "
            "the stated probabilities are from the observed shares, on average."
        )
        if AUC in self.figures:
            note += " The AUC is the probability that a positive row is ranked above a negative one."
        return note

    def _segments_section(self) -> Section:
        has_intervals = COVERAGE in self.figures
        heading = "Coverage by segment" if has_intervals else "Calibration by segment"
        if not self.segments:
            return Section(heading, [Paragraph(f"No segment has {MIN_SEGMENT_ROWS} labelled rows.")])
        note = f"On {self.title}, by the size of the prediction and by the columns with the most effect. "
        if has_intervals:
            note += (
                f"The coverage is the share of labels inside their {INTERVAL_LEVEL:.0%} interval. Chance alone moves "
                "it by about 0.04 in 100 rows, and by 0.01 in 2,000. For counts it is higher, as the ends are inside."
            )
        else:
            note += "A well calibrated model predicts about what is observed in each."
        lines = [
            [f"{each.column}: {each.name}", format_count(each.rows), *map(format_figure, each.means.values())]
            for each in self.segments
        ]
        return Section(heading, [Note(note), FigureTable(["Segment", "Rows", *self.segments[0].means], lines)])

    def _uncertainty_section(self) -> list[Section]:
        if self.reliability is None or self.rejection is None:
            return []
        abstaining = f"The {self.rejection.metric} on the rows that are left when the least familiar are set aside"
        curves = [
            Chart("Points on the dashed line mean that the stated uncertainty is right", self.reliability.plot),
            Chart(abstaining, self.rejection.plot),
        ]
        return [Section("Does it know when it is unsure?", [Charts(curves)])]
