"""`karush fit`: from a job file to a saved model and a report."""

from pathlib import Path
from typing import Any

import attrs

from karush.cli.job import Job, check_outputs, read_job
from karush.cli.using import assess, labelled
from karush.core.dispatch import get_backend, use_backend
from karush.core.errors import InfeasibleError, InputError, check_choice
from karush.estimators import ConstrainedClassifier, DIGLMClassifier, DIGLMRegressor
from karush.estimators.base import TableEstimator
from karush.report import Assessment, ClassifierAssessment, Report
from karush.tables.reading import read_table
from karush.tables.table import Table
from karush.terminal import Exit, show, show_json, tell

_NOT_IN_MODEL = ("backend", "columns", "offset", "estimator", "on_infeasible")
"""Arguments that a job gives elsewhere, or cannot give."""


def run_job(path: Path, backend: str | None, as_json: bool) -> int:
    job = read_job(path)
    train, test = path.parent / job.data.train, path.parent / job.data.test if job.data.test else None
    output = path.parent / job.output if job.output else path.with_suffix(".karush")
    page = path.parent / job.report if job.report else output.with_suffix(".html")
    check_outputs([output, page], [path, train, test])
    backend = get_backend(backend=backend or job.backend).name

    roles = {role: name for role in ("target", "weights") if (name := getattr(job.data, role))}
    table = read_table(train, [*roles.values(), *job.data.drop], job.data.notation())
    held_out = read_table(test, list(table.columns), job.data.notation()) if test else None
    estimator = _estimator(job, table)
    features, y, weights = labelled(estimator, table, roles)
    features = features.without(name for name in job.data.drop if table.name(name) in features.columns)
    if held_out:
        held_out.without([*features.columns, *roles.values()])  # A missing column shows now, and not after the fit.
    with use_backend(backend):
        estimator.fit(features, y, weights).roles_ = roles

    if estimator.encoder_ and not as_json:
        show(estimator.encoder_.describe(features.columns) + "\n")
    failure = _infeasibility(estimator)
    if not failure:
        estimator.save(output)
    assessments = [_as_training(estimator, assess(estimator, table, f"the training data, {train.name}"))]
    assessments += [assess(estimator, held_out, f"the test data, {test.name}")] if test and held_out else []
    report = Report(f"The job {path.name}", assessments, estimator.history_, estimator.constraint_names)
    report.save(page)
    if as_json:
        parts = dict(zip(("train", "test"), (each.summary() for each in assessments), strict=False))
        show_json({"feasible": not failure, "model": None if failure else str(output), "report": str(page), **parts})
    else:
        show(f"{report}\n\n{'No model was saved' if failure else f'The model is {output}'}. The report is {page}.")
    if failure:
        tell(f"error: {failure}")
    return Exit.INFEASIBLE if failure else 0


def _estimator(job: Job, table: Table) -> TableEstimator:
    options = {key: value for key, value in job.model.items() if key != "kind"}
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
        check_choice("key in [model]", key, [name for name in kind().get_params() if name not in _NOT_IN_MODEL])
    return kind(columns=job.data.columns, **options, **fixed)


def _has_classes(family: Any, table: Table, target: str) -> bool:
    if family is not None:
        return family in ("bernoulli", "categorical")
    return table.kind(target) != "number" or len(set(table.categories(target)[0]) - {""}) == 2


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
