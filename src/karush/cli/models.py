"""The estimator that a job describes."""

from typing import Any

import numpy as np

from karush import glm
from karush.cli.job import Job
from karush.core import registry
from karush.core.errors import InputError, check_choice, check_options
from karush.core.optimizer import Optimizer
from karush.estimators import ConstrainedClassifier, DIGLMClassifier, DIGLMRegressor
from karush.estimators.base import TableEstimator
from karush.toolkit.tables.table import Table
from karush.toolkit.training.schedules import Cosine

_ELSEWHERE = {
    "backend": "It goes at the top of the file.",
    "columns": "It goes in [data].",
    "offset": "It goes in [data].",
    "seed": "Its name there is random_state.",
    "estimator": "Only Python can give one.",
    "on_infeasible": "An infeasible fit never saves a model.",
}
_COMPONENTS = {"solver": "solver", "selector": "selector", "surrogate": "surrogate", "family": "glm", "link": "link"}


def estimator_for(job: Job, table: Table) -> TableEstimator:
    options = {key: _argument(key, value) for key, value in job.model.items() if key != "kind"}
    kind: type[TableEstimator]
    fixed: dict[str, Any]
    if job.model["kind"] == "constrained":
        if job.data.offset:
            raise InputError("offset is for a model of the kind 'diglm'.")
        kind, fixed = ConstrainedClassifier, {"on_infeasible": "keep"}
        options = {"compare": True} | options
    else:
        kind = DIGLMClassifier if _has_classes(options.get("family"), table, job.data.target) else DIGLMRegressor
        fixed = {"offset": job.data.offset}
    for key in options:
        check_choice("key in [model]", key, [name for name in kind().get_params() if name not in _ELSEWHERE])
    return kind(columns=job.data.columns, **options, **fixed)


def dropped_columns(job: Job, estimator: TableEstimator, table: Table) -> set[str]:
    """A column that a constraint names stays, as it is no feature anyway."""
    dropped = set(map(table.name, job.data.drop))
    if isinstance(estimator, ConstrainedClassifier):
        if table.name(job.data.target) in (groups := set(map(table.name, estimator.problem.columns))):
            raise InputError(f"A constraint cannot name the target {job.data.target!r}. Use a rate such as recall().")
        return dropped if estimator.use_groups else dropped - groups
    return dropped


def _argument(key: str, value: Any) -> Any:
    """A table such as { name = "adam", learning_rate = 0.1 } gives a component with options."""
    if key in _ELSEWHERE:
        raise InputError(f"[model] takes no {key!r}. {_ELSEWHERE[key]}")
    if key == "optimizer" and isinstance(value, dict):
        check_options(Optimizer, value)
        return Optimizer(**{"schedule": Cosine(), **value})
    if key in _COMPONENTS and isinstance(value, dict):
        options = dict(value)
        try:
            return registry.create(_COMPONENTS[key], str(options.pop("name", "")), **options)
        except TypeError as error:
            raise InputError(f"The options of {key} do not fit: {error}") from error
    return value


def _has_classes(family: Any, table: Table, target: str) -> bool:
    if family is not None:
        return family in ("bernoulli", "categorical") or isinstance(family, glm.Bernoulli | glm.Categorical)
    if table.kind(target) != "number":
        return True
    numbers = table.numbers(target)
    return len(np.unique(numbers[~np.isnan(numbers)])) == 2
