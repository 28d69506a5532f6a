"""The kind `surrogate`: a differentiable stand-in for the 0-1 loss, which a model descends in its place."""

from abc import ABC, abstractmethod

from karush.core.arrays import Tensor


class Surrogate(ABC):
    """A penalty p(lead), where `lead` is how far a score is on the side of the costlier decision.

    p is finite, never negative, never falls as the lead grows, and is above 0 at 0. So p(lead) / p(0) is an upper
    bound on the 0-1 loss 1[lead > 0]. Write it against `ops`, as it gets tensors and NumPy arrays. Its `repr` must
    show its settings and nothing else, because a checkpoint knows its fit by that. A frozen dataclass does so.

    Example:
        >>> from dataclasses import dataclass
        >>> import numpy as np
        >>> from karush import ops
        >>> @dataclass(frozen=True)
        ... class SquaredHinge(Surrogate):
        ...     def __call__(self, lead):
        ...         return ops.relu(lead + 1) ** 2
        >>> SquaredHinge()(np.array([-2.0, 0.0, 1.0])).tolist()
        [0.0, 1.0, 4.0]
    """

    @abstractmethod
    def __call__(self, lead: Tensor) -> Tensor:
        """The penalty for each entry, in the shape and dtype of `lead`, which may have any number of axes."""

    def slope(self, lead: Tensor) -> Tensor | None:
        """The penalty's derivative for each entry, or None to leave it to automatic differentiation.

        A formula makes the training steps of a binary classifier cheaper.
        """
        return None
