"""A formula with compiled host code, which `Backend.run_kernel` uses in its place where that is faster."""

from collections.abc import Callable, Hashable, Sequence

import attrs

from karush.core.arrays import Array, Tensor


@attrs.frozen
class Kernel:
    """A `formula` in `karush.ops`, and the same map on NumPy arrays of one float dtype.

    `forward(inputs, keep)` gives the outputs, and if asked to keep them, the arrays that `backward` needs.
    `backward(inputs, kept, gradients)`, if there is one, maps the outputs' gradients to the inputs'.
    `pullback(inputs, gradients)` does that in `karush.ops`, for a compiler that cannot call the host.
    `key` promises that these read only their arguments, and is equal for kernels that compute the same map.
    """

    formula: Callable[..., Sequence[Tensor]]
    forward: Callable[[Sequence[Array], bool], tuple[Sequence[Array], Sequence[Array]]]
    backward: Callable[[Sequence[Array], Sequence[Array], Sequence[Array]], Sequence[Array]] | None = None
    pullback: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]] | None = None
    key: Hashable = None
