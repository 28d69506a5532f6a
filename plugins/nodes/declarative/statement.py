"""Reads a `DeclarativeNode`'s methods afresh at each call, so that no change to what they capture goes unseen."""

import difflib
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import InputError
from karush.plugins.nodes.declarative.recorded import Recording
from karush.toolkit.nodes.batching import Batch

MAX_VARIABLES = 4096
_METHODS = ("objective", "equalities", "inequalities", "bounds", "start", "minimizer")


@attrs.frozen
class Layout:
    """How u, an array or a tuple of arrays, is laid out in one vector."""

    shapes: tuple[tuple[int, ...], ...]
    is_tuple: bool

    @classmethod
    def of(cls, u: Any) -> "Layout":
        parts = u if isinstance(u, tuple) else (u,)
        return cls(tuple(tuple(x.shape) if ops.is_tensor(x) else _shape(x) for x in parts), isinstance(u, tuple))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def parts(self, u: Any) -> Sequence[Any]:
        """A single array or number stands for each part of a tuple."""
        return u if self.is_tuple and isinstance(u, tuple | list) else [u] * len(self.shapes)

    def flatten(self, u: Any, like: Tensor, missing: float = 0.0) -> Tensor:
        parts = zip((_tensor(part, like, missing) for part in self.parts(u)), self.shapes, strict=True)
        return _vector([x if tuple(x.shape) == shape else ops.broadcast_to(x, shape) for x, shape in parts])

    def unflatten(self, vector: Tensor) -> Any:
        """The converse of `flatten`, on the last axis."""
        pieces = ops.split(vector, [math.prod(shape) for shape in self.shapes], -1) if self.is_tuple else [vector]
        parts = [
            x if len(shape) == 1 else ops.reshape(x, (*ops.shape(x)[:-1], *shape))
            for x, shape in zip(pieces, self.shapes, strict=True)
        ]
        return tuple(parts) if self.is_tuple else parts[0]

    def warm_start(self, start: Any, batch: Batch) -> Tensor:
        """A guess with or without batch axes, as a row for each sample."""
        parts = [ops.asarray(part, batch.like, "float64") for part in self.parts(start)]
        try:
            rows = [ops.broadcast_to(x, (*batch.shape, *shape)) for x, shape in zip(parts, self.shapes, strict=True)]
        except Exception as error:
            found = [tuple(part.shape) for part in parts]
            raise InputError(
                f"start must have the shapes {self.shapes} of u, with or without the batch axes, but has {found}."
            ) from error
        sizes = map(math.prod, self.shapes)
        return ops.concat(
            [ops.reshape(x, (math.prod(batch.shape), size)) for x, size in zip(rows, sizes, strict=True)], -1
        )


@attrs.frozen(eq=False)
class Statement:
    layout: Layout
    start: Recording
    """Gives the start and, if the node has any, the lower and upper bounds, as vectors."""
    captured_by_start: Tensor
    terms: Recording
    """Gives a vector of the objective, equalities, inequalities, lower bounds and upper bounds."""
    captured: Tensor
    constraints: int
    equalities: int

    @classmethod
    def of(cls, node: Any, batch: Batch) -> "Statement":
        _check_methods(node)
        reader = _Reader(node)
        # Any values serve, and these are zeros if the batch is empty.
        sample = [ops.sum(ops.astype(ops.stop_gradient(x[:1]), "float64"), 0) for x in batch.inputs]
        guess = None if hasattr(node, "start") else _guess_from_minimizer(node, sample)
        start = _record(batch, lambda *inputs: reader.start(inputs, guess), sample)
        terms = _record(batch, reader.terms, [*sample, reader.example(sample[0])])
        return cls(reader.layout, *start, *terms, reader.constraints, reader.equalities)


class _Reader:
    """Calls the node's methods, and notes the shapes of what they give."""

    def __init__(self, node: Any) -> None:
        self._node = node

    def start(self, inputs: Sequence[Tensor], guess: Any) -> list[Tensor]:
        start = self._call("start", *inputs) if guess is None else guess
        self.layout = Layout.of(start)
        if not 0 < self.layout.size <= MAX_VARIABLES:
            raise InputError(f"u must have from 1 to {MAX_VARIABLES} entries, but start gave {self.layout.shapes}.")
        bounds = zip(self._bounds(inputs), (-np.inf, np.inf), strict=True) if hasattr(self._node, "bounds") else ()
        self._start = self.layout.flatten(start, inputs[0])
        return [self._start, *(self.layout.flatten(bound, inputs[0], missing) for bound, missing in bounds)]

    def example(self, like: Tensor) -> Tensor:
        """A u for the methods to run on while they are recorded."""
        return self._start if isinstance(self._start, type(like)) else ops.zeros((self.layout.size,), like)

    def terms(self, *arguments: Tensor) -> list[Tensor]:
        *inputs, vector = arguments
        u = self.layout.unflatten(vector)
        objective = _tensor(self._call("objective", *inputs, u), vector)
        if math.prod(objective.shape) != 1:
            raise InputError(
                f"objective must give one number for a sample, but gave the shape {tuple(objective.shape)}."
            )
        equalities, inequalities = (_leaves(self._call(name, *inputs, u), vector) for name in _METHODS[1:3])
        for bound, sign in zip(self._bounds(inputs), (1, -1), strict=True):
            if bound is not None:
                limit = self.layout.flatten(bound, vector, -sign * np.inf)
                finite = ops.not_equal(limit, -sign * np.inf)
                inequalities.append(ops.where(finite, sign * (ops.where(finite, limit, 0.0) - vector), -1.0))
        terms = _vector([objective, *equalities, *inequalities])
        self.constraints, self.equalities = terms.shape[0] - 1, sum(math.prod(x.shape) for x in equalities)
        return [terms]

    def _bounds(self, inputs: Sequence[Tensor]) -> Sequence[Any]:
        bounds = self._call("bounds", *inputs)
        if bounds is not None and not (isinstance(bounds, tuple | list) and len(bounds) == 2):
            raise InputError(f"bounds must give the pair (lower, upper), but gave {bounds!r}.")
        if isinstance(bounds, list) and not self.layout.is_tuple and all(isinstance(each, tuple) for each in bounds):
            raise InputError(f"bounds must give the pair (lower, upper), not a pair for each variable: {bounds!r}.")
        return bounds or (None, None)

    def _call(self, name: str, *arguments: Any) -> Any:
        result = getattr(self._node, name)(*arguments) if hasattr(self._node, name) else None
        if result is None and name in ("start", "objective"):
            raise InputError(f"{name} returned None.")
        if isinstance(result, dict):
            raise InputError(f"{name} must give an array or a tuple of arrays, but gave a dict.")
        return result


def _record(batch: Batch, function: Callable[..., list[Tensor]], sample: Sequence[Tensor]) -> tuple[Recording, Tensor]:
    try:
        program = batch.backend.record(function, sample)
    except (TypeError, IndexError, RuntimeError) as error:
        if batch.integral:
            error.add_note(
                f"A node's methods get {batch.integral[0]!r} as floats. "
                "For an index write ops.astype(x, 'int64'), and for a mask x > 0."
            )
        raise
    return Recording(batch.backend, program.key, program.run), ops.expand_dims(program.captured, 0)


def _check_methods(node: Any) -> None:
    name = type(node).__name__
    for method in ("objective", "minimizer" if hasattr(node, "minimizer") else "start"):
        if not hasattr(node, method):
            raise InputError(
                f"{name} needs the method {method}. Write `def {method}(self, x{', u' * (method == 'objective')})`."
            )
    # A misspelt method would silently drop its constraints.
    for own in vars(type(node)):
        meant = _misspelling(own)
        if meant and not hasattr(node, meant) and callable(getattr(node, own)):
            raise InputError(f"{name} has a method {own!r} that is never called. Did you mean {meant!r}?")


@cache
def _misspelling(name: str) -> str | None:
    spellings = {"equality": "equalities", "inequality": "inequalities"}
    spellings |= {f"{short}_constraints": full for short, full in spellings.items()} | {each: each for each in _METHODS}
    close = [] if name.startswith("_") else difflib.get_close_matches(name, spellings, 1, 0.88)
    return spellings[close[0]] if close else None


def _guess_from_minimizer(node: Any, sample: Sequence[Tensor]) -> Any:
    """Zeros in the structure of the minimizer's answer."""
    stand_ins = [np.random.default_rng(0).uniform(0.5, 1.5, tuple(x.shape)) for x in sample]
    try:
        arrays = [np.nan_to_num(ops.to_numpy(x), nan=1.0) for x in sample]
    except (RuntimeError, AttributeError, NotImplementedError):  # In a trace or a transform there are no values.
        arrays = stand_ins
    layout = Layout.of(node.minimizer(*arrays))
    return layout.unflatten(np.zeros(layout.size))


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, list) and value:
        return (len(value), *_shape(value[0]))
    return tuple(value.shape) if ops.is_tensor(value) else np.shape(value)


def _tensor(value: Any, like: Tensor, missing: float = np.nan) -> Tensor:
    if isinstance(value, list | tuple) and value:
        return ops.stack([_tensor(item, like, missing) for item in value])
    return ops.asarray(missing if value is None else value, like)


def _leaves(value: Any, like: Tensor) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item, like)]
    if value is not None and ops.dtype(value) == "bool":
        raise InputError("A constraint must give numbers, not a comparison: for a <= b, return a - b.")
    return [] if value is None else [ops.asarray(value, like)]


def _vector(parts: Sequence[Tensor]) -> Tensor:
    if not any(len(x.shape) for x in parts):
        return ops.stack(parts)
    flat = [x if len(x.shape) == 1 else ops.reshape(x, (-1,)) for x in parts]
    return flat[0] if len(flat) == 1 else ops.concat(flat)
