"""A rate problem written out for some rows: sparse maps from the table of counts to every constraint."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.selector import TOLERANCE, Linearization
from karush.plugins.rates.compile.convex_form import MAX_PIECES, Form, cleared, convex_form, interval
from karush.plugins.rates.compile.counts import VARYING, Tally
from karush.plugins.rates.compile.grouping import Grouping, KnownGroups
from karush.plugins.rates.compile.rows import Rows
from karush.plugins.rates.language.expressions import Comparison, Constraint, Criterion, Expression, Quotient, Rate

_ABOVE_ZERO = 1e-8
_MIN_DENOMINATOR = 1e-3


class Program:
    """`terms` are the rates and then the criteria. Arrays of their values have a last axis of that length.

    Pieces are linear in the terms, a block is the largest of its pieces, and an output is a sum of blocks. Output 0
    is the objective. A constraint has one output, or one for each piece if it is a single maximum. Its excess, the
    largest of them, is its violation, except that a quotient's denominator is multiplied out.
    """

    def __init__(
        self,
        objective: Expression,
        constraints: Mapping[str, Constraint],
        rows: Rows,
        classes: Array,
        known: KnownGroups | None = None,
        admit: bool = True,
    ) -> None:
        self.rows, self.tally = rows, Tally(rows, classes)
        grouping = Grouping(self.tally, known, admit)
        self.objective = grouping.objective(objective)
        self.comparisons = _unique(
            pair
            for name, each in constraints.items()
            for part in each.parts
            for pair in grouping.comparisons(name, *part)
        )
        self.names, self.groups = tuple(self.comparisons), grouping.found
        sides = [side for each in self.comparisons.values() for side in (each.left, each.right)]
        leaves = leaves_of(self.objective, *sides)
        self.rates = [leaf for leaf in leaves if isinstance(leaf, Rate)] or [Rate("error")]
        self.criteria = [leaf for leaf in leaves if isinstance(leaf, Criterion)]
        self.terms: dict[Expression, int] = {term: index for index, term in enumerate([*self.rates, *self.criteria])}
        self.numerators, self.denominators = self.tally.matrices(self.rates)
        self.varies = np.array([rate.kind in VARYING for rate in self.rates])
        every_decision = np.repeat(self.tally.totals, len(classes))
        self.sizes = self.denominators @ every_decision / np.where(self.varies, 1, len(classes))
        """Each rate's denominator, or the scale of one that varies."""
        self._lay_out()

    def require_rows(self, place: str) -> None:
        for rate in (self.rates[index] for index in np.flatnonzero(self.sizes == 0)):
            self.tally.check_values(rate)
            lacks = {"recall": "positive ", "fnr": "positive ", "fpr": "negative ", "tnr": "negative "}.get(
                rate.kind, ""
            )
            raise InputError(f"{rate} is undefined, because its group has no {lacks}row among the {place}.")

    def counts(self, tables: Array, criteria: Array | None = None) -> tuple[Array, Array]:
        """The numerators and denominators of the terms. A criterion is its own numerator, over 1."""
        shape = (*tables.shape[:-1], len(self.criteria))
        tops = (self.numerators @ tables.T).T, np.broadcast_to(0.0 if criteria is None else criteria, shape)
        return np.concatenate(tops, -1), np.concatenate([(self.denominators @ tables.T).T, np.ones(shape)], -1)

    def excess(self, values: Array) -> tuple[Array, Array]:
        """The objective, and each constraint's excess."""
        outputs = self._stages(values)[-1]
        return outputs[..., 0], _reduced(np.maximum, outputs, self._constraint_starts)[..., 1:]

    def excess_slopes(self, values: Array, objective_weight: float) -> Array:
        """The derivative in the terms of the weighted objective plus every output that is above 0."""
        pieces, blocks, outputs = self._stages(values)
        weights = np.append(objective_weight, outputs[1:] > TOLERANCE)[self.output_of_block][self.block_of_piece]
        return np.asarray((weights * (pieces == blocks[self.block_of_piece])) @ self.slopes)

    def read(self, values: Array) -> tuple[Array, Array]:
        """The objective, and each constraint's violation."""
        objective, violations = self.excess(values)
        known = self.ranges(values, values) if self._quotients else {}
        for index, comparison in self._quotients.items():
            violations[..., index] = interval(comparison.violation, known)[0]
        return objective, violations

    def ranges(self, low: Array, high: Array) -> dict[Expression, tuple[Array, Array]]:
        return {term: (low[..., index], high[..., index]) for term, index in self.terms.items()}

    def piece_offsets(self, margins: Array) -> Array:
        """The offsets that raise each constraint's excess by its margin."""
        by_block = np.zeros(len(self.output_of_block))
        by_block[self._output_starts] = np.append(0, margins)[self.constraint_of_output]
        return np.asarray(self.offsets + by_block[self.block_of_piece])

    def statistics(self, numerators: Array, denominators: Array) -> Array:
        """The scaled numerators, followed by the scaled denominators that vary."""
        sizes, varying = np.append(self.sizes, np.ones(len(self.criteria))), np.flatnonzero(self.varies)
        return np.concatenate([numerators / sizes, denominators[..., varying] / sizes[varying]], -1)

    def linearize(self, statistics: Array, weights: Array, margins: Array) -> Linearization:
        """Near a mixture whose ratio is r = n / d, another ratio is about r + (n' - r d') / d.

        A bound on one ratio alone is multiplied through by d' instead, which is exact.
        """
        varying, mixed, offsets = np.flatnonzero(self.varies), weights @ statistics, self.piece_offsets(margins)
        bottoms = mixed[len(self.terms) :]
        ratios, scales = ratio(mixed[varying], bottoms), np.ones(len(self.terms))
        scales[varying] = 1 / np.maximum(bottoms, _MIN_DENOMINATOR)
        factors = self.slopes[:, varying]
        alone = (np.diff(self.slopes.indptr) == 1) & (np.diff(factors.indptr) == 1) & self._is_own_output
        tangent = sparse.diags_array(-1.0 * ~alone) @ factors.multiply(ratios)
        exact = sparse.diags_array(alone * offsets) @ (factors != 0)
        slopes = sparse.hstack([self.slopes.multiply(scales), (tangent + exact).multiply(scales[varying])], "csr")
        # With no positive decision, a precision counts as 0 and must not pass a lower bound.
        offsets = np.where(alone, _ABOVE_ZERO * (offsets > 0), offsets + factors @ ratios)
        return Linearization(statistics, slopes, offsets, self.block_of_piece, self.output_of_block)

    def _stages(self, values: Array) -> tuple[Array, Array, Array]:
        """The pieces, the blocks and the outputs."""
        pieces = (self.slopes @ values.T).T + self.offsets
        blocks = _reduced(np.maximum, pieces, self._block_starts)
        return pieces, blocks, _reduced(np.add, blocks, self._output_starts)

    def _lay_out(self) -> None:
        outputs: list[Form] = [convex_form(self.objective)]
        owners = [0]
        for number, comparison in enumerate(self.comparisons.values(), 1):
            form = convex_form(cleared(comparison))
            outputs += [[[piece]] for piece in form[0]] if len(form) == 1 else [form]
            owners += [number] * (len(outputs) - len(owners))
            if len(outputs) > MAX_PIECES:
                raise InputError(f"The constraints come to more than {MAX_PIECES:,} terms.")
        blocks = [block for form in outputs for block in form]
        pieces = [piece for block in blocks for piece in block]
        self.slopes = sparse.csr_array(_matrix(pieces, self.terms))
        self.offsets = np.array([piece.get(None, 0.0) for piece in pieces])
        self.constraint_of_output = np.array(owners)
        """Counted from 1, with 0 for the objective."""
        self.block_of_piece, self._block_starts = _runs(map(len, blocks))
        self.output_of_block, self._output_starts = _runs(map(len, outputs))
        self._constraint_starts = _runs(np.bincount(owners))[1]
        output_of_piece = self.output_of_block[self.block_of_piece]
        self._is_own_output = (np.bincount(output_of_piece)[output_of_piece] == 1) & (output_of_piece > 0)
        self._quotients = {
            i: each for i, each in enumerate(self.comparisons.values()) if isinstance(each.left, Quotient)
        }


def ratio(numerators: Array, denominators: Array) -> Array:
    """Their quotient, with 0 / 0 as 0."""
    return np.asarray(numerators / np.where(denominators > 0, denominators, 1))


def leaves_of(*trees: Expression) -> list[Expression]:
    return list(dict.fromkeys(node for tree in trees for node in tree.walk() if isinstance(node, Rate | Criterion)))


def _unique(pairs: Iterable[tuple[str, Comparison]]) -> dict[str, Comparison]:
    named: dict[str, Comparison] = {}
    for name, comparison in pairs:
        if named.setdefault(name, comparison) != comparison:
            raise InputError(f"Two constraints come out with the name {name!r}. Rename one, or its groups.")
    return named


def _reduced(operation: np.ufunc, values: Array, starts: Array) -> Array:
    return values if len(starts) == values.shape[-1] else operation.reduceat(values, starts, -1)


def _runs(lengths: Iterable[int]) -> tuple[Array, Array]:
    """For runs of these lengths, the run that each item is in, and where each run starts."""
    counts = np.fromiter(lengths, int)
    return np.repeat(np.arange(len(counts)), counts), np.cumsum(counts) - counts


def _matrix(pieces: Sequence[Mapping[Expression | None, float]], terms: Mapping[Expression, int]) -> sparse.coo_array:
    entries = [
        (row, terms[term], factor)
        for row, piece in enumerate(pieces)
        for term, factor in piece.items()
        if term is not None and factor
    ]
    rows, columns, factors = np.reshape(entries, (-1, 3)).T
    return sparse.coo_array((factors, (rows.astype(int), columns.astype(int))), (len(pieces), len(terms)))
