"""Puts assessments and training curves into the page's template."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import attrs
import jinja2
from markupsafe import Markup

from karush import __version__
from karush.core.solver import History
from karush.core.storage import FilePath, replacing
from karush.report.disclosure import MIN_ROWS
from karush.toolkit.terminal import printable


@attrs.frozen(eq=False)
class Assessment(ABC):
    """What a model does on one set of rows, which `title` names."""

    template: ClassVar[str]
    title: str

    @property
    def passed(self) -> bool:
        """Whether every requirement holds on these rows."""
        return True

    @property
    def allows_training_curves(self) -> bool:
        """Whether the fit's history can be drawn without giving away a small group."""
        return True

    def redact(self) -> Self:
        """A copy with only the figures that may be published."""
        return self

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """The figures as plain values."""


@attrs.frozen(eq=False, repr=False)
class Report:
    """A page about one model. It displays in a notebook, and prints as text.

    Attributes:
        subject: What the page is about, for its title.
        assessments: The model on each set of rows. The last best shows how it does on new data.
        history: The fit's series, for the training curves.
        constraints: The names of the columns of the history's violations.
    """

    subject: str
    assessments: Sequence[Assessment]
    history: History
    constraints: Sequence[str] = ()

    def html(self) -> str:
        """The page, with its pictures and styles inside it."""
        # matplotlib takes long to import, and only a page needs it.
        from karush.report import charts

        loader = jinja2.PackageLoader("karush.report")
        environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        environment.filters["picture"] = charts.data_url
        environment.filters["chart_by_period"] = charts.chart_by_period
        template = environment.get_template(self.assessments[0].template)
        has_curves = all(assessment.allows_training_curves for assessment in self.assessments)
        with charts.plain_text():
            page = template.render(
                subject=self.subject,
                assessments=[assessment.redact() for assessment in self.assessments],
                curves=charts.training_curves(self.history, self.constraints) if has_curves else {},
                min_rows=MIN_ROWS,
                version=__version__,
            )
        return printable(page)

    def save(self, path: FilePath) -> None:
        """Write the page to a file. An old one stays whole until that is done."""
        page = self.html()
        with replacing(path) as temporary:
            temporary.write_text(page, encoding="utf-8")

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.assessments))

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles out of the notebook.
        frame = Markup('<iframe sandbox srcdoc="{}" style="width:100%;height:40em;border:0"></iframe>')
        return frame.format(self.html())
