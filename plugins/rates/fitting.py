"""`rates.fit`: data, a problem and a model in, and a classifier with its verdict out."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cache, partial
from os import PathLike
from typing import Any

import attrs
import numpy as np

from karush.core import registry
from karush.core.backend import Backend
from karush.core.errors import InputError, check_choice
from karush.core.model import SelfFittingModel
from karush.core.optimizer import Optimizer
from karush.core.selector import CandidateSelector
from karush.core.solver import Callback, Solver, Training
from karush.core.surrogate import Surrogate
from karush.plugins.rates.classifier import Classifier
from karush.plugins.rates.compile.rows import find_classes
from karush.plugins.rates.crossfit.strategy import cross_fit
from karush.plugins.rates.postprocess.strategy import Thresholding
from karush.plugins.rates.problem import RateProblem
from karush.plugins.rates.select.fixed_sequence import fit_certified
from karush.plugins.rates.select.margins import AssuredFit, check_assurance
from karush.plugins.rates.splits import FitData
from karush.plugins.rates.strategy import FitOptions, Strategy
from karush.plugins.rates.trade_off.tracing import trace_trade_offs
from karush.plugins.rates.train.strategy import NetworkTraining
from karush.toolkit.data import Dataset
from karush.toolkit.training import distributed_fit, gather_dataset

_AUTO = ("linear", "trees")
"""The models that "auto" compares."""
_NO_ASSURANCE = "The rows are too few to hold any out, so the chance that the constraints hold on new data is unknown."


def fit(
    model: Any,
    problem: RateProblem,
    x: Any,
    y: Any = None,
    *,
    groups: Any = None,
    weights: Any = None,
    counts: Any = None,
    individuals: Any = None,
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
    assurance: float | None = None,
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
            the snapshot with the most weight. A `karush.SelfFittingModel`, or its name such as "trees" or "linear", is
            left as it is, and copies are fitted on folds. Of a list of them, or of those two for "auto", the best on
            held-out rows is used. With `solver="thresholds"`, a network is not changed either, and the model may also
            be a fitted estimator, a function of x, or None if x holds the scores.
        problem: The objective and the constraints.
        x: The features, (n, ...): an array, which may be memory-mapped, or a stream of batches such as (x, y, groups).
        y: The labels, (n,).
        groups: The columns that the problem names, as a dict or a data frame. They are not features.
        weights: How much each row matters, (n,), as survey weights do. They are never evidence for a certificate.
        counts: How many independent rows each line stands for, (n,). A count of 2 is two rows.
        individuals: For panel data, whose each row is, (n,), such as a customer's number. An individual's rows are
            held out together, and count as one for an assurance or a certificate.
        positive: The positive label, unless the labels are 0 and 1, -1 and 1, or booleans.
        key: A value for each row that lets identical rows get different decisions.
        datasets: The data sets that rates are `on`, by name.
        solver: By default "proxy_lagrangian", or for a model that fits itself, a rule that needs no group to predict.
            "thresholds" gives each group its own.
        selector: What weighs the candidates. "shrink" gives the best mixture, and "best" a single one.
        surrogate: What the model descends in place of the 0-1 loss.
        optimizer: The model's optimiser: a name, a `karush.Optimizer`, or one of the framework's.
        multiplier_optimizer: The multipliers' optimiser: a name or a `karush.Optimizer`.
        steps: The number of training steps. This and the next two have defaults that suit the data and the model.
        batch_size: The number of rows in a step.
        snapshots: How many snapshots are kept as candidates.
        validation: Rows for the multipliers and the selector to follow, as a share of x, a `Dataset` or
            (x, y, groups). The constraints must then hold on them as well.
        assurance: The chance, such as 0.9, with which all constraints should hold on new data. They get margins from
            rows that the model never saw: its folds, the validation rows, or else a third that a network is not
            trained on. `verdict.assurance` has the result.
        confidence: Sets 40% of the rows aside, and returns the least conservative classifier that they certify,
            with that `certificate`. It takes the place of `assurance`.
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
    if assurance is not None:
        check_assurance(assurance)
    selector = registry.resolve("selector", selector, CandidateSelector)
    options = FitOptions(
        solver=solver,
        surrogate=surrogate,
        optimizer=optimizer,
        multiplier_optimizer=multiplier_optimizer,
        steps=steps,
        batch_size=batch_size,
        snapshots=snapshots,
        backend=backend,
        training=Training(callback=callback, seed=seed, checkpoint=checkpoint),
    )
    models = _self_fitting_models(model)
    trains_network = not models and options.make_solver().trains
    with distributed_fit(model, x, backend, trains=trains_network):
        given = gather_dataset(Dataset(x, y, groups, weights, key, counts=counts, individuals=individuals))
        data = FitData(
            problem=problem,
            given=given,
            classes=find_classes(given.y, positive),
            datasets=datasets,
            validation=validation,
            confidence=confidence,
            assurance=assurance,
            seed=seed,
        )
        if models:
            strategy = cross_fit(models, data, options)
        else:
            strategy = (NetworkTraining if trains_network else Thresholding).start(model, data, options)
        classifier = _find_classifier(strategy, selector, data)
        strategy.finish(classifier)
    if problem.subject_to:
        classifier = attrs.evolve(classifier, trace_trade_offs=cache(partial(trace_trade_offs, strategy)))
    certificate = classifier.certificate
    if certificate and not certificate.certified and classifier.verdict.feasible:
        warnings.warn(f"The classifier meets its constraints on these rows, but:\n{certificate}", stacklevel=2)
    return classifier if on_infeasible == "keep" else classifier.require_feasible()


def _self_fitting_models(model: object) -> list[SelfFittingModel]:
    """The models to compare, or none if `model` is of another sort."""
    if isinstance(model, str) and model == "auto":
        model = _AUTO
    listed = model if isinstance(model, list | tuple) else [model]
    models = [registry.create("model", each) if isinstance(each, str) else each for each in listed]
    self_fitting = [each for each in models if isinstance(each, SelfFittingModel)]
    return self_fitting if len(self_fitting) == len(models) else []


def _find_classifier(strategy: Strategy, selector: CandidateSelector, data: FitData) -> Classifier:
    splits = strategy.splits
    if data.confidence is not None:
        return fit_certified(strategy, selector, data.confidence)
    wants_assurance = data.assurance is not None and bool(splits.fitting.names)
    if wants_assurance and splits.unseen is not None:
        assert data.assurance is not None
        return AssuredFit(strategy, data.assurance).classifier(selector)
    classifier = strategy.find_candidates(np.zeros(len(splits.fitting.names))).classifier(selector)
    return classifier.with_notes(_NO_ASSURANCE) if wants_assurance else classifier
