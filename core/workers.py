"""The processes that share a fit."""

from collections.abc import Callable

import attrs

from karush.core.arrays import Tensor


@attrs.frozen
class Workers:
    """This process is number `rank` of `size`. Each must call `sum` in the same order, with tensors of one shape.

    `sum` is an all-reduce: every worker gets the sum of what all of them gave. `backend` names the one that it runs on.
    """

    rank: int = 0
    size: int = 1
    sum: Callable[[Tensor], Tensor] = attrs.field(default=lambda tensor: tensor, repr=False)
    backend: str | None = None

    @property
    def is_chief(self) -> bool:
        """Whether this is the one that writes files."""
        return self.rank == 0
