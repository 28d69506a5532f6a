"""The rows of a fit: what the user gave, and its division between training, validation and a certificate."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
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
from karush.toolkit.data import Dataset, is_stream, number_combinations
from karush.toolkit.training import gather_dataset

CERTIFYING_SHARE = 0.4
"""The share of the rows that `confidence=` keeps out of the fit."""
_NOT_CERTIFYING = "rows that are not set aside for the certificate"
_ASSURANCE_PARTS = 3
"""A network's assurance comes from one of this many parts of the rows."""
_MAX_OVERLAP = 0.15
"""The share of validation rows that may equal training rows, beyond the share of those that equal one another."""
_SPLIT_STREAM = 2
"""With the seed, this keeps the split's random numbers apart from those of the batches."""


@attrs.frozen(eq=False, kw_only=True)
class Splits:
    """The problem, compiled for each part of the rows."""

    problem: RateProblem
    given: CompiledProblem
    """All rows of x. The verdict counts these."""
    fitting: CompiledProblem
    """Those that no certificate counts."""
    training: CompiledProblem
    """Those of `fitting` that are not validation rows."""
    validation: CompiledProblem | None
    certifying: CodedRows | None
    shares_uncounted_rows: bool = False
    """Whether `fitting` also has those rows of `certifying` that no constraint counts."""
    provenance: Provenance
    out_of_fold: CompiledProblem | None = None
    """The `training` rows, each with the scores of a model that did not see it."""
    is_model_fixed: bool = False
    """Whether the scoring model was fitted before, and so saw none of the rows."""

    @property
    def unseen(self) -> CompiledProblem | None:
        """Rows whose scores come from a model that never saw them."""
        return self.validation or self.out_of_fold or (self.fitting if self.is_model_fixed else None)

    @property
    def binding(self) -> list[CompiledProblem]:
        """The rows on which the constraints must hold. The selector follows the last."""
        held_out = self.validation or self.out_of_fold
        return [self.fitting] if held_out is None else [self.fitting, held_out]

    def map_rows(self, function: Callable[[CodedRows], CodedRows]) -> "Splits":
        """With other `derived` values for the rows that are counted. The `training` rows stay as they are."""
        given = self.given.with_rows(function(self.given.rows))
        return attrs.evolve(
            self,
            given=given,
            fitting=given if self.fitting is self.given else self.fitting.with_rows(function(self.fitting.rows)),
            validation=self.validation and self.validation.with_rows(function(self.validation.rows)),
            certifying=None if self.certifying is None else function(self.certifying),
        )


@attrs.frozen(eq=False, kw_only=True)
class FitData:
    """The problem and its rows, as `rates.fit` documents them. A strategy chooses how they are read."""

    problem: RateProblem
    given: Dataset
    classes: Array
    datasets: Mapping[str, Dataset] | None
    validation: object
    confidence: float | None
    assurance: float | None
    seed: int

    @property
    def is_about_new_rows(self) -> bool:
        return self.assurance is not None or self.confidence is not None

    def read_features(self, data: Dataset, columns: Collection[str]) -> CodedRows:
        """The `Reader` for a model that takes finite numbers."""
        return read_rows(self.classes, data, columns)

    def split(
        self, reader: Reader, columns: Collection[str] = (), *, holds_out: bool = False, may_reweight: bool = False
    ) -> Splits:
        """Read the rows with `reader`, and divide them. Every data set must have the group `columns`.

        If it `holds_out`, an assurance gets validation rows of its own where the user gave none. If it `may_reweight`,
        a certificate takes no row from the fit that it would not count.
        """
        problem = self.problem
        features = Dataset(self.given.x).check(features="as given").feature_names
        seen: list[Dataset] = []
        reader = by_name(recording(reader, seen), features)
        given = problem.compile(problem.read(reader, self.given, self.datasets, columns), self.classes)
        given.require_values()
        given.require_rows("training rows")

        def compile_for(rows: CodedRows, description: str) -> CompiledProblem:
            compiled = problem.compile(rows, self.classes, given.groups, admit=False)
            compiled.require_rows(description)
            return compiled

        random = np.random.default_rng((self.seed, _SPLIT_STREAM))
        fitting = given
        certifying = None
        shares_uncounted_rows = False
        if self.confidence is not None:
            check_confidence(self.confidence)
            rest, certifying = given.rows.split(CERTIFYING_SHARE, random)
            fitting = compile_for(rest, _NOT_CERTIFYING)
            shares_uncounted_rows = may_reweight and not given.is_constrained().all()
            if shares_uncounted_rows:
                fitting = compile_for(_with_all_uncounted_rows(fitting, given), _NOT_CERTIFYING)

        training = fitting
        validation = None
        if isinstance(self.validation, Real):
            rest, held_out = fitting.rows.split(_validation_share(self.validation), random)
            training = compile_for(rest, "rows left for training")
            validation = compile_for(held_out, "validation rows")
        elif self.validation is not None:
            data = gather_dataset(_validation_dataset(self.validation))
            trained_on = ExactRows(tuple(seen), given.rows)
            held_out = problem.read(reader, data, self.datasets, columns, use_attached=False)
            if self.assurance is not None:
                _require_new(trained_on, seen[len(trained_on.given)])
            validation = compile_for(held_out, "validation rows")
        elif holds_out and self.assurance is not None and self.confidence is None:
            rows = fitting.rows
            if _is_in_memory(rows):
                rows = CodedRows(rows.data.independent_rows())
                training = compile_for(rows, "training rows")
            # Rows that are too few to give every rate some on both sides are all trained on.
            with suppress(InputError):
                if given.names:
                    rest, held_out = _hold_out(rows, random)
                    training, validation = compile_for(rest, "training rows"), compile_for(held_out, "held-out rows")

        seen_rows = ExactRows(tuple(seen), given.rows)
        digest = reader(self.given, ()).data.digest() if problem.attached else ""
        return Splits(
            problem=problem,
            given=given,
            fitting=fitting,
            training=training,
            validation=validation,
            certifying=certifying,
            shares_uncounted_rows=shares_uncounted_rows,
            provenance=Provenance(given.groups, large_groups(given), seen_rows, features, digest),
        )


def deal_rows(data: Dataset, count: int, random: np.random.Generator) -> tuple[Dataset, Array]:
    """`Dataset.folds`, with each combination of a label and groups spread evenly."""
    strata, _ = number_combinations([data.y, *(data.groups[name].codes for name in sorted(data.groups))])
    return data.folds(count, random, np.asarray(strata))


def _with_all_uncounted_rows(rest: CompiledProblem, given: CompiledProblem) -> CodedRows:
    """A floor on recall counts no negative row, so the fit can have them all. Weights restore the population's mix."""
    counted = rest.rows.data.filter(rest.is_constrained())
    uncounted = given.rows.data.filter(~given.is_constrained())
    weights = np.ones(len(uncounted)) if uncounted.weights is None else uncounted.weights
    return CodedRows(Dataset.concatenate([counted, uncounted.replace(weights=(1 - CERTIFYING_SHARE) * weights)]))


def _require_new(trained_on: ExactRows, validation: Dataset) -> None:
    """An assurance from rows that the model was trained on would be false."""
    try:
        matches = trained_on.screen(validation)
    except InputError as error:
        raise InputError("Most of the validation rows are training rows too. Give rows that x lacks.") from error
    overlap = float(matches.sum()) / len(matches) - trained_on.coverage.chance
    if trained_on.coverage.identifies_rows and overlap > _MAX_OVERLAP:
        raise InputError(f"About {overlap:.0%} of the validation rows are training rows too. Give rows that x lacks.")


def _is_in_memory(rows: CodedRows) -> bool:
    return isinstance(rows.x, np.ndarray) and not rows.data.is_streamed


def _hold_out(rows: CodedRows, random: np.random.Generator) -> tuple[CodedRows, CodedRows]:
    if not _is_in_memory(rows):
        return rows.split(1 / _ASSURANCE_PARTS, random)
    dealt, folds = deal_rows(rows.data, _ASSURANCE_PARTS, random)
    if not 0 < np.count_nonzero(folds) < len(folds):
        raise InputError(f"Cannot set aside any of {len(rows)} rows.")
    return CodedRows(dealt.filter(folds != 0)), CodedRows(dealt.filter(folds == 0))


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
