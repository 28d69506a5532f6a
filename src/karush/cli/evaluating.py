"""`karush evaluate`: what a report says of a saved model on the rows of a file."""

from collections.abc import Mapping
from pathlib import Path

from karush.cli.columns import assess_file
from karush.cli.outputs import check_outputs, check_page
from karush.cli.using import load_estimator
from karush.core.errors import InputError
from karush.estimators import TableDensity
from karush.report import Report
from karush.toolkit.tables import Notation, TableFile
from karush.toolkit.terminal import Exit, show, show_json


def evaluate_file(
    model: Path,
    data: Path,
    notation: Notation,
    *,
    backend: str | None,
    roles: Mapping[str, str | None],
    page: Path | None,
    as_json: bool,
) -> int:
    """The exit code. `roles` names the columns that differ from the fit's."""
    check_outputs([page], [model, data])
    check_page(page)
    estimator = load_estimator(model, backend)
    estimator.roles_ = _merge_roles(estimator.roles_, roles)
    has_target = "target" in estimator.roles_
    if has_target and isinstance(estimator, TableDensity):
        raise InputError(f"{model} models every column, and has no target. Leave out --target.")
    if not has_target and not isinstance(estimator, TableDensity):
        raise InputError(f"{model} does not know the name of its label column. Pass --target.")
    file = TableFile(data, [*estimator.needed_columns, *estimator.roles_.values()], notation)
    assessment = assess_file(estimator, file, data.name)
    if page:
        report = Report(f"The model {model.name}", [assessment], estimator.history_, estimator.constraint_names)
        report.save(page)
    if as_json:
        show_json(assessment.summary())
    else:
        show(assessment)
    return 0 if assessment.passed else Exit.REQUIREMENT_BROKEN


def _merge_roles(saved: Mapping[str, str], given: Mapping[str, str | None]) -> dict[str, str]:
    """A column has one role, so one that is given a new role loses its old one. An empty name drops the role."""
    named = {role: name for role, name in given.items() if name is not None}
    kept = {role: name for role, name in saved.items() if name not in named.values()}
    return {role: name for role, name in (kept | named).items() if name}
