"""scikit-learn classifiers that a job may name, and that a model file holds whole.

Only the listed ones can be named, so a job never chooses what is imported. Each is fitted by scikit-learn and then kept
as arrays. Those that keep training rows, such as nearest neighbours and kernel machines, are not listed.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError, check_choice, check_count
from karush.core.model import ForeignModel, SelfFittingModel
from karush.core.storage import Record
from karush.plugins.models.tabular.columns import as_table, quantile_edges
from karush.plugins.models.tabular.linear import LinearModel
from karush.plugins.models.tabular.stored_estimators import StoredLayers, StoredTrees
from karush.plugins.models.tabular.trees import BoostedTrees
from karush.toolkit.data import MIN_ROWS_TO_STORE

_BINS = 250
_ABSENT_CLASS_SCORE = -20.0


class _Listing(NamedTuple):
    module: str
    store: Callable[[Any], StoredLayers | StoredTrees]
    has_trees: bool


_LISTED = {
    "LogisticRegression": _Listing("sklearn.linear_model", StoredLayers.of_linear_model, has_trees=False),
    "LinearSVC": _Listing("sklearn.svm", StoredLayers.of_linear_model, has_trees=False),
    "MLPClassifier": _Listing("sklearn.neural_network", StoredLayers.of_network, has_trees=False),
    "DecisionTreeClassifier": _Listing("sklearn.tree", StoredTrees.of_tree, has_trees=True),
    "RandomForestClassifier": _Listing("sklearn.ensemble", StoredTrees.of_forest, has_trees=True),
    "ExtraTreesClassifier": _Listing("sklearn.ensemble", StoredTrees.of_forest, has_trees=True),
    "GradientBoostingClassifier": _Listing("sklearn.ensemble", StoredTrees.of_boosting, has_trees=True),
}


@attrs.frozen(eq=False, kw_only=True)
class _Fitted:
    """`seen_classes` are those that had a row, and `edges` are the bins of each column, if it has trees."""

    stored: StoredLayers | StoredTrees
    columns: int
    classes: int
    seen_classes: Array
    edges: Sequence[Array]


@attrs.frozen(eq=False)
class ScikitLearnModel(ForeignModel):
    """A scikit-learn classifier by its name. Unlike a fitted object of that library, it is saved in the model file.

    So that the file gives no row away, trees split on 250 quantile bins, and a leaf has at least 5 rows.

    Args:
        estimator: "LogisticRegression", "LinearSVC", "MLPClassifier", "DecisionTreeClassifier",
            "RandomForestClassifier", "ExtraTreesClassifier" or "GradientBoostingClassifier".
        options: The arguments of that class, as numbers, text and lists.

    Example:
        >>> import numpy as np
        >>> import karush as ks
        >>> from karush import rates
        >>> x = np.random.default_rng(0).normal(size=(300, 2))
        >>> tree = ks.ScikitLearnModel("DecisionTreeClassifier", {"max_depth": 3})
        >>> rates.fit(tree, rates.RateProblem("fpr()", ["recall() >= 0.9"]), x, x[:, 0] > 0).verdict.feasible
        True
    """

    estimator: str
    options: Mapping[str, Any] = attrs.field(factory=dict, converter=dict)
    _fitted: _Fitted | None = attrs.field(default=None, repr=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_choice("scikit-learn classifier that a file can hold", self.estimator, _LISTED)
        if "min_samples_leaf" in self.options:
            check_count("min_samples_leaf", self.options["min_samples_leaf"], least=MIN_ROWS_TO_STORE)

    @property
    def title(self) -> str:
        return self.estimator

    def fit_classifier(self, x: Array, labels: Array, *, classes: int, weights: Array, seed: int) -> Self:
        listing = _LISTED[self.estimator]
        table = as_table(x)
        edges = [quantile_edges(column, _BINS) for column in table.T] if listing.has_trees else []
        estimator = self._new_estimator(seed)
        weight_argument = {} if (weights == weights[0]).all() else {"sample_weight": weights / weights.mean()}
        try:
            estimator.fit(_to_inputs(table, edges), labels, **weight_argument)
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.estimator} could not be fitted: {error}") from error
        fitted = _Fitted(
            stored=listing.store(estimator),
            columns=table.shape[1],
            classes=classes,
            seen_classes=estimator.classes_,
            edges=edges,
        )
        return attrs.evolve(self, fitted=fitted)

    def fit_regressor(self, x: Array, targets: Array, *, weights: Array, seed: int) -> Self:
        raise InputError(f"{self.estimator} is a classifier, and estimates no amount.")

    def scores(self, x: Array) -> Array:
        fitted = self._fitted
        if fitted is None:
            raise InputError(f"This {self.estimator} is not fitted. Use the model that a fit returns.")
        own_scores = fitted.stored.scores(_to_inputs(as_table(x, fitted.columns), fitted.edges))
        if own_scores.shape[1] < len(fitted.seen_classes):
            own_scores = np.column_stack([np.zeros(len(own_scores)), own_scores])
        scores = np.full((len(own_scores), fitted.classes), _ABSENT_CLASS_SCORE)
        scores[:, fitted.seen_classes] = own_scores
        return scores[:, 1] - scores[:, 0] if fitted.classes == 2 else scores

    def as_numbers(self, x: Any) -> Array:
        return np.asarray(x)

    def auxiliary_models(self) -> list[SelfFittingModel]:
        return [LinearModel(), BoostedTrees()]

    def to_record(self) -> Record:
        fitted = None if self._fitted is None else attrs.asdict(self._fitted)
        return {"estimator": self.estimator, "options": dict(self.options), "fitted": fitted}

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        model = cls(record["estimator"], record["options"])
        fields = record["fitted"]
        if fields is None:
            return model
        form = StoredTrees if _LISTED[model.estimator].has_trees else StoredLayers
        return attrs.evolve(model, fitted=_Fitted(**{**fields, "stored": form(**fields["stored"])}))

    def _new_estimator(self, seed: int) -> Any:
        listing = _LISTED[self.estimator]
        estimator = getattr(importlib.import_module(listing.module), self.estimator)(random_state=seed % 2**32)
        if listing.has_trees:
            estimator.set_params(min_samples_leaf=MIN_ROWS_TO_STORE)
        for name in self.options:
            check_choice(f"option of {self.estimator}", name, estimator.get_params())
        return estimator.set_params(**self.options)


def _to_inputs(table: Array, edges: Sequence[Array]) -> Array:
    """The number of each value's bin, or with no `edges` the values themselves."""
    if not edges:
        return table
    return np.column_stack([own.searchsorted(column) for own, column in zip(edges, table.T, strict=True)])
