"""Reads LightGBM's model text, whose thresholds are numbers of bins, into a `Forest` on the columns' own values."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.models.tabular.binning import MAX_BINS
from karush.plugins.models.tabular.forest import NOT_CATEGORICAL, Forest

_CATEGORICAL_BIT = 1
_DEFAULT_LEFT_BIT = 2
_HAS_MISSING_BIT = 8
"""These three are bits of a split's `decision_type`."""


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
        last_left_bin = int(min(float(fields["threshold"][node]), MAX_BINS + 1))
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


def read_forest(text: str, edges: Sequence[Array], levels: int, outputs: int) -> Forest:
    """`edges` are those of each column's bins, and `levels` is the most codes that a categorical column has."""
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
