"""What a report says of a `ConstrainedClassifier` on some labelled rows."""

from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from karush import rates
from karush.core.errors import InputError
from karush.core.module import Module
from karush.report import ClassifierAssessment, ModelFacts, group_rates

if TYPE_CHECKING:
    from karush.estimators.constrained import ConstrainedClassifier

_DEFAULT_CONFIDENCE = 0.95


def assess_classifier(
    estimator: "ConstrainedClassifier", rows: dict[str, Any], title: str, model: ModelFacts
) -> ClassifierAssessment:
    """`rows` are as `rates.fit` takes them."""
    classifier: rates.Classifier = estimator.model_
    verdict, decisions, certify = classifier.examine(rates.Dataset(**rows))
    if len(decisions) < len(rows["y"]):
        # A row of weight 0 counts for nothing, so any label may stand in its place.
        masses = [np.asarray(rows[name]) for name in ("weights", "counts") if rows[name] is not None]
        decisions = decisions[np.cumsum(np.prod(masses, 0) > 0) - 1]
    groups = {name: rows["groups"][name] for name in classifier.problem.sliced_by if name in estimator.groups_}
    by_group = group_rates(rows["y"], decisions, classifier.classes, groups, rows["weights"], rows["counts"])
    free = estimator.unconstrained_
    unconstrained = free.evaluate(**rows).decisions.objective if free else None
    certificate = None
    remark = ""
    try:
        certificate = certify(estimator.confidence or _DEFAULT_CONFIDENCE)
    except InputError as error:
        remark = str(error)
    fitted = classifier.verdict
    unchecked = [name for name in fitted.violations if name not in verdict.violations]
    return ClassifierAssessment(
        title,
        verdict,
        certificate,
        remark,
        by_group,
        unconstrained,
        unchecked,
        fitted,
        attrs.evolve(model, rows=fitted.rows),
        trade_offs=classifier.with_trade_offs().trade_offs,
        is_network=isinstance(classifier.scoring_model, Module),
    )


def describe_scoring_model(estimator: "ConstrainedClassifier") -> str:
    classifier: rates.Classifier = estimator.model_
    if isinstance(estimator.estimator, str):
        kind = f"the scores in the column {estimator.estimator!r}"
    elif estimator.estimator is not None:
        kind = type(estimator.estimator).__name__
    elif not isinstance(classifier.scoring_model, Module):
        kind = classifier.scoring_model.label.models[0].title
    elif len(estimator.hidden):
        kind = f"a network with hidden layers of {list(estimator.hidden)}"
    else:
        kind = "a linear network"
    return f"{kind}, with a threshold for each {' and '.join(classifier.columns)}" if classifier.columns else kind
