"""Bijectors that move each column by a monotone map, whose parameters come from other columns and the context."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from numbers import Real
from typing import cast

import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import InputError, check_count
from karush.core.flow import Flow
from karush.plugins.flows.bijectors import affine
from karush.plugins.flows.bijectors.conditioner import Conditioner, Factory, make_conditioner
from karush.plugins.flows.bijectors.spline import spline
from karush.plugins.flows.kernels.fused import Step
from karush.toolkit.data.inputs import table


class Bijector(Flow):
    """A flow that writes both directions as one method on columns, of shape (features, n)."""

    def __init__(self, features: int) -> None:
        check_count("features", features)
        self.features = features

    @abstractmethod
    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        """The new columns, and the log-determinant for each row."""

    def to_latent(self, x: Tensor, context: Tensor = None) -> tuple[Tensor, Tensor]:
        return self._map_rows(x, context, inverse=False)

    def from_latent(self, z: Tensor, context: Tensor = None) -> tuple[Tensor, Tensor]:
        return self._map_rows(z, context, inverse=True)

    def _map_rows(self, x: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        x = table(x, self.features, finite=False)
        columns, log_det = self.map_columns(ops.matrix_transpose(x), context, inverse)
        return ops.matrix_transpose(columns), log_det


def map_columns(flow: Flow, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    """`Bijector.map_columns` for any flow."""
    if isinstance(flow, Bijector):
        return flow.map_columns(columns, context, inverse)
    rows, log_det = (flow.from_latent if inverse else flow.to_latent)(ops.matrix_transpose(columns), context)
    return ops.matrix_transpose(rows), log_det


class _Conditioned(Bijector):
    """Splines, unless a subclass changes `_parameters_each` and `_move`."""

    network: Callable[[Tensor], Tensor]

    def __init__(self, features: int, context: int, hidden: Sequence[int], bins: int) -> None:
        super().__init__(features)
        check_count("context", context, least=0)
        check_count("bins", bins, least=2)
        self.context, self.hidden, self.bins = context, tuple(hidden), bins

    @property
    def _parameters_each(self) -> int:
        return 3 * self.bins - 1

    def _move(self, columns: Tensor, given: Tensor, weights: Sequence[Tensor], inverse: bool) -> tuple[Tensor, Tensor]:
        moved, log_det = spline(columns, given, *weights, inverse=inverse)
        return moved, log_det

    def context_columns(self, context: Tensor, columns: Tensor) -> Tensor:
        """The context that goes with these columns, in their layout and dtype. It has no rows if none is read."""
        if not self.context:
            return ops.zeros((0, ops.shape(columns)[1]), columns)
        if context is None:
            raise InputError(f"This flow needs a context of the shape (rows, {self.context}).")
        return ops.matrix_transpose(ops.asarray(table(context, self.context, name="context", finite=False), columns))

    def _conditioner(self, columns: Tensor, context: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """The input and the weights of a network whose output is (parameters for each column x columns, n).

        A conditioner of the user's own is run here, which leaves a network with no layers.
        """
        columns = ops.concat([columns, self.context_columns(context, columns)]) if self.context else columns
        if type(self.network) is Conditioner:
            return columns, self.network.weights(columns)
        return ops.asarray(ops.matrix_transpose(self.network(ops.matrix_transpose(columns))), columns), ()


class SplineCoupling(_Conditioned):
    """Keeps some columns, and moves the others by splines that depend on them. Both directions take one pass.

    `mask` is true for each column to keep. Without it, the first `split` are kept: a count, or a share.
    """

    def __init__(
        self,
        features: int,
        *,
        context: int = 0,
        hidden: Sequence[int] = (64, 64),
        bins: int = 8,
        mask: Sequence[bool] | None = None,
        split: float = 0.5,
        conditioner: Factory = None,
    ) -> None:
        super().__init__(features, context, hidden, bins)
        self.mask, self.split, self.conditioner = _mask(features, mask, split), split, conditioner
        self._kept = sum(self.mask)
        order = np.argsort(np.logical_not(self.mask), kind="stable")
        self._order = None if all(self.mask[: self._kept]) else order
        outputs = (features - self._kept) * self._parameters_each
        self.network = make_conditioner(conditioner, self._kept + context, outputs, hidden)

    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        columns = columns if self._order is None else ops.take(columns, self._order)
        kept, moving = ops.split(columns, (self._kept, self.features - self._kept))
        moved, log_det = self._move(moving, *self._conditioner(kept, context), inverse)
        columns = ops.concat([kept, moved])
        return columns if self._order is None else ops.take(columns, np.argsort(self._order)), log_det

    @property
    def is_step(self) -> bool:
        """Whether a `Step` does all that this layer does."""
        return (
            type(self) in (SplineCoupling, AffineCoupling) and type(self.network) is Conditioner and self._order is None
        )

    def as_step(self, like: Tensor) -> tuple[Step, list[Tensor]]:
        weights = cast(Conditioner, self.network).weights(like)
        return Step(self._kept, len(weights), type(self) is AffineCoupling), weights


class AffineCoupling(SplineCoupling):
    """A coupling with z = scale x + shift, from Dinh, Sohl-Dickstein and Bengio, "Real NVP" (2017)."""

    _parameters_each = 2

    def __init__(
        self,
        features: int,
        *,
        context: int = 0,
        hidden: Sequence[int] = (64, 64),
        mask: Sequence[bool] | None = None,
        split: float = 0.5,
        conditioner: Factory = None,
    ) -> None:
        super().__init__(features, context=context, hidden=hidden, mask=mask, split=split, conditioner=conditioner)

    def _move(self, columns: Tensor, given: Tensor, weights: Sequence[Tensor], inverse: bool) -> tuple[Tensor, Tensor]:
        return affine.formula(columns, given, *weights, inverse=inverse)


class AutoregressiveSpline(_Conditioned):
    """Moves each column by a spline that depends on those before it. The inverse takes a pass for each column."""

    def __init__(self, features: int, *, context: int = 0, hidden: Sequence[int] = (64, 64), bins: int = 8) -> None:
        super().__init__(features, context, hidden, bins)
        ranks = np.r_[np.arange(features), np.full(context, -1)], np.tile(np.arange(features), self._parameters_each)
        self.network = Conditioner(features + context, len(ranks[1]), hidden, ranks)

    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        moved = columns
        for _ in range(self.features if inverse else 1):
            moved, log_det = self._move(columns, *self._conditioner(moved, context), inverse)
        return moved, log_det


class ElementwiseSpline(_Conditioned):
    """Moves each column by a spline of its own, which depends on the context alone."""

    def __init__(
        self,
        features: int,
        *,
        context: int = 0,
        hidden: Sequence[int] = (64, 64),
        bins: int = 8,
        conditioner: Factory = None,
    ) -> None:
        super().__init__(features, context, hidden, bins)
        self.conditioner = conditioner
        self.network = make_conditioner(conditioner, context, features * self._parameters_each, hidden)

    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        return self._move(columns, *self._conditioner(columns[:0], context), inverse)


def _mask(features: int, mask: Sequence[bool] | None, split: float) -> tuple[bool, ...]:
    if mask is None:
        if not isinstance(split, Real) or not 0 <= split < max(features, 1) or (split >= 1 and split % 1):
            raise InputError(f"split must be a share below 1 or a count below {features}, but got {split!r}.")
        kept = split if split >= 1 else int(split * features)
        return tuple(column < kept for column in range(features))
    if np.shape(mask) != (features,) or not np.isin(mask, (0, 1)).all() or all(mask):
        raise InputError(f"mask must have {features} booleans, at least one of them false, but got {mask!r}.")
    return tuple(map(bool, mask))
