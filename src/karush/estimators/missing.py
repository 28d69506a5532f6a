"""`impute` and `given=` for any estimator that can draw a row's unknown cells given the others.

Rows are the encoder's `values`, of the shape (n, columns), with NaN for an unknown cell.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import attrs
import numpy as np
from scipy import stats

from karush.core.arrays import Array
from karush.core.errors import InputError, unknown
from karush.plugins.flows.tabular import SplineFlow
from karush.toolkit.data import map_in_blocks
from karush.toolkit.tables import Category, Quantity, Table, TableEncoder, as_column

MissingSampler: TypeAlias = Callable[[Array, int, int | np.random.Generator], Array]
"""From rows, a number of draws and a seed to the completed rows, (draws, n, columns)."""

_DRAWS = 64
"""A mean of so many stratified draws adds about a thousandth to the squared error."""
_CELLS_AT_ONCE = 2**22


def impute(encoder: TableEncoder, table: Table, sampler: MissingSampler, random_state: int | None) -> dict[str, Array]:
    """The table's columns with each missing value filled in, by its conditional mean or mode, or else by a draw."""
    values = encoder.values(table)
    is_gap = encoder.gaps(table, values)
    rows = np.flatnonzero(is_gap.any(1))
    incomplete = np.where(is_gap, np.nan, values)[rows]
    if not len(rows):
        filled = incomplete
    elif random_state is None:
        block = max(_CELLS_AT_ONCE // (_DRAWS * values.shape[1]), 1)
        (filled,) = map_in_blocks(lambda x: [_typical(encoder, sampler(x, _DRAWS, 0))], incomplete, rows=block)
    else:
        (filled,) = sampler(incomplete, 1, np.random.default_rng(random_state))
    values[is_gap] = filled[is_gap[rows]]

    columns = {name: np.array(table[name]) for name in table.columns}
    for position, column in enumerate(encoder.columns):
        name = table.name(column.name)
        columns[name] = _fill_column(column, columns[name], values[:, position], is_gap[:, position])
    return columns


def _fill_column(column: Quantity | Category, cells: Array, values: Array, is_gap: Array) -> Array:
    """The other cells stay as they are, but that text in a column of numbers or dates is parsed."""
    if isinstance(column, Quantity) and cells.dtype.kind in "OU":
        return column.to_cells(values)
    if not is_gap.any():
        return cells
    # With "(other)" among them, the levels would all be text.
    plain = attrs.evolve(column, has_other=False) if isinstance(column, Category) else column
    imputed = plain.to_cells(values[is_gap])
    is_alike = imputed.dtype.kind in {"f": "fi", "M": "M"}.get(cells.dtype.kind, "")
    cells = cells.astype(np.result_type(cells, imputed) if is_alike else object)
    cells[is_gap] = imputed
    return cells


def given_values(encoder: TableEncoder, given: Mapping[str, Any] | None) -> Array:
    """The row, (columns,), that has the `given` cells and is unknown elsewhere."""
    if not isinstance(given, Mapping | None):
        raise InputError(f"given must be a dict of one value for each of some columns, but got {given!r}.")
    names = Table.of({name: np.zeros(0) for name in encoder.names})
    row = np.full(len(encoder.columns), np.nan)
    for name, value in (given or {}).items():
        if not isinstance(name, str):
            raise unknown("column", name, encoder.names)
        if np.ndim(value):
            raise InputError(f"given takes one value for each column, but {name!r} has several. Call once for each.")
        position = encoder.names.index(names.name(name))
        column = encoder.columns[position]
        cell = Table.of({column.name: as_column([value])})
        (row[position],) = column.read(cell)
        if isinstance(column, Category) and row[position] == len(column.levels):
            raise unknown(f"value of {column.name!r}", value, column.levels)
        if np.isnan(row[position]):
            raise InputError(f"given has no value for {name!r}. Leave out a column that is to be drawn.")
    return row


def given_for_flow(encoder: TableEncoder, given: Mapping[str, Any] | None) -> dict[int, float]:
    """The `given` cells by their positions in the encoder's `matrix`, as `SplineFlow.sample` takes them."""
    values = given_values(encoder, given)[None]
    is_unknown = np.isnan(values)
    (row,) = encoder.encode(values, is_unknown)
    is_given = ~is_unknown[0, encoder.matrix_sources]
    lacks_start = is_given & np.isnan(row)
    if lacks_start.any():
        name, _ = encoder.layout()[lacks_start.argmax()]
        raise InputError(f"The model has the days {name}, so the later date can be given only with the earlier one.")
    return {position: row[position] for position in np.flatnonzero(is_given).tolist()}


def flow_sampler(encoder: TableEncoder, flow: SplineFlow) -> MissingSampler:
    """For a flow that was fitted on the encoder's `matrix`."""
    return partial(_sample_with_flow, encoder, flow)


def _sample_with_flow(
    encoder: TableEncoder, flow: SplineFlow, values: Array, draws: int, seed: int | np.random.Generator
) -> Array:
    # What the flow holds in place of a missing or rare value is no imputation.
    excluded: dict[int, list[float]] = {}
    for source, column in enumerate(encoder.columns):
        position = encoder.matrix_sources.index(source)
        if isinstance(column, Category):
            codes = [len(column.levels), column.missing_code]
            excluded[position] = [code for code in codes if code is not None]
        elif column.has_missing and not column.has_zero:
            excluded[position] = [0.0]
    completed = flow.sample_missing(encoder.encode(values, np.isnan(values)), draws, seed, excluded=excluded)
    return np.stack([encoder.decode_values(matrix, values) for matrix in completed])


def _typical(encoder: TableEncoder, draws: Array) -> Array:
    """Of each cell's draws, (draws, n, columns), the commonest category or the number nearest to their mean."""
    typical = np.empty(draws.shape[1:])
    for position, column in enumerate(encoder.columns):
        own = draws[:, :, position]
        typical[:, position] = stats.mode(own, 0).mode if isinstance(column, Category) else _valid_mean(own)
    return typical


def _valid_mean(draws: Array) -> Array:
    """The draw that is nearest to the mean, (n,). So it is a value that the column can hold."""
    nearest = np.abs(draws - draws.mean(0)).argmin(0)
    return np.asarray(draws[nearest, np.arange(draws.shape[1])])
