"""From a solver's run to a classifier whose drawn decisions meet the constraints too.

A selector weighs the candidates by their expected rates on one set of rows. Its mixture may still fail once decisions
are drawn, or on the other rows that must meet the constraints. So each choice is derandomised and counted, and the
selector is asked again with whatever failed tightened.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import attrs
import numpy as np

from karush.core import registry
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.selector import TOLERANCE, CandidateSelector
from karush.core.solver import Run, Snapshot
from karush.plugins.rates.classifier import Classifier, verdict_on
from karush.plugins.rates.compile.arithmetic import safe_divide
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.scorer import Scorer
from karush.plugins.rates.select.candidates import RateCandidates, ShiftedSnapshots
from karush.plugins.rates.select.class_shifts import find_class_shifts
from karush.plugins.rates.select.derandomisation import derandomise
from karush.plugins.rates.select.snapshot_sweeps import SnapshotSweeps
from karush.plugins.rates.select.stochastic_classifier import StochasticClassifier
from karush.plugins.rates.splits import Splits
from karush.plugins.rates.train.criteria import ignores_threshold

_TIGHTENING_ROUNDS = 6
_OVERSHOOT = 1.25
_MIN_TIGHTENING = 1e-4
"""A failed constraint is tightened by a little more than it missed by, since the next draws differ."""
_MARGIN_SHARES = (1.0, 0.75, 0.5, 0.25, 0.15, 0.08, 0.0)
"""Where no mixture meets the whole margins, they are cut to the largest of these shares that one does meet."""
_NOTABLE_LOSS = 1e-3
"""Draws that cost this much of the objective are compared with the best single candidate."""
_MAX_SINGLES = 16
"""Trying a candidate costs a pass over the rows."""
_WEIGHT_TOLERANCE = 1e-6
"""How far from 1 a selector's weights may sum, as those from a linear program do."""


@attrs.frozen(eq=False)
class _Pool:
    """Candidates to select from, and the snapshot of each."""

    candidates: RateCandidates
    snapshots: Sequence[Snapshot]
    fallback: int | None = None
    """A candidate to try by itself if the selector's choices fail."""


@attrs.frozen(eq=False)
class MixtureChoice:
    """Weights on some candidates, and how the classifier that they make does on the fit's rows."""

    candidates: RateCandidates
    weights: Array
    mixture: StochasticClassifier
    shortfall: Array
    """Each constraint's largest excess, expected or drawn, on any of the rows that must meet it."""
    loss_in_drawing: float
    """How much worse the objective is on the drawn decisions than in expectation."""

    @property
    def worst(self) -> float:
        return float(self.shortfall.max(initial=TOLERANCE))


@attrs.frozen(eq=False, slots=False)
class Selection:
    """A fit's candidates, from which any selector can make a classifier."""

    scorer: Scorer
    splits: Splits
    run: Run
    margins: Array
    seed: int
    binding: Sequence[CompiledProblem] = attrs.field(
        default=attrs.Factory(lambda self: self.splits.binding, takes_self=True), kw_only=True
    )
    """The rows on which the constraints must hold. The candidates were counted on the last."""
    mixable: Run | None = attrs.field(default=None, kw_only=True)
    """What a selector of mixtures gets in place of `run`."""
    prices: Array | None = attrs.field(default=None, kw_only=True)
    """Where it is known, what the objective loses for a unit of each constraint's margin."""
    sweeps: SnapshotSweeps | None = attrs.field(default=None, kw_only=True)
    """For a fit that tries many margins, it gives the snapshots thresholds that suit each."""

    def classifier(self, selector: CandidateSelector) -> Classifier:
        """The selector's choice, with its verdicts."""
        return self.classifier_of(self.choose(selector))

    def classifier_of(self, choice: MixtureChoice) -> Classifier:
        problem = self.splits.problem
        validation = self.splits.validation
        return Classifier(
            problem=problem,
            verdict=verdict_on(problem, choice.mixture, self.splits.given),
            validation_verdict=verdict_on(problem, choice.mixture, validation) if validation else None,
            history=self.run.history,
            candidates=choice.candidates.as_stated(),
            weights=choice.weights,
            mixture=choice.mixture,
            provenance=self.splits.provenance,
            reselect=self.classifier,
        )

    def choose(self, selector: CandidateSelector) -> MixtureChoice:
        """The first choice that meets the constraints, or else the closest."""
        failed = []
        for pool in self._pools(selector):
            for choice in self._choices(selector, pool):
                if choice.worst <= TOLERANCE:
                    return self._best_of_singles(selector, pool, self._prefer_single(selector, pool, choice))
                failed.append(choice)
        return min(failed, key=lambda choice: choice.worst)

    def _pools(self, selector: CandidateSelector) -> Iterator[_Pool]:
        """The snapshots alone, or with shifted copies, or first one and then the other."""
        mixes = selector.takes_variants and not selector.picks_one
        run = self.mixable if mixes and self.mixable else self.run
        candidates = run.candidates
        if not isinstance(candidates, RateCandidates):
            raise InputError("The solver must build its candidates with the problem's own `candidates` method.")
        snapshots = list(run.snapshots)
        # A single candidate is used as a model by itself, so its shift has to fit into the model.
        takes_shifts = selector.takes_variants and (self.scorer.absorbs_shifts or not selector.picks_one)
        if candidates.shifted is None or not takes_shifts:
            yield _Pool(candidates, snapshots)
            return
        is_binary = len(self.scorer.classes) == 2
        if self.sweeps is not None and selector.picks_one:
            tuned = self.sweeps.best_shifts(self.margins)
            copies = list(map(self.scorer.add_shift, snapshots, tuned.shifts))
            yield _Pool(RateCandidates.of(candidates.compiled, tuned.numerators, tuned.denominators), copies)
        # Shifting is a last resort if it takes a search, or if the objective cannot tell a useless threshold.
        if not is_binary or ignores_threshold(candidates.compiled.criteria):
            yield _Pool(candidates, snapshots)
        shifted = candidates.shifted if is_binary else self._class_shifted
        if self.sweeps is not None:
            shifted = shifted.followed_by(self.sweeps.best_shifts(self.margins))
        pairs = zip(shifted.origins, shifted.shifts, strict=True)
        copies = [self.scorer.add_shift(snapshots[origin], shift) for origin, shift in pairs]
        # The selector sees one set of rows, while the search's best has met the constraints on all of them.
        fallback = None if is_binary else len(snapshots)
        yield _Pool(candidates.with_shifted(shifted), snapshots + copies, fallback)

    @cached_property
    def _class_shifted(self) -> ShiftedSnapshots:
        """Snapshots with a shift for each class, best first. The closest to feasible are searched first."""
        order = np.argsort(np.maximum(self.run.candidates.violations, 0).sum(1), kind="stable")
        snapshots = {index: self.run.snapshots[index] for index in order.tolist()}
        compiled_problems = self.binding
        found = find_class_shifts(
            self.scorer, snapshots, compiled_problems, self.margins, np.random.default_rng(self.seed)
        )
        copies = [self.scorer.add_shift(snapshots[each.origin], each.by_class) for each in found]
        singles = [StochasticClassifier(self.scorer, [copy], np.ones(1)) for copy in copies]
        judged = compiled_problems[-1]
        numerators, denominators = judged.counts(
            np.array([single.tables(judged)[0] for single in singles]),
            np.array([single.criteria(judged) for single in singles]),
        )
        return ShiftedSnapshots(
            origins=np.array([each.origin for each in found]),
            shifts=np.array([each.by_class for each in found]),
            numerators=numerators,
            denominators=denominators,
        )

    def _choices(self, selector: CandidateSelector, pool: _Pool) -> Iterator[MixtureChoice]:
        """What to try, in order, until one holds."""
        weights, margins = self._select_with_margins(selector, pool.candidates)
        first = self._assess(pool, weights)
        yield first
        if selector.takes_variants and _is_feasible(pool.candidates, weights):
            yield from self._tighter_choices(selector, pool, first, margins)
            # One snapshot leaves nothing to chance.
            yield from self._single_choices(pool, np.inf)
        if pool.fallback is not None:
            yield self._assess(pool, pool.candidates.only(pool.fallback))

    def _tighter_choices(
        self, selector: CandidateSelector, pool: _Pool, choice: MixtureChoice, margins: Array
    ) -> Iterator[MixtureChoice]:
        """Tighten whatever fails when decisions are drawn, or on the rows that the selector did not see."""
        candidates = pool.candidates
        for _ in range(_TIGHTENING_ROUNDS):
            rates = safe_divide(choice.weights @ candidates.numerators, choice.weights @ candidates.denominators)
            _, excess = candidates.compiled.excess(rates)
            needed = np.maximum(margins, -excess) + _OVERSHOOT * choice.shortfall + _MIN_TIGHTENING
            margins = np.where(choice.shortfall > TOLERANCE, needed, margins)
            weights = _select(selector, candidates.with_margins(margins))
            if not np.array_equal(weights, choice.weights):
                choice = self._assess(pool, weights)
                yield choice

    def _prefer_single(self, selector: CandidateSelector, pool: _Pool, mixed: MixtureChoice) -> MixtureChoice:
        """Identical rows are drawn as one, so with few distinct rows a mixture may decide worse than one candidate."""
        if not selector.takes_variants or mixed.loss_in_drawing < _NOTABLE_LOSS:
            return mixed
        _, margins = self._select_with_margins(selector, pool.candidates)
        candidates = pool.candidates.with_margins(margins)
        weights = _best_single(candidates)
        single_objective, _ = candidates.mix(weights)
        drawn_objective = candidates.mix(mixed.weights)[0] + mixed.loss_in_drawing
        if single_objective - drawn_objective > TOLERANCE or not _is_feasible(candidates, weights):
            return mixed
        single = self._assess(pool, weights)
        return single if single.worst <= TOLERANCE else mixed

    def _best_of_singles(self, selector: CandidateSelector, pool: _Pool, choice: MixtureChoice) -> MixtureChoice:
        """Tightening can end at a choice that is worse than one candidate, even a constant, which holds by itself."""
        if not selector.takes_variants or self.margins.any():
            return choice
        objective, _ = pool.candidates.mix(choice.weights)
        better = self._single_choices(pool, objective - _NOTABLE_LOSS)
        return next((single for single in better if single.worst <= TOLERANCE), choice)

    def _single_choices(self, pool: _Pool, max_objective: float) -> Iterator[MixtureChoice]:
        """The best few candidates that are feasible by themselves on the selector's rows, and then the constants."""
        candidates = pool.candidates
        is_feasible = candidates.violations.max(1, initial=0) <= TOLERANCE
        eligible = np.flatnonzero(is_feasible & (candidates.objectives < max_objective))
        # Equal counts mean equal decisions, as for every snapshot's copy of a constant.
        distinct = eligible[np.unique(candidates.numerators[eligible], axis=0, return_index=True)[1]]
        ranked = distinct[np.argsort(candidates.objectives[distinct], kind="stable")]
        for rank, index in enumerate(ranked.tolist()):
            if rank < _MAX_SINGLES or candidates.is_constant(index):
                yield self._assess(pool, candidates.only(index))

    def _select_with_margins(self, selector: CandidateSelector, candidates: RateCandidates) -> tuple[Array, Array]:
        """The weights under as much of the margins as the candidates can meet, and those margins."""
        shares = _MARGIN_SHARES if self.margins.any() else (0.0,)
        for share in shares:
            tightened = candidates.with_margins(share * self.margins)
            weights = _select(selector, tightened)
            if _is_feasible(tightened, weights):
                break
        return weights, tightened.margins

    def _assess(self, pool: _Pool, weights: Array) -> MixtureChoice:
        compiled_problems = self.binding
        members = [pool.snapshots[index] for index in np.flatnonzero(weights).tolist()]
        mixture = StochasticClassifier(self.scorer, members, weights[weights > 0])
        mixture = derandomise(mixture, compiled_problems, np.random.default_rng(self.seed))
        outcomes = [compiled.excess(compiled.values(mixture.tables(compiled))) for compiled in compiled_problems]
        shortfall = np.max([excess for _, excess in outcomes], (0, 1))
        expected_objective, drawn_objective = outcomes[-1][0]
        return MixtureChoice(pool.candidates, weights, mixture, shortfall, float(drawn_objective - expected_objective))


def _select(selector: CandidateSelector, candidates: RateCandidates) -> Array:
    weights = np.asarray(selector.select(candidates), float)
    is_distribution = (weights >= 0).all() and abs(weights.sum() - 1) < _WEIGHT_TOLERANCE
    if weights.shape != (len(candidates),) or not is_distribution:
        raise InputError(
            f"{selector!r} must give {len(candidates)} weights that are not negative and sum to 1, "
            f"but gave the shape {weights.shape} and the sum {weights.sum()}."
        )
    return np.asarray(weights / weights.sum())


def _best_single(candidates: RateCandidates) -> Array:
    return _select(registry.create("selector", "best"), candidates)


def _is_feasible(candidates: RateCandidates, weights: Array) -> bool:
    _, violations = candidates.mix(weights)
    return bool(violations.max(initial=0) <= TOLERANCE)
