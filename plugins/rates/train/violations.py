"""A rate problem inside a training step: from counts of decisions to the objective and the violations, and back.

The way forward has four stages: counts to numerators and denominators, those to rates, rates to affine functions,
and those to outputs. Decisions have no derivative, so each stage also gives its vector-Jacobian product (VJP). Chained
backwards, those turn the solver's multipliers into a cost for each cell of rows and each decision, as in Narasimhan,
Cotter and Gupta, "Optimizing generalized rate metrics with three players" (2019).

`compiled` is the rate problem compiled for the rows. A cell is the set of rows with one label and one value of every
group column. An output is a sum of maxima of affine functions of the rates. Output 0 is the objective, and each other
one must be at most 0.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from scipy import sparse

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import get_backend
from karush.plugins.rates.compile.compiled_problem import CompiledProblem

VJP: TypeAlias = Callable[[Tensor], Tensor]
"""Turns weights on a stage's results into weights on its inputs."""

_MAX_DENSE_ENTRIES = 2**16
"""Up to this size, one dense product is faster than a gather and a scatter."""
_RATIO_DECAY = 0.9
"""The decay of the running mean at which a ratio is linearised."""
_MIN_DENOMINATOR = 0.002
"""Bounds a ratio's slope while there are hardly any positive decisions."""
_TINY = 1e-12
"""Stands in for a denominator of 0, so that 0 / 0 is 0."""

_SQUARE_DECAY = 0.99
"""The decay of the running mean square that scales the steps of a maximum's dual weights."""
_OBJECTIVE_STEP = 0.006
_CONSTRAINT_STEP = 0.01
"""A dual weight's usual step, on a log scale."""
_OBJECTIVE_DAMPING = 0.08
_CONSTRAINT_DAMPING = 0.005
"""The lead below which those steps shrink. It is small for a constraint, which has to be met exactly."""
_MIN_DUAL_SHARE = 1e-3
"""The least part of an even share that a function keeps, so that it can soon come back."""


class RunningState:
    """The variables that the stages keep from step to step. As buffers of the problem, checkpoints hold them."""

    def __init__(self, like: Tensor) -> None:
        self._backend = get_backend(like)
        self._like = like
        self.variables: list[Tensor] = []
        self.assign = self._backend.assign

    def add(self, values: Array) -> Tensor:
        variable = self._backend.variable(values.astype(ops.dtype(self._like)), False, str(self._like.device))
        self.variables.append(variable)
        return self._backend.scratch(variable)


class LinearMap:
    """A fixed matrix, kept as a list of entries once it is large."""

    def __init__(self, matrix: sparse.sparray, like: Tensor) -> None:
        self._height, self._width = matrix.shape
        self._dense = None
        if self._height * self._width <= _MAX_DENSE_ENTRIES:
            self._dense = ops.asarray(matrix.toarray(), like)
        else:
            entries = sparse.coo_array(matrix)
            self._factors = ops.asarray(entries.data, like)
            self._rows = ops.asarray(entries.row, like, "int64")
            self._columns = ops.asarray(entries.col, like, "int64")

    def __call__(self, vector: Tensor) -> Tensor:
        if self._dense is not None:
            return ops.matmul(self._dense, vector)
        return ops.segment_sum(ops.take(vector, self._columns) * self._factors, self._rows, self._height)

    def vjp(self, weights: Tensor) -> Tensor:
        if self._dense is not None:
            return ops.matmul(weights, self._dense)
        return ops.segment_sum(ops.take(weights, self._rows) * self._factors, self._columns, self._width)


class StatisticsMap:
    """From each cell's weight of decisions to the scaled numerators, then the denominators if any varies.

    The scales are those of the whole data set, so a minibatch gives an unbiased estimate even if it has no row of a
    group. With two classes only positive decisions are counted, and the rest is an offset.
    """

    def __init__(self, compiled: CompiledProblem, like: Tensor) -> None:
        maps = [compiled.numerators]
        if compiled.denominator_varies.any():
            maps.append(compiled.denominators)
        matrix = sparse.vstack([sparse.diags_array(1 / compiled.sizes) @ each for each in maps], "csc")
        totals = compiled.cells.totals
        self.cell_count = len(totals)
        """The cells of all measures, one measure after another."""
        self._classes = len(compiled.cells.classes)
        self.at_random = matrix @ np.repeat(totals / self._classes, self._classes)
        """The statistics of a classifier that picks every class equally often."""
        if self._classes == 2:
            if_negative = matrix[:, ::2]
            if_positive = matrix[:, 1::2]
            self._offsets = ops.asarray(if_negative @ totals, like)
            self._map = LinearMap(if_positive - if_negative, like)
        else:
            self._offsets = ops.asarray(0.0, like)
            self._map = LinearMap(matrix, like)

    def __call__(self, counts: Tensor) -> Tensor:
        flat = counts if self._classes == 2 else ops.reshape(counts, (-1,))
        return self._map(flat) + self._offsets

    def vjp(self, weights: Tensor) -> Tensor:
        costs = self._map.vjp(weights)
        return costs if self._classes == 2 else ops.reshape(costs, (self.cell_count, self._classes))


class Ratios:
    """Rates whose denominators depend on the decisions, such as precision.

    A ratio of minibatch estimates is biased. So n / d is replaced by its tangent r + (n - r d) / d0, where r and d0
    are the ratio and the denominator at a running mean of both.
    """

    def __init__(self, compiled: CompiledProblem, start: Array, like: Tensor, state: RunningState) -> None:
        self._state = state
        self._rate_count = len(compiled.rates)
        self._varies = ops.asarray(compiled.denominator_varies, like)
        self._running_mean = state.add(start)

    def __call__(self, statistics: Tensor, is_exact: bool, updates: bool) -> tuple[Tensor, VJP]:
        mean = statistics if is_exact else self._running_mean * _RATIO_DECAY + statistics * (1 - _RATIO_DECAY)
        if updates:
            self._state.assign(self._running_mean, mean)
        numerators = statistics[: self._rate_count]
        denominators = statistics[self._rate_count :]
        # A fixed denominator is 1 after scaling, and its rate is the numerator itself.
        mean_denominators = mean[self._rate_count :] * self._varies + (1 - self._varies)
        mean_ratios = mean[: self._rate_count] / ops.clip(mean_denominators, _TINY) * self._varies
        slopes = 1 / ops.clip(mean_denominators, _MIN_DENOMINATOR)

        def vjp(weights: Tensor) -> Tensor:
            return ops.concat([weights * slopes, -weights * slopes * mean_ratios])

        return mean_ratios + (numerators - mean_ratios * denominators) * slopes, vjp


class Maxima:
    """Outputs from affine functions. A maximum is a weighted mean whose dual weights move towards the larger ones.

    That is the dual of a slack variable. It stays linear in a minibatch's estimates, where a plain maximum of noisy
    values would be biased. The weights take exponentiated-gradient steps, scaled as in RMSProp, because rates swing
    wildly while the scores are still close together, and weights that followed them would drive the model's units to
    zero.
    """

    def __init__(self, compiled: CompiledProblem, like: Tensor, state: RunningState) -> None:
        max_of_affine = compiled.max_of_affine
        outputs = compiled.output_of_max[max_of_affine]
        self._state = state
        self._max_of_affine = ops.asarray(max_of_affine, like, "int64")
        self._outputs = ops.asarray(outputs, like, "int64")
        self._maximum_count = int(max_of_affine[-1]) + 1
        self._output_count = int(outputs[-1]) + 1

        is_objective = outputs == 0
        maximum_ends = np.cumsum(np.bincount(max_of_affine[is_objective])).tolist()
        self._objective_maxima = list(pairwise([0, *maximum_ends]))
        # The sum of squares is their mean divided by 1 - decay, which saves an operation in each step.
        rescaling = (1 - _SQUARE_DECAY) ** 0.5
        steps = np.where(is_objective, _OBJECTIVE_STEP, _CONSTRAINT_STEP) / rescaling
        damping = np.where(is_objective, _OBJECTIVE_DAMPING, _CONSTRAINT_DAMPING) / rescaling
        self._steps = ops.asarray(steps, like)
        self._damping = ops.asarray(damping**2, like)

        even_shares = 1 / np.bincount(max_of_affine)[max_of_affine]
        self._floor = ops.asarray(even_shares * _MIN_DUAL_SHARE, like)
        self._duals = state.add(even_shares)
        self._squares = state.add(np.ones_like(even_shares))

    def __call__(self, functions: Tensor, updates: bool) -> tuple[Tensor, Tensor, VJP]:
        weighted = self._duals * functions
        if updates:
            self._update_duals(functions - self._sums_by_maximum(weighted))
        first, *others = (ops.max(functions[start:stop]) for start, stop in self._objective_maxima)
        violations = ops.segment_sum(weighted, self._outputs, self._output_count)[1:]
        return sum(others, first), violations, self._vjp

    def _vjp(self, weights: Tensor) -> Tensor:
        return ops.take(weights, self._outputs) * self._duals

    def _update_duals(self, leads: Tensor) -> None:
        """`leads` is how far each function is above the weighted mean of those in its maximum."""
        self._state.assign(self._squares, self._squares * _SQUARE_DECAY + leads * leads)
        growth = ops.exp(leads * (self._squares + self._damping) ** -0.5 * self._steps)
        grown = ops.maximum(self._duals * growth, self._floor)
        self._state.assign(self._duals, grown / self._sums_by_maximum(grown))

    def _sums_by_maximum(self, values: Tensor) -> Tensor:
        """For each function, the sum over those in its maximum."""
        if self._maximum_count == 1:
            return ops.sum(values)
        return ops.take(ops.segment_sum(values, self._max_of_affine, self._maximum_count), self._max_of_affine)


class ViolationMap:
    """From a `StatisticsMap`'s results to the objective and the violations, leaving out AUCs and losses."""

    def __init__(
        self, compiled: CompiledProblem, start: Array, margins: Array, like: Tensor, state: RunningState
    ) -> None:
        self._functions = LinearMap(compiled.slopes[:, : len(compiled.rates)], like)
        self._offsets = ops.asarray(compiled.offsets_with_margins(margins), like)
        self._ratios = Ratios(compiled, start, like, state) if compiled.denominator_varies.any() else None
        has_maxima = len(compiled.offsets) > len(compiled.constraint_of_output)
        self._maxima = Maxima(compiled, like, state) if has_maxima else None

    def __call__(self, statistics: Tensor, *, is_exact: bool, updates: bool) -> tuple[Tensor, Tensor, VJP]:
        """`is_exact` says that the statistics are those of all rows. With `updates`, the running state moves on."""
        rates = statistics
        rates_vjp: VJP = _identity
        if self._ratios:
            rates, rates_vjp = self._ratios(statistics, is_exact, updates)
        functions = self._functions(rates) + self._offsets
        if self._maxima:
            objective, violations, outputs_vjp = self._maxima(functions, updates)
        else:
            objective = functions[0]
            violations = functions[1:]
            outputs_vjp = _identity

        def vjp(weights: Tensor) -> Tensor:
            return rates_vjp(self._functions.vjp(outputs_vjp(weights)))

        return objective, violations, vjp


def _identity(weights: Tensor) -> Tensor:
    return weights
