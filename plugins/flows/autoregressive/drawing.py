"""Draws the unknown cells of some rows, one column after another, each given all that is known by then."""

import numpy as np

from karush.core.arrays import Array
from karush.plugins.flows.autoregressive.identities import ColumnIdentity
from karush.plugins.flows.autoregressive.marginals import NumberMarginal
from karush.plugins.flows.autoregressive.network import ConditionalNetwork
from karush.plugins.flows.autoregressive.schema import RESIDUAL, Schema

UNIFORMS_PER_CELL = 2
"""One chooses a part of the mixture, and one a position in it."""


class RowDrawer:
    """Holds rows that are partly drawn, with the network's state for each.

    Args:
        schema: What the network models.
        network: Its parameters are NumPy arrays.
        x: The rows, (n, features), with NaN for an unknown cell.
        copies: How many times each row is drawn. Its copies are neighbours.
    """

    def __init__(self, schema: Schema, network: ConditionalNetwork, x: Array, copies: int) -> None:
        self._schema = schema
        self._network = network
        values, unknown = schema.values(x, np.isnan(x))
        self._states = np.zeros((len(x), network.width), np.float32)
        for variable in np.flatnonzero(~unknown.all(1)).tolist():
            rows = np.flatnonzero(~unknown[variable])
            self._reveal(variable, rows, values[variable, rows])
        self._states = np.repeat(self._states, copies, 0)
        self._x = np.repeat(x, copies, 0)
        self._is_unknown = np.isnan(self._x)

    def draw(self, uniforms: Array, *, needs_values: bool) -> Array:
        """The finished rows, (n · copies, features).

        Args:
            uniforms: Shape (variables, `UNIFORMS_PER_CELL`, n · copies).
            needs_values: If so, no cell is drawn as missing, or as a category that is no level.
        """
        for variable, column in enumerate(self._schema.columns):
            if column != RESIDUAL and self._is_unknown[:, column].any():
                self._draw_column(variable, column, uniforms, needs_values)
        return self._x

    def _draw_column(self, variable: int, column: int, uniforms: Array, needs_values: bool) -> None:
        rows = np.flatnonzero(self._is_unknown[:, column])
        is_pending = self._is_unknown[:, column]
        identities = {residual: each for residual, each in self._schema.identities.items() if column in each.members}
        # The rows in which this column is the last member of each identity to be drawn.
        completed = {residual: self._rows_with_other_members(each, column) for residual, each in identities.items()}
        for residual, identity in identities.items():
            if column in identity.solvable:
                solved = np.flatnonzero(completed[residual] & is_pending)
                self._solve(residual, variable, column, solved, uniforms, needs_values)

        direct = np.flatnonzero(is_pending)
        self._x[direct, column] = self._draw_variable(variable, direct, uniforms, needs_values)
        self._is_unknown[direct, column] = False
        self._reveal(variable, rows, self._x[rows, column])
        for residual, identity in identities.items():
            known = np.flatnonzero(completed[residual] & ~np.isnan(self._x[:, identity.parents]).any(1))
            self._reveal(residual, known, identity.residuals(self._x[known]))

    def _rows_with_other_members(self, identity: ColumnIdentity, column: int) -> Array:
        others = [member for member in identity.members if member != column]
        return np.asarray(self._is_unknown[:, column] & ~np.isnan(self._x[:, others]).any(1))

    def _solve(
        self, residual: int, variable: int, column: int, rows: Array, uniforms: Array, needs_values: bool
    ) -> None:
        """Compute the column from a draw of an identity's residual. A parent with no solution stays unknown."""
        identity = self._schema.identities[residual]
        marginal = self._schema.marginals[variable]
        assert isinstance(marginal, NumberMarginal)
        may_be_missing = column == identity.child and not needs_values
        residuals = self._draw_variable(residual, rows, uniforms, needs_values=not may_be_missing)
        values = marginal.round(identity.solve(column, self._x[rows], residuals))
        self._x[rows, column] = values
        self._is_unknown[rows, column] = np.isnan(values) & (not may_be_missing)

    def _draw_variable(self, variable: int, rows: Array, uniforms: Array, needs_values: bool) -> Array:
        if not len(rows):
            return np.zeros(0)
        excluded = self._schema.marginals[variable].placeholder_bins if needs_values else []
        return self._network.draw(variable, self._states[rows], uniforms[variable][:, rows], excluded)

    def _reveal(self, variable: int, rows: Array, values: Array) -> None:
        if len(rows):
            self._states[rows] += self._network.embed(variable, self._schema.marginals[variable].encode(values))
