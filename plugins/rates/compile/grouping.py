"""Writes out a problem for the groups in some data, so that every expression stands for one number."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import TypeAlias

import attrs

from karush.core.errors import InputError
from karush.plugins.rates.compile.counts import Group, Tally
from karush.plugins.rates.language.expressions import Comparison, Expression, Extreme, Quotient, Rate, Sum, Value

KnownGroups: TypeAlias = Mapping[str, list[Group]]
"""The groups that each expression had in the training rows."""

_CLASS = ""
"""The key for the class in a choice. No column has this name."""

Choice: TypeAlias = Mapping[str, Value]


class Grouping:
    """With `known`, an expression keeps those groups even if they have no rows, and `admit` adds new ones."""

    def __init__(self, tally: Tally, known: KnownGroups | None = None, admit: bool = True) -> None:
        self._tally, self._known, self._admit = tally, known or {}, admit
        self._extremes: dict[Extreme, Extreme] = {}
        self.found: dict[str, list[Group]] = {}

    def objective(self, objective: Expression) -> Expression:
        if next(_grouped(objective), None) is not None:
            raise InputError(f"The objective {objective} is one number for each group. Put it inside maximum().")
        return self._fix(objective, {})

    def comparisons(self, name: str, tag: str, comparison: Comparison) -> Iterator[tuple[str, Comparison]]:
        """One named comparison for each group."""
        for choice in self._choices(comparison.violation):
            tags = [f"{column or 'label'}={value}" for column, value in choice.items()]
            tags = [tag, *tags] if tag else tags
            fixed = Comparison(
                self._fix(comparison.left, choice), comparison.sense, self._fix(comparison.right, choice)
            )
            yield f"{name} [{', '.join(tags)}]" if tags else name, fixed

    def _choices(self, tree: Expression) -> list[Choice]:
        rates = list(_grouped(tree))
        columns = list(dict.fromkeys(column for rate in rates for column in rate.by))
        groups = list(self._known.get(repr(tree), [])) if columns else [()]
        if columns and (self._admit or not groups):
            groups += [group for rate in rates if rate.by for group in self._tally.groups(rate, columns)]
            if not groups:
                raise InputError(f"{tree} has no rows.")
        self.found[repr(tree)] = groups = list(dict.fromkeys(groups))
        labels = [{_CLASS: label} for label in self._tally.classes] if any(rate.per_class for rate in rates) else [{}]
        return [dict(zip(columns, group, strict=True)) | label for group, label in product(groups, labels)]

    def _fix(self, tree: Expression, choice: Choice) -> Expression:
        match tree:
            case Rate() if tree.by or tree.per_class:
                where = (*((column, (choice[column],)) for column in tree.by), *tree.where)
                label = choice[_CLASS] if tree.per_class else tree.label
                return attrs.evolve(tree, by=(), where=where, label=label, per_class=False)
            case Sum(terms, constant):
                return Sum(tuple((factor, self._fix(term, choice)) for factor, term in terms), constant)
            case Quotient(top, bottom):
                return Quotient(self._fix(top, choice), self._fix(bottom, choice))
            case Extreme("abs", (term,)):
                return Extreme("maximum", (fixed := self._fix(term, choice), -fixed))
            case Extreme(kind, terms):
                if tree not in self._extremes:
                    fixed_terms = tuple(self._fix(term, own) for term in terms for own in self._choices(term))
                    self._extremes[tree] = Extreme(kind, fixed_terms)
                return self._extremes[tree]
        return tree


def _grouped(tree: Expression) -> Iterator[Rate]:
    """The rates in `tree` whose groups no maximum or minimum has absorbed."""
    if isinstance(tree, Rate) and (tree.by or tree.per_class):
        yield tree
    elif not isinstance(tree, Extreme) or tree.kind == "abs":
        for child in tree.children:
            yield from _grouped(child)
