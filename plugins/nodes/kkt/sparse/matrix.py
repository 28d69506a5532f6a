"""The KKT matrix K = [[Q, Jᵀ], [J, 0]] of a sparse QP, with all its constraints, and the units that equilibrate it.

With z = (u, multipliers), K z - (-q, limits) is the Lagrangian's gradient and then the value of each constraint. So one
product measures a point, and the matrix of any active set is K with some rows and columns set to zero, on one pattern.
Entries are held in compressed-row order, with a row of them for each sample or one row that all share.
"""

from functools import lru_cache

import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.core.node_solver import Pattern
from karush.plugins.nodes.kkt.scaling import nearest_power_of_two, one_if_zero
from karush.plugins.nodes.kkt.tolerances import NEGLIGIBLE

PATTERNS_KEPT = 8
"""Analyses are cached for this many patterns: those of a few nodes, and of the problems that explain their failures."""
_COLUMN_FIT_SWEEPS = 4
_RUIZ_SWEEPS = 8


class KKTPattern:
    """The pattern of K, with every diagonal entry stored.

    Attributes:
        variables: The length of u.
        unknowns: The length of z.
        rows: The row of each entry.
        columns: The column of each entry.
        starts: Where each row begins among the entries, and then their number.
        diagonal: The indices of the diagonal entries.
        hessian_entries: The indices of the entries of Q, whose own pattern is `hessian`.
        jacobian_entries: The same for J and `jacobian`.
    """

    def __init__(self, hessian: Pattern, jacobian: Pattern) -> None:
        """The patterns may be in any order. Entries in one place add up, and only the symmetric part of Q counts."""
        constraints, self.variables = jacobian.shape
        self.unknowns = self.variables + constraints
        rows = np.concatenate([hessian.rows, self.variables + jacobian.rows])
        columns = np.concatenate([hessian.columns, jacobian.columns])
        on_diagonal = np.arange(self.unknowns) * (self.unknowns + 1)
        places = np.concatenate([rows * self.unknowns + columns, columns * self.unknowns + rows, on_diagonal])
        distinct, targets = np.unique(places, return_inverse=True)
        self.rows, self.columns = np.divmod(distinct, self.unknowns)
        self.starts = np.searchsorted(self.rows, np.arange(self.unknowns + 1))
        self.diagonal = targets[2 * len(rows) :].copy()

        weights = np.tile(np.repeat([0.5, 1.0], [len(hessian), len(jacobian)]), 2)
        sources = np.tile(np.arange(len(rows)), 2)
        self._assembly = sparse.csr_array((weights, (targets[: len(sources)], sources)), (len(distinct), len(rows)))

        in_left_half = self.columns < self.variables
        (self.hessian_entries,) = (in_left_half & (self.rows < self.variables)).nonzero()
        (self.jacobian_entries,) = (in_left_half & (self.rows >= self.variables)).nonzero()
        self.hessian = Pattern(self.rows[self.hessian_entries], self.columns[self.hessian_entries], hessian.shape)
        jacobian_rows = self.rows[self.jacobian_entries] - self.variables
        self.jacobian = Pattern(jacobian_rows, self.columns[self.jacobian_entries], jacobian.shape)

    def assemble(self, hessian: Array, jacobian: Array) -> Array:
        """The entries of K, from those of Q and J on the patterns that it was made from."""
        return np.ascontiguousarray((self._assembly @ join_rows([hessian, jacobian]).T).T)

    def scale(self, entries: Array, units: Array) -> Array:
        """The entries of diag(units) K diag(units)."""
        scaled: Array = entries * units.take(self.rows, -1) * units.take(self.columns, -1)
        return scaled

    def reduce_rows(self, operation: np.ufunc, entries: Array) -> Array:
        """The sum or the maximum of each row of the matrix."""
        reduced: Array = operation.reduceat(entries, self.starts[:-1], axis=-1)
        return reduced

    def make_matrix(self) -> sparse.csr_array:
        """A matrix on this pattern, whose `data` is there to be replaced."""
        return sparse.csr_array((np.zeros(len(self.rows)), self.columns, self.starts), (self.unknowns, self.unknowns))


@lru_cache(PATTERNS_KEPT)
def analyze(hessian: Pattern, jacobian: Pattern) -> KKTPattern:
    return KKTPattern(hessian, jacobian)


def join_rows(parts: list[Array]) -> Array:
    """Arrays side by side. Each has a row for each sample, or one that they share."""
    samples = max(map(len, parts))
    return np.concatenate([part if len(part) == samples else part.repeat(samples, 0) for part in parts], axis=1)


def equilibrate(pattern: KKTPattern, entries: Array) -> Array:
    """Units of z, all powers of two, in which the largest entry of each row of K is about one.

    As in `kkt.scaling`, Ruiz's iteration begins from units that Q and J define, and not from the user's.
    """
    size = pattern.variables
    sizes = np.abs(entries)
    is_constraint = np.arange(pattern.unknowns) >= size
    is_bound = is_constraint & (pattern.reduce_rows(np.add, np.sign(sizes)) <= 1)
    # A bound can be scaled to suit any unit of its variable, so it must have no say in that.
    sizes[is_bound.take(pattern.columns, 1)] = 0
    units = np.ones(is_bound.shape)
    units[:, :size] = _variable_units(pattern, sizes, is_bound)
    units[:, size:] = 1 / one_if_zero(pattern.reduce_rows(np.maximum, pattern.scale(sizes, units))[:, size:])
    for _ in range(_RUIZ_SWEEPS):
        largest = one_if_zero(pattern.reduce_rows(np.maximum, pattern.scale(sizes, units)))
        is_uneven = ((largest < 0.5) | (largest > 2)).any(axis=1, keepdims=True)
        if not is_uneven.any():
            break
        units /= np.where(is_uneven, np.where(is_bound, largest, np.sqrt(largest)), 1)
    return nearest_power_of_two(units)


def balance_linear_program(linear: Array, limits: Array) -> Array:
    """With no Q, scaling u up and the rows down leaves K as it is. This factor makes q and the limits alike in size."""
    counts = (np.abs(limits) < np.inf) & (limits != 0)
    log_limits = np.log(np.abs(limits), where=counts, out=np.zeros(limits.shape))
    typical_limit = np.exp(log_limits.sum(axis=1) / np.maximum(counts.sum(axis=1), 1))
    return nearest_power_of_two(np.sqrt(typical_limit / np.abs(linear).max(axis=1)))


def _variable_units(pattern: KKTPattern, sizes: Array, is_bound: Array) -> Array:
    """Units that give Q a unit diagonal or, if a variable has no curvature, those of a fit of J by r[j] c[i]."""
    size = pattern.variables
    root_curvatures = np.sqrt(sizes[:, pattern.diagonal[:size]])
    is_curved = root_curvatures > NEGLIGIBLE
    by_curvature = 1 / one_if_zero(root_curvatures)
    if is_curved.all():
        return by_curvature
    couplings = np.where(is_bound.take(pattern.rows, 1), 0, sizes)
    couplings[:, pattern.hessian_entries] = 0
    counts = np.maximum(pattern.reduce_rows(np.add, np.sign(couplings))[:, :size], 1)
    units = np.ones(is_bound.shape)
    for _ in range(_COLUMN_FIT_SWEEPS):
        row_sizes = pattern.reduce_rows(np.maximum, couplings * units.take(pattern.columns, 1))
        units[:, size:] = 1 / one_if_zero(row_sizes[:, size:])
        column_sums = pattern.reduce_rows(np.add, couplings * units.take(pattern.columns, 1))
        units[:, :size] = 1 / one_if_zero(column_sums[:, :size] / counts)
    by_constraints = units[:, :size]
    # J fixes only the ratios of the units. Their level is set to agree with the curved variables' on average.
    log_ratios = np.where(is_curved, np.log(by_curvature / by_constraints), 0)
    level = np.exp(log_ratios.sum(axis=1) / np.maximum(is_curved.sum(axis=1), 1))
    is_uncoupled = ~pattern.reduce_rows(np.logical_or, couplings)[:, :size]
    follows_curvature = is_curved & (is_uncoupled | is_curved.all(axis=1, keepdims=True))
    return np.where(follows_curvature, by_curvature, by_constraints * level[:, None])
