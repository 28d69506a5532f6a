"""Charts for the page. Each is small and stands alone, so that they stack on a phone.

matplotlib is slow to import, and only a page needs it, so each function imports what it uses.
"""

import base64
import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from karush.core.arrays import Array
from karush.core.solver import History
from karush.plugins.rates.audit.result import AuditFinding
from karush.plugins.rates.trade_off.curves import TradeOff
from karush.report.document import Chart

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_LINES = 6
"""More lines than this cannot be told apart by colour."""
_LEGEND_WIDTH = 56
"""The characters that fit across a chart."""
AXIS_LABEL_WIDTH = 30
_PERIOD_LABEL_WIDTH = 12
BLUE = "#1f4e79"
GREY = "#7d8794"
_AMBER = "#a86f00"
_RED = "#a11d21"


@contextmanager
def plain_text() -> Iterator[None]:
    """Names are never read as mathematics, and the browser's fonts draw them."""
    import matplotlib

    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def data_url(figure: "Figure") -> str:
    """The figure as an SVG inside a URL, so that the page needs no other file."""
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"


def new_chart(height: float = 3.2) -> tuple["Figure", "Axes"]:
    """Its height is in inches."""
    from matplotlib.figure import Figure

    figure = Figure((4.6, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def add_legend(figure: "Figure", columns: int = 2) -> None:
    figure.legend(loc="outside lower center", ncols=columns, frameon=False, fontsize=9)


def short_label(name: str, width: int) -> str:
    """A user's text, cut to fit on an axis."""
    text = "".join(filter(str.isprintable, name))
    return text if len(text) <= width else f"{text[: width - 1]}…"


def training_curves(history: History, constraints: Sequence[str]) -> list[Chart]:
    """A chart for each series that a reader can use."""
    if "step" not in history:
        return []
    curves = [Chart("The objective at each snapshot", partial(_objective_by_step, history))]
    if constraints:
        caption = "The tightest requirements at each snapshot. One holds where its line is at or below zero"
        curves.append(Chart(caption, partial(_violations_by_step, history, constraints)))
    return curves


def trade_off_curve(trade_off: TradeOff, own_objective: float, objective_name: str) -> "Figure":
    """The best objective at each value of a requirement, with its limit and the fitted model."""
    figure, axes = new_chart()
    axes.plot(trade_off.values, trade_off.objectives, color=BLUE, marker=".", label="best found")
    if trade_off.cost == 0:
        # The curve is level from where the requirement stops binding.
        axes.plot([trade_off.values[-1], trade_off.limit], [trade_off.objectives[-1]] * 2, color=BLUE)
    axes.plot(trade_off.value, own_objective, "D", color=_AMBER, label="this model")
    limit = f"limit, {trade_off.sense} {trade_off.limit:g}"
    axes.axvline(trade_off.limit, color="black", linewidth=0.9, linestyle="--", label=limit)
    axes.set(xlabel="value of the requirement", ylabel=short_label(objective_name, AXIS_LABEL_WIDTH))
    axes.locator_params(nbins=6)
    add_legend(figure, columns=3)
    return figure


def chart_by_period(finding: AuditFinding, periods: Sequence[str]) -> "Figure":
    """Each period's value and interval against the limit. The marks differ in shape too, for print."""
    from matplotlib.ticker import MaxNLocator

    values, lows, highs = finding.by_period.T
    positions = np.arange(len(periods))
    is_shown = ~np.isnan(values)
    is_past = np.array([finding.is_past_limit(value) for value in values])
    is_alarmed = np.zeros(len(periods), bool)
    figure, axes = new_chart(3.5)
    axes.axhline(
        finding.limit, color="black", linewidth=0.9, linestyle="--", label=f"limit, {finding.sense} {finding.limit:g}"
    )
    if finding.alarm is not None:
        is_alarmed = positions >= periods.index(finding.alarm.since)
        axes.axvline(periods.index(finding.alarm.period), color=_RED, linewidth=0.9, label="alarm")
    kinds = [
        (is_shown & ~is_past, "within the limit", BLUE, BLUE, "o"),
        (is_past & ~is_alarmed, "past the limit, inconclusive", _AMBER, "white", "o"),
        (is_past & is_alarmed, "past the limit, violated", _RED, _RED, "s"),
    ]
    for chosen, label, edge, fill, marker in kinds:
        if chosen.any():
            axes.plot(positions[chosen], values[chosen], marker, color=edge, mfc=fill, markersize=4.5, label=label)
    # An interval of a thin period can be far wider than all values, and may run off the chart.
    bottom, top = axes.get_ylim()
    margin = np.median(highs[is_shown] - lows[is_shown]) / 2 if is_shown.any() else 0.0
    margin = min(margin, 2 * (top - bottom))
    axes.set_ylim(bottom - margin, top + margin)
    ends = np.clip([lows[is_shown], highs[is_shown]], *axes.get_ylim())
    axes.vlines(positions[is_shown], *ends, color="#aab3bf", linewidth=0.9, zorder=1)

    ticks = np.array(MaxNLocator(5, integer=True).tick_values(0, len(periods) - 1), int)
    ticks = np.unique(ticks[(ticks >= 0) & (ticks < len(periods))])
    labels = [short_label(periods[tick], _PERIOD_LABEL_WIDTH) for tick in ticks]
    axes.set_xticks(ticks, labels, rotation=30, horizontalalignment="right")
    axes.set(xlim=(-0.7, len(periods) - 0.3), ylabel="value")
    add_legend(figure)
    return figure


def _objective_by_step(history: History) -> "Figure":
    figure, axes = new_chart(3)
    axes.plot(history["step"], history["objective"], color=BLUE)
    axes.set(xlabel="training step")
    return figure


def _violations_by_step(history: History, constraints: Sequence[str]) -> "Figure":
    violations: Array = history["violations"]
    worst = np.sort(np.argsort(-violations.mean(axis=0))[:_MAX_LINES])
    figure, axes = new_chart(3 + 0.2 * len(worst))
    lines = axes.plot(history["step"], violations[:, worst])
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set(xlabel="training step")
    names = [_legend_label(constraints[index]) for index in worst]
    figure.legend(lines, names, loc="outside lower center", frameon=False, fontsize=9)
    return figure


def _legend_label(name: str) -> str:
    printable_name = "".join(filter(str.isprintable, name))
    return textwrap.fill(printable_name, _LEGEND_WIDTH, max_lines=2, placeholder=" …")
