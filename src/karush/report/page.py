"""A report: some assessments of one model, as a web page or as text."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import attrs
import jinja2
from markupsafe import Markup

from karush import __version__
from karush.core.solver import History
from karush.core.storage import FilePath, replacing
from karush.report import charts
from karush.report.document import Charts, Document, Section
from karush.toolkit.terminal import printable


@attrs.frozen(eq=False, repr=False)
class Assessment(ABC):
    """What a model does on one set of rows, which `title` names."""

    title: str

    @property
    def passed(self) -> bool:
        """Whether every requirement holds on these rows."""
        return True

    @property
    def allows_training_curves(self) -> bool:
        """Whether the fit's history is one of training, and can be drawn without giving away a small group."""
        return True

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """The figures as plain values."""

    @abstractmethod
    def document(self, earlier: Sequence[Self] = ()) -> Document:
        """All that may be published of it, and of `earlier` assessments of the same model, such as on its own rows."""

    def __repr__(self) -> str:
        return str(self.document())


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
        loader = jinja2.PackageLoader("karush.report")
        environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        environment.filters["picture"] = charts.data_url
        template = environment.get_template("page.html")
        with charts.plain_text():
            page = template.render(subject=self.subject, document=self._document(), version=__version__)
        return printable(page)

    def save(self, path: FilePath) -> None:
        """Write the page to a file. An old one stays whole until that is done."""
        page = self.html()
        with replacing(path) as temporary:
            temporary.write_text(page, encoding="utf-8")

    def __repr__(self) -> str:
        return str(self._document())

    def _document(self) -> Document:
        *earlier, last = self.assessments
        document = last.document(earlier)
        curves = charts.training_curves(self.history, self.constraints)
        if not curves or not all(each.allows_training_curves for each in self.assessments):
            return document
        return attrs.evolve(document, sections=[*document.sections, Section("Training", [Charts(curves)])])

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles out of the notebook.
        frame = Markup('<iframe sandbox srcdoc="{}" style="width:100%;height:40em;border:0"></iframe>')
        return frame.format(self.html())
