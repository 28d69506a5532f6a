"""A rate problem for a training loop that runs the model itself, as a Lightning or a Trainer step does.

Each row's weight and cell, which stands for its label and groups, are kept here, so that the loop passes only its
logits and the positions of their rows. The "model" is the identity. The problem was compiled with each row's position
as its one feature, which shows the rows that were dropped for a weight of 0.
"""

from typing import Any

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import get_backend
from karush.core.errors import InputError
from karush.core.network import Network, logits_of
from karush.core.problem import Batch, Evaluation, Measurement
from karush.core.surrogate import Surrogate
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.train.bound_problem import BoundProblem


class LogitsProblem(BoundProblem):
    """A rate problem joined to labels and groups, but to no model. `RateProblem.bind_labels` makes one.

    Args:
        compiled: The problem, compiled for the rows that have a weight.
        row_count: How many rows were bound, with those of weight 0.
        surrogate: What stands in for the 0-1 loss.
        like: A tensor with the dtype and the device of the logits, or None.

    Example:
        >>> import karush as ks
        >>> from karush import rates
        >>> bound = rates.RateProblem("error()", ["recall() >= 0.75"]).bind_labels([0, 1, 0, 1])
        >>> logits = ks.get_backend().tensor([-2.0, -1.0, 1.0, 2.0])
        >>> float(bound.evaluate_logits(logits, rows=[0, 1, 2, 3]).violations[0])
        0.25
    """

    def __init__(self, compiled: CompiledProblem, row_count: int, surrogate: Surrogate, like: Tensor) -> None:
        super().__init__(_Identity(like), compiled, surrogate)
        self._row_count = row_count
        kept_rows = np.asarray(compiled.rows.x)[:, 0].astype(np.int64)
        columns = {name: column[:] for name, column in self.data.items() if name != "x"}
        self._by_row = columns if len(kept_rows) == row_count else self._with_weightless_rows(columns, kept_rows)

    def evaluate_logits(self, logits: Any, rows: Tensor) -> Evaluation:
        """What a solver's `step` takes, for one batch.

        Args:
            logits: The model's output for the batch: (batch,), (batch, classes), or an object with `logits`.
            rows: The position of each of its rows in the `y` that was bound, (batch,). They should be a uniform sample.
        """
        logits = logits_of(logits)
        backend = get_backend(logits, *self.variables)
        rows = ops.asarray(rows if ops.is_tensor(rows) else np.asarray(rows), self.variables[0], "int64")
        if len(rows.shape) != 1 or rows.shape[0] != logits.shape[0]:
            raise InputError(f"rows needs one position for each of the logits, but has the shape {tuple(rows.shape)}.")
        if backend.on_host(rows) and not 0 <= int(ops.min(rows)) <= int(ops.max(rows)) < self._row_count:
            raise InputError(f"rows must be positions from 0 to {self._row_count - 1:,} in the y that was bound.")
        return self.evaluate({"x": logits, **{name: ops.take(column, rows) for name, column in self._by_row.items()}})

    def measure(self, data: Batch) -> Measurement:
        raise InputError("A problem with no model cannot score its rows. Give evaluate_logits the logits of all rows.")

    def _inspect_model(self) -> None:
        return None

    def _with_weightless_rows(self, columns: dict[str, Tensor], kept_rows: Array) -> dict[str, Tensor]:
        """The columns for all rows that were bound. A batch has some weightless ones, so the others count for more."""
        like = self.variables[0]
        places = np.zeros(self._row_count, np.int64)
        places[kept_rows] = np.arange(len(kept_rows))
        factors = np.zeros(self._row_count)
        factors[kept_rows] = self._row_count / len(kept_rows)
        ones = ops.ones((len(kept_rows),), like)
        expanded = {}
        for name, column in {"weights": ones, "own_weights": ones, **columns}.items():
            values = ops.take(column, places)
            expanded[name] = values if name in ("cells", "labels") else values * ops.asarray(factors, like)
        return expanded


class _Identity(Network):
    """Its input is the logits. Its one variable is never read, and only says where the problem's state lies."""

    def __init__(self, like: Tensor) -> None:
        backend = get_backend(like)
        is_float64 = like is not None and ops.dtype(like) == "float64"
        device = None if like is None else str(like.device)
        self.model = None
        self.variables = [backend.variable(np.zeros(1, np.float64 if is_float64 else np.float32), True, device)]
        self.buffers = []

    def __call__(self, x: Tensor, training: bool = False) -> Tensor:
        return x

    def copy(self) -> None:
        return None

    def inputs(self, x: Array) -> Tensor:
        return ops.asarray(x, self.variables[0])
