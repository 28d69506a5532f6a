"""Several inputs for each row, such as token ids and a mask, packed side by side into one matrix.

So a dict or a tuple of inputs is checked, hashed, split and batched as any x is, and only the model sees its parts.
"""

import math
from collections.abc import Mapping
from typing import Any, Self

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import MAX_EXACT_INTEGER, Array, Tensor
from karush.core.errors import InputError
from karush.core.network import Inputs
from karush.toolkit.data.foreign import check_aligned, is_dict
from karush.toolkit.data.host import as_values
from karush.toolkit.data.lazy import Values, map_lazily


@attrs.frozen
class InputLayout:
    """Where each of a model's inputs lies in the packed matrix.

    Attributes:
        names: The keys of a dict in sorted order, or None for a tuple.
        shapes: Each input's shape for one row.
        dtypes: "bool", "int64", "float32" or "float64" for each input.

    Example:
        >>> import numpy as np
        >>> inputs = {"ids": np.array([[7, 8]]), "age": np.array([0.5])}
        >>> layout, packed = InputLayout.pack(inputs)
        >>> packed.tolist(), layout.unpack(packed)["ids"].tolist()
        ([[0.5, 7.0, 8.0]], [[7, 8]])
    """

    names: tuple[str, ...] | None
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]

    @staticmethod
    def applies_to(x: object) -> bool:
        """Whether `x` is several inputs. A tuple of rows is not: it holds no arrays, or more vectors than columns."""
        if is_dict(x):
            return True
        if not isinstance(x, tuple) or not x or not all(len(getattr(part, "shape", ())) for part in x):
            return False
        if any(len(part.shape) > 1 for part in x):
            return True
        # Vectors may be inputs or rows. A table is seldom wider than long, so the longer side is taken for the rows.
        vector_length = x[0].shape[0]
        return bool(len(x) < vector_length or vector_length == 1)

    @classmethod
    def pack(cls, x: Mapping[str, Any] | tuple[Any, ...]) -> tuple[Self, Values]:
        """The layout of some inputs, and their values as one matrix of the shape (n, total width)."""
        names = tuple(sorted(x)) if isinstance(x, Mapping) else None
        given = {f"x[{key!r}]": x[key] for key in (range(len(x)) if names is None else names)}  # type: ignore[index]
        check_aligned(**given)
        parts = {name: as_values(part) for name, part in given.items()}
        lengths = {name: part.shape[:1] for name, part in parts.items()}
        if len(set(lengths.values())) != 1 or () in lengths.values():
            shapes = {name: part.shape for name, part in parts.items()}
            raise InputError(f"Each input in x needs a row for each example, but their shapes are {shapes}.")
        dtypes = tuple(_stored_dtype(name, part) for name, part in parts.items())
        layout = cls(names, tuple(part.shape[1:] for part in parts.values()), dtypes)
        dtype = np.float32 if set(dtypes) <= {"bool", "float32"} else np.float64

        def side_by_side(*blocks: Array) -> Array:
            widths = map(math.prod, layout.shapes)
            matrices = [block.reshape(-1, width) for block, width in zip(blocks, widths, strict=True)]
            return np.hstack(matrices, dtype=dtype)

        return layout, map_lazily(side_by_side, *parts.values())

    def unpack(self, packed: Tensor) -> Inputs:
        """The inputs in a packed array or tensor, each in its own shape and dtype."""
        columns = ops.split(packed, [math.prod(shape) for shape in self.shapes], 1)
        parts = [
            ops.astype(ops.reshape(column, (-1, *shape)), dtype)
            for column, shape, dtype in zip(columns, self.shapes, self.dtypes, strict=True)
        ]
        return tuple(parts) if self.names is None else dict(zip(self.names, parts, strict=True))

    def describe(self) -> str:
        """The inputs' names and shapes, for an error message."""
        shapes = [("n", *shape) for shape in self.shapes]
        arranged = tuple(shapes) if self.names is None else dict(zip(self.names, shapes, strict=True))
        return str(arranged).replace("'n'", "n")


def _stored_dtype(name: str, part: Values) -> str:
    kind = part.dtype.kind
    if kind not in "biuf":
        raise InputError(f"{name} must hold numbers in rows of one shape, but has the dtype {part.dtype}.")
    if kind in "iu" and len(part) and max(int(part.max()), -int(part.min())) > MAX_EXACT_INTEGER:
        raise InputError(f"{name} has integers above 2^53, which cannot be held exactly. Number its values from 0.")
    if kind == "f":
        return "float32" if part.dtype.itemsize <= np.dtype(np.float32).itemsize else "float64"
    return "bool" if kind == "b" else "int64"
