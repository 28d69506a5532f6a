"""Solves a smooth problem: a first solver, and then the retries that may help the samples that it failed."""

from collections.abc import Iterator

from karush.core.node_solver import Attempt, NodeProblem, NodeSolver
from karush.plugins.nodes.kkt.fallback import Retry, TrySolver, fall_back, resolve_solver
from karush.plugins.nodes.kkt.smooth.reconciling import Reconcile
from karush.plugins.nodes.kkt.smooth.retries import LeaveSaddle, Refine, TryOtherUnits, TryStart, draw_directions
from karush.plugins.nodes.kkt.smooth.verifier import SmoothVerifier
from karush.plugins.nodes.kkt.tolerances import KKT_TOLERANCE
from karush.plugins.nodes.kkt.verified import AnyVerified

DEFAULT_SOLVER = "newton"


def solve_smooth(
    problem: NodeProblem, solver: str | NodeSolver | None, starts: int = 1, seed: int = 0, low_precision: bool = False
) -> AnyVerified:
    """The lowest verified minimum that any of the starts leads to.

    Args:
        problem: A batch, with the first start.
        solver: The only solver to use, or None for the default with its fallbacks.
        starts: How many starts to try.
        seed: From which the further starts are drawn.
        low_precision: Whether the constraints' data came as float32, and so may conflict by their rounding.
    """
    verifier = SmoothVerifier(problem)
    first = resolve_solver(DEFAULT_SOLVER if solver is None else solver)

    def retries() -> Iterator[Retry[NodeProblem]]:
        for direction in draw_directions(problem, starts - 1, seed):
            yield TryStart(first, direction)
        if not found.ok.all():
            yield from retries_after_failure(problem, solver is None, low_precision, seed)

    found = verifier.solve_with(first)
    return fall_back(verifier, found, retries())


def retries_after_failure(
    problem: NodeProblem, may_change_solver: bool, low_precision: bool, seed: int = 0
) -> Iterator[Retry[NodeProblem]]:
    """What to try on the samples that the first solver failed, in order."""
    if low_precision and problem.constraints:
        yield Reconcile(DEFAULT_SOLVER)
    if may_change_solver:
        for direction in draw_directions(problem, 2, seed):
            yield LeaveSaddle(DEFAULT_SOLVER, direction)
        yield TryOtherUnits(DEFAULT_SOLVER)
        yield TrySolver("daqp")
        # A search that stalled is refined at once. One that polishing had to carry far first gets a second opinion.
        yield Refine(min_residual=KKT_TOLERANCE)
        yield TrySolver("scipy")
        yield Refine()


def verify_answers(problem: NodeProblem) -> AnyVerified:
    """Polish and judge the points in `problem.start`, which a user's own minimizer gave."""
    verifier = SmoothVerifier(problem)
    return fall_back(verifier, verifier.verify(Attempt(problem.start)), [])
