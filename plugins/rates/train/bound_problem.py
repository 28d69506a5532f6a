"""A rate problem with a model and data, as a `Problem` that any solver can take."""

from collections.abc import Iterator, Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import get_backend
from karush.core.errors import InputError
from karush.core.network import Network
from karush.core.problem import Batch, Evaluation, Measurement, Problem
from karush.plugins.rates.compile.program import Program
from karush.plugins.rates.language.expressions import Criterion
from karush.plugins.rates.select.candidates import RateCandidates
from karush.plugins.rates.train.costs import Counter, Memory, Outputs
from karush.plugins.rates.train.criteria import AUCS, area_and_proxy, mean_loss
from karush.plugins.rates.train.scoring import as_scores, find_bias, label_tensor, model_loss, require_logits, score
from karush.plugins.rates.train.shifted_snapshots import RateMeasurement, gather_variants, measure_with_variants
from karush.plugins.rates.train.surrogates import Surrogate, centred, indicators, surrogate_gradient, surrogate_loss
from karush.toolkit.data.lazy import Values, filled
from karush.toolkit.training.batches import HostColumn, minibatches, placed
from karush.toolkit.training.workers import across_workers

_EXAMPLE_ROWS = 16


class BoundProblem(Problem):
    """Merges every term into one cost for each row and decision, and applies the surrogate once.

    `validation` holds the batch of held-out rows, if there are any. `margins` tighten the constraints in training.
    With `gradient_only`, the loss has the right gradient but no meaningful value, which is cheaper.
    """

    def __init__(
        self,
        network: Network,
        program: Program,
        surrogate: Surrogate,
        held_out: Program | None = None,
        margins: Array | None = None,
        gradient_only: bool = False,
    ) -> None:
        if not network.variables:
            raise InputError("The model has nothing to train. To constrain its scores, use solver='thresholds'.")
        if "16" in (kind := ops.dtype(network.variables[0])):
            raise InputError(
                f"Rows cannot be counted in {kind}. Keep the model's parameters in float32, and for mixed precision "
                "use torch.autocast or a Keras policy."
            )
        self.network, self.program, self._surrogate = network, program, surrogate
        self._classes, like = len(program.tally.classes), network.variables[0]
        backend, memory = get_backend(like), Memory(like)
        self._scratch, self._tensor = backend.scratch, backend.tensor
        small = self._scratch(like)
        self.bias = _inspect(network, program)
        self._gradient_only = gradient_only
        self._factors = _criterion_factors(program)
        self._programs = [program, *([held_out] if held_out else [])]
        self._counters = [Counter(each, small) for each in self._programs]
        margins = np.zeros(len(program.names)) if margins is None else margins
        self._outputs = Outputs(program, self._counters[0], margins, small, memory)
        self.variables, self._memory = network.variables, memory
        self.inequalities = _output_names(program)
        self.description = repr((program.objective, list(program.comparisons.values()), surrogate, margins.tolist()))
        self.data = self._columns(program)
        self.validation: Batch | None = None
        if held_out is not None:
            self.validation = self._columns(held_out, held_out=(filled(held_out.rows.x, np.float32(0)), like))

    @property
    def buffers(self) -> list[Tensor]:  # type: ignore[override]
        return [*self.network.buffers, *self._memory.variables]

    def batches(self, size: int, seed: int = 0) -> Iterator[Batch]:
        """Endless shuffled minibatches, for a training loop of your own."""
        source = minibatches(self.data, size, (seed, 0))
        for step in range(2**62):
            yield source.take({name: drawn[0] for name, drawn in source.draw(range(step, step + 1)).items()})

    def evaluate(self, batch: Batch, training: bool = True) -> Evaluation:
        side, cells = int("held_out" in batch), self._scratch(batch["cells"])
        counter, scale = self._counters[side], len(self._programs[side].rows) / cells.shape[0]
        scores = across_workers(lambda x: self._scores(x, training), batch["x"])
        weights = self._scratch(batch["weights"]) if "weights" in batch else None
        if weights is not None and self._classes > 2:
            weights = ops.expand_dims(weights)
        plain = self._scratch(scores)
        counts = ops.segment_sum(_scaled(indicators(plain), weights), cells, counter.cells)
        learns = bool(side) or (training and self.validation is None)
        objective, violations, pull = self._outputs(counter(_scaled(counts, scale)), scale == 1, learns)
        penalty = self.network.penalty() if training else None
        extras = [self._criterion(criterion, factor, batch, scores) for criterion, factor in self._factors.items()]
        proxies = [proxy for _, proxy in extras] + ([] if penalty is None else [ops.asarray(penalty, scores)])

        def loss(multipliers: Tensor) -> Tensor:
            by_cell = _scaled(centred(counter.pull(pull(ops.asarray(multipliers, plain)))), scale)
            total = self._loss(scores, plain, _scaled(ops.take(by_cell, cells), weights))
            for proxy in proxies:
                total = total + ops.asarray(multipliers[0], proxy) * proxy
            return total

        for value, _ in extras:
            objective = objective + self._scratch(value)
        return Evaluation(objective, violations, loss)

    def measure(self, data: Batch) -> Measurement:
        program = self._programs["held_out" in data]
        if data["cells"].shape[0] != len(program.rows):
            raise InputError("A rate problem is measured on all of its rows. Use evaluate for a batch.")
        return measure_with_variants(
            self.network, program, program.rows.x if isinstance(data["x"], HostColumn) else data["x"]
        )

    def candidates(self, measurements: Sequence[Measurement]) -> RateCandidates:
        counted = [each for each in measurements if isinstance(each, RateMeasurement)]
        numerators = np.array([each.numerators[0] for each in counted])
        denominators = np.array([each.denominators[0] for each in counted])
        return RateCandidates.of(self._programs[-1], numerators, denominators, variants=gather_variants(counted))

    def _scores(self, x: Tensor, training: bool) -> Tensor:
        return ops.asarray(as_scores(self.network(x, training), self._classes), self.variables[0])

    def _loss(self, scores: Tensor, plain: Tensor, costs: Tensor) -> Tensor:
        gradient = surrogate_gradient(self._surrogate, plain, costs) if self._gradient_only else None
        if gradient is None:
            return surrogate_loss(self._surrogate, scores, costs)
        return ops.matmul(self._tensor(gradient), scores)

    def _columns(self, program: Program, **columns: tuple[Values, Tensor]) -> Batch:
        rows, like = program.rows, self.variables[0]
        columns["x"] = rows.x, self.network.inputs(rows.x[:1])
        columns["cells"] = program.tally.cells, ops.asarray(0, like, "int64")
        if (rows.weights != 1).any():
            columns["weights"] = rows.weights, like
        if program.criteria:
            columns["labels"] = np.maximum(rows.labels, 0), label_tensor(rows.labels[:1], self._classes, like)
            if ((own := rows.weights * rows.own) != own[0]).any():
                columns["own_weights"] = own / own.mean(), like
        return placed(columns)

    def _criterion(self, criterion: Criterion, factor: float, batch: Batch, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Its part of the objective, and of the loss."""
        labels, weights = batch["labels"], batch.get("own_weights")
        if criterion.kind == "model_loss":
            value = model_loss(self.network, batch["x"], labels, weights)
            return factor * ops.stop_gradient(value), factor * value
        weights = ops.ones((scores.shape[0],), scores) if weights is None else weights
        if criterion.kind in AUCS:
            value, proxy = area_and_proxy(criterion.kind, self._surrogate, scores, labels, weights)
            return factor * value, -factor * proxy
        value = mean_loss(criterion, scores, labels, weights)
        return factor * ops.stop_gradient(value), factor * value


def _scaled(values: Tensor, factor: Tensor) -> Tensor:
    return values if factor is None or (isinstance(factor, float) and factor == 1) else values * factor


def _inspect(network: Network, program: Program) -> int | None:
    """Check the model's outputs, and return the position of a bias that may move its threshold."""
    score(network, program.rows.x, len(program.tally.classes))
    example = program.rows.x[:_EXAMPLE_ROWS]
    if (bias := find_bias(network, example)) is None:
        require_logits(network, example)
    return None if Criterion("model_loss") in program.criteria else bias


def _criterion_factors(program: Program) -> dict[Criterion, float]:
    """A criterion is a linear part of the objective, so it has one factor, which the first piece holds."""
    factors = dict(zip(program.criteria, program.slopes[[0]].toarray()[0, len(program.rates) :].tolist(), strict=True))
    for criterion, factor in factors.items():
        if ((program.rows.labels < 0) & program.rows.own).any():
            raise InputError(f"{criterion} needs labels, but y is None.")
        if criterion.kind == "loss" and criterion.function is None:
            raise InputError(f"{criterion} is only a name. Pass the function itself to rates.loss.")
        if criterion.kind in AUCS and len(program.tally.classes) > 2:
            raise InputError(f"{criterion} needs two classes, but y has {len(program.tally.classes)}.")
        if criterion.kind in AUCS and factor > 0:
            raise InputError(f"A higher AUC is better, so write maximize={criterion} or minimize=1 - {criterion}.")
    return factors


def _output_names(program: Program) -> tuple[str, ...]:
    owners = program.constraint_of_output[1:] - 1
    counts, places = np.bincount(owners), np.arange(len(owners)) - np.searchsorted(owners, owners)
    return tuple(
        program.names[owner] + (f" #{place + 1}" if counts[owner] > 1 else "")
        for owner, place in zip(owners, places, strict=True)
    )
