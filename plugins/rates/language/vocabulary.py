"""The functions that build rates, objectives and constraints.

Every rate takes the options of `Slice`. Those about one class take the options of `ClassSlice` as well.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from karush.core.arrays import Tensor
from karush.core.errors import InputError, check_choice, check_positive
from karush.plugins.rates.compile.columns import vector
from karush.plugins.rates.compile.rows import Dataset, read_features
from karush.plugins.rates.language.expressions import (
    Constraint,
    Criterion,
    Expression,
    Extreme,
    Operand,
    Rate,
    Value,
    as_number,
    expression,
)
from karush.toolkit.data.host import plain


class Slice(TypedDict, total=False):
    """Which rows a rate counts."""

    by: str | Sequence[str]
    """One rate for each value of a group column, or for each combination of several."""
    where: Any
    """Only rows with these values, as in {"race": ["Black", "Other"]}, or those of a boolean mask or column."""
    on: str | Dataset
    """A data set of its own, or the name of one in `datasets=`."""


class ClassSlice(Slice, total=False):
    """Which class counts as positive, where there are more than two."""

    label: Any
    per_class: bool
    """One rate for each class."""


def error(**options: Unpack[Slice]) -> Rate:
    """The share of rows whose decision is not their label."""
    return _rate("error", options, Slice)


def accuracy(**options: Unpack[Slice]) -> Rate:
    """The share of rows whose decision is their label."""
    return _rate("accuracy", options, Slice)


def recall(**options: Unpack[ClassSlice]) -> Rate:
    """The true positive rate, TP / (TP + FN). `tpr` is another name for it."""
    return _rate("recall", options)


tpr = recall


def fnr(**options: Unpack[ClassSlice]) -> Rate:
    """The false negative rate, FN / (TP + FN)."""
    return _rate("fnr", options)


def fpr(**options: Unpack[ClassSlice]) -> Rate:
    """The false positive rate, FP / (FP + TN)."""
    return _rate("fpr", options)


def tnr(**options: Unpack[ClassSlice]) -> Rate:
    """The true negative rate, TN / (FP + TN)."""
    return _rate("tnr", options)


def positive_rate(**options: Unpack[ClassSlice]) -> Rate:
    """The share of rows with a positive decision. It needs no labels."""
    return _rate("positive_rate", options)


def precision(**options: Unpack[ClassSlice]) -> Rate:
    """TP / (TP + FP), or 0 when no decision is positive."""
    return _rate("precision", options)


def f_score(beta: float = 1.0, **options: Unpack[ClassSlice]) -> Rate:
    """F-beta: (1 + β²) TP / ((1 + β²) TP + β² FN + FP)."""
    check_positive("beta", beta)
    return _rate("f_score", options, beta=float(beta))


def churn(baseline: Any, **options: Unpack[Slice]) -> Rate:
    """The share of rows decided otherwise than by `baseline`: a group column of decisions, or an array of them."""
    return _rate("churn", options, Slice, baseline)


def wins(baseline: Any, **options: Unpack[Slice]) -> Rate:
    """The share of rows that the classifier gets right and `baseline` gets wrong."""
    return _rate("wins", options, Slice, baseline)


def losses(baseline: Any, **options: Unpack[Slice]) -> Rate:
    """The share of rows that the classifier gets wrong and `baseline` gets right."""
    return _rate("losses", options, Slice, baseline)


def roc_auc() -> Criterion:
    """The area under the ROC curve of the scores, as an objective to maximise."""
    return Criterion("roc_auc")


def pr_auc() -> Criterion:
    """The area under the precision-recall curve (average precision), as an objective to maximise."""
    return Criterion("pr_auc")


def cross_entropy() -> Criterion:
    """The mean negative log-likelihood of the labels, with the scores as logits."""
    return Criterion("cross_entropy")


def model_loss() -> Criterion:
    """The model's own `loss(x, y)`, where y holds each label's position among the classes."""
    return Criterion("model_loss")


def loss(function: Callable[[Tensor, Tensor], Tensor] | str) -> Criterion:
    """The mean of `function(scores, labels)`, which gives a differentiable loss for each row.

    For two classes, both have the shape (n,) and the labels are 0.0 or 1.0. For more, the scores are (n, classes)
    and the labels are integers. Text and files keep only the function's name, whose value is then NaN.
    """
    if isinstance(function, str):
        return Criterion("loss", function)
    if not callable(function):
        raise InputError(f"loss takes a function of scores and labels, but got {function!r}.")
    return Criterion("loss", getattr(function, "__name__", type(function).__name__), function)


def maximum(*terms: Operand) -> Expression:
    """The largest of the terms, over all of their groups."""
    return _extreme("maximum", terms)


def minimum(*terms: Operand) -> Expression:
    """The smallest of the terms, over all of their groups."""
    return _extreme("minimum", terms)


def between(rate: Expression, low: Operand, high: Operand) -> Constraint:
    """Both `rate >= low` and `rate <= high`."""
    rate, low, high = expression(rate), expression(low), expression(high)
    if (as_number(high - low) or 0) < 0:
        raise InputError(f"between takes the rate, the low bound, then the high one, but got {low} and {high}.")
    parts = (("low", (rate >= low).parts[0][1]), ("high", (rate <= high).parts[0][1]))
    return Constraint(f"between({rate}, {low}, {high})", parts)


def _extreme(kind: str, terms: Sequence[Any]) -> Expression:
    terms = terms[0] if len(terms) == 1 and isinstance(terms[0], list | tuple) else terms
    if not terms:
        raise InputError(f"{kind} needs at least one term.")
    return Extreme(kind, tuple(map(expression, terms)))


def _rate(
    kind: str, options: Mapping[str, Any], allowed: type = ClassSlice, baseline: Any = None, beta: float = 1.0
) -> Rate:
    for option in options:
        check_choice(f"option of {kind}", option, allowed.__annotations__)
    attached: dict[str, Any] = {}
    label, per_class = plain(options.get("label")), bool(options.get("per_class"))
    if per_class and label is not None:
        raise InputError(f"{kind} takes label= or per_class=True, but got both.")
    by, where = _names(options.get("by")), _conditions(options.get("where"), attached)
    on = _dataset_name(options.get("on"), attached)
    if kind in ("churn", "wins", "losses") and not isinstance(baseline, str):
        baseline = _attach("baseline", np.asarray(vector("baseline", baseline, None)), attached)
    return Rate(kind, by, where, on, label, per_class, baseline, beta, attached)


def _names(by: Any) -> tuple[str, ...]:
    names = () if by is None else (by,) if isinstance(by, str) else by
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(f"by takes the names of columns in groups=, but got {type(by).__name__} {by!r:.80}.")
    return tuple(dict.fromkeys(map(str, names)))


def _conditions(where: Any, attached: dict[str, Any]) -> tuple[tuple[str, tuple[Value, ...]], ...]:
    if where is None:
        return ()
    if isinstance(where, Mapping):
        return tuple((column, _allowed(column, where[column])) for column in _names(list(where)))
    if isinstance(where, str):
        return ((where, (True,)),)
    if (mask := np.asarray(vector("where", where, None))).dtype != bool:
        raise InputError(f"where takes a dict of group values or a boolean mask, but got the dtype {mask.dtype}.")
    return ((_attach("mask", mask, attached), (True,)),)


def _allowed(column: str, values: Any) -> tuple[Value, ...]:
    listed = values if isinstance(values, list | tuple | set | np.ndarray) else [values]
    if not len(listed):
        raise InputError(f"where has no value for {column!r}.")
    return tuple(dict.fromkeys(map(plain, listed)))


def _dataset_name(on: Any, attached: dict[str, Any]) -> str | None:
    if on is None or isinstance(on, str):
        return on
    if not isinstance(on, Dataset):
        raise InputError(f"on takes a rates.Dataset or the name of one, but got {type(on).__name__}.")
    rows = read_features(on.x).astype(np.float32)
    attached[name := f"data_{hashlib.sha256(rows.tobytes()).hexdigest()[:8]}"] = on
    return name


def _attach(prefix: str, array: Any, attached: dict[str, Any]) -> str:
    """Keep an array as a group column, named after its contents."""
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    attached[name := f"{prefix}_{hashlib.sha256(content).hexdigest()[:8]}"] = array.copy()
    return name
