"""Maximum likelihood as a `Problem`, and the fit that flows and DIGLMs share."""

import math
from functools import cached_property
from typing import Any, Self

import attrs
import numpy as np

from karush.core import ops, registry
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import get_backend
from karush.core.errors import check_count, check_positive
from karush.core.module import Module
from karush.core.optimizer import Optimizer
from karush.core.problem import Batch, Evaluation, Measurement, Problem
from karush.core.solver import History, Progress, Run, Training
from karush.plugins.flows.tabular.rows import Rows, select
from karush.plugins.flows.tabular.table_model import TableModel
from karush.toolkit.data.inputs import BLOCK_ROWS
from karush.toolkit.training.batches import host_values, placed
from karush.toolkit.training.feed import Feed
from karush.toolkit.training.schedules import Cosine
from karush.toolkit.training.snapshots import restore
from karush.toolkit.training.workers import across_workers, all_reduce, current_workers

OPTIMIZER = Optimizer("adam", 0.01, Cosine(warmup=0.1), clip_norm=0.5)
_SNAPSHOTS = 30
_USUAL_FAN_IN = 64
_PATIENCE = 12


@attrs.frozen(eq=False)
class Placement:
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
        made = model.build(x, backend=chosen, dtype=dtype, seed=seed).parameters() if model.backend else []
        return cls(made[0] if made else x, chosen, dtype, seed)

    def build(self, model: Module) -> None:
        model.build(self.like, backend=self.backend, dtype=self.dtype, seed=self.seed)


class Likelihood(Problem):
    """The mean of -log p(x) over weighted rows. The variables are those of `owner`, which holds `model`.

    They descend that plus `penalty` times the negative log of a prior, divided by the number of rows.
    """

    def __init__(self, owner: Module, model: TableModel, rows: Rows, penalty: float) -> None:
        check_positive("penalty", penalty, or_zero=True)
        self.variables, self.model = owner.parameters(), model
        self.penalty = penalty / len(rows["x"])
        self.penalised = network_weights(model.body)
        self.dtype = ops.dtype(self.variables[0])
        self.data = self.tensors(rows)

    def tensors(self, rows: Rows) -> Batch:
        scaled = {**rows, "weights": rows["weights"] / rows["weights"].mean()}
        like = ops.asarray(0, self.variables[0], "float64")
        return placed({name: (column, like) for name, column in scaled.items()})

    def terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        """Each row's "objective". Any other term goes into the history, as a mean over the rows where it is not NaN."""
        return {"objective": -self.model.encode(batch["x"], batch.get("context"), batch["noise"], self.dtype).log_prob}

    def prior(self) -> Tensor:
        """The squares of the networks' weights, each scaled by the number of inputs that its unit adds up."""
        if not self.penalised:
            return 0.0
        flat = ops.concat([ops.reshape(weight, (-1,)) for weight in self.penalised])
        return ops.sum(ops.square(flat) * ops.asarray(self._fan_ins, flat))

    @cached_property
    def _fan_ins(self) -> Array:
        shapes = [tuple(weight.shape) for weight in self.penalised]
        return np.repeat([shape[-1] / _USUAL_FAN_IN for shape in shapes], list(map(math.prod, shapes)))

    def evaluate(self, batch: Batch, training: bool = True) -> Evaluation:
        def objective(*columns: Tensor) -> Tensor:
            share = {**batch, **dict(zip(self.data, columns, strict=False)), "noise": _transposed(columns[-1])}
            return self.terms(share, training=True)["objective"]

        noise = _transposed(self.model.noise(batch["x"], batch["seed"]))
        losses = across_workers(objective, *(batch[name] for name in self.data), noise)
        loss = ops.asarray(ops.mean(losses * ops.asarray(batch["weights"], losses)), self.variables[0])
        return Evaluation(
            ops.stop_gradient(loss),
            ops.zeros((0,), loss),
            lambda weights: weights[0] * (loss + self.penalty * self.prior()),
        )

    def measure(self, data: Batch) -> Measurement:
        """In blocks on the host, which bounds the memory and spares a second compilation."""
        rows, team = {name: host_values(data[name]) for name in self.data}, current_workers()
        starts = range(0, len(rows["x"]), BLOCK_ROWS)
        # A worker with no block of its own learns the terms' names from one row.
        parts = [slice(at, at + BLOCK_ROWS) for at in starts[team.rank :: team.size]]
        sums = [self._sums({**data, **select(rows, part)}) for part in parts or [slice(1)]]
        totals, weights = all_reduce(np.sum([[*each.values()] for each in sums], 0) * bool(parts)).T
        means = dict(zip(sums[0], (totals / np.where(weights > 0, weights, np.nan)).tolist(), strict=True))
        return Measurement(means.pop("objective"), metrics=means)

    def _sums(self, block: Batch) -> dict[str, tuple[float, float]]:
        """Each term's weighted sum, and the weight of the rows that have it."""
        terms, sums = self.terms({**block, "noise": self.model.noise(block["x"])}, training=False), {}
        for name, values in terms.items():
            known = ~np.isnan(values) | (name == "objective")
            sums[name] = float(values[known] @ block["weights"][known]), float(block["weights"][known].sum())
        return sums


def _transposed(noise: Tensor) -> Tensor:
    return None if noise is None else ops.matrix_transpose(noise)


def network_weights(module: Module | None) -> list[Tensor]:
    variables = module.variables() if module else {}
    return [each for name, each in variables.items() if "weight" in name.rpartition(".")[2] and len(each.shape) == 2]


def train(
    problem: Likelihood,
    held: Rows | None,
    *,
    steps: int | None,
    batch_size: int | None,
    optimizer: object,
    callback: Any,
    **settings: Any,
) -> History:
    """Solve `problem`, and leave its variables at their best on the `held` rows. `settings` go to `Training`."""
    rows = problem.data["x"].shape[0]
    callbacks = callback if isinstance(callback, list | tuple) else [callback]
    training = Training(
        steps=_default_steps(rows) if steps is None else steps,
        batch_size=(512 if rows >= 8192 else 256) if batch_size is None else batch_size,
        optimizer=OPTIMIZER.overridden_by(optimizer),
        snapshots=_SNAPSHOTS,
        validation=None if held is None else problem.tensors(held),
        callback=[*callbacks, _Patience() if steps is None and held is not None else None],
        **settings,
    )
    run: Run = registry.create("solver", "gradient").solve(problem, training)
    _restore_best(problem, run, Feed(problem, training).judged())
    return run.history


def _default_steps(rows: int) -> int:
    """More rows bear more training before they are overfitted."""
    return int(np.clip(10 * rows**0.5, 60, 10_000))


def _restore_best(problem: Problem, run: Run, judged: Batch) -> None:
    """Early stopping, among the best snapshot and averages around it.

    Where a fit overfits before its learning rate has fallen, an average takes out the noise that is left
    (Izmailov, Podoprikhin, Garipov, Vetrov and Wilson, "Averaging weights leads to wider optima", 2018).
    """
    selector = registry.create("selector", "best")
    best = int(selector.select(run.candidates).argmax())
    windows = [run.snapshots[max(best - reach, 0) : best + reach + 1] for reach in (0, 1, 2, 4)]
    averages = [[np.mean(values, 0) for values in zip(*window, strict=True)] for window in windows]
    measurements = []
    for average in averages:
        restore(problem, average)
        measurements.append(problem.measure(judged))
    restore(problem, averages[selector.select(problem.candidates(measurements)).argmax()])


class _Patience:
    """Stops a fit whose held-out objective has risen while its training goes on."""

    def __init__(self) -> None:
        self._objectives: list[float] = []

    def __call__(self, progress: Progress) -> bool:
        self._objectives.append(progress.measurement.objective)
        best = int(np.argmin(self._objectives))
        since = self._objectives[best:]
        return len(since) > _PATIENCE and min(since[-3:]) > float(np.median(since[:-3]))
