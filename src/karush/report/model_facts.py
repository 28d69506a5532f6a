"""What a report says of the model itself: its kind, its columns, and the data and the date of its fit."""

import datetime
from typing import Any

import attrs

from karush.report.disclosure import is_small
from karush.report.document import Bullets, Paragraph, Section
from karush.toolkit.tables import Survey
from karush.toolkit.tables.table import TableSource


@attrs.frozen
class ModelFacts:
    """What a model is, and where it came from. What its file did not record is None.

    Attributes:
        description: How it uses each column, and its kind, as lines of the form "name: text".
        rows: The number of its training rows.
        data: The name of their file.
        date: The day of the fit, in ISO form.
    """

    description: str
    rows: float | None = None
    data: str | None = None
    date: str | None = None

    @property
    def origin(self) -> str:
        """The rows, the data and the date, in one sentence."""
        if self.rows is None:
            return "Its file does not say on what it was fitted."
        rows = "a few rows" if is_small(self.rows) else f"{self.rows:,.0f} rows"
        data = f" of {self.data}" if self.data else ""
        date = f", on {self.date}" if self.date else ""
        return f"It was fitted on {rows}{data}{date}."

    def section(self) -> Section:
        text = f"{self.origin} This is how it reads each column, and what kind of model it is:"
        return Section("The model", [Paragraph(text), Bullets(self.description.splitlines())])


def fit_origin(survey: Survey) -> dict[str, Any]:
    """What a fit records for `ModelFacts`: its rows, today's date in UTC, and the name of its file if it has one."""
    origin = {"rows": survey.rows, "date": datetime.datetime.now(datetime.UTC).date().isoformat()}
    source = survey.sample.source
    return origin if source.name == TableSource().name else {**origin, "data": source.name}
