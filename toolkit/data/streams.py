"""Reads a torch `DataLoader`, a `tf.data.Dataset` or any other iterable of batches into columns.

A stream is read once, into temporary files. So its order and batch size do not shape a fit, which can shuffle all
rows, count them exactly and resume at any step.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from karush.core import ops
from karush.core.arrays import Array
from karush.core.dispatch import backend_of
from karush.core.errors import InputError, check_choice
from karush.toolkit.data.foreign import is_frame, is_stream, named_columns
from karush.toolkit.data.host import to_array
from karush.toolkit.data.layout import InputLayout
from karush.toolkit.data.spool import Spool

Arguments: TypeAlias = Mapping[str, Any]
"""A call's arguments that have an entry for each row, by name. "groups" may hold named columns."""

ColumnPath: TypeAlias = tuple[str, ...]
"""An argument's name, followed by a column's own name if it is one of the groups."""

_INFINITE_CARDINALITY = -1
"""What a `tf.data.Dataset` that repeats for ever reports."""


def read_stream(packs_inputs: bool = False, /, **arguments: Any) -> dict[str, Any]:
    """The arguments as they are, unless `x` is a stream. Then each is what its batches hold, as a `Lazy`.

    A batch is x alone, a dict with some of the arguments' names, or a tuple of the first two and any groups.
    With `packs_inputs`, its x may be a dict or a tuple of inputs, and the result then has their "layout" too.
    """
    stream = arguments["x"]
    if not is_stream(stream):
        _refuse_lookalike(stream)
        return arguments
    _check_stream(stream)
    spools: dict[ColumnPath, Spool] = {}
    contents = _Contents((), None, [])
    backend = backend_of(stream)
    # Under a fixed seed, a loader that shuffles or augments does so in the same way each time.
    with backend.seeded(0) if backend else nullcontext():
        for batch_contents, columns in _read_batches(stream, list(arguments), packs_inputs):
            contents = batch_contents
            for path, values in columns.items():
                spools.setdefault(path, Spool(f"In the stream, {path[-1]}")).append(values)
    if not spools:
        raise InputError("The stream gave no rows. An iterator or a generator can be read only once.")
    found = arguments_from_spools(spools, contents.feature_names)
    if contents.layout is not None:
        found["layout"] = contents.layout
    for name, value in arguments.items():
        if name != "x" and value is not None and (name in found or not np.isscalar(value)):
            raise InputError(f"x is a stream, so {name} belongs in its batches alone, but got {name}={value!r:.100}.")
    return {**arguments, **found}


def arguments_from_spools(spools: Mapping[ColumnPath, Spool], feature_names: tuple[Any, ...]) -> dict[str, Any]:
    """The reverse of `flatten_arguments`, for columns that have been spooled."""
    arguments: dict[str, Any] = {}
    for path, spool in spools.items():
        if len(path) == 1:
            arguments[path[0]] = spool.column()
        else:
            arguments.setdefault(path[0], {})[path[1]] = spool.column()
    arguments["x"].columns = feature_names
    return arguments


def flatten_arguments(arguments: Arguments) -> dict[ColumnPath, Any]:
    """Every column among the arguments, by its path."""
    columns: dict[ColumnPath, Any] = {}
    for name, value in arguments.items():
        if name == "groups" and _has_named_columns(value):
            columns |= {(name, key): column for key, column in named_columns(value).items()}
        elif value is not None and not np.isscalar(value):
            columns[name,] = value
    return columns


def _has_named_columns(value: object) -> bool:
    return isinstance(value, Mapping) or is_frame(value)


def _refuse_lookalike(x: Any) -> None:
    """Refuse what a user may have meant as a stream, but cannot be read as one."""
    if hasattr(x, "shape"):
        return
    is_list_of_batches = isinstance(x, list) and x and isinstance(x[0], tuple) and x[0] and np.ndim(x[0][0]) > 1
    if callable(x) or backend_of(x) or is_list_of_batches:
        raise InputError(
            f"x must be an array or a stream of batches, but got a {type(x).__name__}. Put a torch Dataset in a "
            "DataLoader, call a generator function, and give a list of batches as iter(batches)."
        )


def _check_stream(stream: Any) -> None:
    cardinality = getattr(stream, "cardinality", None)
    if callable(cardinality):
        cardinality = cardinality()
    if cardinality == _INFINITE_CARDINALITY:
        raise InputError("The stream never ends. Leave out its repeat(): a fit repeats the rows by itself.")
    sampler = getattr(stream, "sampler", None)
    if getattr(sampler, "replacement", False):
        raise InputError("The loader draws rows with replacement, so its counts are not the data's. Use weights.")


class _Contents(NamedTuple):
    """What every batch of a stream must agree on."""

    feature_names: tuple[Any, ...]
    layout: InputLayout | None
    columns: list[str]

    def __str__(self) -> str:
        inputs = [] if self.layout is None else [self.layout.describe()]
        return str([*self.feature_names, *inputs, *self.columns])


def _read_batches(
    stream: Iterable[Any], names: Sequence[str], packs_inputs: bool
) -> Iterator[tuple[_Contents, dict[ColumnPath, Array]]]:
    first_contents = None
    for number, batch in enumerate(stream):
        arguments = _name_parts(batch, names)
        x = arguments["x"]
        layout = None
        if isinstance(x, Mapping | tuple) or (isinstance(x, list) and x and ops.is_tensor(x[0])):
            if not packs_inputs:
                raise InputError(f"In a batch, x must be one array, but got a {type(x).__name__}. Join its parts.")
            # A torch loader collates a tuple into a list.
            layout, packed = InputLayout.pack(x if isinstance(x, Mapping) else tuple(x))
            arguments = {**arguments, "x": packed}
        columns = {path: _dense_values(path[-1], value) for path, value in flatten_arguments(arguments).items()}
        shapes = {path[-1]: column.shape for path, column in columns.items()}
        lengths = {shape[:1] for shape in shapes.values()}
        if () in lengths or any(map(np.isscalar, arguments.values())):
            raise InputError(f"Give a stream of batches, and not of single rows: item {number} is {batch!r:.200}.")
        if len(lengths) > 1:
            raise InputError(f"The parts of batch {number} must have as many rows each, but have the shapes {shapes}.")
        feature_names = tuple(arguments["x"].columns) if is_frame(arguments["x"]) else ()
        contents = _Contents(feature_names, layout, sorted(path[-1] for path in columns))
        first_contents = first_contents or contents
        if contents != first_contents:
            raise InputError(f"Batch {number} holds {contents}, but the first held {first_contents}.")
        # A frame of flags and numbers gives objects, which a spool would keep in memory.
        if columns["x",].dtype.hasobject:
            with suppress(TypeError, ValueError):
                columns["x",] = columns["x",].astype(float)
        yield contents, columns


def _name_parts(batch: Any, names: Sequence[str]) -> Arguments:
    if isinstance(batch, tuple | list):
        # Without groups, a third part could be weights, as in Keras, or an offset.
        positional = names[:3] if "groups" in names else names[:2]
        if len(batch) > len(positional):
            raise InputError(
                f"A batch that is a tuple holds ({', '.join(positional)}), but got {len(batch)} parts. "
                f"For more, make it a dict with some of {', '.join(names)}."
            )
        parts: Arguments = dict(zip(positional, batch, strict=False))
    else:
        parts = batch if isinstance(batch, Mapping) else {"x": batch}
    for name, value in parts.items():
        check_choice("part of a batch", name, names)
        if name == "groups" and value is not None and not _has_named_columns(value):
            raise InputError("In a batch (x, y, groups), groups is a dict of named columns. For weights, use a dict.")
    if "x" not in parts:
        raise InputError(f"A batch needs the features as 'x', but has only {list(parts)}.")
    return parts


def _dense_values(name: str, value: Any) -> Array:
    not_dense = f"In a batch, {name} must be a dense array with rows of one shape, but got "
    if ops.is_tensor(value) and not hasattr(value, "numpy"):
        raise InputError(f"{not_dense}{value!r:.200}.")
    values = to_array(value)
    first_cell = values.flat[0] if values.size else None
    if isinstance(first_cell, np.ndarray | Mapping):
        raise InputError(f"{not_dense}{value!r:.200}.")
    # TensorFlow gives text as bytes.
    if isinstance(first_cell, bytes):
        return np.strings.decode(values.astype(bytes), "utf-8")
    return values
