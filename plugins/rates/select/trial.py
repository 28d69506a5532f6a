"""One choice of classifier under some margins, of the many that an assurance or a certificate tries."""

from functools import cached_property

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE, CandidateSelector
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.evaluate.assurance import Outlook
from karush.plugins.rates.evaluate.evidence import Evidence
from karush.plugins.rates.select.selection import MixtureChoice, Selection
from karush.toolkit.data import Values

_MAX_SHARE_OF_GAP = 0.8
"""A gap is safest near 0, and only a constant is sure to reach that. Its margin is at most this share of its bound."""
_ACTIVE_WITHIN = 0.5
"""In standard errors. A constraint this near to its margin had a say in the choice."""


@attrs.frozen(eq=False, slots=False)
class Trial:
    """The selector's choice under some margins, and how it does on rows that its scoring model never saw."""

    selection: Selection
    selector: CandidateSelector

    @cached_property
    def choice(self) -> MixtureChoice:
        return self.selection.choose(self.selector)

    @property
    def compiled(self) -> CompiledProblem:
        splits = self.selection.splits
        return splits.unseen or splits.fitting

    @cached_property
    def evidence(self) -> Evidence:
        mixture = self.choice.mixture
        if len(mixture.members) == 1:
            return Evidence.from_decisions(self.compiled, self._decisions)
        expected, _ = mixture.tables(self.compiled)
        return Evidence.from_table(self.compiled, expected)

    @cached_property
    def estimate(self) -> Evidence:
        """The `evidence` with the likely variances, which in panel data are below the safe ones."""
        if self.compiled.rows.data.individuals is None:
            return self.evidence
        return self.evidence.with_design_effect(self._decisions)

    @cached_property
    def _decisions(self) -> Values:
        return self.choice.mixture.decide(self.compiled.rows)

    @cached_property
    def objective(self) -> float:
        values = self.compiled.values(self.evidence.table, self.choice.mixture.criteria(self.compiled))
        return float(self.compiled.excess(values)[0])

    @cached_property
    def is_active(self) -> Array:
        slack = -Outlook(self.evidence).excess - self.selection.margins
        return np.asarray(slack <= _ACTIVE_WITHIN * self.estimate.standard_errors())

    @property
    def is_constant(self) -> bool:
        return self.compiled.cells.has_one_decision(self.evidence.table)

    @property
    def is_feasible(self) -> bool:
        return self.choice.worst <= TOLERANCE


def largest_margins(compiled: CompiledProblem) -> Array:
    """For a gap, which has several sides and which a constant closes, a share of its bound. For others, infinity."""
    _, constant_excess = _constant_outcomes(compiled)
    sides = np.bincount(compiled.constraint_of_output[compiled.output_of_max[compiled.max_of_affine]])[1:]
    room = -constant_excess.min(0)
    return np.where((sides > 1) & (room > TOLERANCE), _MAX_SHARE_OF_GAP * room, np.inf)


def _constant_outcomes(compiled: CompiledProblem) -> tuple[Array, Array]:
    """The objective and the excess of giving every row each class."""
    return compiled.excess(compiled.values(compiled.cells.constant_tables()))


def gain_over_constant(trial: Trial) -> float | None:
    """How much lower its objective is than the best feasible constant's. None if there is no such constant to beat."""
    objectives, excess = _constant_outcomes(trial.compiled)
    feasible_objectives = objectives[(excess <= TOLERANCE).all(1)]
    if trial.compiled.criteria or not len(feasible_objectives):
        return None
    return float(feasible_objectives.min() - trial.objective)
