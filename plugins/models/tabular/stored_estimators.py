"""The fitted state of some scikit-learn classifiers as plain arrays, which a file can hold with no pickle.

Both forms read only scikit-learn's public attributes, and score rows without it.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import attrs
import numpy as np
from scipy.special import expit

from karush.core.arrays import Array
from karush.core.errors import InputError

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": np.asarray,
    "logistic": expit,
    "relu": lambda values: np.maximum(values, 0),
    "tanh": np.tanh,
}
_LEAF = -1
"""What scikit-learn gives as the children of a leaf."""
_BLOCK_ROWS = 1024
_SMALLEST_PROBABILITY = 1e-4
"""It is added to each probability, so that a forest's 0 and 1 have finite logits."""


@attrs.frozen(eq=False, kw_only=True)
class StoredLayers:
    """Affine maps with an `activation` between them. A linear model has one."""

    weights: Sequence[Array]
    intercepts: Sequence[Array]
    activation: str = attrs.field(default="identity", validator=attrs.validators.in_(_ACTIVATIONS))

    @classmethod
    def of_linear_model(cls, fitted: Any) -> Self:
        return cls(weights=[fitted.coef_.T], intercepts=[np.broadcast_to(fitted.intercept_, len(fitted.coef_))])

    @classmethod
    def of_network(cls, fitted: Any) -> Self:
        return cls(weights=fitted.coefs_, intercepts=fitted.intercepts_, activation=fitted.activation)

    def scores(self, x: Array) -> Array:
        """(n, classes), or for two classes the log-odds, (n, 1)."""
        values = x
        for layer, (weights, intercepts) in enumerate(zip(self.weights, self.intercepts, strict=True)):
            inputs = _ACTIVATIONS[self.activation](values) if layer else values
            # A matrix product's rounding would depend on the other rows.
            values = np.einsum("ni,io->no", np.ascontiguousarray(inputs), np.ascontiguousarray(weights)) + intercepts
        return values


@attrs.frozen(eq=False, kw_only=True)
class StoredTrees:
    """A sum of trees, whose nodes are listed one tree after another.

    Attributes:
        roots: Each tree's first node, (trees,).
        columns: The column that each node reads, (nodes,).
        thresholds: A number above it goes to the second child.
        children: (nodes, 2). A leaf is its own child, and any other node's come after it.
        values: What each leaf adds to each output, (nodes, outputs).
        intercepts: (outputs,).
        sums_probabilities: Whether the sums are probabilities, and not logits.
    """

    roots: Array
    columns: Array
    thresholds: Array
    children: Array
    values: Array
    intercepts: Array
    sums_probabilities: bool

    def __attrs_post_init__(self) -> None:
        # These arrays may come from a file, and a cycle would never end.
        nodes = np.arange(len(self.children))[:, None]
        if not ((self.children >= nodes) & (self.children < len(nodes))).all():
            raise InputError("its trees are damaged.")

    @classmethod
    def of_tree(cls, fitted: Any) -> Self:
        return cls._join([fitted.tree_], [fitted.tree_.value[:, 0]], sums_probabilities=True)

    @classmethod
    def of_forest(cls, fitted: Any) -> Self:
        trees = [each.tree_ for each in fitted.estimators_]
        return cls._join(trees, [tree.value[:, 0] / len(trees) for tree in trees], sums_probabilities=True)

    @classmethod
    def of_boosting(cls, fitted: Any) -> Self:
        stages, outputs = fitted.estimators_.shape
        trees = [each.tree_ for each in fitted.estimators_.ravel()]
        steps = np.tile(fitted.learning_rate * np.eye(outputs), (stages, 1))
        values = [tree.value[:, 0] * step for tree, step in zip(trees, steps, strict=True)]
        joined = cls._join(trees, values, sums_probabilities=False)
        any_row = np.zeros((1, fitted.n_features_in_))
        return attrs.evolve(joined, intercepts=np.ravel(fitted.decision_function(any_row)) - joined.scores(any_row)[0])

    def scores(self, x: Array) -> Array:
        """(n, classes), or for two classes perhaps the log-odds, (n, 1)."""
        sums = np.empty((len(x), len(self.intercepts)))
        for start in range(0, len(x), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            sums[block] = self.values[self._leaves(x[block])].sum(1) + self.intercepts
        return np.log(sums + _SMALLEST_PROBABILITY) if self.sums_probabilities else sums

    def _leaves(self, x: Array) -> Array:
        """(n, trees)."""
        rows = np.arange(len(x))[:, None]
        nodes = np.tile(self.roots, (len(x), 1))
        while True:
            sides = x[rows, self.columns[nodes]] > self.thresholds[nodes]
            children = self.children[nodes, sides.astype(np.intp)]
            if np.array_equal(children, nodes):
                return nodes
            nodes = children

    @classmethod
    def _join(cls, trees: Sequence[Any], values: Sequence[Array], sums_probabilities: bool) -> Self:
        sizes = np.array([tree.node_count for tree in trees])
        roots = np.cumsum(sizes) - sizes
        children = np.vstack([np.column_stack([tree.children_left, tree.children_right]) for tree in trees])
        is_leaf = children[:, :1] == _LEAF
        own_numbers = np.arange(len(children))[:, None]
        return cls(
            roots=roots,
            columns=np.concatenate([tree.feature for tree in trees]).clip(0).astype(np.int32),
            thresholds=np.concatenate([tree.threshold for tree in trees]).astype(np.float32),
            children=np.where(is_leaf, own_numbers, children + np.repeat(roots, sizes)[:, None]).astype(np.int32),
            values=np.where(is_leaf, np.vstack(values), 0),
            intercepts=np.zeros(values[0].shape[1]),
            sums_probabilities=sums_probabilities,
        )
