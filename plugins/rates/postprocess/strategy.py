"""The strategy for a model that is already fitted: leave it as it is, and find thresholds on its scores."""

from typing import Any, Self

import attrs

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.solver import Solver, Training
from karush.plugins.rates.postprocess.fixed_scores import ThresholdScorer
from karush.plugins.rates.postprocess.thresholds import ThresholdProblem
from karush.plugins.rates.select.selection import Selection
from karush.plugins.rates.splits import FitData, Splits
from karush.plugins.rates.strategy import FitOptions, Strategy


@attrs.frozen(eq=False)
class Thresholding(Strategy):
    """The thresholds are fitted on held-out scores or validation rows if there are any, as multipliers would be."""

    splits: Splits
    scorer: ThresholdScorer
    solver: Solver
    training: Training
    optimism = 0.25

    @classmethod
    def start(cls, model: Any, data: FitData, options: FitOptions) -> Self:
        solver = options.make_solver()
        scorer = ThresholdScorer(model, data.classes, threshold_columns(solver, data))
        splits = attrs.evolve(data.split(scorer.read, scorer.columns), is_model_fixed=True)
        require_binary_rates(splits, data.classes)
        return cls(splits, scorer.for_groups_in(splits.given.rows), solver, options.training)

    def find_candidates(self, margins: Array) -> Selection:
        compiled = self.splits.binding[-1]
        run = self.solver.solve(ThresholdProblem(compiled, self.scorer, margins), self.training)
        return Selection(self.scorer, self.splits, run, margins, self.training.seed)


def threshold_columns(solver: Solver, data: FitData) -> tuple[str, ...]:
    """The group columns that choose a row's threshold."""
    chosen = solver.group_columns()
    return data.problem.sliced_by if chosen is None else chosen


def require_binary_rates(splits: Splits, classes: Array) -> None:
    """Refuse a problem that thresholds cannot solve."""
    if splits.training.criteria or len(classes) > 2:
        raise InputError(
            f"Thresholds need two classes and an objective made of rates, but got {splits.problem.goal} "
            f"with {len(classes)} classes."
        )
