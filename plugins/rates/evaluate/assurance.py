"""The chance that constraints hold on new data, from rows that the scoring model never saw.

The rates' estimates are jointly about normal. Draws from that distribution stand for what the population's rates may
be, and a constraint's chance is the share of them in which it holds. Clinical trials call this assurance (O'Hagan,
Stevens and Campbell, 2005). It is an estimate, where a certificate is a test.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Self

import attrs
import numpy as np
from scipy.special import ndtri

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE
from karush.core.storage import Record
from karush.plugins.rates.evaluate.evidence import Evidence
from karush.plugins.rates.evaluate.text_table import format_table

_DRAWS = 4000
_MAX_ENTRIES = 2**22
_MIN_DRAWS = 500
_MAX_DOUBLINGS = 14
"""A chance that 2^14 times the rows would not give is taken to be beyond reach."""
_DOUBLINGS_TOLERANCE = 0.1
"""The rows that are needed are found to within 7%, which is more exact than their estimate."""
_REFUTED = 0.01
"""A constraint that is less likely than this to hold fails by more than sampling noise explains."""


@attrs.frozen
class Prospect:
    """What held-out rows say of one constraint for one group.

    Attributes:
        name: The constraint, followed by its group in brackets.
        violation: The violation on those rows. Its negative is the margin.
        chance: The chance that it holds on the population.
        public_name: As in `Requirement`.

    Example:
        >>> from karush import rates
        >>> rates.Prospect("recall() >= 0.8", -0.02, 0.91).chance
        0.91
    """

    name: str
    violation: float
    chance: float
    public_name: str | None = None


@attrs.frozen(repr=False, kw_only=True)
class Assurance:
    """The chance that a classifier's constraints hold on new data from the population of its rows.

    Attributes:
        target: The chance that the fit aimed for.
        chance: The chance that all of them hold.
        prospects: One for each constraint and group.
        objective: The objective on the held-out rows.
        cost: How much worse that is than with no margins.
        rows: The number of independent held-out rows.
        rows_needed: If `chance` is short of the target, about how many rows in all would give it at these rates. It is
            None otherwise, or if no number would.

    Example:
        >>> import numpy as np
        >>> from karush import rates
        >>> random = np.random.default_rng(0)
        >>> y = random.random(2000) < 0.5
        >>> problem = rates.RateProblem("error()", ["recall() >= 0.9"])
        >>> classifier = rates.fit("linear", problem, random.normal(2.0 * y)[:, None], y, assurance=0.9)
        >>> round(classifier.verdict.assurance.chance, 1)
        0.9
    """

    target: float
    chance: float
    prospects: tuple[Prospect, ...]
    objective: float
    cost: float
    rows: float
    rows_needed: int | None

    @property
    def is_met(self) -> bool:
        """Whether the chance, as it is printed, reaches the target."""
        return round(self.chance, 2) >= round(self.target, 2)

    @property
    def chances(self) -> Mapping[str, float]:
        """Each constraint's own chance, by its name."""
        return {each.name: each.chance for each in self.prospects}

    @property
    def broken(self) -> tuple[str, ...]:
        """The constraints that fail on the held-out rows."""
        return tuple(each.name for each in self.prospects if not each.violation <= TOLERANCE)

    @property
    def refuted(self) -> tuple[str, ...]:
        """Those that fail there by more than chance explains."""
        return tuple(each.name for each in self.prospects if each.chance < _REFUTED)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """The reverse of `attrs.asdict`."""
        return cls(**{**record, "prospects": tuple(Prospect(**each) for each in record["prospects"])})

    def __repr__(self) -> str:
        lines = [
            f"The chance that all constraints hold on new data is about {_percent(self.chance)}, "
            f"from {self.rows:,.0f} rows that their scoring model never saw.",
            f"The objective there is {self.objective:.4f}, of which the margins cost {self.cost:.4f}.",
            *format_table(("constraint", "margin", "chance"), [_format_prospect(each) for each in self.prospects]),
        ]
        if self.rows_needed is not None:
            lines.append(f"The rows are too few for {self.target:.0%}: about {self.rows_needed:,} rows would do.")
        elif not self.is_met:
            lines.append(f"No useful classifier was found that leaves the margins for {self.target:.0%}.")
        return "\n".join(lines)


@attrs.frozen(eq=False, slots=False)
class Outlook:
    """What the population's excess over each constraint may be, given the `evidence`.

    Attributes:
        evidence: From rows that the scoring model never saw.
        optimism: In standard errors, how much each estimate was flattered by the choice of a classifier on those rows.
    """

    evidence: Evidence
    optimism: Array | float = 0.0

    @cached_property
    def excess(self) -> Array:
        """On the rows themselves, (constraints,)."""
        compiled = self.evidence.compiled
        return compiled.excess(compiled.values(self.evidence.table))[1]

    @cached_property
    def draws(self) -> Array:
        """(draws, constraints)."""
        return self._draw(growth=1.0)

    @property
    def chances(self) -> Array:
        return np.asarray((self.draws <= TOLERANCE).mean(0))

    @property
    def chance(self) -> float:
        return _joint_chance(self.draws)

    def growth_needed(self, target: float) -> float | None:
        """How many times the rows would give the `target` chance, if the rates stayed as they are."""
        low = 0.0
        high = float(_MAX_DOUBLINGS)
        if _joint_chance(self._draw(2**high)) < target:
            return None
        while high - low > _DOUBLINGS_TOLERANCE:
            middle = (low + high) / 2
            if _joint_chance(self._draw(2**middle)) < target:
                low = middle
            else:
                high = middle
        return float(2**high)

    def _draw(self, growth: float) -> Array:
        compiled = self.evidence.compiled
        rates = compiled.values(self.evidence.table)[: len(compiled.rates)]
        errors, normals = self._errors_and_normals
        drawn = rates + normals * errors / math.sqrt(growth)
        # A share near 0 or 1 is skewed, and has some uncertainty even at the very end. Wilson's interval has both.
        is_share = np.array([compiled.cells.ratio(rate).is_proportion for rate in compiled.rates])
        has_spread = (errors > TOLERANCE) & is_share
        rows = np.divide(rates * (1 - rates), errors**2, out=self.evidence.effective_rows.copy(), where=has_spread)
        # With skewed weights, a sample that happens to miss only light rows understates the variance.
        rows = np.minimum(rows, self.evidence.effective_rows)
        drawn[:, is_share] = _wilson(rates[is_share], growth * rows[is_share], normals[:, is_share])
        _, excess = compiled.excess(np.pad(drawn, ((0, 0), (0, len(compiled.criteria)))))
        return np.asarray(excess + self.optimism * excess.std(0))

    @cached_property
    def _errors_and_normals(self) -> tuple[Array, Array]:
        """The rates' standard errors, and standard normal draws with their correlations."""
        covariance = self.evidence.rate_covariance()
        errors = np.sqrt(np.maximum(np.diag(covariance), 0))
        reciprocals = np.divide(1, errors, out=np.zeros_like(errors), where=errors > TOLERANCE)
        correlation = covariance * np.outer(reciprocals, reciprocals)
        np.fill_diagonal(correlation, 1)
        eigenvalues, eigenvectors = np.linalg.eigh(correlation)
        # The symmetric root is unique, so rounding cannot turn the draws.
        root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)) @ eigenvectors.T
        return errors, _standard_normals(len(errors)) @ root


@cache
def _standard_normals(columns: int) -> Array:
    """Each column has the same evenly spaced quantiles in its own order, so that one rate's chance has no noise."""
    draws = max(min(_DRAWS, _MAX_ENTRIES // columns), _MIN_DRAWS)
    quantiles = ndtri((np.arange(draws) + 0.5) / draws)
    return np.random.default_rng(0).permuted(np.tile(quantiles[:, None], columns), axis=0)


def _wilson(shares: Array, rows: Array, normals: Array) -> Array:
    """The population's share from which the estimate lies `normals` standard errors away."""
    rows = np.maximum(rows, TOLERANCE)
    spread = np.sqrt(np.maximum(rows * shares * (1 - shares), 0) + normals**2 / 4)
    return np.asarray((rows * shares + normals**2 / 2 + normals * spread) / (rows + normals**2))


def _joint_chance(draws: Array) -> float:
    return float((draws <= TOLERANCE).all(1).mean())


def _percent(chance: float) -> str:
    """No estimate is certain."""
    return f"{min(chance, 0.99):.0%}"


def _format_prospect(each: Prospect) -> Sequence[str]:
    if each.public_name is not None:
        return each.public_name, "", ""
    return each.name, f"{0.0 - each.violation:.4f}", _percent(each.chance)
