"""Finds the least conservative classifier that the held-out rows certify, by testing ever smaller margins in turn.

The sequence is made without those rows, and the tests stop at the first that fails. A false certificate then needs the
first false candidate to pass its own test, so each is tested at the full level (Learn then Test: Angelopoulos and
others, 2021).
"""

from collections.abc import Iterator

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE, CandidateSelector
from karush.plugins.rates.classifier import Classifier
from karush.plugins.rates.evaluate.certificate import Certificate, excess_bounds
from karush.plugins.rates.evaluate.evidence import Evidence
from karush.plugins.rates.select.selection import Selection
from karush.plugins.rates.select.trial import Trial, largest_margins
from karush.plugins.rates.strategy import Strategy

_TRAINING_LEVEL = 1.75
"""A level multiplies the distance from a constraint's estimate to its confidence bound, which gives its margin."""
_FIRST_LEVELS = (1.0, 1.75, 2.5, 3.25, 4.0, 5.5, 8.0)
"""The sequence starts at the lowest of these that is safe, or else at the safest."""
_SAFE = 3.0
"""In standard errors of the difference between the fit's estimate and the held-out one."""
_STEP = 0.05
_RELATIVE_STEP = 0.05
"""The level falls by the larger of these. On average, half of the last step is margin that was not needed."""
_UNCOUNTED_ROWS_SHARED = "Each bound rests only on its own rows. Rows that no constraint counts went back into the fit."


def fit_certified(strategy: Strategy, selector: CandidateSelector, confidence: float) -> Classifier:
    """The last candidate that is certified. If the first is not, that one, with the certificate that says so."""
    splits = strategy.splits
    assert splits.certifying is not None
    no_margins = np.zeros(len(splits.fitting.names))
    pilot = strategy.pilot()
    free = Trial(pilot.find_candidates(no_margins), selector)
    sequence = _Sequence(strategy, free, confidence)
    selection = free.selection
    if pilot is not strategy:
        selection = strategy.find_candidates(sequence.margins(_TRAINING_LEVEL))

    held_out = splits.problem.compile(splits.certifying, free.selection.scorer.classes, splits.given.groups)
    chosen = None
    passed = 0
    for trial in sequence.trials(selection):
        evidence = Evidence.from_decisions(held_out, trial.choice.mixture.decide(held_out.rows))
        is_certified = (excess_bounds(evidence, confidence) <= TOLERANCE).all()
        if is_certified or chosen is None:
            chosen = trial
        if not is_certified:
            break
        passed += 1
    assert chosen is not None
    classifier = chosen.selection.classifier_of(chosen.choice)
    certificate = classifier.certify_rows(splits.certifying, confidence)
    if splits.shares_uncounted_rows:
        certificate = certificate.resting_on(_UNCOUNTED_ROWS_SHARED)
    return attrs.evolve(classifier, certificate=_after_selection(certificate) if passed > 1 else certificate)


def _after_selection(certificate: Certificate) -> Certificate:
    """The sequence shows that no violation is above 0. A tighter bound would not allow for where it stopped."""
    findings = tuple(attrs.evolve(each, high=max(each.high, 0.0)) for each in certificate.findings)
    return attrs.evolve(certificate, findings=findings)


class _Sequence:
    """Classifiers under ever smaller margins. `free` is the one with none, whose counts set the margins' scale."""

    def __init__(self, strategy: Strategy, free: Trial, confidence: float) -> None:
        assert strategy.splits.certifying is not None
        self._strategy = strategy
        self._selector = free.selector
        self._confidence = confidence
        self._growth = float(strategy.splits.certifying.weights.sum() / free.compiled.rows.weights.sum())
        _, excess = free.compiled.excess(free.compiled.values(free.evidence.table))
        self._widths = np.maximum(self._expected_bounds(free) - excess, 0)
        self._largest = largest_margins(free.compiled)

    def margins(self, level: float) -> Array:
        return np.asarray(np.minimum(level * self._widths, self._largest))

    def trials(self, selection: Selection) -> Iterator[Trial]:
        level, trial = self._first_trial(selection)
        yield trial
        while level > 0:
            level = max(level - max(_STEP, _RELATIVE_STEP * level), 0.0)
            if np.array_equal(self.margins(level), trial.selection.margins):
                continue
            looser = self._trial(selection, level)
            if looser.is_feasible and looser.objective < trial.objective:
                trial = looser
                yield trial

    def _first_trial(self, selection: Selection) -> tuple[float, Trial]:
        # With no held-out scores, the estimates flatter the model by an unknown amount.
        needed = _SAFE if selection.splits.unseen else 3 * _SAFE
        best_safety = -np.inf
        best = 0.0, self._trial(selection, 0.0)
        for level in _FIRST_LEVELS:
            trial = self._trial(selection, level)
            if trial.is_feasible and not trial.is_constant:
                errors = trial.evidence.standard_errors() * np.sqrt(1 + 1 / self._growth)
                safety = float(np.min(-self._expected_bounds(trial) / (errors + TOLERANCE), initial=np.inf))
                if safety > best_safety:
                    best_safety = safety
                    best = level, trial
                if safety >= needed:
                    break
        return best

    def _trial(self, selection: Selection, level: float) -> Trial:
        return Trial(self._strategy.retighten(selection, self.margins(level)), self._selector)

    def _expected_bounds(self, trial: Trial) -> Array:
        return excess_bounds(trial.evidence.scale(self._growth), self._confidence)
