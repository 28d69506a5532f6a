"""How much a table of counts says about the population: its sums of weights, and their sampling variances.

A unit is one independent draw: a row with its copies, or one of the rows that `counts` declares. If each unit adds w to
an entry of the table, the variance of that entry is the sum of w², as in any survey with unequal weights.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import attrs
import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.plugins.rates.compile.arithmetic import safe_divide
from karush.plugins.rates.compile.cells import sum_by_place
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.language.expressions import RateTerm
from karush.toolkit.data import Values, full_column, map_lazily, row_blocks

_SUM_TOLERANCE = 1e-9
"""The relative rounding error of a sum over many rows."""


@attrs.frozen(eq=False, slots=False)
class Evidence:
    """A table of counts with its second moments. An entry is a pair of a cell and a decision."""

    compiled: CompiledProblem
    table: Array
    """Flat, in the order (measure, entry)."""
    products: Array
    """The sums over the units of the products of their weights in two measures, (measures, measures, entries)."""
    heaviest: Array
    """The most that one unit weighs in each measure, (measures,)."""
    units: float
    """The number of units."""

    @classmethod
    def from_decisions(cls, compiled: CompiledProblem, decisions: Values, factors: Values = None) -> Self:
        """From a decision for each row, (n,). Each row's weight is multiplied by any `factors`, (n,)."""
        cells = compiled.cells
        weights = cells.weights
        units = compiled.rows.data.unit_weights
        shares = compiled.rows.weights / units
        if factors is not None:
            weights = cells.in_each_measure(compiled.rows.weights * factors)
            units = units * factors
            shares = shares * factors
        units = cells.in_each_measure(units)
        places = cells.places(decisions)
        entries = cells.cell_count * len(cells.classes)
        table = np.maximum(sum_by_place(places, weights, entries), 0)
        products = _sum_products(places, weights, units, entries)
        return cls(compiled, table, products, _column_maxima(units), max(float(shares.sum()), 0.0))

    @classmethod
    def from_table(cls, compiled: CompiledProblem, table: Array, *, merge_copies: bool = True) -> Self:
        """From any table for the compiled rows, such as the expected one of a mixture or one of a threshold sweep.

        It is exact if the units of each cell weigh the same. Otherwise it takes their weights to be unrelated to their
        decisions. Without `merge_copies`, each row is a unit, which saves the search for copies.
        """
        cells = compiled.cells
        data = compiled.rows.data
        if merge_copies:
            unit_weights = data.unit_weights
        else:
            unit_weights = full_column(data.x, 1.0) if data.weights is None else data.weights
        units = cells.in_each_measure(unit_weights)
        by_cell = _sum_products(cells.of_row, cells.weights, units, cells.cell_count)
        measures = len(cells.measures)
        shares = safe_divide(table.reshape(measures, cells.cell_count, -1), cells.totals.reshape(measures, -1, 1))
        roots = np.sqrt(np.maximum(shares, 0))
        products = by_cell[..., None] * roots[:, None] * roots[None]
        unit_count = float((data.total_weights / unit_weights).sum())
        return cls(compiled, table, products.reshape(measures, measures, -1), _column_maxima(units), unit_count)

    def scale(self, growth: float) -> Self:
        """What `growth` times as many rows would give, if their rates were the same."""
        return attrs.evolve(self, table=growth * self.table, products=growth * self.products, units=growth * self.units)

    def with_design_effect(self, decisions: Values) -> Self:
        """For panel data, with the variances that these `decisions` show, in place of their upper bounds.

        All are scaled alike, by the largest ratio of a cluster-robust variance to its bound. That is an estimate, so a
        certificate does without it. So do rows that are not in memory.
        """
        individuals = self.compiled.rows.data.individuals
        if not isinstance(individuals, np.ndarray):
            return self
        bounds = self.standard_errors() ** 2
        if not bounds.all():
            # A rate at 0 or 1 shows nothing of how alike an individual's rows are.
            return self
        cells = self.compiled.cells
        _, individual_of_row = np.unique(individuals, return_inverse=True)
        measures = len(cells.measures)
        entries = cells.places(decisions)[:, None] + np.arange(measures) * (cells.table_size // measures)
        positions = entries.ravel(), np.repeat(individual_of_row, measures)
        tables = sparse.csr_array((cells.weights.ravel(), positions), (cells.table_size, individual_of_row.max() + 1))
        gradients = self._excess_gradients()
        variances = (gradients @ tables).power(2).sum(1)
        return attrs.evolve(self, products=self.products * float((variances / bounds).max()))

    @cached_property
    def counts(self) -> tuple[Array, Array]:
        """The rates' numerators and denominators."""
        return self.compiled.numerators @ self.table, self.compiled.denominators @ self.table

    @cached_property
    def squares(self) -> Array:
        """The sums of squared weights, in the layout of `table`."""
        return np.asarray(np.diagonal(self.products).T.ravel())

    @cached_property
    def effective_rows(self) -> Array:
        """Kish's effective number of rows in each rate's denominator. With equal weights, that is their number."""
        _, denominators = self.counts
        cells = self.compiled.cells
        largest_shares = np.array([cells.ratio(rate).outcomes[:, 1].max() for rate in self.compiled.rates])
        mean_weights = safe_divide(self.compiled.denominators @ self.squares, denominators)
        return safe_divide(denominators, largest_shares * mean_weights)

    @cached_property
    def largest_amounts(self) -> dict[str, float]:
        """The largest entry of each column that weighs or prices the rows."""
        return {name: float(_column_maxima(column)) for name, column in self.compiled.rows.data.amounts.items()}

    def fewest_rows(self, rates: Sequence[RateTerm]) -> float:
        """The least of the `effective_rows` of some rates."""
        return float(min((self.effective_rows[self.compiled.terms[rate]] for rate in rates), default=0))

    def rate_covariance(self) -> Array:
        """The covariance of the rates' estimates by the delta method, (rates, rates)."""
        gradients = self._rate_gradients()
        return np.asarray((gradients @ self._table_covariance() @ gradients.T).toarray())

    def excess_covariance(self) -> Array:
        """The covariance of the constraints' excess by the delta method, (constraints, constraints).

        A maximum, such as a gap between groups, is taken at its largest term. For all of its terms, combine
        `rate_covariance` with `compiled.slopes`.
        """
        gradients = self._excess_gradients()
        return np.asarray((gradients @ self._table_covariance() @ gradients.T).toarray())

    def standard_errors(self) -> Array:
        """The roots of the diagonal of `excess_covariance`, without building that matrix."""
        gradients = self._excess_gradients()
        variances = (gradients @ self._table_covariance()).multiply(gradients).sum(1)
        return np.asarray(np.sqrt(np.maximum(variances, 0)))

    def _rate_gradients(self) -> sparse.csr_array:
        """d(n / d) = (dn - (n / d) dd) / d, in the entries of the table."""
        numerators, denominators = self.counts
        rates = sparse.diags_array(safe_divide(numerators, denominators))
        reciprocals = sparse.diags_array(safe_divide(np.sign(denominators), denominators))
        return sparse.csr_array(reciprocals @ (self.compiled.numerators - rates @ self.compiled.denominators))

    def _excess_gradients(self) -> sparse.csr_array:
        jacobian = self.compiled.excess_jacobian(self.compiled.values(self.table))
        return sparse.csr_array(jacobian[1:, : len(self.compiled.rates)] @ self._rate_gradients())

    def _table_covariance(self) -> sparse.csr_array:
        """As for Poisson counts. A rate does not change with the total, so the multinomial's gives the same."""
        return sparse.block_array([[sparse.diags_array(each) for each in row] for row in self.products], format="csr")


def _sum_products(places: Values, weights: Values, units: Values, size: int) -> Array:
    def multiply(own: Array, unit: Array) -> Array:
        return np.asarray(own[:, :, None] * unit[:, None, :]).reshape(len(own), -1)

    measures = weights.shape[1]
    return sum_by_place(places, map_lazily(multiply, weights, units), size).reshape(measures, measures, size)


def _column_maxima(values: Values) -> Array:
    return np.asarray(np.max([values[block].max(0) for block in row_blocks(values)], axis=0))
