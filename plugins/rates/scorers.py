"""What turns rows and one candidate's values into decisions."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.backend import Backend
from karush.core.dispatch import get_backend
from karush.core.errors import InputError
from karush.core.module import Module
from karush.core.network import Network
from karush.core.solver import Snapshot
from karush.core.storage import Record
from karush.plugins.rates.expressions import Criterion
from karush.plugins.rates.rows import Dataset, Rows, read_rows
from karush.plugins.rates.scoring import criterion_value, decide, score
from karush.plugins.training.networks import as_network, assign_values, current_values, holding

_NEAR_TIE = 64
"""In units of rounding error."""
_MOST_EXACT_TIES = 16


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
    def model(self, values: Snapshot) -> Any: ...

    @abstractmethod
    def to_record(self) -> Record:
        """Its "model" is the object itself, which the caller drops if it cannot be stored."""


@attrs.frozen(eq=False)
class NetworkScorer(Scorer):
    network: Network
    classes: Array
    example: Array
    """A row of zeros, in the shape and dtype of the training rows."""
    columns = ()

    @classmethod
    def of(cls, model: Any, rows: Rows, classes: Array, x: Any, backend: str | Backend | None, seed: int) -> Self:
        """Get `model` ready to train on `rows`. `x` is the features as they were given."""
        chosen = get_backend(model, x, backend=backend)
        if isinstance(model, Module) and hasattr(model, "prepare"):
            labelled = rows.labels >= 0
            model.build(x, backend=chosen, seed=seed).prepare(rows.x[labelled], rows.labels[labelled])  # type: ignore[attr-defined]
        return cls(as_network(model, rows.x[:1], chosen, seed, x), classes, np.zeros_like(rows.x[:1]))

    @classmethod
    def restored(cls, model: Any, example: Array, classes: Array, values: Snapshot) -> Self:
        backend = get_backend(model)
        network = as_network(model, example, backend, like=backend.tensor(values[0]))
        saved, own = ([np.shape(each) for each in side] for side in (values, current_values(network)))
        if saved != own:
            raise InputError(f"its parameters have the shapes {saved!r:.200}, but the architecture has {own!r:.200}.")
        assign_values(network, values)
        return cls(network, classes, example)

    def read(self, data: Dataset, columns: Collection[str]) -> Rows:
        get_backend(self.network.model, data.x)
        rows = read_rows(self.classes, data, columns)
        if rows.x.shape[1:] != (shape := self.example.shape[1:]):
            raise InputError(f"The classifier takes rows of the shape {shape}, but x has the shape {np.shape(data.x)}.")
        return rows

    def decide(self, values: Snapshot, rows: Rows, chosen: Array | None = None) -> Array:
        with holding(self.network, values):
            scores = score(self.network, rows.x, len(self.classes), chosen)
            # Rounding depends on a row's batch. A row that it could tip is decided by itself.
            ties = _near_ties(scores)
            places = ties if chosen is None else chosen[ties]
            _, firsts, copies = np.unique(rows.hashes[places], return_index=True, return_inverse=True)
            if len(ties) and len(scores) > 1:
                alone = [score(self.network, rows.x, len(self.classes), places[[first]]) for first in firsts]
                scores[ties] = np.concatenate(alone)[copies]
        return decide(scores)

    def criteria(self, values: Snapshot, rows: Rows, criteria: Sequence[Criterion]) -> list[float]:
        with holding(self.network, values):
            scores = score(self.network, rows.x, len(self.classes))
            return [criterion_value(criterion, self.network, rows, scores) for criterion in criteria]

    def model(self, values: Snapshot) -> Any:
        with holding(self.network, values):
            return self.network.copy()

    def to_record(self) -> Record:
        return {"kind": "network", "model": self.network.model, "needs_model": True, "example": self.example}


def _near_ties(scores: Array) -> Array:
    top = None if scores.ndim == 1 else np.partition(scores, -2, 1)
    gaps = np.abs(scores) if top is None else top[:, -1] - top[:, -2]
    scale = 1 if top is None else 1 + np.abs(top[:, -1])
    # Many exact ties come from the model's structure, and not from rounding.
    is_structural = (gaps == 0) & (np.count_nonzero(gaps == 0) > _MOST_EXACT_TIES)
    return np.flatnonzero((gaps < _NEAR_TIE * np.finfo(scores.dtype).eps * scale) & ~is_structural)
