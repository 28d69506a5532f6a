"""Chooses the method that finds a GLM's coefficients, and runs it in turn with the fit of the family's parameters."""

from collections.abc import Callable

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InfeasibleError, SolveError
from karush.core.glm import GLM
from karush.plugins.glm.dispersion import dispersion_only_scales
from karush.plugins.glm.newton.constraints import CoefficientConstraints
from karush.plugins.glm.newton.design import Design
from karush.plugins.glm.newton.irls import IRLS, TOLERANCE, IRLSResult
from karush.plugins.glm.newton.orthogonal import MAX_CONDITION, OrthonormalBasis, is_ill_conditioned
from karush.plugins.glm.newton.proximal import ProximalIRLS
from karush.plugins.glm.rows import GLMRows
from karush.plugins.glm.sandwich import sandwich_covariance
from karush.toolkit.data import as_lazy, check_finite
from karush.toolkit.families import fit_family_parameters, initial_predictor

_MAX_ROUNDS = 200
_MAX_SEPARATED_ROUNDS = 3


@attrs.frozen(eq=False)
class Objective:
    """(deviance + ridge · |coefficients|²) / 2 + lasso · |coefficients|₁, under constraints."""

    ridge: float | Array
    """One for all columns, or one for each."""
    lasso: float
    constraints: CoefficientConstraints


@attrs.frozen(eq=False)
class GLMEstimate:
    family: GLM
    """With the parameters on which the coefficients depend."""
    result: IRLSResult
    degrees_of_freedom: float


def estimate(rows: GLMRows, family: GLM, objective: Objective, is_robust: bool) -> GLMEstimate:
    """The minimum of the objective. Its covariance is the sandwich, or else the model's own at a dispersion of 1."""
    try:
        return _estimate_in_best_basis(rows, family, objective, is_robust)
    except SolveError as error:
        # A cell that is not finite spoils every sum, so only a failure needs this pass over x.
        check_finite("x", as_lazy(rows.design.with_plain_matrix().x), rows.names)
        if rows.design.has_negative_weights and not isinstance(error, InfeasibleError):
            raise SolveError(
                "The GLM did not converge. The negative weights may outweigh the others in some part of the data, "
                "and then the likelihood has no maximum. Use more rows, fewer columns or a penalty."
            ) from error
        raise


def _estimate_in_best_basis(rows: GLMRows, family: GLM, objective: Objective, is_robust: bool) -> GLMEstimate:
    """On the design as it is or, if that is ill conditioned, on orthonormal columns."""
    try:
        found = _estimate_on(rows.design, rows, family, objective, is_robust)
        basis = None if found.result.condition <= MAX_CONDITION else _better_basis(rows.design, objective)
        if basis is None:
            return found
    except SolveError:
        basis = _better_basis(rows.design, objective)
        if basis is None:
            raise
    design = rows.design.with_plain_matrix()
    on_new_coefficients = objective.constraints.on_coefficients @ basis.to_original(design)
    constraints = attrs.evolve(objective.constraints, on_coefficients=on_new_coefficients)
    in_basis = Objective(basis.penalties(float(objective.ridge)), 0.0, constraints)
    found = _estimate_on(basis.design(design), rows, family, in_basis, is_robust)
    return attrs.evolve(found, result=basis.restore(found.result, design))


def _better_basis(design: Design, objective: Objective) -> OrthonormalBasis | None:
    """None if the design needs none, or if the problem would differ in it, as a lasso would."""
    if objective.lasso or not is_ill_conditioned(design):
        return None
    basis = OrthonormalBasis.of(design.with_plain_matrix(), float(objective.ridge))
    # It leaves out the directions of exact collinearity, along which a constraint could be met.
    features, rank = basis.transform.shape
    return None if objective.constraints.owners and rank < features else basis


def _estimate_on(design: Design, rows: GLMRows, family: GLM, objective: Objective, is_robust: bool) -> GLMEstimate:
    """The estimate for a `design` that has these `rows` in any basis."""

    def solve(family: GLM, start: Array | None) -> IRLSResult:
        if objective.lasso or objective.constraints.owners:
            return ProximalIRLS(design, family, objective.ridge, objective.lasso, objective.constraints).solve(start)
        return IRLS(design, family, objective.ridge).solve(start)

    family, result = _maximise_likelihood(design, family, solve)
    penalties = design.penalties(objective.ridge)
    # This is the trace of the hat matrix.
    degrees_of_freedom = result.rank - float(penalties @ np.diag(result.covariance))
    if not dispersion_only_scales(family):
        degrees_of_freedom += sum(parameter.size for parameter in family.parameters())
    if is_robust:
        result = attrs.evolve(result, covariance=sandwich_covariance(design, rows, family, result, penalties))
    return GLMEstimate(family, result, degrees_of_freedom)


def _maximise_likelihood(
    design: Design, family: GLM, solve: Callable[[GLM, Array | None], IRLSResult]
) -> tuple[GLM, IRLSResult]:
    """Fit the coefficients and the family's own parameters in turn, unless those only scale the deviance."""
    if dispersion_only_scales(family) or not family.parameters():
        return family, solve(family, None)
    rough_eta = initial_predictor(family, design.y)
    eta_spread = rough_eta.std() or 1.0
    eta = np.zeros_like(rough_eta) + (rough_eta - design.offset).mean(0) + design.offset
    warm_start = None
    for round_number in range(_MAX_ROUNDS):
        family = family.on_host(fit_family_parameters(family, eta, design.y, design.weights, near=round_number > 0))
        solved = solve(family, warm_start)
        is_separated = solved.separation_loadings.any()
        has_settled = np.abs(solved.eta - eta).max() / eta_spread < TOLERANCE
        if has_settled or (is_separated and round_number >= _MAX_SEPARATED_ROUNDS):
            return family, solved
        eta = solved.eta
        warm_start = None if is_separated else solved.coefficients
    raise SolveError(f"The parameters of the {type(family).__name__} family did not settle.")
