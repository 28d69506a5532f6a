"""Maximum likelihood as a `Problem`, and the training with early stopping that flows and DIGLMs share."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from numbers import Real
from typing import Self

import attrs
import numpy as np

from karush.core import ops, registry
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import get_backend
from karush.core.errors import InputError, check_count, check_positive
from karush.core.module import Module
from karush.core.optimizer import Optimizer
from karush.core.problem import Batch, Evaluation, Measurement, Problem
from karush.core.solver import Callback, History, Progress, Run, Training
from karush.core.storage import FilePath
from karush.plugins.flows.tabular.table_model import LatentRows, TableModel
from karush.toolkit.data import CACHE_BLOCK_ROWS, Dataset, Values
from karush.toolkit.training import (
    Cosine,
    across_workers,
    all_reduce,
    current_workers,
    host_values,
    measurement_batch,
    place_columns,
    restore,
)

OPTIMIZER = Optimizer("adam", 0.01, Cosine(warmup=0.1), clip_norm=0.5)
SIGNED_FLOOR = 0.01
"""With signed weights a fit maximises log(p + SIGNED_FLOOR q), where q has independent columns and is not trained.

Otherwise p could gain without end by falling to 0 at a row of negative weight. The optimum moves by about this share.
"""
_SNAPSHOTS = 30
_PATIENCE = 12
"""Snapshots after the best one, before a fit may stop."""
_LATEST = 3
"""The loss is still rising if this many of the last snapshots are all above the earlier ones' median."""
_AVERAGING_RADII = (0, 1, 2, 4)
"""How many snapshots on each side of the best one are tried in an average."""
_USUAL_FAN_IN = 64
_MIN_ROWS_TO_SPLIT = 20
_ENOUGH_HELD_OUT = 500
_MAX_HELD_OUT = 10_000
_STEPS_PER_ROOT_OF_ROWS = 10
_DEFAULT_STEPS_RANGE = (60, 10_000)
_SMALL_BATCH = 256
_LARGE_BATCH = 512
_MIN_ROWS_FOR_LARGE_BATCHES = 8192


@attrs.frozen(eq=False)
class ParameterPlacement:
    """Where a model's new parameters go: beside those that it has, or else where the data and arguments say."""

    like: Tensor
    backend: Backend
    dtype: str | None
    seed: int

    @classmethod
    def of(
        cls, model: Module, x: Tensor, backend: str | Backend | None = None, dtype: str | None = None, seed: int = 0
    ) -> Self:
        check_count("seed", seed, least=0)
        chosen = get_backend(model, x, backend=backend)
        existing = model.build(x, backend=chosen, dtype=dtype, seed=seed).parameters() if model.is_placed else []
        return cls(existing[0] if existing else x, chosen, dtype, seed)

    def build(self, model: Module) -> None:
        model.build(self.like, backend=self.backend, dtype=self.dtype, seed=self.seed)


class MeanLoss(Problem):
    """The weighted mean of each row's loss, plus `penalty` times the negative log of a prior over the number of rows.

    Snapshots are judged without the prior, which keeps the `penalised` matrices small. The variables are `owner`'s.
    """

    def __init__(self, owner: Module, penalised: list[Tensor], dataset: Dataset, penalty: float) -> None:
        check_positive("penalty", penalty, or_zero=True)
        self.owner = owner
        self.variables = owner.parameters()
        self.row_count = dataset.row_count
        self.is_signed = bool((dataset.total_weights < 0).any())
        """Whether some weights are negative, so that a loss with no upper bound would leave the mean no minimum."""
        self.penalty = penalty / self.row_count
        self.penalised = penalised
        self.dtype = ops.dtype(self.variables[0])
        self.data = self.place(dataset)
        self.description = f"penalty={float(penalty)!r}"

    def place(self, dataset: Dataset) -> Batch:
        """The columns of `dataset` in float64, where the variables are."""
        columns = {
            "x": dataset.x,
            "context": dataset.context,
            "y": dataset.y,
            "offset": dataset.offset,
            "weights": relative_weights(dataset),
        }
        like = ops.asarray(0, self.variables[0], "float64")
        return place_columns({name: (column, like) for name, column in columns.items() if column is not None})

    @abstractmethod
    def terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        """Each row's "objective". Any other term goes into the history, as a mean over the rows where it is not NaN."""

    def noise(self, x: Tensor, seed: Tensor = None) -> Tensor:
        """What `terms` finds as the batch's "noise", with a column for each row. Without a seed it is fixed."""
        return None

    def prior(self) -> Tensor:
        """The squares of the networks' weights, each scaled by the fan-in of its layer."""
        if not self.penalised:
            return 0.0
        flat = ops.concat([ops.reshape(matrix, (-1,)) for matrix in self.penalised])
        return ops.sum(ops.square(flat) * ops.asarray(self._relative_fan_ins, flat))

    def step_components(self) -> Sequence[object] | None:
        return [self.owner]

    def evaluate(self, batch: Batch, training: bool = True) -> Evaluation:
        # Workers share out rows along the first axis, which for the noise is the second.
        def row_losses(*columns: Tensor) -> Tensor:
            *data_columns, noise_by_row = columns
            share = {**batch, **dict(zip(self.data, data_columns, strict=True)), "noise": _transpose(noise_by_row)}
            return self.terms(share, training=True)["objective"]

        noise = self.noise(batch["x"], batch["seed"])
        losses = across_workers(row_losses, *(batch[name] for name in self.data), _transpose(noise))
        loss = ops.asarray(ops.mean(losses * ops.asarray(batch["weights"], losses)), self.variables[0])
        return Evaluation(
            objective=ops.stop_gradient(loss),
            violations=ops.zeros((0,), loss),
            loss=lambda weights: weights[0] * (loss + self.penalty * self.prior()),
        )

    def measure(self, data: Batch) -> Measurement:
        """In blocks on the host, which bounds the memory and spares a second compilation."""
        columns = {name: host_values(data[name]) for name in self.data}

        def sums_over(rows: slice) -> dict[str, tuple[float, float]]:
            return self._sums({**data, **{name: column[rows] for name, column in columns.items()}})

        team = current_workers()
        starts = range(0, len(columns["x"]), CACHE_BLOCK_ROWS)[team.rank :: team.size]
        sums = [sums_over(slice(start, start + CACHE_BLOCK_ROWS)) for start in starts]
        if not sums:
            # A worker with no block of its own still needs the terms' names.
            sums = [dict.fromkeys(sums_over(slice(1)), (0.0, 0.0))]
        totals, weights = all_reduce(np.sum([list(block.values()) for block in sums], 0)).T
        means = dict(zip(sums[0], (totals / np.where(weights > 0, weights, np.nan)).tolist(), strict=True))
        return Measurement(means.pop("objective"), metrics=means)

    def _sums(self, block: Batch) -> dict[str, tuple[float, float]]:
        """Each term's weighted sum, and the weight of the rows that have it."""
        sums = {}
        for name, values in self.terms({**block, "noise": self.noise(block["x"])}, training=False).items():
            is_counted = ~np.isnan(values) | (name == "objective")
            weights = block["weights"][is_counted]
            sums[name] = float(values[is_counted] @ weights), float(weights.sum())
        return sums

    @cached_property
    def _relative_fan_ins(self) -> Array:
        shapes = [tuple(matrix.shape) for matrix in self.penalised]
        return np.repeat([shape[-1] / _USUAL_FAN_IN for shape in shapes], list(map(math.prod, shapes)))


class Likelihood(MeanLoss):
    """-log p(x) of a flow. `owner` holds the `model`."""

    def __init__(self, owner: Module, model: TableModel, dataset: Dataset, penalty: float) -> None:
        self.model = model
        super().__init__(owner, model.body.weight_matrices() if model.body else [], dataset, penalty)

    def terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        return {"objective": -self.encode(batch).log_prob}

    def noise(self, x: Tensor, seed: Tensor = None) -> Tensor:
        return self.model.noise(x, seed)

    def encode(self, batch: Batch) -> LatentRows:
        """The batch in the latent space. With signed weights, its `log_prob` has the floor of `SIGNED_FLOOR`."""
        latent = self.model.encode(batch["x"], batch.get("context"), batch["noise"], self.dtype)
        if self.is_signed:
            floor = math.log(SIGNED_FLOOR) + self.model.independent_log_prob(batch["x"], batch["noise"], self.dtype)
            latent.log_prob = ops.logaddexp(latent.log_prob, floor)
        return latent


def relative_weights(dataset: Dataset) -> Values:
    """The rows' weights times their counts, with a mean of 1."""
    weights = dataset.total_weights
    if not weights.sum() > 0:
        raise InputError(
            f"The weights must have a sum above 0, in the training rows and in the held-out ones, but {len(dataset):,} "
            f"such rows have {float(weights.sum()):g}."
        )
    return weights / weights.mean()


def hold_out(dataset: Dataset, share: object, eligible: Values = None) -> tuple[Dataset, Dataset | None]:
    """The training rows, and a `share` of the `eligible` ones for validation.

    The default is a fifth up to 500 rows, and beyond that a tenth up to 10,000. The choice does not depend on the
    seed, so a fit that goes on from an earlier one holds out the same rows.
    """
    rows = int(dataset.row_count if eligible is None else dataset.filter(eligible).row_count)
    if share is None:
        size = (
            min(max(rows // 10, min(rows // 5, _ENOUGH_HELD_OUT)), _MAX_HELD_OUT) if rows >= _MIN_ROWS_TO_SPLIT else 0
        )
    elif isinstance(share, Real) and 0 <= float(share) < 1:
        size = min(round(float(share) * rows), rows - 1)
    else:
        raise InputError(f"validation must be held-out rows, or a share from 0 to below 1, but got {share!r}.")
    return dataset.hold_out(size, eligible)


def train(
    problem: MeanLoss,
    held_out: Dataset | None,
    *,
    seed: int,
    steps: int | None,
    batch_size: int | None,
    optimizer: object,
    callback: Callback | Sequence[Callback] | None,
    checkpoint: FilePath | None,
    default_steps: int | None = None,
    snapshots: int = _SNAPSHOTS,
) -> History:
    """Solve `problem`, and leave its variables at their best on the `held_out` rows.

    If `steps` is None, it takes `default_steps`, or fewer if the held-out loss keeps rising.
    """
    callbacks = list(callback) if isinstance(callback, Sequence) else [callback]
    if steps is None:
        # More rows bear more training before they are overfitted.
        steps = default_steps or int(np.clip(_STEPS_PER_ROOT_OF_ROWS * problem.row_count**0.5, *_DEFAULT_STEPS_RANGE))
        if held_out is not None:
            callbacks.append(_EarlyStopping())
    if batch_size is None:
        batch_size = _LARGE_BATCH if problem.row_count >= _MIN_ROWS_FOR_LARGE_BATCHES else _SMALL_BATCH
    training = Training(
        steps=steps,
        batch_size=batch_size,
        optimizer=OPTIMIZER.overridden_by(optimizer),
        seed=seed,
        snapshots=snapshots,
        validation=None if held_out is None else problem.place(held_out),
        callback=[each for each in callbacks if each is not None],
        checkpoint=checkpoint,
    )
    run: Run = registry.create("solver", "gradient").solve(problem, training)
    _restore_best(problem, run, measurement_batch(problem, training))
    return run.history


def _restore_best(problem: Problem, run: Run, validation: Batch) -> None:
    """Restore the best snapshot, or an average around it if that is better.

    Where a fit overfits before its learning rate has fallen, an average takes out the noise that is left
    (Izmailov, Podoprikhin, Garipov, Vetrov and Wilson, "Averaging weights leads to wider optima", 2018).
    """
    selector = registry.create("selector", "best")
    best = int(selector.select(run.candidates).argmax())
    windows = [run.snapshots[max(best - radius, 0) : best + radius + 1] for radius in _AVERAGING_RADII]
    averages = [[np.mean(values, 0) for values in zip(*window, strict=True)] for window in windows]
    measurements = []
    for average in averages:
        restore(problem, average)
        measurements.append(problem.measure(validation))
    restore(problem, averages[selector.select(problem.candidates(measurements)).argmax()])


class _EarlyStopping:
    """Stops a fit whose held-out objective is long past its best, and still rising."""

    def __init__(self) -> None:
        self._objectives: list[float] = []

    def __call__(self, progress: Progress) -> bool:
        self._objectives.append(progress.measurement.objective)
        since_best = self._objectives[int(np.argmin(self._objectives)) :]
        if len(since_best) <= _PATIENCE:
            return False
        return min(since_best[-_LATEST:]) > float(np.median(since_best[:-_LATEST]))


def _transpose(noise: Tensor) -> Tensor:
    return None if noise is None else ops.matrix_transpose(noise)
