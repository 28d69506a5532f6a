"""Data frames and arrays of any library as a `Table`, in which a gap is None, NaN or NaT."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from datetime import date
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
from narwhals.dependencies import get_pandas, is_pandas_dataframe
from narwhals.exceptions import DuplicateError
from scipy import sparse

from karush.core.arrays import MAX_EXACT_INTEGER, Array
from karush.core.errors import InputError
from karush.toolkit.data import is_dict
from karush.toolkit.tables import coded
from karush.toolkit.tables.table import Table, part_rows

_SHORT_FRAME_ROWS = 2000
"""Up to this, a call into the frame's library costs more than the cells that it returns."""
_FEW_COLUMNS = 8
"""Above this, columns of floats are quicker to copy in one call than one by one."""
_FEW_ROWS = 8
"""Up to this, it is quicker to make every cell of a pandas frame an object than to ask pandas for each column."""
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


def as_table(data: Any) -> Table:
    """A `Table` of the columns of a frame or array. Numbers are not copied.

    Args:
        data: A pandas, Polars or Arrow frame, which keeps its column names. Or an array or sparse matrix of the
            shape (rows, columns), whose columns are named x0, x1 and so on. A masked cell is missing. Or one
            row, as a dict from each column's name to its value. Or a dict of NumPy arrays, which are whole columns.

    Example:
        >>> table = as_table(np.array([[1.0, 2.0], [3.0, 4.0]]))
        >>> table["x1"].tolist()
        [2.0, 4.0]
    """
    if isinstance(data, Table):
        return data
    if isinstance(data, pa.Table):
        return from_arrow(data)
    if is_dict(data):
        return _from_dict(data)
    if isinstance(data, list) and data and is_dict(data[0]):
        raise InputError("A dict is one row. Pass several rows as a data frame, as in pandas.DataFrame(rows).")
    if is_pandas_dataframe(data) and 0 < len(data) <= _FEW_ROWS:
        table = _from_few_pandas_rows(data)
        if table is not None:
            return table
    try:
        frame = nw.from_native(data, eager_only=True, pass_through=True)
    except DuplicateError as error:
        raise InputError(" ".join(str(error).split())) from error
    return _from_frame(frame) if isinstance(frame, nw.DataFrame) else _from_array(data)


def as_column(data: Any) -> Array:
    """A series, list or array as a NumPy array in which a missing value is None, NaN or NaT.

    Args:
        data: One value for each row, from any library.

    Example:
        >>> as_column(np.ma.array([1.0, 2.0], mask=[False, True])).tolist()
        [1.0, nan]
    """
    series = nw.from_native(data, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        return _from_series(series)
    # NumPy would turn a list of text and NaN into text alone.
    if isinstance(data, list | tuple) and {str, float} <= set(map(type, data)):
        return np.array(data, object)
    return np.asarray(_fill_masked(data))


def without_columns(data: Any, positions: Collection[int]) -> Any:
    """A frame or array of the same type, less the columns at `positions`.

    Args:
        data: A data frame, an array or a sparse matrix, (rows, columns).
        positions: The columns to leave out, counted from 0.

    Example:
        >>> without_columns(np.array([[1, 2, 3]]), [1]).tolist()
        [[1, 3]]
    """
    if is_dict(data):
        raise InputError("An estimator that encodes the columns by itself takes a data frame, and not a dict.")
    frame = nw.from_native(data, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return frame.drop([frame.columns[position] for position in positions]).to_native()
    if sparse.issparse(data):
        return data.tocsr()[:, np.delete(np.arange(data.shape[1]), list(positions))]
    return np.delete(_fill_masked(data), list(positions), axis=1)


def from_arrow(data: pa.Table, wanted: Collection[str] = ()) -> Table:
    """A pandas index would bring the order of the rows into the features, so it is left out unless it is `wanted`."""
    if len(set(data.column_names)) < data.num_columns:
        raise InputError(f"Each column needs a name of its own, but got {data.column_names}.")
    index = (data.schema.pandas_metadata or {}).get("index_columns", [])
    names = [name for name in data.column_names if name in wanted or name not in index]
    columns = {name: _from_arrow_column(data[name]) for name in names if not _UNNAMED_INDEX.fullmatch(name)}
    categorical = frozenset(name for name in columns if pa.types.is_dictionary(data[name].type))
    return Table(columns, np.arange(data.num_rows), categorical=categorical)


def narrow_type(values: Array) -> Array:
    """Objects that are all numbers, or all dates, take NumPy's own type. Text becomes objects, durations seconds."""
    if values.dtype.kind == "m":
        return np.asarray(values / np.timedelta64(1, "s"))
    if values.dtype.kind in "UT":
        return values.astype(object)
    if values.dtype.kind != "O":
        return values
    cells = values.tolist()
    types = set(map(type, cells))
    filled_types = types - {type(None)}
    if filled_types == {date}:
        return values.astype("datetime64[D]")
    if not filled_types or not all(kind is int or issubclass(kind, float | np.floating) for kind in filled_types):
        return values
    if any(type(cell) is int and abs(cell) >= MAX_EXACT_INTEGER for cell in cells):
        return values
    return values.astype(np.int64 if types == {int} else float)


def _from_dict(data: Mapping[Any, Any]) -> Table:
    """NumPy arrays are whole columns, as `sample` gives them. Any other values are the cells of one row."""
    if not data or not all(isinstance(column, np.ndarray) and column.ndim == 1 for column in data.values()):
        return _from_row(data)
    lengths = {len(column) for column in data.values()}
    if len(lengths) > 1:
        raise InputError(f"The columns of a dict must have one length, but have {sorted(lengths)}.")
    return Table.of({str(name): as_column(column) for name, column in data.items()})


def _from_row(row: Mapping[Any, Any]) -> Table:
    return Table({str(name): _from_cell(name, cell) for name, cell in row.items()}, np.arange(1))


def _from_cell(name: object, cell: Any) -> coded.TableColumn:
    """A column of one row. Arrow knows the dates and gaps of every library, but the usual cells are faster without."""
    if isinstance(cell, str):
        return np.array([cell], object)
    if isinstance(cell, float):
        return np.array([cell])
    if type(cell) is int:
        return narrow_type(np.array([cell], object))
    if np.ndim(cell) == 0 and not isinstance(cell, Mapping):
        with suppress(pa.ArrowException):
            return _from_arrow_column(pa.array([cell], from_pandas=True))
    raise InputError(
        f"A dict is one row, with one value for each column, but {name!r} has {cell!r:.80}. "
        "Pass several rows as a data frame."
    )


def _from_few_pandas_rows(frame: Any) -> Table | None:
    """What `_from_frame` gives, at the speed that serving needs. None if the columns lack plain, distinct names."""
    names = frame.columns.tolist()
    has_plain_names = all(isinstance(name, str) and not _UNNAMED_INDEX.fullmatch(name) for name in names)
    if not has_plain_names or not 0 < len(set(names)) == len(names):
        return None
    columns = {}
    categorical = set()
    for name, dtype, cells in zip(names, frame.dtypes.tolist(), frame.to_numpy(object).T, strict=True):
        if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
            columns[name] = cells.astype(dtype)
        elif all(isinstance(cell, str) for cell in cells.tolist()):
            columns[name] = cells
        else:
            columns[name] = as_column(frame[name])
        if isinstance(dtype, get_pandas().CategoricalDtype):
            categorical.add(name)
    return Table(columns, np.arange(len(frame)), categorical=frozenset(categorical))


def _from_array(data: Any) -> Table:
    # scikit-learn takes a second to import, which a file or a frame can do without.
    from sklearn.utils import check_array

    array = check_array(_fill_masked(data), accept_sparse="csc", dtype=None, ensure_all_finite=False)
    rows, width = array.shape
    if sparse.issparse(array) and rows <= part_rows(width):
        array = array.toarray()
    columns: Iterable[coded.TableColumn]
    columns = coded.sparse_columns(array) if sparse.issparse(array) else map(narrow_type, array.T)
    return Table({f"x{index}": column for index, column in enumerate(columns)}, np.arange(rows), named=False)


def _fill_masked(data: Any) -> Any:
    if not np.ma.is_masked(data):
        return data
    if data.dtype.kind == "f":
        return data.filled(np.nan)
    return np.where(data.mask, np.array(None), coded.as_objects(data.data))


def _from_frame(frame: nw.DataFrame[Any]) -> Table:
    schema = frame.schema
    named = any(isinstance(label, str) for label in schema)
    floats = _float_columns(frame, schema)
    columns: dict[str, coded.TableColumn] = {}
    categorical = set()
    for index, (label, dtype) in enumerate(schema.items()):
        name = str(label) if named else f"x{index}"
        if _UNNAMED_INDEX.fullmatch(name):
            continue
        columns[name] = floats[label] if label in floats else _from_frame_column(frame.get_column(label))
        if isinstance(dtype, nw.Categorical | nw.Enum):
            categorical.add(name)
    return Table(columns, np.arange(len(frame)), named=named, categorical=frozenset(categorical))


def _float_columns(frame: nw.DataFrame[Any], schema: Mapping[str, Any]) -> dict[str, Array]:
    """A short frame's columns of floats, copied in one call for each precision."""
    columns: dict[str, Array] = {}
    if len(frame) > _SHORT_FRAME_ROWS:
        return columns
    for precision in (nw.Float32, nw.Float64):
        positions = [position for position, dtype in enumerate(schema.values()) if isinstance(dtype, precision)]
        if len(positions) > _FEW_COLUMNS:
            chosen = frame[:, positions]
            block = chosen.to_numpy()
            if block.dtype.kind == "f":
                columns.update(zip(chosen.columns, block.T, strict=True))
    return columns


def _from_frame_column(series: nw.Series[Any]) -> coded.TableColumn:
    if len(series) > _SHORT_FRAME_ROWS and series.dtype in (nw.String, nw.Categorical, nw.Enum):
        # A column of objects may only begin with text.
        with suppress(pa.ArrowException, UnicodeError):
            return _from_arrow_column(series.to_arrow())
    return _from_series(series)


def _from_series(series: nw.Series[Any]) -> Array:
    values = series.to_numpy()
    if values.dtype.kind == "f" and not series.dtype.is_float() and _has_inexact_integers(values):
        values = np.fromiter(series.to_list(), object)
    if values.dtype.kind == "O":
        values = np.where(series.is_null().to_numpy(), np.array(None), values)
    return narrow_type(values)


def _from_arrow_column(column: pa.Array | pa.ChunkedArray) -> coded.TableColumn:
    if pa.types.is_dictionary(column.type):
        if _is_text(column.type.value_type):
            return coded.CodedText.from_arrow(column)
        column = column.cast(column.type.value_type)
    if pa.types.is_time(column.type):
        column = column.cast(pa.string())
    if _is_text(column.type):
        return coded.CodedText.from_arrow(column)
    values = column.to_numpy(zero_copy_only=False)
    if values.dtype.kind == "f" and pa.types.is_integer(column.type) and _has_inexact_integers(values):
        values = np.fromiter(column.to_pylist(), object)
    return narrow_type(values)


def _is_text(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.string(), pa.large_string())


def _has_inexact_integers(values: Array) -> bool:
    """A library gives whole numbers with a gap as floats, which would merge long identifiers."""
    return bool((np.abs(values) >= MAX_EXACT_INTEGER).any())
