"""What a `Backend` is given and gives back when it differentiates or records a function."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import attrs

from karush.core.arrays import Tensor

Pullback: TypeAlias = Callable[[Tensor, Tensor, Sequence[Tensor], Sequence[int]], Sequence[Tensor]]
"""A vector-Jacobian product: `pullback(result, cotangent, [*inputs, *constants], wanted)`.

It gives the cotangent of each input whose position is in `wanted`.
"""

NEEDS_VALUES = (
    "A node's methods run on whole batches, so they cannot branch on a tensor's value or hand it to Python, NumPy or "
    "another node. Use ops.where for a branch, and ops.stack to build a vector."
)
CANNOT_EXPORT = (
    "A node is solved by Python code, so it cannot be exported or traced into a program that runs without Python. "
    "Save the model's weights, or the whole model with torch.save or as a .keras file, and serve it from Python."
)


@attrs.frozen(eq=False)
class Program:
    """A function with all that it captured made explicit: `run(captured, *inputs)` gives its results in float64.

    `captured` is one differentiable vector. Programs with equal keys have interchangeable `run`s.
    """

    run: Callable[..., list[Tensor]]
    captured: Tensor
    key: Hashable
