"""What `rates.fit` returns: a stochastic classifier with its problem, its verdict and what it remembers of its rows."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

import attrs
import numpy as np

from karush.core import ops, registry
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import backend_of, use_backend
from karush.core.errors import InfeasibleError, InputError, check_choice
from karush.core.selector import TOLERANCE, Candidates, CandidateSelector
from karush.core.solver import History, Snapshot
from karush.core.storage import Record, Saveable
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.compile.rows import CodedRows, Reader, by_name, label_array
from karush.plugins.rates.crossfit.scorers import EstimateThresholdScorer, PluginScorer
from karush.plugins.rates.evaluate.certificate import OUTSIDE_MODEL, Certificate, certify, check_confidence
from karush.plugins.rates.evaluate.disclosure import withhold_training_records
from karush.plugins.rates.evaluate.evidence import Evidence
from karush.plugins.rates.evaluate.provenance import Provenance
from karush.plugins.rates.evaluate.upgrade import upgrade_version_1
from karush.plugins.rates.evaluate.verdict import Verdict, judge
from karush.plugins.rates.postprocess.fixed_scores import ThresholdScorer
from karush.plugins.rates.problem import RateProblem
from karush.plugins.rates.scorer import Scorer
from karush.plugins.rates.select.stochastic_classifier import DecisionCounts, StochasticClassifier
from karush.plugins.rates.train.network_scorer import NetworkScorer
from karush.toolkit.data import Dataset, is_stream
from karush.toolkit.training import gather_dataset

_MAX_LISTED = 10
"""How many broken constraints an error names."""
_SCORERS: dict[str, type[Scorer]] = {
    "network": NetworkScorer,
    "thresholds": ThresholdScorer,
    "plug_in": PluginScorer,
    "estimate_thresholds": EstimateThresholdScorer,
}
"""By the "kind" that each writes into its record."""


@attrs.frozen(eq=False, slots=False, repr=False, kw_only=True)
class Classifier(Saveable):
    """A stochastic classifier: a mixture of a few snapshots, which `rates.fit` returns and `karush.load` opens.

    Each row's hash picks one snapshot, so a row always gets the same decision.

    Example:
        >>> import numpy as np
        >>> from karush import rates
        >>> scores = np.array([0.1, 0.3, 0.4, 0.5, 0.6, 0.9])
        >>> classifier = rates.fit(None, rates.RateProblem("error()"), scores, [0, 0, 0, 1, 1, 1], solver="thresholds")
        >>> classifier.predict(np.array([0.2, 0.8])).tolist()
        [0, 1]
        >>> classifier.evaluate(np.array([0.2, 0.8]), [1, 1]).objective
        0.5
    """

    problem: RateProblem
    """The objective and the constraints."""
    verdict: Verdict
    """On the rows given to `fit`."""
    validation_verdict: Verdict | None
    """On the validation rows, if the fit had any."""
    certificate: Certificate | None = None
    """From `fit(..., confidence=)`."""
    history: History
    """Named series, such as "objective" and "violations", with an entry for each snapshot."""
    candidates: Candidates
    """The objective and the violations of all that the selector chose among."""
    weights: Array
    """One for each candidate."""
    _mixture: StochasticClassifier
    _provenance: Provenance
    _reselect: Callable[[CandidateSelector], "Classifier"] | None = None

    @property
    def classes(self) -> Array:
        """The labels. Of two, the positive one is second."""
        return self._mixture.scorer.classes

    @property
    def columns(self) -> tuple[str, ...]:
        """The group columns that `predict` needs. Only per-group thresholds need any."""
        return self.problem.source_columns(self._mixture.scorer.columns)

    @property
    def group_values(self) -> set[Any]:
        """The values of the groups that a saved copy names, which are those with enough rows to hide each."""
        by_expression = self._provenance.large_groups.values()
        groups = [*self._mixture.scorer.groups, *(group for each in by_expression for group in each)]
        return {value for group in groups for value in group}

    @property
    def heaviest(self) -> Snapshot:
        """The values of the snapshot with the most weight."""
        return self._mixture.members[int(self._mixture.weights.argmax())]

    @cached_property
    def members(self) -> list[tuple[float, Any]]:
        """The weight and a copy of the model for each snapshot in the mixture. For thresholds, a dict by group."""
        mixture = self._mixture
        is_only_member = len(mixture.members) == 1
        models = [mixture.scorer.model(member, is_only_member) for member in mixture.members]
        return list(zip(mixture.weights.tolist(), models, strict=True))

    @property
    def shifts(self) -> list[float | Array]:
        """What each of the `members` adds to its model's scores. It is 0 wherever the model's bias could take it."""
        return [self._mixture.scorer.shift(member) for member in self._mixture.members]

    @property
    def model(self) -> Any:
        """The one snapshot that makes every decision, as a copy of the model that was passed in."""
        count = len(self._mixture.weights)
        if count > 1:
            raise InputError(f"This classifier mixes {count} snapshots. Use reselect('best').model, or members.")
        if np.any(self.shifts[0]):
            raise InputError("This classifier shifts its model's scores. Use reselect('best').model.")
        return self.members[0][1]

    @property
    def scoring_model(self) -> Any:
        """The model that was passed to `fit`, or for one that fits itself, an object with all of its fitted copies."""
        return self._mixture.scorer.scoring_model

    def predict(self, x: Any, *, groups: Any = None, key: Any = None) -> Tensor:
        """A label for each row. Identical rows get the same one, unless they have different keys.

        Args:
            x: The features, (n, ...), as in the fit.
            groups: The group `columns`, if the classifier needs any.
            key: A value for each row, or one for all, that enters its hash.

        Returns:
            Labels from `classes`, (n,). They are a tensor if x is one and they are numbers.
        """
        labels = self.classes[self._mixture.decide(self._features(Dataset(x, groups=groups, key=key)))]
        if _is_tensor(x) and labels.dtype.kind in "biuf":
            return ops.asarray(labels, x, labels.dtype.name)
        return labels

    def decision_probability(self, x: Any, *, groups: Any = None) -> Tensor:
        """The probability of each decision, which is the weight of the members that make it.

        It is not the probability of a label. The arguments are those of `predict`.

        Returns:
            That of a positive decision, (n,), or with k > 2 classes that of each, (n, k).
        """
        probabilities = self._mixture.probabilities(self._features(Dataset(x, groups=groups)))
        if len(self.classes) == 2:
            probabilities = probabilities[:, 1]
        return ops.asarray(probabilities, ops.floating(x)) if _is_tensor(x) else probabilities

    def decision_function(self, x: Any, *, groups: Any = None, key: Any = None) -> Array:
        """The scores of the member that decides each row. The arguments are those of `predict`.

        Returns:
            (n,), and above 0 exactly where the decision is positive. With k > 2 classes (n, k), and the highest wins.
        """
        rows = self._features(Dataset(x, groups=groups, key=key))
        return self._mixture.by_member(rows, self._mixture.scorer.scores)

    def label_probability(self, x: Any) -> Array:
        """For a model that fits itself, a calibrated probability of the label, which the constraints do not move.

        Returns:
            That of the positive label, (n,), or with k > 2 classes that of each, (n, k).
        """
        rows = self._reader(gather_dataset(Dataset(x)), ())
        probabilities = np.asarray(self._mixture.scorer.label_probabilities(rows))
        return probabilities[:, 1] if len(self.classes) == 2 else probabilities

    def explain(self, x: Any, *, groups: Any = None, key: Any = None) -> Array:
        """For a model that fits itself, what each column of x, and last an intercept, adds to `decision_function`.

        Returns:
            (n, columns + 1), or with k > 2 classes (n, k, columns + 1).
        """
        rows = self._features(Dataset(x, groups=groups, key=key))
        return self._mixture.by_member(rows, self._mixture.scorer.contributions)

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        *,
        groups: Any = None,
        weights: Any = None,
        counts: Any = None,
        key: Any = None,
        datasets: Mapping[str, Dataset] | None = None,
    ) -> Verdict:
        """Count the objective and the constraints on these rows. The arguments are as in `rates.fit`.

        Returns:
            The verdict. A group of the fit that these rows lack is listed as `unchecked`.
        """
        program = self._program(Dataset(x, y, groups, weights, key, counts=counts), datasets)
        return self._verdict(program, self._mixture.count(program))

    def examine(self, data: Dataset) -> tuple[Verdict, Array, Callable[[float], Certificate]]:
        """From one pass: the verdict, the labels for rows of weight above 0, and `certify` for any confidence."""
        data = gather_dataset(data)
        program = self._program(data, None)
        counts = self._mixture.count(program)

        def certificate(confidence: float) -> Certificate:
            return self._certify_new(data, None, confidence, counts.decisions)

        return self._verdict(program, counts), self.classes[counts.decisions], certificate

    def certify(
        self,
        x: Any,
        y: Any = None,
        *,
        groups: Any = None,
        weights: Any = None,
        counts: Any = None,
        key: Any = None,
        datasets: Mapping[str, Dataset] | None = None,
        confidence: float = 0.95,
    ) -> Certificate:
        """Test the constraints on the population that these rows are independent draws from.

        Rows of the fit count for nothing, and are refused if they are most of these. If a constraint is false, the
        result is "certified" with a probability of at most 1 - `confidence`. The other arguments are as in `rates.fit`.
        """
        return self._certify_new(Dataset(x, y, groups, weights, key, counts=counts), datasets, confidence)

    def certify_rows(self, rows: CodedRows, confidence: float, decisions: Array | None = None) -> Certificate:
        """`certify`, for rows that are already read and known to be new."""
        program = self.problem.compile(rows, self.classes, self._provenance.groups)
        if decisions is None:
            decisions = self._mixture.decide(rows)
        return self._with_assumptions(certify(Evidence.from_decisions(program, decisions), confidence))

    def reselect(self, selector: str | CandidateSelector, *, on_infeasible: str = "keep") -> "Classifier":
        """The classifier that another selector makes of the same snapshots. Look at its `verdict`."""
        check_choice("on_infeasible", on_infeasible, ("raise", "keep"))
        if self._reselect is None:
            raise InputError(
                "A saved or copied classifier keeps only the snapshots that it uses, so it cannot reselect."
            )
        chosen = self._reselect(registry.resolve("selector", selector, CandidateSelector))
        return chosen if on_infeasible == "keep" else chosen.require_feasible()

    def require_feasible(self) -> Self:
        """Raise `InfeasibleError` unless the constraints hold on the training rows and on any validation rows.

        With an assurance it is enough that they hold on the held-out rows, or that they hold on the training rows and
        the held-out ones do not refute them.
        """
        assurance = self.verdict.assurance
        if assurance is not None and not assurance.broken:
            return self
        if assurance is not None and self.verdict.feasible:
            if not assurance.refuted:
                return self
            raise InfeasibleError(
                f"No classifier was found that meets the constraints on held-out rows, where the closest plainly "
                f"breaks {'; '.join(map(repr, assurance.refuted[:_MAX_LISTED]))}. Loosen them, or add features. "
                "on_infeasible='keep' returns that classifier.",
                assurance.refuted,
                self,
            )
        for place, verdict in (("training", self.verdict), ("validation", self.validation_verdict)):
            if verdict is not None and verdict.broken:
                raise InfeasibleError(
                    f"No classifier was found that meets the constraints on the {place} rows. The closest breaks "
                    f"{_list_broken(verdict)}. {self._advice(verdict)} "
                    "on_infeasible='keep' returns that classifier.",
                    verdict.broken,
                    self,
                )
        return self

    def with_notes(self, *notes: str) -> Self:
        """The same classifier, with further sentences in its verdict."""
        return attrs.evolve(self, verdict=attrs.evolve(self.verdict, notes=(*self.verdict.notes, *notes)))

    def to_record(self) -> Record:
        """What `save` writes. A model that is not a registered component is left out, for `architecture=` to give."""
        record = self._whole_record()
        if self._mixture.scorer.can_store_model:
            return record
        return {**record, "scorer": {**record["scorer"], "model": None}}

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        """The inverse of `to_record`."""
        members = record["members"]
        weights = record["weights"]
        member_weights = weights[weights > 0]
        heaviest = members[int(member_weights.argmax())]
        scorer = _load_scorer(record["scorer"], record["classes"], heaviest, architecture)
        validation = record["validation_verdict"]
        certificate = record["certificate"]
        return cls(
            problem=RateProblem(**record["problem"]),
            verdict=Verdict.from_record(record["verdict"]),
            validation_verdict=validation and Verdict.from_record(validation),
            certificate=certificate and Certificate.from_record(certificate),
            history=record["history"],
            candidates=Candidates(**record["candidates"]),
            weights=weights,
            mixture=StochasticClassifier(scorer, members, member_weights, record["salt"]),
            provenance=Provenance.from_record(record["provenance"]),
        )

    @classmethod
    def upgrade_record(cls, record: Record, version: int) -> Record:
        """Bring the record of an older file to the present layout."""
        return upgrade_version_1(record) if version == 1 else record

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy holds what a file holds, and so none of the training rows.
        record = self._whole_record()
        backend = backend_of(record["scorer"]["model"])
        return _rebuild, (record, backend and backend.name)

    def __repr__(self) -> str:
        count = len(self._mixture.weights)
        title = "Classifier on 1 snapshot" if count == 1 else f"Classifier on {count} snapshots"
        parts = [title, self.verdict, self.certificate]
        return "\n".join(str(part) for part in parts if part)

    def _program(self, data: Dataset, datasets: Mapping[str, Dataset] | None) -> CompiledProblem:
        program = self.problem.compile(self._rows(data, datasets, self._reader), self.classes)
        program.require_rows("rows given")
        return program

    def _verdict(self, program: CompiledProblem, counts: DecisionCounts) -> Verdict:
        absent: set[str] = set()
        for expression, found in program.groups.items():
            fitted = {tuple(group) for group in self._provenance.groups.get(expression, ())}
            absent.update(", ".join(map(str, group)) for group in fitted - set(found))
        verdict = verdict_on(self.problem, self._mixture, program, counts)
        return attrs.evolve(verdict, unchecked=tuple(sorted(absent)))

    def _certify_new(
        self, data: Dataset, datasets: Mapping[str, Dataset] | None, confidence: float, decisions: Array | None = None
    ) -> Certificate:
        check_confidence(confidence)
        provenance = self._provenance
        reader = by_name(provenance.screening(self._mixture.scorer.read), provenance.features)
        rows = self._rows(data, datasets, reader)
        program = self.problem.compile(rows, self.classes, provenance.groups)
        if decisions is None:
            decisions = self._mixture.decide(rows)
        return self._with_assumptions(provenance.certify(program, decisions, confidence))

    def _with_assumptions(self, certificate: Certificate) -> Certificate:
        return certificate.resting_on(OUTSIDE_MODEL) if self._mixture.scorer.is_outside_model else certificate

    def _advice(self, verdict: Verdict) -> str:
        if self.certificate and not self.certificate.certified:
            return (
                f"That counts the {self.certificate.rows:,.0f} rows that confidence= kept out of the fit. "
                "Loosen the constraints, add rows, or fit on all rows without confidence=."
            )
        if all(violation <= TOLERANCE for violation in verdict.violations.values()):
            return "They hold in expectation, but identical rows get one decision: pass key= to tell them apart."
        return "Loosen them, scale the features, or try more steps or a larger model."

    def _whole_record(self) -> Record:
        record = {
            "problem": self.problem.to_record(),
            "classes": self.classes if self.classes.dtype.kind in "biuf" else self.classes.tolist(),
            "scorer": self._mixture.scorer.to_record(self.heaviest),
            "members": [list(member) for member in self._mixture.members],
            "weights": self.weights,
            "salt": self._mixture.rotations,
            "verdict": self.verdict.to_record(),
            "validation_verdict": self.validation_verdict and self.validation_verdict.to_record(),
            "certificate": self.certificate and self.certificate.to_record(),
            "history": dict(self.history),
            "candidates": {name: getattr(self.candidates, name) for name in attrs.fields_dict(Candidates)},
            "provenance": self._provenance.to_record(),
        }
        verdicts = filter(None, [self.verdict, self.validation_verdict])
        return withhold_training_records(record, {name for each in verdicts for name in each.public_names})

    @property
    def _reader(self) -> Reader:
        return by_name(self._mixture.scorer.read, self._provenance.features)

    def _features(self, data: Dataset) -> CodedRows:
        return self._reader(gather_dataset(data), self._mixture.scorer.columns)

    def _rows(self, data: Dataset, datasets: Mapping[str, Dataset] | None, reader: Reader) -> CodedRows:
        data = gather_dataset(data)
        # A mask or a baseline that was given as an array describes the training rows, and no others.
        is_training = bool(self.problem.attached) and self._features(data).data.digest() == self._provenance.digest
        return self.problem.read(reader, data, datasets, self._mixture.scorer.columns, is_training)


def verdict_on(
    problem: RateProblem, mixture: StochasticClassifier, program: CompiledProblem, counts: DecisionCounts | None = None
) -> Verdict:
    """The verdict on the rows of `program`. `counts` are the mixture's, if it has been counted already."""
    if counts is None:
        counts = mixture.count(program)
    sign = 1.0 if problem.maximize is None else -1.0
    verdict = judge(program, counts.tables, mixture.criteria(program), problem.goal, sign)
    return attrs.evolve(verdict, lot_share=counts.lot_share)


def _list_broken(verdict: Verdict) -> str:
    listed = []
    for name in verdict.broken[:_MAX_LISTED]:
        amount = max(verdict.violations[name], verdict.decisions.violations[name])
        listed.append(f"{name!r} by {amount:.3g}")
    if len(verdict.broken) > _MAX_LISTED:
        listed.append("...")
    return "; ".join(listed)


def _is_tensor(x: Any) -> bool:
    return ops.is_tensor(x) and not is_stream(x)


def _load_scorer(record: Record, labels: Any, values: list[Array], architecture: Any) -> Scorer:
    model = record["model"]
    if model is None and record["needs_model"]:
        if architecture is None:
            raise InputError("it was fitted on a model of your own, so pass that model as architecture=.")
        model = architecture
    classes = labels if isinstance(labels, np.ndarray) else label_array(labels)
    return _SCORERS[record["kind"]].from_record(record, model, classes, values)


def _rebuild(record: Record, backend: str | None) -> Classifier:
    if backend is None:
        return Classifier.from_record(record)
    with use_backend(backend):
        return Classifier.from_record(record)
