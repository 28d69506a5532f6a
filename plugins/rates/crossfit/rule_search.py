"""From a cross-fit's scores to candidate rules, which meet the constraints on held-out scores and on the given rows."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE
from karush.core.solver import Run
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.crossfit.directions import Directions
from karush.plugins.rates.crossfit.multipliers import DualPoint, Iterate, MultiplierSearch, ScoredRows
from karush.plugins.rates.crossfit.scorers import PluginScorer
from karush.plugins.rates.select.candidates import RateCandidates
from karush.plugins.rates.select.selection import Selection
from karush.plugins.rates.select.snapshot_sweeps import sweep_tables
from karush.plugins.rates.select.threshold_sweep import candidate_thresholds
from karush.plugins.rates.splits import Splits
from karush.plugins.rates.strategy import Strategy

_MAX_THRESHOLDS = 400
_NOTABLE_GAIN = 0.03
"""A plain threshold replaces the multipliers' rule only if its objective is lower by this share. Less is noise."""
_GIVEN_MARGIN_SHARE = 0.5
"""The two sets of scores differ by chance too, so a whole margin on both would often be one and a half."""
_AFFORDABLE_LOSS = 0.05
"""For new data's sake, no more than this share of the objective is given up to suit the given rows too."""


@attrs.frozen(eq=False)
class _Found:
    """The outcome of one search. The first of its `samples` is the one that `iterates` were counted on."""

    samples: Sequence[ScoredRows]
    iterates: list[Iterate]
    best: Iterate
    prices: Array

    @property
    def is_feasible(self) -> bool:
        return self.best.shortfall <= TOLERANCE


@attrs.define(eq=False, slots=False)
class RuleSearch(Strategy):
    """Searches on the held-out scores, and adds the given rows' own where that rule would fail on them.

    A model's scores on its own rows differ from the held-out ones, so a tight constraint may not hold on both. Then
    `prefers_new_rows` says which gives way.
    """

    splits: Splits
    scorer: PluginScorer
    directions: Directions
    prefers_new_rows: bool
    seed: int
    _start: DualPoint | None = None
    """The last answer, from which the next search begins."""

    def find_candidates(self, margins: Array) -> Selection:
        found = self._find(margins)
        judged = found.samples[0].compiled
        binding = [sample.compiled for sample in reversed(found.samples)]
        others = [each for each in found.iterates if each is not found.best]
        return Selection(
            self.scorer,
            self.splits,
            _as_run(judged, [found.best], [*others, found.best]),
            margins,
            self.seed,
            binding=binding,
            mixable=_as_run(judged, [found.best, *others], []),
            prices=found.prices,
        )

    def bound_to_given_rows(self) -> Self | None:
        return attrs.evolve(self, prefers_new_rows=False, start=None) if self.prefers_new_rows else None

    def _find(self, margins: Array) -> _Found:
        given = ScoredRows(self.splits.fitting, self._given_directions, margins)
        if self.splits.unseen is None:
            return self._search([given])
        unseen = ScoredRows(self.splits.unseen, self._unseen_directions, margins)
        on_unseen = self._search([unseen])
        if on_unseen.is_feasible:
            affordable = on_unseen.best.objective + _AFFORDABLE_LOSS * abs(on_unseen.best.objective) + TOLERANCE
            for on_both in self._add_given_rows(on_unseen, given):
                if on_both.is_feasible and (on_both.best.objective <= affordable or not self.prefers_new_rows):
                    return on_both
        if self.prefers_new_rows and (on_unseen.is_feasible or margins.any()):
            return on_unseen
        return self._search([given])

    def _add_given_rows(self, on_unseen: _Found, given: ScoredRows) -> Iterator[_Found]:
        """The mean of the folds' models can be nearer to a bound than each of them, and the given rows show that.

        So they first keep a part of the margins, but not on the far side of a gap, where a model's own rows may lie.
        """
        (unseen,) = on_unseen.samples
        best = on_unseen.best
        table = given.table(best.rule)
        sides = [
            each.excess_jacobian(each.values(counts))
            for each, counts in ((unseen.compiled, best.table), (given.compiled, table))
        ]
        is_same_side = sides[0].multiply(sides[1]).sum(1)[1:] > 0
        kept_margins = np.where(is_same_side, _GIVEN_MARGIN_SHARE * given.margins, 0)
        attempts = [kept_margins, np.zeros_like(kept_margins)] if kept_margins.any() else [kept_margins]
        for margins in attempts:
            samples = [unseen, attrs.evolve(given, margins=margins)]
            holds_already = samples[1].shortfalls(table).max(initial=0) <= TOLERANCE
            yield attrs.evolve(on_unseen, samples=samples) if holds_already else self._search(samples)

    def _search(self, samples: Sequence[ScoredRows]) -> _Found:
        search = MultiplierSearch(self.directions, samples)
        iterates = search.run(self._start or search.first_point())
        best = min(iterates, key=lambda each: each.merit)
        if best.shortfall <= TOLERANCE and len(samples) == 1:
            self._start = best.point

        plain = [search.evaluate(rule, best.point) for rule in self._plain_rules(samples)]
        for each in plain:
            gain = best.objective - each.objective
            if each.merit < best.merit and (best.shortfall > TOLERANCE or gain > _NOTABLE_GAIN * abs(best.objective)):
                best = each
        constants = [search.evaluate(rule, best.point) for rule in self._constant_rules()]
        best = min([best, *constants], key=lambda each: each.merit)
        return _Found(samples, [*constants, *plain, *iterates], best, search.prices(best.point))

    def _plain_rules(self, samples: Sequence[ScoredRows]) -> list[Array]:
        """With two classes, the best threshold on the label's probability."""
        if len(self.scorer.classes) > 2:
            return []
        first = samples[0]
        order = np.argsort(first.directions[1])
        thresholds = candidate_thresholds(
            first.directions[1][order], first.compiled.rows.labels[order], _MAX_THRESHOLDS
        )
        outcomes = [_sweep(sample, thresholds) for sample in samples]
        shortfalls = np.max([shortfall for _, shortfall in outcomes], 0)
        threshold = thresholds[np.lexsort((outcomes[0][0], shortfalls))[0]]
        rule = np.zeros(self.directions.numerators.shape[1:])
        rule[:2, 1] = -threshold, 1 - threshold
        return [rule]

    def _constant_rules(self) -> Array:
        classes = len(self.scorer.classes)
        rules = np.zeros((classes, *self.directions.numerators.shape[1:]))
        rules[:, :classes] = np.eye(classes)[:, None]
        return rules

    @cached_property
    def _given_directions(self) -> Array:
        return self.scorer.source.directions(self.splits.fitting.rows.data.derived)

    @cached_property
    def _unseen_directions(self) -> Array:
        assert self.splits.unseen is not None
        return self.scorer.source.directions(self.splits.unseen.rows.data.derived)


def _sweep(sample: ScoredRows, thresholds: Array) -> tuple[Array, Array]:
    """The objective and the largest shortfall at each threshold on the label's probability."""
    compiled = sample.compiled
    objectives, excess = compiled.excess(compiled.values(sweep_tables(thresholds, compiled, sample.directions[1])))
    return objectives, (excess + sample.margins).max(1, initial=TOLERANCE)


def _as_run(compiled: CompiledProblem, candidates: Sequence[Iterate], history: Sequence[Iterate]) -> Run:
    """Each rule is scaled so that its scores lie near -1 to 1, as those of a threshold on a probability do."""
    series = {}
    if history:
        objectives, violations = compiled.violations(compiled.values(np.array([each.table for each in history])))
        series = {"step": np.arange(len(history)), "objective": objectives, "violations": violations}
    counts = compiled.counts(np.array([each.table for each in candidates]))
    return Run(RateCandidates.of(compiled, *counts), [[_normalise(each.rule)] for each in candidates], series)


def _normalise(rule: Array) -> Array:
    """A power of two changes no decision by rounding."""
    _, exponent = np.frexp(np.ptp(rule, axis=1).max())
    return np.asarray(np.ldexp(rule, -exponent))
