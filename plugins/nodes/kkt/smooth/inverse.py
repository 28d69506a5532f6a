"""The factorization of a dense smooth problem: the explicit inverse of the KKT matrix of its active set."""

from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.core.node_solver import take_rows
from karush.plugins.nodes.kkt.tolerances import MAX_CANCELLATION
from karush.plugins.nodes.kkt.verified import Factorization, Verified
from karush.toolkit.jit.kernels import kernel

_REFINEMENT_STEPS = 2


@attrs.define(eq=False)
class ActiveSetInverse(Factorization):
    """Inactive constraints are left out, so the cost does not grow with their number.

    Attributes:
        variables: The length of u.
        active: (samples, constraints): which hold with equality.
        inverse: (samples, width, width): for u and then the active constraints, padded with zeros to a common width.
    """

    variables: int
    active: Array
    inverse: Array

    def replace(self, samples: Array, other: Self, chosen: Array) -> None:
        width = max(self.inverse.shape[1], other.inverse.shape[1])
        self.inverse = pad_to(self.inverse, width)
        self.inverse[samples[chosen]] = pad_to(other.inverse[chosen], width)
        self.active[samples[chosen]] = other.active[chosen]

    def to_arrays(self) -> list[Array]:
        """The factors that `solve_tight_rows` takes."""
        samples, constraints = self.active.shape
        rows = np.zeros(self.inverse.shape[:2], np.int64)
        places = np.zeros((samples, self.variables + constraints), np.int64)
        _index_active_rows(self.active, rows, places)
        return [self.inverse, rows, places]


def kkt_outputs(variables: int, constraints: int) -> list[tuple[Sequence[int | None], str]]:
    """For a `Plan`, the shapes and dtypes of a sample's point and of the arrays of its `ActiveSetInverse`."""
    unknowns = (variables + constraints,)
    return [(unknowns, "float64"), ((None, None), "float64"), ((None,), "int64"), (unknowns, "int64")]


def gather_active(rows: Array, active: Array, count: int) -> Array:
    """Each sample's active entries or rows of `rows`, in order, padded with zeros to `count`."""
    order = np.argsort(~active, axis=1, kind="stable")[:, :count]
    present = np.take_along_axis(active, order, 1)
    if rows.ndim == 3:
        order = order[..., None]
        present = present[..., None]
    return np.where(present, np.take_along_axis(rows, order, 1), 0)


def kkt_matrix(hessian: Array, active_rows: Array) -> Array:
    """[[H, Jᵀ], [J, 0]] for each sample."""
    samples, count, size = active_rows.shape
    matrix = np.zeros((samples, size + count, size + count))
    matrix[:, :size, :size] = hessian
    matrix[:, size:, :size] = active_rows
    matrix[:, :size, size:] = active_rows.mT
    return matrix


def refine_inverses(found: Verified[ActiveSetInverse], hessian: Array, jacobian: Array) -> None:
    """Restore the digits that the inverses of optimal samples lost to cancellation.

    A variable with little curvature that the constraints hold still has a small entry in the inverse, which is found
    as the difference of two large ones. Iterative refinement makes each entry accurate: Skeel (1980).
    """
    size = found.factorization.variables
    active = found.factorization.active
    inverse = found.factorization.inverse
    curvatures = hessian.diagonal(0, 1, 2)
    cancelled = np.abs(inverse.diagonal(0, 1, 2)[:, :size] * curvatures) < MAX_CANCELLATION
    if not cancelled.any():
        return
    # The row of a variable on a bound or at a vertex is exactly zero already.
    cancelled &= (curvatures != 0) & inverse[:, :size, :size].any(axis=2)
    samples = np.flatnonzero(cancelled.any(axis=1) & (found.code == Status.OPTIMAL))
    rows = gather_active(take_rows(jacobian, samples), active[samples], inverse.shape[1] - size)
    matrix = kkt_matrix(take_rows(hessian, samples), rows)
    refined = inverse[samples]
    for _ in range(_REFINEMENT_STEPS):
        refined += refined @ (np.eye(inverse.shape[1]) - matrix @ refined)
    inverse[samples] = refined


def restore_units(found: Verified[ActiveSetInverse], units: Array) -> None:
    """Change answers that were found in the variables u / `units`, and their inverses, to the variables u."""
    size = found.factorization.variables
    found.point[:, :size] *= units
    found.factorization.inverse[:, :size] *= units[..., None]
    found.factorization.inverse[..., :size] *= units[:, None]


def pad_to(matrices: Array, width: int) -> Array:
    """A batch of square matrices, with rows and columns of zeros added."""
    extra = width - matrices.shape[1]
    return np.pad(matrices, ((0, 0), (0, extra), (0, extra))) if extra else matrices


@kernel
def _index_active_rows(active: Array, rows: Array, places: Array) -> None:
    """`rows` gets the unknown that each row of the inverse stands for. `places` gets the converse, counted from 1."""
    variables = places.shape[1] - active.shape[1]
    for b in range(len(active)):
        count = 0
        for i in range(places.shape[1]):
            if i < variables or active[b, i - variables]:
                rows[b, count] = i
                count += 1
                places[b, i] = count
