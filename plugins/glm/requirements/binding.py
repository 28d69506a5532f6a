"""Finds the terms and the groups that requirements name, and writes them as constraints on a fit's coefficients."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError, check_choice, unknown
from karush.core.glm import GLM
from karush.plugins.glm.newton.constraints import CoefficientConstraints
from karush.plugins.glm.newton.factor_matrix import REFERENCE
from karush.plugins.glm.requirements.language import (
    Coefficient,
    GroupMean,
    LinearRequirement,
    Trend,
    parse_requirement,
)
from karush.plugins.glm.rows import GLMRows, read_column
from karush.toolkit.tables import fold


def as_texts(subject_to: str | Iterable[str] | None) -> tuple[str, ...]:
    """The distinct requirements of a call."""
    if subject_to is None:
        return ()
    texts = [subject_to] if isinstance(subject_to, str) or not isinstance(subject_to, Iterable) else list(subject_to)
    if not all(isinstance(text, str) for text in texts):
        raise InputError("subject_to takes requirements as text, such as \"coefficient('age') >= 0\".")
    return tuple(dict.fromkeys(texts))


def bind_requirements(
    texts: Sequence[str], rows: GLMRows, family: GLM, columns: Mapping[str, Any]
) -> CoefficientConstraints:
    """The constraints on the coefficients of `rows.design`. `columns` are those by which groups may be named."""
    design = rows.design
    if not texts:
        return CoefficientConstraints.none(design.width * (design.outputs or 1))
    if family.outputs:
        raise InputError("Requirements need a family with one linear predictor, which classes do not have.")
    binder = _Binder(rows, family, columns)
    for text in texts:
        try:
            for part in parse_requirement(text):
                for requirement in binder.expand(part) if isinstance(part, Trend) else [part]:
                    binder.add(text, requirement)
        except InputError as error:
            raise InputError(f"The requirement {text[:200]!r} is not valid. {error}") from error
    return binder.result()


class _Binder:
    """Collects the constraints, one at a time."""

    def __init__(self, rows: GLMRows, family: GLM, columns: Mapping[str, Any]) -> None:
        self._rows = rows
        self._design = rows.design
        self._family = family
        self._columns = columns
        self._names = rows.names or tuple(f"x{column}" for column in range(rows.design.x.shape[1]))
        self._owners: list[str] = []
        self._requirements: list[LinearRequirement] = []
        self._constants: list[float] = []
        self._on_coefficients: list[Array] = []
        self._group_shares: dict[GroupMean, Array] = {}

    def expand(self, trend: Trend) -> list[LinearRequirement]:
        """A trend as comparisons of coefficients. Under a link such as the inverse, a larger one lowers the mean."""
        mean_rises = np.diff(self._family.mean(np.array([0.5, 1.0])))[0] > 0
        sign = 1.0 if trend.is_increasing == mean_rises else -1.0
        terms = self._rows.terms
        if trend.order is not None:
            levels = list(trend.order)
        elif terms is None or trend.column not in terms.factors:
            return [LinearRequirement({Coefficient(trend.column): -sign})]
        elif terms.categories[trend.column].has_other:
            raise InputError(
                "Some levels are too rare for a coefficient of their own. Merge them into their neighbours."
            )
        elif terms.factors[trend.column].is_ordered:
            levels = [terms.categories[trend.column].levels[code] for code in terms.factors[trend.column].order]
        else:
            raise InputError("The levels have no known order. Give it as order=[...], or use an ordered category.")
        if len(set(map(fold, levels))) < max(len(levels), 2):
            raise InputError("A trend needs at least two levels, and each of them once.")
        coefficients = [Coefficient(trend.column, level) for level in levels]
        return [LinearRequirement({lower: sign, upper: -sign}) for lower, upper in pairwise(coefficients)]

    def add(self, owner: str, requirement: LinearRequirement) -> None:
        constant = 0.0
        on_coefficients = np.zeros(self._design.width)
        for quantity, factor in requirement.form.items():
            if quantity is None:
                constant += factor
            elif isinstance(quantity, Coefficient):
                on_coefficients += factor * self._selector(quantity)
            elif quantity.of_labels:
                if self._design.y.ndim > 1:
                    raise InputError("mean_label needs one label for each row. Give shares, with variance_weights.")
                constant += factor * float(self._shares(quantity) @ self._design.y)
            elif quantity not in self._group_shares:
                self._group_shares[quantity] = self._shares(quantity)
        self._owners.append(owner)
        self._requirements.append(requirement)
        self._constants.append(constant)
        self._on_coefficients.append(on_coefficients)

    def result(self) -> CoefficientConstraints:
        on_means = [[each.form.get(group, 0.0) for group in self._group_shares] for each in self._requirements]
        return CoefficientConstraints(
            owners=tuple(self._owners),
            is_equality=np.array([requirement.is_equality for requirement in self._requirements]),
            constants=np.array(self._constants),
            on_coefficients=np.array(self._on_coefficients),
            on_means=np.array(on_means),
            group_shares=np.array(list(self._group_shares.values())),
        )

    def _selector(self, coefficient: Coefficient) -> Array:
        """The vector whose product with the design's coefficients is this one. The design's columns are centred."""
        design = self._design
        if design.intercept and coefficient == Coefficient("intercept") and "intercept" not in self._names:
            return np.append(1.0, -design.centre)
        selector = np.zeros(design.width)
        position = self._position(coefficient)
        if position != REFERENCE:
            selector[design.first_feature + position] = 1
        return selector

    def _position(self, coefficient: Coefficient) -> int:
        terms = self._rows.terms
        if coefficient.level is None:
            if terms is not None and coefficient.column in terms.factors:
                raise InputError(f"Name a level too, as in coefficient({coefficient.column!r}, 'level').")
            check_choice("term", coefficient.column, self._names)
            return self._names.index(coefficient.column)
        if terms is None or coefficient.column not in terms.factors:
            raise unknown("column of categories", coefficient.column, terms.factors if terms else ())
        levels = terms.categories[coefficient.column].levels
        for code, level in enumerate(levels):
            if fold(level) == fold(coefficient.level):
                return int(terms.factors[coefficient.column].positions[code])
        raise unknown("level", coefficient.level, levels)

    def _shares(self, group: GroupMean) -> Array:
        """Each row's share in the group's weighted mean."""
        weights = self._design.weights
        for column, wanted in group.conditions:
            if column not in self._columns:
                raise InputError(f"{unknown('column', column, self._columns)} Pass other columns as groups=.")
            values, positions = read_column(f"The column {column!r}", self._columns[column], self._rows.is_used)
            is_wanted = np.array([fold(value) == fold(wanted) for value in values])
            if not is_wanted.any():
                raise unknown(f"value of {column!r}", wanted, values)
            weights = weights * is_wanted[positions]
        if not weights.sum() > 0:
            raise InputError("One of its groups has no rows, or a total weight that is not above 0.")
        return np.asarray(weights / weights.sum())
