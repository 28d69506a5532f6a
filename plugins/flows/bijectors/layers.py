"""Coupling, autoregressive and elementwise layers.

Each moves a column by a monotone map, whose parameters a network, the conditioner, computes from other columns and the
context. The Jacobian is then triangular, and its log-determinant is the sum of the maps' log-slopes. For a survey, see
Papamakarios, Nalisnick, Rezende, Mohamed and Lakshminarayanan, "Normalizing flows for probabilistic modeling and
inference" (2021).
"""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import cast

import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import InputError, check_count
from karush.core.module import check_layer
from karush.plugins.flows.bijectors import affine, spline
from karush.plugins.flows.bijectors.base import Bijector
from karush.plugins.flows.bijectors.conditioner import Conditioner, ConditionerFactory, make_conditioner
from karush.plugins.flows.kernels.fused import FusedLayer, LayerKind
from karush.toolkit.data import as_matrix


def move_columns(
    kind: LayerKind, columns: Tensor, given: Tensor, weights: Sequence[Tensor], inverse: bool
) -> tuple[Tensor, Tensor]:
    """Spline or affine maps of `columns`, whose parameters a conditioner with these `weights` makes of `given`."""
    transform = affine.formula if kind is LayerKind.AFFINE else spline.spline
    moved, log_det = transform(columns, given, *weights, inverse=inverse)
    return moved, log_det


class _ConditionedLayer(Bijector):
    """What the layers with a conditioner share."""

    network: Callable[[Tensor], Tensor]
    _kind = LayerKind.SPLINE

    def __init__(self, features: int, context: int, hidden: Sequence[int], bins: int) -> None:
        super().__init__(features)
        check_count("context", context, least=0)
        check_count("bins", bins, least=2)
        self.context = context
        self.hidden = tuple(hidden)
        self.bins = bins

    @property
    def _parameters_per_column(self) -> int:
        return 2 if self._kind is LayerKind.AFFINE else 3 * self.bins - 1

    def context_columns(self, context: Tensor, columns: Tensor) -> Tensor:
        """The context that goes with these columns, in their layout and dtype: (self.context, n)."""
        if not self.context:
            return ops.zeros((0, ops.shape(columns)[1]), columns)
        if context is None:
            raise InputError(f"This flow needs a context of the shape (rows, {self.context}).")
        context = as_matrix(context, self.context, name="context", finite=False)
        return ops.matrix_transpose(ops.asarray(context, columns))

    def _move(self, columns: Tensor, given: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        """Move `columns` by maps that depend on the columns `given` and on the context."""
        if self.context:
            given = ops.concat([given, self.context_columns(context, given)])
        if isinstance(self.network, Conditioner):
            return move_columns(self._kind, columns, given, self.network.weights(given), inverse)
        # A network of the user's own runs here, and leaves the kernel a conditioner with no layers.
        parameters = ops.matrix_transpose(self.network(ops.matrix_transpose(given)))
        return move_columns(self._kind, columns, ops.asarray(parameters, given), (), inverse)


class SplineCoupling(_ConditionedLayer):
    """Keeps some columns, and moves the others by splines: z_b = spline(x_b; network(x_a, context)).

    From Durkan, Bekasov, Murray and Papamakarios, "Neural spline flows" (2019). Both directions take one pass. It
    starts as the identity.

    Args:
        features: The number of columns.
        context: The width of the context.
        hidden: The widths of the conditioner's hidden layers.
        bins: The bins of each spline, which acts on [-4, 4].
        mask: For each column, whether it is kept.
        split: Without a mask, how many of the first columns are kept, or what share of them.
        conditioner: A registered model's name, or a function of `inputs`, `outputs` and `hidden`.

    Example:
        >>> import numpy as np
        >>> from karush import flows
        >>> layer = flows.SplineCoupling(3, mask=[True, False, True]).on_host()
        >>> z, log_det = layer.to_latent(np.ones((5, 3)))
        >>> z.shape, log_det.shape
        ((5, 3), (5,))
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
        conditioner: ConditionerFactory = None,
    ) -> None:
        super().__init__(features, context, hidden, bins)
        self.mask = _split_mask(features, split) if mask is None else _check_mask(features, mask)
        self.split = split
        self.conditioner = conditioner
        self._kept = sum(self.mask)
        kept_come_first = all(self.mask[: self._kept])
        self._order = None if kept_come_first else np.argsort(np.logical_not(self.mask), kind="stable")
        outputs = (features - self._kept) * self._parameters_per_column
        self.network = make_conditioner(conditioner, self._kept + context, outputs, hidden)

    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        if self._order is not None:
            columns = ops.take(columns, self._order)
        kept, moving = ops.split(columns, (self._kept, self.features - self._kept))
        moved, log_det = self._move(moving, kept, context, inverse)
        columns = ops.concat([kept, moved])
        if self._order is not None:
            columns = ops.take(columns, np.argsort(self._order))
        return columns, log_det

    def fused_layer(self) -> FusedLayer | None:
        if self._order is None and isinstance(self.network, Conditioner):
            return FusedLayer(self._kind, self._kept, weight_count=2 * self.network.depth)
        return None

    def fused_weights(self, like: Tensor) -> list[Tensor]:
        """The weights that go with `fused_layer`."""
        return cast(Conditioner, self.network).weights(like)


class AffineCoupling(SplineCoupling):
    """Keeps some columns, and scales and shifts the others: z_b = scale(x_a, context) x_b + shift(x_a, context).

    From Dinh, Sohl-Dickstein and Bengio, "Density estimation using Real NVP" (2017). The scale lies between 1/6 and 6.
    The arguments are those of `SplineCoupling`, without `bins`.

    Example:
        >>> import numpy as np
        >>> from karush import flows
        >>> flows.AffineCoupling(2).on_host().to_latent(np.array([[1.0, 2.0]]))
        (array([[1., 2.]]), array([0.]))
    """

    _kind = LayerKind.AFFINE

    def __init__(
        self,
        features: int,
        *,
        context: int = 0,
        hidden: Sequence[int] = (64, 64),
        mask: Sequence[bool] | None = None,
        split: float = 0.5,
        conditioner: ConditionerFactory = None,
    ) -> None:
        super().__init__(features, context=context, hidden=hidden, mask=mask, split=split, conditioner=conditioner)


class AutoregressiveSpline(_ConditionedLayer):
    """Moves each column by a spline that depends on those before it: z_j = spline(x_j; network(x_<j, context)).

    From Papamakarios, Pavlakou and Murray, "Masked autoregressive flow for density estimation" (2017), with splines.
    `from_latent`, and so sampling, takes a pass for each column. The arguments are as for `SplineCoupling`.

    Example:
        >>> import numpy as np
        >>> from karush import flows
        >>> layer = flows.AutoregressiveSpline(2).on_host()
        >>> z, _ = layer.to_latent(np.array([[1.0, 2.0]]))
        >>> layer.from_latent(z)[0].round(6)
        array([[1., 2.]])
    """

    def __init__(self, features: int, *, context: int = 0, hidden: Sequence[int] = (64, 64), bins: int = 8) -> None:
        super().__init__(features, context, hidden, bins)
        outputs = features * self._parameters_per_column
        check_layer(1, outputs + context)
        input_degrees = np.r_[np.arange(features), np.full(context, -1)]
        output_degrees = np.tile(np.arange(features), self._parameters_per_column)
        self.network = Conditioner(features + context, outputs, hidden, (input_degrees, output_degrees))

    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        moved, log_det = self._move(columns, columns, context, inverse)
        if inverse:
            # Each pass makes one more column right.
            for _ in range(self.features - 1):
                moved, log_det = self._move(columns, moved, context, inverse)
        return moved, log_det


class ElementwiseSpline(_ConditionedLayer):
    """Moves each column by a spline of its own, which depends on the context alone: z_j = spline(x_j; context).

    The arguments are as for `SplineCoupling`.

    Example:
        >>> import numpy as np
        >>> from karush import flows
        >>> layer = flows.ElementwiseSpline(1, context=2).on_host()
        >>> layer.to_latent(np.zeros((5, 1)), context=np.ones((5, 2)))[0].shape
        (5, 1)
    """

    def __init__(
        self,
        features: int,
        *,
        context: int = 0,
        hidden: Sequence[int] = (64, 64),
        bins: int = 8,
        conditioner: ConditionerFactory = None,
    ) -> None:
        super().__init__(features, context, hidden, bins)
        self.conditioner = conditioner
        self.network = make_conditioner(conditioner, context, features * self._parameters_per_column, hidden)

    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        return self._move(columns, columns[:0], context, inverse)


def _split_mask(features: int, split: float) -> tuple[bool, ...]:
    is_share = isinstance(split, Real) and 0 <= split < 1
    is_count = isinstance(split, Real) and 1 <= split < features and split % 1 == 0
    if not (is_share or is_count):
        raise InputError(f"split must be a share below 1 or a count below {features}, but got {split!r}.")
    kept = int(split * features) if is_share else split
    return tuple(column < kept for column in range(features))


def _check_mask(features: int, mask: Sequence[bool]) -> tuple[bool, ...]:
    if np.shape(mask) != (features,) or not np.isin(mask, (0, 1)).all() or all(mask):
        raise InputError(f"mask must have {features} booleans, at least one of them false, but got {mask!r}.")
    return tuple(map(bool, mask))
