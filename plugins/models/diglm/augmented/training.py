"""Trains a `FeatureNetwork` on the labels alone, which costs far less than a step of the flow."""

import math
from abc import abstractmethod
from collections.abc import Callable

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.optimizer import Optimizer, Schedule
from karush.core.problem import Batch, Evaluation
from karush.core.solver import Callback, History
from karush.plugins.flows.tabular import MeanLoss, ParameterPlacement, train
from karush.plugins.models.diglm.augmented.network import FeatureNetwork
from karush.plugins.models.diglm.signed import cap_losses
from karush.toolkit.data import Dataset, Values, map_in_blocks, map_once

_LEARNING_RATE = 0.0125
_MIN_DECAY_STEPS = 80
_DECAY_EPOCHS = 3
"""Weight decay forgets over this many passes through the rows, or `_MIN_DECAY_STEPS` if that is longer."""
_BATCH_LIMITS = (128, 1024)


@attrs.frozen(eq=False)
class NetworkSettings:
    """The arguments of a fit that reach the flow and the networks. None stands for the default."""

    place: ParameterPlacement
    penalty: float
    steps: int | None
    batch_size: int | None
    optimizer: object


class NetworkLoss(MeanLoss):
    """A label's loss under a `FeatureNetwork`. Its batches come from `network_rows`.

    Args:
        roughness_weight: Of the embeddings' squares, against the negative log-likelihood of all rows.
    """

    def __init__(self, network: FeatureNetwork, dataset: Dataset, roughness_weight: float) -> None:
        super().__init__(network, [], dataset, roughness_weight)
        self.network = network

    @abstractmethod
    def label_losses(self, changes: Tensor, batch: Batch) -> Tensor:
        """Each row's loss, (n,), from the members' outputs, (members, n, outputs)."""

    def loss_unit(self, batch_loss: Tensor) -> Tensor:
        """What turns the loss into a negative log-likelihood."""
        return 1.0

    def terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        changes = self.network.member_outputs(ops.astype(batch["x"], self.dtype), batch["context"])
        if not training:
            return {"objective": self.label_losses(ops.mean(changes, 0, keepdims=True), batch)}
        losses = self.label_losses(changes, batch)
        if self.is_signed:
            losses = cap_losses(losses, batch["weights"], self.loss_unit(ops.stop_gradient(ops.mean(losses))))
        return {"objective": losses}

    def evaluate(self, batch: Batch, training: bool = True) -> Evaluation:
        labels_alone = super().evaluate(batch, training)
        unit = self.loss_unit(labels_alone.objective)

        def loss(weights: Tensor) -> Tensor:
            return labels_alone.loss(weights) / unit + self.penalty * self.network.roughness(self.variables[0])

        return attrs.evolve(labels_alone, loss=loss)

    def step_components(self) -> None:
        """A family may be the user's own, so a step is never replayed."""


def network_rows(network: FeatureNetwork, rows: Dataset, predictor: Values, offset: Values) -> Dataset:
    """`rows` with the network's dense inputs as x, their places as the context, and a new `offset`."""
    columns = network.columns

    def inputs(x: Array, own_predictor: Array) -> list[Array]:
        encoded = columns.encode(x)
        return [np.hstack([encoded.places, network.dense_inputs(encoded, own_predictor)])]

    together = map_rows(inputs, rows.x, predictor)
    count = len(columns.sizes)
    dense = map_once(lambda block: block[:, count:], together)
    return rows.replace(x=dense, context=map_once(lambda block: block[:, :count], together), offset=offset)


def map_rows(function: Callable[..., list[Array]], *columns: Values) -> Values:
    """The one result of a row-wise function, computed in blocks. It is on disk if the columns are."""
    return map_once(lambda *block: map_in_blocks(function, *block)[0], *columns)


def batch_size_for(rows: float) -> int:
    """The power of two near 3 sqrt(rows). More rows show weaker effects, which need steadier gradients."""
    return int(np.clip(2 ** round(math.log2(3 * math.sqrt(rows))), *_BATCH_LIMITS))


def train_network(
    problem: NetworkLoss,
    held_out: Dataset | None,
    settings: NetworkSettings,
    *,
    steps: int,
    schedule: Schedule,
    snapshots: int,
    callback: Callback | None,
) -> History:
    """Leave the network at its best on the `held_out` rows. `settings` may overrule `steps` and `schedule`."""
    batch_size = settings.batch_size or batch_size_for(problem.row_count)
    decay_steps = max(_DECAY_EPOCHS * problem.row_count / batch_size, _MIN_DECAY_STEPS)
    optimizer = Optimizer("adam", _LEARNING_RATE, schedule, weight_decay=1 / (_LEARNING_RATE * decay_steps))
    return train(
        problem,
        held_out,
        seed=settings.place.seed,
        steps=settings.steps or steps,
        batch_size=batch_size,
        optimizer=optimizer.overridden_by(settings.optimizer),
        callback=callback,
        checkpoint=None,
        snapshots=snapshots,
    )
