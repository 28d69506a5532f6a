"""A cvxpy problem compiled once into a cone program whose data is affine in the parameters."""

from collections.abc import Sequence
from typing import Any, Self

import attrs
import numpy as np
from scipy import sparse

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, PluginError
from karush.plugins.nodes.conic.problem import ConeProblem, ConeSizes

MAX_UNKNOWNS = 4096
_SIGNS = {"nonneg": 1, "pos": 1, "nonpos": -1, "neg": -1}
_DEFINITENESS = {"PSD": 1, "NSD": -1}


@attrs.frozen(eq=False)
class ConeForm:
    """With z = (x, y), the vector (P x + c + Aᵀy, b - A x) is a sum of terms.

    A term adds coefficient * (parameters, 1)[source] * (z, 1)[column] to its row. The parameters are flattened.
    """

    rows: Array
    columns: Array
    sources: Array
    coefficients: Array
    size: int
    """The length of x."""
    unknowns: int
    cones: ConeSizes
    outputs: Sequence[Array]
    """For each variable, and in its shape, where its entries stand in (0, x)."""
    parameters: Sequence[tuple[str, tuple[int, ...], int, int]]
    """The name and shape of each, and the sign that its entries and its eigenvalues must have, or 0."""

    @classmethod
    def of(cls, problem: Any, parameters: Sequence[Any], variables: Sequence[Any]) -> Self:
        program, dimensions, chain = _compile(problem, parameters, variables)
        size, unknowns = program.x.size, program.x.size + program.constr_size
        if unknowns > MAX_UNKNOWNS:
            raise InputError(f"Convex takes up to {MAX_UNKNOWNS} variables and cone rows, but this has {unknowns}.")
        terms = (_terms(program, size, unknowns) @ _lowering(program, chain, parameters)).tocoo()
        sizes = ConeSizes(
            dimensions.zero, dimensions.nonneg, tuple(dimensions.soc), tuple(dimensions.psd), dimensions.exp
        )
        described = [(p.name(), p.shape, _attribute(p, _SIGNS), _attribute(p, _DEFINITENESS)) for p in parameters]
        rows, columns = np.divmod(terms.row.astype(np.int64), unknowns + 1)
        return cls(
            rows,
            columns,
            terms.col.astype(np.int64),
            terms.data,
            size,
            unknowns,
            sizes,
            _outputs(program, chain, variables),
            described,
        )

    def apply(self, z: Tensor, parameters: Tensor) -> Tensor:
        """(P x + c + Aᵀy, b - A x), for rows of z and of (parameters, 1)."""
        z = ops.concat([z, ops.ones_like(z[:, :1])], -1)
        factors = (
            ops.take(ops.matrix_transpose(parameters), self.sources),
            ops.take(ops.matrix_transpose(z), self.columns),
        )
        terms = ops.multiply(factors[0], self.coefficients[:, None]) * factors[1]
        return ops.matrix_transpose(ops.segment_sum(terms, self.rows, self.unknowns))

    def problem(self, parameters: Array) -> ConeProblem:
        size, table = self.size, np.zeros((len(parameters), self.unknowns, self.size + 1))
        read = (self.columns < size) | (self.columns == self.unknowns)
        places = self.rows[read] * (size + 1) + np.minimum(self.columns[read], size), self.sources[read]
        matrix = sparse.coo_array((self.coefficients[read], places), (table[0].size, parameters.shape[1]))
        table.reshape(len(table), -1)[:] = (matrix @ parameters.T).T
        parts = table[:, :size, :size], table[:, :size, size], -table[:, size:, :size], table[:, size:, size]
        return ConeProblem(*parts, self.cones)


def _compile(problem: Any, parameters: Sequence[Any], variables: Sequence[Any]) -> tuple[Any, Any, Any]:
    try:
        import cvxpy
    except ImportError as error:
        raise PluginError('Convex needs cvxpy. In a clone of Karush, run: pip install ".[convex]"') from error
    if not isinstance(problem, cvxpy.Problem):
        raise InputError(f"Convex needs a cvxpy.Problem, but got {problem!r}.")
    _check_leaves(problem, parameters, variables)
    if not problem.is_dcp():
        raise InputError("The problem is not DCP, so cvxpy cannot show it to be convex. Write it as a DeclarativeNode.")
    # A copy, because cvxpy keeps what it compiles on the problem.
    fresh = cvxpy.Problem(problem.objective, problem.constraints)
    try:
        data, chain, _ = fresh.get_problem_data(cvxpy.CLARABEL, enforce_dpp=True)
    except cvxpy.error.DPPError as error:
        raise InputError(
            "The problem is not DPP: its data must be affine in the parameters. Compute a product or another function "
            "of parameters outside the node, and pass the result as a parameter of its own."
        ) from error
    if data["dims"].p3d or data["dims"].pnd:
        raise InputError("The problem needs a power cone. Convex has linear, second-order, exponential and PSD cones.")
    return data["param_prob"], data["dims"], chain


def _check_leaves(problem: Any, parameters: Sequence[Any], variables: Sequence[Any]) -> None:
    def ids(leaves: Sequence[Any]) -> list[int]:
        return sorted(getattr(leaf, "id", -1) for leaf in leaves)

    if not parameters or ids(parameters) != ids(problem.parameters()):
        raise InputError(f"parameters must list each of {problem.parameters()} once, but is {list(parameters)}.")
    if not variables or not set(ids(variables)) <= set(ids(problem.variables())):
        raise InputError(f"variables must list some of {problem.variables()}, but is {list(variables)}.")
    if problem.is_mixed_integer() or any(leaf.is_complex() for leaf in (*parameters, *problem.variables())):
        raise InputError("Convex takes real, continuous problems, but this has integer, boolean or complex parts.")


def _terms(program: Any, size: int, unknowns: int) -> Any:
    """A matrix from cvxpy's parameter vector to the entries of a table with a row of (z, 1) for each unknown."""
    objective, constraints = sparse.coo_array(program.q), sparse.coo_array(program.A)
    column, row = np.divmod(constraints.row, max(unknowns - size, 1))
    linear, kept = column < size, objective.row < size
    parts = [
        (objective.row[kept], unknowns, objective.col[kept], objective.data[kept]),
        (size + row, np.where(linear, column, unknowns), constraints.col, constraints.data),
        (column[linear], size + row[linear], constraints.col[linear], -constraints.data[linear]),
    ]
    if program.P is not None:
        hessian = sparse.coo_array(program.P)
        first, second = np.divmod(hessian.row, size)
        parts += [(first, second, hessian.col, hessian.data / 2), (second, first, hessian.col, hessian.data / 2)]
    places = np.concatenate([row.astype(np.int64) * (unknowns + 1) + column for row, column, _, _ in parts])
    sources, values = (np.concatenate([part[index] for part in parts]) for index in (2, 3))
    return sparse.csr_array((values, (places, sources)), (unknowns * (unknowns + 1), program.total_param_size + 1))


def _lowering(program: Any, chain: Any, parameters: Sequence[Any]) -> Any:
    """A matrix from (parameters, 1) to cvxpy's vector, which keeps only a triangle of a symmetric parameter."""
    offsets = np.cumsum([0, *(parameter.size for parameter in parameters)])
    numbered = [
        offset + np.arange(p.size, dtype=float).reshape(p.shape) for p, offset in zip(parameters, offsets, strict=False)
    ]
    mirrored = [x.mT if p.ndim > 1 and p.is_symmetric() else x for p, x in zip(parameters, numbered, strict=True)]
    rows, columns = [np.full(2, program.total_param_size)], [np.full(2, offsets[-1])]
    for numbers in (numbered, mirrored):
        lowered = {parameter.id: x for parameter, x in zip(parameters, numbers, strict=True)}
        for reduction in chain.reductions:
            lowered = reduction.param_forward(lowered)
        for name in lowered.keys() & program.param_id_to_col.keys():
            columns.append(np.ravel(lowered[name], order="F"))
            rows.append(program.param_id_to_col[name] + np.arange(len(columns[-1])))
    places = np.concatenate(rows), np.concatenate(columns).astype(int)
    return sparse.csr_array((np.full(len(places[0]), 0.5), places), (program.total_param_size + 1, offsets[-1] + 1))


def _outputs(program: Any, chain: Any, variables: Sequence[Any]) -> list[Array]:
    numbered = program.split_solution(np.arange(1.0, program.x.size + 1))
    for reduction in reversed(chain.reductions):
        numbered = reduction.var_forward(numbered)
    tables = [(numbered[variable.id], variable.shape) for variable in variables]
    return [np.reshape(x.toarray() if sparse.issparse(x) else x, shape).astype(np.int64) for x, shape in tables]


def _attribute(parameter: Any, meanings: dict[str, int]) -> int:
    return next((sign for name, sign in meanings.items() if parameter.attributes[name]), 0)
