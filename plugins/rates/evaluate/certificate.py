"""Whether the constraints hold on the population, from rows that played no part in the fit."""

import math
from collections.abc import Sequence

import attrs
import numpy as np
from scipy.special import bdtrc

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.selector import TOLERANCE
from karush.core.storage import Record
from karush.plugins.rates.compile.convex_form import cleared, interval
from karush.plugins.rates.compile.program import Program, leaves_of, ratio
from karush.plugins.rates.compile.rows import Rows
from karush.plugins.rates.evaluate.intervals import Evidence
from karush.plugins.rates.evaluate.text_table import table
from karush.toolkit.data.lazy import Values, blocks, filled, total
from karush.toolkit.data.spool import positions

_GROWTH = 10 ** np.linspace(0, 6, 73)
_SKETCH_SIZE, _COUNTED_HASHES = 2048, 2**16


@attrs.frozen
class Finding:
    """The population's violation lies between `low` and `high`. `violation` is the one on the held-out rows.

    `status` is "certified", "violated" or "too few rows". For the last, `rows_needed` is about how many held-out rows
    in all would certify the constraint if its rates stayed as they are, or None if no number would.
    """

    name: str
    violation: float
    low: float
    high: float
    rows: float
    status: str
    rows_needed: int | None


@attrs.frozen(repr=False)
class Certificate:
    """With a chance of at least `confidence` over the held-out rows, all of the findings are right at once."""

    confidence: float
    rows: float
    findings: tuple[Finding, ...]

    @property
    def status(self) -> str:
        found = {each.status for each in self.findings}
        return next((status for status in ("violated", "too few rows") if status in found), "certified")

    @property
    def certified(self) -> bool:
        return self.status == "certified"

    @property
    def rows_needed(self) -> int | None:
        """About how many held-out rows would certify everything. None if it is certified, or if no number would."""
        needed = [each.rows_needed for each in self.findings if each.status != "certified"]
        return None if None in needed else max(filter(None, needed), default=None)

    @classmethod
    def from_record(cls, record: Record) -> "Certificate":
        """The reverse of `attrs.asdict`."""
        return cls(**{**record, "findings": tuple(Finding(**each) for each in record["findings"])})

    def __repr__(self) -> str:
        answer = "Certified" if self.certified else f"Not certified ({self.status})"
        lines = [f"{answer} at {100 * self.confidence:g}% confidence, from {self.rows:,.0f} held-out rows."]
        header = ("constraint", "violation", "at least", "at most", "rows", "")
        return "\n".join(lines + (table(header, [_cells(each) for each in self.findings]) if self.findings else []))


def check_confidence(confidence: object) -> None:
    if not isinstance(confidence, float | np.floating) or not 0.5 <= confidence < 1:
        raise InputError(f"confidence must be at least 0.5 and below 1, such as 0.95, but got {confidence!r}.")


def require_counts(rows: Rows) -> None:
    if not rows.has_counts:
        raise InputError("A certificate counts independent rows, so each weight must be a whole number of them.")


def certify(program: Program, decided: Array, confidence: float) -> Certificate:
    """From the table of the decisions on the held-out rows."""
    require_counts(program.rows)
    evidence, rows_in_all = Evidence(program, decided), float(program.rows.weights.sum())
    trees = [each.violation for each in program.comparisons.values()]
    ranges = evidence.ranges(leaves_of(*trees), confidence, _GROWTH)
    estimates = program.read(ratio(*program.counts(decided)))[1]
    findings = []
    for name, tree, estimate in zip(program.names, trees, estimates.tolist(), strict=True):
        lows, highs = (np.broadcast_to(each, _GROWTH.shape) for each in interval(tree, ranges))
        enough = _GROWTH[highs <= TOLERANCE]
        status = "certified" if highs[0] <= TOLERANCE else "violated" if lows[0] > TOLERANCE else "too few rows"
        needed = _rounded(rows_in_all * enough[0]) if status == "too few rows" and len(enough) else None
        rows = evidence.rows(leaves_of(tree))
        findings.append(
            Finding(name, estimate if rows else math.nan, float(lows[0]), float(highs[0]), rows, status, needed)
        )
    return Certificate(float(confidence), rows_in_all, tuple(findings))


def slack_needed(program: Program, expected: Array, confidence: float, growth: float) -> Array:
    """How far each constraint's bound would lie above its excess, from `growth` times these rows."""
    trees = [cleared(each) for each in program.comparisons.values()]
    ranges = Evidence(program, expected).ranges(leaves_of(*trees), confidence, growth)
    highs = np.array([interval(tree, ranges)[1] for tree in trees])
    return np.asarray(highs - program.excess(ratio(*program.counts(expected)))[1])


@attrs.frozen(eq=False)
class Sketch:
    """The lowest hashes of the rows that a fit saw, and the share of those rows that occur more than once.

    By Good and Turing, about that share of new rows will have been seen. Far more means that they are not new.
    """

    hashes: Array
    repeated: float

    @classmethod
    def of(cls, seen: Sequence[Rows]) -> "Sketch":
        hashes, counts, rows_in_all = np.zeros(0, np.uint64), np.zeros(0), 0.0
        for rows in seen:
            weights = rows.weights if rows.has_counts else filled(rows.weights, 1.0)
            rows_in_all += weights.sum()
            for part in blocks(rows.hashes):
                hashes, counts = _lowest(hashes, counts, rows.hashes[part], weights[part])
        # The lowest hashes are a fair sample of the distinct rows.
        sampled = 1 if len(hashes) < _COUNTED_HASHES else int(hashes[-1]) / 2**64
        return cls(hashes[:_SKETCH_SIZE].copy(), max(0.0, float(1 - (counts == 1).sum() / sampled / rows_in_all)))

    def require_new(self, hashes: Values, place: str) -> None:
        covered = hashes if len(self.hashes) < _SKETCH_SIZE else hashes[positions(hashes <= self.hashes[-1])]
        seen = int(total(lambda block: np.isin(block, self.hashes).sum(), covered))
        if seen and bdtrc(seen - 1, len(covered), self.repeated + 0.2 * (1 - self.repeated)) < 1e-9:
            raise InputError(
                f"About {seen / len(covered):.0%} of {place} were used in the fit, so they say nothing about new data. "
                "Certify on rows that played no part in it."
            )


def _lowest(hashes: Array, counts: Array, more: Array, weights: Array) -> tuple[Array, Array]:
    """Add `more` to the lowest distinct hashes and their counts."""
    matters = more <= hashes[-1] if len(hashes) == _COUNTED_HASHES else slice(None)
    merged, copies = np.unique(np.append(hashes, more[matters]), return_inverse=True)
    return merged[:_COUNTED_HASHES], np.bincount(copies, np.append(counts, weights[matters]))[:_COUNTED_HASHES]


def _rounded(rows: float) -> int:
    """Up to two significant digits."""
    unit = 10 ** max(int(math.log10(rows)) - 1, 0)
    return int(math.ceil(rows / unit) * unit)


def _cells(each: Finding) -> tuple[str, ...]:
    numbers = (f"{np.clip(number, -1e6, 1e6):+.4f}" for number in (each.violation, each.low, each.high))
    advice = f": about {each.rows_needed:,} held-out rows are needed in all" if each.rows_needed else ""
    return each.name, *numbers, f"{each.rows:,.0f}", each.status + advice
