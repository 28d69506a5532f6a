"""What the nodes that pose a `NodeProblem` share: the choice of solver, and the derivative through the KKT system."""

from collections.abc import Sequence

from karush.core import registry
from karush.core.arrays import Array
from karush.plugins.node_solvers.base import NodeSolver
from karush.plugins.nodes.host import HostNode
from karush.plugins.nodes.implicit import index_tight_rows
from karush.plugins.nodes.verification import Verified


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
    size = found.point.shape[1] - found.tight.shape[1]
    rows, places = index_tight_rows(size, found.tight, found.inverse.shape[1])
    return [found.code, found.residual, found.point, found.inverse, rows, places]
