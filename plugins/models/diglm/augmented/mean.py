"""The model of the label's mean: a linear start, and a network's change to it as far as held-out rows support one."""

import math
from typing import Any, Self

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.problem import Batch
from karush.core.solver import History, Progress
from karush.plugins.models.diglm.augmented.columns import ColumnEncoding, EncodedRows
from karush.plugins.models.diglm.augmented.linear import LinearStart, with_offset
from karush.plugins.models.diglm.augmented.loss import MeanCriterion
from karush.plugins.models.diglm.augmented.network import FeatureNetwork, NetworkShape
from karush.plugins.models.diglm.augmented.training import (
    NetworkLoss,
    NetworkSettings,
    map_rows,
    network_rows,
    train_network,
)
from karush.toolkit.data import Dataset, Values
from karush.toolkit.families import initial_predictor
from karush.toolkit.training import Cosine

_STEPS_PER_ROOT_ROW = 12
_STEP_LIMITS = (140, 14_000)
_CYCLE_ENDS = (1 / 7, 3 / 7, 1.0)
_CYCLE_PEAKS = (0.3, 1.0, 1.0)
"""Each cycle of the learning rate is twice as long as the last. The first is gentle, for noisy rows."""
_CYCLE = Cosine(warmup=0.05)
_SNAPSHOTS = 14
_MIN_GAIN = 0.005
"""The last cycle runs only if the one before gained this much on held-out rows, in nats a row."""
_MIN_ROWS_FOR_DEEP_NETWORK = 12_000
_ROUGHNESS_WEIGHT = 0.1
_SHRINKAGES = (0.0, 0.25, 0.5, 0.75, 1.0)
_MIN_RELATIVE_LOSS = 1e-6
"""A batch's loss counts as at least this share of the start's, as it may be 0, or negative with signed weights."""


@attrs.frozen(eq=False)
class MeanModel:
    """The linear predictor of the mean, without the offset."""

    columns: ColumnEncoding
    start: LinearStart
    network: FeatureNetwork | None = None

    def __call__(self, rows: EncodedRows) -> Array:
        predictor = self.start(self.columns, rows)
        if self.network is None:
            return predictor
        return predictor + self.network(rows, predictor).reshape(predictor.shape)

    def predictor(self, x: Values) -> Values:
        """The same for a table of any size."""
        return map_rows(lambda block: [self(self.columns.encode(block))], x)

    def to_record(self) -> dict[str, Any]:
        return {"start": attrs.asdict(self.start), "network": self.network and self.network.to_record()}

    @classmethod
    def from_record(cls, record: dict[str, Any], columns: ColumnEncoding) -> Self:
        network = record["network"] and FeatureNetwork.from_record(record["network"], columns)
        return cls(columns, LinearStart(**record["start"]), network)


def add_network(
    linear: MeanModel, criterion: MeanCriterion, training: Dataset, held_out: Dataset | None, settings: NetworkSettings
) -> tuple[MeanModel, History]:
    """The `linear` model with a trained network, and the course of its loss."""
    sample = training.sample().in_memory()
    sample_predictor = linear.predictor(sample.x)
    start_loss = criterion.mean_loss(with_offset(sample_predictor, sample.offset), sample)
    network = FeatureNetwork(linear.columns, _shape_for(training.row_count, criterion.family.outputs or 1))
    settings.place.build(network)
    network.prepare(sample_predictor, _typical_change(criterion, sample, sample_predictor))

    def rows_for_network(rows: Dataset) -> Dataset:
        predictor = linear.predictor(rows.x)
        return network_rows(network, rows, predictor, with_offset(predictor, rows.offset))

    problem = _MemberLoss(network, rows_for_network(training), criterion, start_loss, settings.penalty)
    watcher = _CycleWatcher(network, criterion.has_free_scale, may_stop=held_out is not None and settings.steps is None)
    history = train_network(
        problem,
        held_out and rows_for_network(held_out),
        settings,
        steps=_SNAPSHOTS * round(np.clip(_STEPS_PER_ROOT_ROW * training.row_count**0.5, *_STEP_LIMITS) / _SNAPSHOTS),
        schedule=_warm_restarts,
        snapshots=_SNAPSHOTS,
        callback=watcher,
    )
    best = network.on_host()
    if held_out is None:
        return attrs.evolve(linear, network=best), history
    return _supported_model(linear, best, watcher.last_network, criterion, held_out.sample().in_memory()), history


class _MemberLoss(NetworkLoss):
    """The mean of the members' own losses. A batch's offset is the linear start."""

    def __init__(
        self, network: FeatureNetwork, dataset: Dataset, criterion: MeanCriterion, start_loss: float, penalty: float
    ) -> None:
        super().__init__(network, dataset, penalty * _ROUGHNESS_WEIGHT)
        self._criterion = criterion
        self._has_free_scale = criterion.has_free_scale
        # Labels of any size then have a loss of about 1, which float32 can hold.
        self._start_loss = start_loss if self._has_free_scale and 0 < start_loss < math.inf else 1.0

    def label_losses(self, changes: Tensor, batch: Batch) -> Tensor:
        members = changes.shape[0]
        if self._criterion.family.outputs:
            eta = ops.reshape(changes + batch["offset"], (-1, changes.shape[2]))
        else:
            eta = ops.reshape(changes[:, :, 0] + batch["offset"], (-1,))
        losses = self._criterion.losses(eta, ops.concat([batch["y"]] * members))
        return ops.sum(ops.reshape(losses, (members, -1)), 0) / (members * self._start_loss)

    def loss_unit(self, batch_loss: Tensor) -> Tensor:
        """The dispersion is estimated by the mean deviance, which is twice the loss."""
        return 2 * ops.clip(batch_loss, _MIN_RELATIVE_LOSS) if self._has_free_scale else 1.0


class _CycleWatcher:
    """Keeps a copy of the last snapshot, and stops before the last cycle if the second did little for held-out rows."""

    def __init__(self, network: FeatureNetwork, has_free_scale: bool, *, may_stop: bool) -> None:
        self._network = network
        self._has_free_scale = has_free_scale
        self._may_stop = may_stop
        self._losses: list[float] = []
        self.last_network = network

    def __call__(self, progress: Progress) -> bool:
        self.last_network = self._network.on_host()
        self._losses.append(progress.measurement.objective)
        first_end, second_end = (round(end * _SNAPSHOTS) for end in _CYCLE_ENDS[:2])
        if not self._may_stop or len(self._losses) != second_end:
            return False
        before = min(self._losses[:first_end])
        unit = 2 * abs(before) if self._has_free_scale else 1.0
        return before - min(self._losses) < _MIN_GAIN * unit


def _warm_restarts(done: float) -> float:
    """From Loshchilov and Hutter, "SGDR: stochastic gradient descent with warm restarts" (2017)."""
    cycle = sum(done >= end for end in _CYCLE_ENDS[:-1])
    begin = (0.0, *_CYCLE_ENDS)[cycle]
    return _CYCLE_PEAKS[cycle] * _CYCLE((done - begin) / (_CYCLE_ENDS[cycle] - begin))


def _shape_for(rows: float, outputs: int) -> NetworkShape:
    """Few rows gain most from more members, and many rows from larger ones."""
    if rows < _MIN_ROWS_FOR_DEEP_NETWORK:
        return NetworkShape(outputs, 4, (64, 64), outputs)
    return NetworkShape(outputs, 2, (128, 128, 128), outputs)


def _typical_change(criterion: MeanCriterion, rows: Dataset, predictor: Array) -> float:
    """The spread that the labels ask of the linear predictor, less the share of it that `predictor` explains."""
    spread = float(initial_predictor(criterion.family, rows.y).std()) or 1.0
    if criterion.has_classes:
        return spread
    residuals = rows.y - criterion.family.mean(with_offset(predictor, rows.offset))
    return 2 * spread * min(float(residuals.std() / (rows.y.std() or 1.0)), 1.0)


def _supported_model(
    linear: MeanModel, best: FeatureNetwork, last: FeatureNetwork, criterion: MeanCriterion, held_out: Dataset
) -> MeanModel:
    """Keep the share of a network's change that is best on the `held_out` rows, which may be none.

    The `best` snapshot is partly the luckiest, so it is used only if it beats the `last` by a standard error.
    """
    start = linear.predictor(held_out.x)
    best_change = attrs.evolve(linear, network=best).predictor(held_out.x) - start
    last_change = attrs.evolve(linear, network=last).predictor(held_out.x) - start
    start = with_offset(start, held_out.offset)
    if criterion.is_clearly_better(start + best_change, start + last_change, held_out):
        network, change = best, best_change
    else:
        network, change = last, last_change
    share = min(_SHRINKAGES, key=lambda share: criterion.mean_loss(start + share * change, held_out))
    if share == 0:
        return linear
    network.load_state({"unit": share * network.state()["unit"]})
    return attrs.evolve(linear, network=network)
