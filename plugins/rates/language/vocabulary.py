"""The built-in rates as functions. `definitions.py` has their formulas.

Every rate takes the options of `Slice`. Those about one class take the options of `ClassSlice` as well.
"""

from typing import Any, Unpack

from karush.plugins.rates.language.expressions import RateTerm
from karush.plugins.rates.language.terms import ClassSlice, Slice, rate


def error(**options: Unpack[Slice]) -> RateTerm:
    """The share of rows whose decision is not their label.

    Args:
        **options: `by`, `where`, `on` and `weight` choose the rows.

    Example:
        >>> from karush import rates
        >>> rates.error(by="sex") <= 0.2
        error(by='sex') <= 0.2
    """
    return rate("error", **options)


def accuracy(**options: Unpack[Slice]) -> RateTerm:
    """The share of rows whose decision is their label.

    Args:
        **options: `by`, `where`, `on` and `weight` choose the rows.

    Example:
        >>> from karush import rates
        >>> rates.accuracy() >= 0.8
        accuracy() >= 0.8
    """
    return rate("accuracy", **options)


def balanced_accuracy(**options: Unpack[Slice]) -> RateTerm:
    """The mean of the classes' recalls: (TPR + TNR) / 2 for two classes.

    Args:
        **options: `by`, `where`, `on` and `weight` choose the rows.

    Example:
        >>> from karush import rates
        >>> rates.balanced_accuracy() >= 0.75
        balanced_accuracy() >= 0.75
    """
    return rate("balanced_accuracy", **options)


def recall(**options: Unpack[ClassSlice]) -> RateTerm:
    """The true positive rate or sensitivity, TP / (TP + FN). `tpr` is another name for it.

    Args:
        **options: `by`, `where`, `on` and `weight` choose the rows, and `label` or `per_class` the positive class.

    Example:
        >>> from karush import rates
        >>> rates.recall(where="age >= 62", weight="balance") >= 0.9
        recall(where='age >= 62', weight='balance') >= 0.9
    """
    return rate("recall", **options)


tpr = recall


def fnr(**options: Unpack[ClassSlice]) -> RateTerm:
    """The false negative rate, FN / (TP + FN).

    Args:
        **options: `by`, `where`, `on` and `weight` choose the rows, and `label` or `per_class` the positive class.

    Example:
        >>> from karush import rates
        >>> rates.fnr(per_class=True) <= 0.1
        fnr(per_class=True) <= 0.1
    """
    return rate("fnr", **options)


def fpr(**options: Unpack[ClassSlice]) -> RateTerm:
    """The false positive rate, FP / (FP + TN).

    Args:
        **options: `by`, `where`, `on` and `weight` choose the rows, and `label` or `per_class` the positive class.

    Example:
        >>> from karush import rates
        >>> rates.fpr(by=("sex", "race")) <= 0.1
        fpr(by=('sex', 'race')) <= 0.1
    """
    return rate("fpr", **options)


def tnr(**options: Unpack[ClassSlice]) -> RateTerm:
    """The true negative rate, TN / (FP + TN).

    Args:
        **options: `by`, `where`, `on` and `weight` choose the rows, and `label` or `per_class` the positive class.

    Example:
        >>> from karush import rates
        >>> rates.tnr() >= 0.9
        tnr() >= 0.9
    """
    return rate("tnr", **options)


def specificity(**options: Unpack[ClassSlice]) -> RateTerm:
    """TN / (FP + TN), which is `tnr` by its name in medicine.

    Args:
        **options: `by`, `where`, `on` and `weight` choose the rows, and `label` or `per_class` the positive class.

    Example:
        >>> from karush import rates
        >>> rates.specificity() >= 0.95
        specificity() >= 0.95
    """
    return rate("specificity", **options)


def positive_rate(**options: Unpack[ClassSlice]) -> RateTerm:
    """The share of rows with a positive decision. It needs no labels.

    Args:
        **options: `by`, `where`, `on` and `weight` choose the rows, and `label` or `per_class` the positive class.

    Example:
        >>> from karush import rates
        >>> rates.positive_rate(on="web") <= 0.3
        positive_rate(on='web') <= 0.3
    """
    return rate("positive_rate", **options)


def selection_rate(**options: Unpack[ClassSlice]) -> RateTerm:
    """The share of rows with a positive decision, which is `positive_rate` by its name in employment law.

    Args:
        **options: `by`, `where`, `on` and `weight` choose the rows, and `label` or `per_class` the positive class.

    Example:
        >>> from karush import rates
        >>> rates.selection_rate(by="sex") >= 0.2
        selection_rate(by='sex') >= 0.2
    """
    return rate("selection_rate", **options)


def precision(**options: Unpack[ClassSlice]) -> RateTerm:
    """The positive predictive value, TP / (TP + FP), or 0 when no decision is positive.

    Args:
        **options: `by`, `where`, `on` and `weight` choose the rows, and `label` or `per_class` the positive class.

    Example:
        >>> from karush import rates
        >>> rates.precision(label="spam") >= 0.99
        precision(label='spam') >= 0.99
    """
    return rate("precision", **options)


def npv(**options: Unpack[ClassSlice]) -> RateTerm:
    """The negative predictive value, TN / (TN + FN), or 0 when no decision is negative.

    Args:
        **options: `by`, `where`, `on` and `weight` choose the rows, and `label` or `per_class` the positive class.

    Example:
        >>> from karush import rates
        >>> rates.npv() >= 0.98
        npv() >= 0.98
    """
    return rate("npv", **options)


def f1(**options: Unpack[ClassSlice]) -> RateTerm:
    """The harmonic mean of precision and recall, 2 TP / (2 TP + FN + FP).

    Args:
        **options: `by`, `where`, `on` and `weight` choose the rows, and `label` or `per_class` the positive class.

    Example:
        >>> from karush import rates
        >>> rates.f1() >= 0.7
        f1() >= 0.7
    """
    return rate("f1", **options)


def f_score(beta: float = 1.0, **options: Unpack[ClassSlice]) -> RateTerm:
    """F-beta: (1 + β²) TP / ((1 + β²) TP + β² FN + FP).

    Args:
        beta: How many times as much recall matters as precision.
        **options: `by`, `where`, `on` and `weight` choose the rows, and `label` or `per_class` the positive class.

    Example:
        >>> from karush import rates
        >>> rates.f_score(2) >= 0.7
        f_score(beta=2.0) >= 0.7
    """
    return rate("f_score", beta, **options)


def cost(fp: float | str = 0, fn: float | str = 0, **options: Unpack[ClassSlice]) -> RateTerm:
    """The mean cost of a row: (the sum of `fp` over false positives + that of `fn` over false negatives) / rows.

    Args:
        fp: What a false positive costs: a number, or the name of a column with an amount for each row.
        fn: What a false negative costs, likewise. No cost may be negative.
        **options: `by`, `where`, `on` and `weight` choose the rows, and `label` or `per_class` the positive class.

    Example:
        >>> from karush import rates
        >>> rates.cost(fp="margin", fn="balance")
        cost(fp='margin', fn='balance')
    """
    return rate("cost", fp, fn, **options)


def churn(baseline: Any, **options: Unpack[Slice]) -> RateTerm:
    """The share of rows decided otherwise than by `baseline`. It needs no labels.

    Args:
        baseline: The name of a group column of earlier decisions, or an array of them of shape (n,).
        **options: `by`, `where`, `on` and `weight` choose the rows.

    Example:
        >>> from karush import rates
        >>> rates.churn("old") <= 0.05
        churn(baseline='old') <= 0.05
    """
    return rate("churn", baseline, **options)


def wins(baseline: Any, **options: Unpack[Slice]) -> RateTerm:
    """The share of rows that the classifier gets right and `baseline` gets wrong.

    Args:
        baseline: The name of a group column of earlier decisions, or an array of them of shape (n,).
        **options: `by`, `where`, `on` and `weight` choose the rows.

    Example:
        >>> from karush import rates
        >>> rates.wins("old") >= 0.02
        wins(baseline='old') >= 0.02
    """
    return rate("wins", baseline, **options)


def losses(baseline: Any, **options: Unpack[Slice]) -> RateTerm:
    """The share of rows that the classifier gets wrong and `baseline` gets right.

    Args:
        baseline: The name of a group column of earlier decisions, or an array of them of shape (n,).
        **options: `by`, `where`, `on` and `weight` choose the rows.

    Example:
        >>> from karush import rates
        >>> rates.losses("old") <= 0.01
        losses(baseline='old') <= 0.01
    """
    return rate("losses", baseline, **options)
