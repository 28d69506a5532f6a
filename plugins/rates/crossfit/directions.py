"""Finds the few quantities whose means given the features are all that a problem's best decisions depend on.

A row's cost for a decision depends on its label, its groups and its amounts. As a function of the cell, each rate's
cost is a weighted sum of indicators, such as "a positive row of group F". A direction is one such indicator, times any
amounts. Its mean given x is a product of factors: P(label | x), P(group | x, label), and E[amount | x, label].
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import attrs
import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.plugins.rates.compile.compiled_problem import CompiledProblem

MAX_MEMBERSHIPS = 64
"""Each costs a model for every fold. The smallest groups beyond these count as a blend of the others."""

_MIN_MEMBERS = 10
"""A model of fewer rows would learn nothing, and could give them away."""
_INDEPENDENCE = 1e-6
"""An indicator whose distance from the span of earlier ones is below this adds nothing."""


@attrs.frozen(eq=False)
class Target:
    """What an auxiliary model estimates: whether a row is in some `cells`, or else its `amount` in a column."""

    label: int | None
    """The class of the rows that it is fitted on, or None for all rows."""
    cells: Array | None = None
    amount: str | None = None


class _Indicator(NamedTuple):
    measure: int
    label: int | None
    cells: Array


@attrs.frozen(eq=False)
class Directions:
    """The directions of a problem, and each rate's numerator and denominator in terms of them.

    Attributes:
        targets: What needs an auxiliary model.
        factors: For each direction, the factors whose product it is. With k classes, the factors below k are the
            classes' probabilities, and factor k + t is the target t.
        numerators: What a row adds to each rate for each decision, (rates, directions, classes), if the weights of all
            rows sum to 1 and the denominator is the rate's `sizes`.
        denominators: The same for the denominators. It is 0 where no decision changes them.
    """

    targets: list[Target]
    factors: list[list[int]]
    numerators: Array
    denominators: Array

    @classmethod
    def of(cls, compiled: CompiledProblem, own_cells: Array, estimate_groups: bool) -> Self:
        """`own_cells` marks the cells of the main data set, on which the labels' model is fitted."""
        classes = len(compiled.cells.classes)
        labels = np.where(own_cells, compiled.cells.labels, -1)
        indicators = [_Indicator(0, label, labels == label) for label in range(classes)]
        if estimate_groups:
            indicators = _add_independent(compiled, labels, indicators)

        targets: dict[object, Target] = {}
        factors = []
        for indicator in indicators:
            needed = dict(_targets_of(compiled, labels, indicator))
            targets |= needed
            label_factor = [] if indicator.label is None else [indicator.label]
            factors.append(label_factor + [classes + list(targets).index(key) for key in needed])

        total = compiled.rows.weights.sum()
        scales = sparse.diags_array(total / compiled.sizes)
        varying = sparse.diags_array(compiled.denominator_varies.astype(float))
        projection = _projection(compiled, indicators, own_cells)
        numerators, denominators = (
            np.stack([matrix[:, decision::classes] @ projection for decision in range(classes)], -1)
            for matrix in (scales @ compiled.numerators, varying @ scales @ compiled.denominators)
        )
        return cls(list(targets.values()), factors, numerators, denominators)


def _add_independent(compiled: CompiledProblem, labels: Array, indicators: list[_Indicator]) -> list[_Indicator]:
    """Add those that the rates need, largest first, but none that is a weighted sum of earlier ones."""
    cells = compiled.cells
    rows = np.bincount(cells.of_row, minlength=cells.cell_count)
    needed = {(each.measure, each.cells.tobytes()): each for each in _needed_indicators(compiled, labels)}
    chosen = list(indicators)
    bases: dict[int, list[Array]] = {0: [each.cells / np.sqrt(max(each.cells.sum(), 1)) for each in indicators]}
    memberships = 0
    for indicator in sorted(needed.values(), key=lambda each: -rows[each.cells].sum()):
        is_membership = not _is_whole_label(labels, indicator)
        if is_membership and (memberships == MAX_MEMBERSHIPS or rows[indicator.cells].sum() < _MIN_MEMBERS):
            continue
        basis = bases.setdefault(indicator.measure, [])
        residual = indicator.cells.astype(float)
        for vector in basis:
            residual -= (vector @ residual) * vector
        length = np.linalg.norm(residual)
        if length > _INDEPENDENCE:
            basis.append(residual / length)
            chosen.append(indicator)
            memberships += int(is_membership)
    return chosen


def _needed_indicators(compiled: CompiledProblem, labels: Array) -> Iterator[_Indicator]:
    """For each rate, the sets of cells on which its cost depends on the decision in the same way."""
    cells = compiled.cells
    classes = len(cells.classes)
    # Two cells get the same number from this contrast only if their costs differ by a constant.
    contrast = np.random.default_rng(0).integers(1, 2**20, classes).astype(float)
    contrast[0] -= contrast.sum()
    to_contrasts = sparse.kron(sparse.eye_array(cells.table_size // classes), contrast[:, None], "csr")
    for matrix in (compiled.numerators, compiled.denominators):
        contrasts = sparse.csr_array(matrix @ to_contrasts)
        for index, rate in enumerate(compiled.rates):
            entries = slice(*contrasts.indptr[index : index + 2])
            is_used = np.abs(contrasts.data[entries]) > _INDEPENDENCE
            measures, places = np.divmod(contrasts.indices[entries][is_used], cells.cell_count)
            own_labels = labels[places] if cells.ratio(rate).needs_labels else np.full(len(places), -1)
            kinds = list(zip(measures.tolist(), own_labels.tolist(), contrasts.data[entries][is_used], strict=True))
            masks = {kind: np.zeros(cells.cell_count, bool) for kind in dict.fromkeys(kinds)}
            for kind, place in zip(kinds, places, strict=True):
                masks[kind][place] = True
            for (measure, label, _), mask in masks.items():
                yield _Indicator(measure, None if label < 0 else label, mask)


def _is_whole_label(labels: Array, indicator: _Indicator) -> bool:
    """Whether it has all cells of its label, or with no label, all cells."""
    if indicator.label is None:
        return bool(indicator.cells.all())
    return bool((indicator.cells == (labels == indicator.label)).all())


def _targets_of(compiled: CompiledProblem, labels: Array, indicator: _Indicator) -> Iterator[tuple[object, Target]]:
    """Each with a key by which directions share it."""
    if not _is_whole_label(labels, indicator):
        yield (indicator.label, indicator.cells.tobytes()), Target(indicator.label, cells=indicator.cells)
    for role, name in compiled.cells.measures[indicator.measure]._asdict().items():
        if name is not None:
            yield (indicator.label, role, name), Target(indicator.label, amount=name)


def _projection(compiled: CompiledProblem, indicators: list[_Indicator], own_cells: Array) -> Array:
    """The least-squares map (measures * cells, directions) from costs to the directions' weights."""
    cells = compiled.cells
    roots = np.sqrt(cells.totals[: cells.cell_count])
    own_share = np.average(own_cells, weights=roots**2)
    projection = np.zeros((len(cells.measures), cells.cell_count, len(indicators)))
    for number, measure in enumerate(cells.measures):
        chosen = [index for index, each in enumerate(indicators) if each.measure == number]
        if not chosen:
            continue
        basis = np.column_stack([indicators[index].cells for index in chosen])
        # An amount's factor is relative to its mean, and a label's probability to the main data set.
        unit = 1.0 if measure.amount is None else mean_amount(compiled, measure.amount)
        shares = [1.0 if indicators[index].label is None else own_share for index in chosen]
        projection[number][:, chosen] = (np.linalg.pinv(roots[:, None] * basis) * roots).T * unit * np.array(shares)
    return projection.reshape(-1, len(indicators))


def mean_amount(compiled: CompiledProblem, name: str) -> float:
    """The mean of a column of amounts, or 1 if they are all 0."""
    return float(np.average(compiled.rows.data.amounts[name], weights=compiled.rows.weights)) or 1.0
