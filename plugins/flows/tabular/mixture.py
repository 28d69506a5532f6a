"""A rough model of a table whose conditionals have a closed form, which proposes values for missing cells.

It is a latent class model, fitted by EM. Within a class the numeric columns are jointly normal, and the discrete ones
independent. See Hunt and Jorgensen, "Mixture model clustering for mixed data with missing information" (2003).
"""

import math

import numpy as np
from scipy.special import ndtri, softmax

from karush.core.arrays import Array
from karush.plugins.flows.bijectors.standardise import Standardise
from karush.plugins.flows.tabular.layout import TableLayout

_MAX_CLASSES = 16
_ROWS_PER_CLASS_AND_COLUMN = 20
_EM_STEPS = 15
_SHARE_OF_BROAD_CLASS = 0.02
"""One class is fitted to all rows alike, so that no value is proposed far too seldom."""
_MIN_VARIANCE = 1e-12
_PSEUDO_COUNT = 0.1
_MAX_STANDARD_VALUE = 1e6


class LatentClassModel:
    """Fitted to the complete rows `x`, (n, features), of a table with this layout."""

    def __init__(self, layout: TableLayout, x: Array) -> None:
        self._layout = layout
        random = np.random.default_rng(0)
        numbers = layout.numeric_part(x.T)
        at_spike = layout.at_spike(x.T)
        self._set_coordinates(np.where(at_spike, np.nan, numbers))
        # Noise on a parent would blur an exact relation.
        steps = np.where(self._is_affine & ~layout.related, 0, layout.steps)
        numbers = numbers + steps * random.uniform(-0.5, 0.5, numbers.shape)
        # A cell at its point mass is replaced by noise, as it is for the flow.
        points = np.where(at_spike, random.normal(size=numbers.shape), self._to_points(numbers)[0]).T
        self._fit(points, layout.one_hot(x.T), random)

    @property
    def uniforms_per_draw(self) -> int:
        return 1 + len(self._layout.numeric) + len(self._layout.sizes)

    def propose(self, x: Array, uniforms: Array) -> tuple[Array, Array]:
        """Valid values for the NaN cells of `x`, (n, features), from `uniforms`, (n, draws, `uniforms_per_draw`).

        Returns:
            The rows, (n, draws, features), and the log-density of the draws, (n, draws). That is infinite for one that
            lay outside a column's limits, so that it gets no importance weight.
        """
        counts = np.isnan(x[:, self._layout.numeric]).sum(1)
        rows = np.empty((*uniforms.shape[:2], x.shape[1]))
        log_densities = np.empty(uniforms.shape[:2])
        for count in np.unique(counts):
            group = counts == count
            rows[group], log_densities[group] = self._propose_equally_many(x[group], uniforms[group])
        return rows, log_densities

    def _set_coordinates(self, numbers: Array) -> None:
        """Skew is taken out of each column, but for the members of a linear relation, which must stay linear."""
        layout = self._layout
        members = [column for relation in layout.relations for column in (relation.column, *relation.parents)]
        self._is_affine = np.isin(layout.numeric, members)[:, None]
        if len(numbers):
            self._standardise = Standardise(len(numbers)).prepare(numbers.T).on_host()
            lower, self._centres, upper = self._standardise.restore(np.array([[-1.0, 0.0, 1.0]])).T[:, :, None]
            self._scales = (upper - lower) / 2

    def _to_points(self, numbers: Array) -> tuple[Array, Array]:
        """The coordinates of numeric columns, (columns, n), and the log-slope of each."""
        if not len(numbers):
            return numbers, numbers
        standard, log_slopes = self._standardise.standardise(numbers)
        points = np.where(self._is_affine, (numbers - self._centres) / self._scales, standard)
        points = np.clip(points, -_MAX_STANDARD_VALUE, _MAX_STANDARD_VALUE)
        return points, np.where(self._is_affine, -np.log(self._scales), log_slopes)

    def _from_points(self, points: Array) -> Array:
        if not len(points):
            return points
        with np.errstate(over="ignore"):
            skewed = np.nan_to_num(self._standardise.restore(points))
        return np.asarray(np.where(self._is_affine, self._centres + self._scales * points, skewed))

    def _fit(self, points: Array, one_hot: Array, random: np.random.Generator) -> None:
        rows, columns = points.shape
        classes = int(np.clip(rows // (_ROWS_PER_CLASS_AND_COLUMN * (columns + 1)), 1, _MAX_CLASSES))
        both = np.hstack([points, one_hot])
        seeds = both[random.choice(rows, classes, replace=False)]
        responsibilities = softmax(both @ seeds.T - np.square(seeds).sum(1) / 2, 1)
        for _ in range(_EM_STEPS if classes > 1 else 0):
            self._maximise(points, one_hot, responsibilities)
            responsibilities = softmax(self._log_joint(points[:, None] - self._means, one_hot), 1)
        self._maximise(points, one_hot, np.column_stack([responsibilities, np.full(rows, _SHARE_OF_BROAD_CLASS)]))

    def _maximise(self, points: Array, one_hot: Array, responsibilities: Array) -> None:
        """Each class is drawn a little towards all rows, which keeps exact relations as a ridge would not."""
        columns = points.shape[1]
        totals = responsibilities.sum(0) + _PSEUDO_COUNT
        mean = points.mean(0)
        self._log_shares = np.log(totals / totals.sum())
        self._means = mean + responsibilities.T @ (points - mean) / totals[:, None]
        overall = (points - mean).T @ (points - mean) / len(points) + _MIN_VARIANCE * np.eye(columns)
        covariances = np.empty((len(totals), columns, columns))
        for index, weights in enumerate(responsibilities.T):
            deviations = points - self._means[index]
            covariances[index] = ((deviations.T * weights) @ deviations + columns * overall) / (totals[index] + columns)
        covariances += _MIN_VARIANCE * np.eye(columns) * overall.diagonal()
        self._whiteners = np.linalg.inv(np.linalg.cholesky(covariances))
        self._precisions = self._whiteners.mT @ self._whiteners
        level_counts = responsibilities.T @ one_hot + _PSEUDO_COUNT
        group_counts = level_counts @ self._layout.membership @ self._layout.membership.T
        self._log_level_shares = np.log(level_counts / group_counts)

    def _log_joint(self, deviations: Array, one_hot: Array) -> Array:
        """log p(class, row) but for a constant, (n, classes), from the deviations from the means, (n, classes, .)."""
        whitened = deviations.swapaxes(0, 1) @ self._whiteners.mT
        log_normal = _log_determinant(self._whiteners) - np.square(whitened).sum(2).T / 2
        return np.asarray(self._log_shares + log_normal + one_hot @ self._log_level_shares.T)

    def _propose_equally_many(self, x: Array, uniforms: Array) -> tuple[Array, Array]:
        """`propose`, for rows that each miss the same number of numeric cells, so that their matrices stack."""
        layout = self._layout
        rows, draws, _ = uniforms.shape
        for_class, for_numbers, for_levels = np.split(uniforms, [1, 1 + len(layout.numeric)], 2)
        is_missing = np.isnan(x[:, layout.numeric])
        missing = np.nonzero(is_missing)[1].reshape(rows, -1)
        is_unknown_group = np.isnan(x[:, layout.column_of_group])
        one_hot = layout.one_hot(x.T) * ((~is_unknown_group) @ layout.membership.T)

        log_posterior, means, factors = self._condition(x, missing, one_hot)
        classes = _choose(np.exp(log_posterior)[:, None], for_class[:, :, 0])
        noise = ndtri(np.take_along_axis(for_numbers, missing[:, None], 2))
        points = np.zeros((rows, draws, missing.shape[1]))
        for index, roots in enumerate(np.linalg.inv(factors).swapaxes(0, 1)):
            points = np.where((classes == index)[:, :, None], means[:, None, index] + noise @ roots, points)
        # The density of each draw under each class, (n, classes, draws).
        whitened = (points[:, None] - means[:, :, None]) @ factors
        log_terms = (log_posterior + _log_determinant(factors))[:, :, None] - np.square(whitened).sum(3) / 2

        completed = np.repeat(x[:, None], draws, 1)
        at_spike = np.zeros((rows, draws, len(layout.numeric)), bool)
        for group, levels in enumerate(map(np.flatnonzero, layout.membership.T)):
            unknown = is_unknown_group[:, group]
            log_shares = self._log_level_shares[:, levels]
            chosen = _choose(np.exp(log_shares)[classes[unknown]], for_levels[unknown, :, group])
            log_terms[unknown] += log_shares[:, chosen].swapaxes(0, 1)
            column = layout.column_of_group[group]
            if group < len(layout.discrete):
                completed[unknown, :, column] = np.array(layout.columns[column].levels)[chosen]
            else:
                at_spike[unknown, :, np.searchsorted(layout.numeric, column)] = chosen == 1

        all_points = np.zeros(at_spike.shape)
        np.put_along_axis(all_points, missing[:, None], points, 2)
        log_slopes = self._fill_numbers(completed.reshape(rows * draws, -1), all_points, at_spike)
        peaks = log_terms.max(1)
        return completed, peaks + np.log(np.exp(log_terms - peaks[:, None]).sum(1)) + log_slopes.reshape(rows, draws)

    def _condition(self, x: Array, missing: Array, one_hot: Array) -> tuple[Array, Array, Array]:
        """Given the known cells: each class's log-probability, and in it the distribution of the m `missing` numbers.

        That is their mean, (n, classes, m), and the Cholesky factor of their precision, (n, classes, m, m).
        """
        numbers = self._layout.numeric_part(x.T)
        points = np.where(self._layout.at_spike(x.T), 0, self._to_points(numbers)[0]).T
        deviations = np.nan_to_num(points[:, None] - self._means)
        precisions = self._precisions[:, missing[:, :, None], missing[:, None]].swapaxes(0, 1)
        pulls = (deviations.swapaxes(0, 1) @ self._precisions).swapaxes(0, 1)
        shifts = -np.linalg.solve(precisions, np.take_along_axis(pulls, missing[:, None], 2)[..., None])[..., 0]
        np.put_along_axis(deviations, missing[:, None], shifts, 2)
        factors = np.linalg.cholesky(precisions)
        # p(known) is the joint density at the conditional mean, over the conditional density there.
        log_joint = self._log_joint(deviations, one_hot) - _log_determinant(factors)
        log_joint -= log_joint.max(1, keepdims=True)
        log_posterior = log_joint - np.log(np.exp(log_joint).sum(1, keepdims=True))
        return log_posterior, self._means[:, missing].swapaxes(0, 1) + shifts, factors

    def _fill_numbers(self, rows: Array, points: Array, at_spike: Array) -> Array:
        """Write the values that the points stand for into the NaN cells of `rows`, and give the map's log-slopes."""
        shape = len(rows), len(self._layout.numeric)
        points = points.reshape(shape).T
        numbers = self._from_points(points)
        _, log_slopes = self._to_points(numbers)
        total = np.zeros(len(rows))
        for index, column in enumerate(self._layout.numeric):
            is_missing = np.isnan(rows[:, column])
            if not is_missing.any():
                continue
            spec = self._layout.columns[column]
            is_spike = at_spike.reshape(shape)[:, index]
            values = np.where(is_spike, spec.spike, spec.nearest_valid(numbers[index]))
            rows[is_missing, column] = values[is_missing]
            # At a point mass the draw is mere noise, whose normal density is divided out again.
            own = np.where(is_spike, np.square(points[index]) / 2 + math.log(2 * math.pi) / 2, log_slopes[index])
            own[~is_spike & ~spec.covers(numbers[index])] = np.inf
            total[is_missing] += own[is_missing]
        return total


def _choose(probabilities: Array, uniforms: Array) -> Array:
    """The outcome, along the last axis of `probabilities`, that each of the `uniforms` falls on."""
    return np.asarray((np.cumsum(probabilities[..., :-1], -1) < uniforms[..., None]).sum(-1))


def _log_determinant(triangular: Array) -> Array:
    return np.asarray(np.log(np.diagonal(triangular, axis1=-2, axis2=-1)).sum(-1))
