"""`karush fit`: from a job file to a saved model and a report."""

import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Self

import attrs

from karush.cli.columns import RoleColumns, assess_file
from karush.cli.job import Job, read_job
from karush.cli.models import dropped_columns, estimator_for
from karush.cli.outputs import check_outputs, check_page
from karush.core.dispatch import get_backend, use_backend
from karush.core.errors import InfeasibleError, InputError
from karush.estimators import ConstrainedClassifier
from karush.estimators.base import TableEstimator
from karush.estimators.rows import LabelledRows
from karush.report import Assessment, ClassifierAssessment, Report
from karush.toolkit.tables import TableFile, is_table
from karush.toolkit.tables.table import concatenate_tables
from karush.toolkit.terminal import Exit, show, show_json, tell
from karush.toolkit.training.workers import is_launched, workers


@attrs.frozen
class _JobFiles:
    train: Path
    validation: Path | None
    test: Path | None
    model: Path
    report: Path

    @classmethod
    def of(cls, job: Job, job_path: Path) -> Self:
        """A job's paths are relative to its own file."""
        folder = job_path.parent
        train = folder / job.data.train
        validation = folder / job.data.validation if job.data.validation else None
        test = folder / job.data.test if job.data.test else None
        model = folder / job.output if job.output else job_path.with_suffix(".karush")
        report = folder / job.report if job.report else model.with_suffix(".html")
        check_outputs([model, report], [job_path, train, validation, test])
        check_page(report)
        if model.suffix and (is_table(model) or model.suffix.lower() == ".xlsx"):
            raise InputError(f"output names the model's file, such as model.karush, but got the table {model}.")
        return cls(train, validation, test, model, report)


def run_job(path: Path, backend: str | None, as_json: bool) -> int:
    """Fit, save and report. The result is the exit code."""
    job = read_job(path)
    files = _JobFiles.of(job, path)
    backend = backend or job.backend
    # Trees need no framework, so none is imported unless it is named or there are other workers to find.
    with use_backend(get_backend(backend=backend)) if backend or is_launched() else nullcontext():
        is_chief = not is_launched() or workers().is_chief
        if not is_chief:
            warnings.simplefilter("ignore")
        train = TableFile(files.train, [*job.data.roles.values(), *job.data.drop], job.data.notation())
        validation, test = (
            TableFile(path, list(train.first.columns), job.data.notation()) if path else None
            for path in (files.validation, files.test)
        )
        estimator = _fit(job, train, validation, test)
    if not is_chief:
        # Even after an infeasible fit, or torchrun would stop the chief before its report.
        return 0

    infeasibility = _infeasibility(estimator)
    if infeasibility is None:
        estimator.save(files.model)
    assessments, test_error = _assess(estimator, train, test)
    report = Report(f"The job {path.name}", list(assessments.values()), estimator.history_, estimator.constraint_names)
    report.save(files.report)

    if as_json:
        summaries = {part: assessment.summary() for part, assessment in assessments.items()}
        model = None if infeasibility else str(files.model)
        show_json({"feasible": infeasibility is None, "model": model, "report": str(files.report), **summaries})
    else:
        outcome = "No model was saved" if infeasibility else f"The model is {files.model}"
        show(f"{report}\n\n{outcome}. The report is {files.report}.")
    for problem in filter(None, (infeasibility, test_error)):
        tell(f"error: {problem}")
    if infeasibility:
        return Exit.INFEASIBLE
    return Exit.BAD_INPUT if test_error else 0


def _fit(job: Job, train: TableFile, validation: TableFile | None, test: TableFile | None) -> TableEstimator:
    estimator = estimator_for(job, train)
    roles = RoleColumns.fit(estimator, job.data.roles, train.first)
    dropped = dropped_columns(job, estimator, train.first)
    if test:
        # A missing column shows now, and not after the fit.
        for name in [*train.first.without(dropped).columns, *roles.names.values()]:
            test.first.name(name)

    def parts() -> Iterator[LabelledRows]:
        for table in train:
            rows = roles.split(estimator, table)
            yield attrs.evolve(rows, table=rows.table.without(dropped & rows.table.columns.keys()))

    if validation:
        estimator.set_params(validation=roles.split(estimator, concatenate_tables(list(validation))))
    estimator.fit_parts(parts)
    estimator.roles_ = job.data.roles
    estimator.formats_ |= roles.formats
    return estimator


def _infeasibility(estimator: TableEstimator) -> str | None:
    """The message for a fit that misses its constraints."""
    if not isinstance(estimator, ConstrainedClassifier):
        return None
    try:
        estimator.model_.require_feasible()
    except InfeasibleError as error:
        return f"No classifier was found that meets: {'; '.join(error.constraints)}"
    return None


def _assess(
    estimator: TableEstimator, train: TableFile, test: TableFile | None
) -> tuple[dict[str, Assessment], str | None]:
    """Test rows that cannot be used do not cost the fit its report. The second result says what was wrong with them."""
    on_train = assess_file(estimator, train, f"the training data, {train.first.source.name}", is_new=False)
    if isinstance(on_train, ClassifierAssessment):
        # Training rows certify nothing, but a fit with `confidence` set some aside that do.
        remark = "To learn about new data, give the job a test file or a confidence."
        fitted = estimator.model_.verdict
        verdict = attrs.evolve(on_train.verdict, assurance=fitted.assurance, notes=fitted.notes)
        on_train = attrs.evolve(on_train, verdict=verdict, certificate=estimator.model_.certificate, remark=remark)
    if test is None:
        return {"train": on_train}, None
    try:
        on_test = assess_file(estimator, test, f"the test data, {test.first.source.name}")
    except InputError as error:
        return {"train": on_train}, f"The report leaves out {test.first.source.name}: {error}"
    return {"train": on_train, "test": on_test}, None
