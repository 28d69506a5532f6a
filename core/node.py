"""The `Node` interface: a differentiable map defined by an argmin or a root, with a status for each sample."""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import Any

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.module import Module


class Status(IntEnum):
    """How a sample's solve ended. `ok` says whether it has a verified answer.

    Example:
        >>> from karush.nodes import Status
        >>> Status.DEGENERATE.ok, Status.INFEASIBLE.ok
        (True, False)
    """

    OPTIMAL = 0
    """Verified, with a derivative."""
    DEGENERATE = 1
    """Verified, but on a kink or not unique. The derivative is one-sided or of least norm."""
    NOT_FINITE = 2
    """The input, or the problem at its start, holds NaN or infinity."""
    INFEASIBLE = 3
    """No point was found that meets the constraints."""
    UNBOUNDED = 4
    """The objective has no lower bound."""
    NOT_A_MINIMUM = 5
    """The point is stationary, but a maximum, a saddle or a plateau."""
    NO_MULTIPLIERS = 6
    """No Lagrange multipliers exist at the point, so it has no derivative."""
    NOT_CONVERGED = 7
    """The solver stopped short of an answer."""
    LOCAL_MINIMUM = 8
    """A verified local minimum of a QP that is not convex. A lower one may exist."""
    LEAST_VIOLATION = 9
    """The `QP` is infeasible and, as was asked for, this is the verified answer of the closest feasible one."""

    @property
    def ok(self) -> bool:
        """Whether the answer is verified."""
        return self in (Status.OPTIMAL, Status.DEGENERATE, Status.LOCAL_MINIMUM, Status.LEAST_VIOLATION)


_IS_OK = np.array([status.ok for status in Status])
_NAMES = np.array([status.name.lower() for status in Status])


def is_ok(codes: Tensor) -> Tensor:
    """`Status.ok` for each of a NumPy array of status codes, or of a vector of them in a tensor."""
    if isinstance(codes, np.ndarray):
        return _IS_OK[codes]
    return ops.take(ops.asarray(_IS_OK, codes, "bool"), codes)


@attrs.frozen(eq=False)
class Solution:
    """A node's answer. Every field begins with the batch axes of the inputs.

    Attributes:
        value: The answer, which is an array or a tuple of arrays. It is differentiable.
        ok: Whether each sample's answer is verified.
        code: Each sample's `Status`, as an integer.
        multipliers: The Lagrange multipliers, of the shape (*batch, constraints). They are differentiable.
        residual: How far each answer is from its optimality conditions, relative to the size of their terms.
        objective: The objective at each answer, which is differentiable, or None for a node that does not give it.

    Example:
        >>> from karush import nodes
        >>> solution = nodes.Sparsemax(on_failure="mask").solve([[0.75, 0.25], [float("nan"), 0.0]])
        >>> solution.status.tolist()
        ['optimal', 'not_finite']
    """

    value: Any
    ok: Tensor
    code: Tensor
    multipliers: Tensor
    residual: Tensor
    objective: Tensor | None = None

    @property
    def status(self) -> Array:
        """The lower-case name of each sample's `Status`."""
        try:
            codes = ops.to_numpy(self.code)
        except (AttributeError, NotImplementedError, RuntimeError) as error:
            raise InputError(
                "status needs values, which a trace such as tf.function does not have. Use `ok`, or `code`, which "
                "holds nodes.Status values."
            ) from error
        names: Array = _NAMES[codes]
        return names


class Node(Module, ABC):
    """A layer whose output solves a problem that its inputs pose.

    Karush asks four things of a node, which `karush.testing.check_node` tests:

    - Inputs may have leading batch axes, and each sample's answer depends on that sample alone.
    - NumPy in gives NumPy out. Tensors give differentiable tensors of their dtype.
    - A sample is `ok` only if its answer is verified.
    - A failed sample raises `SolveError`, or under `on_failure="mask"` gives zeros and adds no gradient.

    `DeclarativeNode`, `ClosedFormNode`, `Root` and `FixedPoint` keep these promises for their subclasses.

    Example:
        >>> import numpy as np
        >>> from karush import nodes
        >>> solution = nodes.Simplex().solve(np.array([[0.5, 1.0]]))
        >>> solution.value.tolist(), solution.status.tolist()
        ([[0.25, 0.75]], ['optimal'])
    """

    on_failure: str = "raise"
    """What a failed sample does: "raise" or "mask"."""

    @abstractmethod
    def solve(self, *inputs: Any) -> Solution:
        """The answer for each sample, with its status."""

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """The value of `solve`."""
        return self.solve(*inputs, **options).value
