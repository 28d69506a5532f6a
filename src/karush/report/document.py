"""A report as headings, sentences, tables and charts. The page and the terminal both show one such document.

So they have the same words for the same figures. The terminal leaves out only the charts, the notes that explain a
table, and the small print in its cells. All text is plain, and whatever shows it escapes it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, TypeAlias

import attrs

from karush.plugins.rates.evaluate.text_table import format_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Look: TypeAlias = Literal["good", "unsure", "bad", "plain"]
"""How a result is marked. The looks differ in outline and fill as well as in colour, for print."""


@attrs.frozen
class Cell:
    """A table's cell with more than text.

    Attributes:
        look: Makes the text a marked result.
        remark: Says why it is that result.
        small_print: For the page alone, such as an interval.
        bar: For the page alone, a range to draw on a scale from 0 to 1.
    """

    text: str
    look: Look | None = None
    remark: str = ""
    small_print: str = ""
    bar: tuple[float, float] | None = None

    def __str__(self) -> str:
        return f"{self.text}: {self.remark}" if self.remark else self.text


@attrs.frozen
class ReportBlock:
    """One part of a section. `kind` tells the template how to show it."""

    kind: ClassVar[str]

    def text_lines(self) -> list[str]:
        return []


@attrs.frozen
class Subheading(ReportBlock):
    kind = "subheading"
    text: str

    def text_lines(self) -> list[str]:
        return [f"{self.text}:"]


@attrs.frozen
class Paragraph(ReportBlock):
    """Sentences, after a `lead` that the page sets in bold."""

    kind = "paragraph"
    text: str
    lead: str = ""

    def text_lines(self) -> list[str]:
        return [f"{self.lead} {self.text}".strip()]


@attrs.frozen
class Note(ReportBlock):
    """Explains a table or a chart to a reader of the page. It holds no result."""

    kind = "note"
    text: str


@attrs.frozen
class Bullets(ReportBlock):
    kind = "bullets"
    items: Sequence[str]

    def text_lines(self) -> list[str]:
        return [f"  {item}" for item in self.items]


def _as_cells(lines: Sequence[Sequence[str | Cell]]) -> list[list[Cell]]:
    return [[Cell(cell) if isinstance(cell, str) else cell for cell in line] for line in lines]


@attrs.frozen
class FigureTable(ReportBlock):
    """A table whose first column names each line.

    Attributes:
        layout: On a phone, each line of "cards" is stacked, and a "grid" or a denser "series" keeps its columns.
    """

    kind = "table"
    header: Sequence[str]
    lines: list[list[Cell]] = attrs.field(converter=_as_cells)
    layout: Literal["cards", "grid", "series"] = "cards"

    def text_lines(self) -> list[str]:
        # The last column of a text table is set flush left, which suits results but not numbers.
        filler = [] if all(line[-1].look for line in self.lines) else [""]
        return format_table([*self.header, *filler], [[*map(str, line), *filler] for line in self.lines])


@attrs.frozen
class Chart:
    """It is drawn only for a page, since matplotlib is slow to import."""

    caption: str
    draw: Callable[[], "Figure"]


@attrs.frozen
class Charts(ReportBlock):
    kind = "charts"
    charts: Sequence[Chart]


@attrs.frozen
class Section:
    heading: str
    blocks: Sequence[ReportBlock]

    def text_lines(self) -> Iterator[str]:
        lines = [line for block in self.blocks for line in block.text_lines()]
        if lines:
            yield from ["", self.heading, "-" * len(self.heading), *lines]


@attrs.frozen
class Document:
    """The answer first, as a `headline` with its `summary`, and then the evidence."""

    look: Look
    headline: str
    summary: Sequence[Paragraph]
    sections: Sequence[Section]

    def __str__(self) -> str:
        summary = [line for paragraph in self.summary for line in paragraph.text_lines()]
        sections = [line for section in self.sections for line in section.text_lines()]
        return "\n".join([self.headline, *summary, *sections])


def format_count(rows: float) -> str:
    return f"{rows:,.0f}"


def format_number(value: float, missing: str = "no rows") -> str:
    return missing if math.isnan(value) else f"{value:,.4f}"
