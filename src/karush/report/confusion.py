"""The report's confusion matrix, unless a label has too few rows to hide one."""

from typing import Self

import attrs

from karush.core.arrays import Array
from karush.report.disclosure import MIN_ROWS, is_small
from karush.report.document import FigureTable, Note, Paragraph, Section, format_count
from karush.toolkit.data import Scalar, python_value

MAX_CLASSES_SHOWN = 12
"""More do not fit across a page."""


@attrs.frozen
class ConfusionMatrix:
    """The number of rows with each label (down) and each decision (across). If `rows` is None, `remark` says why."""

    classes: list[Scalar]
    rows: list[list[float]] | None
    remark: str = ""

    @classmethod
    def from_counts(cls, classes: Array, rows: Array) -> Self:
        """From the counts, of shape (labels, decisions)."""
        if len(classes) > MAX_CLASSES_SHOWN:
            return cls([], None, f"It is left out, as there are more than {MAX_CLASSES_SHOWN} classes.")
        if is_small(rows.sum(axis=1)).any():
            return cls([], None, f"It is withheld, as a label has fewer than {MIN_ROWS} rows.")
        return cls([python_value(label) for label in classes], rows.tolist())

    def section(self, title: str) -> Section:
        if self.rows is None:
            return Section("Confusion matrix", [Paragraph(self.remark)])
        note = Note(f"On {title}, the number of rows with each label and each decision, whatever their weights.")
        header = ["", *(f"Decision: {name}" for name in self.classes)]
        lines = [
            [f"Label: {name}", *map(format_count, rows)] for name, rows in zip(self.classes, self.rows, strict=True)
        ]
        return Section("Confusion matrix", [note, FigureTable(header, lines, "grid")])
