"""What `rates.fit` returns: a stochastic classifier with its problem, its verdict and what it remembers of its rows."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

import attrs
import numpy as np

from karush.core import ops, registry
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import backend_in_block, backend_of, load_backend
from karush.core.errors import InfeasibleError, InputError, check_choice
from karush.core.selector import Candidates, CandidateSelector
from karush.core.solver import History, Snapshot
from karush.core.storage import Record, Saveable
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.compile.rows import CodedRows, Reader, by_name
from karush.plugins.rates.evaluate.certificate import OUTSIDE_MODEL, Certificate, certify, check_confidence
from karush.plugins.rates.evaluate.evidence import Evidence
from karush.plugins.rates.evaluate.feasibility import find_infeasibility
from karush.plugins.rates.evaluate.provenance import Provenance
from karush.plugins.rates.evaluate.upgrade import upgrade_version_1
from karush.plugins.rates.evaluate.verdict import Verdict, judge
from karush.plugins.rates.problem import RateProblem
from karush.plugins.rates.records import read_record, write_record
from karush.plugins.rates.select.stochastic_classifier import DecisionCounts, StochasticClassifier
from karush.plugins.rates.trade_off.curves import TradeOffs
from karush.toolkit.data import Dataset, is_stream
from karush.toolkit.training import gather_dataset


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
    trade_offs: TradeOffs | None = None
    """What each constraint costs, from `with_trade_offs`."""
    _mixture: StochasticClassifier
    _provenance: Provenance
    _reselect: Callable[[CandidateSelector], "Classifier"] | None = None
    _trace_trade_offs: Callable[[StochasticClassifier], TradeOffs] | None = None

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

    def decision_function(self, x: Any, *, groups: Any = None, key: Any = None, members_of: Any = None) -> Array:
        """The scores of the member that decides each row. The first arguments are those of `predict`.

        Args:
            members_of: Other features for the same rows, whose hashes choose the members. With the original rows here,
                a score shows what a change to x does, and not that of a new draw.

        Returns:
            (n,), and above 0 exactly where the decision is positive. With k > 2 classes (n, k), and the highest wins.
        """
        rows = self._features(Dataset(x, groups=groups, key=key))
        if members_of is not None and len(self._mixture.members) > 1:
            hashes = self._features(Dataset(members_of, groups=groups, key=key)).hashes
            rows = CodedRows(rows.data.replace(hashes=hashes))
        return self._mixture.by_member(rows, self._mixture.scorer.scores)

    def group_effect(self, x: Any, *, groups: Any = None, key: Any = None) -> Array:
        """What each row's own threshold adds to `decision_function`, beside the mean of all groups', (n,)."""
        rows = self._features(Dataset(x, groups=groups, key=key))
        return self._mixture.by_member(rows, self._mixture.scorer.group_effects)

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
        individuals: Any = None,
        key: Any = None,
        datasets: Mapping[str, Dataset] | None = None,
    ) -> Verdict:
        """Count the objective and the constraints on these rows. The arguments are as in `rates.fit`.

        Returns:
            The verdict. A group of the fit that these rows lack is listed as `unchecked`.
        """
        data = Dataset(x, y, groups, weights, key, counts=counts, individuals=individuals)
        compiled = self._compile(data, datasets)
        return self._verdict(compiled, self._mixture.count(compiled))

    def examine(self, data: Dataset) -> tuple[Verdict, Array, Callable[[float], Certificate]]:
        """From one pass: the verdict, the labels for rows of weight above 0, and `certify` for any confidence."""
        data = gather_dataset(data)
        compiled = self._compile(data, None)
        counts = self._mixture.count(compiled)

        def certificate(confidence: float) -> Certificate:
            return self._certify_new(data, None, confidence, counts.decisions)

        return self._verdict(compiled, counts), self.classes[counts.decisions], certificate

    def certify(
        self,
        x: Any,
        y: Any = None,
        *,
        groups: Any = None,
        weights: Any = None,
        counts: Any = None,
        individuals: Any = None,
        key: Any = None,
        datasets: Mapping[str, Dataset] | None = None,
        confidence: float = 0.95,
    ) -> Certificate:
        """Test the constraints on the population that these rows are independent draws from.

        Rows of the fit count for nothing, and are refused if they are most of these. If a constraint is false, the
        result is "certified" with a probability of at most 1 - `confidence`. The other arguments are as in `rates.fit`.
        """
        data = Dataset(x, y, groups, weights, key, counts=counts, individuals=individuals)
        return self._certify_new(data, datasets, confidence)

    def certify_rows(self, rows: CodedRows, confidence: float, decisions: Array | None = None) -> Certificate:
        """`certify`, for rows that are already read and known to be new."""
        compiled = self.problem.compile(rows, self.classes, self._provenance.groups)
        if decisions is None:
            decisions = self._mixture.decide(rows)
        return self._with_assumptions(certify(Evidence.from_decisions(compiled, decisions), confidence))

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
        found = find_infeasibility(self.verdict, self.validation_verdict, self.certificate)
        if found is not None:
            raise InfeasibleError(found.message, found.constraints, self)
        return self

    def with_trade_offs(self) -> Self:
        """The same classifier with its `trade_offs`, which take a few more searches on the rows of the fit.

        A file or a copy has none of those rows, so it keeps `trade_offs` only if they were traced before it was made.
        """
        if self._trace_trade_offs is None:
            return self
        return attrs.evolve(self, trade_offs=self._trace_trade_offs(self._mixture), trace_trade_offs=None)

    def with_notes(self, *notes: str) -> Self:
        """The same classifier, with further sentences in its verdict."""
        return attrs.evolve(self, verdict=attrs.evolve(self.verdict, notes=(*self.verdict.notes, *notes)))

    def to_record(self) -> Record:
        """What `save` writes. A model that is not a registered component is left out, for `architecture=` to give."""
        record = write_record(self, self._mixture, self._provenance)
        if self._mixture.scorer.can_store_model:
            return record
        return {**record, "scorer": {**record["scorer"], "model": None}}

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        """The inverse of `to_record`."""
        return cls(**read_record(record, architecture))

    @classmethod
    def upgrade_record(cls, record: Record, version: int) -> Record:
        """Bring the record of an older file to the present layout."""
        return upgrade_version_1(record) if version == 1 else record

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy holds what a file holds, and so none of the training rows.
        record = write_record(self, self._mixture, self._provenance)
        backend = backend_of(record["scorer"]["model"])
        return _rebuild, (record, backend and backend.name)

    def __repr__(self) -> str:
        count = len(self._mixture.weights)
        title = "Classifier on 1 snapshot" if count == 1 else f"Classifier on {count} snapshots"
        parts = [title, self.verdict, self.certificate]
        return "\n".join(str(part) for part in parts if part)

    def _compile(self, data: Dataset, datasets: Mapping[str, Dataset] | None) -> CompiledProblem:
        compiled = self.problem.compile(self._rows(data, datasets, self._reader), self.classes)
        compiled.require_rows("rows given")
        return compiled

    def _verdict(self, compiled: CompiledProblem, counts: DecisionCounts) -> Verdict:
        absent: set[str] = set()
        for expression, found in compiled.groups.items():
            fitted = {tuple(group) for group in self._provenance.groups.get(expression, ())}
            absent.update(", ".join(map(str, group)) for group in fitted - set(found))
        verdict = verdict_on(self.problem, self._mixture, compiled, counts)
        return attrs.evolve(verdict, unchecked=tuple(sorted(absent)))

    def _certify_new(
        self, data: Dataset, datasets: Mapping[str, Dataset] | None, confidence: float, decisions: Array | None = None
    ) -> Certificate:
        check_confidence(confidence)
        provenance = self._provenance
        reader = by_name(provenance.screening(self._mixture.scorer.read), provenance.features)
        rows = self._rows(data, datasets, reader)
        compiled = self.problem.compile(rows, self.classes, provenance.groups)
        if decisions is None:
            decisions = self._mixture.decide(rows)
        return self._with_assumptions(provenance.certify(compiled, decisions, confidence))

    def _with_assumptions(self, certificate: Certificate) -> Certificate:
        return certificate.resting_on(OUTSIDE_MODEL) if self._mixture.scorer.is_outside_model else certificate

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
    problem: RateProblem, mixture: StochasticClassifier, compiled: CompiledProblem, counts: DecisionCounts | None = None
) -> Verdict:
    """The verdict on the rows of `compiled`. `counts` are the mixture's, if it has been counted already."""
    if counts is None:
        counts = mixture.count(compiled)
    sign = 1.0 if problem.maximize is None else -1.0
    verdict = judge(compiled, counts.tables, mixture.criteria(compiled), problem.goal, sign)
    return attrs.evolve(verdict, lot_share=counts.lot_share)


def _is_tensor(x: Any) -> bool:
    return ops.is_tensor(x) and not is_stream(x)


def _rebuild(record: Record, backend: str | None) -> Classifier:
    if backend is None:
        return Classifier.from_record(record)
    with backend_in_block(load_backend(backend)):
        return Classifier.from_record(record)
