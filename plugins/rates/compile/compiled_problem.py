"""A rate problem written out for some rows: sparse maps from the table of counts to every constraint.

    table of counts -> numerators, denominators -> terms -> affine functions -> maxima -> outputs

The terms are the rates and then the criteria. An output is a sum of maxima of affine functions of the terms. Output 0
is the objective. A constraint has one output, or one for each function if it is a single maximum. Its excess is the
largest of its outputs, which is its violation, except that a quotient's divisor is multiplied out.

The objective and each constraint are divided by their unit, which is the size of their largest term. All that trains or
selects works on those, so a fit is the same whether costs are stated in cents or in millions. Only `violations` is in
the units that the problem was stated in.

The table holds the weight of each decision in each cell, which is the set of rows with one label and one value of every
group column. A criterion is a term that reads scores and not decisions, such as an AUC. Functions, maxima and outputs
each lie in one flat array, in which the members of a maximum or of an output are consecutive: a run.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence

import attrs
import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.selector import TOLERANCE, Linearization
from karush.plugins.rates.compile.arithmetic import Intervals, interval, safe_divide
from karush.plugins.rates.compile.cells import Cells
from karush.plugins.rates.compile.convex_form import MAX_AFFINE_FUNCTIONS, Affine, SumOfMaxima, convex_form, excess_of
from karush.plugins.rates.compile.grouping import Grouping, KnownGroups
from karush.plugins.rates.compile.rows import CodedRows
from karush.plugins.rates.language.expressions import (
    Comparison,
    Constraint,
    Expression,
    Quotient,
    RateTerm,
    criteria_of,
    rates_of,
)
from karush.plugins.rates.language.vocabulary import error

_ABOVE_ZERO = 1e-8
"""With no positive decision a precision counts as 0, so it must clear a positive floor by this much."""
_MIN_DENOMINATOR = 1e-3
"""As a share of its size. It keeps the tangent of a ratio finite."""


class CompiledProblem:
    """An objective and constraints over the groups of `rows`. `known` and `admit` are as in `Grouping`.

    Attributes:
        comparisons: One for each constraint and group, by its name.
        terms: Each term's position along the last axis of an array of values.
        numerators: The map from a table to the rates' numerators, (rates, table size). So is `denominators`.
        denominator_varies: Whether each rate's denominator depends on the decisions.
        sizes: Each rate's denominator, or the scale of one that varies.
        slopes: The affine functions' coefficients, (functions, terms). `offsets` holds their constants.
        max_of_affine: The maximum that each function is in. `output_of_max` is the output that each maximum is in.
        constraint_of_output: Counted from 1, with 0 for the objective.
        units: What the objective and each constraint were divided by, (1 + constraints,). It is 1 for a plain rate.
        violation_units: The same for what `violations` gives, (constraints,). A quotient has no unit there.
    """

    def __init__(
        self,
        objective: Expression,
        constraints: Mapping[str, Constraint],
        rows: CodedRows,
        classes: Array,
        known: KnownGroups | None = None,
        admit: bool = True,
    ) -> None:
        stated = [(name, tag, comparison) for name, each in constraints.items() for tag, comparison in each.parts]
        self._stated_rates = rates_of(objective, *_sides(comparison for _, _, comparison in stated))
        self.rows = rows
        self.cells = Cells(rows, classes, self._stated_rates)
        grouping = Grouping(self.cells, known, admit)
        self.objective = grouping.expand_objective(objective)
        self.comparisons = _by_name(pair for each in stated for pair in grouping.expand_comparison(*each))
        self.names = tuple(self.comparisons)
        self.constraint_names = tuple(constraints)
        self.groups = grouping.found
        self.group_sizes = grouping.sizes

        trees = [self.objective, *_sides(self.comparisons.values())]
        # An objective such as an AUC has no rate, but the arrays below need at least one.
        self.rates = rates_of(*trees) or [error()]
        self.criteria = criteria_of(self.objective)
        self.terms: dict[Expression, int] = {term: index for index, term in enumerate([*self.rates, *self.criteria])}
        self.numerators, self.denominators = self.cells.matrices(self.rates)
        self.denominator_varies = np.array([self.cells.ratio(rate).denominator_varies for rate in self.rates])
        with_every_decision = self.denominators @ np.repeat(self.cells.totals, len(classes))
        self.sizes = with_every_decision / np.where(self.denominator_varies, 1, len(classes))
        self._lay_out()

    def with_rows(self, rows: CodedRows) -> "CompiledProblem":
        """For the same rows in the same order, with other `derived` values."""
        compiled = copy.copy(self)
        compiled.cells = copy.copy(self.cells)
        compiled.rows = rows
        compiled.cells.rows = rows
        return compiled

    def is_constrained(self) -> Array:
        """Whether any constraint counts each row, (n,)."""
        rates = self._rate_positions(self.comparisons.values())
        entries = (abs(self.numerators[rates]) + abs(self.denominators[rates])).sum(0)
        by_cell = entries.reshape(len(self.cells.measures), self.cells.cell_count, -1).any((0, 2))
        return np.asarray(by_cell[self.cells.of_row])

    def has_varying_denominator(self) -> Array:
        """Whether each constraint has a rate whose denominator depends on the decisions, as a precision's does."""
        varies = [self.denominator_varies[self._rate_positions([each])].any() for each in self.comparisons.values()]
        return np.array(varies, bool)

    def _rate_positions(self, comparisons: Iterable[Comparison]) -> list[int]:
        return [self.terms[rate] for rate in rates_of(*_sides(comparisons))]

    def require_values(self) -> None:
        """Refuse a value in `where` that no row has. New rows may lack one, so this is for the rows of a fit."""
        for rate in self._stated_rates:
            self.cells.require_values(rate)

    def require_rows(self, place: str) -> None:
        """Refuse a rate whose denominator no row can add to. `place` describes the rows."""
        for index in np.flatnonzero(self.sizes == 0).tolist():
            rate = self.rates[index]
            self.cells.require_values(rate)
            raise InputError(
                f"{attrs.evolve(rate, part=None)} is undefined, "
                f"because its group has no {self._describe_counted_row(rate)} among the {place}."
            )

    def counts(self, tables: Array, criteria: Array | None = None) -> tuple[Array, Array]:
        """The numerators and denominators of the terms. A criterion is its own numerator, over 1."""
        shape = (*tables.shape[:-1], len(self.criteria))
        criterion_values = np.broadcast_to(0.0 if criteria is None else criteria, shape)
        numerators = np.concatenate([(self.numerators @ tables.T).T, criterion_values], -1)
        denominators = np.concatenate([(self.denominators @ tables.T).T, np.ones(shape)], -1)
        return numerators, denominators

    def values(self, tables: Array, criteria: Array | None = None) -> Array:
        """The values of the terms, for one table or for a row of them each."""
        return safe_divide(*self.counts(tables, criteria))

    def excess(self, values: Array) -> tuple[Array, Array]:
        """The objective, and each constraint's excess, both divided by their `units`."""
        _, _, outputs = self._evaluate(values)
        return outputs[..., 0], _reduce_runs(np.maximum, outputs, self._constraint_starts)[..., 1:]

    def violations(self, values: Array) -> tuple[Array, Array]:
        """The objective, and each constraint's violation, as the problem states them."""
        objective, excess = self.excess(values)
        violations = excess * self.units[1:]
        known = self.as_intervals(values) if self._quotients else {}
        for index, comparison in self._quotients.items():
            violations[..., index] = interval(comparison.violation, known)[0]
        return objective * self.units[0], violations

    def excess_slopes(self, values: Array, objective_weight: float) -> Array:
        """The derivative in the terms of the weighted objective plus every output that is above 0."""
        functions, maxima, outputs = self._evaluate(values)
        output_weights = np.append(objective_weight, outputs[1:] > TOLERANCE)
        function_weights = output_weights[self.output_of_max][self.max_of_affine]
        is_largest = functions == maxima[self.max_of_affine]
        return np.asarray(np.where(is_largest, function_weights, 0) @ self.slopes)

    def excess_jacobian(self, values: Array) -> sparse.csr_array:
        """The derivatives in the terms of the objective and of each excess, (1 + constraints, terms).

        Where several functions of a maximum tie, it follows the first.
        """
        functions, _, outputs = self._evaluate(values)
        largest_functions = _argmax_runs(functions, self.max_of_affine, self._max_starts)
        largest_outputs = _argmax_runs(outputs, self.constraint_of_output, self._constraint_starts)
        entries = np.ones(len(largest_functions)), (self.output_of_max, largest_functions)
        functions_of_output = sparse.csr_array(entries, (len(outputs), len(functions)))
        return sparse.csr_array(functions_of_output[largest_outputs] @ self.slopes)

    def as_intervals(self, values: Array) -> Intervals:
        """The values as intervals of no width, with which `interval` evaluates any expression."""
        return {term: (values[..., index], values[..., index]) for term, index in self.terms.items()}

    def offsets_with_margins(self, margins: Array) -> Array:
        """The offsets that raise each constraint's excess by its margin."""
        by_maximum = np.zeros(len(self.output_of_max))
        by_maximum[self._output_starts] = np.append(0, margins)[self.constraint_of_output]
        return np.asarray(self.offsets + by_maximum[self.max_of_affine])

    def statistics(self, numerators: Array, denominators: Array) -> Array:
        """The scaled numerators, followed by the scaled denominators that vary. They are linear in a mixture."""
        sizes = np.append(self.sizes, np.ones(len(self.criteria)))
        varying = np.flatnonzero(self.denominator_varies)
        return np.concatenate([numerators / sizes, denominators[..., varying] / sizes[varying]], -1)

    def linearize(self, statistics: Array, weights: Array, margins: Array) -> Linearization:
        """Near a mixture whose ratio is r = n / d, another ratio is about r + (n' - r d') / d.

        A bound on one ratio alone is multiplied through by d' instead, which is exact.
        """
        varying = np.flatnonzero(self.denominator_varies)
        mixed = weights @ statistics
        denominators = mixed[len(self.terms) :]
        ratios = safe_divide(mixed[varying], denominators)
        scales = np.ones(len(self.terms))
        scales[varying] = 1 / np.maximum(denominators, _MIN_DENOMINATOR)

        offsets = self.offsets_with_margins(margins)
        coefficients = self.slopes[:, varying]
        has_one_term = np.diff(self.slopes.indptr) == 1
        has_one_varying_term = np.diff(coefficients.indptr) == 1
        is_lone_ratio = has_one_term & has_one_varying_term & self._is_whole_constraint
        tangent = sparse.diags_array(np.where(is_lone_ratio, 0.0, -1.0)) @ coefficients.multiply(ratios)
        exact = sparse.diags_array(np.where(is_lone_ratio, offsets, 0.0)) @ (coefficients != 0)
        slopes = sparse.hstack([self.slopes.multiply(scales), (tangent + exact).multiply(scales[varying])], "csr")
        exact_offsets = np.where(offsets > 0, _ABOVE_ZERO, 0.0)
        offsets = np.where(is_lone_ratio, exact_offsets, offsets + coefficients @ ratios)
        return Linearization(statistics, slopes, offsets, self.max_of_affine, self.output_of_max)

    def _evaluate(self, values: Array) -> tuple[Array, Array, Array]:
        """The affine functions, the maxima and the outputs."""
        functions = (self.slopes @ values.T).T + self.offsets
        maxima = _reduce_runs(np.maximum, functions, self._max_starts)
        return functions, maxima, _reduce_runs(np.add, maxima, self._output_starts)

    def _lay_out(self) -> None:
        """Flatten the convex forms of the objective and the constraints into the arrays of the class's docstring."""
        outputs: list[SumOfMaxima] = [convex_form(self.objective)]
        constraint_of_output = [0]
        for number, comparison in enumerate(self.comparisons.values(), 1):
            form = convex_form(excess_of(comparison))
            # max(f, g) <= 0 is the same as f <= 0 and g <= 0, so a lone maximum becomes an output for each function.
            own_outputs = [[[function]] for function in form[0]] if len(form) == 1 else [form]
            outputs += own_outputs
            constraint_of_output += [number] * len(own_outputs)
            if len(outputs) > MAX_AFFINE_FUNCTIONS:
                raise InputError(f"The constraints come to more than {MAX_AFFINE_FUNCTIONS:,} terms.")
        maxima = [functions for form in outputs for functions in form]
        functions = [function for each in maxima for function in each]
        self.constraint_of_output = np.array(constraint_of_output)
        self.max_of_affine, self._max_starts = _runs(map(len, maxima))
        self.output_of_max, self._output_starts = _runs(map(len, outputs))
        _, self._constraint_starts = _runs(np.bincount(constraint_of_output))
        output_of_affine = self.output_of_max[self.max_of_affine]
        self._scale_functions(functions, self.constraint_of_output[output_of_affine])
        is_alone_in_output = np.bincount(output_of_affine)[output_of_affine] == 1
        self._is_whole_constraint = is_alone_in_output & (output_of_affine > 0)
        comparisons = enumerate(self.comparisons.values())
        self._quotients = {index: each for index, each in comparisons if isinstance(each.left, Quotient)}
        self.violation_units = self.units[1:].copy()
        self.violation_units[list(self._quotients)] = 1.0

    def _scale_functions(self, functions: Sequence[Affine], constraint_of_affine: Array) -> None:
        """Set `units`, and `slopes` and `offsets` in those units."""
        slopes = _coefficient_matrix(functions, self.terms)
        term_sizes = np.array([*map(self.cells.typical_size, self.rates), *np.ones(len(self.criteria))])
        constraint_of_entry = np.repeat(constraint_of_affine, np.diff(slopes.indptr))
        largest = np.zeros(1 + len(self.names))
        np.maximum.at(largest, constraint_of_entry, np.abs(slopes.data) * term_sizes[slopes.indices])
        self.units = np.where(largest > 0, largest, 1.0)
        slopes.data /= self.units[constraint_of_entry]
        self.slopes = slopes
        self.offsets = np.array([function.get(None, 0.0) for function in functions]) / self.units[constraint_of_affine]

    def _describe_counted_row(self, rate: RateTerm) -> str:
        counted_labels = np.flatnonzero(self.cells.ratio(rate).denominator.any((0, 2))).tolist()
        positive = self.cells.positive_class(rate)
        negatives = [label for label in range(len(self.cells.classes)) if label != positive]
        weighted = "" if rate.weight is None else f" with {rate.weight!r} above 0"
        if self.cells.ratio(rate).denominator.shape[1] == 1:
            return f"row{weighted}"
        if rate.definition.has_positive_class and counted_labels in ([positive], negatives):
            return f"{'positive' if counted_labels == [positive] else 'negative'} row{weighted}"
        if len(counted_labels) == 1:
            return f"row of the class {self.cells.classes[counted_labels[0]]!r}{weighted}"
        return f"row{weighted}"


def _sides(comparisons: Iterable[Comparison]) -> list[Expression]:
    return [side for comparison in comparisons for side in (comparison.left, comparison.right)]


def _by_name(pairs: Iterable[tuple[str, Comparison]]) -> dict[str, Comparison]:
    named: dict[str, Comparison] = {}
    for name, comparison in pairs:
        if named.setdefault(name, comparison) != comparison:
            raise InputError(f"Two constraints come out with the name {name!r}. Rename one, or its groups.")
    return named


def _runs(lengths: Iterable[int]) -> tuple[Array, Array]:
    """For runs of these lengths, the run that each item is in, and where each run starts."""
    counts = np.fromiter(lengths, int)
    return np.repeat(np.arange(len(counts)), counts), np.cumsum(counts) - counts


def _reduce_runs(operation: np.ufunc, values: Array, starts: Array) -> Array:
    return values if len(starts) == values.shape[-1] else operation.reduceat(values, starts, -1)


def _argmax_runs(values: Array, run_of_item: Array, starts: Array) -> Array:
    return np.asarray(np.lexsort((-values, run_of_item))[starts])


def _coefficient_matrix(functions: Sequence[Affine], terms: Mapping[Expression, int]) -> sparse.csr_array:
    entries = [
        (row, terms[term], coefficient)
        for row, function in enumerate(functions)
        for term, coefficient in function.items()
        if term is not None and coefficient
    ]
    rows, columns, coefficients = np.reshape(entries, (-1, 3)).T
    return sparse.csr_array((coefficients, (rows.astype(int), columns.astype(int))), (len(functions), len(terms)))
