"""The figures of a classifier on one set of rows, and those of them that may be published.

An assessment holds the exact verdict. Its page, its text and its summary all come from `redact`, which takes out the
figures that would give away a few rows, but never the fact that a requirement fails.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

import attrs

from karush.plugins.rates.evaluate.assurance import Assurance
from karush.plugins.rates.evaluate.certificate import TOO_FEW_ROWS, Certificate, Finding
from karush.plugins.rates.evaluate.verdict import Requirement, Verdict
from karush.plugins.rates.trade_off.curves import TradeOffs
from karush.report.classifier.sections import classifier_document
from karush.report.disclosure import is_small
from karush.report.document import Document
from karush.report.groups import GroupTable
from karush.report.model_facts import ModelFacts
from karush.report.page import Assessment

_Line = TypeVar("_Line", Requirement, Finding)


@attrs.frozen(eq=False, repr=False)
class ClassifierAssessment(Assessment):
    """A classifier on one set of rows.

    Attributes:
        verdict: Its requirements, counted on these rows.
        certificate: What these rows show about new data, if they can show anything.
        remark: Why these rows give no certificate. If there is one all the same, it is the fit's.
        groups: Its rates by group.
        unconstrained: The objective that a model fitted without the constraints has on these rows.
        unchecked: The fit's requirements on groups that have no row here.
        fit_verdict: The verdict on the training rows, which shows the groups that were small there.
        model: What the model is.
        assurance: The fit's estimate of the chance that each requirement holds on new data.
        trade_offs: What each requirement cost in the fit.
        is_network: Whether the fit's history is one of training steps.
        is_redacted: Whether figures have been replaced by NaN.
    """

    verdict: Verdict
    certificate: Certificate | None
    remark: str
    groups: GroupTable
    unconstrained: float | None
    unchecked: list[str]
    fit_verdict: Verdict | None = None
    model: ModelFacts | None = None
    assurance: Assurance | None = attrs.field(kw_only=True)
    trade_offs: TradeOffs | None = attrs.field(default=None, kw_only=True)
    is_network: bool = attrs.field(default=True, kw_only=True)
    is_redacted: bool = False

    @assurance.default
    def _assurance_of_the_fit(self) -> Assurance | None:
        return (self.fit_verdict or self.verdict).assurance

    @property
    def passed(self) -> bool:
        return self.verdict.feasible and not self.unchecked

    @property
    def allows_training_curves(self) -> bool:
        return self.is_network and not _small_requirements(self.fit_verdict or self.verdict)

    @property
    def noisy_misses(self) -> list[str]:
        """The requirements that fail on these rows by no more than chance explains."""
        if self.certificate is None or self.remark:
            return []
        inconclusive = {each.name for each in self.certificate.findings if each.status == TOO_FEW_ROWS}
        return [name for name in self.verdict.broken if name in inconclusive]

    @property
    def is_inconclusive(self) -> bool:
        """Whether some requirements fail on these rows, but all of them within the noise."""
        return 0 < len(self.noisy_misses) == len(self.verdict.broken)

    def redact(self) -> Self:
        """A copy with only the figures that may be published."""
        small_here = _small_requirements(self.verdict)
        small_in_fit = _small_requirements(self.fit_verdict or self.verdict)
        names = _anonymous_names(list(dict.fromkeys([*small_here, *small_in_fit])))
        # One group's figures follow from the total and those of the others, so all go together.
        hides_figures = bool(small_here or self.groups.small_columns or is_small(self.verdict.rows))
        hides_objective = bool(is_small(self.verdict.rows)) or any(
            repr(column) in self.verdict.goal for column in self.groups.small_columns
        )
        hides_chances = bool(small_in_fit or (self.fit_verdict or self.verdict).public_names)
        certificate = self.certificate
        if certificate:
            findings = tuple(_redact_line(each, names, hides_figures) for each in certificate.findings)
            certificate = attrs.evolve(certificate, findings=findings)
        return attrs.evolve(
            self,
            verdict=_redact_verdict(self.verdict, names, hides_figures, hides_objective),
            certificate=certificate,
            groups=self.groups.beside([each.rows for each in self.verdict.requirements]),
            unconstrained=None if hides_objective else self.unconstrained,
            unchecked=[names.get(name, name) for name in self.unchecked],
            fit_verdict=None,
            assurance=None if hides_chances else self.assurance,
            trade_offs=None if hides_chances or hides_objective else self.trade_offs,
            is_redacted=hides_figures,
        )

    def summary(self) -> dict[str, Any]:
        shown = self.redact()
        certificate = shown.certificate
        return {
            **attrs.asdict(shown.verdict),
            "feasible": shown.passed,
            "unchecked": shown.unchecked,
            "certificate": certificate and {"status": certificate.status, **attrs.asdict(certificate)},
            "unconstrained_objective": shown.unconstrained,
            "trade_offs": shown.trade_offs and attrs.asdict(shown.trade_offs),
            "inconclusive": shown.noisy_misses,
            "groups": shown.groups.summary(),
            "confusion_matrix": attrs.asdict(shown.groups.confusion),
            "model": shown.model and attrs.asdict(shown.model),
            "figures_withheld": shown.is_redacted,
        }

    def document(self, earlier: Sequence[Self] = ()) -> Document:
        return classifier_document([each.redact() for each in (*earlier, self)])


def _small_requirements(verdict: Verdict) -> list[str]:
    return [requirement.name for requirement in verdict.requirements if is_small(requirement.rows)]


def _anonymous_names(names: Sequence[str]) -> dict[str, str]:
    """For each name that ends with a group in brackets, one with a number in the group's place."""
    grouped = [name for name in names if name.endswith("]") and " [" in name]
    return {name: f"{name.partition(' [')[0]} [small group {number}]" for number, name in enumerate(grouped, 1)}


def _redact_line(line: _Line, names: Mapping[str, str], hides_figures: bool) -> _Line:
    """A requirement or a finding under its anonymous name, and perhaps with none of its numbers."""
    fields = attrs.asdict(line, recurse=False)
    changes: dict[str, Any] = {"name": names.get(fields["name"], fields["name"])}
    if hides_figures:
        changes |= {name: math.nan for name, value in fields.items() if isinstance(value, float)}
        changes |= {name: None for name in fields if name == "rows_needed"}
    return attrs.evolve(line, **changes)


def _redact_verdict(verdict: Verdict, names: Mapping[str, str], hides_figures: bool, hides_objective: bool) -> Verdict:
    def violations(by_name: Mapping[str, float]) -> dict[str, float]:
        return {names.get(name, name): math.nan if hides_figures else value for name, value in by_name.items()}

    decisions = attrs.evolve(
        verdict.decisions,
        objective=math.nan if hides_objective else verdict.decisions.objective,
        violations=violations(verdict.decisions.violations),
    )
    return attrs.evolve(
        verdict,
        objective=math.nan if hides_objective else verdict.objective,
        violations=violations(verdict.violations),
        decisions=decisions,
        requirements=tuple(_redact_line(each, names, hides_figures) for each in verdict.requirements),
        assurance=None if names or hides_figures or verdict.public_names else verdict.assurance,
        # These are the names of groups whose sizes the verdict does not know.
        unchecked=() if names else verdict.unchecked,
    )
