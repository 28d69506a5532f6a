"""A torch `DataLoader`, a `tf.data.Dataset` or any other iterable of batches, as columns.

A stream is read once, into temporary files. So its order and batch size do not shape a fit, which can shuffle all
rows, count them exactly and resume at any step.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, TypeAlias

import numpy as np

from karush.core import ops
from karush.core.arrays import Array
from karush.core.dispatch import backend_of
from karush.core.errors import InputError, check_choice
from karush.plugins.training.lazy import Lazy, Values, is_large
from karush.plugins.training.spool import Spool, viewed

Arguments: TypeAlias = Mapping[str, Any]
"""A call's arguments that have an entry for each row, by name. "groups" may hold named columns."""

Path: TypeAlias = tuple[str, ...]

_ENDLESS = -1
"""The cardinality of a `tf.data.Dataset` that repeats for ever."""


def is_stream(x: object) -> bool:
    return isinstance(x, Iterable) and not hasattr(x, "shape") and not isinstance(x, Sequence | Mapping)


def spool(**arguments: Any) -> dict[str, Any]:
    """The arguments as they are, unless `x` is a stream. Then each is what its batches hold, as a `Lazy`.

    A batch is x alone, a tuple in the order of `arguments`, or a dict with some of their names.
    """
    if not is_stream(stream := arguments["x"]):
        return arguments
    if beside := [name for name, value in arguments.items() if name != "x" and not _is_shared(value)]:
        raise InputError(f"x is a stream, so {beside[0]} belongs in its batches, such as {{'x': x, {beside[0]!r}: …}}.")
    if hasattr(stream, "cardinality") and stream.cardinality() == _ENDLESS:
        raise InputError("The stream never ends. Leave out its repeat(): a fit repeats the rows by itself.")
    spools: dict[Path, Spool] = {}
    features: tuple[Any, ...] = ()
    # A loader that shuffles or augments then does so in the same way each time.
    with backend.seeded(0) if (backend := backend_of(stream)) else nullcontext():
        for features, block in _batches(stream, list(arguments)):  # noqa: B007
            for path, values in block.items():
                spools.setdefault(path, Spool(f"In the stream, {path[-1]}")).append(values)
    if not spools:
        raise InputError("The stream gave no rows. An iterator or a generator can be read only once.")
    return {**arguments, **spooled(spools, features)}


def spooled(spools: Mapping[Path, Spool], features: tuple[Any, ...]) -> dict[str, Any]:
    """The arguments that the spools hold. `features` names the columns of x."""
    columns = {path: each.column() for path, each in spools.items()}
    columns["x",].columns = features
    arguments: dict[str, Any] = defaultdict(dict)
    for (name, *key), column in columns.items():
        arguments[name] = {**arguments[name], key[0]: column} if key else column
    return dict(arguments)


def opened(x: Any) -> Values:
    """The values of a tensor, a data frame, a sparse matrix or a list: a `Lazy` if they are large, or else an array."""
    if not isinstance(x, Lazy | np.ndarray) and not hasattr(x, "tocsr"):
        x = host_array(x)
    return viewed(x) if x.shape and is_large(x) else host_array(x)


def host_array(data: Any) -> Array:
    """All values of a tensor, a data frame, a sparse matrix, a list or a `Lazy`."""
    if ops.is_tensor(data):
        return ops.to_numpy(data)
    # NumPy would turn a list of text and NaN into text alone.
    if isinstance(data, list | tuple) and any(isinstance(each, str) for each in data):
        return np.array(data, object)
    return np.asarray(data.toarray() if hasattr(data, "toarray") else data)


def plain(value: Any) -> str | int | float | bool | None:
    """The Python value that stands for `value`. Every kind of missing value becomes None."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return None if math.isnan(value) else int(value) if value.is_integer() else value
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value if type(value) in (str, int, bool) else str(value)


def flattened(arguments: Arguments) -> dict[Path, Any]:
    """Each column under its argument's name, followed by its own if it is one of the groups."""
    columns: dict[Path, Any] = {}
    for name, value in arguments.items():
        if name == "groups" and (isinstance(value, Mapping) or hasattr(value, "columns")):
            columns |= {(name, key): value[key] for key in (value if isinstance(value, Mapping) else value.columns)}
        elif not _is_shared(value):
            columns[name,] = value
    return columns


def _is_shared(value: object) -> bool:
    return value is None or np.isscalar(value)


def _batches(stream: Iterable[Any], names: Sequence[str]) -> Iterator[tuple[tuple[Any, ...], dict[Path, Array]]]:
    """Each batch's columns, after the names of its features if x is a data frame."""
    first = None
    for number, batch in enumerate(stream):
        named = _named(batch, names)
        columns = {path: _decoded(host_array(value)) for path, value in flattened(named).items()}
        shapes = {path[-1]: column.shape for path, column in columns.items()}
        lengths = {shape[:1] for shape in shapes.values()}
        if () in lengths or len(lengths) != 1 or any(map(np.isscalar, named.values())):
            raise InputError(
                f"Each part of a batch needs an entry for each of its rows, but batch {number} has the shapes "
                f"{shapes}. Give a stream of batches, and not of single rows."
            )
        features = tuple(getattr(named["x"], "columns", ()))
        held = [*features, *sorted(path[-1] for path in columns)]
        if held != (first := first or held):
            raise InputError(f"Batch {number} holds {held}, but the first held {first}.")
        # A frame of flags and numbers gives objects, which a spool would keep in memory.
        with suppress(TypeError, ValueError):
            columns["x",] = columns["x",].astype(float) if columns["x",].dtype.hasobject else columns["x",]
        yield features, columns


def _named(batch: Any, names: Sequence[str]) -> Arguments:
    if isinstance(batch, tuple | list) and len(batch) > len(names):
        raise InputError(f"A batch may hold ({', '.join(names)}), but has {len(batch)} parts.")
    named = dict(zip(names, batch, strict=False)) if isinstance(batch, tuple | list) else batch
    named = named if isinstance(named, Mapping) else {"x": batch}
    for name, value in named.items():
        check_choice("part of a batch", name, names)
        if isinstance(value, Mapping) and name != "groups":
            raise InputError(f"In a batch, {name} must be one array, but got a dict of {list(value)}.")
        if name == "groups" and value is not None and not isinstance(value, Mapping) and not hasattr(value, "columns"):
            raise InputError(f"A batch is ({', '.join(names)}), where groups is a dict of named columns.")
    if "x" not in named:
        raise InputError(f"A batch needs the features as 'x', but has only {list(named)}.")
    return named


def _decoded(values: Array) -> Array:
    """TensorFlow gives text as bytes."""
    is_bytes = values.dtype.kind in "OS" and values.size and isinstance(values.flat[0], bytes)
    return np.strings.decode(values.astype(bytes), "utf-8") if is_bytes else values
