"""A rate problem with a model and data, as a `Problem` that any solver can take.

It gives a solver the two things that the proxy-Lagrangian game needs (Cotter, Jiang and Sridharan, "Two-player games
for efficient non-convex constrained optimization", 2019): the true 0-1 violations for the multipliers, and a
differentiable surrogate loss for the model.

A step on a minibatch goes:

1. The model's scores give each row's decision.
2. The decisions are summed in each cell, which is the set of rows with one label and one value of every group column.
3. Those counts give the objective and the violations.
4. The derivative of their sum, weighted by the multipliers, is a cost for each cell and decision.
5. Each row takes its cell's cost, and the model descends the cost-sensitive surrogate loss.

`compiled` is the problem compiled for these rows: its cells, and the linear maps from their counts to the rates. A
measure is one weighting of the rows: the first counts them, and others sum a column such as a balance. A criterion is a
term of the objective that reads scores and not decisions, such as an AUC. `scratch` gives a tensor's cheapest view
for bookkeeping that needs no derivative, which may be a NumPy array.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add

import numpy as np

from karush.core import ops, registry
from karush.core.arrays import HALF_PRECISION, Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import get_backend
from karush.core.errors import InputError
from karush.core.network import Network
from karush.core.problem import Batch, Evaluation, Measurement, Problem
from karush.core.surrogate import Surrogate
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.language.expressions import Criterion
from karush.plugins.rates.select.candidates import RateCandidates
from karush.plugins.rates.train.cost_sensitive import (
    centre_costs,
    decision_indicators,
    surrogate_gradient,
    surrogate_loss,
)
from karush.plugins.rates.train.criteria import AUCS, auc_and_proxy, mean_loss, own_loss, require_own_loss
from karush.plugins.rates.train.network_scorer import NetworkScorer
from karush.plugins.rates.train.probing import find_output_bias, require_logits
from karush.plugins.rates.train.scoring import as_scores, label_tensor, score
from karush.plugins.rates.train.shifted_snapshots import RateMeasurement, gather_shifted, measure_with_shifts
from karush.plugins.rates.train.violations import RunningState, StatisticsMap, ViolationMap
from karush.toolkit.data import Values, full_column
from karush.toolkit.training import HostColumn, across_workers, minibatches, place_columns

_EXAMPLE_ROWS = 16
"""How many rows the model's last layer is probed with."""
_HELD_OUT = "held_out"
"""A batch of validation rows has a column of this name."""
WARM_UP = "warm_up"
"""A schedule of this name is 1 in the steps that descend the plain classification loss, and 0 in the others."""


class BoundProblem(Problem):
    """A rate problem joined to a model and its rows. `RateProblem.bind` makes one, for a training loop of your own.

    It merges every term into one cost for each row and decision, and applies the surrogate once. So many constraints
    cost about as much as one.

    Args:
        network: The model.
        compiled: The problem, compiled for the training rows.
        surrogate: What stands in for the 0-1 loss.
        held_out: The same for validation rows, whose batch is then `validation`.
        margins: How much to tighten each constraint in training, (constraints,).
        gradient_only: Whether a loss with the right gradient and no meaningful value will do, which is cheaper.

    Example:
        >>> import karush as ks
        >>> from karush import rates
        >>> model = ks.MLP(hidden=(), inputs=1).load_state({"weight0": [[1.0]], "bias0": [0.0]})
        >>> problem = rates.RateProblem("error()", ["recall() >= 0.75"])
        >>> bound = problem.bind(model, [-2.0, -1.0, 1.0, 2.0], [0, 1, 0, 1])
        >>> bound.measure(bound.data).violations.tolist()
        [0.25]
    """

    def __init__(
        self,
        network: Network,
        compiled: CompiledProblem,
        surrogate: Surrogate,
        held_out: CompiledProblem | None = None,
        margins: Array | None = None,
        gradient_only: bool = False,
    ) -> None:
        _require_trainable(network)
        self.network = network
        self.compiled = compiled
        self.variables = network.variables
        self.inequalities = _output_names(compiled)
        self.bias = self._inspect_model()
        """The position among `variables` of a bias that may move the threshold, if the model has one."""
        self._surrogate = surrogate
        self._gradient_only = gradient_only
        self._objective_unit = float(compiled.units[0])
        self._classes = len(compiled.cells.classes)
        self._criterion_factors = _criterion_factors(compiled)
        self._own_loss = require_own_loss(network.model) if Criterion("model_loss") in compiled.criteria else None
        if margins is None:
            margins = np.zeros(len(compiled.names))
        self.description = repr((compiled.objective, list(compiled.comparisons.values()), surrogate, margins.tolist()))

        like = network.variables[0]
        backend = get_backend(like)
        self._scratch = backend.scratch
        self._tensor = backend.tensor
        scratch_like = backend.scratch(like)
        self._state = RunningState(like)
        self._statistics = StatisticsMap(compiled, scratch_like)
        self._violations = ViolationMap(compiled, self._statistics.at_random, margins, scratch_like, self._state)
        self.data = place_columns(self._columns(compiled))
        self._error_costs = ops.asarray(_error_costs(compiled), scratch_like)

        # The rows that the multipliers follow and that snapshots are judged on.
        self._judged = compiled
        self._judged_statistics = self._statistics
        self.validation: Batch | None = None
        if held_out is not None:
            self._judged = held_out
            self._judged_statistics = StatisticsMap(held_out, scratch_like)
            marker = full_column(held_out.rows.x, 0.0)
            self.validation = place_columns({_HELD_OUT: (marker, like), **self._columns(held_out)})

    @property
    def buffers(self) -> list[Tensor]:  # type: ignore[override]
        """The model's buffers, and then the running state of ratios and maxima."""
        return [*self.network.buffers, *self._state.variables]

    @property
    def needs_warm_up(self) -> bool:
        """Whether multipliers or a ratio's slope could drive an untrained model to a constant, and labels can teach it.

        Otherwise the game's loss is itself a cross-entropy with class weights, or a smooth loss of the user's.
        """
        has_smooth_loss = any(criterion.kind not in AUCS for criterion in self.compiled.criteria)
        has_unbounded_costs = len(self.inequalities) > 0 or self.compiled.denominator_varies.any()
        return bool(has_unbounded_costs and not has_smooth_loss and (self.compiled.cells.labels >= 0).any())

    def evaluation_units(self) -> Array:
        """The compiled problem's unit for the objective and for each inequality."""
        units: Array = self.compiled.units[self.compiled.constraint_of_output]
        return units

    def step_components(self) -> Sequence[object]:
        """The model, the surrogate and any loss functions of the user's: all that `evaluate` runs of others' code."""
        functions = [each.function for each in self.compiled.criteria if each.function is not None]
        return [self.network.model, self._surrogate, *functions]

    def batches(self, size: int, seed: int = 0) -> Iterator[Batch]:
        """Endless shuffled minibatches of `size` rows, for a training loop of your own."""
        source = minibatches(self.data, size, (seed, 0))
        for step in itertools.count():
            drawn = source.draw(range(step, step + 1))
            yield source.take({name: by_step[0] for name, by_step in drawn.items()})

    def evaluate(self, batch: Batch, training: bool = True) -> Evaluation:
        """The true objective and violations as `batch` estimates them, and the surrogate loss for any multipliers."""
        is_held_out = _HELD_OUT in batch
        compiled = self._judged if is_held_out else self.compiled
        statistics = self._judged_statistics if is_held_out else self._statistics
        cells = self._scratch(batch["cells"])
        batch_scale = len(compiled.rows) / cells.shape[0]
        weights = [self._row_weights(batch, measure) for measure in range(len(compiled.cells.measures))]

        scores = across_workers(lambda x: self._scores(x, training), batch["x"])
        fixed_scores = self._scratch(scores)
        indicators = decision_indicators(fixed_scores)
        # The cells of each further measure follow those of the one before.
        places = [cells, *(cells + measure * compiled.cells.cell_count for measure in range(1, len(weights)))]
        counts = reduce(
            add,
            (
                ops.segment_sum(_scale(indicators, own_weights), own_places, statistics.cell_count)
                for own_places, own_weights in zip(places, weights, strict=True)
            ),
        )
        # The running state follows the same rows as the multipliers.
        updates = is_held_out or (training and self.validation is None)
        objective, violations, violations_vjp = self._violations(
            statistics(_scale(counts, batch_scale)), is_exact=batch_scale == 1, updates=updates
        )

        warm_up = ops.asarray(batch[WARM_UP], violations) if WARM_UP in batch else None
        if warm_up is not None:
            # The model ignores the multipliers for now, so they must not build up.
            violations = violations - warm_up * violations

        penalty = self.network.penalty() if training else None
        objective_losses = []
        for criterion, factor in self._criterion_factors.items():
            value, proxy = self._criterion(criterion, factor, batch, scores)
            objective = objective + self._scratch(value)
            objective_losses.append(proxy)
        if penalty is not None:
            objective_losses.append(_scale(ops.asarray(penalty, scores), 1 / self._objective_unit))

        def loss(multipliers: Tensor) -> Tensor:
            cell_costs = statistics.vjp(violations_vjp(ops.asarray(multipliers, fixed_scores)))
            if warm_up is not None:
                cell_costs = cell_costs + warm_up * (self._error_costs - cell_costs)
            cell_costs = _scale(centre_costs(cell_costs), batch_scale)
            by_measure = zip(places, weights, strict=True)
            row_costs = reduce(add, (_scale(ops.take(cell_costs, where), weight) for where, weight in by_measure))
            total = self._cost_sensitive_loss(scores, fixed_scores, row_costs)
            for term in objective_losses:
                total = total + ops.asarray(multipliers[0], term) * term
            return total

        return Evaluation(_scale(objective, self._objective_unit), violations, loss)

    def measure(self, data: Batch) -> Measurement:
        """The exact objective and violations on `data`, which must be the whole of `self.data` or `self.validation`."""
        compiled = self._judged if _HELD_OUT in data else self.compiled
        if data["cells"].shape[0] != len(compiled.rows):
            raise InputError("A rate problem is measured on all of its rows. Use evaluate for a batch.")
        x = compiled.rows.x if isinstance(data["x"], HostColumn) else data["x"]
        return measure_with_shifts(self.network, compiled, x)

    def candidates(self, measurements: Sequence[Measurement]) -> RateCandidates:
        """What a selector needs to know of the snapshots, from what `measure` gave for each."""
        counted = [each for each in measurements if isinstance(each, RateMeasurement)]
        numerators = np.array([each.numerators[0] for each in counted])
        denominators = np.array([each.denominators[0] for each in counted])
        return RateCandidates.of(self._judged, numerators, denominators, shifted=gather_shifted(counted))

    def _inspect_model(self) -> int | None:
        """Check the model's outputs, and return the position of a bias that may move its threshold."""
        score(self.network, self.compiled.rows.x, len(self.compiled.cells.classes))
        example = self.compiled.rows.x[:_EXAMPLE_ROWS]
        bias = find_output_bias(self.network, example)
        if bias is None:
            require_logits(self.network, example)
        # Moving the bias would change the model's own loss.
        return None if Criterion("model_loss") in self.compiled.criteria else bias

    def _scores(self, x: Tensor, training: bool) -> Tensor:
        return ops.asarray(as_scores(self.network(x, training), self._classes), self.variables[0])

    def _row_weights(self, batch: Batch, measure: int) -> Tensor:
        """In a shape that broadcasts against the scores, or None if they are all 1."""
        name = _weights_column(measure)
        if name not in batch:
            return None
        weights = self._scratch(batch[name])
        return weights if self._classes == 2 else ops.expand_dims(weights)

    def _cost_sensitive_loss(self, scores: Tensor, fixed_scores: Tensor, costs: Tensor) -> Tensor:
        gradient = surrogate_gradient(self._surrogate, fixed_scores, costs) if self._gradient_only else None
        if gradient is None:
            return surrogate_loss(self._surrogate, scores, costs)
        return ops.matmul(self._tensor(gradient), scores)

    def _columns(self, compiled: CompiledProblem) -> dict[str, tuple[Values, Tensor]]:
        """The columns of a batch, each with a tensor whose dtype and device it takes."""
        rows = compiled.rows
        like = self.variables[0]
        columns = {
            "x": (rows.x, self.network.inputs(rows.x[:1])),
            "cells": (compiled.cells.of_row, ops.asarray(0, like, "int64")),
        }
        if (rows.weights != 1).any():
            columns["weights"] = rows.weights, like
        for measure in range(1, len(compiled.cells.measures)):
            columns[_weights_column(measure)] = compiled.cells.weights[:, measure], like
        if compiled.criteria:
            columns["labels"] = np.maximum(rows.labels, 0), label_tensor(rows.labels[:1], self._classes, like)
            # Losses and AUCs count the main data set alone.
            own_weights = rows.weights * rows.own
            if (own_weights != own_weights[0]).any():
                columns["own_weights"] = own_weights / own_weights.mean(), like
        return columns

    def _criterion(self, criterion: Criterion, factor: float, batch: Batch, scores: Tensor) -> tuple[Tensor, Tensor]:
        """An AUC's or a loss's part of the objective, and its part of the loss."""
        labels = batch["labels"]
        weights = batch.get("own_weights")
        if self._own_loss is not None and criterion.kind == "model_loss":
            value = own_loss(self._own_loss, batch["x"], labels, weights)
            return factor * ops.stop_gradient(value), factor * value
        if weights is None:
            weights = ops.ones((scores.shape[0],), scores)
        if criterion.kind in AUCS:
            value, proxy = auc_and_proxy(criterion.kind, self._surrogate, scores, labels, weights)
            return factor * value, -factor * proxy
        value = mean_loss(criterion, scores, labels, weights)
        return factor * ops.stop_gradient(value), factor * value


def bind_model(
    model: object,
    compiled: CompiledProblem,
    classes: Array,
    x: object,
    surrogate: str | Surrogate,
    seed: int,
    backend: str | Backend | None,
) -> BoundProblem:
    """Get `model` ready for the rows of `compiled`, and join the two. `x` is the features as the user gave them."""
    scorer = NetworkScorer.of(model, compiled.rows, classes, x, backend, seed)
    return BoundProblem(scorer.network, compiled, registry.resolve("surrogate", surrogate, Surrogate))


def _weights_column(measure: int) -> str:
    return "weights" if measure == 0 else f"weights{measure}"


def _scale(values: Tensor, factor: Tensor) -> Tensor:
    """`values * factor`, which costs no operation if the factor is None or 1."""
    if factor is None or (isinstance(factor, float) and factor == 1):
        return values
    return values * factor


def _error_costs(compiled: CompiledProblem) -> Array:
    """The costs of each cell's decisions in the error rate. Under the logistic surrogate, they give cross-entropy."""
    labels = compiled.cells.labels
    is_wrong = (labels[:, None] != np.arange(len(compiled.cells.classes))) & (labels[:, None] >= 0)
    costs = np.zeros((len(compiled.cells.totals), len(compiled.cells.classes)))
    # The first measure counts rows, and any others sum amounts.
    costs[: len(labels)] = is_wrong / compiled.rows.weights.sum()
    return np.asarray(costs[:, 1] - costs[:, 0] if costs.shape[1] == 2 else costs)


def _require_trainable(network: Network) -> None:
    if not network.variables:
        raise InputError("The model has nothing to train. To constrain its scores, use solver='thresholds'.")
    dtype = ops.dtype(network.variables[0])
    if dtype in HALF_PRECISION:
        raise InputError(
            f"Rows cannot be counted in {dtype}. Keep the model's parameters in float32, and for mixed precision "
            "use torch.autocast or a Keras policy."
        )


def _criterion_factors(compiled: CompiledProblem) -> dict[Criterion, float]:
    """An AUC or a loss is a linear part of the objective, so the first affine function holds its factor."""
    first_function = compiled.slopes[[0]].toarray()[0]
    factors = dict(zip(compiled.criteria, first_function[len(compiled.rates) :].tolist(), strict=True))
    for criterion, factor in factors.items():
        if ((compiled.rows.labels < 0) & compiled.rows.own).any():
            raise InputError(f"{criterion} needs labels, but y is None.")
        if criterion.kind == "loss" and criterion.function is None:
            raise InputError(f"{criterion} is only a name. Pass the function itself to rates.loss.")
        if criterion.kind in AUCS and len(compiled.cells.classes) > 2:
            raise InputError(f"{criterion} needs two classes, but y has {len(compiled.cells.classes)}.")
        if criterion.kind in AUCS and factor > 0:
            raise InputError(f"A higher AUC is better, so write maximize={criterion} or minimize=1 - {criterion}.")
    return factors


def _output_names(compiled: CompiledProblem) -> tuple[str, ...]:
    """A name for each inequality. Those of a constraint that has several are numbered."""
    counts = np.bincount(compiled.constraint_of_output)[1:].tolist()
    names = []
    for name, count in zip(compiled.names, counts, strict=True):
        if count == 1:
            names.append(name)
        else:
            names.extend(f"{name} #{number}" for number in range(1, count + 1))
    return tuple(names)
