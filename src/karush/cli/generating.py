"""`karush sample` and `impute`: the commands in which a saved model makes up rows or cells."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from karush.cli.columns import UnseenValues, parse
from karush.cli.outputs import check_table_output
from karush.cli.using import load_estimator, write_rows
from karush.core.arrays import Array
from karush.core.errors import InputError, check_count, unknown
from karush.estimators import TableDensity
from karush.estimators.diglm_base import DIGLMEstimator
from karush.toolkit.tables import (
    Category,
    Chunk,
    ExtendedChunk,
    Notation,
    NumberFormat,
    Quantity,
    Table,
    fill_cells,
    fold,
    read_chunks,
)
from karush.toolkit.terminal import show_json, tell

MAX_SAMPLE_ROWS = 10**9
_SAMPLE_CHUNK_CELLS = 2_000_000
_SAMPLE_CHUNK_ROWS = 100_000
_SEED_LIMIT = 2**31


def sample_file(
    model: Path,
    rows: int,
    conditions: Sequence[str],
    *,
    backend: str | None,
    output: Path | None,
    seed: int | None,
    offset: float | None,
    as_json: bool,
) -> None:
    """Each of `conditions` has the form NAME=VALUE."""
    check_table_output(output, as_json, [model])
    check_count("--rows", rows, most=MAX_SAMPLE_ROWS)
    estimator = _load_generator(model, backend, "draw rows")
    has_offset = isinstance(estimator, DIGLMEstimator) and bool(estimator.offset)
    if has_offset and offset is None:
        raise InputError(f"{model} was fitted with an offset, so pass --offset.")
    if offset is not None and not has_offset:
        raise InputError(f"{model} was fitted without --offset.")
    given = _read_conditions(conditions, estimator)
    write_rows(_draw_chunks(estimator, rows, given, seed, offset), output)
    if as_json:
        show_json({"rows": rows, "output": str(output)})


def impute_file(
    model: Path,
    data: Path,
    notation: Notation,
    *,
    backend: str | None,
    output: Path | None,
    seed: int | None,
    as_json: bool,
) -> None:
    check_table_output(output, as_json, [model, data])
    estimator = _load_generator(model, backend, "fill in missing values")
    encoder = estimator.encoder_
    random = np.random.default_rng(seed)
    filled: Counter[str] = Counter()
    unseen = UnseenValues(expects_gaps=True)

    def fill(chunk: Chunk) -> ExtendedChunk:
        table = parse(estimator, chunk.table)
        unseen.add(estimator, table)
        is_gap = encoder.gaps(table, encoder.values(table))
        is_incomplete = np.asarray(is_gap.any(axis=1))
        if not is_incomplete.any():
            return chunk, {}
        chunk_seed = None if seed is None else int(random.integers(_SEED_LIMIT))
        completed = estimator.impute(table.take(is_incomplete), random_state=chunk_seed)
        for column, gaps in zip(encoder.columns, is_gap.T, strict=True):
            if gaps.any():
                name = table.name(column.name)
                values = _as_written(completed[name][gaps[is_incomplete]], column, table)
                chunk = fill_cells(chunk, name, gaps, values)
                filled[name] += len(values)
        return chunk, {}

    rows = write_rows(map(fill, read_chunks(data, encoder.names, notation)), output)
    unseen.tell()
    if as_json:
        show_json({"rows": rows, "output": str(output), "filled": dict(filled), "unseen_values": dict(unseen.counts)})
    else:
        counts = ", ".join(f"{count:,} in {name!r}" for name, count in filled.items())
        tell(f"note: Missing values that were filled in: {counts or 'none'}.")


def _load_generator(path: Path, backend: str | None, task: str) -> DIGLMEstimator | TableDensity:
    estimator = load_estimator(path, backend)
    if not isinstance(estimator, DIGLMEstimator | TableDensity):
        raise InputError(f"Only a DIGLM or a density model can {task}, and {path} holds a {type(estimator).__name__}.")
    return estimator


def _as_written(values: Array, column: Quantity | Category, table: Table) -> Array:
    """Imputed values as their neighbours are written: whole numbers with no fraction, and percentages with a sign."""
    if not isinstance(column, Quantity) or not isinstance(column.format, NumberFormat):
        return values
    if column.format.unit == "%" and table.column(column.name).dtype.kind == "O":
        mark = table.source.conventions.get(column.name) or column.format.decimal or "."
        return np.array([f"{100 * value:.12g}%".replace(".", mark) for value in values], object)
    return column.to_cells(values.astype(float))


def _read_conditions(conditions: Sequence[str], estimator: DIGLMEstimator | TableDensity) -> dict[str, str]:
    """By the names that `sample` takes. A name and a value may both hold "=", so the known names decide the cut."""
    names = {name: name for name in estimator.encoder_.names}
    if isinstance(estimator, DIGLMEstimator):
        names[_label_name(estimator, names)] = estimator.roles_.get("target", "y")
    by_folded = {fold(shown): name for shown, name in names.items()}
    given = {}
    for condition in conditions:
        cuts = [position for position, letter in enumerate(condition) if letter == "="]
        if not cuts:
            raise InputError(f"--given takes NAME=VALUE, but got {condition!r}.")
        cut = next((position for position in cuts if fold(condition[:position]) in by_folded), None)
        if cut is None:
            raise unknown("column", condition[: cuts[0]], names)
        name = by_folded[fold(condition[:cut])]
        if name in given:
            raise InputError(f"--given names {condition[:cut]!r} twice. Draw the rows for each value apart.")
        given[name] = condition[cut + 1 :]
    return given


def _draw_chunks(
    estimator: DIGLMEstimator | TableDensity,
    rows: int,
    given: Mapping[str, str],
    seed: int | None,
    offset: float | None,
) -> Iterator[ExtendedChunk]:
    random = np.random.default_rng(seed)
    chunk_rows = min(_SAMPLE_CHUNK_ROWS, 1 + _SAMPLE_CHUNK_CELLS // len(estimator.encoder_.columns))
    for start in range(0, rows, chunk_rows):
        count = min(chunk_rows, rows - start)
        chunk_seed = int(random.integers(_SEED_LIMIT))
        if isinstance(estimator, TableDensity):
            columns = estimator.sample(count, given=given, random_state=chunk_seed)
        else:
            columns, y = estimator.sample(count, given=given, offset=offset, random_state=chunk_seed)
            columns = {**columns, _label_name(estimator, columns): y}
        nothing_to_copy = Chunk(Table({}, np.arange(count)))
        yield nothing_to_copy, columns


def _label_name(estimator: DIGLMEstimator, features: Collection[str]) -> str:
    """The name of the fit's labels, with underscores added if a feature has it too."""
    name = estimator.roles_.get("target", "label")
    while name in features:
        name += "_"
    return name
