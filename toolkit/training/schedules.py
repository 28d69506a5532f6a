"""Values that change over a fit, as functions of the share of steps done, from 0 to 1."""

import math

import attrs

from karush.core.errors import check_positive

_WARMUP_START = 0.04
"""Above 0, so that the first step is not wasted."""


@attrs.frozen
class Constant:
    """The same `value` at every step.

    Args:
        value: What it gives.

    Example:
        >>> Constant(0.5)(0.9)
        0.5
    """

    value: float = 1.0

    def __call__(self, done: float) -> float:
        return self.value


@attrs.frozen
class Linear:
    """From `start` to `end` over the first share `until` of the steps, then constant.

    Args:
        start: The value at the first step.
        end: The value from `until` on.
        until: A share of the steps, above 0.

    Example:
        >>> schedule = Linear(start=0.0, end=10.0, until=0.5)
        >>> [schedule(done) for done in (0.0, 0.25, 0.75)]
        [0.0, 5.0, 10.0]
    """

    start: float = 1.0
    end: float = 0.0
    until: float = 1.0

    def __attrs_post_init__(self) -> None:
        check_positive("until", self.until)

    def __call__(self, done: float) -> float:
        return self.start + (self.end - self.start) * min(done / self.until, 1.0)


@attrs.frozen
class Cosine:
    """Up to 1 over the first share `warmup` of the steps, then half a cosine down to `end`.

    See Loshchilov and Hutter, "SGDR: stochastic gradient descent with warm restarts" (2017).

    Args:
        warmup: The share of the steps over which it rises, below 1.
        end: The value at the last step.

    Example:
        >>> schedule = Cosine(warmup=0.2)
        >>> [round(schedule(done), 2) for done in (0.0, 0.2, 0.6, 1.0)]
        [0.04, 1.0, 0.5, 0.0]
    """

    warmup: float = 0.0
    end: float = 0.0

    def __call__(self, done: float) -> float:
        if self.warmup and done <= self.warmup:
            return _WARMUP_START + (1 - _WARMUP_START) * done / self.warmup
        angle = math.pi * (done - self.warmup) / (1 - self.warmup)
        return self.end + (1 - self.end) * (1 + math.cos(angle)) / 2
