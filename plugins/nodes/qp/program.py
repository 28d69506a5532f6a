"""A QP from its inputs to a differentiable answer, on dense or on sparse matrices as suits it. `Convex` uses this too.

A small problem is always solved densely. For a larger one the choice depends on its zeros, which a trace cannot see, so
it is made on the host. Such a problem has the factors of both kinds, and those of the kind that was not used are empty.
"""

import time
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.errors import InputError
from karush.core.node import Status
from karush.core.node_solver import NodeSolver, SparseProblem, take_rows
from karush.plugins.nodes.kkt.fallback import resolve_solver
from karush.plugins.nodes.kkt.smooth import kkt_outputs
from karush.plugins.nodes.kkt.solver_node import MAX_UNKNOWNS
from karush.plugins.nodes.kkt.sparse.adjoint import ActiveSetUnits, solve_active_sets
from karush.plugins.nodes.kkt.sparse.matrix import analyze, equilibrate
from karush.plugins.nodes.kkt.sparse.solve import solve_sparse
from karush.plugins.nodes.kkt.verified import Verified
from karush.plugins.nodes.qp.derivative import QuadraticKKT, solve_by_inverses
from karush.plugins.nodes.qp.layout import MATRICES, QPLayout
from karush.plugins.nodes.qp.solve import solve_dense
from karush.toolkit.nodes import Equation, solve_tight_rows

_ALWAYS_DENSE = 64
"""Up to this many variables, the compiled dense solve costs less than the sparse one's calls from Python."""
_MAX_SPARSE_SHARE = 0.2
"""With a larger share of non-zeros in the KKT matrix, its sparse factor would be full."""
_MAX_DENSE_RETRY = 400
"""With more variables, the dense solvers can take minutes over a problem that is not strictly convex."""
_MAX_DENSE_ENTRIES = 2**27
"""A sparse matrix is not made dense if that takes more than a gigabyte."""


@attrs.frozen(eq=False)
class QuadraticProgram:
    """The parts of a `Plan` for the QPs of one layout.

    Attributes:
        layout: The inputs.
        solver: The only solver to use, or None for the default with its fallbacks.
        low_precision: The names of the inputs that came as float32.
        time_limit: The seconds after which a search gives up on the samples that are left.
    """

    layout: QPLayout
    solver: str | NodeSolver | None = None
    low_precision: frozenset[str] = frozenset()
    time_limit: float | None = None
    _is_always_dense: bool = attrs.field(init=False)

    @_is_always_dense.default
    def _choose_by_shape(self) -> bool:
        if self.solver is None:
            return self.layout.variables <= _ALWAYS_DENSE and self._fits_densely()
        if resolve_solver(self.solver).takes_sparse:
            return False
        if not self._fits_densely():
            raise InputError(
                f"The solver {self.solver!r} works on dense matrices, and takes up to {MAX_UNKNOWNS:,} variables and "
                f"as many equalities, but this QP has {self.layout.variables:,} variables and "
                f"{self.layout.constraints:,} constraints. Leave `solver` out."
            )
        return True

    def _fits_densely(self) -> bool:
        layout = self.layout
        is_narrow = max(layout.variables, layout.equalities) <= MAX_UNKNOWNS
        return is_narrow and (not layout.patterns or layout.variables * layout.constraints <= _MAX_DENSE_ENTRIES)

    @property
    def outputs(self) -> list[tuple[Sequence[int | None], str]]:
        """For `Plan.outputs`: the point, the factors of a dense solve, and those of a sparse one."""
        dense = kkt_outputs(self.layout.variables, self.layout.constraints)
        return dense if self._is_always_dense else [*dense, ((None,), "float64")]

    def search(self, arrays: Sequence[Array], start: Array | None = None) -> list[Array]:
        """For `Plan.search`. `start` has u, or u and the multipliers, for each sample or for all."""
        layout = self.layout
        data = dict(zip(layout.names, arrays, strict=True))
        deadline = np.inf if self.time_limit is None else time.monotonic() + self.time_limit
        if self._is_always_dense:
            return solve_dense(layout.to_dense(data), self.solver, self.low_precision, deadline).to_arrays()
        if self.solver is None and self._prefers_dense(data):
            dense = solve_dense(layout.to_dense(data), None, self.low_precision, deadline)
            return [*dense.to_arrays(), np.zeros((len(dense.code), 0))]

        problem = layout.to_sparse(data, deadline)
        solver = None if self.solver is None else resolve_solver(self.solver)
        found = solve_sparse(problem, solver, self.low_precision, start)
        if solver is None and not found.ok.all() and self._fits_densely():
            self._retry_densely(data, problem, found)
        code, residual, point, units = found.to_arrays()
        no_inverse = np.zeros((len(code), 0, 0)), np.zeros((len(code), 0), int), np.zeros(point.shape, int)
        return [code, residual, point, *no_inverse, units]

    def _prefers_dense(self, data: Mapping[str, Array]) -> bool:
        layout = self.layout
        nonzeros = sum(np.count_nonzero(data[name][0]) for name in MATRICES if name in data)
        rows = layout.variables + layout.equalities + layout.inequalities
        if nonzeros <= _MAX_SPARSE_SHARE * rows * layout.variables:
            return False
        if layout.variables > MAX_UNKNOWNS:
            raise InputError(
                f"A QP with dense matrices may have up to {MAX_UNKNOWNS:,} variables, but q has {layout.variables:,}. "
                "A sparse one may have any number: for Q = D + F Fᵀ, add variables y with the equalities y = Fᵀu."
            )
        is_curved = "Q" in data and _has_full_diagonal(layout, data["Q"])
        return self._fits_densely() and (is_curved or layout.variables <= _MAX_DENSE_RETRY)

    def _retry_densely(
        self, data: Mapping[str, Array], problem: SparseProblem, found: Verified[ActiveSetUnits]
    ) -> None:
        """The dense solvers also take problems that are not convex. Only the point and its active set are kept."""
        selected = found.code == Status.NOT_A_MINIMUM
        if self.layout.variables <= _MAX_DENSE_RETRY:
            selected |= found.code == Status.NOT_CONVERGED
        pattern = analyze(problem.hessian_pattern, problem.jacobian_pattern)
        for sample in np.flatnonzero(selected)[:, None]:
            if time.monotonic() >= problem.deadline:
                break
            dense_data = self.layout.to_dense({name: take_rows(x, sample) for name, x in data.items()})
            dense = solve_dense(dense_data, None, self.low_precision, problem.deadline)
            one = problem.take(sample)
            units = equilibrate(pattern, pattern.assemble(one.hessian, one.jacobian))
            units[:, pattern.variables :] *= dense.factorization.active
            other = Verified(dense.code, dense.residual, dense.objective, dense.point, ActiveSetUnits(units))
            found.replace(sample, other, np.ones(1, bool))

    def root(self, backend: Backend, inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Tensor:
        """z = (u, multipliers) as a differentiable function of the inputs. `found` has the `outputs` as tensors."""
        z, *factors = found
        inputs = [ops.astype(x, "float64") for x in inputs]
        kkt = QuadraticKKT(self.layout)
        count = len(inputs)

        if self._is_always_dense or factors[-1].shape[1] == 0:

            def dense_pullback(
                z: Array, cotangent: Array, saved: Sequence[Array], wanted: Sequence[int]
            ) -> list[Array]:
                w = solve_by_inverses(saved[count], saved[count + 1], cotangent)
                return kkt.sensitivities_on_host(z, w, saved, wanted)

            equation = Equation(backend, kkt.residual, solve_tight_rows, kkt.sensitivities, dense_pullback)
            return equation.root(z, factors[:3], inputs)

        def pullback(z: Array, cotangent: Array, saved: Sequence[Array], wanted: Sequence[int]) -> list[Array]:
            (w,) = self._solve_on_host(-cotangent, *saved[count:])
            return kkt.sensitivities_on_host(z, w, saved, wanted)

        def solve(factors: Sequence[Tensor], right: Tensor, _: bool) -> Tensor:
            return backend.host_call(self._solve_on_host, [right, *factors], [(tuple(right.shape), "float64")])[0]

        matrices = [ops.stop_gradient(x) for name, x in zip(self.layout.names, inputs, strict=True) if name in MATRICES]
        return Equation(backend, kkt.residual, solve, kkt.sensitivities, pullback).root(z, factors + matrices, inputs)

    def solve_kkt(self, arrays: Sequence[Array], found: Sequence[Array], right: Array) -> Array:
        """K⁻¹ `right` in NumPy, for each sample's active set. `found` has the `outputs` of the search on `arrays`."""
        _, *factors = found
        if self._is_always_dense:
            return solve_by_inverses(factors[0], factors[1], -right)
        matrices = [x for name, x in zip(self.layout.names, arrays, strict=True) if name in MATRICES]
        return self._solve_on_host(right, *factors, *matrices)[0]

    def _solve_on_host(
        self, right: Array, inverse: Array, rows: Array, _: Array, units: Array, *matrices: Array
    ) -> list[Array]:
        """K⁻¹ `right`, by the factors of whichever kind the search left."""
        if not len(right):
            return [np.zeros(right.shape)]
        if not units.shape[1]:
            return [solve_by_inverses(inverse, rows, -right)]
        names = [name for name in self.layout.names if name in MATRICES]
        hessian_pattern, hessian, jacobian_pattern, jacobian = self.layout.to_sparse_matrices(
            dict(zip(names, matrices, strict=True))
        )
        pattern = analyze(hessian_pattern, jacobian_pattern)
        with np.errstate(all="ignore"):
            return [solve_active_sets(pattern, pattern.assemble(hessian, jacobian), units, right)]


def _has_full_diagonal(layout: QPLayout, hessians: Array) -> bool:
    if "Q" not in layout.patterns:
        return bool(hessians[0].diagonal().all())
    pattern = layout.patterns["Q"]
    is_curvature = (pattern.rows == pattern.columns) & (hessians[0] != 0)
    return len(np.unique(pattern.rows[is_curvature])) == layout.variables
