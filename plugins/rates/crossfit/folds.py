"""Cross-fitting: each row is scored by a model that was fitted on the other folds.

A model's scores on its own training rows flatter it. These do not, and they cost no row: new rows get the mean of the
folds' models.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.model import FoldFitter, ForeignModel, SelfFittingModel
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.crossfit.calibration import fit_calibration, log_losses
from karush.plugins.rates.crossfit.directions import Directions, Target, mean_amount
from karush.plugins.rates.crossfit.estimates import Estimate, EstimateKind, RowEstimates, checked_scores
from karush.toolkit.jit.threads import map_blocks, single_threaded_blas

_ROWS_TO_COMPARE = 2500
"""Models are compared on as many folds as hold this many rows. A loser need not be fitted on the others."""
_MIN_GAIN_OF_MEAN = 0.002
"""The mean of several models costs all of their fits, so it must lower the loss by this share."""
_SAME_COLUMN = 1e-5
"""A feature within this many standard deviations of an amount is that amount, rounded to float32."""


class CrossFit(NamedTuple):
    estimates: RowEstimates
    held_out_scores: Array
    """As from `estimates.scores`, but by models that never saw the row."""


@attrs.frozen(eq=False, slots=False, kw_only=True)
class CrossFitter:
    """Fits estimates on the rows of `compiled`, which are independent of one another.

    Attributes:
        folds: Each row's fold, (n,).
        label_inputs: From the positions of some rows to what the label's model takes.
    """

    compiled: CompiledProblem
    folds: Array
    label_inputs: Callable[[Array], Any]
    seed: int
    _fold_fitters: dict[int, FoldFitter | None] = attrs.field(factory=dict, init=False)
    """By the identity of a model, since one serves the label and every other target."""

    def fit(self, models: Sequence[SelfFittingModel], directions: Directions) -> CrossFit:
        """Each estimate gets whichever of the `models` does best on held-out rows."""
        rows = self.compiled.rows
        classes = len(self.compiled.cells.classes)
        auxiliary_models = [each for model in models for each in model.auxiliary_models()]
        with single_threaded_blas():
            fits = [self._fit_classes("label", models, self.label_inputs, rows.own, rows.labels, classes)]
            fits += [self._fit_target(auxiliary_models, target) for target in directions.targets]
        (label, *auxiliary), scores = zip(*fits, strict=True)
        estimates = RowEstimates(label, auxiliary, directions.factors)
        return CrossFit(estimates, np.hstack(scores))

    def _numbers(self, positions: Array) -> Array:
        return np.asarray(self.compiled.rows.x[positions])

    def _fit_target(self, models: Sequence[SelfFittingModel], target: Target) -> tuple[Estimate, Array]:
        rows = self.compiled.rows
        is_counted = np.ones(len(rows), bool) if target.label is None else rows.own & (rows.labels == target.label)
        if target.amount is not None:
            amounts = rows.data.amounts[target.amount] / mean_amount(self.compiled, target.amount)
            return self._fit_amounts(models, is_counted, amounts)
        assert target.cells is not None
        is_member = target.cells[self.compiled.cells.of_row]
        return self._fit_classes("membership", models, self._numbers, is_counted, is_member, 2)

    def _fit_classes(
        self,
        kind: EstimateKind,
        models: Sequence[SelfFittingModel],
        inputs: Callable[[Array], Any],
        is_counted: Array,
        labels: Array,
        classes: int,
    ) -> tuple[Estimate, Array]:
        weights = self.compiled.rows.weights
        labels = labels.astype(np.int64)

        def fit(model: SelfFittingModel, chosen: Array, seed: int) -> SelfFittingModel:
            return model.fit_classifier(
                inputs(chosen), labels[chosen], classes=classes, weights=weights[chosen], seed=seed
            )

        def fit_together(fitter: FoldFitter, chosen: Array) -> Iterable[SelfFittingModel]:
            return fitter.fit_classifiers(chosen, labels, classes=classes, weights=weights, seed=self.seed)

        def losses(scores: Array, chosen: Array) -> Array:
            return log_losses(scores, labels[chosen])

        task = _Task(fit, fit_together, inputs, losses, is_counted, 1 if classes == 2 else classes)
        fitted, scores = self._fit_best(models, task)
        slope, intercepts = fit_calibration(scores[is_counted], labels[is_counted], weights[is_counted])
        return Estimate(kind=kind, models=fitted, slope=slope, intercepts=intercepts), scores

    def _fit_amounts(
        self, models: Sequence[SelfFittingModel], is_counted: Array, amounts: Array
    ) -> tuple[Estimate, Array]:
        rows = self.compiled.rows
        exact = _find_column(rows.x, amounts)
        if exact is not None:
            return exact, exact.scores(rows.x)

        def fit(model: SelfFittingModel, chosen: Array, seed: int) -> SelfFittingModel:
            return model.fit_regressor(self._numbers(chosen), amounts[chosen], weights=rows.weights[chosen], seed=seed)

        def fit_together(fitter: FoldFitter, chosen: Array) -> Iterable[SelfFittingModel]:
            return fitter.fit_regressors(chosen, amounts, weights=rows.weights, seed=self.seed)

        def losses(scores: Array, chosen: Array) -> Array:
            return np.asarray((scores[:, 0] - amounts[chosen]) ** 2)

        fitted, scores = self._fit_best(models, _Task(fit, fit_together, self._numbers, losses, is_counted, 1))
        return Estimate(kind="amount", models=fitted), scores

    def _fit_best(self, models: Sequence[SelfFittingModel], task: "_Task") -> tuple[list[SelfFittingModel], Array]:
        """The fits for each fold of the best model, or of all if their mean is better, with the held-out scores."""
        runs = [self._start(model, task) for model in models]
        chosen = runs if len(runs) == 1 else self._compare(runs, task)
        for run in chosen:
            self._extend(run, task, len(self._fold_numbers))
        if isinstance(chosen[0].model, ForeignModel):
            fitted = [task.fit(run.model, np.flatnonzero(task.is_counted), self.seed) for run in chosen]
        else:
            fitted = [each for run in chosen for each in run.fitted]
        return fitted, _mean_scores(chosen)

    def _start(self, model: SelfFittingModel, task: "_Task") -> "_Run":
        fitter = self._fold_fitter(model, task)
        upcoming = None if fitter is None else iter(task.fit_together(fitter, np.flatnonzero(task.is_counted)))
        return _Run(model, [], np.full((len(self.folds), task.outputs), np.nan), upcoming)

    def _compare(self, runs: list["_Run"], task: "_Task") -> list["_Run"]:
        """The best run, or all of them if their mean is better."""
        rows_per_fold = max(task.is_counted.sum() / len(self._fold_numbers), 1)
        fold_count = math.ceil(_ROWS_TO_COMPARE / rows_per_fold)
        for run in runs:
            self._extend(run, task, fold_count)
        compared = np.flatnonzero(task.is_counted & np.isin(self.folds, self._fold_numbers[:fold_count]))

        def loss(scores: Array) -> float:
            return float(self.compiled.rows.weights[compared] @ task.losses(scores[compared], compared))

        best = min(runs, key=lambda run: loss(run.scores))
        is_mean_better = loss(_mean_scores(runs)) < (1 - _MIN_GAIN_OF_MEAN) * loss(best.scores)
        return runs if is_mean_better else [best]

    def _extend(self, run: "_Run", task: "_Task", fold_count: int) -> None:
        """Fit and score until the run has at least its first `fold_count` folds."""
        pending = self._fold_numbers[len(run.fitted) : fold_count]
        if not pending:
            return

        def fit_fold(fold: int) -> SelfFittingModel:
            is_trained_on = task.is_counted & (self.folds != fold)
            # All rows of a very rare class may be in one fold.
            training = np.flatnonzero(is_trained_on if is_trained_on.any() else task.is_counted)
            return task.fit(run.model, training, self.seed + fold)

        def score_fold(fold: int) -> None:
            fitted = run.fitted[self._fold_numbers.index(fold)]
            if not isinstance(fitted, SelfFittingModel):
                raise InputError(f"A fit of {type(run.model).__name__} must return a model, but gave {fitted!r:.100}.")
            held_out = np.flatnonzero(self.folds == fold)
            run.scores[held_out] = checked_scores(fitted, task.inputs(held_out), task.outputs)

        # Another library's estimator has its own threads, and need not be safe on ours.
        threads = 1 if isinstance(run.model, ForeignModel) else 0
        if run.upcoming is None:
            run.fitted.extend(map_blocks(fit_fold, pending, threads))
        else:
            run.fitted.extend(islice(run.upcoming, len(pending)))
        list(map_blocks(score_fold, pending, threads))

    def _fold_fitter(self, model: SelfFittingModel, task: "_Task") -> FoldFitter | None:
        """None unless the model has one, and the task has rows in each of several folds."""
        folds_with_rows = np.count_nonzero(np.bincount(self.folds[task.is_counted]))
        if not 1 < folds_with_rows == len(self._fold_numbers):
            return None
        if id(model) not in self._fold_fitters:
            self._fold_fitters[id(model)] = model.fold_fitter(np.asarray(self.compiled.rows.x), self.folds)
        return self._fold_fitters[id(model)]

    @cached_property
    def _fold_numbers(self) -> list[int]:
        return list(map(int, np.unique(self.folds)))


class _Task(NamedTuple):
    """One thing to estimate. Its functions take the positions of some rows."""

    fit: Callable[[SelfFittingModel, Array, int], SelfFittingModel]
    fit_together: Callable[[FoldFitter, Array], Iterable[SelfFittingModel]]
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
    upcoming: Iterator[SelfFittingModel] | None
    """The further fits, if a `FoldFitter` makes them."""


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
