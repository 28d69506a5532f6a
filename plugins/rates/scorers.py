"""What turns rows and one candidate's values into decisions."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.backend import Backend
from karush.core.dispatch import backend_of, get_backend
from karush.core.errors import InputError
from karush.core.module import Module
from karush.core.network import Network
from karush.core.solver import Snapshot
from karush.core.storage import Record
from karush.plugins.rates.compile.rows import Dataset, Rows, read_rows
from karush.plugins.rates.language.expressions import Criterion
from karush.plugins.rates.train.scoring import criterion_value, decide, output_with, score
from karush.toolkit.data.lazy import Values, lazily
from karush.toolkit.data.sampling import representative
from karush.toolkit.data.spool import positions
from karush.toolkit.training.networks import as_network, assign_values, current_values, holding
from karush.toolkit.training.workers import alone

_NEAR_TIE = 64
"""In units of rounding error."""
_MAX_EXACT_TIES = 16
_ROUNDING = 0.01
"""How far two devices may differ in a model's output."""


class Scorer(ABC):
    classes: Array
    columns: tuple[str, ...] = ()
    """The group columns that a decision needs."""

    @abstractmethod
    def read(self, data: Dataset, columns: Collection[str]) -> Rows: ...

    @abstractmethod
    def decide(self, values: Snapshot, rows: Rows, chosen: Array | None = None) -> Array:
        """The class that one candidate gives to each row, or to the `chosen` ones."""

    @abstractmethod
    def criteria(self, values: Snapshot, rows: Rows, criteria: Sequence[Criterion]) -> list[float]: ...

    @abstractmethod
    def model(self, values: Snapshot, alone: bool) -> Any:
        """What a candidate stands for. If it is `alone`, this may be the model that was passed in."""

    def shift(self, values: Snapshot) -> float | Array:
        """What a candidate adds to the scores of its `model`. With more than two classes, it may differ by class."""
        return 0.0

    @abstractmethod
    def to_record(self, values: Snapshot) -> Record:
        """With one candidate's `values`. Its "model" is the object, which the caller drops if it cannot be stored."""


@attrs.frozen(eq=False)
class NetworkScorer(Scorer):
    """A candidate holds the network's values. One more entry, if there is one, is added to the scores."""

    network: Network
    classes: Array
    example: Array
    """A row of zeros, in the shape and dtype of the training rows."""
    columns = ()

    @classmethod
    def of(cls, model: Any, rows: Rows, classes: Array, x: Any, backend: str | Backend | None, seed: int) -> Self:
        """Get `model` ready to train on `rows`. `x` is the features as they were given."""
        if not isinstance(model, Module) and not backend_of(model):
            raise InputError(
                f"To train, a model must be a karush.Module, torch.nn.Module or keras.Model, but got {model!r:.200}. "
                "To constrain a fitted estimator, a function or scores, pass solver='thresholds'."
            )
        chosen = get_backend(model, x, backend=backend)
        if isinstance(model, Module) and hasattr(model, "prepare"):
            labelled = rows.take(positions(rows.labels >= 0)) if (rows.labels < 0).any() else rows
            with alone():
                model.build(x, backend=chosen, seed=seed).prepare(*representative(labelled.x, labelled.labels))
        return cls(as_network(model, rows.x[:1], chosen, seed, x), classes, np.zeros_like(rows.x[:1]))

    @classmethod
    def restored(cls, model: Any, example: Array, classes: Array, values: Snapshot) -> Self:
        backend = get_backend(model)
        network = as_network(model, example, backend, like=backend.tensor(values[0]))
        saved, own = ([np.shape(each) for each in side] for side in (values, current_values(network)))
        if saved not in (own, [*own, ()], [*own, classes.shape]):
            raise InputError(f"its parameters have the shapes {saved!r:.200}, but the architecture has {own!r:.200}.")
        assign_values(network, values[: len(own)])
        network.refresh()
        return cls(network, classes, example)

    def read(self, data: Dataset, columns: Collection[str]) -> Rows:
        get_backend(self.network.model, data.x)
        rows = read_rows(self.classes, data, columns)
        if rows.x.shape[1:] != (shape := self.example.shape[1:]):
            raise InputError(f"The classifier takes rows of the shape {shape}, but x has the shape {np.shape(data.x)}.")
        return rows

    @property
    def size(self) -> int:
        return len(self.network.variables) + len(self.network.buffers)

    def shift(self, values: Snapshot) -> float | Array:
        if len(values) == self.size:
            return 0.0
        return values[-1] if np.ndim(values[-1]) else float(values[-1])

    def scores(self, values: Snapshot, rows: Rows) -> Values:
        """Without the candidate's shift."""
        with holding(self.network, values[: self.size]):
            return score(self.network, rows.x, len(self.classes))

    def decide(self, values: Snapshot, rows: Rows, chosen: Array | None = None) -> Array:
        def scores_of(places: Array | None) -> Array:
            return np.asarray(score(self.network, rows.x, len(self.classes), places) + self.shift(values))

        with holding(self.network, values[: self.size]):
            scores = scores_of(chosen)
            # Rounding depends on a row's batch. A row that it could tip is decided by itself.
            ties = _near_ties(scores, self.shift(values))
            if len(ties) and len(scores) > 1:
                places = ties if chosen is None else chosen[ties]
                _, firsts, copies = np.unique(rows.hashes[places], return_index=True, return_inverse=True)
                scores[ties] = np.concatenate([scores_of(places[[first]]) for first in firsts])[copies]
        return np.asarray(decide(scores))

    def criteria(self, values: Snapshot, rows: Rows, criteria: Sequence[Criterion]) -> list[float]:
        with holding(self.network, values[: self.size]):
            unshifted = score(self.network, rows.x, len(self.classes))
            scores = lazily(lambda block: block.astype(float) + self.shift(values), unshifted)
            return [criterion_value(criterion, self.network, rows, scores) for criterion in criteria]

    def model(self, values: Snapshot, alone: bool) -> Any:
        with holding(self.network, values[: self.size]):
            if (separate := self.network.copy()) is not None:
                return separate
        if not alone:
            raise InputError(f"{type(self.network.model).__name__} cannot be copied. Give it a working get_config.")
        assign_values(self.network, values[: self.size])
        return self.network.model

    def to_record(self, values: Snapshot) -> Record:
        model = {"kind": "network", "model": self.network.model, "needs_model": True}
        return {**model, "example": self.example, "output": self._output(values)}

    def require_output(self, values: Snapshot, saved: Array) -> None:
        """Parameters of the right shapes may still belong to other activations, or to other fixed constants."""
        found = self._output(values)
        if found.shape != saved.shape or not np.allclose(found, saved, _ROUNDING, _ROUNDING, equal_nan=True):
            raise InputError(
                f"the architecture is not the one that was fitted. With the saved parameters it gives "
                f"{found.ravel()[:3]} for a row of zeros, where that one gave {saved.ravel()[:3]}."
            )

    def _output(self, values: Snapshot) -> Array:
        return output_with(self.network, values[: self.size], self.example)


def _near_ties(scores: Array, shift: float | Array) -> Array:
    top = None if scores.ndim == 1 else np.partition(scores, -2, 1)
    gaps = np.abs(scores) if top is None else top[:, -1] - top[:, -2]
    scale = 1 + float(np.abs(shift).max()) + (0 if top is None else np.abs(top[:, -1]))
    # Many exact ties come from the model's structure, and not from rounding.
    is_structural = (gaps == 0) & (np.count_nonzero(gaps == 0) > _MAX_EXACT_TIES)
    return np.flatnonzero((gaps < _NEAR_TIE * np.finfo(scores.dtype).eps * scale) & ~is_structural)
