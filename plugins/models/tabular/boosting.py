"""Grows a `Forest` with LightGBM.

LightGBM gets the number of each value's bin, and not the value. Its own bins would depend on a column's offset, as it
treats 0 apart, and its thresholds and its model text would hold the values of single rows.
"""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.models.tabular.columns import MIN_ROWS_TO_STORE, count_levels, quantile_edges
from karush.plugins.models.tabular.forest import NOT_CATEGORICAL, Forest
from karush.toolkit.jit.kernels import as_kernel_array, kernel, with_formula

_MAX_BINS = 250
_STOPPING_SHARE = 0.15
_MAX_STOPPING_ROWS = 20_000
_MIN_STOPPING_ROWS = 10
"""Fewer held-out rows could not tell when to stop."""
_PATIENCE = 1.0
_MIN_LENGTH = 1.5
"""Both are rounds times the learning rate. On a few held-out rows the first trees can look useless by chance."""
_MIN_GAIN = 1e-3
"""Rounds that lower the held-out loss by less than this share have gained nothing."""
_MIN_COLUMNS_IN_TREE = 10
"""Of more columns, each tree gets this many or a random half, which saves time and loses no accuracy."""
_MIN_ROWS_IN_LEAF = 20

_CATEGORICAL_BIT = 1
_DEFAULT_LEFT_BIT = 2
_HAS_MISSING_BIT = 8
"""These three are bits of a split's `decision_type` in LightGBM's model text."""

_FIXED_PARAMETERS = {
    # One thread gives the same sums on any machine. A fit's folds run side by side instead.
    "num_threads": 1,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
    "max_bin": _MAX_BINS + 5,
    "min_data_in_bin": 1,
    "enable_bundle": False,
    "lambda_l2": 5.0,
    # A small leaf stays near its parent. A rule subtracts estimates from one another, which leaves their noise.
    "path_smooth": 50,
    "min_data_per_group": _MIN_ROWS_IN_LEAF,
    "max_cat_threshold": 64,
}


def grow_forest(
    x: Array,
    targets: Array,
    weights: Array,
    categorical: tuple[int, ...],
    parameters: Mapping[str, Any],
    rounds: int,
    bins: int,
) -> Forest:
    """Boost for at most `rounds`, until the loss on some held-out rows stops falling.

    `parameters` are LightGBM's, with the objective and the seed among them.
    """
    levels = count_levels(x, categorical)
    by_column = as_kernel_array(x.T)
    edges = [
        np.zeros(0) if count else _bin_edges(column, bins) for column, count in zip(by_column, levels, strict=True)
    ]
    codes = np.empty(by_column.shape, np.float32)
    for column, own_edges, count, own_codes in zip(by_column, edges, levels, codes, strict=True):
        if count:
            own_codes[:] = column
        else:
            _find_bins(column, np.append(own_edges, np.full(255 - len(own_edges), np.inf)), own_codes)
    rows_in_leaf = int(np.clip(len(x) // 20, MIN_ROWS_TO_STORE, _MIN_ROWS_IN_LEAF))
    column_share = float(np.clip(_MIN_COLUMNS_IN_TREE / x.shape[1], 0.5, 1))
    parameters = {**_FIXED_PARAMETERS, "min_data_in_leaf": rows_in_leaf, "feature_fraction": column_share, **parameters}
    # LightGBM's level of logging belongs to the thread, and would stay as this fit sets it.
    with ThreadPoolExecutor(1) as thread:
        text = thread.submit(_boost, codes.T, targets, weights / weights.mean(), categorical, parameters, rounds)
    return _read_forest(text.result(), edges, int(levels.max(initial=0)), parameters.get("num_class", 1))


def _bin_edges(column: Array, bins: int) -> Array:
    """A column of few values gets a bin for each, and any other about `bins`."""
    edges = quantile_edges(column, _MAX_BINS)
    is_continuous = len(edges) > 0.8 * _MAX_BINS
    return edges[:: max(_MAX_BINS // bins, 1)] if is_continuous else edges


def _bins_formula(values: Array, edges: Array, codes: Array) -> None:
    codes[:] = np.where(np.isnan(values), np.nan, np.searchsorted(edges, values) + 1)


@kernel
@with_formula(_bins_formula)
def _find_bins(values: Array, edges: Array, codes: Array) -> None:
    """Each value's bin from 1, or NaN, by a binary search with no branch among exactly 255 edges."""
    for row in range(len(values)):
        value = values[row]
        edges_below = 0
        for step in (128, 64, 32, 16, 8, 4, 2, 1):
            edges_below += step * int(edges[edges_below + step - 1] < value)
        codes[row] = value if np.isnan(value) else edges_below + 1


def _boost(
    codes: Array, targets: Array, weights: Array, categorical: Sequence[int], parameters: dict[str, Any], rounds: int
) -> str:
    """LightGBM's model text."""
    import lightgbm

    weight = None if (weights == weights[0]).all() else weights
    all_rows = lightgbm.Dataset(codes, targets, weight=weight, categorical_feature=[*categorical], params=parameters)
    patience = round(_PATIENCE / parameters["learning_rate"])
    min_rounds = math.ceil(_MIN_LENGTH / parameters["learning_rate"])
    held_count = min(int(_STOPPING_SHARE * len(codes)), _MAX_STOPPING_ROWS)
    if held_count < _MIN_STOPPING_ROWS:
        booster = lightgbm.Booster(parameters, all_rows)
        for _ in range(min(2 * min_rounds, rounds)):
            booster.update()
        return str(booster.model_to_string())

    order = np.random.default_rng(parameters["seed"]).permutation(len(codes))
    booster = lightgbm.Booster(parameters, all_rows.subset(np.sort(order[held_count:]).tolist()))
    booster.add_valid(all_rows.subset(np.sort(order[:held_count]).tolist()), "held out")
    best_loss = np.inf
    best_round = 1
    for done in range(1, rounds + 1):
        if booster.update():
            break
        loss = booster.eval_valid()[0][2]
        if done <= min_rounds or loss < best_loss * (1 - _MIN_GAIN):
            best_loss = loss
            best_round = done
        elif done - best_round >= patience:
            break
    return str(booster.model_to_string(num_iteration=best_round))


@attrs.define
class _ForestBuilder:
    """Collects the arrays of a `Forest` from the trees of LightGBM's model text."""

    edges: Sequence[Array]
    levels: int
    splits: list[tuple[int, float, bool, int, tuple[int, int, int]]] = attrs.Factory(list)
    left_categories: list[Array] = attrs.Factory(list)

    def add_tree(self, text: str) -> tuple[list[float], list[int]]:
        """Add the splits of one tree. The result is the value and the number of rows of each leaf, left to right."""
        fields = {key: value.split() for key, _, value in (line.partition("=") for line in text.splitlines())}
        if fields["num_leaves"] == ["1"]:
            return [float(fields["leaf_value"][0])], [1]
        values: list[float] = []
        rows: list[int] = []

        def visit(node: int) -> None:
            if node < 0:
                values.append(float(fields["leaf_value"][~node]))
                rows.append(max(int(fields["leaf_count"][~node]), 1))
                return
            first = len(values)
            visit(int(fields["left_child"][node]))
            middle = len(values)
            visit(int(fields["right_child"][node]))
            is_right_larger = sum(rows[middle:]) > sum(rows[first:middle])
            self._add_split(fields, node, (first, middle, len(values)), is_right_larger)

        visit(0)
        return values, rows

    def _add_split(
        self, fields: Mapping[str, list[str]], node: int, leaves: tuple[int, int, int], is_right_larger: bool
    ) -> None:
        column = int(fields["split_feature"][node])
        kind = int(fields["decision_type"][node])
        last_left_bin = int(min(float(fields["threshold"][node]), _MAX_BINS + 1))
        if kind & _CATEGORICAL_BIT:
            number = int(fields["threshold"][node])
            start, end = map(int, fields["cat_boundaries"][number : number + 2])
            words = np.array(fields["cat_threshold"][start:end], "<u4")
            self.splits.append((column, 0.0, True, len(self.left_categories), leaves))
            self.left_categories.append(np.unpackbits(words.view(np.uint8), count=self.levels, bitorder="little"))
            return
        edges = self.edges[column]
        if last_left_bin < 1:
            threshold = -np.inf
        elif last_left_bin > len(edges):
            threshold = np.inf
        else:
            threshold = edges[last_left_bin - 1]
        # A gap in a column that had none goes where most rows went.
        missing_goes_right = not kind & _DEFAULT_LEFT_BIT if kind & _HAS_MISSING_BIT else is_right_larger
        self.splits.append((column, threshold, missing_goes_right, NOT_CATEGORICAL, leaves))


def _read_forest(text: str, edges: Sequence[Array], levels: int, outputs: int) -> Forest:
    _, *trees = text.partition("end of trees")[0].split("\nTree=")
    builder = _ForestBuilder(edges, levels)
    tree_ends = []
    leaves = []
    for tree in trees:
        leaves.append(builder.add_tree(tree))
        tree_ends.append(len(builder.splits))
    leaf_values = np.zeros((len(trees), max(len(values) for values, _ in leaves)))
    leaf_shares = np.zeros_like(leaf_values)
    for number, (values, rows) in enumerate(leaves):
        leaf_values[number, : len(values)] = values
        leaf_shares[number, : len(values)] = np.divide(rows, sum(rows))
    columns, thresholds, missing_goes_right, category_sets, ranges = (
        np.array([split[field] for split in builder.splits]) for field in range(5)
    )
    return Forest(
        inputs=len(edges),
        outputs=outputs,
        tree_ends=np.array(tree_ends),
        columns=columns,
        thresholds=thresholds,
        missing_goes_right=missing_goes_right,
        category_sets=category_sets,
        leaf_ranges=ranges.reshape(-1, 3),
        left_categories=np.reshape(builder.left_categories, (len(builder.left_categories), levels)),
        leaf_values=leaf_values,
        leaf_shares=leaf_shares,
    )
