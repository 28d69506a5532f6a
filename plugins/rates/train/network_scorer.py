"""Decisions by a differentiable model, whose candidates are snapshots of its parameters.

A fitted classifier is a random mixture of candidates that share one network. To score with a candidate, its values are
put into the network for the time of the call. A candidate may also have a shift, which is added to its scores to move
the threshold. That goes into the output bias if the network has one, and is else kept as a last, further array.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.backend import Backend
from karush.core.dispatch import backend_for_loading, backend_of, get_backend
from karush.core.errors import InputError
from karush.core.model import DifferentiableModel
from karush.core.module import Module
from karush.core.network import Network
from karush.core.solver import Snapshot
from karush.core.storage import Record
from karush.plugins.rates.compile.rows import CodedRows, read_rows
from karush.plugins.rates.language.expressions import Criterion
from karush.plugins.rates.scorer import Scorer, require_row_shape
from karush.plugins.rates.train.probing import output_with
from karush.plugins.rates.train.scoring import criterion_value, decide, score
from karush.toolkit.data import Dataset, InputLayout, Values, map_lazily, representative_rows, true_positions
from karush.toolkit.training import alone, as_network, assign_values, current_values, holding

_NEAR_TIE = 64
"""A decision by less than this many rounding errors could depend on the row's batch."""
_MAX_EXACT_TIES = 16
"""More exact ties than this come from the model's structure, and not from rounding."""
_DEVICE_TOLERANCE = 0.01
"""How far two devices may differ in a model's output."""


@attrs.frozen(eq=False)
class NetworkScorer(Scorer):
    """A candidate holds the network's variables and buffers. A further entry, if any, is added to the scores."""

    network: Network
    classes: Array
    example: Array
    """A row of zeros, in the shape and dtype of the training rows."""
    bias: int | None = None
    """Where a candidate holds the variable that shifts its scores, if one does."""
    layout: InputLayout | None = None
    """How a row packs the model's inputs, if it has several."""
    columns = ()

    @classmethod
    def of(
        cls, model: Any, rows: CodedRows, classes: Array, x: object, backend: str | Backend | None, seed: int
    ) -> Self:
        """Get `model` ready to train on `rows`. `x` is the features as they were given."""
        if not isinstance(model, Module) and not backend_of(model):
            raise InputError(
                f"To train, a model must be a karush.Module, torch.nn.Module or keras.Model, but got {model!r:.200}. "
                "To constrain a fitted estimator, a function or scores, pass solver='thresholds'."
            )
        chosen_backend = get_backend(model, x, backend=backend)
        if isinstance(model, DifferentiableModel):
            has_label = rows.labels >= 0
            labelled = rows if has_label.all() else rows.take(true_positions(has_label))
            with alone():
                model.build(x, backend=chosen_backend, seed=seed)
                model.prepare(*representative_rows(labelled.x, labelled.labels))
        network = as_network(model, rows.x[:1], chosen_backend, seed, x, rows.data.layout)
        return cls(network, classes, np.zeros_like(rows.x[:1]), layout=rows.data.layout)

    @classmethod
    def from_record(cls, record: Record, model: Any, classes: Array, values: Snapshot) -> Self:
        # An `architecture` is the user's own code, which may call a framework.
        backend = get_backend(model) if record["model"] is None else backend_for_loading(model)
        layout = InputLayout(**record["layout"]) if record.get("layout") else None
        network = as_network(model, record["example"], backend, like=backend.tensor(values[0]), layout=layout)
        saved_shapes = [np.shape(each) for each in values]
        own_shapes = [np.shape(each) for each in current_values(network)]
        # The last entry may be a shift, of all scores or for each class.
        if saved_shapes not in (own_shapes, [*own_shapes, ()], [*own_shapes, classes.shape]):
            raise InputError(
                f"its parameters have the shapes {saved_shapes!r:.200}, but the architecture has {own_shapes!r:.200}."
            )
        assign_values(network, values[: len(own_shapes)])
        network.refresh()
        scorer = cls(network, classes, record["example"], layout=layout)
        if record["model"] is None:
            scorer._require_output(values, record["output"])
        return scorer

    @property
    def size(self) -> int:
        """How many of a candidate's arrays are the network's."""
        return len(self.network.variables) + len(self.network.buffers)

    @property
    def absorbs_shifts(self) -> bool:
        return self.bias is not None

    @property
    def is_outside_model(self) -> bool:
        return not isinstance(self.network.model, Module)

    def read(self, data: Dataset, columns: Collection[str]) -> CodedRows:
        if backend_of(data.x):
            get_backend(self.network.model, data.x)  # Refuses a tensor of the other framework.
        rows = read_rows(self.classes, data, columns)
        _require_layout(rows.data.layout, self.layout)
        require_row_shape(rows, self.example.shape[1:], data.x)
        return rows

    def scores(self, values: Snapshot, rows: CodedRows) -> Values:
        with holding(self.network, values[: self.size]):
            scores = score(self.network, rows.x, len(self.classes))
        return scores + self.shift(values)

    def decide(self, values: Snapshot, rows: CodedRows, chosen: Array | None = None) -> Array:
        shift = self.shift(values)

        def scores_at(places: Array | None) -> Array:
            return np.asarray(score(self.network, rows.x, len(self.classes), places) + shift)

        with holding(self.network, values[: self.size]):
            scores = scores_at(chosen)
            # Rounding depends on a row's batch. A row that it could tip is decided by itself.
            ties = _near_ties(scores, shift)
            if len(ties) and len(scores) > 1:
                places = ties if chosen is None else chosen[ties]
                _, distinct, copies = np.unique(rows.hashes[places], return_index=True, return_inverse=True)
                scores[ties] = np.concatenate([scores_at(places[[row]]) for row in distinct])[copies]
        return np.asarray(decide(scores))

    def criteria(self, values: Snapshot, rows: CodedRows, criteria: Sequence[Criterion]) -> list[float]:
        with holding(self.network, values[: self.size]):
            unshifted = score(self.network, rows.x, len(self.classes))
            scores = map_lazily(lambda block: block.astype(float) + self.shift(values), unshifted)
            return [criterion_value(criterion, self.network, rows, scores) for criterion in criteria]

    def add_shift(self, values: Snapshot, shift: float | Array) -> Snapshot:
        if self.bias is None:
            return [*values, np.array(shift)]
        shifted = list(values)
        shifted[self.bias] = np.array(values[self.bias])
        # With two outputs, the score is the second minus the first, so a single shift goes to the last.
        shifted[self.bias].reshape(-1)[-np.size(shift) :] += shift
        return shifted

    def shift(self, values: Snapshot) -> float | Array:
        if len(values) == self.size:
            return 0.0
        return values[-1] if np.ndim(values[-1]) else float(values[-1])

    def model(self, values: Snapshot, is_only_member: bool) -> Any:
        with holding(self.network, values[: self.size]):
            separate = self.network.copy()
        if separate is not None:
            return separate
        if not is_only_member:
            raise InputError(f"{type(self.network.model).__name__} cannot be copied. Give it a working get_config.")
        assign_values(self.network, values[: self.size])
        return self.network.model

    @cached_property
    def scoring_model(self) -> Any:
        # Its user may move a model out of NumPy, which would leave the network with stale variables.
        return self.network.model if backend_of(self.network.model) else self.network.copy()

    def to_record(self, values: Snapshot) -> Record:
        return {
            "kind": "network",
            "model": self.scoring_model,
            "needs_model": True,
            "example": self.example,
            "layout": self.layout and attrs.asdict(self.layout),
            "output": self._example_output(values),
        }

    def _require_output(self, values: Snapshot, saved: Array) -> None:
        """Parameters of the right shapes may still belong to other activations, or to other fixed constants."""
        found = self._example_output(values)
        tolerance = _DEVICE_TOLERANCE
        if found.shape != saved.shape or not np.allclose(found, saved, tolerance, tolerance, equal_nan=True):
            raise InputError(
                f"the architecture is not the one that was fitted. With the saved parameters it gives "
                f"{found.ravel()[:3]} for a row of zeros, where that one gave {saved.ravel()[:3]}."
            )

    def _example_output(self, values: Snapshot) -> Array:
        return output_with(self.network, values[: self.size], self.example)


def _require_layout(given: InputLayout | None, fitted: InputLayout | None) -> None:
    described = ["one array" if layout is None else layout.describe() for layout in (given, fitted)]
    if described[0] != described[1]:
        raise InputError(f"The classifier takes {described[1]} as x, but got {described[0]}.")


def _near_ties(scores: Array, shift: float | Array) -> Array:
    """The rows whose decisions rounding could change."""
    scale: float | Array = 1 + float(np.abs(shift).max())
    if scores.ndim == 1:
        gaps = np.abs(scores)
    else:
        ranked = np.partition(scores, -2, 1)
        gaps = ranked[:, -1] - ranked[:, -2]
        scale = scale + np.abs(ranked[:, -1])
    is_near = gaps < _NEAR_TIE * np.finfo(scores.dtype).eps * scale
    if np.count_nonzero(gaps == 0) > _MAX_EXACT_TIES:
        is_near &= gaps != 0
    return np.flatnonzero(is_near)
