"""Checks and records the methods of a `DeclarativeNode`.

They are read afresh at each call, so that no change to what they capture goes unseen.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import InputError
from karush.plugins.nodes.declarative.layout import Layout, Unknowns, as_tensor, as_vector
from karush.plugins.nodes.declarative.spelling import check_methods
from karush.toolkit.nodes import NodeBatch, Recording, example_inputs, record

if TYPE_CHECKING:
    from karush.plugins.nodes.declarative.node import DeclarativeNode

MAX_VARIABLES = 1_000_000
"""The products that give one sample's sparse derivatives then take gigabytes."""


@attrs.frozen(eq=False)
class Statement:
    """A node's problem, as recorded for one call."""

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
    def of(cls, node: "DeclarativeNode", batch: NodeBatch) -> Self:
        check_methods(node)
        sample = example_inputs(batch)
        reader = _MethodReader(node, sample)
        start, captured_by_start = record(batch, reader.start, sample)
        terms, captured = record(batch, reader.terms, [*sample, reader.example_point(sample[0])])
        return cls(reader.layout, start, captured_by_start, terms, captured, reader.constraints, reader.equalities)


class _MethodReader:
    """Calls the node's methods, and notes the shapes of what they give."""

    layout: Layout
    constraints: int
    equalities: int

    def __init__(self, node: "DeclarativeNode", sample: Sequence[Tensor]) -> None:
        self._node = node
        self._guess = None
        if node.start is None and node.minimizer is not None:
            self._guess = _zeros_like_answer(node.minimizer, sample)

    def start(self, *inputs: Tensor) -> list[Tensor]:
        start = _call("start", self._node.start, *inputs) if self._guess is None else self._guess
        self.layout = Layout.of(start)
        if not 0 < self.layout.size <= MAX_VARIABLES:
            raise InputError(f"u must have from 1 to {MAX_VARIABLES:,} entries, but start gave {self.layout.shapes}.")
        self._start = self.layout.flatten(start, inputs[0])
        if self._node.bounds is None:
            return [self._start]
        lower, upper = self._bounds(inputs)
        like = inputs[0]
        return [self._start, self.layout.flatten(lower, like, -np.inf), self.layout.flatten(upper, like, np.inf)]

    def example_point(self, like: Tensor) -> Tensor:
        """A u for the methods to run on while they are recorded.

        A backend that records by running them needs a point in their domain. One that records a graph has left a
        symbol for the start, and needs only its shape.
        """
        return self._start if isinstance(self._start, type(like)) else ops.zeros((self.layout.size,), like)

    def terms(self, *arguments: Tensor) -> list[Tensor]:
        *inputs, vector = arguments
        u = self.layout.unflatten(vector)
        objective = as_tensor(_call("objective", self._node.objective, *inputs, u), vector)
        if math.prod(objective.shape) != 1:
            shape = tuple(objective.shape)
            raise InputError(f"objective must give one number for a sample, but gave the shape {shape}.")
        equalities = _constraints(_call("equalities", self._node.equalities, *inputs, u), vector)
        inequalities = _constraints(_call("inequalities", self._node.inequalities, *inputs, u), vector)
        lower, upper = self._bounds(inputs)
        if lower is not None:
            inequalities.append(self._bound_rows(lower, vector, sign=1))
        if upper is not None:
            inequalities.append(self._bound_rows(upper, vector, sign=-1))
        terms = as_vector([objective, *equalities, *inequalities])
        self.constraints = terms.shape[0] - 1
        self.equalities = sum(math.prod(x.shape) for x in equalities)
        return [terms]

    def _bound_rows(self, bound: Unknowns, u: Tensor, sign: int) -> Tensor:
        """sign * (bound - u) <= 0. An infinite bound becomes -1 <= 0, which is never active."""
        no_limit = -sign * np.inf
        limit = self.layout.flatten(bound, u, no_limit)
        finite = ops.not_equal(limit, no_limit)
        return ops.where(finite, sign * (ops.where(finite, limit, 0.0) - u), -1.0)

    def _bounds(self, inputs: Sequence[Tensor]) -> Sequence[Unknowns | None]:
        bounds = _call("bounds", self._node.bounds, *inputs)
        if bounds is None:
            return None, None
        if not (isinstance(bounds, tuple | list) and len(bounds) == 2):
            raise InputError(f"bounds must give the pair (lower, upper), but gave {bounds!r}.")
        if isinstance(bounds, list) and not self.layout.is_tuple and all(isinstance(each, tuple) for each in bounds):
            raise InputError(f"bounds must give the pair (lower, upper), not a pair for each variable: {bounds!r}.")
        return bounds


def _call(name: str, method: Callable[..., Tensor] | None, *arguments: Unknowns) -> Tensor:
    if method is None:
        return None
    result = method(*arguments)
    # None from `bounds` means no bounds, as it does for either of them.
    if result is None and name != "bounds":
        advice = " For no constraints, return []." if name in ("equalities", "inequalities") else ""
        raise InputError(f"{name} returned None. Does it lack a `return`?{advice}")
    if isinstance(result, dict):
        raise InputError(f"{name} must give an array or a tuple of arrays, but gave a dict.")
    return result


def _constraints(value: Tensor, like: Tensor) -> list[Tensor]:
    """What `equalities` or `inequalities` gave, as a flat list of tensors."""
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _constraints(item, like)]
    if ops.dtype(value) == "bool":
        raise InputError("A constraint must give numbers, not a comparison: for a <= b, return a - b.")
    return [ops.asarray(value, like)]


def _zeros_like_answer(minimizer: Callable[..., Unknowns], sample: Sequence[Tensor]) -> Unknowns:
    try:
        arrays = [np.nan_to_num(ops.to_numpy(x), nan=1.0) for x in sample]
    except (RuntimeError, AttributeError, NotImplementedError):  # In a trace or a transform there are no values.
        arrays = [np.random.default_rng(0).uniform(0.5, 1.5, tuple(x.shape)) for x in sample]
    layout = Layout.of(minimizer(*arrays))
    return layout.unflatten(np.zeros(layout.size))
