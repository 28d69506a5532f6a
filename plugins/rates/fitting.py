"""`rates.fit`: data, a problem and a model in, and a classifier with its verdict out."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, Self, cast

import attrs
import numpy as np

from karush.core import registry
from karush.core.arrays import Array
from karush.core.backend import Backend
from karush.core.errors import InputError, check_choice
from karush.core.optimizer import Optimizer
from karush.core.selector import CandidateSelector
from karush.core.solver import Callback, Solver, Training
from karush.plugins.rates.classifier import Classifier
from karush.plugins.rates.compile.rows import Dataset, Rows, find_classes, read_rows
from karush.plugins.rates.evaluate.certificate import slack_needed
from karush.plugins.rates.postprocess.fixed_scores import ThresholdScorer
from karush.plugins.rates.problem import RateProblem
from karush.plugins.rates.scorers import NetworkScorer
from karush.plugins.rates.splits import Parts
from karush.plugins.rates.strategies import Route, Threshold, Train
from karush.plugins.rates.train.defaults import Settings, haste_for, multiplier_pace
from karush.plugins.rates.train.surrogates import Surrogate
from karush.toolkit.training.workers import distributed_fit

_SAFETY = 1.75
"""A margin covers the certificate's half-width, and most of the gap between the fit's rows and the held-out ones."""


def fit(
    model: Any,
    problem: RateProblem,
    x: Any,
    y: Any = None,
    *,
    groups: Any = None,
    weights: Any = None,
    positive: Any = None,
    key: Any = None,
    datasets: Mapping[str, Dataset] | None = None,
    solver: str | Solver = "proxy_lagrangian",
    selector: str | CandidateSelector = "shrink",
    surrogate: str | Surrogate = "logistic",
    optimizer: object = None,
    multiplier_optimizer: str | Optimizer | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    snapshots: int | None = None,
    validation: float | Dataset | tuple[Any, ...] | None = None,
    confidence: float | None = None,
    callback: Callback | Sequence[Callback] | None = None,
    checkpoint: str | PathLike[str] | None = None,
    on_infeasible: str = "raise",
    seed: int = 0,
    backend: str | Backend | None = None,
) -> Classifier:
    """Train `model` on `problem`, and return a classifier that meets it on these rows or raise `InfeasibleError`.

    Args:
        model: A `karush.Module`, `torch.nn.Module` or `keras.Model` that gives logits. It is trained in place, and
            left at the snapshot with the most weight. With `solver="thresholds"` it is not changed, and may also be
            a fitted estimator, a function of x, or None if x holds the scores.
        x: An array, which may be memory-mapped, or a stream of batches such as (x, y, groups).
        groups: The columns that the problem names, as a dict or a data frame. They are not features.
        weights: Frequency weights. A weight of 2 is the row twice.
        positive: The positive label, unless the labels are 0 and 1, -1 and 1, or booleans.
        key: A value for each row that lets identical rows get different decisions.
        datasets: The data sets that rates are `on`, by name.
        validation: Rows for the multipliers and the selector to follow, as a share of x, a `Dataset` or
            (x, y, groups). The constraints must then hold on them as well.
        confidence: Sets 40% of the rows aside, trains under constraints that are tightened by what those rows can
            support, and leaves their `certificate` on the classifier.
        checkpoint: A folder that gets each snapshot. The same call resumes from it.
        on_infeasible: "raise", or "keep" to return the closest classifier.
    """
    if not isinstance(problem, RateProblem):
        raise InputError(f"fit takes the model and then a rates.RateProblem, but got {problem!r:.200}.")
    check_choice("on_infeasible", on_infeasible, ("raise", "keep"))
    selector = registry.resolve("selector", selector, CandidateSelector)
    settings = Settings(steps=steps, batch_size=batch_size, optimizer=optimizer, snapshots=snapshots)
    solving = _Solving.of(solver, multiplier_optimizer, settings)
    common = Training(callback=callback, seed=seed, checkpoint=checkpoint)
    with distributed_fit(model, x, backend, trains=solving.solver.trains):
        data = Dataset(x, y, groups, weights, key).pooled()
        classes = find_classes(data.y, positive)
        split = partial(Parts.of, problem, classes, data, datasets, validation, confidence, seed)
        if solving.solver.trains:
            parts = split(partial(read_rows, classes))
            scorer = NetworkScorer.of(model, parts.training.rows, classes, data.x, backend, seed)
            route = _training_route(problem, parts, solving, common, scorer, surrogate)
        else:
            route = _threshold_route(problem, split, solving.solver, common, model, classes)
        classifier = _follow(route, selector, confidence)
    return classifier if on_infeasible == "keep" else classifier.require_feasible()


@attrs.frozen
class _Solving:
    """The solver and the settings. `at_pace` makes the solver anew, unless the user has tuned any of it."""

    solver: Solver
    settings: Settings
    at_pace: Callable[[float], Solver] | None

    @classmethod
    def of(cls, solver: str | Solver, multiplier_optimizer: str | Optimizer | None, settings: Settings) -> Self:
        tuning = settings.steps, settings.optimizer, multiplier_optimizer
        is_untuned = isinstance(solver, str) and all(each is None for each in tuning)
        at_pace = partial(_solver, solver, multiplier_optimizer)
        return cls(at_pace(multiplier_pace(settings.steps)), settings, at_pace if is_untuned else None)

    def hastened(self, haste: float) -> Self:
        if self.at_pace is None or haste == 1:
            return self
        return attrs.evolve(self, solver=self.at_pace(haste), settings=attrs.evolve(self.settings, haste=haste))


def _training_route(
    problem: RateProblem,
    parts: Parts,
    solving: _Solving,
    common: Training,
    scorer: NetworkScorer,
    surrogate: str | Surrogate,
) -> Route:
    solving = solving.hastened(haste_for(scorer.network.variables, parts.training))
    resolved = registry.resolve("surrogate", surrogate, Surrogate)
    return Train(problem, parts, solving.solver, common, scorer, resolved, solving.settings)


def _threshold_route(
    problem: RateProblem, split: Callable[..., Parts], solver: Solver, common: Training, model: Any, classes: Array
) -> Route:
    by = getattr(solver, "by", None)
    scorer = ThresholdScorer(model, classes, problem.sliced_by if by is None else by)
    parts = split(scorer.read, scorer.columns)
    return Threshold(problem, parts, solver, common, scorer.for_groups_in(parts.given.rows))


def _follow(route: Route, selector: CandidateSelector, confidence: float | None) -> Classifier:
    """Find candidates, select among them, and certify the result on any rows that were set aside for that."""
    classifier = route.run(_margins(route, confidence)).classifier(selector)
    route.finish(classifier)
    if confidence is None or route.parts.certifying is None:
        return classifier
    return _certified(classifier, route.parts.certifying, confidence)


def _solver(given: str | Solver, multiplier_optimizer: str | Optimizer | None, pace: float) -> Solver:
    solver: Any = registry.resolve("solver", given, Solver)
    has_multipliers = attrs.has(type(solver)) and "optimizer" in attrs.fields_dict(type(solver))
    usual = solver.optimizer if has_multipliers and isinstance(given, str) else None
    if multiplier_optimizer is None and isinstance(usual, Optimizer):
        multiplier_optimizer = attrs.evolve(usual, learning_rate=usual.learning_rate * pace)
    if multiplier_optimizer is not None:
        if not has_multipliers:
            raise InputError(f"{solver!r} has no multipliers for multiplier_optimizer={multiplier_optimizer!r}.")
        solver = attrs.evolve(solver, optimizer=multiplier_optimizer)
    return cast(Solver, solver)


def _margins(route: Route, confidence: float | None) -> Array:
    """How much to tighten each constraint. An interval's width depends on its rates, so a short run finds them."""
    program, held = route.parts.checked, route.parts.certifying
    none = np.zeros(len(program.names))
    if confidence is None or held is None or not program.names:
        return none
    expected = route.pilot().run(none).choose("shrink")[1].mixture.tables(program)[0]
    return _SAFETY * slack_needed(program, expected, confidence, held.weights.sum() / program.rows.weights.sum())


def _certified(classifier: Classifier, rows: Rows, confidence: float) -> Classifier:
    certificate = classifier.certify_rows(rows, confidence)
    if not certificate.certified and classifier.verdict.feasible:
        warnings.warn(f"The classifier meets its constraints on these rows, but:\n{certificate}", stacklevel=4)
    return attrs.evolve(classifier, certificate=certificate)
