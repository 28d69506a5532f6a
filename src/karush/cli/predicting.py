"""`karush predict`: a copy of a file with a saved model's answers added."""

from collections.abc import Sequence
from pathlib import Path

import attrs

from karush.cli.columns import UnseenValues, parse
from karush.cli.outputs import check_table_output
from karush.cli.using import load_estimator, write_rows
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.estimators import DIGLMRegressor, TableDensity
from karush.estimators.base import TableEstimator
from karush.toolkit.tables import Chunk, ExtendedChunk, Notation, Table, read_chunks
from karush.toolkit.terminal import show_json


@attrs.frozen
class WantedColumns:
    """The options that say which columns to add."""

    name: str
    details: bool
    quantiles: Sequence[float]
    interval: float | None

    def check(self, estimator: TableEstimator) -> None:
        if (self.quantiles or self.interval is not None) and not isinstance(estimator, DIGLMRegressor):
            raise InputError(f"--quantiles and --interval need a DIGLMRegressor, and not a {type(estimator).__name__}.")
        if self.interval is not None and not 0 < self.interval < 1:
            raise InputError(f"--interval takes a level between 0 and 1, such as 0.9, but got {self.interval:g}.")

    def compute(self, estimator: TableEstimator, table: Table) -> dict[str, Array]:
        if isinstance(estimator, TableDensity):
            return estimator.details(table)
        extras: dict[str, Array] = {}
        if self.quantiles:
            names = (f"quantile {level:.12g}" for level in self.quantiles)
            extras |= dict(zip(names, estimator.predict_quantiles(table, self.quantiles).T, strict=True))
        if self.interval is not None:
            lower, upper = estimator.predict_interval(table, self.interval).T
            percent = f"{100 * self.interval:.12g}%"
            extras |= {f"lower {percent}": lower, f"upper {percent}": upper}
        if self.name in extras:
            raise InputError(f"--quantiles or --interval adds a column {self.name!r}, so pass another as --column.")
        if self.details:
            extras |= estimator.details(table) | estimator.reason_codes(table)
        if self.name in extras:
            raise InputError(f"--details adds a column {self.name!r}, so pass another name as --column.")
        return {self.name: estimator.predict(table), **extras}


def parse_levels(text: str | None) -> list[float]:
    if text is None:
        return []
    error = InputError(f"--quantiles takes levels between 0 and 1, such as 0.05,0.5,0.95, but got {text!r}.")
    try:
        levels = [float(level) for level in text.split(",")]
    except ValueError:
        raise error from None
    if not all(0 < level < 1 for level in levels):
        raise error
    return levels


def predict_file(
    model: Path,
    data: Path,
    notation: Notation,
    wanted: WantedColumns,
    *,
    backend: str | None,
    output: Path | None,
    as_json: bool,
) -> None:
    check_table_output(output, as_json, [model, data])
    estimator = load_estimator(model, backend)
    wanted.check(estimator)
    unseen = UnseenValues()

    def extend(chunk: Chunk) -> ExtendedChunk:
        table = parse(estimator, chunk.table)
        added = wanted.compute(estimator, table)
        taken = added.keys() & {name.strip() for name, _ in chunk.cells}
        if taken:
            advice = "Rename it, or pass --column." if wanted.name in taken else "Rename it."
            raise InputError(f"{data} already has a column {min(taken)!r}. {advice}")
        unseen.add(estimator, table)
        return chunk, added

    rows = write_rows(map(extend, read_chunks(data, estimator.needed_columns, notation)), output)
    unseen.tell()
    if as_json:
        show_json({"rows": rows, "output": str(output), "unseen_values": dict(unseen.counts)})
