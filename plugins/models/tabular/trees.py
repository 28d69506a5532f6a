"""Gradient-boosted decision trees (Friedman, 2001), grown by LightGBM and kept as plain arrays."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError, check_count, check_positive
from karush.core.model import FoldFitter, SelfFittingModel
from karush.core.storage import Record
from karush.plugins.models.tabular.columns import as_table, column_positions

if TYPE_CHECKING:
    from karush.plugins.models.tabular.forest import Forest

_MAX_LEAVES = 63
_LEAVES = 15
_LEARNING_RATE = 0.125
_QUICK_LEARNING_RATE = 0.33
_BINS = 125
_QUICK_BINS = 40
_STOPPING_ROWS = 20_000
_QUICK_STOPPING_ROWS = 5000
_MANY_ROWS = 50_000
"""From this many rows on, a tree has twice the leaves."""


@attrs.frozen(eq=False, kw_only=True)
class BoostedTrees(SelfFittingModel):
    """Boosted trees that stop early, on the held-out folds or else on 15% of their rows.

    They take missing values as NaN, and need no framework.

    Args:
        categorical: The positions of the columns that hold the codes of categories, as whole numbers from 0.
        leaves: The most leaves in a tree, up to 63. By default 15, and 31 for the later trees of a long fit, or
            twice those from 50,000 rows on.
        learning_rate: What each tree's values are multiplied by. By default 0.125, or 0.33 if `quicker`.
        rounds: The most trees for each score.
        bins: About how many quantile bins a continuous column gets, up to 250. By default 125, or 40 if `quicker`.
        stopping_rows: How many held-out rows are enough to say when to stop. By default 20,000, or 5,000 if `quicker`.

    Example:
        >>> import numpy as np
        >>> import karush as ks
        >>> from karush import rates
        >>> x = np.random.default_rng(0).normal(size=(600, 2))
        >>> problem = rates.RateProblem("error()", ["recall() >= 0.9"])
        >>> rates.fit(ks.BoostedTrees(), problem, x, x[:, 0] * x[:, 1] > 0).verdict.feasible
        True
    """

    categorical: tuple[int, ...] = attrs.field(default=(), converter=column_positions)
    leaves: int | None = None
    learning_rate: float | None = None
    rounds: int = 1000
    bins: int | None = None
    stopping_rows: int | None = None
    _forest: "Forest | None" = attrs.field(default=None, repr=False)
    takes_gaps = True

    def __attrs_post_init__(self) -> None:
        if self.learning_rate is not None:
            check_positive("learning_rate", self.learning_rate)
        check_count("rounds", self.rounds)
        if self.bins is not None:
            check_count("bins", self.bins)
        if self.stopping_rows is not None:
            check_count("stopping_rows", self.stopping_rows)
        if self.leaves is not None:
            check_count("leaves", self.leaves, least=2)
            if self.leaves > _MAX_LEAVES:
                raise InputError(f"A tree may have at most {_MAX_LEAVES} leaves, but got {self.leaves}.")

    def for_codes(self, categorical: Sequence[int]) -> Self:
        return attrs.evolve(self, categorical=tuple(categorical))

    def quicker(self) -> Self:
        return attrs.evolve(
            self,
            learning_rate=self.learning_rate or _QUICK_LEARNING_RATE,
            bins=self.bins or _QUICK_BINS,
            stopping_rows=self.stopping_rows or _QUICK_STOPPING_ROWS,
        )

    def fit_classifier(self, x: Array, labels: Array, *, classes: int, weights: Array, seed: int) -> "BoostedTrees":
        fitter = _TreeFitter(self, x, folds=None)
        return next(fitter.fit_classifiers(np.arange(len(x)), labels, classes=classes, weights=weights, seed=seed))

    def fit_regressor(self, x: Array, targets: Array, *, weights: Array, seed: int) -> "BoostedTrees":
        fitter = _TreeFitter(self, x, folds=None)
        return next(fitter.fit_regressors(np.arange(len(x)), targets, weights=weights, seed=seed))

    def fold_fitter(self, x: Array, folds: Array) -> FoldFitter:
        return _TreeFitter(self, x, folds)

    def scores(self, x: Array) -> Array:
        forest = self._fitted_forest()
        scores = forest.scores(as_table(x, forest.inputs))
        return scores[:, 0] if forest.outputs == 1 else scores

    def contributions(self, x: Array) -> Array:
        forest = self._fitted_forest()
        contributions = forest.contributions(as_table(x, forest.inputs))
        return contributions[:, 0] if forest.outputs == 1 else contributions

    def to_record(self) -> Record:
        forest = None if self._forest is None else attrs.asdict(self._forest, recurse=False)
        settings = attrs.asdict(self, filter=lambda field, _: field.name != "_forest")
        return {"settings": settings, "forest": forest}

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        from karush.plugins.models.tabular.forest import Forest

        return cls(**record["settings"], forest=None if record["forest"] is None else Forest(**record["forest"]))

    def _fitted_forest(self) -> "Forest":
        if self._forest is None:
            raise InputError("These trees are not fitted. Use the model that a fit returns.")
        return self._forest


class _TreeFitter(FoldFitter):
    """With no `folds`, it fits one model, which sets rows aside to stop on."""

    def __init__(self, model: BoostedTrees, x: Array, folds: Array | None) -> None:
        # LightGBM is slow to import, and most programs that import Karush grow no tree.
        from karush.plugins.models.tabular.binning import BinnedTable
        from karush.plugins.models.tabular.boosting import Boosting

        self._model = model
        self._folds = folds
        self._boosting = Boosting(BinnedTable.of(as_table(x), model.categorical, model.bins or _BINS))

    def fit_classifiers(
        self, rows: Array, labels: Array, *, classes: int, weights: Array, seed: int
    ) -> Iterator[BoostedTrees]:
        objective = {"objective": "binary"} if classes == 2 else {"objective": "multiclass", "num_class": int(classes)}
        forests = self._grow(rows, labels, weights, seed, objective)
        return (attrs.evolve(self._model, forest=forest) for forest in forests)

    def fit_regressors(self, rows: Array, targets: Array, *, weights: Array, seed: int) -> Iterator[BoostedTrees]:
        # LightGBM's targets are float32, and its penalty is absolute.
        mean = np.average(targets[rows], weights=weights[rows])
        scale = np.sqrt(np.average((targets[rows] - mean) ** 2, weights=weights[rows])) or 1.0
        for forest in self._grow(rows, (targets - mean) / scale, weights, seed, {"objective": "regression"}):
            leaf_values = scale * forest.leaf_values
            leaf_values[0] += mean
            yield attrs.evolve(self._model, forest=attrs.evolve(forest, leaf_values=leaf_values))

    def _grow(
        self, rows: Array, targets: Array, weights: Array, seed: int, objective: dict[str, Any]
    ) -> Iterator["Forest"]:
        from karush.plugins.models.tabular.boosting import BoostingSettings, RowSplit, stopping_split

        model = self._model
        stopping_rows = model.stopping_rows or _STOPPING_ROWS
        if self._folds is None:
            splits = [stopping_split(rows, stopping_rows, seed % 2**31)]
        else:
            folds = self._folds[rows]
            splits = [RowSplit(rows[folds != fold], rows[folds == fold]) for fold in np.unique(folds)]
        first_leaves = _LEAVES if len(rows) < _MANY_ROWS else 2 * _LEAVES + 1
        settings = BoostingSettings(
            objective=objective,
            learning_rate=model.learning_rate or _LEARNING_RATE,
            rounds=model.rounds,
            first_leaves=model.leaves or first_leaves,
            later_leaves=model.leaves or 2 * first_leaves + 1,
            stopping_rows=stopping_rows,
            seed=seed,
        )
        return self._boosting.grow(splits, targets, weights, settings)
