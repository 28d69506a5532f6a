"""`karush predict`, `evaluate` and `sample`: the commands that use a saved model."""

from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from karush.cli.columns import UnseenValues, assess_file, parse
from karush.cli.outputs import check_outputs, check_page, check_table_output
from karush.core.errors import InputError, check_count
from karush.core.storage import load
from karush.estimators.base import TableEstimator
from karush.estimators.diglm import DIGLMEstimator
from karush.report import Report
from karush.toolkit.tables import Chunk, ExtendedChunk, Notation, Table, TableFile, read_chunks, write_chunks
from karush.toolkit.terminal import Exit, row_counter, show, show_json

MAX_SAMPLE_ROWS = 10**9
_SAMPLE_CHUNK_ROWS = 100_000


def predict(
    model: Path,
    data: Path,
    notation: Notation,
    *,
    backend: str | None,
    output: Path | None,
    column: str,
    details: bool,
    as_json: bool,
) -> None:
    check_table_output(output, as_json, [model, data])
    estimator = _load_estimator(model, backend)
    unseen = UnseenValues()

    def extend(chunk: Chunk) -> ExtendedChunk:
        table = parse(estimator, chunk.table)
        extras = estimator.details(table) | estimator.reason_codes(table) if details else {}
        if column in extras:
            raise InputError(f"--details adds a column {column!r}, so pass another name as --column.")
        added = {column: estimator.predict(table), **extras}
        taken = added.keys() & {name.strip() for name, _ in chunk.cells}
        if taken:
            raise InputError(f"{data} already has a column {min(taken)!r}. Rename it, or pass --column.")
        unseen.add(estimator, table)
        return chunk, added

    rows = _write(map(extend, read_chunks(data, estimator.needed_columns, notation)), output)
    unseen.tell()
    if as_json:
        show_json({"rows": rows, "output": str(output), "unseen_values": dict(unseen.counts)})


def evaluate(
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
    estimator = _load_estimator(model, backend)
    estimator.roles_ = _merge_roles(estimator.roles_, roles)
    if "target" not in estimator.roles_:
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


def sample(
    model: Path,
    rows: int,
    *,
    backend: str | None,
    output: Path | None,
    seed: int | None,
    offset: float | None,
    as_json: bool,
) -> None:
    check_table_output(output, as_json, [model])
    check_count("--rows", rows, most=MAX_SAMPLE_ROWS)
    estimator = _load_estimator(model, backend)
    if not isinstance(estimator, DIGLMEstimator):
        raise InputError(f"Only a DIGLM can draw rows, and {model} holds a {type(estimator).__name__}.")
    if estimator.offset and offset is None:
        raise InputError(f"{model} was fitted with an offset, so pass --offset.")
    if offset is not None and not estimator.offset:
        raise InputError(f"{model} was fitted without --offset.")
    _write(_draw_chunks(estimator, rows, seed, offset), output)
    if as_json:
        show_json({"rows": rows, "output": str(output)})


def _merge_roles(saved: Mapping[str, str], given: Mapping[str, str | None]) -> dict[str, str]:
    """A column has one role, so one that is given a new role loses its old one. An empty name drops the role."""
    named = {role: name for role, name in given.items() if name is not None}
    kept = {role: name for role, name in saved.items() if name not in named.values()}
    return {role: name for role, name in (kept | named).items() if name}


def _draw_chunks(
    estimator: DIGLMEstimator, rows: int, seed: int | None, offset: float | None
) -> Iterator[ExtendedChunk]:
    random = np.random.default_rng(seed)
    for start in range(0, rows, _SAMPLE_CHUNK_ROWS):
        count = min(_SAMPLE_CHUNK_ROWS, rows - start)
        columns, y = estimator.sample(count, offset=offset, random_state=int(random.integers(2**31)))
        nothing_to_copy = Chunk(Table({}, np.arange(count)))
        yield nothing_to_copy, {**columns, _label_name(estimator, columns): y}


def _label_name(estimator: DIGLMEstimator, features: Container[str]) -> str:
    """The name of the fit's labels, with underscores added if a feature has it too."""
    name = estimator.roles_.get("target", "label")
    while name in features:
        name += "_"
    return name


def _load_estimator(path: Path, backend: str | None) -> TableEstimator:
    model = load(path, backend=backend)
    if not isinstance(model, TableEstimator):
        raise InputError(
            f"{path} holds a {type(model).__name__}, which reads arrays and not tables. Open it with karush.load."
        )
    return model


def _write(chunks: Iterable[ExtendedChunk], output: Path | None) -> int:
    """The number of rows written."""
    rows = 0
    with row_counter(enabled=output is not None) as show_count:

        def count_rows() -> Iterator[ExtendedChunk]:
            nonlocal rows
            for chunk, added in chunks:
                yield chunk, added
                rows += chunk.table.rows
                show_count(rows)

        write_chunks(count_rows(), output)
    return rows
