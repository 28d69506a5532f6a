"""Chooses between dense and sparse matrices for a `DeclarativeNode`, and hands their factors to its derivative.

A small problem is always solved densely. For a larger one the choice depends on its zeros, which a trace cannot see, so
it is made on the host. Such a problem has the factors of both kinds, and those of the kind that was not used are empty.
"""

from collections.abc import Sequence
from functools import partial

import attrs
import numpy as np

from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.errors import InputError
from karush.core.node_solver import NodeSolver
from karush.plugins.nodes.declarative.recorded import RecordedProblem
from karush.plugins.nodes.kkt import sparse_smooth
from karush.plugins.nodes.kkt.fallback import resolve_solver
from karush.plugins.nodes.kkt.smooth import kkt_outputs, solve_smooth, verify_answers
from karush.plugins.nodes.kkt.solver_node import MAX_UNKNOWNS
from karush.plugins.nodes.kkt.verified import AnyVerified
from karush.toolkit.nodes import LinearSolve, solve_tight_rows

_ALWAYS_DENSE = 100
"""Up to this many variables, the compiled dense solve costs less than the sparse one's calls from Python."""
_DENSE_FACTORS = 3


@attrs.frozen(eq=False)
class Method:
    """How to solve one call's problems.

    Attributes:
        variables: The length of u.
        solver: The only solver to use, or None for the default with its fallbacks.
        starts: How many starts to try.
        seed: From which the further starts are drawn.
        low_precision: Whether an input came as float32.
    """

    variables: int
    solver: str | NodeSolver | None
    starts: int
    seed: int
    low_precision: bool
    _is_always_dense: bool = attrs.field(init=False)

    @_is_always_dense.default
    def _choose_by_shape(self) -> bool:
        if self.solver is None:
            return self.variables <= _ALWAYS_DENSE
        if resolve_solver(self.solver).expands_sparsely:
            return False
        if self.variables > MAX_UNKNOWNS:
            raise InputError(
                f"The solver {self.solver!r} works on dense matrices, and takes up to {MAX_UNKNOWNS:,} variables, but "
                f"u has {self.variables:,}. Leave `solver` out."
            )
        return True

    def outputs(self, constraints: int) -> list[tuple[Sequence[int | None], str]]:
        """For `Plan.outputs`: the point, the factors of a dense solve, and those of a sparse one."""
        dense = kkt_outputs(self.variables, constraints)
        return dense if self._is_always_dense else [*dense, *sparse_smooth.FACTOR_OUTPUTS]

    def solve(self, problem: RecordedProblem, is_warm: bool) -> list[Array]:
        """For `Plan.search`. `is_warm` says that the start is the answer of a similar problem."""
        settings = self.solver, self.starts, self.seed, self.low_precision
        if self._prefers_dense(problem):
            return self._dense_arrays(solve_smooth(problem, *settings))
        return _sparse_arrays(problem, sparse_smooth.solve(problem, *settings, is_warm))

    def verify(self, problem: RecordedProblem) -> list[Array]:
        """The same for the points in `problem.start`, which a user's own minimizer gave."""
        if self._prefers_dense(problem):
            return self._dense_arrays(verify_answers(problem))
        return _sparse_arrays(problem, sparse_smooth.verify(problem, self.low_precision))

    def linear_solve(self, backend: Backend) -> LinearSolve:
        """For `Equation.solve`."""
        return solve_tight_rows if self._is_always_dense else _SolveByEither(backend, self.variables)

    def _prefers_dense(self, problem: RecordedProblem) -> bool:
        return self._is_always_dense or (self.solver is None and not problem.is_sparse())

    def _dense_arrays(self, found: AnyVerified) -> list[Array]:
        if self._is_always_dense:
            return found.to_arrays()
        unused = [np.zeros((len(found.code), 0), dtype) for _, dtype in sparse_smooth.FACTOR_OUTPUTS]
        return [*found.to_arrays(), *unused]


def _sparse_arrays(problem: RecordedProblem, found: AnyVerified) -> list[Array]:
    samples = len(found.code)
    unused = np.zeros((samples, 0, 0)), np.zeros((samples, 0), int), np.zeros(found.point.shape, int)
    return [found.code, found.residual, found.point, *unused, *sparse_smooth.pack_factors(problem, found)]


@attrs.frozen
class _SolveByEither:
    """K⁻¹ `right`, by the factors of whichever kind the search left. Equal ones share a trace of the derivative."""

    backend: Backend
    variables: int

    def __call__(self, factors: Sequence[Tensor], right: Tensor, transpose: bool) -> Tensor:
        if factors[-1].shape[1] == 0:
            return solve_tight_rows(factors[:_DENSE_FACTORS], right, transpose)
        solve = partial(_solve_on_host, self.variables)
        return self.backend.host_call(solve, [right, *factors], [(tuple(right.shape), "float64")])[0]


def _solve_on_host(variables: int, right: Array, *factors: Array) -> list[Array]:
    if not len(right):
        return [np.zeros(right.shape)]
    if not factors[-1].shape[1]:
        return [solve_tight_rows(factors[:_DENSE_FACTORS], right, False)]
    with np.errstate(all="ignore"):
        return [sparse_smooth.solve_by_factors(variables, right, *factors[_DENSE_FACTORS:])]
