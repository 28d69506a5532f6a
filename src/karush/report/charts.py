"""Charts for the page. Each is small and stands alone, so that they stack on a phone."""

import base64
import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from karush.core.arrays import Array
from karush.core.solver import History

_MAX_LINES = 6
"""More lines than this cannot be told apart by colour."""
_LEGEND_WIDTH = 56
"""The characters that fit across a chart."""


@contextmanager
def plain_text() -> Iterator[None]:
    """Names are never read as mathematics, and the browser's fonts draw them."""
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def data_url(figure: Figure) -> str:
    """The figure as an SVG inside a URL, so that the page needs no other file."""
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"


def training_curves(history: History, constraints: Sequence[str]) -> dict[str, Figure]:
    """A chart for each series that a reader can use, by its caption."""
    if "step" not in history:
        return {}
    curves = {"The objective at each snapshot": _line_chart(history["step"], history["objective"][:, None], [])}
    if constraints:
        violations = history["violations"]
        worst = np.sort(np.argsort(-violations.mean(axis=0))[:_MAX_LINES])
        figure = _line_chart(history["step"], violations[:, worst], [constraints[index] for index in worst])
        figure.axes[0].axhline(0, color="black", linewidth=0.8)
        curves["The tightest constraints at each snapshot. One holds where its line is at or below zero"] = figure
    return curves


def _line_chart(steps: Array, values: Array, names: Sequence[str]) -> Figure:
    figure = Figure((4.6, 3 + 0.2 * len(names)), layout="constrained")
    axes = figure.subplots()
    lines = axes.plot(steps, values)
    axes.set(xlabel="training step")
    axes.spines[["top", "right"]].set_visible(False)
    if names:
        figure.legend(lines, map(_legend_label, names), loc="outside lower center", frameon=False, fontsize=9)
    return figure


def _legend_label(name: str) -> str:
    printable_name = "".join(filter(str.isprintable, name))
    return textwrap.fill(printable_name, _LEGEND_WIDTH, max_lines=2, placeholder=" …")
