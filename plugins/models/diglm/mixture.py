"""A mixture of DIGLMs, such as the snapshots of a stochastic classifier, as one model."""

from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.storage import Record, Saveable
from karush.plugins.flows.tabular import Calibration, check_sample_size, coarsen_calibration, outliers
from karush.plugins.models.diglm.model import DIGLM
from karush.toolkit.data import Dataset, as_matrix


class DIGLMMixture(Saveable):
    """p(x, y) = sum_k w_k p_k(x, y).

    Args:
        members: Pairs of a weight and a DIGLM, such as a classifier's `members`. The weights are scaled to sum to 1.

    Example:
        >>> import numpy as np
        >>> import karush as ks
        >>> x = np.random.default_rng(0).normal(size=(50, 1))
        >>> models = [ks.DIGLM(ks.flows.SplineFlow(1, 1)).prepare(x + shift, x[:, 0] > 0) for shift in (0, 10)]
        >>> mixture = ks.DIGLMMixture([(1, models[0]), (3, models[1])])
        >>> mixture.weights, mixture.log_prob(x).shape
        (array([0.25, 0.75]), (50,))
    """

    def __init__(self, members: Sequence[tuple[float, DIGLM]]) -> None:
        if not members or not all(isinstance(model, DIGLM) and 0 <= weight < np.inf for weight, model in members):
            raise InputError(f"members must be pairs of a weight of at least 0 and a DIGLM, but got {members!r}.")
        weights = np.array([weight for weight, _ in members], float)
        if not weights.any():
            raise InputError("At least one member needs a weight above 0.")
        self.weights = weights[weights > 0] / weights.sum()
        self.models = [model for weight, model in members if weight > 0]
        self.calibration: Calibration | None = None
        self._is_from_version_1 = False

    def log_prob(self, x: Tensor) -> Tensor:
        """log p(x), (n,)."""
        return ops.logsumexp(self._weighted_log_probs(x), 0)

    def predict(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        """The mean of y. Each member counts by the posterior probability that it made the row."""
        means = ops.stack([model.predict(x, offset=offset) for model in self.models])
        return ops.einsum("kn,kn...->n...", ops.softmax(self._weighted_log_probs(x), 0), means)

    def sample(self, rows: int, *, offset: float | None = None, seed: int | None = None) -> tuple[Array, Array]:
        """Draws of x, (rows, features), and y, (rows,). Each picks its member first."""
        check_sample_size(rows, self.models[0].flow.features)
        random = np.random.default_rng(seed)
        counts = random.multinomial(rows, self.weights)
        seeds = random.integers(2**63, size=len(self.models))
        draws = [
            model.sample(count, offset=offset, seed=own_seed)
            for model, count, own_seed in zip(self.models, counts, seeds, strict=True)
        ]
        order = random.permutation(rows)
        x, y = (np.concatenate(parts)[order] for parts in zip(*draws, strict=True))
        return x, y

    def calibrate(self, x: Tensor, *, weights: Tensor = None, counts: Tensor = None) -> Self:
        """Set the thresholds of `is_outlier` from rows that no member was trained on."""
        dataset = self.models[0].flow.check_dataset(Dataset(x, weights=weights, counts=counts))
        self.calibration = Calibration.of(self.log_prob(dataset.x), dataset, self.models[0].flow.ready())
        return self

    def is_outlier(self, x: Tensor, false_alarm_rate: float = 0.05) -> Array:
        """Which rows to abstain on. Of rows like those given to `calibrate`, this share is flagged."""
        flow = self.models[0].flow
        x = as_matrix(x, flow.features, flow.names, finite=False)
        return outliers(self.calibration, self.log_prob, x, false_alarm_rate, flow.model)

    def to_record(self) -> Record:
        members = list(zip(self.weights.tolist(), self.models, strict=True))
        calibration = coarsen_calibration(self.calibration) if self._is_from_version_1 else self.calibration
        return {"members": members, "calibration": calibration and attrs.asdict(calibration)}

    @classmethod
    def upgrade_record(cls, record: Record, version: int) -> Record:
        return {**record, "is_from_version_1": True}

    @classmethod
    def from_record(cls, record: Record, architecture: object = None) -> Self:
        mixture = cls(record["members"])
        mixture.calibration = record["calibration"] and Calibration(**record["calibration"])
        mixture._is_from_version_1 = record.get("is_from_version_1", False)
        return mixture

    def _weighted_log_probs(self, x: Tensor) -> Tensor:
        """log w_k p_k(x), of the shape (members, n)."""
        log_probs = ops.stack([model.log_prob(x) for model in self.models])
        return log_probs + ops.asarray(np.log(self.weights)[:, None], log_probs)
