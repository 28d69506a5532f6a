"""`rates.fit`: data, a problem and a model in, and a classifier with its verdict out."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, cast

import attrs
import numpy as np

from karush.core import registry
from karush.core.arrays import Array
from karush.core.backend import Backend
from karush.core.errors import InputError, check_choice
from karush.core.optimizer import Optimizer
from karush.core.selector import CandidateSelector
from karush.core.solver import Callback, Solver, Training
from karush.plugins.rates.certificate import slack_needed
from karush.plugins.rates.classifier import Classifier
from karush.plugins.rates.defaults import Settings, haste_for, multiplier_pace
from karush.plugins.rates.outside import ThresholdScorer
from karush.plugins.rates.parts import Parts
from karush.plugins.rates.problem import RateProblem
from karush.plugins.rates.routes import Route, Threshold, Train
from karush.plugins.rates.rows import Dataset, Rows, find_classes, read_rows
from karush.plugins.rates.scorers import NetworkScorer
from karush.plugins.rates.surrogates import Surrogate
from karush.plugins.training.workers import together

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
    is_untuned = isinstance(solver, str) and all(each is None for each in (steps, optimizer, multiplier_optimizer))
    paced = partial(_solver, solver, multiplier_optimizer)
    solver = paced(multiplier_pace(steps))
    common = Training(callback=callback, seed=seed, checkpoint=checkpoint)
    with together(model, x, backend, trains=solver.trains):
        data = Dataset(x, y, groups, weights, key).pooled()
        classes = find_classes(data.y, positive)
        split = partial(Parts.of, problem, classes, data, datasets, validation, confidence, seed)
        route: Route
        if solver.trains:
            parts = split(partial(read_rows, classes))
            scorer = NetworkScorer.of(model, parts.training.rows, classes, data.x, backend, seed)
            haste = haste_for(scorer.network.variables, parts.training) if is_untuned else 1.0
            solver = solver if haste == 1 else paced(haste)
            settings = Settings(
                steps=steps, batch_size=batch_size, optimizer=optimizer, snapshots=snapshots, haste=haste
            )
            route = Train(
                problem, parts, solver, common, scorer, registry.resolve("surrogate", surrogate, Surrogate), settings
            )
        else:
            by = getattr(solver, "by", None)
            fixed = ThresholdScorer(model, classes, problem.sliced_by if by is None else by)
            parts = split(fixed.read, fixed.columns)
            route = Threshold(problem, parts, solver, common, fixed.for_groups_in(parts.given.rows))
        classifier = route.run(_margins(route, confidence)).classifier(selector)
        route.finish(classifier)
        if confidence is not None and parts.certifying is not None:
            classifier = _certified(classifier, parts.certifying, confidence)
    return classifier if on_infeasible == "keep" else classifier.require_feasible()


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
        warnings.warn(f"The classifier meets its constraints on these rows, but:\n{certificate}", stacklevel=3)
    return attrs.evolve(classifier, certificate=certificate)
