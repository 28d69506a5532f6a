"""Grows forests with LightGBM, and stops them early.

The folds of a cross-fit are boosted in step, and all stop where their pooled held-out loss is least, as in
`lightgbm.cv`. So no row is set aside just to stop on, and the folds' models are alike. Of a large table, the first
folds decide. The others are then grown just as far, and not at all if the caller prefers another model by then.

Noisy labels stop a fit early, and a strong signal keeps it going. So the first trees are small and partly random, which
lowers the variance, and the later ones are large and greedy, which lowers the bias.
"""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

import attrs
import lightgbm
import numpy as np

from karush.core.arrays import Array
from karush.plugins.models.tabular.binning import MAX_BINS, BinnedTable
from karush.plugins.models.tabular.forest import Forest
from karush.plugins.models.tabular.model_text import read_forest
from karush.toolkit.data import MIN_ROWS_TO_STORE
from karush.toolkit.jit.threads import default_threads

Result = TypeVar("Result")

_STOPPING_SHARE = 0.15
_MIN_STOPPING_ROWS = 10
"""Fewer held-out rows could not tell when to stop."""
_STAGE_LENGTH = 0.5
"""Rounds times the learning rate. The held-out loss is read after each such stage."""
_MIN_STAGES = 3
"""On a few held-out rows the first trees can look useless by chance. These trees draw their thresholds at random."""
_BLIND_STAGES = 6
"""How long to boost where the rows are too few to hold any out."""
_SMALL_TREE_STAGES = 6
"""A loss that still falls after these shows a strong signal, which larger trees fit better and sooner."""
_COLUMN_SHARE_IN_SMALL_TREE = 0.4
"""Once thresholds are no longer random, each split of a small tree chooses among this share of the columns."""
_PATIENCE = 0.6
"""Rounds times the learning rate. So long without a gain ends the boosting."""
_MIN_GAIN = 3e-4
"""Stages that lower the held-out loss by less than this share have gained nothing."""
_MIN_COLUMNS_IN_TREE = 10
"""With more columns, each tree gets this many or a random half, which saves time and loses no accuracy."""
_MIN_ROWS_IN_LEAF = 20

_FIXED_PARAMETERS = {
    # One thread gives the same sums on any machine. The folds run side by side instead.
    "num_threads": 1,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
    "max_bin": MAX_BINS + 5,
    "min_data_in_bin": 1,
    "feature_pre_filter": False,
    "enable_bundle": False,
    "lambda_l2": 2.0,
    "min_data_per_group": _MIN_ROWS_IN_LEAF,
    "max_cat_threshold": 64,
}


class RowSplit(NamedTuple):
    """The rising positions of the rows that one forest is grown on, and of those that say when to stop."""

    training: Array
    held_out: Array


class BoostingSettings(NamedTuple):
    objective: Mapping[str, Any]
    """As LightGBM's parameters."""
    learning_rate: float
    rounds: int
    first_leaves: int
    later_leaves: int
    stopping_rows: int
    """Once the first folds hold out this many rows, the others need no say in when to stop."""
    seed: int


class _TreeShape(NamedTuple):
    """LightGBM's parameters that change from stage to stage."""

    num_leaves: int
    extra_trees: bool = False
    feature_fraction_bynode: float = 1.0


def stopping_split(rows: Array, most_held: int, seed: int) -> RowSplit:
    """For a forest by itself, which has to set some of its `rows` aside."""
    held_count = min(int(_STOPPING_SHARE * len(rows)), most_held)
    if held_count < _MIN_STOPPING_ROWS:
        held_count = 0
    shuffled = np.random.default_rng(seed).permutation(rows)
    return RowSplit(np.sort(shuffled[held_count:]), np.sort(shuffled[:held_count]))


class Boosting:
    """Grows forests for any targets on one table, which LightGBM reads once."""

    def __init__(self, table: BinnedTable) -> None:
        self._table = table
        self._subsets: dict[bytes, lightgbm.Dataset] = {}
        """By the positions of their rows. Most targets have the same folds."""
        with _Thread() as thread:
            self._dataset = thread.run(self._read_table)

    def grow(
        self, splits: Sequence[RowSplit], targets: Array, weights: Array, settings: BoostingSettings
    ) -> Iterator[Forest]:
        """A forest for each split, on demand. `targets` and `weights` cover all rows of the table."""
        parameters = self._parameters(splits, settings)
        relative_weights = weights / weights[np.concatenate(splits[0])].mean()
        held_out_rows = np.cumsum([len(split.held_out) for split in splits])
        enough_rows = max(settings.stopping_rows, _MIN_STOPPING_ROWS)
        deciding = min(int(np.searchsorted(held_out_rows, enough_rows)) + 1, len(splits))
        splits = [*splits[:deciding], *(RowSplit(split.training, split.held_out[:0]) for split in splits[deciding:])]
        # Idle threads boost further folds meanwhile, which changes no result.
        threads = default_threads()
        first = slice(math.ceil(deciding / threads) * threads)
        with self._learners(splits[first], parameters[first], targets, relative_weights) as learners:
            if held_out_rows[-1] >= _MIN_STOPPING_ROWS:
                rounds = _boost_and_stop(learners, settings)
            else:
                rounds = _boost_blindly(learners, settings)
            forests = self._forests(learners, rounds, settings)
        yield from forests

        later = slice(first.stop, None)
        if splits[later]:
            with self._learners(splits[later], parameters[later], targets, relative_weights) as learners:
                _boost_until(learners, rounds, settings)
                forests = self._forests(learners, rounds, settings)
            yield from forests

    def _parameters(self, splits: Sequence[RowSplit], settings: BoostingSettings) -> list[dict[str, Any]]:
        """LightGBM's, for each split."""
        fewest_rows = min(len(split.training) for split in splits)
        shared = {
            **_FIXED_PARAMETERS,
            **settings.objective,
            "learning_rate": settings.learning_rate,
            "min_data_in_leaf": int(np.clip(fewest_rows // 20, MIN_ROWS_TO_STORE, _MIN_ROWS_IN_LEAF)),
            "feature_fraction": float(np.clip(_MIN_COLUMNS_IN_TREE / len(self._table.edges), 0.5, 1)),
        }
        return [{**shared, "seed": (settings.seed + number) % 2**31} for number in range(len(splits))]

    @contextmanager
    def _learners(
        self, splits: Sequence[RowSplit], parameters: Sequence[dict[str, Any]], targets: Array, weights: Array
    ) -> Iterator[list["_Learner"]]:
        with ExitStack() as stack:
            threads = [stack.enter_context(_Thread()) for _ in splits]
            # Two folds may share a subset, and a booster reads its labels in place, so all are set first.
            subsets = threads[0].run(lambda: [self._subsets_for(split, targets, weights) for split in splits])
            learners = []
            for thread, split, own_parameters, own_subsets in zip(threads, splits, parameters, subsets, strict=True):
                booster = thread.run(partial(_new_booster, own_parameters, *own_subsets))
                learners.append(_Learner(thread, booster, float(weights[split.held_out].sum())))
            yield learners

    def _forests(self, learners: Sequence["_Learner"], rounds: int, settings: BoostingSettings) -> Iterator[Forest]:
        levels = int(self._table.levels.max(initial=0))
        outputs = settings.objective.get("num_class", 1)
        texts = [learner.model_text(rounds) for learner in learners]
        return (read_forest(text, self._table.edges, levels, outputs) for text in texts)

    def _subsets_for(self, split: RowSplit, targets: Array, weights: Array) -> list[lightgbm.Dataset]:
        """The training rows, and the held-out ones if there are any."""
        subsets = []
        for rows in filter(len, split):
            key = rows.tobytes()
            if key not in self._subsets:
                self._subsets[key] = self._dataset.subset(rows.tolist()).construct()
            # LightGBM ignores weights that are all 1, which would leave earlier ones in place.
            subset = self._subsets[key].set_field("weight", None)
            subsets.append(subset.set_label(targets[rows]).set_weight(weights[rows]))
        return subsets

    def _read_table(self) -> lightgbm.Dataset:
        options: dict[str, Any] = {
            "categorical_feature": np.flatnonzero(self._table.levels).tolist(),
            "params": _FIXED_PARAMETERS,
        }
        bins = lightgbm.Dataset(self._table.sample_with_every_code(), **options)
        return lightgbm.Dataset(self._table.codes, reference=bins, **options).construct()


def _new_booster(
    parameters: dict[str, Any], training: lightgbm.Dataset, held_out: lightgbm.Dataset | None = None
) -> lightgbm.Booster:
    booster = lightgbm.Booster(parameters, training)
    return booster if held_out is None else booster.add_valid(held_out, "held out")


def _stages(settings: BoostingSettings) -> Iterator[tuple[int, _TreeShape]]:
    """The rounds after which the held-out loss is read, each with the shape of the trees that lead up to it."""
    stage = _stage_rounds(settings)
    done = min(_MIN_STAGES * stage, settings.rounds)
    yield done, _TreeShape(settings.first_leaves, extra_trees=True)
    small = _TreeShape(settings.first_leaves, feature_fraction_bynode=_COLUMN_SHARE_IN_SMALL_TREE)
    large = _TreeShape(settings.later_leaves)
    while done < settings.rounds:
        shape = small if done < _SMALL_TREE_STAGES * stage else large
        done = min(done + stage, settings.rounds)
        yield done, shape


def _boost_and_stop(learners: Sequence["_Learner"], settings: BoostingSettings) -> int:
    """The result is the number of rounds with the least held-out loss."""
    best_loss = np.inf
    best_rounds = 0
    for rounds, shape in _stages(settings):
        loss = _boost(learners, rounds, shape)
        if loss < best_loss * (1 - _MIN_GAIN):
            best_loss = loss
            best_rounds = rounds
        if (rounds - best_rounds) * settings.learning_rate >= _PATIENCE:
            break
    return best_rounds


def _boost_until(learners: Sequence["_Learner"], last_round: int, settings: BoostingSettings) -> None:
    for rounds, shape in takewhile(lambda stage: stage[0] <= last_round, _stages(settings)):
        _boost(learners, rounds, shape)


def _boost_blindly(learners: Sequence["_Learner"], settings: BoostingSettings) -> int:
    rounds = min(_BLIND_STAGES * _stage_rounds(settings), settings.rounds)
    _boost(learners, rounds, _TreeShape(settings.first_leaves))
    return rounds


def _boost(learners: Sequence["_Learner"], rounds: int, shape: _TreeShape) -> float:
    """The pooled held-out loss at `rounds` in all."""
    cores = threading.Semaphore(default_threads())
    losses = [learner.boost(rounds, shape, cores) for learner in learners]
    return sum(loss.result() for loss in losses)


def _stage_rounds(settings: BoostingSettings) -> int:
    return max(round(_STAGE_LENGTH / settings.learning_rate), 1)


class _Thread(ThreadPoolExecutor):
    """LightGBM's level of logging belongs to the thread. A new one would print, and the user's would stay silenced."""

    def __init__(self) -> None:
        super().__init__(max_workers=1)

    def run(self, function: Callable[[], Result]) -> Result:
        return self.submit(function).result()


@attrs.define(eq=False)
class _Learner:
    """One booster, which stays on one thread."""

    _thread: _Thread
    _booster: lightgbm.Booster
    _held_out_weight: float
    _shape: _TreeShape | None = None
    _rounds: int = 0

    def boost(self, rounds: int, shape: _TreeShape, cores: threading.Semaphore) -> Future[float]:
        """Add trees of this `shape`, up to `rounds` in all, once a core is free. It gives the summed held-out loss."""

        def add_trees() -> float:
            with cores:
                if shape != self._shape:
                    self._booster.reset_parameter(shape._asdict())
                    self._shape = shape
                for _ in range(self._rounds, rounds):
                    self._booster.update()
                self._rounds = rounds
                return sum(result[2] * self._held_out_weight for result in self._booster.eval_valid())

        return self._thread.submit(add_trees)

    def model_text(self, rounds: int) -> str:
        return self._thread.run(lambda: str(self._booster.model_to_string(num_iteration=rounds)))
