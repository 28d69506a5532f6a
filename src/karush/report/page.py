"""Puts assessments and training curves into the page's template."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import jinja2
from markupsafe import Markup

from karush import __version__
from karush.core.solver import History
from karush.core.storage import FilePath, replacing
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

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """The figures as plain values."""


@attrs.frozen(eq=False, repr=False)
class Report:
    """The last of the `assessments` is the one that best shows how the model does on new data."""

    subject: str
    assessments: Sequence[Assessment]
    history: History
    constraints: Sequence[str] = ()

    def html(self) -> str:
        from karush.report import charts

        loader = jinja2.PackageLoader("karush.report")
        environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        environment.filters["picture"] = charts.data_address
        with charts.plain_text():
            curves = charts.training_curves(self.history, self.constraints)
            template = environment.get_template(self.assessments[0].template)
            return printable(template.render(attrs.asdict(self, recurse=False), curves=curves, version=__version__))

    def save(self, path: FilePath) -> None:
        page = self.html()
        with replacing(path) as temporary:
            temporary.write_text(page, encoding="utf-8")

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.assessments))

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles out of the notebook.
        return Markup('<iframe sandbox srcdoc="{}" style="width:100%;height:40em;border:0"></iframe>').format(
            self.html()
        )
