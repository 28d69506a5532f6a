"""`rates.fit`: data, a problem and a model in, and a classifier with its verdict out."""

import warnings
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import attrs
import numpy as np

from karush.core import registry
from karush.core.arrays import Array
from karush.core.backend import Backend
from karush.core.errors import InputError, check_choice
from karush.core.model import SelfFittingModel
from karush.core.optimizer import Optimizer
from karush.core.selector import CandidateSelector
from karush.core.solver import Callback, Solver, Training
from karush.core.surrogate import Surrogate
from karush.plugins.rates.classifier import Classifier
from karush.plugins.rates.compile.rows import CodedRows, find_classes
from karush.plugins.rates.evaluate.certificate import slack_needed
from karush.plugins.rates.postprocess.self_fitting import SelfFitting
from karush.plugins.rates.postprocess.strategy import Thresholding
from karush.plugins.rates.postprocess.thresholds import Thresholds
from karush.plugins.rates.problem import RateProblem
from karush.plugins.rates.splits import FitData
from karush.plugins.rates.strategy import FitOptions, Strategy
from karush.plugins.rates.train.strategy import NetworkTraining
from karush.toolkit.data import Dataset
from karush.toolkit.training import distributed_fit, gather_dataset

_MARGIN_FACTOR = 1.75
"""A margin covers the certificate's half-width, and most of the gap between the fit's rows and the held-out ones."""


def fit(
    model: Any,
    problem: RateProblem,
    x: Any,
    y: Any = None,
    *,
    groups: Any = None,
    weights: Any = None,
    counts: Any = None,
    positive: Any = None,
    key: Any = None,
    datasets: Mapping[str, Dataset] | None = None,
    solver: str | Solver | None = None,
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
    """Fit `model` to `problem`, and return a classifier that meets it on these rows.

    Args:
        model: A `karush.Module`, `torch.nn.Module` or `keras.Model` that gives logits is trained in place, and left at
            the snapshot with the most weight. A `karush.SelfFittingModel` is left as it is, and a fitted copy gets a
            threshold. With `solver="thresholds"`, a network is not changed either, and the model may also be a fitted
            estimator, a function of x, or None if x holds the scores.
        problem: The objective and the constraints.
        x: The features, (n, ...): an array, which may be memory-mapped, or a stream of batches such as (x, y, groups).
        y: The labels, (n,).
        groups: The columns that the problem names, as a dict or a data frame. They are not features.
        weights: How much each row matters, (n,), as survey weights do. They are never evidence for a certificate.
        counts: How many independent rows each line stands for, (n,). A count of 2 is two rows.
        positive: The positive label, unless the labels are 0 and 1, -1 and 1, or booleans.
        key: A value for each row that lets identical rows get different decisions.
        datasets: The data sets that rates are `on`, by name.
        solver: By default "proxy_lagrangian", or for a model that fits itself, one threshold for all rows.
        selector: What weighs the candidates. "shrink" gives the best mixture, and "best" a single one.
        surrogate: What the model descends in place of the 0-1 loss.
        optimizer: The model's optimiser: a name, a `karush.Optimizer`, or one of the framework's.
        multiplier_optimizer: The multipliers' optimiser: a name or a `karush.Optimizer`.
        steps: The number of training steps. This and the next two have defaults that suit the data and the model.
        batch_size: The number of rows in a step.
        snapshots: How many snapshots are kept as candidates.
        validation: Rows for the multipliers and the selector to follow, as a share of x, a `Dataset` or
            (x, y, groups). The constraints must then hold on them as well.
        confidence: Sets 40% of the rows aside, trains under constraints that are tightened by what those rows can
            support, and leaves their `certificate` on the classifier.
        callback: Called with a `karush.Progress` at each snapshot. It returns True to stop the training.
        checkpoint: A folder that gets each snapshot. The same call resumes from it.
        on_infeasible: "raise", or "keep" to return the closest classifier.
        seed: Fixes new parameters, the batches, the splits and the draws.
        backend: The framework, where neither the model nor x settles it.

    Returns:
        The classifier, with its `verdict` on these rows.

    Raises:
        InfeasibleError: If no classifier was found that meets the constraints.

    Example:
        >>> import numpy as np
        >>> from karush import rates
        >>> scores = np.array([0.1, 0.3, 0.4, 0.5, 0.6, 0.9])
        >>> problem = rates.RateProblem("error()", ["recall() >= 1"])
        >>> classifier = rates.fit(None, problem, scores, [0, 1, 0, 0, 1, 1], solver="thresholds")
        >>> classifier.predict(scores).tolist()
        [0, 1, 1, 1, 1, 1]
    """
    if not isinstance(problem, RateProblem):
        raise InputError(f"fit takes the model and then a rates.RateProblem, but got {problem!r:.200}.")
    check_choice("on_infeasible", on_infeasible, ("raise", "keep"))
    selector = registry.resolve("selector", selector, CandidateSelector)
    options = FitOptions(
        solver=_default_solver(model) if solver is None else solver,
        surrogate=surrogate,
        optimizer=optimizer,
        multiplier_optimizer=multiplier_optimizer,
        steps=steps,
        batch_size=batch_size,
        snapshots=snapshots,
        backend=backend,
        training=Training(callback=callback, seed=seed, checkpoint=checkpoint),
    )
    strategy_type = _choose_strategy(model, options)
    with distributed_fit(model, x, backend, trains=strategy_type.needs_framework):
        given = gather_dataset(Dataset(x, y, groups, weights, key, counts=counts))
        data = FitData(
            problem=problem,
            given=given,
            classes=find_classes(given.y, positive),
            datasets=datasets,
            validation=validation,
            confidence=confidence,
            seed=seed,
        )
        strategy = strategy_type.start(model, data, options)
        margins = _certificate_margins(strategy, confidence)
        classifier = strategy.find_candidates(margins).classifier(selector)
        strategy.finish(classifier)
        if confidence is not None and strategy.splits.certifying is not None:
            classifier = _add_certificate(classifier, strategy.splits.certifying, confidence)
    return classifier if on_infeasible == "keep" else classifier.require_feasible()


def _default_solver(model: object) -> str | Solver:
    return Thresholds(by=()) if isinstance(model, SelfFittingModel) else "proxy_lagrangian"


def _choose_strategy(model: object, options: FitOptions) -> type[Strategy]:
    if isinstance(model, SelfFittingModel):
        return SelfFitting
    return NetworkTraining if options.make_solver().trains else Thresholding


def _certificate_margins(strategy: Strategy, confidence: float | None) -> Array:
    """How much to tighten each constraint. An interval's width depends on its rates, so a short run finds them."""
    program = strategy.splits.fitting
    certifying = strategy.splits.certifying
    no_margins = np.zeros(len(program.names))
    if confidence is None or certifying is None or not program.names:
        return no_margins
    pilot = strategy.pilot().find_candidates(no_margins).choose("shrink")
    expected_table, _ = pilot.mixture.tables(program)
    relative_size = certifying.weights.sum() / program.rows.weights.sum()
    return _MARGIN_FACTOR * slack_needed(program, expected_table, confidence, relative_size)


def _add_certificate(classifier: Classifier, rows: CodedRows, confidence: float) -> Classifier:
    certificate = classifier.certify_rows(rows, confidence)
    if not certificate.certified and classifier.verdict.feasible:
        warnings.warn(f"The classifier meets its constraints on these rows, but:\n{certificate}", stacklevel=3)
    return attrs.evolve(classifier, certificate=certificate)
