"""What the nodes that pose a `NodeProblem` share: the choice of solver, and the derivative through the KKT system."""

from collections.abc import Sequence

import numpy as np

from karush.core import registry
from karush.core.arrays import Array
from karush.core.node_solver import NodeSolver
from karush.plugins.nodes.kkt.verification import Verified
from karush.toolkit.jit.kernels import kernel
from karush.toolkit.nodes.host_node import HostNode


class SolverNode(HostNode):
    """`solver` is a node solver or its name. The default chooses one, and retries failed samples with others."""

    solver: str | NodeSolver | None = None

    def __init__(self, *, solver: str | NodeSolver | None = None, on_failure: str = "raise") -> None:
        super().__init__(on_failure=on_failure)
        if solver is not None:
            registry.resolve("node_solver", solver, NodeSolver)
        self.solver = solver


def kkt_findings(size: int, constraints: int) -> list[tuple[Sequence[int | None], str]]:
    """The shapes of z, which is u and the multipliers, and of the factors that `solve_tight_rows` takes."""
    unknowns = (size + constraints,)
    return [(unknowns, "float64"), ((None, None), "float64"), ((None,), "int64"), (unknowns, "int64")]


def report(found: Verified) -> list[Array]:
    rows, places = np.zeros(found.inverse.shape[:2], np.int64), np.zeros(found.point.shape, np.int64)
    _index_tight_rows(found.tight, rows, places)
    return [found.code, found.residual, found.point, found.inverse, rows, places]


@kernel
def _index_tight_rows(tight: Array, rows: Array, places: Array) -> None:
    """Where each row of the inverse stands in z, and one more than the converse."""
    size = places.shape[1] - tight.shape[1]
    for b in range(len(tight)):
        count = 0
        for i in range(places.shape[1]):
            if i < size or tight[b, i - size]:
                rows[b, count], places[b, i] = i, count + 1
                count += 1
