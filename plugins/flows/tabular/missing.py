"""Draws from a flow given some cells of a row, by sampling-importance-resampling (Rubin, 1987).

A flow of couplings has a joint density and no conditionals. So a `LatentClassModel`, fitted to the flow's own samples,
proposes values for the missing cells, and the flow's density decides among them. That needs no training rows, and
nothing is saved for it.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
from scipy.special import softmax

from karush.core import ops
from karush.core.arrays import Array
from karush.core.module import Module
from karush.plugins.flows.tabular.fitting import Likelihood, train
from karush.plugins.flows.tabular.layout import TableLayout
from karush.plugins.flows.tabular.mixture import LatentClassModel
from karush.plugins.flows.tabular.table_model import TableModel, latin_hypercube
from karush.toolkit.data import Dataset, map_in_blocks, map_once

Exclusions: TypeAlias = Mapping[int, Sequence[float]]

_MIXTURE_ROWS = 8192
_MIN_PROPOSALS = 128
_PROPOSALS_PER_DRAW = 4
_CELLS_AT_ONCE = 2**17
"""Of the proposals. The mixture holds a few numbers for each of these and each of its classes."""
_MIXTURE_EM_ROUNDS = 6
_TRIES_WITHIN_LIMITS = 8
_MIN_SHARE_OF_COMPLETE_ROWS = 0.1
_UNIFORM_MARGIN = 1e-9
_LEAST_LOG_WEIGHT = -1e300


class ConditionalSampler:
    """For one `TableModel`, as its parameters are at the time. `digest` tells whether they have changed since."""

    def __init__(self, model: TableModel) -> None:
        self.digest = parameter_digest(model)
        self._model = model
        self._dtype = ops.dtype(model.stored_parameters()[0])
        self._mixture = LatentClassModel(model.layout, self._sample_joint(_MIXTURE_ROWS, np.random.default_rng(0)))

    def sample_missing(self, x: Array, draws: int, seed: int | np.random.Generator, excluded: Exclusions) -> Array:
        """See `SplineFlow.sample_missing`."""
        proposals = max(_MIN_PROPOSALS, _PROPOSALS_PER_DRAW * draws)
        width = self._mixture.uniforms_per_draw

        def draw_block(block: Array) -> list[Array]:
            if isinstance(seed, np.random.Generator):
                uniforms = _open_uniforms(seed, (len(block), proposals, width))
                shifts = seed.random((len(block), 1))
            else:
                uniforms = np.broadcast_to(latin_hypercube(proposals, width, seed), (len(block), proposals, width))
                shifts = np.full((len(block), 1), 0.5)
            rows, log_densities = self._mixture.propose(block, uniforms)
            log_weights = self._log_probs(rows) - log_densities
            for column, values in excluded.items():
                log_weights[np.isnan(block[:, column, None]) & np.isin(rows[:, :, column], values)] = -np.inf
            # In the order of a missing cell, evenly spaced draws are that cell's quantiles, whose mean is precise.
            order = np.argsort(rows[np.arange(len(block)), :, np.isnan(block).argmax(1)], 1, kind="stable")
            chosen = _resample(np.take_along_axis(log_weights, order, 1), (np.arange(draws) + shifts) / draws)
            return [np.take_along_axis(rows, np.take_along_axis(order, chosen, 1)[:, :, None], 1)]

        completed = np.repeat(x[:, None], draws, 1)
        is_incomplete = np.isnan(x).any(1)
        if is_incomplete.any():
            block_rows = max(_CELLS_AT_ONCE // (proposals * x.shape[1]), 1)
            (completed[is_incomplete],) = map_in_blocks(draw_block, x[is_incomplete], rows=block_rows)
        return completed.swapaxes(0, 1)

    def sample_given(self, rows: int, given: Array, random: np.random.Generator) -> Array:
        """Rows with the cells of `given`, (features,), that are not NaN.

        Where joint samples hold those values often enough, such samples are kept, which is exact.
        """
        known = np.flatnonzero(~np.isnan(given))

        def matching_samples() -> Array:
            samples = self._sample_joint(_MIXTURE_ROWS, random)
            return np.asarray(samples[(samples[:, known] == given[known]).all(1)])

        parts = [matching_samples()]
        if len(parts[0]) * _MIN_PROPOSALS < _MIXTURE_ROWS:
            return np.asarray(self.sample_missing(np.tile(given, (rows, 1)), 1, random, {})[0])
        while sum(map(len, parts)) < rows:
            parts.append(matching_samples())
        return np.concatenate(parts)[:rows]

    def _sample_joint(self, rows: int, random: np.random.Generator) -> Array:
        return self._model.sample(np.zeros((rows, 0), self._dtype), random)

    def _log_probs(self, rows: Array) -> Array:
        def score(model: TableModel, block: Array) -> list[Array]:
            return [model.encode(block, dtype=self._dtype).log_prob]

        with np.errstate(all="ignore"):
            (log_probs,) = self._model.map_rows(score, rows.reshape(-1, rows.shape[2]))
        return np.asarray(log_probs.reshape(rows.shape[:2]), float)


def parameter_digest(model: TableModel) -> bytes:
    digest = hashlib.sha256(repr(model.layout.columns).encode())
    for variable in model.stored_variables().values():
        digest.update(ops.to_numpy(variable).tobytes())
    return digest.digest()


def with_rough_values(layout: TableLayout, x: Array, distinct: Array) -> tuple[Array, Array]:
    """The training rows and the distinct ones among them, with any NaN cell filled, so that scales can be set."""
    if not np.isnan(x).any():
        return x, distinct
    random = np.random.default_rng(0)
    mixture = _fit_mixture_with_gaps(layout, distinct, random)
    return _fill_from_mixture(mixture, random, x), _fill_from_mixture(mixture, random, distinct)


def fill_gaps(
    owner: Module, model: TableModel, dataset: Dataset, held_out: Dataset | None, *, penalty: float, seed: int
) -> tuple[Dataset, Dataset | None]:
    """Both sets of rows with their NaN cells drawn from the model, which is trained on the way.

    This is stochastic EM (Celeux and Diebolt, 1985): draw the missing cells, fit to the completed rows, and repeat.
    The first draws come from a mixture that has been through several such rounds, so the flow needs only two.
    """
    parts = [dataset] if held_out is None else [dataset, held_out]
    if not any(np.isnan(part.x).any() for part in parts):
        return dataset, held_out
    sample = dataset.representative().x
    random = np.random.default_rng(seed)
    fill = partial(_fill_from_mixture, _fit_mixture_with_gaps(model.layout, sample, random), random)
    problem = Likelihood(owner, model, _filled(dataset, fill), penalty)
    validation = held_out and _filled(held_out, fill)
    train(problem, validation, seed=seed, steps=None, batch_size=None, optimizer=None, callback=None, checkpoint=None)
    fill = partial(_fill_from_flow, ConditionalSampler(model), random)
    return _filled(dataset, fill), held_out and _filled(held_out, fill)


def _filled(dataset: Dataset, fill: Callable[[Array], Array]) -> Dataset:
    return dataset.replace(x=map_once(fill, dataset.x))


def _fill_from_flow(sampler: ConditionalSampler, random: np.random.Generator, x: Array) -> Array:
    return np.asarray(sampler.sample_missing(x, 1, random, {})[0])


def _fit_mixture_with_gaps(layout: TableLayout, x: Array, random: np.random.Generator) -> LatentClassModel:
    """By stochastic EM too, from the complete rows if there are enough, and else from independent columns."""
    is_known = ~np.isnan(x)
    is_complete = is_known.all(1)
    sample = slice(None, None, len(x) // _MIXTURE_ROWS + 1)
    if is_complete.mean() >= _MIN_SHARE_OF_COMPLETE_ROWS:
        rows = x[is_complete][sample]
    else:
        others = [random.choice(values[known], len(x)) for values, known in zip(x.T, is_known.T, strict=True)]
        rows = np.where(is_known, x, np.column_stack(others))[sample]
    for _ in range(_MIXTURE_EM_ROUNDS):
        rows = _fill_from_mixture(LatentClassModel(layout, rows), random, x[sample])
    return LatentClassModel(layout, rows)


def _fill_from_mixture(mixture: LatentClassModel, random: np.random.Generator, x: Array) -> Array:
    def fill(block: Array) -> list[Array]:
        uniforms = _open_uniforms(random, (len(block), _TRIES_WITHIN_LIMITS, mixture.uniforms_per_draw))
        rows, log_densities = mixture.propose(block, uniforms)
        # A draw that was moved within a column's limits no longer keeps the relations between columns.
        return [rows[np.arange(len(block)), np.isfinite(log_densities).argmax(1)]]

    return np.asarray(map_in_blocks(fill, x, rows=max(_CELLS_AT_ONCE // (_TRIES_WITHIN_LIMITS * x.shape[1]), 1))[0])


def _open_uniforms(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return random.uniform(_UNIFORM_MARGIN, 1 - _UNIFORM_MARGIN, shape)


def _resample(log_weights: Array, ranks: Array) -> Array:
    """The proposal at each of the weighted `ranks`, (n, draws). Where the flow rules out all, they count alike."""
    log_weights = np.nan_to_num(log_weights, nan=_LEAST_LOG_WEIGHT, neginf=_LEAST_LOG_WEIGHT)
    cumulative = np.cumsum(softmax(log_weights, 1), 1)
    return np.asarray((cumulative[:, None, :-1] < ranks[:, :, None]).sum(2))
