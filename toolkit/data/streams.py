"""A torch `DataLoader`, a `tf.data.Dataset` or any other iterable of batches, as columns.

A stream is read once, into temporary files. So its order and batch size do not shape a fit, which can shuffle all
rows, count them exactly and resume at any step.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, TypeAlias

import numpy as np

from karush.core import ops
from karush.core.arrays import Array
from karush.core.dispatch import backend_of
from karush.core.errors import InputError, check_choice
from karush.toolkit.data.host import host_array
from karush.toolkit.data.spool import Spool

Arguments: TypeAlias = Mapping[str, Any]
"""A call's arguments that have an entry for each row, by name. "groups" may hold named columns."""

Path: TypeAlias = tuple[str, ...]

_ENDLESS = -1
"""The cardinality of a `tf.data.Dataset` that repeats for ever."""


def is_stream(x: object) -> bool:
    return isinstance(x, Iterable) and not hasattr(x, "shape") and not isinstance(x, Sequence | Mapping)


def spool(**arguments: Any) -> dict[str, Any]:
    """The arguments as they are, unless `x` is a stream. Then each is what its batches hold, as a `Lazy`.

    A batch is x alone, a dict with some of their names, or a tuple of the first two and any groups.
    """
    if not is_stream(stream := arguments["x"]):
        _refuse_lookalike(stream)
        return arguments
    _check_stream(stream)
    spools: dict[Path, Spool] = {}
    features: tuple[Any, ...] = ()
    # A loader that shuffles or augments then does so in the same way each time.
    with backend.seeded(0) if (backend := backend_of(stream)) else nullcontext():
        for features, block in _batches(stream, list(arguments)):  # noqa: B007
            for path, values in block.items():
                spools.setdefault(path, Spool(f"In the stream, {path[-1]}")).append(values)
    if not spools:
        raise InputError("The stream gave no rows. An iterator or a generator can be read only once.")
    found = spooled(spools, features)
    for name, value in arguments.items():
        if name != "x" and value is not None and (name in found or not np.isscalar(value)):
            raise InputError(f"x is a stream, so {name} belongs in its batches alone, but got {name}={value!r:.100}.")
    return {**arguments, **found}


def spooled(spools: Mapping[Path, Spool], features: tuple[Any, ...]) -> dict[str, Any]:
    """The arguments that the spools hold. `features` names the columns of x."""
    columns = {path: each.column() for path, each in spools.items()}
    columns["x",].columns = features
    arguments: dict[str, Any] = defaultdict(dict)
    for (name, *key), column in columns.items():
        arguments[name] = {**arguments[name], key[0]: column} if key else column
    return dict(arguments)


def flattened(arguments: Arguments) -> dict[Path, Any]:
    """Each column under its argument's name, followed by its own if it is one of the groups."""
    columns: dict[Path, Any] = {}
    for name, value in arguments.items():
        if name == "groups" and (isinstance(value, Mapping) or hasattr(value, "columns")):
            columns |= {(name, key): value[key] for key in (value if isinstance(value, Mapping) else value.columns)}
        elif value is not None and not np.isscalar(value):
            columns[name,] = value
    return columns


def _refuse_lookalike(x: Any) -> None:
    if hasattr(x, "shape"):
        return
    is_of_batches = isinstance(x, list) and x and isinstance(x[0], tuple) and x[0] and np.ndim(x[0][0]) > 1
    if callable(x) or backend_of(x) or is_of_batches:
        raise InputError(
            f"x must be an array or a stream of batches, but got a {type(x).__name__}. Put a torch Dataset in a "
            "DataLoader, call a generator function, and give a list of batches as iter(batches)."
        )


def _check_stream(stream: Any) -> None:
    cardinality = getattr(stream, "cardinality", None)
    if (cardinality() if callable(cardinality) else cardinality) == _ENDLESS:
        raise InputError("The stream never ends. Leave out its repeat(): a fit repeats the rows by itself.")
    if getattr(getattr(stream, "sampler", None), "replacement", False):
        raise InputError("The loader draws rows with replacement, so its counts are not the data's. Use weights.")


def _batches(stream: Iterable[Any], names: Sequence[str]) -> Iterator[tuple[tuple[Any, ...], dict[Path, Array]]]:
    """Each batch's columns, after the names of its features if x is a data frame."""
    first = None
    for number, batch in enumerate(stream):
        named = _named(batch, names)
        columns = {path: _values(path[-1], value) for path, value in flattened(named).items()}
        shapes = {path[-1]: column.shape for path, column in columns.items()}
        lengths = {shape[:1] for shape in shapes.values()}
        if () in lengths or any(map(np.isscalar, named.values())):
            raise InputError(f"Give a stream of batches, and not of single rows: item {number} is {batch!r:.200}.")
        if len(lengths) > 1:
            raise InputError(f"The parts of batch {number} must have as many rows each, but have the shapes {shapes}.")
        features = tuple(getattr(named["x"], "columns", ()))
        held = [*features, *sorted(path[-1] for path in columns)]
        if held != (first := first or held):
            raise InputError(f"Batch {number} holds {held}, but the first held {first}.")
        # A frame of flags and numbers gives objects, which a spool would keep in memory.
        with suppress(TypeError, ValueError):
            columns["x",] = columns["x",].astype(float) if columns["x",].dtype.hasobject else columns["x",]
        yield features, columns


def _named(batch: Any, names: Sequence[str]) -> Arguments:
    # A third part could be weights, as in Keras, or an offset.
    ordered = names[: 3 if "groups" in names else 2]
    if isinstance(batch, tuple | list) and len(batch) > len(ordered):
        raise InputError(
            f"A batch that is a tuple holds ({', '.join(ordered)}), but got {len(batch)} parts. "
            f"For more, make it a dict with some of {', '.join(names)}."
        )
    named = dict(zip(names, batch, strict=False)) if isinstance(batch, tuple | list) else batch
    named = named if isinstance(named, Mapping) else {"x": batch}
    for name, value in named.items():
        check_choice("part of a batch", name, names)
        if name == "x" and isinstance(value, Mapping | tuple):
            raise InputError(f"In a batch, x must be one array, but got a {type(value).__name__}. Join its parts.")
        if name == "groups" and value is not None and not isinstance(value, Mapping) and not hasattr(value, "columns"):
            raise InputError("In a batch (x, y, groups), groups is a dict of named columns. For weights, use a dict.")
    if "x" not in named:
        raise InputError(f"A batch needs the features as 'x', but has only {list(named)}.")
    return named


def _values(name: str, value: Any) -> Array:
    values = None if ops.is_tensor(value) and not hasattr(value, "numpy") else host_array(value)
    first = values.flat[0] if values is not None and values.size else None
    if values is None or isinstance(first, np.ndarray | Mapping):
        raise InputError(f"In a batch, {name} must be a dense array with rows of one shape, but got {value!r:.200}.")
    # TensorFlow gives text as bytes.
    return np.strings.decode(values.astype(bytes), "utf-8") if isinstance(first, bytes) else values
