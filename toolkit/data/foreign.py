"""Recognises other libraries' containers by their attributes, so that none of them has to be imported."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeGuard

from karush.core.errors import InputError, unknown
from karush.toolkit.data.lazy import Lazy


def is_sparse(x: object) -> bool:
    """Whether `x` is a SciPy sparse matrix or array."""
    return hasattr(x, "tocsr")


def is_dict(x: object) -> TypeGuard[Mapping[Any, Any]]:
    """Whether `x` is a mapping of names. SciPy's dictionary-of-keys matrix is a dict too, but is not one."""
    return isinstance(x, Mapping) and not is_sparse(x)


def is_frame(x: object) -> bool:
    """Whether `x` has named columns, as a pandas or Polars data frame has."""
    return hasattr(x, "columns") and not isinstance(x, Lazy)


def is_stream(x: object) -> bool:
    """Whether `x` is an iterable of batches: neither an array nor a list, a tuple or a dict."""
    return isinstance(x, Iterable) and not hasattr(x, "shape") and not isinstance(x, Sequence | Mapping)


def column_names(x: object) -> tuple[str, ...] | None:
    """The column names of a data frame, or of a `Lazy` that was made from one. None unless all are text."""
    columns = getattr(x, "columns", None)
    if columns is None or not all(isinstance(name, str) for name in columns):
        return None
    return tuple(columns)


def select_columns(frame: Any, names: Sequence[str]) -> Any:
    """These columns of a data frame, or of a `Lazy` that was made from one, in this order."""
    if isinstance(frame, Lazy):
        return frame[:, [frame.columns.index(name) for name in names]]
    return frame[list(names)]


def named_columns(groups: Any) -> Mapping[str, Any]:
    """A dict of columns, a data frame or None, as a dict of columns."""
    if groups is None:
        return {}
    if isinstance(groups, Mapping):
        return groups
    if not is_frame(groups):
        raise InputError(f"groups must be a dict of named columns or a data frame, but got {type(groups).__name__}.")
    return {name: groups[name] for name in groups.columns}


def group_column(groups: Mapping[str, Any], name: str) -> Any:
    """One of the `named_columns`, or an `InputError` that says how to pass it."""
    if name not in groups:
        raise InputError(f"{unknown('group column', name, groups)} Pass it as groups={{{name!r}: values}}.")
    return groups[name]


def take_rows(table: Any, rows: Any) -> Any:
    """The rows at some positions of an array, a sparse matrix or a data frame."""
    return table.iloc[rows] if hasattr(table, "iloc") else table[rows]


def check_aligned(**arguments: Any) -> None:
    """Refuse pandas objects that hold the same index in different orders.

    Rows are matched by position, so such a pair would silently join one row's features to another row's label.

    Args:
        **arguments: A call's per-row arguments by name. A dict stands for its columns.
    """
    indexes = {}
    for name, value in arguments.items():
        columns = value if is_dict(value) else {None: value}
        for key, column in columns.items():
            if hasattr(column, "iloc"):
                indexes[name if key is None else f"{name}[{key!r}]"] = column.index
    distinct: dict[str, Any] = {}
    for name, index in indexes.items():
        if any(index.equals(other) for other in distinct.values()):
            continue
        for other_name, other in distinct.items():
            if len(index) == len(other) and index.isin(other).all() and other.isin(index).all():
                raise InputError(
                    f"{name} has the same index as {other_name}, but in another order, and rows are matched by "
                    f"position. Put them in one order, as with .loc[{other_name}.index]. If they are in one order "
                    "already, drop the index with .to_numpy()."
                )
        distinct[name] = index
