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
from matplotlib.ticker import MaxNLocator

from karush.core.arrays import Array
from karush.core.solver import History
from karush.plugins.rates.audit.result import AuditFinding

_MAX_LINES = 6
"""More lines than this cannot be told apart by colour."""
_LEGEND_WIDTH = 56
"""The characters that fit across a chart."""
_PERIOD_LABEL_WIDTH = 12
_BLUE, _AMBER, _RED = "#1f4e79", "#a86f00", "#a11d21"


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


def chart_by_period(finding: AuditFinding, periods: Sequence[str]) -> Figure:
    """Each period's value and interval against the limit. The marks differ in shape too, for print."""
    values, lows, highs = finding.by_period.T
    positions = np.arange(len(periods))
    is_shown = ~np.isnan(values)
    is_past = np.array([finding.is_past_limit(value) for value in values])
    is_alarmed = np.zeros(len(periods), bool)
    figure = Figure((4.6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.axhline(
        finding.limit, color="black", linewidth=0.9, linestyle="--", label=f"limit, {finding.sense} {finding.limit:g}"
    )
    if finding.alarm is not None:
        is_alarmed = positions >= periods.index(finding.alarm.since)
        axes.axvline(periods.index(finding.alarm.period), color=_RED, linewidth=0.9, label="alarm")
    kinds = [
        (is_shown & ~is_past, "within the limit", _BLUE, _BLUE, "o"),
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
    labels = [textwrap.shorten(_legend_label(periods[tick]), _PERIOD_LABEL_WIDTH, placeholder="…") for tick in ticks]
    axes.set_xticks(ticks, labels, rotation=30, horizontalalignment="right")
    axes.set(xlim=(-0.7, len(periods) - 0.3), ylabel="value")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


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
