"""Divides the rows given to a fit between training, validation and a certificate."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.plugins.rates.compile.grouping import KnownGroups
from karush.plugins.rates.compile.program import Program
from karush.plugins.rates.compile.rows import Dataset, Reader, Rows, by_name, feature_names
from karush.plugins.rates.evaluate.certificate import Sketch, check_confidence, require_counts
from karush.plugins.rates.problem import RateProblem
from karush.toolkit.data.streams import is_stream

CERTIFYING_SHARE = 0.4


@attrs.frozen(eq=False)
class Provenance:
    """What a classifier remembers of its rows: their groups, a digest of them in order, and a sketch."""

    groups: KnownGroups
    digest: str
    sketch: Sketch
    features: Sequence[str]
    """The names of the columns of x, if it was a data frame."""


@attrs.frozen(eq=False)
class Parts:
    """`checked` is the `given` rows without the `certifying` ones. `training` also lacks a validation share."""

    given: Program
    checked: Program
    training: Program
    validation: Program | None
    certifying: Rows | None
    provenance: Provenance

    @property
    def binding(self) -> list[Program]:
        """The rows on which the constraints must hold. The selector follows the last."""
        return [self.checked, *([self.validation] if self.validation else [])]

    @classmethod
    def of(
        cls,
        problem: RateProblem,
        classes: Array,
        data: Dataset,
        datasets: Mapping[str, Dataset] | None,
        validation: Any,
        confidence: float | None,
        seed: int,
        reader: Reader,
        columns: Collection[str] = (),
    ) -> Self:
        features = feature_names(data.x)
        reader = by_name(reader, features)
        checked = given = problem.program(problem.read(reader, data, datasets, columns), classes)
        given.require_rows("training rows")

        def program(rows: Rows, place: str) -> Program:
            made = problem.program(rows, classes, given.groups, admit=False)
            made.require_rows(place)
            return made

        random, certifying, held_out = np.random.default_rng((seed, 2)), None, None
        if confidence is not None:
            check_confidence(confidence)
            require_counts(given.rows)
            rest, certifying = given.rows.split(CERTIFYING_SHARE, random)
            checked = program(rest, "rows that are not set aside for the certificate")
        training = checked
        if isinstance(validation, Real):
            rest, held = checked.rows.split(_share(validation), random)
            training, held_out = program(rest, "rows left for training"), program(held, "validation rows")
        elif validation is not None:
            held_out = program(
                problem.read(reader, _dataset(validation).pooled(), datasets, columns, False), "validation rows"
            )
        seen = [given.rows, *([held_out.rows] if held_out and training is checked else [])]
        digest = reader(data, ()).digest if problem.attached else ""
        provenance = Provenance(given.groups, digest, Sketch.of(seen), features)
        return cls(given, checked, training, held_out, certifying, provenance)


def _share(given: Real) -> float:
    if not 0 < float(given) < 1:
        raise InputError(f"validation as a share of the rows must be between 0 and 1, but got {given!r}.")
    return float(given)


def _dataset(given: Any) -> Dataset:
    if is_stream(given):
        return Dataset(given)
    if isinstance(given, tuple | list) and 2 <= len(given) <= 4:
        return Dataset(*given)
    if not isinstance(given, Dataset):
        raise InputError(
            f"validation must be a share, a stream, a rates.Dataset or (x, y, groups), but got {given!r:.100}."
        )
    return given
