"""Linear and mixed-integer programs as a node, solved by HiGHS."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_count
from karush.core.node import Status
from karush.core.node_solver import take_rows
from karush.plugins.nodes.kkt.solver_node import SolverNode, column_advice
from karush.plugins.nodes.kkt.tolerances import KKT_TOLERANCE
from karush.plugins.nodes.linear.derivative import PAIRS, BasisEquations, assign_roles, stack_matrices
from karush.plugins.nodes.linear.program import Constraints, Limits, group_samples
from karush.plugins.nodes.linear.solving import LinearSolver
from karush.toolkit.nodes import (
    ADVICE,
    FLOAT32_ROUNDING,
    Attached,
    Equation,
    NodeBatch,
    NodeInputs,
    Plan,
    Shape,
    as_array,
    find_nan,
)

_SparseMatrices = Mapping[str, sparse.csr_array]
_FLOAT32_TOLERANCE = 4 * FLOAT32_ROUNDING
"""Rows that meet exactly may come apart by this much when they are rounded to float32."""


class LP(SolverNode):
    """argmin of cᵀu with G u <= h, A u = b and lower <= u <= upper, where some or all of u may be integers.

    Call it as `LP()(c, G=G, h=h, A=A, b=b, lower=0.0, upper=1.0)`, with the shapes (n,), (m, n), (m,), (p, n) and (p,)
    after any batch axes. A bound is a number or a vector. Each constraint is optional, and u is free by default. G and
    A may be SciPy sparse matrices, which all samples share. The multipliers are those of A, and then those of G.

    The answer is a vertex, so its derivative in c is zero: to learn costs, use `SPOPlus` or `Perturbed`. Keep the node
    between calls, because it keeps its solver's last basis.

    Args:
        integer: Whether u must hold whole numbers: one flag, or a mask with a flag for each variable. 1 and 0
            serve as flags, as in SciPy.
        max_nodes: How large a branch-and-bound tree may grow before its sample fails as not converged.
        on_failure: "raise" for a `SolveError` that names the failed samples, or "mask" to give them zeros.

    Example:
        >>> from karush import nodes
        >>> values, weights = [6.0, 5.0, 4.0], [[3.0, 2.0, 2.0]]
        >>> nodes.LP(integer=True)([-v for v in values], G=weights, h=[4.0], lower=0, upper=1)
        array([0., 1., 1.])
    """

    advice = ADVICE | {
        Status.NOT_FINITE: "its input holds NaN, or its cost or a matrix holds infinity",
        Status.NOT_CONVERGED: "no answer was verified, so raise max_nodes, or bring the coefficients closer in size",
    }

    solves_in_numpy = True

    def __init__(
        self, integer: bool | ArrayLike = False, *, max_nodes: int = 1_000_000, on_failure: str = "raise"
    ) -> None:
        super().__init__(on_failure=on_failure)
        flags = np.asarray(integer)
        if flags.ndim > 1 or flags.dtype.kind not in "biuf" or not np.isin(flags, (0, 1)).all():
            raise InputError(f"integer must be True, False or a mask of those or of 1 and 0, but got {integer!r}.")
        check_count("max_nodes", max_nodes, most=np.iinfo(np.int32).max)
        self.integer = flags.astype(bool).tolist()
        self.max_nodes = max_nodes
        self._solvers = _SolverCache()

    def arguments(
        self,
        c: Tensor,
        G: Tensor = None,
        h: Tensor = None,
        A: Tensor = None,
        b: Tensor = None,
        lower: Tensor = None,
        upper: Tensor = None,
    ) -> tuple[NodeInputs, dict[str, Any]]:
        inputs = {"c": (c, 1)}
        sparse_matrices = {}
        for (matrix_name, right_name), matrix, right in zip(PAIRS, (A, G), (b, h), strict=True):
            if (matrix is None) != (right is None):
                raise InputError(f"{matrix_name} and {right_name} go together, but only one of them was given.")
            if sparse.issparse(matrix):
                if matrix.ndim != 2 or matrix.dtype.kind == "c":
                    raise InputError(f"A sparse {matrix_name} must be one matrix of real numbers.")
                sparse_matrices[matrix_name] = sparse.csr_array(matrix, dtype=float, copy=True)
            elif matrix is not None:
                inputs[matrix_name] = (matrix, 2)
            if right is not None:
                inputs[right_name] = (right, 1)
        for name, bound in (("lower", lower), ("upper", upper)):
            if bound is not None:
                inputs[name] = (bound, min(len(as_array(name, bound).shape), 1))
        return inputs, {"sparse_matrices": sparse_matrices}

    def plan(self, batch: NodeBatch, sparse_matrices: _SparseMatrices | None = None) -> Plan:
        matrices = sparse_matrices or {}
        shapes = dict(zip(batch.names, batch.sample_shapes, strict=True))
        size, rows = _sizes(shapes | {name: matrix.shape for name, matrix in matrices.items()}, np.shape(self.integer))
        has_rounded_constraints = bool(batch.low_precision - {"c"})
        tolerance = _FLOAT32_TOLERANCE if has_rounded_constraints else KKT_TOLERANCE
        integer = np.broadcast_to(self.integer, size)
        equations = BasisEquations(batch.backend, batch.names, matrices, size)

        def search(*arrays: Array) -> list[Array]:
            return self._search(dict(zip(batch.names, arrays, strict=True)), matrices, integer, tolerance)

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            z, roles = found
            if batch.from_numpy:
                return z[:, :size], lambda: z[:, size:]
            data = {name: ops.astype(x, "float64") for name, x in zip(batch.names, inputs, strict=True)}
            data["c"] = self.watch_linear_cost(batch.backend, data["c"])
            factors = [roles, *(ops.stop_gradient(data[name]) for name in equations.dense_names)]
            z = Equation(batch.backend, equations.residual, equations.solve).root(z, factors, [roles, *data.values()])
            return z[:, :size], lambda: z[:, size:]

        return Plan(batch.inputs, search, [((size + rows,), "float64")] * 2, attach)

    def _search(
        self, data: Mapping[str, Array], sparse_matrices: _SparseMatrices, integer: Array, tolerance: float
    ) -> list[Array]:
        """The status codes, the residuals, u with the multipliers, and their roles in the basis."""
        samples = max(map(len, data.values()))
        size = len(integer)
        costs = np.broadcast_to(data["c"], (samples, size))
        limits = _limits(data, size)
        dense = {name: data[name] for name, _ in PAIRS if name in data}
        is_finite = ~find_nan(limits, samples)
        for x in (costs, *dense.values(), *(matrix.data[None] for matrix in sparse_matrices.values())):
            is_finite &= np.isfinite(x).reshape(len(x), -1).all(axis=1)

        code = np.full(samples, Status.NOT_FINITE)
        residual = np.full(samples, np.inf)
        z, roles = np.zeros((2, samples, size + limits.right.shape[1]))
        usable = np.flatnonzero(is_finite)
        shares_matrix = all(len(x) == 1 for x in dense.values())
        equalities = data["b"].shape[1] if "b" in data else 0
        for group in group_samples(usable, together=shares_matrix):
            matrices = {**sparse_matrices, **{name: x[group[0] % len(x)] for name, x in dense.items()}}
            key = (tuple(map(_content, matrices.items())), integer.tobytes(), tolerance, self.max_nodes)
            make = partial(_new_solver, matrices, equalities, integer, tolerance, self.max_nodes)
            own = Limits(*(take_rows(x, group) for x in limits))
            with self._solvers.borrow(key, make) as solver:
                vertices, verdict = solver.solve(costs[group], own)
            code[group] = verdict.code
            residual[group] = verdict.residual
            z[group] = np.concatenate([vertices.value, vertices.multipliers], axis=1)
            roles[group] = assign_roles(vertices, verdict.reduced_costs, own.lower, own.upper, integer)
        return [code, residual, z, roles]


class _SolverCache:
    """The solver of the last matrix. A thread takes it out while it works, so another makes its own."""

    def __init__(self) -> None:
        self._idle: dict[object, LinearSolver] = {}

    @contextmanager
    def borrow(self, key: object, make: Callable[[], LinearSolver]) -> Iterator[LinearSolver]:
        solver = self._idle.pop(key, None) or make()
        yield solver
        self._idle = {key: solver}

    def __reduce__(self) -> tuple[type["_SolverCache"], tuple[()]]:
        """A copy starts empty, because HiGHS's state cannot be copied."""
        return _SolverCache, ()


def _new_solver(
    matrices: Mapping[str, Array | sparse.csr_array], equalities: int, integer: Array, tolerance: float, max_nodes: int
) -> LinearSolver:
    return LinearSolver(Constraints(stack_matrices(matrices, len(integer)), equalities, integer, tolerance), max_nodes)


def _content(named: tuple[str, Array | sparse.csr_array]) -> tuple[object, ...]:
    """What is equal for equal matrices. A caller may change one in place between calls."""
    name, matrix = named
    parts = [matrix] if isinstance(matrix, np.ndarray) else [matrix.data, matrix.indices, matrix.indptr]
    return name, matrix.shape, *(part.tobytes() for part in parts)


def _limits(data: Mapping[str, Array], size: int) -> Limits:
    """The right sides and the bounds, each with a row for each sample or one row that they share."""
    rights = [data[name] for _, name in PAIRS if name in data] or [np.zeros((1, 0))]
    rows = max(map(len, rights))
    right = np.concatenate([np.broadcast_to(x, (rows, x.shape[1])) for x in rights], axis=1)

    def bound(name: str, default: float) -> Array:
        given = data.get(name, np.array([default]))
        return np.broadcast_to(given.reshape(len(given), -1), (len(given), size))

    return Limits(right, bound("lower", -np.inf), bound("upper", np.inf))


def _sizes(shapes: Mapping[str, Shape], integer: Shape) -> tuple[int, int]:
    """The numbers of variables and of rows."""
    (size,) = shapes["c"]
    if not size:
        raise InputError("c must have at least one entry.")
    for matrix, right in PAIRS:
        if right in shapes and shapes[matrix] != (*shapes[right], size):
            expected = (*shapes[right], size)
            raise InputError(
                f"To match {right} and c, {matrix} must end in {expected}, but has {shapes[matrix]}."
                + column_advice({right: shapes[right], "c": shapes["c"]})
            )
    if integer == (1,) and size > 1:
        raise InputError(f"integer must be one value, or a mask of all {size} variables. It is no list of indices.")
    for name, shape in (("lower", shapes.get("lower", ())), ("upper", shapes.get("upper", ())), ("integer", integer)):
        if shape not in ((), (1,), (size,)):
            raise InputError(f"{name} must be one value, or have one for each of the {size} variables, not {shape[0]}.")
    return size, sum(shapes[right][0] for _, right in PAIRS if right in shapes)
