"""Families for classes, and for successes out of a number of trials."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_count
from karush.core.link import Link
from karush.plugins.glm.counts import log_count
from karush.plugins.glm.family import UNDERFLOW, Family, is_count
from karush.plugins.glm.links import Logit

MAX_CLASSES = 1000
_MAX_CLASSES_SHOWN = 20
_PSEUDO_COUNT = 0.5
"""Keeps a starting probability away from 0 and 1."""


class Binomial(Family):
    """Successes out of a number of trials, with the variance mean (1 - mean / trials).

    Labels of the shape (n, 2) are successes and failures, with each row's own total.

    Args:
        link: The link of the probability of success.
        trials: The number of trials for labels of the shape (n,), and for the mean, the variance and samples.

    Example:
        >>> import numpy as np
        >>> Binomial(trials=10).mean(np.zeros(1)).tolist()
        [5.0]
    """

    label_columns = 2
    canonical = Logit

    def __init__(self, link: str | Link = "logit", *, trials: int = 1) -> None:
        check_count("trials", trials)
        super().__init__(link)
        self.trials = trials
        self.support = f"whole numbers from 0 to trials={trials}, or pairs of successes and failures"

    def valid(self, y: Array) -> Array:
        successes, failures = self._outcomes(y)
        return is_count(successes) & is_count(failures)

    def valid_mean(self, y: Array) -> Array:
        successes, failures = self._outcomes(y)
        return np.asarray(np.isfinite(successes + failures) & (successes >= 0) & (failures >= 0))

    def unit_mean(self, eta: Tensor) -> Tensor:
        return self.trials * ops.clip(self.link.to_mean(eta), 0.0, 1.0)

    def unit_variance(self, eta: Tensor, mean: Tensor) -> Tensor:
        return self.trials * ops.exp(self.link.log_mean(eta) + self.link.log_complement(eta))

    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        successes, failures = self._outcomes(y)
        fitted = successes * self.link.log_mean(eta) + failures * self.link.log_complement(eta)
        return 2 * (self._saturated_kernel(y) - fitted)

    def saturated(self, y: Tensor) -> Tensor:
        successes, failures = self._outcomes(y)
        log_ways = ops.lgamma(successes + failures + 1) - ops.lgamma(successes + 1) - ops.lgamma(failures + 1)
        return log_ways + self._saturated_kernel(y)

    def distribution(self, eta: Array) -> Any:
        return scipy.stats.binom(self.trials, self.mean(eta) / self.trials)

    def start(self, y: Array) -> Array:
        successes, failures = self._outcomes(y)
        trials = successes + failures
        overall = (successes.sum() + _PSEUDO_COUNT) / (trials.sum() + 2 * _PSEUDO_COUNT)
        return self.link.to_predictor((successes + overall) / (trials + 1))

    def score(self, eta: Array, y: Array) -> Array:
        return self.working(eta, y)[0]

    def working(self, eta: Array, y: Array) -> tuple[Array, Array]:
        successes, failures = self._outcomes(y)
        trials = successes + failures
        probability, complement = self.link.probabilities(eta)
        # This is successes - trials * probability, in a form that does not cancel near 0 or 1.
        residual = successes * complement - failures * probability
        if self.link.acts_as(self.canonical):
            return residual, trials * probability * complement
        slope = self.link.slope(eta, probability)
        slope_over_variance = (slope + UNDERFLOW) / (probability * complement + UNDERFLOW)
        return residual * slope_over_variance, trials * slope * slope_over_variance

    def _outcomes(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The successes and the failures."""
        if len(y.shape) == 2:
            return y[:, 0], y[:, 1]
        return y, self.trials - y

    def _saturated_kernel(self, y: Tensor) -> Tensor:
        """`saturated` without the binomial coefficient."""
        successes, failures = self._outcomes(y)
        total = successes + failures
        return successes * log_count(successes) + failures * log_count(failures) - total * log_count(total)


class Bernoulli(Binomial):
    """Labels of 0 and 1. With the default link, this is logistic regression.

    Args:
        link: The link of the probability of a 1, such as "logit", "probit" or "cloglog".

    Example:
        >>> import numpy as np
        >>> Bernoulli().mean(np.log([3.0])).round(2).tolist()
        [0.75]
    """

    label_columns = 1

    def __init__(self, link: str | Link = "logit") -> None:
        super().__init__(link)
        self.support = "0 and 1"

    def valid(self, y: Array) -> Array:
        return np.asarray((y == 0) | (y == 1))

    def for_means(self) -> Family:
        return Binomial(self.link)

    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        if not self.link.symmetric:
            return super().unit_deviance(eta, y)
        sign = 2 * y - 1
        return -2 * self.link.log_mean(sign * eta)

    def saturated(self, y: Tensor) -> Tensor:
        return 0.0

    def most_likely(self, eta: Array) -> Array:
        """The most probable label for each row."""
        return np.asarray(self.mean(eta) > 0.5, float)

    def sample(self, eta: Array, random: np.random.Generator) -> Array:
        return np.asarray(random.random(np.shape(eta)) < self.mean(eta), float)

    def _saturated_kernel(self, y: Tensor) -> Tensor:
        return 0.0


class Categorical(Family):
    """Multinomial logit. `eta` has the log-odds of each class against the first, and the mean has a column for each.

    Args:
        classes: Their number, or the labels themselves. By default they are those of the training rows.

    Example:
        >>> import numpy as np
        >>> Categorical(3).mean(np.log([[1.0, 2.0]])).round(2).tolist()
        [[0.25, 0.25, 0.5]]
    """

    def __init__(self, classes: int | Sequence[int] | None = None) -> None:
        super().__init__("logit")
        self._has_fixed_classes = classes is not None
        self.support = "whole numbers of at least 0"
        self.classes: tuple[int, ...] | None = None
        if isinstance(classes, int | np.integer):
            self._set_classes(range(classes))
        elif classes is not None:
            self._set_classes(classes)

    @property
    def awaits_labels(self) -> bool:
        return self.classes is None

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(map(str, (self.classes or ())[1:]))

    def extra_state(self) -> Mapping[str, Any]:
        return {"classes": self.classes}

    def load_extra_state(self, record: Mapping[str, Any]) -> None:
        if record["classes"] is not None:
            self._set_classes(record["classes"])

    def prepare(self, y: Array) -> None:
        if not self._has_fixed_classes:
            self._set_classes(np.unique(y[is_count(y)]).tolist())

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
        """The most probable label for each row."""
        return np.asarray(np.array(self.classes, float)[self._logits(eta).argmax(0)])

    def sample(self, eta: Array, random: np.random.Generator) -> Array:
        """By the Gumbel-max trick."""
        noise = random.gumbel(size=(len(eta), eta.shape[1] + 1))
        return self.most_likely(eta + noise[:, 1:] - noise[:, :1])

    def start(self, y: Array) -> Array:
        one_hot = self._one_hot(y)
        class_shares = (one_hot.sum(1, keepdims=True) + _PSEUDO_COUNT) / len(y)
        logits = np.log(one_hot + class_shares)
        return np.transpose(logits[1:] - logits[0])

    def score(self, eta: Array, y: Array) -> Array:
        return np.asarray(self._one_hot(y).T - self.unit_mean(eta))[:, 1:]

    def working(self, eta: Array, y: Array) -> tuple[Array, Array]:
        """The information is a matrix for each row: diag(p) - p p', over the classes after the first."""
        probabilities = self.unit_mean(eta).T[1:]
        score = self._one_hot(y)[1:] - probabilities
        identity = np.eye(len(probabilities))[:, :, None]
        information = probabilities * (identity - probabilities[:, None])
        return score.T, information.T

    def _set_classes(self, classes: Sequence[float]) -> None:
        if not 2 <= len(classes) <= MAX_CLASSES or len(set(classes)) < len(classes):
            raise InputError(f"There must be 2 to {MAX_CLASSES} distinct classes, but got {len(classes)}.")
        if not is_count(np.array(classes, float)).all():
            raise InputError(f"Classes must be whole numbers of at least 0, but got {classes!r}.")
        self.classes = tuple(map(int, classes))
        self.outputs = len(classes) - 1
        self.support = f"the whole numbers {', '.join(map(str, self.classes[:_MAX_CLASSES_SHOWN]))}"

    def _logits(self, eta: Tensor) -> Tensor:
        """Classes are on the leading axis here and in `_one_hot`, so that every operation runs along the rows."""
        return ops.stack([ops.zeros_like(eta[:, 0]), *ops.unstack(eta, 1)])

    def _one_hot(self, y: Tensor) -> Tensor:
        return ops.asarray(ops.equal(y, ops.asarray(np.array(self.classes)[:, None], y)), y)
