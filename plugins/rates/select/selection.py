"""From a solver's run to a classifier whose drawn decisions meet the constraints too."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain

import attrs
import numpy as np

from karush.core import registry
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.selector import TOLERANCE, CandidateSelector
from karush.core.solver import Run, Snapshot
from karush.plugins.rates.classifier import Classifier, verdict_on
from karush.plugins.rates.compile.program import ratio
from karush.plugins.rates.problem import RateProblem
from karush.plugins.rates.scorers import NetworkScorer, Scorer
from karush.plugins.rates.select.candidates import RateCandidates, Variants
from karush.plugins.rates.select.class_shifts import find_shifts
from karush.plugins.rates.select.derandomisation import salted
from karush.plugins.rates.select.mixture import Mixture
from karush.plugins.rates.splits import Parts
from karush.plugins.rates.train.criteria import ignores_threshold
from karush.plugins.selectors.best import Best

_ROUNDS = 6
_MARGIN_SHARES = (1.0, 0.75, 0.5, 0.25, 0.15, 0.08, 0.0)
_NOTABLE_LOSS = 1e-3


@attrs.frozen(eq=False)
class Attempt:
    weights: Array
    mixture: Mixture
    shortfall: Array
    """Each constraint's largest excess, expected or drawn, on any of the rows that must meet it."""
    loss_in_drawing: float
    """How much worse the objective is on the drawn decisions than in expectation."""

    @property
    def worst(self) -> float:
        return float(self.shortfall.max(initial=TOLERANCE))


@attrs.frozen(eq=False, slots=False)
class Selection:
    problem: RateProblem
    scorer: Scorer
    parts: Parts
    run: Run
    margins: Array
    seed: int
    bias: int | None = None
    """Where a snapshot holds the variable that shifts its scores."""
    size: int | None = None
    """How many of a snapshot's arrays belong to the scorer."""

    def choose(self, given: str | CandidateSelector) -> tuple[RateCandidates, Attempt]:
        selector = registry.resolve("selector", given, CandidateSelector)
        tried = []
        for candidates, snapshots, proven in self._offers(selector):
            singles = (self._try(np.eye(1, len(snapshots), index)[0], snapshots) for index in proven)
            for attempt in chain(self._attempts(selector, candidates, snapshots), singles):
                if attempt.worst <= TOLERANCE:
                    return candidates, self._or_single(selector, candidates, snapshots, attempt)
                tried.append((candidates, attempt))
        return min(tried, key=lambda pair: pair[1].worst)

    def classifier(self, selector: str | CandidateSelector) -> Classifier:
        candidates, chosen = self.choose(selector)
        held_out = self.parts.validation
        return Classifier(
            problem=self.problem,
            verdict=verdict_on(self.problem, chosen.mixture, self.parts.given),
            validation_verdict=verdict_on(self.problem, chosen.mixture, held_out) if held_out else None,
            history=self.run.history,
            candidates=candidates,
            weights=chosen.weights,
            mixture=chosen.mixture,
            provenance=self.parts.provenance,
            reselect=self.classifier,
        )

    def _offers(self, selector: CandidateSelector) -> Iterator[tuple[RateCandidates, list[Snapshot], list[int]]]:
        """Candidates, their snapshots, and those to try by themselves if the selector's choices fail."""
        candidates = self.run.candidates
        if not isinstance(candidates, RateCandidates):
            raise InputError("The solver must build its candidates with the problem's own `candidates` method.")
        snapshots: list[Snapshot] = [snapshot[: self.size] for snapshot in self.run.snapshots]
        # The best single candidate is used as a model by itself, so its shift has to fit into the model.
        is_wanted = selector.takes_variants and not (isinstance(selector, Best) and self.bias is None)
        variants, is_binary = candidates.variants if is_wanted else None, len(self.scorer.classes) == 2
        # Shifting is a last resort if it takes a search, or if the objective cannot tell a useless threshold.
        if variants is None or not is_binary or ignores_threshold(candidates.program.criteria):
            yield candidates, snapshots, []
        if variants is not None:
            variants = variants if is_binary else self._class_variants
            pairs = zip(variants.origins, variants.shifts, strict=True)
            shifted = [_shifted(snapshots[at], self.bias, by) for at, by in pairs]
            # The selector sees one set of rows, while the search's best has met the constraints on all of them.
            yield candidates.with_variants(variants), snapshots + shifted, [] if is_binary else [len(snapshots)]

    @cached_property
    def _class_variants(self) -> Variants:
        """Snapshots with a shift for each class, best first. The closest to feasible are searched first."""
        assert isinstance(self.scorer, NetworkScorer)
        order = np.argsort(np.maximum(self.run.candidates.violations, 0).sum(1), kind="stable")
        snapshots = {index: self.run.snapshots[index][: self.size] for index in order.tolist()}
        programs = self.parts.binding
        found = find_shifts(self.scorer, snapshots, programs, self.margins, np.random.default_rng(self.seed))
        singles = [
            Mixture(self.scorer, [_shifted(snapshots[each.origin], self.bias, each.by_class)], np.ones(1))
            for each in found
        ]
        numerators, denominators = programs[-1].counts(
            np.array([single.tables(programs[-1])[0] for single in singles]),
            np.array([single.criteria(programs[-1]) for single in singles]),
        )
        origins, shifts = np.array([each.origin for each in found]), np.array([each.by_class for each in found])
        return Variants(origins=origins, shifts=shifts, numerators=numerators, denominators=denominators)

    def _attempts(
        self, selector: CandidateSelector, candidates: RateCandidates, snapshots: Sequence[Snapshot]
    ) -> Iterator[Attempt]:
        """Tighten whatever fails when decisions are drawn, or on the rows that the selector did not see."""
        weights, margins = self._first(selector, candidates)
        is_reachable = candidates.mix(weights)[1].max(initial=0) <= TOLERANCE
        yield (attempt := self._try(weights, snapshots))
        if not is_reachable or not selector.takes_variants:
            return
        for _ in range(_ROUNDS):
            judged = candidates.program.excess(
                ratio(weights @ candidates.numerators, weights @ candidates.denominators)
            )[1]
            needed = np.maximum(margins, -judged) + 1.25 * attempt.shortfall + 1e-4
            margins = np.where(attempt.shortfall > TOLERANCE, needed, margins)
            previous, weights = weights, _select(selector, candidates.tightened(margins))
            if not np.array_equal(weights, previous):
                yield (attempt := self._try(weights, snapshots))
        # One snapshot leaves nothing to chance.
        yield self._try(Best().select(candidates), snapshots)

    def _or_single(
        self, selector: CandidateSelector, candidates: RateCandidates, snapshots: Sequence[Snapshot], mixed: Attempt
    ) -> Attempt:
        """Identical rows are drawn as one, so with few distinct rows a mixture may decide worse than one candidate."""
        if not selector.takes_variants or mixed.loss_in_drawing < _NOTABLE_LOSS:
            return mixed
        tightened = candidates.tightened(self._first(selector, candidates)[1])
        objective, violations = tightened.mix(weights := Best().select(tightened))
        drawn = tightened.mix(mixed.weights)[0] + mixed.loss_in_drawing
        if violations.max(initial=objective - drawn) > TOLERANCE:
            return mixed
        single = self._try(weights, snapshots)
        return single if single.worst <= TOLERANCE else mixed

    def _first(self, selector: CandidateSelector, candidates: RateCandidates) -> tuple[Array, Array]:
        """The weights under as much of the margins as the candidates can bear."""
        for share in _MARGIN_SHARES if self.margins.any() else (0.0,):
            tightened = candidates.tightened(share * self.margins)
            weights = _select(selector, tightened)
            if tightened.mix(weights)[1].max(initial=0) <= TOLERANCE:
                break
        return weights, tightened.margins

    def _try(self, weights: Array, snapshots: Sequence[Snapshot]) -> Attempt:
        programs = self.parts.binding
        mixture = Mixture(
            self.scorer, [snapshots[index] for index in np.flatnonzero(weights).tolist()], weights[weights > 0]
        )
        mixture = salted(mixture, programs, np.random.default_rng(self.seed))
        outcomes = [program.excess(ratio(*program.counts(mixture.tables(program)))) for program in programs]
        expected, drawn = outcomes[-1][0]
        return Attempt(weights, mixture, np.max([excess for _, excess in outcomes], (0, 1)), float(drawn - expected))


def _select(selector: CandidateSelector, candidates: RateCandidates) -> Array:
    weights = np.asarray(selector.select(candidates), float)
    if weights.shape != (len(candidates),) or not (weights >= 0).all() or not abs(weights.sum() - 1) < 1e-6:
        raise InputError(
            f"{selector!r} must give {len(candidates)} weights that are not negative and sum to 1, "
            f"but gave the shape {weights.shape} and the sum {weights.sum()}."
        )
    return np.asarray(weights / weights.sum())


def _shifted(snapshot: Snapshot, bias: int | None, shift: float | Array) -> Snapshot:
    """With two outputs, the score is the second minus the first."""
    if bias is None:
        return [*snapshot, np.array(shift)]
    moved = np.array(snapshot[bias])
    moved.reshape(-1)[-np.size(shift) :] += shift
    return [*snapshot[:bias], moved, *snapshot[bias + 1 :]]
