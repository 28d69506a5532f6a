"""The density of a table's rows as a product of each cell's distribution given those before it."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.backend import Backend
from karush.core.dispatch import backend_for_loading
from karush.core.errors import InputError, check_count
from karush.core.module import Module
from karush.core.solver import History
from karush.core.storage import Record, Saveable
from karush.plugins.flows.autoregressive.drawing import UNIFORMS_PER_CELL, RowDrawer
from karush.plugins.flows.autoregressive.network import ConditionalNetwork
from karush.plugins.flows.autoregressive.schema import Levels, Schema
from karush.plugins.flows.autoregressive.training import AnyOrderLikelihood, score_in_fixed_order, train_network
from karush.plugins.flows.bijectors.base import MAX_FEATURES
from karush.plugins.flows.tabular.calibration import Calibration, check_false_alarm_rate
from karush.plugins.flows.tabular.checks import check_sample_size
from karush.plugins.flows.tabular.fitting import hold_out
from karush.plugins.flows.tabular.table_model import latin_hypercube
from karush.toolkit.data import Dataset, map_in_blocks, map_once

DEFAULT_HIDDEN = (64, 128, 128)

_ROWS_DRAWN_AT_ONCE = 2048


class AutoregressiveDensity(Module, Saveable):
    """A density over rows of numbers and category codes, in which a number may be missing.

    It is fitted in a framework, and gives all its answers with NumPy. `fit` makes one.

    Attributes:
        history: The fit's losses.
        calibration: The thresholds of `is_outlier`, if the fit held out any rows.
    """

    def __init__(self, schema: Schema, hidden: Sequence[int]) -> None:
        if not hidden:
            raise InputError("hidden must have at least one width, such as (64, 128, 128).")
        for width in hidden:
            check_count("A hidden layer's width", width)
        self.schema = schema
        self.hidden = tuple(hidden)
        self.network = ConditionalNetwork(schema.marginals, hidden)
        self.history: History = {}
        self.calibration: Calibration | None = None

    @classmethod
    def fit(
        cls,
        dataset: Dataset,
        categories: Mapping[int, Levels],
        *,
        hidden: Sequence[int] | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        optimizer: object = None,
        validation: float | None = None,
        backend: str | Backend | None = None,
        seed: int = 0,
    ) -> Self:
        """Maximise the likelihood, and keep the snapshot that is best on held-out rows.

        Args:
            dataset: Its x has NaN for a missing number. Its weights may be signed.
            categories: By position, the columns that hold codes.

        The other arguments are those of `TableDensity`.
        """
        dataset = dataset.check(features="gaps", signed=True).drop_weightless().canonical()
        check_count("The number of columns", dataset.x.shape[1], most=MAX_FEATURES)
        training, held_out = hold_out(dataset, validation)
        # The held-out rows take no part in the marginals either, or they would score higher than new rows do.
        model = cls(Schema.fit(training, categories), DEFAULT_HIDDEN if hidden is None else hidden)
        model.build(backend=backend, seed=seed)
        problem = AnyOrderLikelihood(model.network, model.schema, training)
        model.history = train_network(problem, held_out, steps, batch_size, optimizer, seed)
        if held_out is not None:
            scores = map_once(lambda rows: model._log_densities(rows, np.zeros(rows.shape, bool))[1], held_out.x)
            model.calibration = Calibration.from_scores(np.asarray(scores), held_out)
        return model

    def log_prob(self, x: Array, is_unknown: Array) -> Array:
        """log p of the cells that are not unknown, (n,). Both arguments have the shape (n, features).

        A NaN in a cell that is not unknown counts as the outcome "missing", which has a probability of its own.
        """
        return self._log_densities(x, is_unknown)[0]

    def is_outlier(self, x: Array, is_unknown: Array, false_alarm_rate: float) -> Array:
        """Which rows have a density that only this share of held-out rows fell to, or an unknown cell."""
        calibration = check_false_alarm_rate(self.calibration, false_alarm_rate)
        _, scores = self._log_densities(x, is_unknown)
        return np.asarray(is_unknown.any(1) | ~np.isfinite(scores) | (calibration.p_values(scores) <= false_alarm_rate))

    def sample(self, rows: int, given: Array, random: np.random.Generator) -> Array:
        """New rows, (rows, features), with the cells of `given`, (features,), that are not NaN."""
        check_sample_size(rows, self.schema.features)
        network = self._host_network()
        samples = np.empty((rows, self.schema.features))
        for start in range(0, rows, _ROWS_DRAWN_AT_ONCE):
            count = min(_ROWS_DRAWN_AT_ONCE, rows - start)
            uniforms = random.random((len(self.schema), UNIFORMS_PER_CELL, count))
            drawer = RowDrawer(self.schema, network, given[None], uniforms, needs_values=False)
            samples[start : start + count] = drawer.draw()
        return samples

    def sample_missing(self, x: Array, draws: int, seed: int | np.random.Generator = 0) -> Array:
        """Values for the NaN cells of `x` given the others, as (draws, n, features).

        With a number as the seed, all rows share one stratified set of random numbers. So a row's draws depend on no
        other row, and their mean is precise. With a generator, each row has its own.
        """
        network = self._host_network()
        shape = len(self.schema), UNIFORMS_PER_CELL

        def draw_block(block: Array) -> list[Array]:
            if isinstance(seed, np.random.Generator):
                uniforms = seed.random((*shape, len(block) * draws))
            else:
                shared = latin_hypercube(draws, math.prod(shape), seed).T.reshape(*shape, draws)
                uniforms = np.tile(shared, len(block))
            rows = RowDrawer(self.schema, network, block, uniforms, needs_values=True).draw()
            return [rows.reshape(len(block), draws, x.shape[1])]

        (completed,) = map_in_blocks(draw_block, x, rows=max(_ROWS_DRAWN_AT_ONCE // draws, 1))
        return np.asarray(completed.swapaxes(0, 1))

    def to_record(self) -> Record:
        return {
            "schema": self.schema.to_record(),
            "hidden": self.hidden,
            "state": self.state(),
            "history": self.history,
            "calibration": self.calibration and attrs.asdict(self.calibration),
        }

    @classmethod
    def from_record(cls, record: Record, architecture: object = None) -> Self:
        model = cls(Schema.from_record(record["schema"]), record["hidden"])
        model.history = record["history"]
        model.calibration = record["calibration"] and Calibration(**record["calibration"])
        return model.build(backend=backend_for_loading(model)).load_state(record["state"])

    def _host_network(self) -> ConditionalNetwork:
        """A copy in NumPy's float32, so that each parameter leaves its framework once in a call."""
        network = self.network.on_host()
        network.replace_variables({name: value.astype(np.float32) for name, value in network.state().items()})
        return network

    def _log_densities(self, x: Array, is_unknown: Array) -> tuple[Array, Array]:
        """Each row's log-density, and the same without the columns' units."""
        values, unknown = self.schema.values(x, is_unknown)
        # In float32, a product's rounding would depend on how many other rows are scored.
        log_probs = score_in_fixed_order(self.network.on_host(), self.schema.encode(values, unknown).astype(float))
        is_counted = ~unknown
        for residual in self.schema.identities:
            # A known residual stands for the column after it.
            is_counted[residual + 1] &= unknown[residual]
        totals = np.zeros((2, len(x)))
        for variable, marginal in enumerate(self.schema.marginals):
            totals += np.where(is_counted[variable], marginal.log_prob(values[variable], log_probs[:, variable]), 0)
        return totals[0], totals[1]
