"""Robust nonlinear least squares, an M-estimator, as a `DeclarativeNode` whose objective is given."""

from abc import abstractmethod
from typing import Any

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import InputError, check_positive
from karush.core.node_solver import NodeSolver
from karush.plugins.nodes.declarative.node import DeclarativeNode
from karush.plugins.nodes.gallery.robust.penalties import penalty_named


class RobustLeastSquares(DeclarativeNode):
    """argmin over u of the sum over points of weights[i] * penalty(|errors[i]| / scale).

    A subclass writes `errors` and `start` for one sample. It may add `weights`, and whatever else a `DeclarativeNode`
    takes, such as constraints. With a penalty that is not convex, the start must be near the answer.

    Args:
        penalty: As for `RobustPool`. The default is "quadratic", which is plain least squares.
        scale: The length of an error beyond which its point counts as an outlier. The default is 1.
        solver: A node solver or its name. The default retries failed samples with others.
        starts: How many starts to try. The first is `start(x)`, and the others are drawn around it.
        seed: The seed of those draws.
        on_failure: "raise" or "mask".

    Example:
        >>> import numpy as np
        >>> from karush import nodes, ops
        >>> class Decay(nodes.RobustLeastSquares):
        ...     input_ranks = (1, 1)
        ...     def errors(self, times, readings, rate):
        ...         return ops.exp(-rate * times) - readings
        ...     def start(self, times, readings):
        ...         return 1.0
        >>> times = np.arange(5.0)
        >>> readings = np.exp(-0.8 * times) + [0, 0, 0, 9, 0]
        >>> float(Decay("welsch", scale=0.2)(times, readings).round(6))
        0.8
    """

    penalty: str = "quadratic"
    scale: float = 1.0

    def __init__(
        self,
        penalty: str | None = None,
        scale: float | None = None,
        *,
        solver: str | NodeSolver | None = None,
        starts: int = 1,
        seed: int = 0,
        on_failure: str = "raise",
    ) -> None:
        super().__init__(solver=solver, starts=starts, seed=seed, on_failure=on_failure)
        self.penalty = self.penalty if penalty is None else penalty
        self.scale = self.scale if scale is None else scale
        penalty_named(self.penalty)
        check_positive("scale", self.scale)

    @abstractmethod
    def errors(self, *arguments: Any, **_: Any) -> Tensor:
        """`errors(*inputs, u)` gives a number for each point (points,), or a vector for each (points, n)."""

    def weights(self, *inputs: Any, **_: Any) -> Tensor:
        """`weights(*inputs)` gives one that is not negative for each point. By default they are all 1."""
        return 1.0

    def objective(self, *arguments: Tensor) -> Tensor:
        """The weighted sum of the penalties."""
        errors = self.errors(*arguments)
        if not ops.is_tensor(errors) or len(errors.shape) not in (1, 2):
            raise InputError(f"errors must give a tensor of the shape (points,) or (points, n), but gave {errors!r}.")
        # With the points on the last axis, the derivatives' loops are long ones.
        coordinates = ops.matrix_transpose(errors) if len(errors.shape) == 2 else errors[None]
        squares = ops.sum(ops.square(coordinates), 0) / float(self.scale) ** 2
        return ops.sum(ops.multiply(self.weights(*arguments[:-1]), penalty_named(self.penalty).value(squares)))
