"""The rows of a fit: what the user gave, and its division between training, validation and a certificate."""

from collections.abc import Collection, Mapping
from numbers import Real

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.compile.rows import CodedRows, Reader, by_name, read_rows
from karush.plugins.rates.evaluate.certificate import check_confidence
from karush.plugins.rates.evaluate.disclosure import large_groups
from karush.plugins.rates.evaluate.overlap import ExactRows
from karush.plugins.rates.evaluate.provenance import Provenance, recording
from karush.plugins.rates.problem import RateProblem
from karush.toolkit.data import Dataset, is_stream
from karush.toolkit.training import gather_dataset

CERTIFYING_SHARE = 0.4
"""The share of the rows that `confidence=` keeps out of the fit."""
_SPLIT_STREAM = 2
"""With the seed, this keeps the split's random numbers apart from those of the batches."""


@attrs.frozen(eq=False, kw_only=True)
class Splits:
    """The problem, compiled for each part of the rows."""

    problem: RateProblem
    given: CompiledProblem
    """All rows of x. The verdict counts these."""
    fitting: CompiledProblem
    """Those that are not set aside for a certificate."""
    training: CompiledProblem
    """Those of `fitting` that are not validation rows."""
    validation: CompiledProblem | None
    certifying: CodedRows | None
    provenance: Provenance

    @property
    def binding(self) -> list[CompiledProblem]:
        """The rows on which the constraints must hold. The selector follows the last."""
        return [self.fitting] if self.validation is None else [self.fitting, self.validation]


@attrs.frozen(eq=False, kw_only=True)
class FitData:
    """The problem and its rows, as `rates.fit` documents them. A strategy chooses how they are read."""

    problem: RateProblem
    given: Dataset
    classes: Array
    datasets: Mapping[str, Dataset] | None
    validation: object
    confidence: float | None
    seed: int

    def read_features(self, data: Dataset, columns: Collection[str]) -> CodedRows:
        """The `Reader` for a model that takes finite numbers."""
        return read_rows(self.classes, data, columns)

    def split(self, reader: Reader, columns: Collection[str] = ()) -> Splits:
        """Read the rows with `reader`, and divide them. Every data set must have the group `columns`."""
        problem = self.problem
        features = Dataset(self.given.x).check(features="as given").feature_names
        seen: list[Dataset] = []
        reader = by_name(recording(reader, seen), features)
        given = problem.compile(problem.read(reader, self.given, self.datasets, columns), self.classes)
        given.require_values()
        given.require_rows("training rows")

        def compile_for(rows: CodedRows, description: str) -> CompiledProblem:
            program = problem.compile(rows, self.classes, given.groups, admit=False)
            program.require_rows(description)
            return program

        random = np.random.default_rng((self.seed, _SPLIT_STREAM))
        fitting = given
        certifying = None
        if self.confidence is not None:
            check_confidence(self.confidence)
            rest, certifying = given.rows.split(CERTIFYING_SHARE, random)
            fitting = compile_for(rest, "rows that are not set aside for the certificate")

        training = fitting
        validation = None
        if isinstance(self.validation, Real):
            rest, held_out = fitting.rows.split(_validation_share(self.validation), random)
            training = compile_for(rest, "rows left for training")
            validation = compile_for(held_out, "validation rows")
        elif self.validation is not None:
            data = gather_dataset(_validation_dataset(self.validation))
            held_out = problem.read(reader, data, self.datasets, columns, use_attached=False)
            validation = compile_for(held_out, "validation rows")

        seen_rows = ExactRows(tuple(seen), given.rows)
        digest = reader(self.given, ()).data.digest() if problem.attached else ""
        return Splits(
            problem=problem,
            given=given,
            fitting=fitting,
            training=training,
            validation=validation,
            certifying=certifying,
            provenance=Provenance(given.groups, large_groups(given), seen_rows, features, digest),
        )


def _validation_share(given: Real) -> float:
    if not 0 < float(given) < 1:
        raise InputError(f"validation as a share of the rows must be between 0 and 1, but got {given!r}.")
    return float(given)


def _validation_dataset(given: object) -> Dataset:
    if is_stream(given):
        return Dataset(given)
    if isinstance(given, tuple | list) and 2 <= len(given) <= 4:
        return Dataset(*given)
    if not isinstance(given, Dataset):
        raise InputError(
            f"validation must be a share, a stream, a rates.Dataset or (x, y, groups), but got {given!r:.100}."
        )
    return given
