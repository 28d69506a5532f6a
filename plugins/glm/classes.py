"""Families for classes, and for successes out of a number of trials."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import scipy

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_count
from karush.plugins.glm.counts import log_count
from karush.plugins.glm.family import Family, is_count
from karush.plugins.glm.links import Link, Logit

MAX_CLASSES = 1000


class Binomial(Family):
    """Successes out of `trials`. Labels of the shape (n, 2) are successes and failures, with each row's own total.

    The mean, the variance and the samples are always for `trials` trials.
    """

    label_columns = 2
    canonical = Logit

    def __init__(self, link: str | Link = "logit", *, trials: int = 1) -> None:
        check_count("trials", trials)
        super().__init__(link)
        self.trials = trials
        self.support = f"whole numbers from 0 to trials={trials}, or pairs of successes and failures"

    def valid(self, y: Array) -> Array:
        return np.logical_and(*map(is_count, self._outcomes(y)))

    def unit_mean(self, eta: Tensor) -> Tensor:
        return self.trials * ops.clip(self.link.to_mean(eta), 0.0, 1.0)

    def unit_variance(self, eta: Tensor, mean: Tensor) -> Tensor:
        return self.trials * ops.exp(self.link.log_mean(eta) + self.link.log_complement(eta))

    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        successes, failures = self._outcomes(y)
        fitted = successes * self.link.log_mean(eta) + failures * self.link.log_complement(eta)
        return 2 * (self._best_fit(y) - fitted)

    def saturated(self, y: Tensor) -> Tensor:
        successes, failures = self._outcomes(y)
        ways = ops.lgamma(successes + failures + 1) - ops.lgamma(successes + 1) - ops.lgamma(failures + 1)
        return ways + self._best_fit(y)

    def distribution(self, eta: Array) -> Any:
        return scipy.stats.binom(self.trials, self.mean(eta) / self.trials)

    def start(self, y: Array) -> Array:
        successes, failures = self._outcomes(y)
        overall = (successes.sum() + 0.5) / (y.sum() + 1 if y.ndim == 2 else len(y) * self.trials + 1)
        return self.link.to_predictor((successes + overall) / (successes + failures + 1))

    def score(self, eta: Array, y: Array) -> Array:
        return self.working(eta, y)[0]

    def working(self, eta: Array, y: Array) -> tuple[Array, Array]:
        (successes, failures), (chance, rest) = self._outcomes(y), self.link.chances(eta)
        if type(self.link) is self.canonical:
            return successes * rest - failures * chance, (successes + failures) * chance * rest
        slope = self.link.slope(eta, chance)
        ratio = (slope + 1e-300) / (chance * rest + 1e-300)
        return (successes * rest - failures * chance) * ratio, (successes + failures) * slope * ratio

    def _outcomes(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return (y[:, 0], y[:, 1]) if len(y.shape) == 2 else (y, self.trials - y)

    def _best_fit(self, y: Tensor) -> Tensor:
        successes, failures = self._outcomes(y)
        total = successes + failures
        return successes * log_count(successes) + failures * log_count(failures) - total * log_count(total)


class Bernoulli(Binomial):
    label_columns = 1

    def __init__(self, link: str | Link = "logit") -> None:
        super().__init__(link)
        self.support = "0 and 1"

    def valid(self, y: Array) -> Array:
        binary: Array = (y == 0) | (y == 1)
        return binary

    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        return -2 * self.link.log_mean((2 * y - 1) * eta) if self.link.symmetric else super().unit_deviance(eta, y)

    def saturated(self, y: Tensor) -> Tensor:
        return 0.0

    def most_likely(self, eta: Array) -> Array:
        return np.asarray(self.mean(eta) > 0.5, float)

    def sample(self, eta: Array, random: np.random.Generator) -> Array:
        return np.asarray(random.random(np.shape(eta)) < self.mean(eta), float)

    def _best_fit(self, y: Tensor) -> Tensor:
        return 0.0


class Categorical(Family):
    """Multinomial logit. `eta` has the log-odds of each class against the first, and the mean has a column for each.

    `classes` is their number, or the labels themselves. By default they are those of the training rows.
    """

    def __init__(self, classes: int | Sequence[int] | None = None) -> None:
        super().__init__("logit")
        self._fixed = classes is not None
        self.support = "whole numbers of at least 0"
        self.classes: tuple[int, ...] | None = None
        if classes is not None:
            self._use(range(classes) if isinstance(classes, Integral) else classes)  # type: ignore[arg-type]

    def prepare(self, y: Array) -> None:
        if not self._fixed:
            self._use(np.unique(y[is_count(y)]).tolist())

    def valid(self, y: Array) -> Array:
        return is_count(y) if self.classes is None else np.isin(y, self.classes)

    def unit_mean(self, eta: Tensor) -> Tensor:
        return ops.matrix_transpose(ops.softmax(self._logits(eta), 0))

    def unit_variance(self, eta: Tensor, mean: Tensor) -> Tensor:
        return mean * (1 - mean)

    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        return -2 * ops.sum(self._one_hot(y) * ops.log_softmax(self._logits(eta), 0), 0)

    def saturated(self, y: Tensor) -> Tensor:
        return 0.0

    def most_likely(self, eta: Array) -> Array:
        return np.array(self.classes, float)[self._logits(eta).argmax(0)]  # type: ignore[no-any-return]

    def sample(self, eta: Array, random: np.random.Generator) -> Array:
        noise = random.gumbel(size=(len(eta), eta.shape[1] + 1))
        return self.most_likely(eta + noise[:, 1:] - noise[:, :1])

    def start(self, y: Array) -> Array:
        one_hot = self._one_hot(y)
        logits = np.log(one_hot + (one_hot.sum(1, keepdims=True) + 0.5) / len(y))
        return (logits[1:] - logits[0]).T  # type: ignore[no-any-return]

    def score(self, eta: Array, y: Array) -> Array:
        return (self._one_hot(y).T - self.unit_mean(eta))[:, 1:]  # type: ignore[no-any-return]

    def working(self, eta: Array, y: Array) -> tuple[Array, Array]:
        """The information is a matrix for each row."""
        chances = self.unit_mean(eta).T[1:]
        return (self._one_hot(y)[1:] - chances).T, (chances * (np.eye(len(chances))[:, :, None] - chances[:, None])).T

    def _use(self, classes: Sequence[float]) -> None:
        if not 2 <= len(classes) <= MAX_CLASSES or len(set(classes)) < len(classes):
            raise InputError(f"There must be 2 to {MAX_CLASSES} distinct classes, but got {len(classes)}.")
        if not is_count(np.array(classes, float)).all():
            raise InputError(f"Classes must be whole numbers of at least 0, but got {classes!r}.")
        self.classes, self.outputs = tuple(map(int, classes)), len(classes) - 1
        self.support = f"the whole numbers {', '.join(map(str, self.classes[:20]))}"

    def _logits(self, eta: Tensor) -> Tensor:
        """Classes are on the leading axis here and in `_one_hot`, so that every operation runs along the rows."""
        return ops.stack([ops.zeros_like(eta[:, 0]), *ops.unstack(eta, 1)])

    def _one_hot(self, y: Tensor) -> Tensor:
        return ops.asarray(ops.equal(y, ops.asarray(np.array(self.classes)[:, None], y)), y)
