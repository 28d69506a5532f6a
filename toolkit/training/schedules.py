"""Values that change over a fit, as functions of the share of steps done."""

import math

import attrs

from karush.core.errors import check_positive


@attrs.frozen
class Constant:
    value: float = 1.0

    def __call__(self, done: float) -> float:
        return self.value


@attrs.frozen
class Linear:
    """From `start` to `end` over the first share `until` of the steps, then constant."""

    start: float = 1.0
    end: float = 0.0
    until: float = attrs.field(default=1.0, validator=lambda _, __, value: check_positive("until", value))

    def __call__(self, done: float) -> float:
        return self.start + (self.end - self.start) * min(done / self.until, 1.0)


@attrs.frozen
class Cosine:
    """Up to 1 over the first share `warmup` of the steps, then half a cosine down to `end`."""

    warmup: float = 0.0
    end: float = 0.0

    def __call__(self, done: float) -> float:
        if done <= self.warmup:
            return 0.04 + 0.96 * done / self.warmup if self.warmup else 1.0
        angle = math.pi * (done - self.warmup) / (1 - self.warmup)
        return self.end + (1 - self.end) * (1 + math.cos(angle)) / 2
