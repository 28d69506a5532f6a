"""`karush fit`: from a job file to a saved model and a report."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import attrs
import numpy as np

from karush.cli.job import Job, check_outputs, check_page, read_job
from karush.cli.models import dropped_columns, estimator_for
from karush.cli.using import assess, labelled, weights_in
from karush.core.dispatch import get_backend, use_backend
from karush.core.errors import InfeasibleError, InputError
from karush.estimators import ConstrainedClassifier
from karush.estimators.base import Labelled, TableEstimator
from karush.report import Assessment, ClassifierAssessment, Report
from karush.toolkit.tables.reading import TableFile
from karush.toolkit.tables.survey import survey
from karush.toolkit.tables.table import Table
from karush.toolkit.tables.writing import is_table
from karush.toolkit.terminal import Exit, show, show_json, tell
from karush.toolkit.training.workers import workers


def run_job(path: Path, backend: str | None, as_json: bool) -> int:
    job = read_job(path)
    files = _Files.of(job, path)
    with use_backend(get_backend(backend=backend or job.backend)):
        is_chief = workers().is_chief
        if not is_chief:
            warnings.simplefilter("ignore")
        train = TableFile(files.train, [*job.data.roles.values(), *job.data.drop], job.data.notation())
        held_out = TableFile(files.test, list(train.first.columns), job.data.notation()) if files.test else None
        estimator = _fit(job, train, held_out)
    if not is_chief:
        # Even after an infeasible fit, or torchrun would stop the chief before its report.
        return 0
    failure = _infeasibility(estimator)
    if not failure:
        estimator.save(files.model)
    assessments, unusable = _assessments(estimator, train, held_out)
    report = Report(f"The job {path.name}", assessments, estimator.history_, estimator.constraint_names)
    report.save(files.report)

    if as_json:
        parts = dict(zip(("train", "test"), (each.summary() for each in assessments), strict=False))
        written = {"model": None if failure else str(files.model), "report": str(files.report)}
        show_json({"feasible": not failure, **written, **parts})
    else:
        saved = "No model was saved" if failure else f"The model is {files.model}"
        show(f"{_description(estimator)}\n\n{report}\n\n{saved}. The report is {files.report}.")
    for problem in filter(None, (failure, unusable)):
        tell(f"error: {problem}")
    return Exit.INFEASIBLE if failure else Exit.BAD_INPUT if unusable else 0


@attrs.frozen
class _Files:
    train: Path
    test: Path | None
    model: Path
    report: Path

    @classmethod
    def of(cls, job: Job, path: Path) -> Self:
        train, test = path.parent / job.data.train, path.parent / job.data.test if job.data.test else None
        model = path.parent / job.output if job.output else path.with_suffix(".karush")
        report = path.parent / job.report if job.report else model.with_suffix(".html")
        check_outputs([model, report], [path, train, test])
        check_page(report)
        if model.suffix and is_table(model):
            raise InputError(f"output names the model's file, such as model.karush, but got the table {model}.")
        return cls(train, test, model, report)


def _fit(job: Job, train: TableFile, held_out: TableFile | None) -> TableEstimator:
    roles = job.data.roles
    table = train.first if train.is_whole else survey((_counted(part, roles) for part in train), job.data.target)
    estimator = estimator_for(job, table)
    dropped = dropped_columns(job, estimator, table)

    def rows_in(part: Table) -> Labelled:
        rows = labelled(estimator, part, roles)
        return attrs.evolve(rows, table=rows.table.without(dropped & rows.table.columns.keys()))

    surveyed = rows_in(table)
    if held_out:
        # A missing column shows now, and not after the fit.
        held_out.first.without([*surveyed.table.columns, *roles.values()])
    estimator.fit_parts(surveyed, [surveyed] if train.is_whole else map(rows_in, train)).roles_ = roles
    return estimator


def _counted(table: Table, roles: Mapping[str, str]) -> Table:
    weights = weights_in(table, roles)
    return table if weights is None else table.take(np.flatnonzero(weights))


def _assessments(
    estimator: TableEstimator, train: TableFile, held_out: TableFile | None
) -> tuple[list[Assessment], str | None]:
    """Test rows that cannot be used do not cost the fit its report. The second result says what was wrong."""
    assessments = [_as_training(estimator, assess(estimator, train, f"the training data, {train.first.source}"))]
    if held_out:
        try:
            assessments.append(assess(estimator, held_out, f"the test data, {held_out.first.source}"))
        except InputError as error:
            return assessments, f"The report leaves out {held_out.first.source}: {error}"
    return assessments, None


def _description(estimator: TableEstimator) -> str:
    columns = [estimator.encoder_.describe(estimator.feature_names_in_)] if estimator.encoder_ else []
    family = getattr(estimator.model_, "family", None)
    return "\n".join(
        [*columns, f"model: {type(estimator).__name__}{f', {type(family).__name__} family' * bool(family)}"]
    )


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
