"""Trains one network for both the joint density and its conditionals.

Rows are scored and sampled in one fixed order. In training, a row first reveals a random set of its cells in a random
order, and then the rest in the fixed one, which is just how cells are drawn given others. See Shih, Sadigh and Ermon,
"Training and inference on any-order autoregressive models the right way" (2022).
"""

import math

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import get_backend
from karush.core.errors import check_count
from karush.core.optimizer import Optimizer
from karush.core.problem import Batch
from karush.core.solver import History
from karush.plugins.flows.autoregressive.marginals import EncodedCells
from karush.plugins.flows.autoregressive.network import ConditionalNetwork
from karush.plugins.flows.autoregressive.schema import Schema
from karush.plugins.flows.tabular.discrete import UNSEEN_LOG_PROB
from karush.plugins.flows.tabular.fitting import SIGNED_FLOOR, MeanLoss, relative_weights, train
from karush.toolkit.data import Dataset, map_in_blocks, map_once, map_widening
from karush.toolkit.training import Cosine, place_columns

OPTIMIZER = Optimizer("adam", 0.01, Cosine(warmup=0.05), clip_norm=2.0)

_WEIGHT_DECAY_PER_EPOCH = 4.0
"""Spread over the steps of an epoch, it acts as a prior does: less, the more rows there are."""
_SHARE_IN_FIXED_ORDER = 0.3
_SHARE_IN_RANDOM_ORDER = 0.1
"""The other rows lie between these two, mostly with few cells given, as most calls of `sample` have."""
_MAX_TRAINING_CELLS = 10_000_000
"""How many cells a default fit trains on at most, which bounds its time."""
_CELLS_PER_BATCH = 2000
_MIN_BATCH_SIZE = 32
_MAX_BATCH_SIZE = 128
_STEPS_PER_ROOT_OF_ROWS = 40
_MIN_STEPS = 100
_STEPS_PER_BEST_STEP = 2
_SNAPSHOTS_RANGE = (5, 30)
_ROWS_TRAINED_PER_ROW_MEASURED = 8
"""Keeps the snapshots to a small part of a fit's time."""
_CELLS_AT_ONCE = 2**12
"""Cells that are scored together, whose layers then fit in the cache."""


class AnyOrderLikelihood(MeanLoss):
    """-log p of a row's cells. In training, each row has an order of its own."""

    def __init__(self, network: ConditionalNetwork, schema: Schema, dataset: Dataset) -> None:
        self.schema = schema
        self._network = network
        super().__init__(network, [], dataset, penalty=0.0)

    def place(self, dataset: Dataset) -> Batch:
        def encode(rows: Array) -> Array:
            return self.schema.encode(*self.schema.values(rows, np.zeros(rows.shape, bool)))

        # A table that is too large for memory once encoded goes to disk, so that it is encoded only once.
        cells = map_once(np.asarray, map_widening(encode, dataset.x))
        like = self.variables[0]
        return place_columns({"x": (cells, like), "weights": (relative_weights(dataset), like)})

    def terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        cells = _as_cells(batch["x"])
        if training:
            log_probs = self._network.log_probs(cells, self._orders(batch["noise"]))
        else:
            # A held-out row may have an outcome that no training row has.
            log_probs = np.maximum(score_in_fixed_order(self._network, batch["x"]).T, UNSEEN_LOG_PROB)
        if self.is_signed:
            floor = math.log(SIGNED_FLOOR) + self._network.marginal_log_probs(cells)
            log_probs = ops.logaddexp(log_probs, floor)
        return {"objective": -ops.sum(log_probs, 0)}

    def noise(self, x: Tensor, seed: Tensor = None) -> Tensor:
        if seed is None:
            return None
        return get_backend(x).uniform((len(self.schema) + 1, ops.shape(x)[0]), seed, x)

    def _orders(self, noise: Tensor) -> Tensor:
        """For each row, which variable precedes which, as `ConditionalNetwork.log_probs` takes it."""
        uniforms = ops.matrix_transpose(noise)
        times = uniforms[:, 1:]
        progress = (uniforms[:, :1] - _SHARE_IN_FIXED_ORDER) / (1 - _SHARE_IN_FIXED_ORDER - _SHARE_IN_RANDOM_ORDER)
        share_given = ops.square(ops.clip(progress, 0, 1))
        times = ops.where(times < share_given, times, 1 + ops.arange(len(self.schema), times))
        return ops.asarray(times[:, None, :] < times[:, :, None], times)


def score_in_fixed_order(network: ConditionalNetwork, encoded: Array) -> Array:
    """Each cell's log-probability, (n, variables), for NumPy rows from `Schema.encode`."""
    count = encoded.shape[2]
    precedes = np.tri(count, k=-1, dtype=encoded.dtype)

    def score(block: Array) -> list[Array]:
        return [network.log_probs(_as_cells(block), precedes).T]

    if not len(encoded):
        return np.zeros((0, count))
    return np.asarray(map_in_blocks(score, encoded, rows=max(_CELLS_AT_ONCE // count, _MIN_BATCH_SIZE))[0])


def _as_cells(encoded: Tensor) -> EncodedCells:
    return EncodedCells(*ops.unstack(ops.permute_dims(encoded, (1, 2, 0))))


def train_network(
    problem: AnyOrderLikelihood,
    held_out: Dataset | None,
    steps: int | None,
    batch_size: int | None,
    optimizer: object,
    seed: int,
) -> History:
    """`train`, with defaults that follow the numbers of rows and columns."""
    variables = len(problem.schema)
    if batch_size is None:
        batch_size = int(np.clip(_CELLS_PER_BATCH // variables, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE))
    check_count("batch_size", batch_size)
    affordable_steps = _MAX_TRAINING_CELLS // (batch_size * variables)
    useful_steps = int(_STEPS_PER_ROOT_OF_ROWS * math.sqrt(problem.row_count))
    default_steps = max(min(affordable_steps, useful_steps), _MIN_STEPS)
    rows_measured = problem.row_count if held_out is None else len(held_out)
    weight_decay = _WEIGHT_DECAY_PER_EPOCH * min(batch_size / problem.row_count, 1)

    def run(steps: int | None) -> History:
        snapshots = (steps or default_steps) * batch_size / (_ROWS_TRAINED_PER_ROW_MEASURED * rows_measured)
        return train(
            problem,
            held_out,
            seed=seed,
            steps=steps,
            default_steps=default_steps,
            batch_size=batch_size,
            optimizer=attrs.evolve(OPTIMIZER, weight_decay=weight_decay).overridden_by(optimizer),
            callback=None,
            checkpoint=None,
            snapshots=int(np.clip(snapshots, *_SNAPSHOTS_RANGE)),
        )

    start = problem.owner.state()
    history = run(steps)
    shorter_steps = max(_STEPS_PER_BEST_STEP * int(history["step"][history["objective"].argmin()]), _MIN_STEPS)
    if steps is not None or held_out is None or shorter_steps >= default_steps:
        return history
    # The network began to overfit while its learning rate was high. A shorter schedule lets it settle there.
    problem.owner.load_state(start)
    return run(shorter_steps)
