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
_MIN_GAIN_OF_MEAN = 0.002
"""The mean of several models costs all of their fits, so it must lower the loss by this share."""
_SAME_COLUMN = 1e-5
"""In standard deviations. A feature this near to an amount is that amount, up to float32."""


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
        return CrossFit(estimates, np.hstack(scores))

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
        """The fits for each fold of the best model, or of all if their mean is better, with the held-out scores."""
        folds = np.unique(self.folds).tolist()
        rows_per_fold = task.is_counted.sum() / len(folds)
        compared_count = 0 if len(models) == 1 else int(np.ceil(_ROWS_TO_COMPARE / max(rows_per_fold, 1)))
        runs = [_Run(model, [], np.full((len(self.folds), task.outputs), np.nan)) for model in models]
        for run in runs:
            self._extend(run, task, folds[:compared_count])
        best = min(runs, key=lambda run: self._loss(task, run.scores))
        is_mean_better = self._loss(task, _mean_scores(runs)) < (1 - _MIN_GAIN_OF_MEAN) * self._loss(task, best.scores)
        chosen = runs if is_mean_better else [best]
        for run in chosen:
            self._extend(run, task, folds[compared_count:])
        if isinstance(chosen[0].model, ForeignModel):
            return [task.fit(run.model, np.flatnonzero(task.is_counted), self.seed) for run in chosen], _mean_scores(
                chosen
            )
        return [fitted for run in chosen for fitted in run.fitted], _mean_scores(chosen)

    def _extend(self, run: "_Run", task: "_Task", folds: Sequence[int]) -> None:
        def fit_fold(fold: int) -> SelfFittingModel:
            is_held_out = self.folds == fold
            is_trained_on = task.is_counted & ~is_held_out
            # All rows of a very rare class may be in one fold.
            training = np.flatnonzero(is_trained_on if is_trained_on.any() else task.is_counted)
            fitted = task.fit(run.model, training, self.seed + fold)
            if not isinstance(fitted, SelfFittingModel):
                raise InputError(f"A fit of {type(run.model).__name__} must return a model, but gave {fitted!r:.100}.")
            run.scores[is_held_out] = checked_scores(fitted, task.inputs(np.flatnonzero(is_held_out)), task.outputs)
            return fitted

        # Another library's estimator has its own threads, and need not be safe on ours.
        run.fitted.extend(map_blocks(fit_fold, folds, threads=1 if isinstance(run.model, ForeignModel) else 0))

    def _loss(self, task: "_Task", scores: Array) -> float:
        scored = np.flatnonzero(task.is_counted & ~np.isnan(scores[:, 0]))
        return float(self.program.rows.weights[scored] @ task.losses(scores[scored], scored))


class _Task(NamedTuple):
    """One thing to estimate. Its functions take the positions of some rows."""

    fit: Callable[[SelfFittingModel, Array, int], SelfFittingModel]
    inputs: Callable[[Array], Any]
    losses: Callable[[Array, Array], Array]
    is_counted: Array
    """The rows that it is fitted and judged on. All rows are scored."""
    outputs: int


class _Run(NamedTuple):
    """One model's fits for the folds so far, and their held-out scores. Those of the other folds are NaN."""

    model: SelfFittingModel
    fitted: list[SelfFittingModel]
    scores: Array


def _mean_scores(runs: Sequence[_Run]) -> Array:
    return np.asarray(np.mean([run.scores for run in runs], 0))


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
