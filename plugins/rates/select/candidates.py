"""Candidates whose mixtures are read from expected counts, so that a precision is not a mean of precisions."""

from collections.abc import Sequence

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.selector import Candidates, Linearization
from karush.plugins.rates.compile.arithmetic import safe_divide
from karush.plugins.rates.compile.compiled_problem import CompiledProblem


@attrs.frozen(eq=False, kw_only=True)
class ShiftedSnapshots:
    """Copies of snapshots with `shifts` added to their scores: a number each, or a row with one for each class."""

    origins: Array
    """The snapshot that each is a copy of."""
    shifts: Array
    numerators: Array
    denominators: Array

    def followed_by(self, others: "ShiftedSnapshots") -> "ShiftedSnapshots":
        """With further copies of the same snapshots."""
        fields = attrs.asdict(self, recurse=False)
        return ShiftedSnapshots(**{name: np.concatenate([own, getattr(others, name)]) for name, own in fields.items()})

    def take(self, chosen: Array) -> "ShiftedSnapshots":
        """Some of the copies."""
        return ShiftedSnapshots(**{name: values[chosen] for name, values in attrs.asdict(self, recurse=False).items()})


@attrs.frozen(eq=False, kw_only=True)
class RateCandidates(Candidates):
    """The objective and the violations are divided by the problem's `units`, unless `is_as_stated`.

    With `margins`, each violation is the constraint's excess plus its margin.
    """

    numerators: Array
    denominators: Array
    compiled: CompiledProblem = attrs.field(repr=False)
    margins: Array = attrs.field(repr=False)
    shifted: ShiftedSnapshots | None = attrs.field(repr=False)
    is_as_stated: bool = attrs.field(default=False, repr=False)

    @classmethod
    def of(
        cls,
        compiled: CompiledProblem,
        numerators: Array,
        denominators: Array,
        margins: Array | None = None,
        shifted: ShiftedSnapshots | None = None,
    ) -> "RateCandidates":
        """From the counts (candidates, terms) of each rate, AUC and loss."""
        if margins is None:
            margins = np.zeros(len(compiled.names))
        objectives, violations = _objective_and_violations(compiled, safe_divide(numerators, denominators), margins)
        return cls(
            objectives,
            violations,
            compiled.names,
            numerators=numerators,
            denominators=denominators,
            rows=np.append(compiled.sizes, np.full(len(compiled.criteria), compiled.rows.weights.sum())),
            compiled=compiled,
            margins=margins,
            shifted=shifted,
        )

    def as_stated(self) -> "RateCandidates":
        """The same candidates in the units that the problem was stated in, for the user to read."""
        objectives, violations = self._undo_units(self.objectives, self.violations)
        return attrs.evolve(self, objectives=objectives, violations=violations, is_as_stated=True)

    def _undo_units(self, objective: Array, violations: Array) -> tuple[Array, Array]:
        compiled = self.compiled
        constraint_units = compiled.units[1:] if self.margins.any() else compiled.violation_units
        return objective * compiled.units[0], violations * constraint_units

    def with_margins(self, margins: Array) -> "RateCandidates":
        """The same candidates, with each constraint tightened by its margin."""
        return self.of(self.compiled, self.numerators, self.denominators, margins)

    def with_shifted(self, shifted: ShiftedSnapshots) -> "RateCandidates":
        """The snapshots, followed by their shifted copies."""
        numerators = np.concatenate([self.numerators, shifted.numerators])
        denominators = np.concatenate([self.denominators, shifted.denominators])
        return self.of(self.compiled, numerators, denominators)

    def is_constant(self, index: int) -> bool:
        """Whether a candidate has the counts of a classifier that gives every row one class."""
        numerators, _ = self.compiled.counts(self.compiled.cells.constant_tables())
        rates = slice(len(self.compiled.rates))
        return bool(np.isclose(numerators[:, rates], self.numerators[index, rates]).all(1).any())

    def first(self, count: int) -> "RateCandidates":
        """The first `count` snapshots, which keep their own shifted copies."""
        shifted = None if self.shifted is None else self.shifted.take(self.shifted.origins < count)
        return self.of(self.compiled, self.numerators[:count], self.denominators[:count], self.margins, shifted)

    @classmethod
    def concatenate(cls, parts: Sequence["RateCandidates"]) -> "RateCandidates":
        """The snapshots of several runs on the same rows, one run after another."""
        starts = np.cumsum([0, *map(len, parts)])
        copies = [(part.shifted, start) for part, start in zip(parts, starts, strict=False) if part.shifted is not None]
        shifted = ShiftedSnapshots(
            origins=np.concatenate([each.origins + start for each, start in copies]),
            shifts=np.concatenate([each.shifts for each, _ in copies]),
            numerators=np.concatenate([each.numerators for each, _ in copies]),
            denominators=np.concatenate([each.denominators for each, _ in copies]),
        )
        numerators = np.concatenate([part.numerators for part in parts])
        denominators = np.concatenate([part.denominators for part in parts])
        return cls.of(parts[0].compiled, numerators, denominators, parts[0].margins, shifted)

    def mix(self, weights: Array) -> tuple[float, Array]:
        values = safe_divide(weights @ self.numerators, weights @ self.denominators)
        objective, violations = _objective_and_violations(self.compiled, values, self.margins)
        if self.is_as_stated:
            objective, violations = self._undo_units(objective, violations)
        return float(objective), violations

    def linearize(self, weights: Array) -> Linearization:
        statistics = self.compiled.statistics(self.numerators, self.denominators)
        return self.compiled.linearize(statistics, weights, self.margins)


def _objective_and_violations(compiled: CompiledProblem, values: Array, margins: Array) -> tuple[Array, Array]:
    if margins.any():
        objective, excess = compiled.excess(values)
        return objective, excess + margins
    objective, violations = compiled.violations(values)
    return objective / compiled.units[0], violations / compiled.violation_units
