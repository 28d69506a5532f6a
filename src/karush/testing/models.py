"""A conformance check for a model, for its author to call from pytest.

Karush trains a `DifferentiableModel` by gradients, so its derivatives are compared with finite differences. A
`SelfFittingModel`, such as boosted trees, trains itself, so it must learn an easy table and follow the rows' weights.
"""

import copy
import json
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit

from karush.core import ops, registry
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.errors import InputError
from karush.core.model import DifferentiableModel, SelfFittingModel
from karush.core.storage import decode, encode
from karush.testing.promises import (
    CHECKED_ROWS,
    DIFFERENCE_STEP,
    DIFFERENCE_TOLERANCE,
    ROUNDING,
    on_every_backend,
    require,
    require_close,
    require_storable,
    warn_if_hidden,
)

_ROWS = 600
_COLUMNS = 3
_FLOAT32_TOLERANCE = 1e-5
"""Allows for a model that computes in float32."""
_MIN_ACCURACY = 0.7
"""The labels follow the first column, so that any model that learns at all passes this."""


def check_model(model: Any, /, **options: Any) -> None:
    """Check a model of either sort on a small table of three columns.

    A `DifferentiableModel` is checked on each backend, for its shapes and the derivatives in its parameters. A
    `SelfFittingModel` must learn classes and real targets, heed weights, repeat itself, and survive being saved.

    Args:
        model: A registered name, a class or an unused instance.
        **options: Arguments for its constructor.

    Example:
        >>> check_model("mlp", hidden=(4,))
    """

    def make() -> Any:
        if isinstance(model, str):
            return registry.create("model", model, **copy.deepcopy(options))
        return model(**copy.deepcopy(options)) if isinstance(model, type) else copy.deepcopy(model)

    if isinstance(model, str):
        warn_if_hidden("model", model)
    made = make()
    if isinstance(made, SelfFittingModel):
        _check_self_fitting(made)
        return
    promise = "a model is a DifferentiableModel or a SelfFittingModel"
    require(isinstance(made, DifferentiableModel), promise, f"it is {made!r}")
    on_every_backend(lambda backend: _check_differentiable(make(), backend))


def _table() -> tuple[Array, Array]:
    """Features, and a real target that is mostly the first of them."""
    random = np.random.default_rng(0)
    x = random.normal(size=(_ROWS, _COLUMNS))
    return x, x[:, 0] + 0.3 * random.normal(size=_ROWS)


def _check_differentiable(model: DifferentiableModel, backend: Backend) -> None:
    x, targets = _table()
    model.build(dtype="float64", seed=0)
    model.prepare(x, (targets > 0).astype(np.int64))
    require_storable(model)
    rows = backend.tensor(x[:CHECKED_ROWS])
    model(rows)  # It may declare its parameters at its first call.
    parameters = model.parameters()
    require(parameters, "a differentiable model has parameters to train")
    random = np.random.default_rng(0)
    values = [ops.to_numpy(each) + random.normal(0, 0.1, tuple(each.shape)) for each in parameters]

    def logits_at(trial: list[Array]) -> Tensor:
        for parameter, value in zip(parameters, trial, strict=True):
            backend.assign(parameter, value)
        return model(rows)

    logits = logits_at(values)
    require(ops.is_tensor(logits), "a tensor in gives a tensor out", f"it gave {type(logits).__name__}")
    shape = tuple(logits.shape)
    has_row_shape = shape[:1] == (CHECKED_ROWS,) and len(shape) <= 2
    require(has_row_shape, "the logits are (n,) or (n, k)", f"{CHECKED_ROWS} rows gave {shape}")
    require(np.isfinite(ops.to_numpy(logits)).all(), "the logits are finite")
    require_close(model(rows[:1]), logits[:1], ROUNDING, "a row's logits depend on no other row")

    output_weights = random.normal(size=shape)

    def weighted_sum() -> Tensor:
        # The last term keeps the loss connected, so that a missing derivative shows as a wrong one.
        return ops.sum(ops.multiply(model(rows), output_weights)) + sum(0 * ops.sum(each) for each in parameters)

    _, gradients = backend.gradients(weighted_sum, parameters)
    directions = [random.normal(size=value.shape) for value in values]
    slope = sum(np.sum(ops.to_numpy(each) * direction) for each, direction in zip(gradients, directions, strict=True))

    def sum_at(step: float) -> float:
        moved = [value + step * direction for value, direction in zip(values, directions, strict=True)]
        return float(np.sum(ops.to_numpy(logits_at(moved)) * output_weights))

    difference = (sum_at(DIFFERENCE_STEP) - sum_at(-DIFFERENCE_STEP)) / (2 * DIFFERENCE_STEP)
    require_close(
        slope, difference, DIFFERENCE_TOLERANCE, "the derivative in the parameters matches finite differences"
    )


def _check_self_fitting(model: SelfFittingModel) -> None:
    x, targets = _table()
    labels = (targets > 0).astype(np.int64)
    three_labels = np.digitize(targets, [-0.5, 0.5])
    ones = np.ones(_ROWS)

    def fit_classifier(labels: Array, classes: int, weights: Array) -> SelfFittingModel:
        return model.fit_classifier(x, labels, classes=classes, weights=weights, seed=0)

    binary = _check_fit(model, lambda: fit_classifier(labels, 2, ones), x, (_ROWS,))
    scores = binary.scores(x)
    require(np.mean((scores > 0) == labels) > _MIN_ACCURACY, "a score is above 0 where class 1 is the likelier")
    favoured = fit_classifier(labels, 2, np.where(labels == 1, 9.0, 1.0)).scores(x)
    require(expit(favoured).mean() > expit(scores).mean() + 0.01, "fit_classifier heeds the weights")

    multiclass = _check_fit(model, lambda: fit_classifier(three_labels, 3, ones), x, (_ROWS, 3))
    accuracy = np.mean(multiclass.scores(x).argmax(1) == three_labels)
    require(accuracy > _MIN_ACCURACY - 0.1, "the likeliest class has the highest score")
    _check_fit(model, lambda: fit_classifier(labels, 3, ones), x, (_ROWS, 3))

    # A fit asks only these for a regression. By default they are the model itself.
    for regressor in model.auxiliary_models():
        _check_regressor(regressor, x, targets)
    require_close(binary.scores(x), scores, 0, "a later fit leaves an earlier one as it was")


def _check_regressor(model: SelfFittingModel, x: Array, targets: Array) -> None:
    def fit_regressor(weights: Array) -> SelfFittingModel:
        return model.fit_regressor(x, targets, weights=weights, seed=0)

    means = _check_fit(model, lambda: fit_regressor(np.ones(_ROWS)), x, (_ROWS,)).scores(x)
    require(np.mean((means - targets) ** 2) < 0.6 * targets.var(), "a regressor's scores estimate the targets")
    favoured = fit_regressor(np.where(targets > means, 9.0, 1.0)).scores(x)
    require(favoured.mean() > means.mean() + 0.01, "fit_regressor heeds the weights")


def _check_fit(
    model: SelfFittingModel, fit: Callable[[], SelfFittingModel], x: Array, shape: tuple[int, ...]
) -> SelfFittingModel:
    """What every fitted model owes, whatever it was fitted to."""
    fitted = fit()
    is_copy = isinstance(fitted, SelfFittingModel) and fitted is not model
    require(is_copy, "a fit returns a new, fitted model", f"it returned {fitted!r}")
    scores = fitted.scores(x)
    is_array = isinstance(scores, np.ndarray) and scores.shape == shape
    require(is_array, f"the scores are an array of the shape {shape}", f"their shape is {np.shape(scores)}")
    require(np.isfinite(scores).all(), "the scores are finite, even for a class with no row")
    require_close(fitted.scores(x[:1]), scores[:1], _FLOAT32_TOLERANCE, "a row's scores depend on no other row")
    require_close(fit().scores(x), scores, 0, "the same arguments give the same fit")
    require_close(_save_and_load(fitted).scores(x), scores, 0, "from_record gives a model with the same scores")
    try:
        contributions = fitted.contributions(x)
    except InputError:
        return fitted
    wanted = (*shape, _COLUMNS + 1)
    require(contributions.shape == wanted, f"the contributions are {wanted}", f"they are {contributions.shape}")
    require_close(contributions.sum(-1), scores, _FLOAT32_TOLERANCE, "the contributions sum to the scores")
    return fitted


def _save_and_load(fitted: SelfFittingModel) -> SelfFittingModel:
    """As a file would, though the class need not be registered."""
    arrays: dict[str, Array] = {}
    try:
        text = json.dumps(encode(fitted.to_record(), arrays))
    except InputError as error:
        require(False, "a record holds only numbers, text, arrays and registered components", str(error).rstrip("."))
    return type(fitted).from_record(decode(json.loads(text), arrays))
