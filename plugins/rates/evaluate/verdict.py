"""What a classifier does on some rows, counted exactly."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE
from karush.core.storage import Record
from karush.plugins.rates.compile.arithmetic import Intervals, interval
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.evaluate.assurance import Assurance
from karush.plugins.rates.evaluate.disclosure import WITHHELD_NOTE, public_names, withhold_line
from karush.plugins.rates.evaluate.evidence import Evidence
from karush.plugins.rates.evaluate.intervals import rate_intervals
from karush.plugins.rates.evaluate.text_table import format_table
from karush.plugins.rates.language.expressions import Comparison, Expression, rates_of

CONFIDENCE = 0.95
"""The level of the interval on each line of a verdict."""

_LARGEST_SHOWN = 1e6
_MAX_CHARACTERS_OF_GROUPS = 500


@attrs.frozen
class Outcome:
    """An objective, and each constraint's violation: the left side of a `<=` minus its right side.

    Example:
        >>> from karush import rates
        >>> rates.Outcome(0.1, {"recall": -0.02, "parity": 0.01}).broken
        ('parity',)
    """

    objective: float
    violations: Mapping[str, float]

    @property
    def broken(self) -> tuple[str, ...]:
        """The names of the constraints that do not hold."""
        return tuple(name for name, violation in self.violations.items() if not violation <= TOLERANCE)

    @property
    def feasible(self) -> bool:
        return not self.broken


@attrs.frozen
class Requirement:
    """One constraint for one group.

    Attributes:
        name: The constraint, followed by its group in brackets.
        value: The left side, in expectation.
        sense: "<=" or ">=".
        bound: The right side, in expectation.
        decided: The left side on the decisions that were drawn.
        low: With `high`, a 95% interval around `decided`, for this line alone.
        rows: The fewest rows in a denominator on the left side, or their equivalent with weights.
        holds: Whether it holds both in expectation and as decided.
        public_name: If its constraint has a group too small to hide a row, the name under which it is printed and
            saved, with no figures.

    Example:
        >>> from karush import rates
        >>> problem = rates.RateProblem("error()", ["recall() >= 0.5"])
        >>> verdict = rates.fit(None, problem, [0.1, 0.2, 0.8, 0.9], [0, 0, 1, 1], solver="thresholds").verdict
        >>> [(each.name, each.value, each.holds) for each in verdict.requirements]
        [('recall() >= 0.5', 1.0, True)]
    """

    name: str
    value: float
    sense: str
    bound: float
    decided: float
    low: float
    high: float
    rows: float
    holds: bool
    public_name: str | None = None


@attrs.frozen(repr=False)
class Verdict(Outcome):
    """The expected rates of a stochastic classifier, with those of the `decisions` that `predict` returns.

    Attributes:
        decisions: The outcome of the decisions that were drawn.
        requirements: One for each constraint and group.
        goal: The objective as text, such as "minimize error()".
        rows: The number of rows.
        constant: Whether every row got the same decision.
        unchecked: The groups of the fit that have no row here, and about which the verdict says nothing.
        lot_share: The share of the rows that are decided by lot, because the members of a mixture disagree on them.
            It is None in the verdict of a file that did not record it.
        assurance: For a fit with `assurance=`, the chance that the constraints hold on new data.
        notes: What else the fit has to say, as sentences.

    Example:
        >>> from karush import rates
        >>> problem = rates.RateProblem("error()", ["recall() >= 0.5"])
        >>> verdict = rates.fit(None, problem, [0.1, 0.2, 0.8, 0.9], [0, 0, 1, 1], solver="thresholds").verdict
        >>> verdict.feasible, verdict.objective
        (True, 0.0)
    """

    decisions: Outcome
    requirements: tuple[Requirement, ...]
    goal: str
    rows: float
    constant: bool
    unchecked: tuple[str, ...] = ()
    lot_share: float | None = None
    assurance: Assurance | None = None
    notes: tuple[str, ...] = ()

    @property
    def broken(self) -> tuple[str, ...]:
        """The names of the constraints that fail, in expectation or as decided."""
        return tuple(each.name for each in self.requirements if not each.holds)

    @property
    def public_names(self) -> dict[str, str]:
        """For each requirement whose figures are withheld in print and in files, the name that it has there."""
        return {each.name: each.public_name for each in self.requirements if each.public_name is not None}

    def to_record(self) -> Record:
        """What a file holds. A violation that is withheld becomes 0 if it holds, and infinite if not."""
        names = self.public_names

        def withhold(violations: Mapping[str, float]) -> dict[str, float]:
            shown = {}
            for name, violation in violations.items():
                if name in names:
                    shown[names[name]] = 0.0 if violation <= TOLERANCE else math.inf
                else:
                    shown[name] = violation
            return shown

        assurance = self.assurance
        if assurance is not None:
            assurance = attrs.evolve(assurance, prospects=tuple(map(withhold_line, assurance.prospects)))
        public = attrs.evolve(
            self,
            assurance=assurance,
            violations=withhold(self.violations),
            decisions=Outcome(self.decisions.objective, withhold(self.decisions.violations)),
            requirements=tuple(map(withhold_line, self.requirements)),
        )
        return attrs.asdict(public)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """The reverse of `to_record`."""
        rebuilt = {
            "decisions": Outcome(**record["decisions"]),
            "requirements": tuple(Requirement(**each) for each in record["requirements"]),
            "unchecked": tuple(record["unchecked"]),
            "assurance": record.get("assurance") and Assurance.from_record(record["assurance"]),
            "notes": tuple(record.get("notes", ())),
        }
        return cls(**{**record, **rebuilt})

    def __repr__(self) -> str:
        count = len(self.requirements)
        answer = "Feasible" if self.feasible else f"Not feasible: {len(self.broken)} of {count} constraints fail"
        goal = f"{self.goal} = {self.objective:.4f} ({self.decisions.objective:.4f} as decided)"
        lines = [f"{answer} on {self.rows:,.10g} rows.", goal]
        if count:
            header = ("constraint", "value", "bound", "decided", "95% interval", "rows", "")
            lines += format_table(header, [_format_requirement(each) for each in self.requirements])
        if self.public_names:
            lines.append(WITHHELD_NOTE)
        if self.unchecked:
            groups = "; ".join(self.unchecked)[:_MAX_CHARACTERS_OF_GROUPS]
            lines.append(f"Not checked, for lack of rows: the groups {groups}.")
        if self.constant:
            lines.append("The classifier is constant: it gives every row the same decision.")
        if self.lot_share is not None:
            lines.append(f"{100 * self.lot_share:.3g}% of the rows are decided by lot.")
        if self.assurance is not None:
            lines.append(str(self.assurance))
        return "\n".join([*lines, *self.notes])


def judge(compiled: CompiledProblem, tables: Array, criteria: Array, goal: str, sign: float) -> Verdict:
    """`tables` holds the expected counts and the drawn ones. `sign` is -1 for an objective to maximise."""
    values = compiled.values(tables, criteria)
    objectives, violations = compiled.violations(values)
    # Adding 0.0 turns -0.0 into 0.0.
    expected, decided = (
        Outcome(sign * float(objective) + 0.0, dict(zip(compiled.names, own.tolist(), strict=True)))
        for objective, own in zip(objectives, violations, strict=True)
    )
    _, drawn_table = tables
    known = compiled.as_intervals(values)
    evidence = Evidence.from_table(compiled, drawn_table, merge_copies=compiled.rows.data.individuals is not None)
    worst_in_units = violations.max(0) / compiled.violation_units
    withheld = public_names(compiled)
    requirements = tuple(
        _describe(name, comparison, known, evidence, bool(worst <= TOLERANCE), withheld.get(name))
        for (name, comparison), worst in zip(compiled.comparisons.items(), worst_in_units, strict=True)
    )
    is_constant = compiled.cells.has_one_decision(drawn_table)
    rows = compiled.rows.data.row_count
    return Verdict(expected.objective, expected.violations, decided, requirements, goal, rows, is_constant)


def _describe(
    name: str, comparison: Comparison, known: Intervals, evidence: Evidence, holds: bool, public_name: str | None
) -> Requirement:
    def expected_and_drawn(side: Expression) -> list[float]:
        both: list[float] = np.broadcast_to(interval(side, known)[0], 2).tolist()
        return both

    value, decided = expected_and_drawn(comparison.left)
    bound, _ = expected_and_drawn(comparison.right)
    rates = rates_of(comparison.left)
    low, high = interval(comparison.left, rate_intervals(evidence, rates, (1 - CONFIDENCE) / 2, worst_case=False))
    rows = evidence.fewest_rows(rates)
    return Requirement(name, value, comparison.sense, bound, decided, float(low), float(high), rows, holds, public_name)


def _format_requirement(each: Requirement) -> Sequence[str]:
    outcome = "holds" if each.holds else "FAILS"
    if each.public_name is not None:
        return each.public_name, "", "", "", "", "", outcome
    numbers = f"{each.value:.4f}", f"{each.sense} {each.bound:.4f}", f"{each.decided:.4f}"
    span = f"{each.low:.3f} to {min(each.high, _LARGEST_SHOWN):.3f}"
    return each.name, *numbers, span, f"{each.rows:,.0f}", outcome
