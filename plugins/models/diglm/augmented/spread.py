"""The model of the label's distribution around a fitted mean, and the choice of its family on held-out rows.

A network gives each row its spread and shape. It learns from the training rows, whose residuals are too small because
the mean was fitted to them. So the overall spread always comes from the held-out rows.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import attrs
import numpy as np
import scipy

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.glm import GLM
from karush.core.problem import Batch
from karush.core.solver import Progress
from karush.plugins.models.diglm.augmented.columns import ColumnEncoding, EncodedRows
from karush.plugins.models.diglm.augmented.linear import with_offset
from karush.plugins.models.diglm.augmented.mean import MeanModel
from karush.plugins.models.diglm.augmented.network import FeatureNetwork, NetworkShape
from karush.plugins.models.diglm.augmented.training import NetworkLoss, NetworkSettings, network_rows, train_network
from karush.toolkit.data import Dataset, map_once
from karush.toolkit.families import fit_family_parameters, with_neutral_shape
from karush.toolkit.training import Cosine

_HIDDEN = (48, 48)
_STEPS_PER_ROOT_ROW = 2.5
_STEP_LIMITS = (40, 3000)
_SNAPSHOTS = 8
_PATIENCE = 3
_ROUGHNESS_WEIGHT = 1.0
_SPREAD_UNIT = 0.5
_LOG_FACTOR_LIMITS = (-20.0, 5.0)
_LOG_FACTOR_TOLERANCE = 0.02
_ROWS_FOR_ONE_NUMBER = 2000
"""Enough to estimate one factor on the spread."""
_NETWORK_HANDICAP = 1.0
"""The held-out rows also stopped the network's training, which flatters it by about this many nats in all."""


@attrs.frozen(eq=False)
class SpreadModel:
    """A family on the host, and for a distributional one all its linear predictors after the first."""

    family: GLM
    network: FeatureNetwork | None = None
    log_factor: float = 0.0
    """On every row's spread."""

    def __call__(self, rows: EncodedRows, mean_predictor: Array) -> Array:
        """The family's `eta`, from the linear predictor of the mean with its offset."""
        if not self.family.is_distributional:
            return mean_predictor
        eta = _with_log_factor(with_neutral_shape(self.family, mean_predictor), self.log_factor)
        if self.network:
            eta[:, 1:] += self.network(rows, mean_predictor)
        return eta

    def to_record(self) -> dict[str, Any]:
        return {
            "family": self.family,
            "state": self.family.state(),
            "network": self.network and self.network.to_record(),
            "log_factor": self.log_factor,
        }

    @classmethod
    def from_record(cls, record: dict[str, Any], columns: ColumnEncoding) -> Self:
        network = record["network"] and FeatureNetwork.from_record(record["network"], columns)
        return cls(record["family"].on_host().load_state(record["state"]), network, record["log_factor"])


class SpreadSearch:
    """Fits families around `mean`, and judges them by the likelihood of the `held_out` rows, which are in memory."""

    def __init__(self, mean: MeanModel, held_out: Dataset) -> None:
        self._mean = mean
        self._held_out = held_out
        self._encoded = mean.columns.encode(held_out.x)
        self._predictor = with_offset(mean.predictor(held_out.x), held_out.offset)

    def best(self, models: Sequence[SpreadModel]) -> SpreadModel:
        return models[0] if len(models) == 1 else min(models, key=self._score)

    def constant(self, family: GLM) -> SpreadModel:
        """The family with the same spread and shape for every row."""
        rows = self._held_out
        eta = with_neutral_shape(family, self._predictor)
        if family.is_distributional:
            return SpreadModel(family, None, _best_log_factor(family, eta, rows))
        every = slice(None, None, len(rows) // _ROWS_FOR_ONE_NUMBER + 1)
        state = fit_family_parameters(family, eta[every], rows.y[every], rows.total_weights[every])
        return SpreadModel(family.on_host(state))

    def varying(self, family: GLM, training: Dataset, settings: NetworkSettings) -> SpreadModel:
        """A distributional family, with a network for its spread and shape."""
        predictor = with_offset(self._mean.predictor(training.x), training.offset)
        sample = training.replace(derived=predictor).sample().in_memory()
        network = FeatureNetwork(self._mean.columns, NetworkShape(1, 1, _HIDDEN, (family.outputs or 1) - 1))
        settings.place.build(network)
        network.prepare(sample.derived, np.r_[_SPREAD_UNIT, np.ones(network.shape.outputs - 1)])

        def rows_for_network(rows: Dataset, own_predictor: Array, log_factor: float) -> Dataset:
            offset = map_once(lambda block: np.column_stack([block, np.full(len(block), log_factor)]), own_predictor)
            return network_rows(network, rows, own_predictor, offset)

        training_factor = _best_log_factor(family, with_neutral_shape(family, sample.derived), sample)
        constant = self.constant(family)
        train_network(
            _ShapeLoss(network, rows_for_network(training, predictor, training_factor), family, settings.penalty),
            rows_for_network(self._held_out, self._predictor, constant.log_factor),
            settings,
            steps=int(np.clip(_STEPS_PER_ROOT_ROW * math.sqrt(training.row_count), *_STEP_LIMITS)),
            schedule=Cosine(warmup=0.1),
            snapshots=_SNAPSHOTS,
            callback=_StopWhenWorse() if settings.steps is None else None,
        )
        trained = SpreadModel(family, network.on_host())
        log_factor = _best_log_factor(family, trained(self._encoded, self._predictor), self._held_out)
        return self.best([constant, attrs.evolve(trained, log_factor=log_factor)])

    def _score(self, model: SpreadModel) -> float:
        rows = self._held_out
        handicap = _NETWORK_HANDICAP / rows.row_count if model.network else 0.0
        return handicap + _mean_loss(model.family, model(self._encoded, self._predictor), rows)


class _ShapeLoss(NetworkLoss):
    """The label's negative log-likelihood. A batch's offset holds the mean's predictor and the overall log-factor."""

    def __init__(self, network: FeatureNetwork, dataset: Dataset, family: GLM, penalty: float) -> None:
        super().__init__(network, dataset, penalty * _ROUGHNESS_WEIGHT)
        self._family = family
        self._first_column = np.eye(1, network.shape.outputs)

    def label_losses(self, changes: Tensor, batch: Batch) -> Tensor:
        offset = batch["offset"]
        shape = changes[0] + offset[:, 1:] * ops.asarray(self._first_column, offset)
        return -self._family.log_likelihood(ops.concat([offset[:, :1], shape], 1), batch["y"])


class _StopWhenWorse:
    def __init__(self) -> None:
        self._losses: list[float] = []

    def __call__(self, progress: Progress) -> bool:
        self._losses.append(progress.measurement.objective)
        return len(self._losses) - 1 - int(np.argmin(self._losses)) >= _PATIENCE


def _with_log_factor(eta: Array, log_factor: float) -> Array:
    return np.asarray(eta + log_factor * np.eye(1, eta.shape[1], 1))


def _mean_loss(family: GLM, eta: Array, rows: Dataset) -> float:
    with np.errstate(all="ignore"):
        loss = -float(np.average(family.log_likelihood(eta, rows.y), weights=rows.total_weights))
    return loss if np.isfinite(loss) else np.inf


def _best_log_factor(family: GLM, eta: Array, rows: Dataset) -> float:
    every = slice(None, None, len(rows) // _ROWS_FOR_ONE_NUMBER + 1)
    some_rows = rows.take(every)
    found = scipy.optimize.minimize_scalar(
        lambda log_factor: _mean_loss(family, _with_log_factor(eta[every], log_factor), some_rows),
        bounds=_LOG_FACTOR_LIMITS,
        options={"xatol": _LOG_FACTOR_TOLERANCE},
    )
    return float(found.x)
