"""Packs a user's unknowns, which are an array or a tuple of arrays, into the one vector that solvers work on."""

import math
from collections.abc import Sequence
from typing import Self, TypeAlias

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import InputError
from karush.toolkit.nodes import NodeBatch, Shape, as_array

Unknowns: TypeAlias = Tensor | tuple[Tensor, ...]
"""In what a user gives, each array may also be a number or a nested list."""


@attrs.frozen
class Layout:
    """The shape of each part of u, and whether u is a tuple."""

    shapes: tuple[Shape, ...]
    is_tuple: bool

    @classmethod
    def of(cls, u: Unknowns) -> Self:
        is_tuple = isinstance(u, tuple)
        return cls(tuple(map(_shape, u if is_tuple else [u])), is_tuple)

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def parts(self, u: Unknowns) -> Sequence[Tensor]:
        """A single array or number stands for each part of a tuple."""
        return u if self.is_tuple and isinstance(u, tuple | list) else [u] * len(self.shapes)

    def flatten(self, u: Unknowns, like: Tensor, missing: float = 0.0) -> Tensor:
        """One sample's u as a vector. Each part broadcasts to its shape, and None stands for `missing`."""
        parts = []
        for part, shape in zip(self.parts(u), self.shapes, strict=True):
            tensor = as_tensor(part, like, missing)
            parts.append(tensor if tuple(tensor.shape) == shape else ops.broadcast_to(tensor, shape))
        return as_vector(parts)

    def unflatten(self, vector: Tensor) -> Unknowns:
        """The converse of `flatten`, on the last axis."""
        flat_parts = ops.split(vector, self.sizes, -1) if self.is_tuple else [vector]
        parts = [
            x if len(shape) == 1 else ops.reshape(x, (*ops.shape(x)[:-1], *shape))
            for x, shape in zip(flat_parts, self.shapes, strict=True)
        ]
        return tuple(parts) if self.is_tuple else parts[0]

    def warm_start(self, start: Unknowns, batch: NodeBatch) -> Tensor:
        """A guess with or without batch axes, as a row for each sample."""
        parts = [ops.asarray(as_array("start", part), batch.like, "float64") for part in self.parts(start)]
        try:
            parts = [ops.broadcast_to(x, (*batch.shape, *shape)) for x, shape in zip(parts, self.shapes, strict=True)]
        except Exception as error:  # Each framework has an error of its own for this.
            found = [tuple(part.shape) for part in parts]
            raise InputError(
                f"start must have the shapes {self.shapes} of u, with or without the batch axes, but has {found}."
            ) from error
        samples = math.prod(batch.shape)
        return ops.concat([ops.reshape(x, (samples, size)) for x, size in zip(parts, self.sizes, strict=True)], -1)


def as_tensor(value: Tensor, like: Tensor, missing: float = np.nan) -> Tensor:
    """A number, an array or a nested list of tensors as one tensor. None stands for `missing`."""
    if isinstance(value, list | tuple) and value:
        return ops.stack([as_tensor(item, like, missing) for item in value])
    return ops.asarray(missing if value is None else value, like)


def as_vector(parts: Sequence[Tensor]) -> Tensor:
    """The entries of all parts. It takes as few operations as it can, since a solve replays them many times."""
    if not any(len(x.shape) for x in parts):
        return ops.stack(parts)
    flat = [x if len(x.shape) == 1 else ops.reshape(x, (-1,)) for x in parts]
    return flat[0] if len(flat) == 1 else ops.concat(flat)


def _shape(value: Tensor) -> Shape:
    if isinstance(value, list) and value:
        return (len(value), *_shape(value[0]))
    return tuple(value.shape) if ops.is_tensor(value) else np.shape(value)
