"""Tightens the constraints until all hold on new data with a given chance, as far as the classifier stays useful.

Each constraint's margin is a quantile of its estimate's error, chosen so that the joint chance is the target. The risk
goes where margins cost most, as in the optimal risk allocation of Ono and Williams (2008). The errors and the costs
depend on the rates, so the margins and the classifier are found in turns. Margins that cost next to nothing are then
widened, since a classifier is judged on a test set, which has noise of its own.
"""

import bisect
import math
from functools import cached_property

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.selector import TOLERANCE, CandidateSelector
from karush.plugins.rates.classifier import Classifier
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.evaluate.assurance import Assurance, Outlook, Prospect
from karush.plugins.rates.evaluate.certificate import round_rows_up
from karush.plugins.rates.evaluate.disclosure import public_names
from karush.plugins.rates.evaluate.evidence import Evidence
from karush.plugins.rates.select.selection import MixtureChoice, Selection
from karush.plugins.rates.strategy import Strategy

_ROUNDS = 5
_HALVINGS = 4
_MARGIN_TOLERANCE = 0.01
"""Margins that change by less than this share have converged."""
_CLOSE_ENOUGH = 0.15
"""A risk that is below the allowed one by at most this share ends the search. It aims at half of that."""
_MIN_RISK_SHARE = 0.2
"""Of the risk that the dearest constraint takes. A margin that is cheap at first gets dearer as it widens."""
_MIN_GAIN_KEPT = 0.4
"""A useful classifier keeps this share of what the one with no margins gains over the best feasible constant."""
_NEARLY_MET = 0.05
_CHANCE_PER_GAIN = 0.5
"""Where no useful classifier nearly meets the target, a tenth of that gain is given up only for 5 points of chance."""
_MAX_WIDENING = math.sqrt(2)
"""The ratio of a prediction interval, for a test set as large as the held-out rows, to a confidence interval."""
_CHEAP_SHARE_OF_GAIN = 0.03
"""Margins are widened while their whole cost is below this share of that gain, so widening costs about 1% of it."""
_MAX_SHARE_OF_GAP = 0.8
"""A gap is safest near 0, and only a constant is sure to reach that. Its margin is at most this share of its bound."""
_OWN_ROWS_DIFFER = (
    "What fails here holds on the held-out rows. A model scores its own rows differently, and new data comes first."
)
_ACTIVE_WITHIN = 0.5
"""In standard errors. A constraint this near to its margin had a say in the choice."""


def check_assurance(assurance: object) -> None:
    if not isinstance(assurance, float | np.floating) or not 0.5 <= assurance < 1:
        raise InputError(f"assurance must be None, or at least 0.5 and below 1, such as 0.9, but got {assurance!r}.")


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
            return Evidence.from_decisions(self.compiled, mixture.decide(self.compiled.rows))
        expected, _ = mixture.tables(self.compiled)
        return Evidence.from_table(self.compiled, expected)

    @cached_property
    def objective(self) -> float:
        values = self.compiled.values(self.evidence.table, self.choice.mixture.criteria(self.compiled))
        return float(self.compiled.excess(values)[0])

    @cached_property
    def is_active(self) -> Array:
        slack = -Outlook(self.evidence).excess - self.selection.margins
        return np.asarray(slack <= _ACTIVE_WITHIN * self.evidence.standard_errors())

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


def _gain_over_constant(trial: Trial) -> float | None:
    """How much lower its objective is than the best feasible constant's. None if there is no such constant to beat."""
    objectives, excess = _constant_outcomes(trial.compiled)
    feasible_objectives = objectives[(excess <= TOLERANCE).all(1)]
    if trial.compiled.criteria or not len(feasible_objectives):
        return None
    return float(feasible_objectives.min() - trial.objective)


def _risk_shares(prices: Array | None, errors: Array) -> Array:
    """For small risks, the objective is best if each is in proportion to the cost of one standard error of margin."""
    if prices is None or not prices.any():
        return np.ones(errors.shape[1])
    costs = prices * errors.std(0)
    return np.asarray(np.maximum(costs / max(costs.max(), TOLERANCE), _MIN_RISK_SHARE))


def _share_risk(errors: Array, unmoved: Array, shares: Array, chance: float) -> Array:
    """The least margins that all hold with this `chance`, and whose own risks are in proportion to `shares`.

    Args:
        errors: Draws of each estimate's error, (draws, constraints).
        unmoved: The excess that a constraint keeps if its margin is smaller, (constraints,).
    """
    largest_first = -np.sort(-errors, 0)

    def margins_for(failures: int) -> Array:
        ranks = (failures * shares).astype(int)
        return np.asarray(np.maximum(largest_first[ranks, np.arange(len(ranks))], 0))

    def is_too_risky(failures: int) -> bool:
        excess = errors + np.minimum(unmoved, -margins_for(failures))
        return bool((excess <= TOLERANCE).all(1).mean() < chance)

    fewest_too_many = bisect.bisect_left(range(len(errors)), True, key=is_too_risky)
    return margins_for(max(fewest_too_many - 1, 0))


def _margins_for(trial: Trial, outlook: Outlook, chance: float) -> Array:
    """The margins that would give this `chance`, if the errors stayed as they are and slack constraints did too."""
    errors = outlook.draws - outlook.excess
    unmoved = np.where(trial.is_active, 0, outlook.excess)
    largest = largest_margins(trial.compiled)
    margins = _share_risk(errors, unmoved, _risk_shares(trial.selection.prices, errors), chance)
    if (margins > largest).any():
        margins = _share_risk(errors, unmoved, np.ones(len(largest)), chance)
    return np.asarray(np.minimum(margins, largest))


@attrs.frozen(eq=False)
class AssuredFit:
    """Fits with `strategy` so that the constraints hold on new data with the chance `target`."""

    strategy: Strategy
    target: float

    def classifier(self, selector: CandidateSelector, earlier: Selection | None = None) -> Classifier:
        """`earlier` has the candidates of an earlier call, to choose among again."""
        selection = earlier or self._first_selection(selector)
        free = Trial(self.strategy.retighten(selection, np.zeros_like(selection.margins)), selector)
        chosen = self._widen(self._tighten(free), free)
        classifier = chosen.selection.classifier_of(chosen.choice)
        assurance = self._describe(chosen, free)
        verdict = attrs.evolve(classifier.verdict, assurance=assurance)
        classifier = attrs.evolve(classifier, verdict=verdict, reselect=lambda other: self.classifier(other, selection))
        if verdict.feasible or assurance.broken:
            return classifier
        # The given rows give way to new ones only for the sake of the target, or of most of the chance.
        stricter = None if assurance.is_met else self.strategy.bound_to_given_rows()
        if stricter is not None:
            other = AssuredFit(stricter, self.target).classifier(selector)
            assert other.verdict.assurance is not None
            if other.verdict.feasible and other.verdict.assurance.chance >= assurance.chance / 2:
                return other
        return classifier.with_notes(_OWN_ROWS_DIFFER)

    def _first_selection(self, selector: CandidateSelector) -> Selection:
        """Training is too slow to repeat, so a short run finds the margins to train under."""
        margins = np.zeros(len(self.strategy.splits.fitting.names))
        pilot = self.strategy.pilot()
        if pilot is not self.strategy:
            trial = Trial(pilot.find_candidates(margins), selector)
            margins = self._next_margins(trial, self._outlook(trial))
        return self.strategy.find_candidates(margins)

    def _tighten(self, free: Trial) -> Trial:
        outlooks = {free: self._outlook(free)}
        if outlooks[free].chance >= self.target or not free.is_feasible:
            return free

        def attempt(margins: Array) -> Trial | None:
            trial = self._trial(free, margins)
            if not self._is_useful(trial, free):
                return None
            outlooks[trial] = self._outlook(trial)
            meets_margins = (outlooks[trial].excess + margins <= TOLERANCE).all()
            return trial if meets_margins else None

        last = free
        for _ in range(_ROUNDS):
            margins = self._next_margins(last, outlooks[last])
            if np.allclose(margins, last.selection.margins, rtol=_MARGIN_TOLERANCE, atol=0):
                break
            trial = attempt(margins)
            if trial is None:
                # Bisect between the last margins that left a useful classifier, and these.
                usable = last.selection.margins
                for _ in range(_HALVINGS):
                    middle = (usable + margins) / 2
                    if attempt(middle) is None:
                        margins = middle
                    else:
                        usable = middle
                break
            last = trial
            if 0 <= outlooks[trial].chance - self.target <= _CLOSE_ENOUGH * (1 - self.target):
                break

        safest = min(outlooks, key=lambda each: (-min(outlooks[each].chance, self.target), each.objective))
        gain = _gain_over_constant(free)
        if outlooks[safest].chance >= self.target - _NEARLY_MET or gain is None or gain <= TOLERANCE:
            return safest
        if safest is not free:
            attempt(safest.selection.margins / 2)
        return max(outlooks, key=lambda each: outlooks[each].chance - _CHANCE_PER_GAIN * each.objective / gain)

    def _widen(self, assured: Trial, free: Trial) -> Trial:
        """With wider margins than the target needs, as far as they are cheap."""
        gain = _gain_over_constant(free)
        outlook = self._outlook(assured)
        if gain is None or outlook.chance < self.target:
            return assured
        budget = free.objective + _CHEAP_SHARE_OF_GAIN * gain
        needed = _margins_for(assured, outlook, self.target)
        widest = np.minimum(_MAX_WIDENING * needed, largest_margins(assured.compiled))
        if assured.objective >= budget or (outlook.excess + widest <= TOLERANCE).all():
            return assured
        wider = self._trial(free, widest)
        if wider.objective > budget:
            # The cost is convex in the margins, so the chord's point is within the budget.
            share = (budget - assured.objective) / (wider.objective - assured.objective)
            wider = self._trial(free, needed + share * (widest - needed))
        holds_on_same_rows = len(wider.selection.binding) >= len(assured.selection.binding)
        is_safer = self._outlook(wider).chance > outlook.chance
        return wider if holds_on_same_rows and is_safer and self._is_useful(wider, free) else assured

    def _trial(self, free: Trial, margins: Array) -> Trial:
        return Trial(self.strategy.retighten(free.selection, margins), free.selector)

    def _outlook(self, trial: Trial) -> Outlook:
        return Outlook(trial.evidence, self.strategy.optimism * trial.is_active)

    def _next_margins(self, trial: Trial, outlook: Outlook) -> Array:
        return _margins_for(trial, outlook, self.target + _CLOSE_ENOUGH / 2 * (1 - self.target))

    def _is_useful(self, trial: Trial, free: Trial) -> bool:
        if not trial.is_feasible or (trial.is_constant and not free.is_constant):
            return False
        gain = _gain_over_constant(free)
        return gain is None or trial.objective - free.objective <= (1 - _MIN_GAIN_KEPT) * gain + TOLERANCE

    def _describe(self, chosen: Trial, free: Trial) -> Assurance:
        compiled = chosen.compiled
        outlook = self._outlook(chosen)
        _, violations = compiled.violations(compiled.values(chosen.evidence.table))
        withheld = public_names(chosen.selection.splits.given)
        prospects = zip(compiled.names, violations.tolist(), outlook.chances.tolist(), strict=True)
        sign = 1.0 if chosen.selection.splits.problem.maximize is None else -1.0
        assurance = Assurance(
            target=float(self.target),
            chance=outlook.chance,
            prospects=tuple(Prospect(*prospect, withheld.get(prospect[0])) for prospect in prospects),
            objective=float(sign * chosen.objective * compiled.units[0]),
            cost=float(max(chosen.objective - free.objective, 0) * compiled.units[0]),
            rows=chosen.evidence.units,
            rows_needed=None,
        )
        growth = None if assurance.is_met else outlook.growth_needed(self.target)
        if growth is None:
            return assurance
        rows = growth * chosen.selection.splits.given.rows.data.row_count
        return attrs.evolve(assurance, rows_needed=round_rows_up(rows))
