"""`karush fit`: from a job file to a saved model and a report."""

from pathlib import Path
from typing import Any

import attrs
import numpy as np

from karush import glm
from karush.cli.job import Job, check_outputs, check_page, read_job
from karush.cli.using import assess, labelled
from karush.core import registry
from karush.core.dispatch import get_backend, use_backend
from karush.core.errors import InfeasibleError, InputError, check_choice, check_options
from karush.core.optimizer import Optimizer
from karush.estimators import ConstrainedClassifier, DIGLMClassifier, DIGLMRegressor
from karush.estimators.base import TableEstimator
from karush.plugins.training.schedules import Cosine
from karush.report import Assessment, ClassifierAssessment, Report
from karush.tables.reading import read_table
from karush.tables.table import Table
from karush.tables.writing import is_table
from karush.terminal import Exit, show, show_json, tell

_ELSEWHERE = {
    "backend": "It goes at the top of the file.",
    "columns": "It goes in [data].",
    "offset": "It goes in [data].",
    "seed": "Its name there is random_state.",
    "estimator": "Only Python can give one.",
    "on_infeasible": "An infeasible fit never saves a model.",
}
_COMPONENTS = {"solver": "solver", "selector": "selector", "surrogate": "surrogate", "family": "glm", "link": "link"}


def run_job(path: Path, backend: str | None, as_json: bool) -> int:
    job = read_job(path)
    train, test = path.parent / job.data.train, path.parent / job.data.test if job.data.test else None
    output = path.parent / job.output if job.output else path.with_suffix(".karush")
    page = path.parent / job.report if job.report else output.with_suffix(".html")
    check_outputs([output, page], [path, train, test])
    check_page(page)
    if output.suffix and is_table(output):
        raise InputError(f"output names the model's file, such as model.karush, but got the table {output}.")
    backend = get_backend(backend=backend or job.backend).name

    roles = {role: name for role in ("target", "weights") if (name := getattr(job.data, role))}
    table = read_table(train, [*roles.values(), *job.data.drop], job.data.notation())
    held_out = read_table(test, list(table.columns), job.data.notation()) if test else None
    estimator = _estimator(job, table)
    features, y, weights = labelled(estimator, table, roles)
    features = features.without(_dropped(job, estimator, table) & features.columns.keys())
    if held_out:
        held_out.without([*features.columns, *roles.values()])  # A missing column shows now, and not after the fit.
    with use_backend(backend):
        estimator.fit(features, y, weights).roles_ = roles

    if estimator.encoder_ and not as_json:
        show(f"{estimator.encoder_.describe(features.columns)}\nmodel: {_kind_of(estimator)}\n")
    failure = _infeasibility(estimator)
    if not failure:
        estimator.save(output)
    assessments = [_as_training(estimator, assess(estimator, table, f"the training data, {train.name}"))]
    unusable = None
    if held_out:
        try:
            assessments.append(assess(estimator, held_out, f"the test data, {held_out.source}"))
        except InputError as error:
            unusable = f"The report leaves out {held_out.source}: {error}"
    report = Report(f"The job {path.name}", assessments, estimator.history_, estimator.constraint_names)
    report.save(page)
    if as_json:
        parts = dict(zip(("train", "test"), (each.summary() for each in assessments), strict=False))
        show_json({"feasible": not failure, "model": None if failure else str(output), "report": str(page), **parts})
    else:
        show(f"{report}\n\n{'No model was saved' if failure else f'The model is {output}'}. The report is {page}.")
    for problem in filter(None, (failure, unusable)):
        tell(f"error: {problem}")
    return Exit.INFEASIBLE if failure else Exit.BAD_INPUT if unusable else 0


def _dropped(job: Job, estimator: TableEstimator, table: Table) -> set[str]:
    """A column that a constraint names stays, as it is no feature anyway."""
    dropped = set(map(table.name, job.data.drop))
    if isinstance(estimator, ConstrainedClassifier):
        if table.name(job.data.target) in (groups := set(map(table.name, estimator.problem.columns))):
            raise InputError(f"A constraint cannot name the target {job.data.target!r}. Use a rate such as recall().")
        return dropped if estimator.use_groups else dropped - groups
    return dropped


def _kind_of(estimator: TableEstimator) -> str:
    family = getattr(estimator.model_, "family", None)
    return type(estimator).__name__ + (f" with the {type(family).__name__} family" if family else "")


def _estimator(job: Job, table: Table) -> TableEstimator:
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


def _infeasibility(estimator: TableEstimator) -> str | None:
    try:
        if isinstance(estimator, ConstrainedClassifier):
            estimator.model_.require_feasible()
    except InfeasibleError as error:
        return f"No classifier was found that meets: {'; '.join(error.constraints)}"
    return None


def _as_training(estimator: TableEstimator, assessment: Assessment) -> Assessment:
    """Training rows certify nothing, but a fit with `confidence` set some aside that do."""
    if not isinstance(assessment, ClassifierAssessment):
        return assessment
    remark = "To learn about new data, give the job a test file or a confidence."
    return attrs.evolve(assessment, certificate=estimator.model_.certificate, remark=remark)
