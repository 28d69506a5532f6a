"""Whether the constraints hold on the population, from rows that played no part in the fit.

A certificate is false only if some false constraint passes its own test. So each constraint is tested at the full
level, with no correction for their number (the intersection-union test of Berger, 1982). One violation is enough for
the answer "violated", so the lower bounds do share the level.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.selector import TOLERANCE
from karush.core.storage import Record
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.compile.convex_form import excess_of
from karush.plugins.rates.evaluate.disclosure import WITHHELD_NOTE, public_names, withhold_line
from karush.plugins.rates.evaluate.evidence import Evidence
from karush.plugins.rates.evaluate.melding import bound_expression
from karush.plugins.rates.evaluate.text_table import format_table
from karush.plugins.rates.language.expressions import Expression, rates_of

CERTIFIED = "certified"
VIOLATED = "violated"
TOO_FEW_ROWS = "too few rows"
OUTSIDE_MODEL = "It assumes that the model was not trained on these rows before this fit, which Karush cannot check."

_MAX_GROWTH = 1e6
"""A constraint that needs more than this many times the rows is taken to be beyond reach."""
_LARGEST_SHOWN = 1e6


@attrs.frozen
class Finding:
    """What the held-out rows show of one constraint for one group.

    Attributes:
        name: The constraint, followed by its group in brackets.
        violation: The violation on the held-out rows.
        low: A lower bound on the population's violation. Those of all findings hold together at the confidence.
        high: An upper bound on it, which by itself holds at the confidence.
        rows: The fewest independent rows in the denominator of any of its rates, or their equivalent with weights.
        status: "certified" if `high` is at most 0, "violated" if `low` is above 0, and else "too few rows".
        rows_needed: For the last, about how many held-out rows in all would certify the constraint if its rates stayed
            as they are, or None if no number would.
        public_name: If its constraint has a group too small to hide a row, the name under which it is printed and
            saved, with no figures.

    Example:
        >>> from karush import rates
        >>> rates.Finding("recall() >= 0.7", -0.1, -0.15, -0.04, 200, "certified", None).status
        'certified'
    """

    name: str
    violation: float
    low: float
    high: float
    rows: float
    status: str
    rows_needed: int | None
    public_name: str | None = None


@attrs.frozen(repr=False)
class Certificate:
    """A test of whether all constraints hold on the population.

    If any of them is false, the status is "certified" with a probability of at most 1 - `confidence`. If all are true,
    the same goes for "violated".

    Attributes:
        confidence: The level of the test.
        rows: The number of independent held-out rows that it counts.
        findings: One for each constraint and group.
        assumptions: What it rests on that Karush could not check, and what it did about rows of the fit.

    Example:
        >>> import numpy as np
        >>> from karush import rates
        >>> random = np.random.default_rng(0)
        >>> y = random.random(2000) < 0.5
        >>> scores = random.normal(2.0 * y)
        >>> problem = rates.RateProblem("error()", ["recall() >= 0.7"])
        >>> classifier = rates.fit(None, problem, scores[:1000], y[:1000], solver="thresholds")
        >>> classifier.certify(scores[1000:], y[1000:]).status
        'certified'
    """

    confidence: float
    rows: float
    findings: tuple[Finding, ...]
    assumptions: tuple[str, ...] = ()

    @property
    def status(self) -> str:
        """The worst of the findings: "violated", then "too few rows", then "certified"."""
        found = {each.status for each in self.findings}
        return next((status for status in (VIOLATED, TOO_FEW_ROWS) if status in found), CERTIFIED)

    @property
    def certified(self) -> bool:
        return self.status == CERTIFIED

    @property
    def rows_needed(self) -> int | None:
        """About how many held-out rows would certify everything. None if it is certified, or if no number would."""
        needed = [each.rows_needed for each in self.findings if each.status != CERTIFIED]
        return None if None in needed else max(filter(None, needed), default=None)

    def resting_on(self, *assumptions: str) -> Self:
        """The same certificate, with further assumptions."""
        return attrs.evolve(self, assumptions=(*self.assumptions, *assumptions))

    def to_record(self) -> Record:
        """What a file holds."""
        return attrs.asdict(attrs.evolve(self, findings=tuple(map(withhold_line, self.findings))))

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """The reverse of `to_record`."""
        findings = tuple(Finding(**each) for each in record["findings"])
        return cls(**{**record, "findings": findings, "assumptions": tuple(record.get("assumptions", ()))})

    def __repr__(self) -> str:
        answer = "Certified" if self.certified else f"Not certified ({self.status})"
        lines = [f"{answer} at {100 * self.confidence:g}% confidence, from {self.rows:,.0f} held-out rows."]
        if self.findings:
            header = ("constraint", "violation", "at least", "at most", "rows", "")
            lines += format_table(header, [_format_finding(each) for each in self.findings])
        if any(each.public_name is not None for each in self.findings):
            lines.append(WITHHELD_NOTE)
        return "\n".join([*lines, *self.assumptions])


def check_confidence(confidence: object) -> None:
    if not isinstance(confidence, float | np.floating) or not 0.5 <= confidence < 1:
        raise InputError(f"confidence must be at least 0.5 and below 1, such as 0.95, but got {confidence!r}.")


def certify(evidence: Evidence, confidence: float, *alternatives: Evidence) -> Certificate:
    """Test the constraints on counts from rows that played no part in choosing the classifier.

    Args:
        evidence: `Evidence.from_decisions(compiled, decisions)`, or `Evidence.from_table(compiled, table)`.
        confidence: The level of the test.
        alternatives: Other readings of the same rows, where it is unknown which is right. The bounds cover them all.
    """
    check_confidence(confidence)
    compiled = evidence.compiled
    readings = [evidence, *alternatives]
    rows = min(each.units for each in readings)
    _, violations = compiled.violations(compiled.values(evidence.table))
    tail = 1 - confidence
    withheld = public_names(compiled)
    findings = []
    for index, (name, comparison) in enumerate(compiled.comparisons.items()):
        tree = comparison.violation
        lows, highs = zip(
            *(bound_expression(each, tree, tail / len(violations), tail) for each in readings), strict=True
        )
        low = min(lows)
        high = max(highs)
        own_rows = min(each.fewest_rows(rates_of(tree)) for each in readings)
        estimate = float(violations[index]) if own_rows else math.nan
        unit = compiled.violation_units[index]
        status = _status(low / unit, high / unit)
        needed = None
        if status == TOO_FEW_ROWS:
            needed = _rows_needed(readings[int(np.argmax(highs))], tree, estimate, high, tail, rows)
        findings.append(Finding(name, estimate, low, high, own_rows, status, needed, withheld.get(name)))
    return Certificate(float(confidence), rows, tuple(findings), _assumptions_of(compiled))


def excess_bounds(evidence: Evidence, confidence: float) -> Array:
    """An upper confidence bound on each constraint's excess. If all are at most 0, the constraints are certified."""
    trees = [excess_of(comparison) for comparison in evidence.compiled.comparisons.values()]
    bounds = np.array([bound_expression(evidence, tree, 0.0, 1 - confidence)[1] for tree in trees])
    return np.asarray(bounds / evidence.compiled.units[1:])


def _status(low: float, high: float) -> str:
    if high <= TOLERANCE:
        return CERTIFIED
    return VIOLATED if low > TOLERANCE else TOO_FEW_ROWS


def _rows_needed(
    evidence: Evidence, tree: Expression, estimate: float, high: float, tail: float, rows: float
) -> int | None:
    """A bound's distance from the estimate falls as a power of the rows. One larger sample finds that power."""
    if not estimate < -TOLERANCE:
        return None
    shrinkage = (high - estimate) / -estimate
    trial = min(shrinkage**2, _MAX_GROWTH)
    _, trial_high = bound_expression(evidence.scale(trial), tree, 0.0, tail)
    trial_shrinkage = (high - estimate) / max(trial_high - estimate, TOLERANCE)
    # The power is 1/2 for large counts, and nears 1 for a rate with no failure yet.
    power = np.clip(math.log(trial_shrinkage) / math.log(trial), 0.5, 1)
    growth = shrinkage ** (1 / power)
    return round_rows_up(rows * growth) if growth <= _MAX_GROWTH else None


def _assumptions_of(compiled: CompiledProblem) -> tuple[str, ...]:
    rates = rates_of(*(comparison.violation for comparison in compiled.comparisons.values()))
    columns = dict.fromkeys(name for rate in rates for name in rate.amount_columns)
    return assumptions_on_weights(columns, is_weighted=bool(rates) and compiled.rows.data.weights is not None)


def assumptions_on_weights(amount_columns: Iterable[str], *, is_weighted: bool) -> tuple[str, ...]:
    """No sample can rule out a rare row that outweighs all others, so a weighted rate needs a limit."""
    limited = ["weight"] if is_weighted else []
    limited += map(repr, amount_columns)
    if not limited:
        return ()
    return (f"It assumes that no row of the population has a larger {' or '.join(limited)} than the largest here.",)


def round_rows_up(rows: float) -> int:
    """To two significant digits."""
    unit = 10 ** max(int(math.log10(max(rows, 1))) - 1, 0)
    return int(math.ceil(rows / unit) * unit)


def _format_finding(finding: Finding) -> Sequence[str]:
    if finding.public_name is not None:
        return finding.public_name, "", "", "", "", finding.status
    numbers = np.clip([finding.violation, finding.low, finding.high], -_LARGEST_SHOWN, _LARGEST_SHOWN)
    advice = f": about {finding.rows_needed:,} held-out rows are needed in all" if finding.rows_needed else ""
    return finding.name, *(f"{number:+.4f}" for number in numbers), f"{finding.rows:,.0f}", finding.status + advice
