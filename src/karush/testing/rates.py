"""A conformance check for a plugin's rate, for its author to call from pytest.

A rate, such as recall, is a sum of ratios of weighted cells of a confusion matrix, indexed by (baseline decision,
label, decision). The check adds those up row by row for several classifiers, and compares that with what training
counts.
"""

import itertools
from typing import Any

import numpy as np

from karush import rates
from karush.core import registry
from karush.core.arrays import Array
from karush.core.backend import Backend
from karush.core.errors import InputError
from karush.core.rate import Confusion, Rate
from karush.plugins.models.mlp import MLP
from karush.plugins.rates.compile.ratios import evaluate_ratios
from karush.plugins.rates.language.expressions import RateTerm
from karush.plugins.rates.language.parser import FUNCTIONS
from karush.testing.promises import (
    ROUNDING,
    on_every_backend,
    require,
    require_close,
    warn_if_hidden,
)

_ROWS = 60


def check_rate(rate: str | type[Rate], /, *, classes: int = 2, **options: Any) -> None:
    """Check that a rate is well formed, keeps to its `bounds`, survives as text, and is counted right in training.

    Args:
        rate: A registered name, or a registered class.
        classes: The number of classes to try it on.
        options: The rate's own options. The check makes up any column that they name.

    Raises:
        AssertionError: It names the promise that was broken.

    Example:
        >>> from karush import testing
        >>> testing.check_rate("f_score", beta=2)
    """
    if isinstance(rate, str):
        warn_if_hidden("rate", rate)
    try:
        name = rate if isinstance(rate, str) else _shortest_name(rate)
        term = rates.rate(name, **options)
        if classes > 2 and term.definition.has_positive_class:
            term = rates.rate(name, label=1, **options)
        _check_definition(term, classes)
        _check_text(term)
        on_every_backend(lambda backend: _check_counts(term, classes, backend))
    except InputError as error:
        require(False, "Karush can use the rate", f"it cannot: {str(error).rstrip('.')}")


def _shortest_name(rate: type[Rate]) -> str:
    _, name = registry.name_of(rate)
    _, _, bare = name.rpartition(":")
    return name if name in registry.components("rate") else bare


def _check_definition(term: RateTerm, classes: int) -> None:
    def as_lists(positive_class: int) -> list[object]:
        ratios = evaluate_ratios(term.kind, term.definition, Confusion(classes, positive_class))
        return [(each.numerator.tolist(), each.denominator.tolist(), each.factor, each.amount) for each in ratios]

    require(as_lists(1) == as_lists(1), "ratios gives the same at every call")
    if not term.definition.has_positive_class:
        require(as_lists(0) == as_lists(1), "a rate with has_positive_class = False uses no positive class")


def _check_text(term: RateTerm) -> None:
    is_built_in = str(registry.find("rate", term.kind).target).startswith("karush.")
    require(is_built_in or term.kind not in FUNCTIONS, f"its name is free in the language, as {term.kind!r} is not")
    parsed = rates.parse(str(term))
    require(parsed == term, "it reads back from its text", f"{term} became {parsed}")


def _check_counts(term: RateTerm, classes: int, backend: Backend) -> None:
    """Under random, perfect, always wrong and constant decisions, by a model whose scores are its features."""
    random = np.random.default_rng(0)
    labels = np.arange(_ROWS + classes) % classes
    baselines = random.integers(classes, size=len(labels))
    groups: dict[str, Array] = {name: random.uniform(1, 100, len(labels)) for name in term.amount_columns}
    if term.baseline is not None:
        groups[term.baseline] = baselines
    outputs = 1 if classes == 2 else classes
    model = MLP(hidden=(), inputs=outputs, outputs=outputs).build(dtype="float64")
    model.load_state({"weight0": np.eye(outputs), "bias0": np.zeros(outputs)})
    constants = (np.full(len(labels), each) for each in range(min(classes, 3)))
    low, high = term.definition.bounds

    for decisions in itertools.chain([random.permutation(labels), labels, (labels + 1) % classes], constants):
        expected = _count_by_hand(term.definition, classes, (baselines, labels, decisions), groups)
        is_within = low - ROUNDING <= expected <= high + ROUNDING
        require(is_within, f"it stays within its bounds, {low:g} to {high:g}", f"it can be {expected:.4g}")
        scores = decisions[:, None] - 0.5 if classes == 2 else np.eye(classes)[decisions]
        bound = rates.RateProblem(term).bind(model, scores, labels, groups=groups, backend=backend)
        (measured,) = bound.candidates([bound.measure(bound.data)]).as_stated().objectives
        require_close(np.array(measured), np.array(expected), ROUNDING, "a fit counts it as its ratios say")


def _count_by_hand(rate: Rate, classes: int, cell_of_row: tuple[Array, ...], groups: dict[str, Array]) -> float:
    value = 0.0
    for ratio in rate.ratios(Confusion(classes)):
        numerators = np.broadcast_to(ratio.numerator, (classes,) * 3)[cell_of_row]
        denominator = np.broadcast_to(ratio.denominator, (classes,) * 3)[cell_of_row].sum()
        amounts = 1.0 if ratio.amount is None else groups[ratio.amount]
        if denominator:
            value += ratio.factor * float((numerators * amounts).sum() / denominator)
    return value
