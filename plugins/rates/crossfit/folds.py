"""Cross-fitting: each row is scored by a model that was fitted on the other folds.

A model's scores on its own training rows flatter it. These do not, and they cost no row: new rows get the mean of the
folds' models.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.model import ForeignModel, SelfFittingModel
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.crossfit.calibration import fit_calibration, log_losses
from karush.plugins.rates.crossfit.directions import Directions, Target, mean_amount
from karush.plugins.rates.crossfit.estimates import Estimate, RowEstimates, checked_scores
from karush.toolkit.jit.threads import map_blocks, single_threaded_blas

_ROWS_TO_COMPARE = 2500
"""Models are compared on as many folds as hold this many rows. Only the best is fitted on the others."""
_SAME_COLUMN = 1e-5
"""In standard deviations. A feature this near to an amount is that amount, up to float32."""
_MIN_EQUAL_ROWS = 20
"""This many rows with the same features get one decision, though the folds' models would part them."""


class CrossFit(NamedTuple):
    estimates: RowEstimates
    held_out_scores: Array
    """As from `estimates.scores`, but by models that never saw the row."""


@attrs.frozen(eq=False, kw_only=True)
class CrossFitter:
    """Fits estimates on the rows of `program`, which are independent of one another.

    Attributes:
        folds: Each row's fold, (n,).
        label_inputs: From the positions of some rows to what the label's model takes.
    """

    program: CompiledProblem
    folds: Array
    label_inputs: Callable[[Array], Any]
    seed: int

    def fit(self, models: Sequence[SelfFittingModel], directions: Directions) -> CrossFit:
        """Each estimate gets whichever of the `models` does best on held-out rows."""
        rows = self.program.rows
        classes = len(self.program.cells.classes)
        auxiliary_models = [each for model in models for each in model.auxiliary_models()]
        with single_threaded_blas():
            fits = [self._fit_classes("label", models, self.label_inputs, rows.own, rows.labels, classes)]
            fits += [self._fit_target(auxiliary_models, target) for target in directions.targets]
        (label, *auxiliary), scores = zip(*fits, strict=True)
        estimates = RowEstimates(label, auxiliary, directions.factors)
        return CrossFit(estimates, self._tie_equal_rows(estimates, np.hstack(scores)))

    def _numbers(self, positions: Array) -> Array:
        return np.asarray(self.program.rows.x[positions])

    def _fit_target(self, models: Sequence[SelfFittingModel], target: Target) -> tuple[Estimate, Array]:
        rows = self.program.rows
        is_counted = np.ones(len(rows), bool) if target.label is None else rows.own & (rows.labels == target.label)
        if target.amount is not None:
            amounts = rows.data.amounts[target.amount] / mean_amount(self.program, target.amount)
            return self._fit_amounts(models, is_counted, amounts)
        assert target.cells is not None
        is_member = target.cells[self.program.cells.of_row]
        return self._fit_classes("membership", models, self._numbers, is_counted, is_member, 2)

    def _fit_classes(
        self,
        kind: Any,
        models: Sequence[SelfFittingModel],
        inputs: Callable[[Array], Any],
        is_counted: Array,
        labels: Array,
        classes: int,
    ) -> tuple[Estimate, Array]:
        weights = self.program.rows.weights
        labels = labels.astype(np.int64)

        def fit(model: SelfFittingModel, chosen: Array, seed: int) -> SelfFittingModel:
            return model.fit_classifier(
                inputs(chosen), labels[chosen], classes=classes, weights=weights[chosen], seed=seed
            )

        def losses(scores: Array, chosen: Array) -> Array:
            return log_losses(scores, labels[chosen])

        task = _Task(fit, inputs, losses, is_counted, 1 if classes == 2 else classes)
        fitted, scores = self._fit_best(models, task)
        slope, intercepts = fit_calibration(scores[is_counted], labels[is_counted], weights[is_counted])
        return Estimate(kind=kind, models=fitted, slope=slope, intercepts=intercepts), scores

    def _fit_amounts(
        self, models: Sequence[SelfFittingModel], is_counted: Array, amounts: Array
    ) -> tuple[Estimate, Array]:
        rows = self.program.rows
        exact = _find_column(rows.x, amounts)
        if exact is not None:
            return exact, exact.scores(rows.x)

        def fit(model: SelfFittingModel, chosen: Array, seed: int) -> SelfFittingModel:
            return model.fit_regressor(self._numbers(chosen), amounts[chosen], weights=rows.weights[chosen], seed=seed)

        def losses(scores: Array, chosen: Array) -> Array:
            return np.asarray((scores[:, 0] - amounts[chosen]) ** 2)

        fitted, scores = self._fit_best(models, _Task(fit, self._numbers, losses, is_counted, 1))
        return Estimate(kind="amount", models=fitted), scores

    def _fit_best(self, models: Sequence[SelfFittingModel], task: "_Task") -> tuple[list[SelfFittingModel], Array]:
        """The best model's fit for each fold, and their held-out scores."""
        folds = np.unique(self.folds).tolist()
        rows_per_fold = task.is_counted.sum() / len(folds)
        compared_count = 0 if len(models) == 1 else int(np.ceil(_ROWS_TO_COMPARE / max(rows_per_fold, 1)))
        compared = folds[:compared_count]
        fitted, scores = min(
            (self._fit_folds(model, task, compared) for model in models), key=lambda fit: self._loss(task, fit[1])
        )
        best = fitted[0][0] if fitted else models[0]
        more_fitted, more_scores = self._fit_folds(best, task, folds[compared_count:])
        scores = np.where(np.isnan(scores), more_scores, scores)
        if isinstance(best, ForeignModel):
            return [task.fit(best, np.flatnonzero(task.is_counted), self.seed)], scores
        return [each for _, each in (*fitted, *more_fitted)], scores

    def _fit_folds(
        self, model: SelfFittingModel, task: "_Task", folds: Sequence[int]
    ) -> tuple[list[tuple[SelfFittingModel, SelfFittingModel]], Array]:
        scores = np.full((len(self.folds), task.outputs), np.nan)

        def fit_fold(fold: int) -> tuple[SelfFittingModel, SelfFittingModel]:
            is_held_out = self.folds == fold
            is_trained_on = task.is_counted & ~is_held_out
            # All rows of a very rare class may be in one fold.
            training = np.flatnonzero(is_trained_on if is_trained_on.any() else task.is_counted)
            fitted = task.fit(model, training, self.seed + fold)
            if not isinstance(fitted, SelfFittingModel):
                raise InputError(f"{type(model).__name__}'s fit must return a fitted model, but gave {fitted!r:.100}.")
            scores[is_held_out] = checked_scores(fitted, task.inputs(np.flatnonzero(is_held_out)), task.outputs)
            return model, fitted

        # Another library's estimator has its own threads, and need not be safe on ours.
        return list(map_blocks(fit_fold, folds, threads=1 if isinstance(model, ForeignModel) else 0)), scores

    def _loss(self, task: "_Task", scores: Array) -> float:
        scored = np.flatnonzero(task.is_counted & ~np.isnan(scores[:, 0]))
        return float(self.program.rows.weights[scored] @ task.losses(scores[scored], scored))

    def _tie_equal_rows(self, estimates: RowEstimates, scores: Array) -> Array:
        """Give large sets of rows with the same features the scores that new rows will get."""
        rows = self.program.rows
        _, first_rows, set_of_row, sizes = np.unique(
            rows.hashes, return_index=True, return_inverse=True, return_counts=True
        )
        is_large = sizes >= _MIN_EQUAL_ROWS
        if is_large.any():
            by_set = np.zeros((len(sizes), scores.shape[1]))
            examples = first_rows[is_large]
            by_set[is_large] = estimates.scores(self.label_inputs(examples), self._numbers(examples))
            scores[is_large[set_of_row]] = by_set[set_of_row[is_large[set_of_row]]]
        return scores


class _Task(NamedTuple):
    """One thing to estimate. Its functions take the positions of some rows."""

    fit: Callable[[SelfFittingModel, Array, int], SelfFittingModel]
    inputs: Callable[[Array], Any]
    losses: Callable[[Array, Array], Array]
    is_counted: Array
    """The rows that it is fitted and judged on. All rows are scored."""
    outputs: int


def _find_column(x: Array, amounts: Array) -> Estimate | None:
    """An amount that is also a feature is known at prediction, and needs no model."""
    spread = amounts.std()
    if not spread:
        return None
    standardised = (amounts - amounts.mean()) / spread
    for position, column in enumerate(x.T):
        values = column.astype(float)
        own_spread = values.std()
        if own_spread > 0 and np.std((values - values.mean()) / own_spread - standardised) < _SAME_COLUMN:
            slope = float(spread / own_spread)
            intercepts = np.array([amounts.mean() - slope * values.mean()])
            return Estimate(kind="amount", column=position, slope=slope, intercepts=intercepts)
    return None
