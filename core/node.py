"""The `Node` interface: a differentiable map defined by an argmin."""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import Any

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.module import Module


class Status(IntEnum):
    """How a sample's solve ended. The first two are verified local minima."""

    OPTIMAL = 0
    DEGENERATE = 1
    NOT_FINITE = 2
    INFEASIBLE = 3
    UNBOUNDED = 4
    NOT_A_MINIMUM = 5
    NO_MULTIPLIERS = 6
    NOT_CONVERGED = 7


@attrs.frozen(eq=False)
class Solution:
    """A node's answer. Every field has the batch axes of the inputs, and `code` holds `Status` values."""

    value: Any
    ok: Tensor
    code: Tensor
    multipliers: Tensor
    residual: Tensor

    @property
    def status(self) -> Array:
        """The lower-case name of each sample's `Status`."""
        names: Array = np.array([status.name.lower() for status in Status])[ops.to_numpy(self.code)]
        return names


class Node(Module, ABC):
    @abstractmethod
    def solve(self, *inputs: Any) -> Solution:
        """The minimiser for each sample, with its status."""

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.solve(*inputs, **options).value
