"""The strategy for a model that fits itself: cross-fit its estimates, and search for a rule on the held-out scores."""

from collections.abc import Collection, Sequence
from typing import Any

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.model import ForeignModel, SelfFittingModel
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.compile.rows import CodedRows
from karush.plugins.rates.crossfit.directions import Directions
from karush.plugins.rates.crossfit.estimates import RowEstimates
from karush.plugins.rates.crossfit.folds import CrossFitter
from karush.plugins.rates.crossfit.held_out import adjust_held_out_scores
from karush.plugins.rates.crossfit.rule_search import RuleSearch
from karush.plugins.rates.crossfit.scorers import EstimateThresholdScorer, PluginScorer, read_for
from karush.plugins.rates.postprocess.strategy import Thresholding, require_binary_rates, threshold_columns
from karush.plugins.rates.splits import FitData, Splits, deal_rows
from karush.plugins.rates.strategy import FitOptions, Strategy
from karush.toolkit.data import Dataset, take_rows

_FOLDS = 5
_FOLD_STREAM = 3
"""With the seed, this keeps the folds' random numbers apart from those of the splits."""
_ROWS_FOR_QUICK_FIT = 10_000
"""Where nothing is promised of new data, this many rows get two folds, which together cost one plain fit."""


def cross_fit(models: Sequence[SelfFittingModel], data: FitData, options: FitOptions) -> Strategy:
    """Fit the estimates. The models see no validation row, nor one that a certificate counts, and are not changed."""
    solver = None if options.solver is None else options.make_solver()
    if solver is not None and solver.trains:
        raise InputError(
            f"{type(models[0]).__name__} fits itself, so the solver {options.solver!r} cannot train it. "
            "Leave solver= out, or pass 'thresholds' for a threshold in each group."
        )
    columns = () if solver is None else threshold_columns(solver, data)
    reader = _FitReader(models, data.classes)
    # Another library's estimator may take no weights.
    is_foreign = isinstance(models[0], ForeignModel)
    splits = data.split(reader.read, columns, may_reweight=not is_foreign)
    _require_labels_and_rates(models[0], splits)
    if solver is not None:
        require_binary_rates(splits, data.classes)

    # Another library's estimator may fit its own rows perfectly, so held-out scores always have a say in its rule.
    needs_held_out_scores = data.is_about_new_rows or is_foreign
    is_quick = not needs_held_out_scores and splits.training.rows.data.row_count >= _ROWS_FOR_QUICK_FIT
    if is_quick:
        models = [model.quicker() for model in models]
    fitter = _deal_folds(2 if is_quick else _FOLDS, data, splits, reader)
    directions = Directions.of(fitter.compiled, _own_cells(fitter.compiled), estimate_groups=solver is None)
    estimates, held_out_scores = fitter.fit(models, directions)
    splits = splits.map_rows(lambda rows: reader.with_scores(rows, estimates))
    if splits.validation is None and needs_held_out_scores:
        out_of_fold = CodedRows(fitter.compiled.rows.data.replace(derived=held_out_scores))
        out_of_fold = adjust_held_out_scores(out_of_fold, splits.fitting.rows)
        splits = attrs.evolve(splits, out_of_fold=fitter.compiled.with_rows(out_of_fold))

    fields = {"source": estimates, "classes": data.classes, "features": splits.given.rows.x.shape[1]}
    if solver is None:
        return RuleSearch(splits, PluginScorer(**fields), directions, data.is_about_new_rows, data.seed)
    scorer = EstimateThresholdScorer(**fields, columns=columns).for_groups_in(splits.given.rows)
    return Thresholding(splits, scorer, solver, options.training)


@attrs.frozen(eq=False)
class _FitReader:
    """Reads the rows of a fit. Their `derived` says where each came from, so that a `ForeignModel` gets it as given."""

    models: Sequence[SelfFittingModel]
    classes: Array
    tables: list[Any] = attrs.Factory(list)

    def read(self, data: Dataset, columns: Collection[str]) -> CodedRows:
        rows = read_for(self.models, self.classes, data, columns).data.in_memory()
        origins = np.column_stack([np.full(len(rows), len(self.tables)), np.arange(len(rows))])
        self.tables.append(data.x)
        return CodedRows(rows.replace(derived=origins))

    def label_inputs(self, rows: CodedRows, positions: Array | slice) -> Any:
        if not isinstance(self.models[0], ForeignModel):
            return rows.x[positions]
        tables, places = rows.data.derived[positions].T
        return take_rows(self.tables[tables[0]], places)

    def with_scores(self, rows: CodedRows, estimates: RowEstimates) -> CodedRows:
        scores = estimates.scores(self.label_inputs(rows, slice(None)), rows.x)
        return CodedRows(rows.data.replace(derived=scores))


def _require_labels_and_rates(model: SelfFittingModel, splits: Splits) -> None:
    name = type(model).__name__
    rows = splits.training.rows
    if (rows.labels[rows.own] < 0).any():
        raise InputError(f"{name} fits itself to the labels, but y is None.")
    if splits.training.criteria:
        raise InputError(f"{name} needs an objective made of rates. Only a network can {splits.problem.goal}.")
    if isinstance(model, ForeignModel) and not rows.own.all():
        raise InputError(f"{name} takes one data set, but a rate is on another.")


def _deal_folds(count: int, data: FitData, splits: Splits, reader: _FitReader) -> CrossFitter:
    independent = splits.training.rows.data.independent_rows()
    dealt, folds = deal_rows(independent, count, np.random.default_rng((data.seed, _FOLD_STREAM)))
    rows = CodedRows(dealt)
    return CrossFitter(
        compiled=splits.problem.compile(rows, data.classes, splits.given.groups, admit=False),
        folds=folds,
        label_inputs=lambda positions: reader.label_inputs(rows, positions),
        seed=data.seed,
    )


def _own_cells(compiled: CompiledProblem) -> Array:
    return np.bincount(compiled.cells.of_row, compiled.rows.own, compiled.cells.cell_count) > 0
