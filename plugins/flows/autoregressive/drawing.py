"""Draws the unknown cells of some rows, one column after another, each given all that is known by then."""

import numpy as np

from karush.core.arrays import Array
from karush.plugins.flows.autoregressive.identities import ColumnIdentity
from karush.plugins.flows.autoregressive.network import ConditionalNetwork
from karush.plugins.flows.autoregressive.schema import RESIDUAL, Schema

UNIFORMS_PER_CELL = 2
"""One chooses a part of the mixture, and one a position in it."""

_MAX_REDRAWS = 16
"""For a number on the wrong side of another. After these it is set equal to that one."""
_REDRAW_SHIFTS = np.array([[0.7548776662], [0.5698402910]])
"""Added to a cell's uniforms for each redraw. Their multiples cover the unit square evenly."""


class RowDrawer:
    """Holds rows that are partly drawn, with the network's state for each.

    Args:
        schema: What the network models.
        network: Its parameters are NumPy arrays.
        x: The rows, (n, features), with NaN for an unknown cell.
        uniforms: Shape (variables, `UNIFORMS_PER_CELL`, n · copies). Each row is drawn `copies` times in a row.
        needs_values: If so, no cell is drawn as missing, or as a category that is no level.
    """

    def __init__(
        self, schema: Schema, network: ConditionalNetwork, x: Array, uniforms: Array, *, needs_values: bool
    ) -> None:
        self._schema = schema
        self._network = network
        self._uniforms = uniforms.copy()
        self._needs_values = needs_values
        values, unknown = schema.values(x, np.isnan(x))
        self._states = np.zeros((len(x), network.width), np.float32)
        for variable, is_unknown in enumerate(unknown):
            rows = np.flatnonzero(~is_unknown)
            self._reveal(variable, rows, values[variable, rows])
        copies = uniforms.shape[2] // len(x)
        self._states = np.repeat(self._states, copies, 0)
        self._x = np.repeat(x, copies, 0)
        self._is_unknown = np.isnan(self._x)

    def draw(self) -> Array:
        """The finished rows, (n · copies, features)."""
        for variable, column in enumerate(self._schema.columns):
            if column != RESIDUAL and self._is_unknown[:, column].any():
                self._draw_column(variable, column)
        return self._x

    def _draw_column(self, variable: int, column: int) -> None:
        rows = np.flatnonzero(self._is_unknown[:, column])
        identities = {residual: each for residual, each in self._schema.identities.items() if column in each.members}
        completed = {residual: self._rows_completed_by(column, each) for residual, each in identities.items()}
        for residual, identity in identities.items():
            if column in identity.solvable:
                self._solve(residual, variable, np.flatnonzero(completed[residual] & self._is_unknown[:, column]))
        self._draw_in_order(variable, np.flatnonzero(self._is_unknown[:, column]))
        self._apply_lookups(variable, rows)

        self._reveal(variable, rows, self._x[rows, column])
        for residual, identity in identities.items():
            known = np.flatnonzero(completed[residual] & ~np.isnan(self._x[:, identity.parents]).any(1))
            self._reveal(residual, known, identity.residuals(self._x[known]))

    def _rows_completed_by(self, column: int, identity: ColumnIdentity) -> Array:
        """A mask of the rows in which this column is the identity's last member to be drawn."""
        others = [member for member in identity.members if member != column]
        return np.asarray(self._is_unknown[:, column] & ~np.isnan(self._x[:, others]).any(1))

    def _solve(self, residual: int, variable: int, rows: Array) -> None:
        """Compute a column from a draw of an identity's residual. A parent with no solution stays unknown."""
        identity = self._schema.identities[residual]
        column = self._schema.columns[variable]
        may_be_missing = column == identity.child and not self._needs_values
        residuals = self._draw_variable(residual, rows, needs_values=not may_be_missing)
        values = self._schema.marginals[variable].round(identity.solve(column, self._x[rows], residuals))
        self._x[rows, column] = values
        self._is_unknown[rows, column] = np.isnan(values) & (not may_be_missing)

    def _draw_in_order(self, variable: int, rows: Array) -> None:
        """Draw a column from the network, between the known numbers that it was never below or above."""
        column = self._schema.columns[variable]
        lows = [low for low, high in self._schema.orderings if high == column]
        highs = [high for low, high in self._schema.orderings if low == column]
        floor = np.fmax.reduce(self._x[:, lows][rows], 1, initial=-np.inf)
        ceiling = np.fmin.reduce(self._x[:, highs][rows], 1, initial=np.inf)
        values = self._draw_variable(variable, rows, self._needs_values)
        for _ in range(_MAX_REDRAWS):
            is_outside = (values < floor) | (values > ceiling)
            if not is_outside.any():
                break
            self._uniforms[variable] = (self._uniforms[variable] + _REDRAW_SHIFTS) % 1
            values[is_outside] = self._draw_variable(variable, rows[is_outside], needs_values=True)
        self._x[rows, column] = self._schema.marginals[variable].round(np.clip(values, floor, ceiling))
        self._is_unknown[rows, column] = False

    def _apply_lookups(self, variable: int, rows: Array) -> None:
        """Replace what was drawn by what a known category implies. A cell that was drawn as missing stays so."""
        column = self._schema.columns[variable]
        for lookup in self._schema.lookups:
            if lookup.column == column:
                implied = lookup.implied(self._x[rows, lookup.key])
                applies = ~np.isnan(implied) & self._schema.marginals[variable].has_value(self._x[rows, column])
                self._x[rows[applies], column] = implied[applies]

    def _draw_variable(self, variable: int, rows: Array, needs_values: bool) -> Array:
        if not len(rows):
            return np.zeros(0)
        marginal = self._schema.marginals[variable]
        is_excluded = np.zeros((len(marginal.bin_masses), len(rows)), bool)
        is_excluded[marginal.placeholder_bins] = needs_values
        for lookup in self._schema.lookups:
            if lookup.key == self._schema.columns[variable]:
                values = self._x[rows, lookup.column]
                has_value = self._schema.marginal_of(lookup.column).has_value(values)
                is_excluded |= lookup.conflicts(np.where(has_value, values, np.nan))
        return self._network.draw(variable, self._states[rows], self._uniforms[variable][:, rows], is_excluded)

    def _reveal(self, variable: int, rows: Array, values: Array) -> None:
        if len(rows):
            self._states[rows] += self._network.embed(variable, self._schema.marginals[variable].encode(values))
