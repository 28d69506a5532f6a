"""Turns a cvxpy problem into a `ConeForm`. With `epigraph.py`, it alone reads cvxpy's objects, which have no types.

cvxpy reduces a DPP problem to a cone program, with sparse maps from its own vector of parameters to P, c, A and b.
Those maps are rewritten here as the terms of the optimality conditions.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.core.cone_problem import ConeSizes
from karush.core.errors import InputError, PluginError
from karush.plugins.nodes.conic.canonical_form import ConeForm, DeclaredParameter, check_size
from karush.plugins.nodes.conic.epigraph import bound_linear_part, restore_linear_part

_ROUNDING = 1e-12
"""What cvxpy may change a number of unit size by, when it only moves and scales it."""
_NOT_CONTINUOUS = "Convex takes continuous real problems, but this has integer, boolean, FiniteSet or complex parts."


class _Terms(NamedTuple):
    """As in `ConeForm`, but `sources` count in cvxpy's vector of parameters."""

    rows: Array
    columns: Array
    sources: Array
    coefficients: Array


class _Reduced(NamedTuple):
    """cvxpy's parametrised cone program, and the way back from it."""

    program: Any
    cones: ConeSizes
    chain: Any
    inverse_data: Any
    linear_reductions: Sequence[Any]
    """Those of the chain that only move entries about, which are all but the one to logarithms."""
    logarithms: dict[int, list[int]]
    """In a geometric program, from the id of a parameter or a variable to that of its logarithm."""


def compile_problem(problem: Any, parameters: Sequence[Any], variables: Sequence[Any], gp: bool) -> ConeForm:
    _check_problem(problem, parameters, variables, gp)
    bounded, bound = (problem, None) if gp else bound_linear_part(problem)
    reduced = _reduce_to_cone_program(bounded, gp)
    program = reduced.program
    size = program.x.size
    unknowns = size + program.constr_size
    check_size(unknowns, reduced.cones)

    declared = [_describe(parameter) for parameter in parameters]
    leaves = [(parameter.id, parameter) for parameter in parameters]
    for position, parameter in enumerate(parameters):
        for key in reduced.logarithms.get(parameter.id, ()):
            declared.append(DeclaredParameter(parameter.name(), parameter.shape, 0, 0, logarithm_of=position))
            leaves.append((key, parameter))
    terms = _condition_terms(program, size, unknowns)
    keys, places = np.unique(terms.rows * (unknowns + 1) + terms.columns, return_inverse=True)
    table = sparse.csr_array((terms.coefficients, (places, terms.sources)), (len(keys), program.total_param_size + 1))
    table = (table @ _parameter_map(reduced, leaves)).tocoo()
    rows, columns = np.divmod(keys[table.row], unknowns + 1)

    primal = _primal_places(reduced)
    outputs = [
        (_dense(primal[each.id], each.shape), None) if each.id in primal else _dual_places(reduced, problem, each)
        for each in variables
    ]
    form = ConeForm(
        rows=rows,
        columns=columns,
        sources=table.col.astype(np.int64),
        coefficients=table.data,
        size=size,
        unknowns=unknowns,
        cones=reduced.cones,
        outputs=[places for places, _ in outputs],
        parameters=declared,
        output_scales=[scales for _, scales in outputs],
        logarithmic_outputs=[position for position, each in enumerate(variables) if each.id in reduced.logarithms],
    )
    return form if bound is None else restore_linear_part(form, int(np.ravel(primal[bound.id])[0]) - 1)


def _check_problem(problem: Any, parameters: Sequence[Any], variables: Sequence[Any], gp: bool) -> None:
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
    duals = [dual for constraint in problem.constraints for dual in constraint.dual_variables]
    if not variables or not set(ids(variables)) <= set(ids([*problem.variables(), *duals])):
        raise InputError(
            f"variables must list some of {problem.variables()} and of the constraints' dual_variables, "
            f"but is {list(variables)}."
        )
    if problem.is_mixed_integer() or any(leaf.is_complex() for leaf in (*parameters, *problem.variables())):
        raise InputError(_NOT_CONTINUOUS)
    if gp and not problem.is_dgp():
        raise InputError("The problem is not DGP, so it is no geometric program. Are its variables declared pos=True?")
    if not gp and not problem.is_dcp():
        advice = "It is DGP, so pass gp=True" if problem.is_dgp() else "Write it as a DeclarativeNode"
        raise InputError(f"The problem is not DCP, so cvxpy cannot show it to be convex. {advice}.")


def _reduce_to_cone_program(problem: Any, gp: bool) -> _Reduced:
    import cvxpy
    from cvxpy.reductions.solvers.conic_solvers.clarabel_conif import CLARABEL

    class ClarabelLayout(CLARABEL):  # type: ignore[misc]
        """Clarabel's layout, but cvxpy must state a power cone of many dimensions by several of three."""

        SUPPORTED_CONSTRAINTS = [kind for kind in CLARABEL.SUPPORTED_CONSTRAINTS if kind is not cvxpy.PowConeND]  # noqa: RUF012

        def name(self) -> str:
            return "KARUSH"

    # A copy, because cvxpy keeps what it compiles on the problem.
    copy = cvxpy.Problem(problem.objective, problem.constraints)
    try:
        data, chain, inverse_data = copy.get_problem_data(ClarabelLayout(), gp=gp, enforce_dpp=True, solver_opts={})
    except cvxpy.error.DPPError as error:
        raise InputError(
            "The problem is not DPP: its data must be affine in the parameters. Compute a product or another function "
            "of parameters outside the node, and pass the result as a parameter of its own."
        ) from error
    program = data["param_prob"]
    # A constraint such as FiniteSet brings its integer variables only when it is reduced.
    if program.is_mixed_integer():
        raise InputError(_NOT_CONTINUOUS)
    sizes = data["dims"]
    cones = ConeSizes(sizes.zero, sizes.nonneg, sizes.soc, sizes.psd, sizes.exp, np.array(sizes.p3d).tolist())
    linear_reductions = []
    logarithms = {}
    for reduction in chain.reductions:
        if isinstance(reduction, cvxpy.reductions.Dgp2Dcp):
            logarithms = reduction.param_id_map | reduction.var_id_map
        else:
            linear_reductions.append(reduction)
    return _Reduced(program, cones, chain, inverse_data, linear_reductions, logarithms)


def _condition_terms(program: Any, size: int, unknowns: int) -> _Terms:
    slopes = sparse.coo_array(sparse.csr_array(program.q)[:size])
    # cvxpy stores the table [-A, b] by columns.
    table = sparse.coo_array(program.A)
    column, row = np.divmod(table.row.astype(np.int64), max(unknowns - size, 1))
    in_matrix = column < size
    parts = [
        _Terms(slopes.row.astype(np.int64), np.full(slopes.nnz, unknowns), slopes.col, slopes.data),  # c
        _Terms(size + row, np.where(in_matrix, column, unknowns), table.col, table.data),  # b - A x
        _Terms(column[in_matrix], size + row[in_matrix], table.col[in_matrix], -table.data[in_matrix]),  # Aᵀy
    ]
    if program.P is not None:
        hessian = sparse.coo_array(program.P)
        first, second = np.divmod(hessian.row.astype(np.int64), size)
        parts.append(_Terms(first, second, hessian.col, hessian.data / 2))
        parts.append(_Terms(second, first, hessian.col, hessian.data / 2))
    return _Terms(*map(np.concatenate, zip(*parts, strict=True)))


def _parameter_map(reduced: _Reduced, leaves: Sequence[tuple[int, Any]]) -> sparse.csr_array:
    """A matrix from (parameters, 1) to cvxpy's vector, found by passing each entry's own index through the reductions.

    cvxpy keeps one triangle of a symmetric parameter. Half of each weight goes to the mirror image, so both count.
    """
    program = reduced.program
    indices = {}
    mirrored = {}
    total = 0
    for key, parameter in leaves:
        own = total + np.arange(parameter.size, dtype=float).reshape(parameter.shape)
        indices[key] = own
        mirrored[key] = own.mT if parameter.ndim > 1 and parameter.is_symmetric() else own
        total += parameter.size
    rows = []
    columns = []
    for moved in (indices, mirrored):
        for reduction in reduced.linear_reductions:
            moved = reduction.param_forward(moved)
        for key in moved.keys() & program.param_id_to_col.keys():
            entries = np.ravel(moved[key], order="F")
            rows.append(program.param_id_to_col[key] + np.arange(len(entries)))
            columns.append(entries)
        rows.append(np.array([program.total_param_size]))
        columns.append(np.array([total]))
    places = np.concatenate(rows), np.concatenate(columns).astype(int)
    return sparse.csr_array((np.full(len(places[0]), 0.5), places), (program.total_param_size + 1, total + 1))


def _primal_places(reduced: _Reduced) -> dict[int, Any]:
    """By id, where each variable's entries stand in (0, z), found by passing those places back through the chain."""
    places: dict[int, Any] = reduced.program.split_solution(np.arange(1.0, reduced.program.x.size + 1))
    for reduction in reversed(reduced.linear_reductions):
        places = reduction.var_forward(places)
    return places | {key: places[logarithm] for key, (logarithm,) in reduced.logarithms.items() if logarithm in places}


def _dual_places(reduced: _Reduced, problem: Any, dual: Any) -> tuple[Array, Array]:
    """Where a dual variable's entries stand in (0, z), and their scales, found by having cvxpy read made-up answers."""
    size = reduced.program.x.size
    (constraint, position), *_ = [
        (constraint, position)
        for constraint in problem.constraints
        for position, each in enumerate(constraint.dual_variables)
        if each is dual
    ]

    def read(y: Array) -> Array:
        answer = SimpleNamespace(x=np.zeros(size), z=y, status="Solved", solve_time=0, iterations=0, obj_val=0.0)
        values = reduced.chain.invert(answer, reduced.inverse_data).dual_vars
        copy = constraint.copy()  # The user's own keeps its value.
        if constraint.id in values:
            copy.save_dual_value(values[constraint.id])
        value = copy.dual_variables[position].value
        return np.full(dual.shape, np.nan) if value is None else np.reshape(value, dual.shape)

    numbers = size + np.arange(1.0, reduced.cones.rows + 1)
    scales = read(np.ones_like(numbers))
    places = np.round(read(numbers) / np.where(scales == 0, 1, scales))
    if not np.allclose(read(np.cos(numbers)), scales * np.cos(places), rtol=0, atol=_ROUNDING):
        raise InputError(f"Convex cannot return the dual variables of {constraint}, which cvxpy rewrites.")
    return np.asarray(places, np.int64), scales


def _dense(places: Any, shape: tuple[int, ...]) -> Array:
    return np.reshape(places.toarray() if sparse.issparse(places) else places, shape).astype(np.int64)


def _describe(parameter: Any) -> DeclaredParameter:
    declared = parameter.attributes
    sign = _declared_sign(parameter.is_nonneg(), parameter.is_nonpos())
    definiteness = _declared_sign(declared["PSD"], declared["NSD"])
    zeros = None
    if declared["diag"]:
        zeros = np.broadcast_to(~np.eye(parameter.shape[-1], dtype=bool), parameter.shape).copy()
    elif parameter.sparse_idx is not None:
        zeros = np.ones(parameter.shape, bool)
        zeros[parameter.sparse_idx] = False
    return DeclaredParameter(parameter.name(), parameter.shape, sign, definiteness, zeros)


def _declared_sign(is_positive: bool, is_negative: bool) -> int:
    if is_positive:
        return 1
    return -1 if is_negative else 0
