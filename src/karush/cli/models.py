"""The estimator that a job describes."""

from typing import Any

import numpy as np

from karush import glm
from karush.cli.job import Job
from karush.core import registry
from karush.core.errors import InputError, check_choice, check_options
from karush.core.optimizer import Optimizer
from karush.estimators import ConstrainedClassifier, DIGLMClassifier, DIGLMRegressor, TableDensity
from karush.estimators.base import TableEstimator
from karush.plugins.models.tabular.scikit_learn import ScikitLearnModel
from karush.toolkit.tables import NumberFormat, Table, TableFile, kind_of
from karush.toolkit.training.schedules import Cosine

_KEYS_SET_ELSEWHERE = {
    "backend": "It goes at the top of the file.",
    "columns": "It goes in [data].",
    "offset": "It goes in [data].",
    "counts": "It goes in [data].",
    "weights": "It goes in [data].",
    "seed": "Its name there is random_state.",
    "on_infeasible": "An infeasible fit never saves a model.",
}
_COMPONENT_KINDS = {
    "model": "model",
    "solver": "solver",
    "selector": "selector",
    "surrogate": "surrogate",
    "family": "glm",
    "link": "link",
}
"""The keys that name a registered component, with its kind."""


def estimator_for(job: Job, train: TableFile) -> TableEstimator:
    options = {key: _argument(key, value) for key, value in job.model.items() if key != "kind"}
    estimator: TableEstimator
    if job.model["kind"] == "constrained":
        options = _with_named_estimator(options)
        if job.data.validation and "validation" in options:
            raise InputError("validation is a file in [data] or a share in [model], but not both.")
        estimator = ConstrainedClassifier(columns=job.data.columns, compare=True, on_infeasible="keep")
    elif job.data.target is None:
        estimator = TableDensity(columns=job.data.columns)
    elif _has_classes(options.get("family"), train, job.data.target):
        estimator = DIGLMClassifier(columns=job.data.columns, offset=job.data.offset)
    else:
        estimator = DIGLMRegressor(columns=job.data.columns, offset=job.data.offset)
    keys = [name for name in estimator.get_params() if name not in _KEYS_SET_ELSEWHERE]
    for key in options:
        check_choice("key in [model]", key, keys)
    estimator.set_params(**options)
    if isinstance(estimator, ConstrainedClassifier):
        _withhold_dropped_columns(estimator, job, train.first)
    return estimator


def dropped_columns(job: Job, estimator: TableEstimator, table: Table) -> set[str]:
    """The columns to leave out. One that the problem names stays, and is withheld from the model."""
    dropped = set(map(table.name, job.data.drop))
    if job.data.target is None or not isinstance(estimator, ConstrainedClassifier):
        return dropped
    groups = set(map(table.name, estimator.problem.columns))
    if table.name(job.data.target) in groups:
        raise InputError(f"A constraint cannot name the target {job.data.target!r}. Use a rate such as recall().")
    return dropped - groups


def _withhold_dropped_columns(estimator: ConstrainedClassifier, job: Job, table: Table) -> None:
    problem = estimator.problem
    named = set(map(table.name, problem.columns))
    dropped = [name for name in map(table.name, job.data.drop) if name in named]
    if dropped:
        by_default = () if estimator.use_groups else problem.group_columns
        withheld = by_default if estimator.withhold is None else estimator.withhold
        estimator.set_params(withhold=[*withheld, *dropped])


def _with_named_estimator(options: dict[str, Any]) -> dict[str, Any]:
    """`estimator` as a table, such as { name = "LogisticRegression", C = 0.1 }, becomes a model that can be saved."""
    stated = options.get("estimator", "")
    if isinstance(stated, str):
        return options
    if not isinstance(stated, dict):
        raise InputError('estimator must be a column of scores, or a table such as { name = "LogisticRegression" }.')
    if "model" in options:
        raise InputError("estimator takes the place of model, so give only one of them.")
    arguments = {key: value for key, value in stated.items() if key != "name"}
    return {**options, "estimator": None, "model": ScikitLearnModel(str(stated.get("name", "")), arguments)}


def _argument(key: str, value: Any) -> Any:
    """A table such as { name = "adam", learning_rate = 0.1 } gives a component with options."""
    if key in _KEYS_SET_ELSEWHERE:
        raise InputError(f"[model] takes no {key!r}. {_KEYS_SET_ELSEWHERE[key]}")
    if key == "optimizer" and isinstance(value, dict):
        check_options(Optimizer, value)
        return Optimizer(**{"schedule": Cosine(), **value})
    if key in _COMPONENT_KINDS and isinstance(value, dict):
        options = dict(value)
        try:
            return registry.create(_COMPONENT_KINDS[key], str(options.pop("name", "")), **options)
        except TypeError as error:
            raise InputError(f"The options of {key} do not fit: {error}") from error
    return value


def _has_classes(family: Any, train: TableFile, target: str) -> bool:
    """With no family, the labels are classes if they are text or two numbers."""
    if family is not None:
        return family in ("bernoulli", "categorical") or isinstance(family, glm.Bernoulli | glm.Categorical)
    labels: set[float] = set()
    for part in train:
        if kind_of(part, target) != "number":
            return True
        numbers = NumberFormat().read(part, target)
        labels.update(np.unique(numbers[~np.isnan(numbers)]).tolist())
        if len(labels) > 2:
            return False
    return len(labels) == 2
