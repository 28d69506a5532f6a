"""Turns a cvxpy problem into a `ConeForm`. This is the only file that reads cvxpy's objects, which have no types.

cvxpy reduces a DPP problem to a cone program, with sparse maps from its own vector of parameters to P, c, A and b.
Those maps are rewritten here as the terms of the optimality conditions.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.core.errors import InputError, PluginError
from karush.core.node_solver import ConeSizes
from karush.plugins.nodes.conic.canonical_form import ConeForm, DeclaredParameter
from karush.plugins.nodes.kkt.solver_node import MAX_UNKNOWNS

_NOT_CONTINUOUS = "Convex takes continuous real problems, but this has integer, boolean, FiniteSet or complex parts."


class _Terms(NamedTuple):
    """As in `ConeForm`, but `sources` count in cvxpy's vector of parameters."""

    rows: Array
    columns: Array | int
    sources: Array
    coefficients: Array


def compile_problem(problem: Any, parameters: Sequence[Any], variables: Sequence[Any]) -> ConeForm:
    program, cones, reductions = _reduce_to_cone_program(problem, parameters, variables)
    size = program.x.size
    unknowns = size + program.constr_size
    if unknowns > MAX_UNKNOWNS:
        raise InputError(f"Convex takes up to {MAX_UNKNOWNS} variables and cone rows, but this has {unknowns}.")
    terms = (_condition_terms(program, size, unknowns) @ _parameter_map(program, reductions, parameters)).tocoo()
    rows, columns = np.divmod(terms.row.astype(np.int64), unknowns + 1)
    return ConeForm(
        rows=rows,
        columns=columns,
        sources=terms.col.astype(np.int64),
        coefficients=terms.data,
        size=size,
        unknowns=unknowns,
        cones=cones,
        outputs=_output_places(program, reductions, variables),
        parameters=[_describe(parameter) for parameter in parameters],
    )


def _reduce_to_cone_program(
    problem: Any, parameters: Sequence[Any], variables: Sequence[Any]
) -> tuple[Any, ConeSizes, Sequence[Any]]:
    """cvxpy's parametrised program, its cones, and the reductions that led to it."""
    try:
        import cvxpy
    except ImportError as error:
        raise PluginError('Convex needs cvxpy. In a clone of Karush, run: pip install ".[convex]"') from error
    if not isinstance(problem, cvxpy.Problem):
        raise InputError(f"Convex needs a cvxpy.Problem, but got {problem!r}.")

    def ids(leaves: Sequence[Any]) -> list[int]:
        return sorted(leaf.id if isinstance(leaf, cvxpy.Parameter | cvxpy.Variable) else -1 for leaf in leaves)

    if not parameters or ids(parameters) != ids(problem.parameters()):
        raise InputError(f"parameters must list each of {problem.parameters()} once, but is {list(parameters)}.")
    if not variables or not set(ids(variables)) <= set(ids(problem.variables())):
        raise InputError(f"variables must list some of {problem.variables()}, but is {list(variables)}.")
    if problem.is_mixed_integer() or any(leaf.is_complex() for leaf in (*parameters, *problem.variables())):
        raise InputError(_NOT_CONTINUOUS)
    if not problem.is_dcp():
        raise InputError("The problem is not DCP, so cvxpy cannot show it to be convex. Write it as a DeclarativeNode.")
    # A copy, because cvxpy keeps what it compiles on the problem.
    copy = cvxpy.Problem(problem.objective, problem.constraints)
    try:
        data, chain, _ = copy.get_problem_data(cvxpy.CLARABEL, enforce_dpp=True)
    except cvxpy.error.DPPError as error:
        raise InputError(
            "The problem is not DPP: its data must be affine in the parameters. Compute a product or another function "
            "of parameters outside the node, and pass the result as a parameter of its own."
        ) from error
    program = data["param_prob"]
    dimensions = data["dims"]
    # A constraint such as FiniteSet brings its integer variables only when it is reduced.
    if program.is_mixed_integer():
        raise InputError(_NOT_CONTINUOUS)
    if dimensions.p3d or dimensions.pnd:
        raise InputError("The problem needs a power cone. Convex has linear, second-order, exponential and PSD cones.")
    cones = ConeSizes(dimensions.zero, dimensions.nonneg, tuple(dimensions.soc), tuple(dimensions.psd), dimensions.exp)
    return program, cones, chain.reductions


def _condition_terms(program: Any, size: int, unknowns: int) -> sparse.csr_array:
    """A matrix from cvxpy's parameter vector to the entries of a table with a row of (z, 1) for each condition."""
    constant = unknowns
    objective = sparse.coo_array(program.q)
    is_slope = objective.row < size
    # cvxpy stores the table [-A, b] by columns.
    table = sparse.coo_array(program.A)
    column, row = np.divmod(table.row, max(unknowns - size, 1))
    in_matrix = column < size
    parts = [
        _Terms(objective.row[is_slope], constant, objective.col[is_slope], objective.data[is_slope]),  # c
        _Terms(size + row, np.where(in_matrix, column, constant), table.col, table.data),  # b - A x
        _Terms(column[in_matrix], size + row[in_matrix], table.col[in_matrix], -table.data[in_matrix]),  # Aᵀy
    ]
    if program.P is not None:
        hessian = sparse.coo_array(program.P)
        first, second = np.divmod(hessian.row, size)
        parts.append(_Terms(first, second, hessian.col, hessian.data / 2))
        parts.append(_Terms(second, first, hessian.col, hessian.data / 2))
    places = np.concatenate([part.rows.astype(np.int64) * (unknowns + 1) + part.columns for part in parts])
    sources = np.concatenate([part.sources for part in parts])
    coefficients = np.concatenate([part.coefficients for part in parts])
    shape = unknowns * (unknowns + 1), program.total_param_size + 1
    return sparse.csr_array((coefficients, (places, sources)), shape)


def _parameter_map(program: Any, reductions: Sequence[Any], parameters: Sequence[Any]) -> sparse.csr_array:
    """A matrix from (parameters, 1) to cvxpy's vector, found by passing each entry's own index through the reductions.

    cvxpy keeps one triangle of a symmetric parameter. Half of each weight goes to the mirror image, so both count.
    """
    indices = {}
    mirrored = {}
    total = 0
    for parameter in parameters:
        own = total + np.arange(parameter.size, dtype=float).reshape(parameter.shape)
        indices[parameter.id] = own
        mirrored[parameter.id] = own.mT if parameter.ndim > 1 and parameter.is_symmetric() else own
        total += parameter.size
    rows = []
    columns = []
    for reduced in (indices, mirrored):
        for reduction in reductions:
            reduced = reduction.param_forward(reduced)
        for key in reduced.keys() & program.param_id_to_col.keys():
            entries = np.ravel(reduced[key], order="F")
            rows.append(program.param_id_to_col[key] + np.arange(len(entries)))
            columns.append(entries)
        rows.append(np.array([program.total_param_size]))
        columns.append(np.array([total]))
    places = np.concatenate(rows), np.concatenate(columns).astype(int)
    return sparse.csr_array((np.full(len(places[0]), 0.5), places), (program.total_param_size + 1, total + 1))


def _output_places(program: Any, reductions: Sequence[Any], variables: Sequence[Any]) -> list[Array]:
    """Where each variable's entries stand in (0, x), found by passing those places back through the reductions."""
    places = program.split_solution(np.arange(1.0, program.x.size + 1))
    for reduction in reversed(reductions):
        places = reduction.var_forward(places)
    outputs = []
    for variable in variables:
        own = places[variable.id]
        outputs.append(np.reshape(own.toarray() if sparse.issparse(own) else own, variable.shape).astype(np.int64))
    return outputs


def _describe(parameter: Any) -> DeclaredParameter:
    declared = parameter.attributes
    sign = 1 if parameter.is_nonneg() else -1 if parameter.is_nonpos() else 0
    definiteness = 1 if declared["PSD"] else -1 if declared["NSD"] else 0
    zeros = None
    if declared["diag"]:
        zeros = np.broadcast_to(~np.eye(parameter.shape[-1], dtype=bool), parameter.shape).copy()
    elif parameter.sparse_idx is not None:
        zeros = np.ones(parameter.shape, bool)
        zeros[parameter.sparse_idx] = False
    return DeclaredParameter(parameter.name(), parameter.shape, sign, definiteness, zeros)
