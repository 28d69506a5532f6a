"""What a classifier does on some rows, counted exactly."""

from collections.abc import Mapping

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE
from karush.core.storage import Record
from karush.plugins.rates.compile.convex_form import interval
from karush.plugins.rates.compile.program import Program, leaves_of, ratio
from karush.plugins.rates.evaluate.intervals import Evidence
from karush.plugins.rates.evaluate.text_table import table

CONFIDENCE = 0.95


@attrs.frozen
class Outcome:
    """A violation is the left side of a `<=` minus its right side."""

    objective: float
    violations: Mapping[str, float]

    @property
    def broken(self) -> tuple[str, ...]:
        return tuple(name for name, violation in self.violations.items() if not violation <= TOLERANCE)

    @property
    def feasible(self) -> bool:
        return not self.broken


@attrs.frozen
class Requirement:
    """One constraint for one group. `value` and `bound` are its two sides in expectation.

    `decided` is the value on the drawn decisions, and `low` to `high` is a 95% interval around it for this line alone.
    `rows` is the smallest denominator on the left side.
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


@attrs.frozen(repr=False)
class Verdict(Outcome):
    """The expected rates of a stochastic classifier, with those of the `decisions` that `predict` returns."""

    decisions: Outcome
    requirements: tuple[Requirement, ...]
    goal: str
    """The objective as text, such as "minimize error()"."""
    rows: float
    constant: bool
    """Whether every row got the same decision."""
    unchecked: tuple[str, ...] = ()
    """The groups of the fit that have no row here, and about which the verdict says nothing."""

    @property
    def broken(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.requirements if not each.holds)

    @classmethod
    def from_record(cls, record: Record) -> "Verdict":
        """The reverse of `attrs.asdict`."""
        requirements = tuple(Requirement(**each) for each in record["requirements"])
        rebuilt = {"decisions": Outcome(**record["decisions"]), "requirements": requirements}
        return cls(**{**record, **rebuilt, "unchecked": tuple(record["unchecked"])})

    def __repr__(self) -> str:
        count = len(self.requirements)
        answer = "Feasible" if self.feasible else f"Not feasible: {len(self.broken)} of {count} constraints fail"
        goal = f"{self.goal} = {self.objective:.4f} ({self.decisions.objective:.4f} as decided)"
        lines = [f"{answer} on {self.rows:,.10g} rows.", goal]
        if count:
            header = ("constraint", "value", "bound", "decided", "95% interval", "rows", "")
            lines += table(header, [_cells(each) for each in self.requirements])
        if self.unchecked:
            lines.append(f"Not checked, for lack of rows: the groups {'; '.join(self.unchecked):.500}.")
        if self.constant:
            lines.append("The classifier is constant: it gives every row the same decision.")
        return "\n".join(lines)


def judge(program: Program, tables: Array, criteria: Array, goal: str, sign: float) -> Verdict:
    """`tables` holds the expected counts and the drawn ones. `sign` is -1 for an objective to maximise."""
    values = ratio(*program.counts(tables, criteria))
    objectives, violations = program.read(values)
    expected, decided = (
        Outcome(sign * float(objective) + 0.0, dict(zip(program.names, own.tolist(), strict=True)))
        for objective, own in zip(objectives, violations, strict=True)
    )
    exact, evidence, requirements = program.ranges(values, values), Evidence(program, tables[1]), []
    for (name, each), worst in zip(program.comparisons.items(), violations.max(0), strict=True):
        rates = leaves_of(each.left)
        left, right = (np.broadcast_to(interval(side, exact)[0], 2).tolist() for side in (each.left, each.right))
        low, high = map(float, interval(each.left, evidence.ranges(rates, CONFIDENCE)))
        holds = bool(worst <= TOLERANCE)
        requirements.append(
            Requirement(name, left[0], each.sense, right[0], left[1], low, high, evidence.rows(rates), holds)
        )
    used = np.count_nonzero(tables[1].reshape(-1, len(program.tally.classes)).sum(0))
    rows = float(program.rows.weights.sum())
    return Verdict(expected.objective, expected.violations, decided, tuple(requirements), goal, rows, bool(used == 1))


def _cells(each: Requirement) -> tuple[str, ...]:
    numbers = f"{each.value:.4f}", f"{each.sense} {each.bound:.4f}", f"{each.decided:.4f}"
    span = f"{each.low:.3f} to {min(each.high, 1e6):.3f}"
    return each.name, *numbers, span, f"{each.rows:,.0f}", "holds" if each.holds else "FAILS"
