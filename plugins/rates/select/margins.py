"""Tightens the constraints until all hold on new data with a given chance, as far as the classifier stays useful.

Each constraint's margin is a quantile of its estimate's error, chosen so that the joint chance is the target. The risk
goes where margins cost most, as in the optimal risk allocation of Ono and Williams (2008). The errors and the costs
depend on the rates, so the margins and the classifier are found in turns. Margins that cost next to nothing are then
widened, since a classifier is judged on a test set, which has noise of its own.
"""

import bisect
import math

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.selector import TOLERANCE, CandidateSelector
from karush.plugins.rates.classifier import Classifier
from karush.plugins.rates.evaluate.assurance import Assurance, Outlook, Prospect
from karush.plugins.rates.evaluate.certificate import round_rows_up
from karush.plugins.rates.evaluate.disclosure import public_names
from karush.plugins.rates.select.selection import Selection
from karush.plugins.rates.select.trial import Trial, gain_over_constant, largest_margins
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
_MAX_EXTRA_MARGIN = 0.02
"""A small group's margin is cheap for the whole objective, but a wide one would distort that group's decisions."""
_CHEAP_SHARE_OF_GAIN = 0.03
"""Margins are widened while their whole cost is below this share of that gain, so widening costs about 1% of it."""
_OPTIMISM_OF_PRECISION = 0.4
"""In standard errors. A precision rises and falls by chance as a threshold moves, and the search ends on a rise.

This is about the mean bias on seven public tables, in samples of 600 and 1,500 rows.
"""
_OWN_ROWS_DIFFER = (
    "What fails here holds on the held-out rows. A model scores its own rows differently, and new data comes first."
)


def check_assurance(assurance: object) -> None:
    if not isinstance(assurance, float | np.floating) or not 0.5 <= assurance < 1:
        raise InputError(f"assurance must be None, or at least 0.5 and below 1, such as 0.9, but got {assurance!r}.")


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
        assured = self._tighten(free)
        chosen = self._widen(assured, free)
        classifier = chosen.selection.classifier_of(chosen.choice)
        if chosen is not assured:
            classifier = classifier.with_notes(
                f"The margins are wider than {100 * self.target:g}% needs, as that costs little."
            )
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
        gain = gain_over_constant(free)
        if outlooks[safest].chance >= self.target - _NEARLY_MET or gain is None or gain <= TOLERANCE:
            return safest
        if safest is not free:
            attempt(safest.selection.margins / 2)
        return max(outlooks, key=lambda each: outlooks[each].chance - _CHANCE_PER_GAIN * each.objective / gain)

    def _widen(self, assured: Trial, free: Trial) -> Trial:
        """With wider margins than the target needs, as far as they are cheap."""
        gain = gain_over_constant(free)
        outlook = self._outlook(assured)
        if gain is None or outlook.chance < self.target:
            return assured
        budget = free.objective + _CHEAP_SHARE_OF_GAIN * gain
        needed = _margins_for(assured, outlook, self.target)
        widest = np.min([_MAX_WIDENING * needed, needed + _MAX_EXTRA_MARGIN, largest_margins(assured.compiled)], 0)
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
        optimism = np.maximum(self.strategy.optimism, _OPTIMISM_OF_PRECISION * trial.compiled.has_varying_denominator())
        return Outlook(trial.estimate, optimism * trial.is_active)

    def _next_margins(self, trial: Trial, outlook: Outlook) -> Array:
        return _margins_for(trial, outlook, self.target + _CLOSE_ENOUGH / 2 * (1 - self.target))

    def _is_useful(self, trial: Trial, free: Trial) -> bool:
        if not trial.is_feasible or (trial.is_constant and not free.is_constant):
            return False
        gain = gain_over_constant(free)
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
