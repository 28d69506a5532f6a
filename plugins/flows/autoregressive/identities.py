"""Near-exact relations among numbers, such as a total, a product, or a date that closely follows another.

A network learns such a relation to about a hundredth of the columns' spread, and a reader sees an error of one cent.
So the residual of each is a further column of the model. Whichever member of the relation is drawn last is computed
from the others and from a draw of the residual, which for an exact relation is a point mass at 0.
"""

from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.storage import Record
from karush.plugins.flows.tabular.columns import natural_limits
from karush.plugins.flows.tabular.grid import DecimalGrid
from karush.plugins.flows.tabular.relations import LinearRelation, central_width, find_relations

_MAX_RELATIVE_RESIDUAL = 0.03
"""A looser relation is left to the network, which also keeps the column's own point masses."""
_MAX_RELATIVE_ERROR_OF_PARENT = 0.15
"""A parent is solved for only if the residual moves it by less than this share of its spread."""
_RELATIVE_RESOLUTION = 1e-6
"""For a column on no grid, residuals below this share of its spread are rounding errors."""


@attrs.frozen
class ColumnIdentity:
    """child = f(parents) + residual, where f is linear or a product of powers. The fields are its record's keys."""

    relation: LinearRelation
    is_product: bool
    """Whether `relation` holds between the logarithms. The product is taken as 0 if a factor is."""
    resolution: DecimalGrid
    """What the residual is rounded to."""
    solvable: tuple[int, ...]
    """The members that the others determine, beginning with the child."""
    limits: tuple[tuple[float, float], ...]
    """For each of those, the range that its sign allows."""

    @classmethod
    def from_record(cls, record: Record) -> Self:
        fields = {
            **record,
            "relation": LinearRelation(**record["relation"]),
            "resolution": DecimalGrid(**record["resolution"]),
        }
        return cls(**fields)

    @property
    def child(self) -> int:
        return self.relation.column

    @property
    def parents(self) -> list[int]:
        return list(self.relation.parents)

    @property
    def members(self) -> list[int]:
        return [*self.relation.parents, self.child]

    def residuals(self, x: Array) -> Array:
        """For rows of the whole table, (n,). It is NaN where a member is."""
        with np.errstate(over="ignore", invalid="ignore"):
            return self.resolution.round(x[:, self.child] - self._predict(x))

    def solve(self, column: int, x: Array, residuals: Array) -> Array:
        """The values of one of the `solvable` columns that the rest of the rows `x` and the `residuals` imply."""
        if column == self.child:
            values = self.relation.keep_order(self._predict(x) + residuals, x)
        else:
            values = self._solve_for_parent(column, x, x[:, self.child] - residuals)
        return np.clip(values, *self.limits[self.solvable.index(column)])

    def _predict(self, x: Array) -> Array:
        parents = x[:, self.parents]
        slopes = np.array(self.relation.slopes)
        if not self.is_product:
            return np.asarray(parents @ slopes + self.relation.intercept)
        has_zero = (parents <= 0).any(1)
        logarithms = np.log(np.where(parents <= 0, 1, parents))
        return np.where(has_zero, 0, np.exp(logarithms @ slopes + self.relation.intercept))

    def _solve_for_parent(self, parent: int, x: Array, targets: Array) -> Array:
        """NaN where no value of the parent gives the target."""
        slope = self.relation.slopes[self.relation.parents.index(parent)]
        neutral = x.copy()
        neutral[:, parent] = 1 if self.is_product else 0
        rest = self._predict(neutral)
        if not self.is_product:
            return np.asarray((targets - rest) / slope)
        with np.errstate(all="ignore"):
            return np.where((targets > 0) & (rest > 0), (targets / rest) ** (1 / slope), np.nan)


def find_identities(x: Array, numbers: Sequence[int]) -> list[ColumnIdentity]:
    """The identities among the columns `numbers` of the independent rows `x`. Parents come first in `numbers`."""
    never_negative = [column for column in numbers if not (x[:, column] < 0).any()]
    logarithms = np.log(x, out=np.full_like(x, np.nan), where=x > 0)
    linear = find_relations(x, numbers, _MAX_RELATIVE_RESIDUAL)
    products = find_relations(logarithms, never_negative, _MAX_RELATIVE_RESIDUAL)
    candidates = [_identity(x, relation, is_product=False) for relation in linear]
    candidates += [_identity(x, relation, is_product=True) for relation in products]
    tightest: dict[int, ColumnIdentity] = {}
    for identity in sorted(candidates, key=lambda each: np.nanmean(np.abs(each.residuals(x)))):
        tightest.setdefault(identity.child, identity)
    return [tightest[column] for column in numbers if column in tightest]


def _identity(x: Array, relation: LinearRelation, is_product: bool) -> ColumnIdentity:
    members = [relation.column, *relation.parents]
    rows = x[~np.isnan(x[:, members]).any(1)]
    child = rows[:, relation.column]
    # The middle of a column that is nearly always 0 has no width, but that of its distinct values has.
    spread = float(central_width(child) or central_width(np.unique(child)))
    resolution = DecimalGrid.find(child) or _decimal_grid(_RELATIVE_RESOLUTION * spread)
    unsolved = ColumnIdentity(relation, is_product, resolution, (), ())
    residual_spread = central_width(unsolved.residuals(rows))
    solvable = [relation.column]
    for parent in relation.parents:
        # How far the child moves with this parent alone.
        typical = np.tile(np.median(rows, 0), (len(rows), 1))
        typical[:, parent] = rows[:, parent]
        if residual_spread < _MAX_RELATIVE_ERROR_OF_PARENT * central_width(unsolved.residuals(typical)):
            solvable.append(parent)
    limits = [natural_limits(np.nanmin(x[:, column]), np.nanmax(x[:, column])) for column in solvable]
    return attrs.evolve(unsolved, solvable=tuple(solvable), limits=tuple(limits))


def _decimal_grid(step: float) -> DecimalGrid:
    """The grid of the power of ten below `step`."""
    exponent = int(np.floor(np.log10(step)))
    return DecimalGrid(10 ** max(exponent, 0), 10 ** max(-exponent, 0))
