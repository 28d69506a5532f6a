"""The factorization of a dense smooth problem: the explicit inverse of the KKT matrix of its active set."""

from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.verified import Factorization
from karush.toolkit.jit.kernels import kernel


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
