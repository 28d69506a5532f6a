"""Candidates whose mixtures are read from expected counts, so that a precision is not a mean of precisions."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.selector import Candidates, Linearization
from karush.plugins.rates.compile.program import Program, ratio


@attrs.frozen(eq=False, kw_only=True)
class Variants:
    """Copies of snapshots with `shifts` added to their scores: a number each, or a row with one for each class."""

    origins: Array
    shifts: Array
    numerators: Array
    denominators: Array


@attrs.frozen(eq=False, kw_only=True)
class RateCandidates(Candidates):
    """With `margins`, each violation is the constraint's excess plus its margin."""

    numerators: Array
    denominators: Array
    program: Program = attrs.field(repr=False)
    margins: Array = attrs.field(repr=False)
    variants: Variants | None = attrs.field(repr=False)

    @classmethod
    def of(
        cls,
        program: Program,
        numerators: Array,
        denominators: Array,
        margins: Array | None = None,
        variants: Variants | None = None,
    ) -> "RateCandidates":
        margins = np.zeros(len(program.names)) if margins is None else margins
        return cls(
            *_read(program, ratio(numerators, denominators), margins),
            program.names,
            numerators=numerators,
            denominators=denominators,
            rows=np.append(program.sizes, np.full(len(program.criteria), program.rows.weights.sum())),
            program=program,
            margins=margins,
            variants=variants,
        )

    def tightened(self, margins: Array) -> "RateCandidates":
        return self.of(self.program, self.numerators, self.denominators, margins)

    def with_variants(self, variants: Variants) -> "RateCandidates":
        """The snapshots, followed by their variants."""
        numerators = np.concatenate([self.numerators, variants.numerators])
        return self.of(self.program, numerators, np.concatenate([self.denominators, variants.denominators]))

    def mix(self, weights: Array) -> tuple[float, Array]:
        values = ratio(weights @ self.numerators, weights @ self.denominators)
        objective, violations = _read(self.program, values, self.margins)
        return float(objective), violations

    def linearize(self, weights: Array) -> Linearization:
        return self.program.linearize(
            self.program.statistics(self.numerators, self.denominators), weights, self.margins
        )


def _read(program: Program, values: Array, margins: Array) -> tuple[Array, Array]:
    objective, violations = program.excess(values) if margins.any() else program.read(values)
    return objective, violations + margins
