"""Which inputs a QP has and how each is stored, and the same data in the forms that the two ways of solving take."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node_solver import Pattern, SparseProblem
from karush.plugins.nodes.kkt.sparse.matrix import PATTERNS_KEPT, join_rows

MATRICES = ("Q", "A", "G")
BOUND_SIGNS = {"lower": -1.0, "upper": 1.0}
"""A bound is the rows sign * u <= sign * bound."""
LIMITS = ("b", "h", "lower", "upper")
"""In the order of the multipliers."""


@attrs.frozen(eq=False)
class QPLayout:
    """Every input has a row for each sample, or one row that they share.

    Attributes:
        names: The inputs in order: q, and any of Q, A and b, G and h, lower and upper.
        variables: The length of q.
        equalities: The length of b.
        inequalities: The length of h.
        patterns: A matrix that has one is given as its stored entries. Entries in one place add up.
    """

    names: Sequence[str]
    variables: int
    equalities: int
    inequalities: int
    patterns: Mapping[str, Pattern] = attrs.field(factory=dict)

    @property
    def constraints(self) -> int:
        """The number of multipliers."""
        bounds = self.names.count("lower") + self.names.count("upper")
        return self.equalities + self.inequalities + bounds * self.variables

    def first_unknown(self, name: str) -> int:
        """Where the unknowns that belong to an input's rows begin in z = (u, multipliers)."""
        if name in ("Q", "q"):
            return 0
        if name in ("A", "b"):
            return self.variables
        if name in ("G", "h"):
            return self.variables + self.equalities
        after_g = self.variables + self.equalities + self.inequalities
        return after_g + self.variables if name == "upper" and "lower" in self.names else after_g

    def to_dense(self, data: Mapping[str, Array]) -> dict[str, Array]:
        """The data with dense matrices, and with the bounds as further rows of G and h."""
        dense = dict(data)
        for name, pattern in self.patterns.items():
            dense[name] = to_dense_matrices(pattern, data[name])
        for name, sign in BOUND_SIGNS.items():
            if name in dense:
                rows = dense.get("G", np.zeros((1, 0, self.variables)))
                identities = np.broadcast_to(sign * np.eye(self.variables), (len(rows), self.variables, self.variables))
                dense["G"] = np.concatenate([rows, identities], axis=1)
                dense["h"] = join_rows([dense.get("h", np.zeros((1, 0))), sign * dense.pop(name)])
        return dense

    def to_sparse(self, data: Mapping[str, Array], deadline: float = np.inf) -> SparseProblem:
        """The data as one sparse problem."""
        samples = max(map(len, data.values()))
        hessian_pattern, hessian, jacobian_pattern, jacobian = self.to_sparse_matrices(data)
        linear = np.broadcast_to(data["q"], (samples, self.variables))
        parts = [BOUND_SIGNS.get(name, 1.0) * data[name] for name in LIMITS if name in data]
        limits = join_rows([np.zeros((samples, 0)), *parts])
        return SparseProblem(
            hessian_pattern, hessian, linear, jacobian_pattern, jacobian, limits, self.equalities, deadline
        )

    def to_sparse_matrices(self, data: Mapping[str, Array]) -> tuple[Pattern, Array, Pattern, Array]:
        """The pattern and the entries of Q, and of all constraints. Of a dense matrix, the zeros are left out."""
        a_pattern, a_entries = self._stored_entries("A", data, self.equalities)
        g_pattern, g_entries = self._stored_entries("G", data, self.inequalities)
        signs = [sign for name, sign in BOUND_SIGNS.items() if name in self.names]
        jacobian = join_rows([a_entries, g_entries, np.repeat(signs, self.variables)[None]])
        hessian_pattern, hessian = self._stored_entries("Q", data, self.variables)
        return hessian_pattern, hessian, _stack_patterns(a_pattern, g_pattern, len(signs)), jacobian

    def _stored_entries(self, name: str, data: Mapping[str, Array], height: int) -> tuple[Pattern, Array]:
        if name in self.patterns:
            return self.patterns[name], data[name]
        if name not in data:
            return Pattern(np.zeros(0), np.zeros(0), (height, self.variables)), np.zeros((1, 0))
        rows, columns = np.nonzero(data[name].any(axis=0))
        return Pattern(rows, columns, (height, self.variables)), data[name][:, rows, columns]


def to_dense_matrices(pattern: Pattern, entries: Array) -> Array:
    """(samples, entries) as (samples, rows, columns)."""
    height, width = pattern.shape
    places = np.add.outer(np.arange(len(entries)) * height * width, pattern.rows * width + pattern.columns)
    sums = np.bincount(places.ravel(), entries.ravel(), len(entries) * height * width)
    return sums.astype(float, copy=False).reshape(len(entries), height, width)


@lru_cache(PATTERNS_KEPT)
def _stack_patterns(a: Pattern, g: Pattern, bounds: int) -> Pattern:
    """A, G and that many identities, one below the other."""
    equalities, size = a.shape
    first_bound = equalities + g.shape[0]
    rows = np.concatenate([a.rows, equalities + g.rows, first_bound + np.arange(bounds * size)])
    columns = np.concatenate([a.columns, g.columns, np.tile(np.arange(size), bounds)])
    return Pattern(rows, columns, (first_bound + bounds * size, size))
