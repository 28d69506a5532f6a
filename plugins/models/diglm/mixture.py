"""Several DIGLMs as one model."""

from collections.abc import Sequence
from typing import Any, Self

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_count
from karush.core.storage import Record, Saveable
from karush.plugins.flows.tabular.calibration import Calibration, outliers
from karush.plugins.models.diglm.model import DIGLM
from karush.toolkit.data import inputs


class DIGLMMixture(Saveable):
    """p(x, y) = sum of weight p_k(x, y), over pairs of a weight and a DIGLM, such as a classifier's `members`."""

    def __init__(self, members: Sequence[tuple[float, DIGLM]]) -> None:
        if not members or not all(isinstance(model, DIGLM) and 0 <= weight < np.inf for weight, model in members):
            raise InputError(f"members must be pairs of a weight of at least 0 and a DIGLM, but got {members!r}.")
        weights = inputs.row_weights([weight for weight, _ in members], len(members))
        self.weights = weights[weights > 0] / weights.sum()
        self.models = [model for weight, model in members if weight > 0]
        self.calibration: Calibration | None = None

    def log_prob(self, x: Tensor) -> Tensor:
        return ops.logsumexp(self._joint(x), 0)

    def predict(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        """The mean of y. Each member counts by the chance that it made the row."""
        means = ops.stack([model.predict(x, offset=offset) for model in self.models])
        return ops.einsum("kn,kn...->n...", ops.softmax(self._joint(x), 0), means)

    def sample(self, rows: int, *, offset: float | None = None, seed: int | None = None) -> tuple[Array, Array]:
        """Draws of (x, y). Each picks its member first."""
        check_count("rows", rows, least=0)
        random = np.random.default_rng(seed)
        counts, seeds = random.multinomial(rows, self.weights), random.integers(2**63, size=len(self.models))
        draws = [model.sample(n, offset=offset, seed=s) for model, n, s in zip(self.models, counts, seeds, strict=True)]
        order = random.permutation(rows)
        x, y = (np.concatenate(parts)[order] for parts in zip(*draws, strict=True))
        return x, y

    def calibrate(self, x: Tensor, *, weights: Tensor = None) -> Self:
        """Set the thresholds of `is_outlier` from rows that no member was trained on."""
        scores = inputs.host(self.log_prob(x))
        self.calibration = Calibration.of(scores, inputs.row_weights(weights, len(scores)))
        return self

    def is_outlier(self, x: Tensor, false_alarm_rate: float = 0.05) -> Array:
        flow = self.models[0].flow
        rows = inputs.table(x, flow.features, flow.names, finite=False)
        return outliers(self.calibration, self.log_prob, rows, false_alarm_rate)

    def to_record(self) -> Record:
        members = list(zip(self.weights.tolist(), self.models, strict=True))
        return {"members": members, "calibration": self.calibration and attrs.asdict(self.calibration)}

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        mixture = cls(record["members"])
        mixture.calibration = record["calibration"] and Calibration(**record["calibration"])
        return mixture

    def _joint(self, x: Tensor) -> Tensor:
        scores = ops.stack([model.log_prob(x) for model in self.models])
        return scores + ops.asarray(np.log(self.weights)[:, None], scores)
