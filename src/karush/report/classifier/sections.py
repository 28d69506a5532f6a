"""The words and the tables of a classifier's report. Each function takes assessments that are redacted already."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from karush.plugins.rates.audit.result import INCONCLUSIVE, WITHIN_NOISE
from karush.plugins.rates.evaluate.assurance import Assurance
from karush.plugins.rates.evaluate.certificate import CERTIFIED, VIOLATED, Certificate
from karush.plugins.rates.evaluate.verdict import Requirement
from karush.plugins.rates.trade_off.curves import TradeOffs
from karush.report import charts
from karush.report.disclosure import MIN_ROWS
from karush.report.document import (
    Cell,
    Chart,
    Charts,
    Document,
    FigureTable,
    Look,
    Note,
    Paragraph,
    ReportBlock,
    Section,
    Subheading,
    format_count,
    format_number,
)

if TYPE_CHECKING:
    from karush.report.classifier.assessment import ClassifierAssessment

_HIGHEST_CHANCE_SHOWN = 0.99
"""An estimate never warrants "100%"."""


def classifier_document(assessments: Sequence["ClassifierAssessment"]) -> Document:
    """The last of `assessments` is on the newest rows."""
    last = assessments[-1]
    certificates = [each.certificate for each in assessments if each.certificate]
    certificate = certificates[-1] if certificates else None
    sections = [] if last.model is None else [last.model.section()]
    if last.verdict.requirements:
        sections.append(_requirements(assessments))
    if last.assurance is not None:
        sections.append(_chances(last.assurance))
    sections += [_costs(assessments), last.groups.section(last.title), last.groups.confusion.section(last.title)]
    look, headline = _headline(assessments, certificate)
    return Document(look, headline, list(_summary(assessments, certificate)), sections)


def _headline(assessments: Sequence["ClassifierAssessment"], certificate: Certificate | None) -> tuple[Look, str]:
    if not assessments[-1].verdict.requirements:
        return "plain", "This model has no requirements to meet"
    failed = [each for each in assessments if not each.passed]
    broken = [each for each in failed if each.verdict.broken and not each.is_inconclusive]
    unchecked = [each for each in failed if each.unchecked]
    if broken:
        return "bad", f"The requirements do not hold on {broken[0].title}"
    if unchecked:
        return "bad", f"Some requirements could not be checked on {unchecked[0].title}"
    if certificate and certificate.status == VIOLATED:
        return "bad", "The requirements do not hold on new data"
    if failed:
        miss = f"The requirements do not hold on {failed[0].title}"
        return "unsure", f"{miss}, but the miss is within the noise: {INCONCLUSIVE}"
    if certificate and certificate.certified:
        return "good", f"The requirements hold, with {_percent(certificate.confidence)} confidence"
    return "unsure", "The requirements hold on these rows, but are not proven for new data"


def _summary(assessments: Sequence["ClassifierAssessment"], certificate: Certificate | None) -> Iterator[Paragraph]:
    last = assessments[-1]
    if last.verdict.requirements:
        for each in assessments:
            checked = len(each.verdict.requirements)
            held = f"{checked - len(each.verdict.broken)} of {checked + len(each.unchecked)} hold"
            yield Paragraph(f"On {each.title} ({format_count(each.verdict.rows)} rows), {held}.")
            for name in each.unchecked:
                yield Paragraph(f"Not checked, because its group has no row there: {name}")
        is_redacted = any(each.is_redacted for each in assessments)
        yield Paragraph(_certainty(certificate, last.remark, is_redacted), lead="How sure is that?")
    if last.assurance is not None:
        chance = _chance(last.assurance.chance)
        yield Paragraph(f"The fit put the chance that all requirements hold on new data at about {chance}.")
    if last.verdict.lot_share:
        yield Paragraph(f"The model decides {100 * last.verdict.lot_share:.3g}% of the rows at random.")
    if last.verdict.constant:
        yield Paragraph("", lead="The model gives every row the same decision.")
    for note in dict.fromkeys(note for each in assessments for note in each.verdict.notes):
        yield Paragraph(note)


def _certainty(certificate: Certificate | None, remark: str, is_redacted: bool) -> str:
    if certificate is None:
        return f"The counts are exact for these rows, and promise nothing for others. {remark}"
    confidence = f"{_percent(certificate.confidence)} confidence"
    rows = format_count(certificate.rows)
    if certificate.certified:
        text = (
            f"With {confidence}, every requirement also holds on new data from the same source, "
            f"by {rows} rows that played no part in the fit."
        )
    elif certificate.status == VIOLATED:
        text = f"With {confidence}, a requirement fails on new data from the same source. It is not just chance."
    else:
        text = f"{rows} held-out rows cannot show at {confidence} whether the requirements hold or fail on new data."
        if certificate.rows_needed:
            text += f" About {format_count(certificate.rows_needed)} would, if the rates stayed as they are."
        elif not is_redacted:
            text += (
                " More rows like these would not prove that they hold: a rate is too near its limit or past it, "
                "or a group has no rows."
            )
    return " ".join([text, *certificate.assumptions])


def _requirements(assessments: Sequence["ClassifierAssessment"]) -> Section:
    is_random = any(each.verdict.lot_share for each in assessments)
    note = "The value is the left side of the requirement, counted on the model's decisions. The limit is its right."
    if is_random:
        note += (
            " This model mixes several decision rules, and each row is dealt one of them for good. The expected value"
            " is the average over all deals, and a requirement holds only if both values do."
        )
    blocks: list[ReportBlock] = [Note(note)]
    for each in reversed(assessments):
        blocks.append(Subheading(f"On {each.title}"))
        if each.is_redacted:
            reason = f"they would give away a group of fewer than {MIN_ROWS} rows"
            blocks.append(Paragraph(f"The figures are withheld, because {reason}. The model's evaluate gives them."))
        lines = [_requirement_cells(line, each, is_random) for line in each.verdict.requirements]
        if lines:
            blocks.append(FigureTable(list(lines[0]), [list(line.values()) for line in lines]))
    return Section("Requirements", blocks)


def _requirement_cells(line: Requirement, assessment: "ClassifierAssessment", is_random: bool) -> dict[str, str | Cell]:
    """By the heading of their column."""
    cells: dict[str, str | Cell] = {"Requirement": line.name}
    if not assessment.is_redacted:
        cells["Value"] = format_number(line.decided)
        if is_random:
            cells["Expected"] = format_number(line.value)
        cells["Limit"] = f"{line.sense} {format_number(line.bound)}"
        cells["95% interval"] = f"{line.low:,.3f} to {line.high:,.3f}"
        cells["Rows"] = format_count(line.rows)
    is_noisy_miss = line.name in assessment.noisy_misses
    if line.holds:
        cells["On these rows"] = Cell("holds", "good")
    else:
        cells["On these rows"] = Cell("fails", "unsure" if is_noisy_miss else "bad")
    if assessment.certificate is not None:
        statuses = {each.name: each.status for each in assessment.certificate.findings}
        cells["On new data"] = _result_on_new_data(statuses.get(line.name), is_noisy_miss)
    return cells


def _result_on_new_data(status: str | None, is_noisy_miss: bool) -> Cell:
    if status == CERTIFIED:
        return Cell(CERTIFIED, "good")
    if status == VIOLATED:
        return Cell(VIOLATED, "bad")
    return Cell(INCONCLUSIVE, "unsure", WITHIN_NOISE if is_noisy_miss else "too few rows")


def _chances(assurance: Assurance) -> Section:
    # Adding 0.0 turns -0.0 into 0.0.
    lines = [[each.name, format_number(-each.violation + 0.0), _chance(each.chance)] for each in assurance.prospects]
    text = (
        f"This is the fit's own estimate, from {format_count(assurance.rows)} held-out rows. "
        f"It aimed for {_percent(assurance.target)} that all hold."
    )
    if assurance.rows_needed:
        text += f" About {format_count(assurance.rows_needed)} rows would give that."
    blocks = [
        Paragraph(text),
        Note("The margin is how far within its limit a requirement was on those rows."),
        FigureTable(["Requirement", "Margin", "Chance"], lines),
    ]
    return Section("The chance on new data", blocks)


def _costs(assessments: Sequence["ClassifierAssessment"]) -> Section:
    last = assessments[-1]
    header = ["Objective", "This model"]
    lines = []
    for each in reversed(assessments):
        objective = each.verdict.decisions.objective
        lines.append([f"On {each.title}", format_number(objective, "withheld" if each.is_redacted else "no rows")])
        if all(other.unconstrained is not None for other in assessments):
            assert each.unconstrained is not None
            lines[-1] += [format_number(each.unconstrained), f"{objective - each.unconstrained:+,.4f}"]
    if len(lines[0]) > len(header):
        header += ["Fitted with no requirements", "Difference"]
    blocks = [Paragraph(f"The model was fitted to {last.verdict.goal}."), FigureTable(header, lines)]
    if not last.verdict.requirements:
        return Section("The objective", blocks)
    if last.trade_offs is not None:
        blocks += _trade_offs(last.trade_offs, last.verdict.goal.partition(" ")[2], last.assurance)
    elif not last.is_redacted:
        missing = "Each requirement's own cost is left out: the file was saved without compare, or a group was small."
        blocks.append(Paragraph(missing))
    return Section("The cost of the requirements", blocks)


def _trade_offs(trade_offs: TradeOffs, objective: str, assurance: Assurance | None) -> list[ReportBlock]:
    rows = "held-out rows" if trade_offs.is_held_out else "training rows"
    lines = [[each.name, format_number(each.cost, "could not be met")] for each in trade_offs.constraints]
    if assurance is not None:
        lines.append(["The margins for new data", format_number(assurance.cost)])
    curves = [
        Chart(each.name, partial(charts.trade_off_curve, each, trade_offs.objective, objective))
        for each in trade_offs.constraints
        if len(each.values) > 1
    ]
    blocks: list[ReportBlock] = [
        Subheading(f"Each requirement, on the fit's {format_count(trade_offs.rows)} {rows}"),
        Note(
            f"The cost is how much better {objective} would be without that requirement, while the others hold. "
            "Requirements overlap, so the costs need not add up to the whole."
        ),
        FigureTable(["Requirement", "Cost"], lines, "grid"),
    ]
    if curves:
        note = (
            "Each trade-off curve is the best that was found for each limit. The value is the requirement's left side "
            "less any rates on its right, for the group that is worst off. This model may lie off the curve: it keeps "
            "margins on the other requirements too, and the curve may mix several decision rules."
        )
        blocks += [Note(note), Charts(curves)]
    return blocks


def _percent(share: float) -> str:
    return f"{100 * share:g}%"


def _chance(chance: float) -> str:
    return f"{min(chance, _HIGHEST_CHANCE_SHOWN):.0%}"
