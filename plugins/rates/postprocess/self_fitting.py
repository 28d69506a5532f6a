"""The strategy for a model that fits itself: fit it to the labels, and then find thresholds on its scores."""

from typing import Self

import numpy as np

from karush.core.errors import InputError
from karush.core.model import SelfFittingModel
from karush.plugins.rates.compile.rows import CodedRows
from karush.plugins.rates.postprocess.self_fitted_scorer import SelfFittedScorer
from karush.plugins.rates.postprocess.strategy import Thresholding, require_binary_rates, threshold_columns
from karush.plugins.rates.splits import FitData
from karush.plugins.rates.strategy import FitOptions


class SelfFitting(Thresholding):
    """The model sees neither the validation rows nor those of a certificate. The user's instance is not changed."""

    @classmethod
    def start(cls, model: SelfFittingModel, data: FitData, options: FitOptions) -> Self:
        solver = options.make_solver()
        if solver.trains:
            raise InputError(
                f"{type(model).__name__} fits itself, so the solver {options.solver!r} cannot train it. "
                "Leave solver= out, or pass 'thresholds' for a threshold in each group."
            )
        columns = threshold_columns(solver, data)
        splits = data.split(data.read_features, columns)
        require_binary_rates(splits, data.classes)
        rows = splits.training.rows
        fitted = _fit_to_labels(model, rows, len(data.classes), data.seed)
        scorer = SelfFittedScorer(source=fitted, classes=data.classes, columns=columns, features=rows.x.shape[1])
        return cls(splits, scorer.for_groups_in(splits.given.rows), solver, options.training)


def _fit_to_labels(model: SelfFittingModel, rows: CodedRows, classes: int, seed: int) -> SelfFittingModel:
    """Fit on the main data set. Any others serve only the rates that are `on` them."""
    name = type(model).__name__
    if rows.x.ndim != 2:
        raise InputError(f"{name} takes a table of rows and columns, but x has the shape {rows.x.shape}.")
    main = rows if rows.own.all() else rows.take(np.flatnonzero(np.asarray(rows.own)))
    labels = np.asarray(main.labels, np.int64)
    if (labels < 0).any():
        raise InputError(f"{name} fits itself to the labels, but y is None.")
    weights = np.asarray(main.weights)
    fitted = model.fit_classifier(np.asarray(main.x), labels, classes=classes, weights=weights, seed=seed)
    if not isinstance(fitted, SelfFittingModel):
        raise InputError(f"{name}.fit_classifier must return the fitted model, but returned {fitted!r:.100}.")
    return fitted
