"""The network that gives one cell's distribution from any set of the row's other cells.

Each known cell adds an embedding to the row's state, and a residual network reads the state for the column that is
asked for. The states before every column of an order are partial sums, so one pass scores a whole row. This is the
order-agnostic NADE of Uria, Murray and Larochelle, "A deep and tractable density estimator" (2014).

A column's distribution is a mixture of its bins and, for a number, of logistic distributions over its normal score.
The bins can favour any level or point mass, and the logistics follow the other columns closely. A value's probability
is the mixture's mass on its interval, as in Salimans, Karpathy, Chen and Kingma, "PixelCNN++" (2017).
"""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

import numpy as np
from scipy.special import logit, ndtri, softmax

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.module import Module, check_layer
from karush.plugins.flows.autoregressive.marginals import UNKNOWN_BIN, EncodedCells, MarginalModel, NumberMarginal

_COMPONENTS = 6
_INITIAL_MEANS = ndtri((np.arange(_COMPONENTS) + 0.5) / _COMPONENTS)[:, None]
_INITIAL_LOG_SCALE = -1.4
_LOG_SCALE_RANGE = (-8.0, 2.0)
_INITIAL_SHARE_OF_BINS = 0.01
_KNOT_SPACING = 0.5
_SCORE_KNOTS = _KNOT_SPACING * np.arange(-5, 6)
"""The centres of the hat functions by which a score is embedded, beside the score itself."""
_HAT_HEIGHT = 0.5
"""Below 1, so that a smooth effect is learnt before a jagged one."""
_MAX_SCORE = 4.0
_EMBEDDING_SCALE = 0.5
_BIN_EMBEDDING_SCALE = 0.1
_BIAS_SCALE = 0.3
"""These three are standard deviations at the start. A number's bins begin with less say than its score."""
_STATE_SCALE = 3.0
_OUTPUT_SCALE = 2.0
"""Over the root of the number of columns, and of the width, so that one learning rate suits every size."""
_IMPOSSIBLE = -1e4
"""The logit of an outcome that never occurs. It is finite, so that its gradient is."""
_MIN_WIDTH = 1e-30
_MIN_BINS_OF_BLOCK = 16


class ColumnBlock(Module):
    """The embeddings and output layers of d columns of one type, whose bins are padded to one number.

    Each field of its `cells` has the shape (d, n). `columns` picks some of the d.
    """

    def __init__(self, marginals: Sequence[MarginalModel], width: int) -> None:
        self.count = len(marginals)
        self.bins = max(len(marginal.bin_masses) for marginal in marginals)
        self.components = _COMPONENTS if isinstance(marginals[0], NumberMarginal) else 0
        self.width = width
        # A number also has a mean and a scale for each component, and a shift and a stretch for all of them.
        outputs = self.bins + (3 * self.components + 2 if self.components else 0)
        check_layer(self.count * outputs, width)
        masses = np.stack([np.pad(each.bin_masses, (0, self.bins - len(each.bin_masses))) for each in marginals])
        self._log_masses = _log(masses)
        self._log_priors = np.stack([self._log_prior(marginal) for marginal in marginals])[:, :, None]
        bin_scale = _BIN_EMBEDDING_SCALE if self.components else _EMBEDDING_SCALE
        self.add_weight_matrix("bin_embeddings", partial(_normal, (self.count * self.bins, width), bin_scale))
        if self.components:
            self.add_weight_matrix(
                "score_embeddings", partial(_normal, (self.count, 1 + len(_SCORE_KNOTS), width), _EMBEDDING_SCALE)
            )
        self.add_weight_matrix("output_weights", np.zeros((self.count, outputs, width)))
        self.add_parameter("output_biases", np.zeros((self.count, outputs, 1)))

    def embed(self, cells: EncodedCells, columns: slice = slice(None)) -> Tensor:
        """What each cell adds to its row's state, (d, n, width)."""
        like = cells.score
        first_rows = self.bins * np.arange(self.count)[columns, None]
        rows = ops.astype(ops.relu(cells.bin), "int64") + ops.asarray(first_rows, like, "int64")
        embeddings = ops.take(self.read("bin_embeddings", like), ops.reshape(rows, (-1,)))
        embeddings = ops.reshape(embeddings, (len(first_rows), -1, self.width))
        if self.components:
            scores = ops.expand_dims(ops.clip(cells.score, -_MAX_SCORE, _MAX_SCORE), 1)
            distances = abs(scores - ops.asarray(_SCORE_KNOTS[:, None], like)) / _KNOT_SPACING
            is_number = ops.expand_dims(ops.asarray(cells.width > 0, like), 1)
            features = ops.concat([scores, _HAT_HEIGHT * ops.relu(1 - distances)], 1) * is_number
            embeddings = embeddings + ops.matrix_transpose(features) @ self.read("score_embeddings", like)[columns]
        return embeddings * ops.expand_dims(ops.asarray(cells.bin > UNKNOWN_BIN, like))

    def log_probs(self, hidden: Tensor, cells: EncodedCells) -> Tensor:
        """The log-probability of each cell, (d, n), from the network's last layer, (d, n, width)."""
        logits, means, log_scales = self._mixture(hidden, slice(None))
        log_weights = ops.log_softmax(logits, 1)
        bins = ops.expand_dims(ops.astype(ops.relu(cells.bin), "int64"), 1)
        in_bin = ops.take_along_axis(log_weights, bins, 1) + ops.expand_dims(cells.log_share, 1)
        if not self.components:
            return in_bin[:, 0]
        inverse_scales = ops.exp(-log_scales)
        low = (ops.expand_dims(cells.low, 1) - means) * inverse_scales
        width = ops.expand_dims(ops.clip(cells.width, _MIN_WIDTH), 1) * inverse_scales
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), in which nothing cancels.
        log_masses = ops.log(-ops.expm1(-width)) - ops.softplus(low) - ops.softplus(-low - width)
        return ops.logsumexp(ops.concat([in_bin, log_weights[:, self.bins :] + log_masses], 1), 1)

    def marginal_log_probs(self, cells: EncodedCells) -> Tensor:
        """As `log_probs`, for independent columns."""
        bins = ops.astype(ops.relu(cells.bin), "int64")
        return ops.take_along_axis(ops.asarray(self._log_masses, cells.score), bins, 1) + cells.log_share

    def draw(self, hidden: Array, column: int, marginal: MarginalModel, uniforms: Array, is_excluded: Array) -> Array:
        """For each row of `hidden`, (n, width), a value from `uniforms`, (2, n), in no excluded bin, (bins, n)."""
        logits, means, log_scales = self._mixture(hidden[None], slice(column, column + 1))
        logits = logits[0].astype(float)
        # Where all else is impossible, an excluded bin is still drawn.
        logits[: len(is_excluded)] += is_excluded * (_IMPOSSIBLE / 2)
        choice, position = uniforms
        cumulative = np.cumsum(softmax(logits, 0), 0)
        outcomes = (cumulative < choice * cumulative[-1]).sum(0)
        values = marginal.from_bins(outcomes, position)
        if isinstance(marginal, NumberMarginal):
            rows = np.flatnonzero(outcomes >= self.bins)
            components = outcomes[rows] - self.bins
            scores = means[0, components, rows] + np.exp(log_scales[0, components, rows]) * logit(position[rows])
            values[rows] = marginal.from_scores(scores)
        return values

    def _mixture(self, hidden: Tensor, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
        """The logits of the bins and then of the components, and the components' means and log-scales: (d, ., n)."""
        outputs = self.read("output_weights", hidden)[columns] @ ops.matrix_transpose(hidden)
        outputs = outputs + self.read("output_biases", hidden)[columns]
        log_priors = ops.asarray(self._log_priors[columns], hidden)
        if not self.components:
            return outputs + log_priors, None, None
        sizes = (self.bins + self.components, self.components, self.components, 1, 1)
        logits, means, log_scales, shift, log_stretch = ops.split(outputs, sizes, 1)
        log_stretch = ops.clip(log_stretch, *_LOG_SCALE_RANGE)
        means = shift + ops.exp(log_stretch) * (means + ops.asarray(_INITIAL_MEANS, hidden))
        log_scales = ops.clip(log_scales + (log_stretch + _INITIAL_LOG_SCALE), *_LOG_SCALE_RANGE)
        return logits + log_priors, means, log_scales

    def _log_prior(self, marginal: MarginalModel) -> Array:
        """The logits at the start, which give about the marginal."""
        masses = np.pad(marginal.bin_masses, (0, self.bins - len(marginal.bin_masses)))
        if self.components:
            known = slice(len(marginal.bin_masses) - 1)
            share_of_components = (1 - _INITIAL_SHARE_OF_BINS) * masses[known].sum()
            masses[known] *= _INITIAL_SHARE_OF_BINS
            masses = np.append(masses, np.full(self.components, share_of_components / self.components))
        return _log(masses)


class ConditionalNetwork(Module):
    """For D columns, of which neighbours of one `block_key` share a block.

    Args:
        marginals: The columns.
        hidden: The width of the state, and then that of each residual layer.
    """

    def __init__(self, marginals: Sequence[MarginalModel], hidden: Sequence[int]) -> None:
        self.width, *layer_widths = hidden
        self.depth = len(layer_widths)
        self.blocks = [ColumnBlock(list(group), self.width) for _, group in groupby(marginals, block_key)]
        self._marginals = list(marginals)
        self._places = [(index, column) for index, block in enumerate(self.blocks) for column in range(block.count)]
        self._scale = _STATE_SCALE * len(marginals) ** -0.5
        self.add_parameter("queries", partial(_normal, (len(marginals), 1, self.width), _BIAS_SCALE))
        for layer, layer_width in enumerate(layer_widths):
            check_layer(self.width, layer_width)
            self.add_weight_matrix(f"inward{layer}", partial(_normal, (self.width, layer_width), self.width**-0.5))
            self.add_parameter(f"biases{layer}", partial(_normal, (len(marginals), 1, layer_width), _BIAS_SCALE))
            self.add_weight_matrix(f"outward{layer}", partial(_normal, (layer_width, self.width), layer_width**-0.5))

    def log_probs(self, cells: EncodedCells, precedes: Tensor) -> Tensor:
        """The log-probability of each cell, (D, n), given those before it. It is 0 for an unknown cell.

        Args:
            cells: Each field has the shape (D, n).
            precedes: Shape (n, D, D), or (D, D) for all rows: 1 at [j, k] if column k comes before j, and else 0.
        """
        by_block = self._split(cells)
        embeddings = ops.concat([block.embed(own) for block, own in zip(self.blocks, by_block, strict=True)])
        states = precedes @ ops.permute_dims(embeddings, (1, 0, 2))
        hidden = self._last_layer(self._scale * ops.permute_dims(states, (1, 0, 2)), slice(None))
        hidden_by_block = ops.split(hidden, [block.count for block in self.blocks])
        parts = zip(self.blocks, hidden_by_block, by_block, strict=True)
        log_probs = ops.concat([block.log_probs(own_hidden, own) for block, own_hidden, own in parts])
        return log_probs * ops.asarray(cells.bin > UNKNOWN_BIN, log_probs)

    def marginal_log_probs(self, cells: EncodedCells) -> Tensor:
        """As `log_probs`, for independent columns."""
        parts = zip(self.blocks, self._split(cells), strict=True)
        return ops.concat([block.marginal_log_probs(own) for block, own in parts])

    def embed(self, column: int, cells: EncodedCells) -> Array:
        """What cells of one column, (n,), add to the states of their rows, (n, width)."""
        block, place = self._places[column]
        as_block = EncodedCells(*(field[None].astype(np.float32) for field in cells))
        return np.asarray(self._scale * self.blocks[block].embed(as_block, slice(place, place + 1))[0])

    def draw(self, column: int, states: Array, uniforms: Array, is_excluded: Array) -> Array:
        """A value of one column for each of the `states`, (n, width). See `ColumnBlock.draw`."""
        block, place = self._places[column]
        hidden = self._last_layer(states[None], slice(column, column + 1))[0]
        return self.blocks[block].draw(hidden, place, self._marginals[column], uniforms, is_excluded)

    def _last_layer(self, states: Tensor, columns: slice) -> Tensor:
        hidden = states + self.read("queries", states)[columns]
        for layer in range(self.depth):
            inner = hidden @ self.read(f"inward{layer}", states) + self.read(f"biases{layer}", states)[columns]
            hidden = hidden + ops.silu(inner) @ self.read(f"outward{layer}", states)
        return hidden * (_OUTPUT_SCALE * self.width**-0.5)

    def _split(self, cells: EncodedCells) -> list[EncodedCells]:
        counts = [block.count for block in self.blocks]
        return [EncodedCells(*fields) for fields in zip(*(ops.split(field, counts) for field in cells), strict=True)]


def block_key(marginal: MarginalModel) -> tuple[bool, int]:
    """Numbers share one block. Categories share one if padding makes none more than four times as wide."""
    if isinstance(marginal, NumberMarginal):
        return True, 0
    return False, (max(len(marginal.bin_masses) - 1, _MIN_BINS_OF_BLOCK).bit_length() + 1) // 2


def _log(masses: Array) -> Array:
    return np.asarray(np.log(masses, out=np.full(masses.shape, _IMPOSSIBLE), where=masses > 0))


def _normal(shape: tuple[int, ...], scale: float, random: np.random.Generator) -> Array:
    return random.normal(0, scale, shape)
