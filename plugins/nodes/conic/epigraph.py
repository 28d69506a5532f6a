"""Keeps cvxpy's compiler sparse on a large quadratic objective.

cvxpy makes a dense table of such an objective's terms against all entries of the parameters: 75 GB to denoise 100,000
points. It keeps constraints sparse. So all but the quadratic terms are moved into a constraint, rest <= bound, and
afterwards that row is put back into the cost. The cone program is the same as without the detour.
"""

from typing import Any

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.conic.canonical_form import ConeForm

MAX_DENSE_TABLE = 2**20
"""A problem with fewer entries of variables times entries of parameters is compiled as it stands."""


def bound_linear_part(problem: Any) -> tuple[Any, Any]:
    """An equivalent cvxpy problem and its new variable, or the problem itself and None."""
    import cvxpy

    variables = sum(variable.size for variable in problem.variables())
    parameters = sum(parameter.size for parameter in problem.parameters())
    cost = problem.objective.expr
    if variables * parameters <= MAX_DENSE_TABLE or not cost.has_quadratic_term():
        return problem, None
    quadratic, rest = _split(cost if isinstance(problem.objective, cvxpy.Minimize) else -cost)
    bound = cvxpy.Variable()
    return cvxpy.Problem(cvxpy.Minimize(sum(quadratic, bound)), [*problem.constraints, sum(rest) <= bound]), bound


def restore_linear_part(form: ConeForm, bound: int) -> ConeForm:
    """Remove the variable at the place `bound` in x, and its one row, whose multiplier is always 1."""
    (row,) = np.unique(form.rows[form.columns == bound])

    def renumber(places: Array) -> Array:
        return np.asarray(places - np.searchsorted([bound, row], places))

    kept = (form.rows != bound) & (form.rows != row)
    return attrs.evolve(
        form,
        rows=renumber(form.rows[kept]),
        columns=renumber(np.where(form.columns == row, form.unknowns, form.columns)[kept]),
        sources=form.sources[kept],
        coefficients=form.coefficients[kept],
        size=form.size - 1,
        unknowns=form.unknowns - 2,
        cones=attrs.evolve(form.cones, nonnegative=form.cones.nonnegative - 1),
        outputs=[np.asarray(renumber(places - 1) + 1) for places in form.outputs],
    )


def _split(cost: Any) -> tuple[list[Any], list[Any]]:
    """The summands of a scalar expression that have a quadratic term, and the others."""
    import cvxpy
    from cvxpy.atoms.affine.add_expr import AddExpression
    from cvxpy.atoms.affine.binary_operators import DivExpression, MulExpression
    from cvxpy.atoms.affine.sum import Sum
    from cvxpy.atoms.affine.unary_operators import NegExpression
    from cvxpy.atoms.elementwise.power import Power

    if cost.is_constant() or not cost.has_quadratic_term():
        return [], [cost]
    first = cost.args[0]
    if isinstance(cost, Sum) and isinstance(first, Power) and first.p.value == 2 and first.args[0].is_affine():
        return [cvxpy.sum_squares(first.args[0])], []  # This takes one row of the table, and not one for each square.
    if any(argument.size != 1 for argument in cost.args):
        return [cost], []
    if isinstance(cost, AddExpression):
        parts = [_split(summand) for summand in cost.args]
        return [term for quadratic, _ in parts for term in quadratic], [term for _, rest in parts for term in rest]
    varying = [argument for argument in cost.args if not argument.is_constant()]
    if isinstance(cost, NegExpression | MulExpression | DivExpression) and len(varying) == 1:

        def scale(term: Any) -> Any:
            return cost.copy([term if argument is varying[0] else argument for argument in cost.args])

        quadratic, rest = _split(varying[0])
        return list(map(scale, quadratic)), list(map(scale, rest))
    return [cost], []
