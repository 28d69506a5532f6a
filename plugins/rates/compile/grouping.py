"""Writes out a problem for the groups in some data, so that every leaf of an expression is one ratio of counts.

`recall(by="sex") >= 0.8` becomes one comparison for each sex, a `maximum` gets a term for each group inside it, `abs`
becomes a `maximum`, and a rate that is a sum of ratios becomes that sum.

A cell is the set of rows with one label and one value of every group column, so the cells say which groups exist.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product
from typing import TypeAlias

import attrs

from karush.core.errors import InputError
from karush.plugins.rates.compile.cells import Cells, Group
from karush.plugins.rates.language.expressions import Comparison, Expression, Extreme, Quotient, RateTerm, Sum
from karush.toolkit.data import Scalar

KnownGroups: TypeAlias = Mapping[str, list[Group]]
"""The groups that each expression, by its text, had in the training rows."""

Assignment: TypeAlias = Mapping[str | None, Scalar]
"""A value for each `by` column. With `per_class`, the key None holds the class."""


class Grouping:
    """Expands expressions over the groups that `cells` has.

    Args:
        cells: The cells of the rows.
        known: Groups that an expression keeps even if they have no rows here.
        admit: Whether to add the groups that `known` lacks.
    """

    def __init__(self, cells: Cells, known: KnownGroups | None = None, admit: bool = True) -> None:
        self._cells = cells
        self._known = known or {}
        self._admit = admit
        self._expanded_extremes: dict[Extreme, Extreme] = {}
        self.found: dict[str, list[Group]] = {}
        """The groups of each expression, by its text."""
        self.sizes: defaultdict[str, dict[Group, float]] = defaultdict(dict)
        """The number of rows in each of those that were admitted."""

    def expand_objective(self, objective: Expression) -> Expression:
        if any(_grouped_rates(objective)):
            raise InputError(f"The objective {objective} is one number for each group. Put it inside maximum().")
        return self._expand(objective, {})

    def expand_comparison(self, name: str, tag: str, comparison: Comparison) -> Iterator[tuple[str, Comparison]]:
        """One comparison for each group, with a name such as "name [tag, sex=F]"."""
        for assignment in self._assignments(comparison.violation):
            tags = [f"{'label' if column is None else column}={value}" for column, value in assignment.items()]
            if tag:
                tags.insert(0, tag)
            left = self._expand(comparison.left, assignment)
            right = self._expand(comparison.right, assignment)
            yield f"{name} [{', '.join(tags)}]" if tags else name, Comparison(left, comparison.sense, right)

    def _assignments(self, tree: Expression) -> list[Assignment]:
        rates = list(_grouped_rates(tree))
        columns = list(dict.fromkeys(column for rate in rates for column in rate.by))
        groups: list[Group] = self._groups(tree, rates, columns) if columns else [()]
        self.found[repr(tree)] = groups
        by_group: list[Assignment] = [dict(zip(columns, group, strict=True)) for group in groups]
        if not any(rate.per_class for rate in rates):
            return by_group
        return [{**assignment, None: label} for assignment, label in product(by_group, self._cells.classes)]

    def _groups(self, tree: Expression, rates: list[RateTerm], columns: list[str]) -> list[Group]:
        groups = list(self._known.get(repr(tree), []))
        if self._admit or not groups:
            sizes = self.sizes[repr(tree)]
            for rate in (rate for rate in rates if rate.by):
                for group, rows in self._cells.groups(rate, columns).items():
                    sizes[group] = max(rows, sizes.get(group, 0))
            groups += sizes
        if not groups:
            raise InputError(f"{tree} has no rows.")
        return list(dict.fromkeys(groups))

    def _expand(self, tree: Expression, assignment: Assignment) -> Expression:
        match tree:
            case RateTerm():
                return self._expand_rate(tree, assignment)
            case Sum(terms, constant):
                return Sum(tuple((factor, self._expand(term, assignment)) for factor, term in terms), constant)
            case Quotient(dividend, divisor):
                return Quotient(self._expand(dividend, assignment), self._expand(divisor, assignment))
            case Extreme("abs", (term,)):
                inside = self._expand(term, assignment)
                return Extreme("maximum", (inside, -inside))
            case Extreme(kind, terms):
                # It ranges over its own groups, so it is the same under every assignment.
                if tree not in self._expanded_extremes:
                    expanded = tuple(self._expand(term, own) for term in terms for own in self._assignments(term))
                    self._expanded_extremes[tree] = Extreme(kind, expanded)
                return self._expanded_extremes[tree]
        return tree

    def _expand_rate(self, rate: RateTerm, assignment: Assignment) -> Expression:
        if rate.by or rate.per_class:
            where = (*((column, (assignment[column],)) for column in rate.by), *rate.where)
            label = assignment[None] if rate.per_class else rate.label
            rate = attrs.evolve(rate, by=(), where=where, label=label, per_class=False)
        factors = [ratio.factor for ratio in self._cells.ratios(rate)]
        if factors == [1]:
            return rate
        return Sum(tuple((factor, attrs.evolve(rate, part=part)) for part, factor in enumerate(factors)))


def _grouped_rates(tree: Expression) -> Iterator[RateTerm]:
    """The rates in `tree` whose groups no maximum or minimum has absorbed."""
    if isinstance(tree, RateTerm) and (tree.by or tree.per_class):
        yield tree
    elif not isinstance(tree, Extreme) or tree.kind == "abs":
        for child in tree.children:
            yield from _grouped_rates(child)
