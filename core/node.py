"""The `Node` interface: a differentiable map defined by an argmin."""

from abc import ABC, abstractmethod
from typing import Any

import attrs

from karush.core.arrays import Tensor
from karush.core.module import Module


@attrs.frozen(eq=False)
class Solution:
    """A node's answer. Every field has the batch axes of the inputs."""

    value: Any
    ok: Tensor
    status: Any
    multipliers: Any
    residual: Tensor


class Node(Module, ABC):
    @abstractmethod
    def solve(self, *inputs: Tensor) -> Solution:
        """The minimiser for each sample, with its status."""

    def __call__(self, *inputs: Tensor) -> Any:
        return self.solve(*inputs).value
