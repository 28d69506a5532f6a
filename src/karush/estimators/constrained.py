"""A classifier for raw tables that meets stated requirements."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from karush import rates
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.storage import Record
from karush.estimators import wrapping
from karush.estimators.base import TableClassifier, TableEstimator
from karush.estimators.rows import LabelledRows, TrainingRows, gather_parts
from karush.plugins.models.mlp import MLP
from karush.report import ClassifierAssessment, group_rates
from karush.toolkit.data import map_widening
from karush.toolkit.tables import (
    Survey,
    Table,
    TableEncoder,
    distinct_values,
    fold,
    plain_values,
    spelling,
    without_columns,
)


class ConstrainedClassifier(TableClassifier):
    """Fits a classifier whose decisions meet `subject_to` on the training rows, or raises `InfeasibleError`.

    It has `decision_probability` and no `predict_proba`, because it estimates no class probability.

    Args:
        minimize: The objective, as text or as an expression of `karush.rates`. The default is "error()".
        subject_to: Constraints that name columns of X, as a list or as a dict with a name for each.
        maximize: An objective in place of `minimize`.
        positive: The positive label, unless the labels are 0 and 1, -1 and 1, or booleans.
        estimator: A scikit-learn classifier to put thresholds on, in place of Karush's own network.
        hidden: The widths of the network's hidden layers. The default is linear in the encoded columns.
        bins: How many quantile bins each numeric column adds to the network's inputs.
        columns: Kinds by name, where the values mislead: "number", "date" or "categorical".
        use_groups: Whether the columns that the constraints name are features too.
        compare: Whether to fit `unconstrained_` too, from which a report gives the cost of the constraints.

    The other arguments are those of `rates.fit`.

    Example:
        >>> import numpy as np
        >>> from sklearn.linear_model import LogisticRegression
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> model = ConstrainedClassifier("fpr()", ["recall() >= 0.9"], estimator=LogisticRegression())
        >>> model.fit(x, x.sum(1) > 0).verdict_.feasible
        True
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = TableEstimator._parameter_constraints | {
        "use_groups": ["boolean"],
        "compare": ["boolean"],
    }
    _saved = (*TableEstimator._saved, "unconstrained_", "groups_")

    def __init__(
        self,
        minimize: Any = None,
        subject_to: Sequence[Any] | Mapping[str, Any] = (),
        *,
        maximize: Any = None,
        positive: Any = None,
        estimator: Any = None,
        hidden: Sequence[int] = (),
        bins: int = 16,
        columns: Mapping[str, str] | None = None,
        use_groups: bool = False,
        compare: bool = False,
        solver: Any = None,
        selector: Any = "shrink",
        surrogate: Any = "logistic",
        steps: int | None = None,
        batch_size: int | None = None,
        optimizer: Any = None,
        validation: float | None = None,
        confidence: float | None = None,
        on_infeasible: str = "raise",
        backend: str | None = None,
        random_state: Any = 0,
    ) -> None:
        self.minimize = minimize
        self.subject_to = subject_to
        self.maximize = maximize
        self.positive = positive
        self.estimator = estimator
        self.hidden = hidden
        self.bins = bins
        self.columns = columns
        self.use_groups = use_groups
        self.compare = compare
        self.solver = solver
        self.selector = selector
        self.surrogate = surrogate
        self.steps = steps
        self.batch_size = batch_size
        self.optimizer = optimizer
        self.validation = validation
        self.confidence = confidence
        self.on_infeasible = on_infeasible
        self.backend = backend
        self.random_state = random_state

    @property
    def verdict_(self) -> rates.Verdict:
        """The objective and the constraints on the training rows."""
        verdict: rates.Verdict = self.model_.verdict
        return verdict

    @property
    def problem(self) -> rates.RateProblem:
        """The problem that the arguments state."""
        minimize = "error()" if self.minimize is None and self.maximize is None else self.minimize
        return rates.RateProblem(minimize, self.subject_to, maximize=self.maximize)

    @property
    def needed_columns(self) -> list[str]:
        return [*super().needed_columns, *self.model_.columns]

    @property
    def constraint_names(self) -> tuple[str, ...]:
        return tuple(self.model_.candidates.constraints)

    def predict(self, X: Any) -> Array:
        """A label for each row, the same in any order or batch."""
        return self._apply("predict", X).astype(self.classes_.dtype)

    def decision_probability(self, X: Any) -> Array:
        """The probability of a positive decision, or with more than two classes, a column for each of `classes_`."""
        return self._apply("decision_probability", X)

    def details(self, X: Any) -> dict[str, Array]:
        probabilities = self.decision_probability(X)
        if probabilities.ndim == 1:
            return {"decision_probability": probabilities}
        return {
            f"decision_probability {label}": column
            for label, column in zip(self.classes_, probabilities.T, strict=True)
        }

    def evaluate(self, X: Any, y: Any, sample_weight: Any = None) -> rates.Verdict:
        """Count the objective and the constraints on these rows."""
        verdict: rates.Verdict = self.model_.evaluate(**self._given(X, y, sample_weight))
        return verdict

    def certify(self, X: Any, y: Any, sample_weight: Any = None, *, confidence: float = 0.95) -> rates.Certificate:
        """Bound the constraints on the population, from rows that played no part in the fit."""
        found: rates.Certificate = self.model_.certify(**self._given(X, y, sample_weight), confidence=confidence)
        return found

    def assess_parts(self, parts: Iterable[LabelledRows], title: str) -> ClassifierAssessment:
        rows = self._arguments(parts)
        verdict, decisions, certify = self.model_.examine(rates.Dataset(**rows))
        if len(decisions) < len(rows["y"]):
            # A row of weight 0 counts for nothing, so any label may stand in its place.
            decisions = decisions[np.cumsum(np.asarray(rows["weights"]) > 0) - 1]
        groups = {name: rows["groups"][name] for name in self.model_.problem.sliced_by}
        by_group = group_rates(rows["y"], decisions, self.model_.classes, groups, rows["weights"])
        unconstrained = self.unconstrained_.evaluate(**rows).decisions.objective if self.unconstrained_ else None
        certificate = None
        remark = ""
        try:
            certificate = certify(self.confidence or 0.95)
        except InputError as error:
            remark = str(error)
        unchecked = [name for name in self.verdict_.violations if name not in verdict.violations]
        return ClassifierAssessment(
            title, verdict, certificate, remark, by_group, unconstrained, unchecked, self.verdict_
        )

    def to_record(self) -> Record:
        record = super().to_record()
        probe = None if self.estimator is None else wrapping.fingerprint(self.estimator_, self.encoder_)
        return {**record, "options": {**record["options"], **self.model_.problem.to_record()}, "probe": probe}

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        loaded = super().from_record(record, architecture)
        if record["probe"] is not None:
            wrapping.check_same(architecture, loaded.encoder_, record["probe"])
            loaded.estimator = loaded.estimator_ = architecture
        return loaded

    @property
    def _trains_network(self) -> bool:
        return self.estimator is None

    def _fit(self, rows: TrainingRows) -> None:
        problem = self.problem
        seed = self._seed()
        self.classes_ = rows.classes()
        self.groups_ = self._named_groups(problem)
        self._note_groups(rows.survey.sample)
        self.encoder_ = self._fit_encoder(rows.survey)

        def parts_noting_groups() -> Iterator[LabelledRows]:
            for part in rows.parts():
                self._note_groups(part.table)
                yield part

        data = rates.Dataset(**self._arguments(parts_noting_groups()))
        validation = self.validation
        if self.estimator is not None:
            self.estimator_, data, validation = wrapping.fit(self.estimator, data, validation, self.confidence, seed)
        self.unconstrained_ = None
        if self.compare and problem.subject_to:
            free = rates.RateProblem(problem.minimize, maximize=problem.maximize)
            self.unconstrained_ = self._train(free, data, seed)
        self.model_ = self._train(problem, data, seed, validation=validation, confidence=self.confidence)

    def _named_groups(self, problem: rates.RateProblem) -> dict[str, list[Any]]:
        """For each group column, the values that the problem or the labels spell."""
        named: dict[str, list[Any]] = {name: [] for name in problem.columns}
        for rate in problem.rates:
            for name, values in rate.where:
                named[name] += values
            if rate.baseline:
                named[rate.baseline] += self.classes_.tolist()
        if problem.attached or any(rate.on for rate in problem.rates):
            raise InputError(
                "An estimator's constraints name columns of X. For arrays or other data sets, use rates.fit."
            )
        return named

    def _note_groups(self, table: Table) -> None:
        """The first spelling of each group stands for all later ones."""
        for name, known in self.groups_.items():
            self.groups_[name] = list(dict.fromkeys([*known, *distinct_values(table, name, known)[0].tolist()]))

    def _groups(self, table: Table, names: Sequence[str]) -> dict[str, Array]:
        return {name: plain_values(table, name, self.groups_[name]) for name in names}

    def _fit_encoder(self, survey: Survey) -> TableEncoder | None:
        if isinstance(self.estimator, Pipeline | FrozenEstimator):
            return None
        kinds = {survey.sample.name(name): kind for name, kind in (self.columns or {}).items()}
        survey = survey.without(() if self.use_groups else self.groups_)
        kinds = {name: kind for name, kind in kinds.items() if name in survey.sample.columns}
        return TableEncoder.fit(survey, kinds, bins=self.bins if self.estimator is None else 0)

    def _features(self, table: Table, X: Any) -> Any:
        """A pipeline or a frozen estimator has its own encoding, so it gets the columns as they came."""
        if self.encoder_:
            return self.encoder_.features(table)
        return without_columns(
            X, wrapping.unwanted_columns(self.estimator, table, () if self.use_groups else self.groups_)
        )

    def _train(self, problem: rates.RateProblem, data: rates.Dataset, seed: int, **options: Any) -> rates.Classifier:
        for name in ("selector", "surrogate", "steps", "batch_size", "optimizer", "on_infeasible", "backend"):
            options[name] = getattr(self, name)
        outputs = len(self.classes_) if len(self.classes_) > 2 else 1
        model = MLP(self.hidden, outputs=outputs) if self.estimator is None else self.estimator_
        default_solver = "proxy_lagrangian" if self.estimator is None else "thresholds"
        return rates.fit(
            model,
            problem,
            data.x,
            data.y,
            groups=data.groups,
            weights=data.weights,
            positive=self._positive(problem),
            solver=self.solver or default_solver,
            seed=seed,
            **options,
        )

    def _positive(self, problem: rates.RateProblem) -> Any:
        """The positive label as y spells it. Where no rate depends on which it is, the user need not say."""
        labels = self.classes_.tolist()
        if self.positive is None:
            either = len(labels) == 2 and not any(rate.definition.has_positive_class for rate in problem.rates)
            return labels[1] if either and problem.rates else None
        if self.positive in labels:
            return self.positive
        by_spelling = {fold(spelling(label)): label for label in labels}
        return by_spelling.get(fold(spelling(self.positive)), self.positive)

    def _apply(self, method: str, X: Any) -> Array:
        def apply(table: Table) -> Array:
            groups = self._groups(table, self.model_.columns)
            return np.asarray(getattr(self.model_, method)(self._features(table, X), groups=groups))

        table = self._table(X)
        return self._by_blocks(apply, table) if self.encoder_ else apply(table)

    def _parts(self, rows: LabelledRows) -> Iterable[LabelledRows]:
        """An outside estimator takes all of its rows at once."""
        return rows.parts() if self.estimator is None else [rows]

    def _given(self, X: Any, y: Any, sample_weight: Any) -> dict[str, Any]:
        return self._arguments(self._labelled_parts(X, y, sample_weight, None))

    def _arguments(self, parts: Iterable[LabelledRows]) -> dict[str, Any]:
        """The rows as `rates.fit` takes them. Many rows are kept compact, and become one-hot as they are read."""
        encoder = self.encoder_ if self.estimator is None else None
        rows = gather_parts(
            {
                "x": encoder.compact(part.table) if encoder else self._features(part.table, part.given),
                "y": plain_values(part.labels, "y", self.classes_.tolist()),
                "groups": self._groups(part.table, list(self.groups_)),
                "weights": None
                if part.table.weights is None and part.table.counts is None
                else part.table.row_masses(),
            }
            for part in parts
        )
        if encoder:
            rows["x"] = map_widening(encoder.expand, rows["x"])
        return {**rows, "groups": rows["groups"] or {}}
