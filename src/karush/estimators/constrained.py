"""A classifier for raw tables that meets stated requirements."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from karush import rates
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.model import SelfFittingModel
from karush.core.storage import Record
from karush.estimators import wrapping
from karush.estimators.assessing.constrained import assess_classifier, describe_scoring_model
from karush.estimators.base import TableClassifier, TableEstimator
from karush.estimators.explaining import REASONS, ClassifierExplainer, like_given, reason_codes, reference_inputs
from karush.estimators.features import ModelInputs, seen_columns, withheld_columns
from karush.estimators.label_model import fit_label_model
from karush.estimators.model_choice import InputForm, calls_for_network, choose_model, named_models
from karush.estimators.named_columns import NamedColumns, number_formats, positive_label, stated_values
from karush.estimators.rows import LabelledRows, TrainingRows
from karush.estimators.upgrade import upgrade_version_1
from karush.plugins.rates.compile.rows import find_classes
from karush.plugins.rates.crossfit.estimates import RowEstimates
from karush.report import ClassifierAssessment
from karush.toolkit.tables import Survey, Table
from karush.toolkit.training.workers import is_launched

_NETWORK_OPTIONS = ("surrogate", "steps", "batch_size", "optimizer", "backend")
_PASSED_TO_FIT = ("assurance", "solver", "selector", "on_infeasible", *_NETWORK_OPTIONS)


class ConstrainedClassifier(TableClassifier):
    """Fits a classifier whose decisions meet `subject_to` on new data, or raises `InfeasibleError`.

    It has no `predict_proba`, because its decisions do not follow the likeliest label. See `label_probability`.

    Args:
        minimize: The objective, as text or as an expression of `karush.rates`. The default is "error()".
        subject_to: Constraints that name columns of X, as a list or as a dict with a name for each.
        maximize: An objective in place of `minimize`.
        positive: The positive label, unless the labels are 0 and 1, -1 and 1, or booleans.
        model: "trees", "linear", "network", or a `karush.SelfFittingModel`. "auto" takes the better of the first two on
            held-out rows, or a network if an argument of one is given, or the table or the workers call for it.
        estimator: In place of `model`, a scikit-learn classifier, or the name of a column with another model's scores.
        assurance: The chance with which all constraints should hold on new data, or more where that costs little.
            With None they hold on these rows.
        withhold: The columns that the model must not see. By default, those that the problem reads as groups or as a
            baseline. Costs, weights and the columns of comparisons such as "age >= 62" stay features.
        use_groups: Whether no column is withheld by default.
        hidden: The widths of a network's hidden layers. With none, it is linear in the encoded columns.
        bins: How many quantile bins each numeric column adds to the inputs of a network or of the linear model.
        columns: Kinds by name, where the values mislead: "number", "date" or "categorical".
        compare: Whether to fit `unconstrained_` too, and to keep each constraint's trade-off curve in the saved file.
        solver: "thresholds" gives each group a threshold of its own, so that `predict` needs the group columns.
        selector: "best" draws no lots, and "shrink" gives the best mixture.
        validation: A share of the rows, or later rows as (X, y) or (X, y, sample_weight). The model is not fitted on
            them, and the margins and the chance come from them.

    The other arguments are those of `rates.fit`.

    Attributes:
        withheld_columns_: The columns that the model did not see.
        estimator_: With a scikit-learn `estimator`, its fitted clone.

    Example:
        >>> import numpy as np
        >>> random = np.random.default_rng(0)
        >>> x = random.normal(size=(1000, 2))
        >>> model = ConstrainedClassifier("fpr()", ["recall() >= 0.8"], model="linear")
        >>> verdict = model.fit(x, random.normal(x.sum(1)) > 0).verdict_
        >>> verdict.feasible, verdict.assurance.is_met
        (True, True)
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = TableEstimator._parameter_constraints | {
        "use_groups": ["boolean"],
        "compare": ["boolean"],
        "withhold": [list, tuple, None],
        "model": [str, SelfFittingModel],
    }
    _saved = (
        *TableEstimator._saved,
        "unconstrained_",
        "groups_",
        "withheld_columns_",
        "_inputs",
        "_label_model",
        "_reference_inputs",
    )
    _inputs: InputForm
    _label_model: RowEstimates | None
    """A network's own scores are moved by the constraints, so this gives `label_probability`."""
    _reference_inputs: Array | None
    """The average row's, from which `explain` probes a model that does not know its contributions."""

    def __init__(
        self,
        minimize: Any = None,
        subject_to: Sequence[Any] | Mapping[str, Any] = (),
        *,
        maximize: Any = None,
        positive: Any = None,
        model: Any = "auto",
        estimator: Any = None,
        assurance: float | None = 0.9,
        withhold: Sequence[str] | None = None,
        hidden: Sequence[int] = (),
        bins: int = 16,
        columns: Mapping[str, str] | None = None,
        use_groups: bool = False,
        compare: bool = False,
        solver: Any = None,
        selector: Any = "best",
        surrogate: Any = "logistic",
        steps: int | None = None,
        batch_size: int | None = None,
        optimizer: Any = None,
        validation: float | tuple[Any, ...] | None = None,
        confidence: float | None = None,
        on_infeasible: str = "raise",
        backend: str | None = None,
        random_state: Any = 0,
    ) -> None:
        self.minimize = minimize
        self.subject_to = subject_to
        self.maximize = maximize
        self.positive = positive
        self.model = model
        self.estimator = estimator
        self.assurance = assurance
        self.withhold = withhold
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
        """The objective and the constraints on the training rows, with their `assurance` on new data."""
        verdict: rates.Verdict = self.model_.verdict
        return verdict

    @property
    def certificate_(self) -> rates.Certificate | None:
        """From a fit with `confidence`."""
        certificate: rates.Certificate | None = self.model_.certificate
        return certificate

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

    def decision_function(self, X: Any) -> Array:
        """A score that is above 0 exactly where the decision is the positive label.

        With more than two classes it has a column for each of `classes_`, and the highest wins.
        """
        return self._apply("decision_function", X)

    def label_probability(self, X: Any) -> Array:
        """The calibrated probability of the positive label, or of each of more classes. No constraint moves it."""
        check_is_fitted(self)
        if self._inputs != "network":
            return self._map_features(lambda _, features: self.model_.label_probability(features), X)
        estimates = self._label_model
        if estimates is None:
            raise InputError("This model is from a file that has no probabilities of labels. Fit it again.")

        def estimate(table: Table) -> Array:
            assert self.encoder_ is not None
            return estimates.label.factors(estimates.label.scores(self.encoder_.ordinal(table)))

        probabilities = self._by_blocks(estimate, X)
        return probabilities[:, 1] if len(self.classes_) == 2 else probabilities

    def explain(self, X: Any) -> Any:
        """What each column of the fit, and last "(intercept)", adds to `decision_function`. A row sums to its score.

        A contribution is the change from an average row. With more than two classes, the score is that of the class
        that the row gets. Where each group has its own threshold, the group's column gets that threshold's effect.

        Returns:
            A data frame if X is one, and else an array of the shape (rows, columns + 1).
        """
        return like_given(self._contributions(X), self._names_in(), X)

    def reason_codes(self, X: Any, count: int = REASONS) -> dict[str, Array]:
        """Each row's "decision_score", and the columns that add most to it or take most from it, as in `explain`.

        Returns:
            Named columns. "reason 1" has the name of the strongest column, and "reason 1 effect" its contribution.
        """
        scores = self.decision_function(X)
        reasons = reason_codes(self._contributions(X), self._names_in(), count)
        return {"decision_score": scores if scores.ndim == 1 else scores.max(axis=1), **reasons}

    def details(self, X: Any) -> dict[str, Array]:
        columns = {"decision_probability": self.decision_probability(X)}
        # A file of format version 1 has no probabilities of labels, and gives the columns that it always gave.
        with suppress(InputError):
            columns["label_probability"] = self.label_probability(X)
        if len(self.classes_) == 2:
            return columns
        return {
            f"{name} {label}": column
            for name, by_class in columns.items()
            for label, column in zip(self.classes_, by_class.T, strict=True)
        }

    def evaluate(self, X: Any, y: Any, sample_weight: Any = None, *, counts: Any = None) -> rates.Verdict:
        """Count the objective and the constraints on these rows."""
        rows = self._arguments(self._labelled_parts(X, y, sample_weight, counts))
        verdict: rates.Verdict = self.model_.evaluate(**rows)
        return verdict

    def certify(
        self, X: Any, y: Any, sample_weight: Any = None, *, counts: Any = None, confidence: float = 0.95
    ) -> rates.Certificate:
        """Test the constraints on the population, from rows that played no part in the fit."""
        rows = self._arguments(self._labelled_parts(X, y, sample_weight, counts))
        found: rates.Certificate = self.model_.certify(**rows, confidence=confidence)
        return found

    def assess_parts(self, parts: Iterable[LabelledRows], title: str) -> ClassifierAssessment:
        return assess_classifier(self, self._arguments(parts), title, self._facts)

    def describe(self) -> str:
        return f"{super().describe()}, on {describe_scoring_model(self)}"

    def to_record(self) -> Record:
        record = super().to_record()
        has_estimator = self.estimator is not None and not isinstance(self.estimator, str)
        groups = self._named.storable_groups(self.model_, self.classes_)
        options = {**record["options"], **self.model_.problem.to_record()}
        if not isinstance(self.validation, Real):
            options["validation"] = None
        return {
            **record,
            "options": options,
            "fitted": {**record["fitted"], "groups_": groups},
            "probe": wrapping.fingerprint(self.estimator_, self.encoder_) if has_estimator else None,
        }

    @classmethod
    def upgrade_record(cls, record: Record, version: int) -> Record:
        return upgrade_version_1(super().upgrade_record(record, version))

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        loaded = super().from_record(record, architecture)
        if record["probe"] is not None:
            wrapping.check_same(architecture, loaded.encoder_, record["probe"])
            loaded.estimator = architecture
            loaded.estimator_ = architecture
        return loaded

    @property
    def _trains_network(self) -> bool:
        return calls_for_network(self) or (self.model == "auto" and self.estimator is None and is_launched())

    @property
    def _named(self) -> NamedColumns:
        return NamedColumns(self.groups_, self.formats_)

    @property
    def _model_inputs(self) -> ModelInputs:
        columns = seen_columns(self._names_in(), self.withheld_columns_, self.estimator)
        return ModelInputs(self._inputs, self.encoder_, columns)

    def _fit(self, rows: TrainingRows) -> None:
        problem = self.problem
        sample = rows.survey.sample
        self.classes_ = rows.classes()
        self.groups_ = stated_values(problem, self.classes_)
        self.formats_ = number_formats(problem, sample)
        self._named.note_groups(sample)
        by_default = () if self.use_groups else problem.group_columns
        self.withheld_columns_ = withheld_columns(sample, self.withhold, by_default, self.estimator)
        labels = find_classes(self.classes_, positive_label(self.positive, problem, self.classes_))
        model, self._inputs, self.encoder_ = choose_model(self, rows.survey, labels)
        self._reference_inputs = None
        if self.encoder_ is not None:
            self._reference_inputs = reference_inputs(self.encoder_, sample, self._inputs == "ordinal")

        def parts_noting_groups() -> Iterator[LabelledRows]:
            for part in rows.parts():
                self._named.note_groups(part.table)
                yield part

        survey = rows.survey.with_declared(self.columns)
        data = self._arguments(parts_noting_groups(), survey)
        seed = self._seed()
        self.unconstrained_ = None
        if self.compare and problem.subject_to:
            free = rates.RateProblem(problem.minimize, maximize=problem.maximize)
            self.unconstrained_ = self._train(copy.deepcopy(model), free, data, seed)
        validation = self._validation_rows()
        classifier = self._train(model, problem, data, seed, validation=validation, confidence=self.confidence)
        if self.compare:
            classifier = classifier.with_trade_offs()
        self._label_model = None
        if self._inputs == "network" and self.encoder_ is not None:
            models = named_models("auto" if self.hidden else "linear", self.bins)
            self._label_model = fit_label_model(models, rows, self.encoder_, labels, seed)
        if isinstance(model, wrapping.OutsideEstimator):
            self.estimator_ = classifier.scoring_model.label.models[0].estimator
        if self.withheld_columns_:
            classifier = classifier.with_notes(f"Withheld from the model: {', '.join(self.withheld_columns_)}.")
        if survey.panel:
            key = next(iter(survey.panel.keys))
            classifier = classifier.with_notes(
                f"Rows with the same {key!r} are one individual's, and held out together."
            )
        self.model_ = classifier

    def _validation_rows(self) -> float | rates.Dataset | None:
        if self.validation is None or isinstance(self.validation, Real):
            return self.validation
        if isinstance(self.validation, LabelledRows):
            return rates.Dataset(**self._arguments(self._parts(self.validation)))
        if not isinstance(self.validation, tuple | list) or len(self.validation) not in (2, 3):
            raise InputError(f"validation must be a share, (X, y) or (X, y, sample_weight): {self.validation!r:.100}.")
        X, y, sample_weight = (*self.validation, None)[:3]
        rows = self._label(self._named_table(X), X, y, sample_weight, None)
        return rates.Dataset(**self._arguments(self._parts(rows)))

    def _train(self, model: Any, problem: rates.RateProblem, data: Record, seed: int, **more: Any) -> rates.Classifier:
        options = {name: getattr(self, name) for name in _PASSED_TO_FIT}
        positive = positive_label(self.positive, self.problem, self.classes_)
        return rates.fit(model, problem, **data, **options, **more, positive=positive, seed=seed)

    def _map_features(self, function: Callable[[Table, Any], Array], X: Any) -> Array:
        check_is_fitted(self)
        inputs = self._model_inputs
        if self.encoder_ is not None:
            return self._by_blocks(lambda table: function(table, inputs.features(table, None)), X)
        table = self._table(X)
        return function(table, inputs.features(table, X))

    def _apply(self, method: str, X: Any) -> Array:
        def apply(table: Table, features: Any) -> Array:
            groups = self._named.read(table, self.model_.columns)
            return np.asarray(getattr(self.model_, method)(features, groups=groups))

        return self._map_features(apply, X)

    def _contributions(self, X: Any) -> Array:
        check_is_fitted(self)
        if self.encoder_ is None:
            raise InputError("Karush cannot look into an estimator that encodes the columns by itself.")
        is_ordinal = self._inputs == "ordinal"
        explainer = ClassifierExplainer(
            self.model_, self.encoder_, is_ordinal, self._names_in(), self._reference_inputs
        )
        named = self.model_.columns
        return self._map_features(lambda table, x: explainer.contributions(x, self._named.read(table, named)), X)

    def _parts(self, rows: LabelledRows) -> Iterable[LabelledRows]:
        """An outside estimator takes all of its rows at once."""
        return rows.parts() if self.estimator is None else [rows]

    def _arguments(self, parts: Iterable[LabelledRows], survey: Survey | None = None) -> dict[str, Any]:
        """The rows as `rates.fit` takes them. With no `survey` of them, the first part is searched for individuals."""
        if survey is None:
            parts = iter(parts)
            first = next(parts)
            survey = Survey.of(lambda: [first.table_with_labels]).with_declared(self.columns)
            parts = chain([first], parts)
        problem = self.problem if self.model_ is None else self.model_.problem
        return self._model_inputs.fit_arguments(parts, self.classes_, self._named, problem.columns, survey)
