"""The fit of a plain GLM, in NumPy alone."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from karush.core import ops
from karush.core.arrays import Array
from karush.core.errors import InputError, SolveError, check_positive
from karush.core.glm import GLM
from karush.plugins.glm import generic
from karush.plugins.glm.continuous import Gaussian
from karush.plugins.glm.counts import NegativeBinomial
from karush.plugins.glm.design import Design
from karush.plugins.glm.family import Dispersed, resolve_family
from karush.plugins.glm.irls import IRLS, Solution
from karush.plugins.glm.links import Identity, Link
from karush.plugins.glm.result import GLMResult
from karush.plugins.models import inputs

_MOST_ROUNDS = 200


def fit(
    x: Any,
    y: Any,
    family: str | GLM = "gaussian",
    *,
    link: str | Link | None = None,
    offset: Any = None,
    weights: Any = None,
    ridge: float = 0.0,
    intercept: bool = True,
    names: Sequence[str] | None = None,
) -> GLMResult:
    """Fit link(mean of y) = intercept + x coefficients + offset, for x of the shape (n, features).

    `weights` are frequencies. `ridge` adds ridge |coefficients|² to the deviance. Columns that are collinear, or
    that separate the labels, get finite coefficients, and are named in a warning and in the result.
    """
    check_positive("ridge", ridge, or_zero=True)
    names = inputs.names_of(x) if names is None else tuple(names)
    family = resolve_family(family, link).on_host()
    design = _design(x, y, family, offset, weights, intercept, names)
    family, solution = _solve(design, family, ridge)
    rows = float(design.weights.sum())
    family, reported, dispersion = _with_dispersion(design, family, solution, rows)
    coefficients, covariance = _uncentred(design, solution, family.outputs or 1)
    result = GLMResult(
        family=family,
        names=names,
        estimates=coefficients if family.outputs else coefficients[:, 0],
        covariance=covariance * dispersion,
        has_intercept=intercept,
        has_offset=offset is not None,
        ridge=ridge,
        rows=rows,
        rank=solution.rank,
        log_likelihood=_total(reported.log_likelihood, design, solution),
        deviance=float(solution.deviance),
        steps=solution.steps,
        collinear=_columns(solution.flat > 1e-4, design),
        separating=_columns(solution.runaway > 0.05, design),
    )
    for note in result.notes:
        warnings.warn(note, stacklevel=2)
    return result


def _design(x: Any, y: Any, family: GLM, offset: Any, weights: Any, intercept: bool, names: inputs.Names) -> Design:
    x = ops.to_numpy(inputs.table(x, None, finite=False))
    if names is not None and len(names) != x.shape[1]:
        raise InputError(f"names must have {x.shape[1]} entries, but has {len(names)}.")
    if not len(x) or not (x.shape[1] or intercept):
        raise InputError(f"There is nothing to fit: x has the shape {x.shape}.")
    inputs.check_finite("x", x, names)
    weights = inputs.row_weights(weights, len(x))
    used = slice(None) if weights.all() else weights > 0
    y = inputs.host(inputs.per_row("y", y, len(x), family.label_columns))
    family.prepare(y[used])
    inputs.labels(y, len(x), family, counted=weights > 0)
    offset = inputs.row_offset(offset, y, family)
    offset = np.zeros((len(x), 1) if family.outputs else len(x)) if offset is None else inputs.host(offset)
    x = x[used]
    centre = _centre(x) if intercept else np.zeros(x.shape[1])
    return Design(x, y[used], weights[used], offset[used], centre, intercept)


def _centre(x: Array) -> Array:
    """A typical value of each column that lies far from 0 for its spread. A constant one becomes exactly zero."""
    some = np.sort(x[:: len(x) // 256 + 1].astype(float), 0)
    median = some[len(some) // 2]
    return np.where(np.abs(median) > 4 * some.std(0), median, 0.0)


def _solve(design: Design, family: GLM, ridge: float) -> tuple[GLM, Solution]:
    """Coefficients and the family's own parameters in turn, unless those only scale the deviance."""
    if _only_scales(family) or not family.parameters():
        return family, IRLS(design, family, ridge).solve()
    eta = np.zeros_like(rough := generic.start(family, design.y)) + (rough - design.offset).mean(0) + design.offset
    warm = None
    for rounds in range(_MOST_ROUNDS):
        family = family.on_host(generic.fit_parameters(family, eta, design.y, design.weights))
        solution = IRLS(design, family, ridge).solve(warm)
        change = np.abs(solution.eta - eta).max() / (rough.std() or 1.0)
        if change < 1e-7 or (solution.runaway.any() and rounds > 2):
            return family, solution
        eta, warm = solution.eta, None if solution.runaway.any() else solution.coefficients
    raise SolveError(f"The parameters of the {type(family).__name__} family did not settle.")


def _only_scales(family: GLM) -> bool:
    return isinstance(family, Dispersed) and not isinstance(family, NegativeBinomial)


def _with_dispersion(design: Design, family: GLM, solution: Solution, rows: float) -> tuple[GLM, GLM, float]:
    """The family with Pearson's dispersion, the family whose likelihood is reported, and the covariance's scale."""
    if not (isinstance(family, Dispersed) and _only_scales(family)):
        return family, family, 1.0
    if family.dispersion is not None:
        return family, family, family.dispersion
    if rows <= solution.rank:
        raise InputError(
            f"A dispersion needs more rows than the {solution.rank} coefficients, but there are {rows:g}. "
            "Weights count rows. Give the family a dispersion, or add rows."
        )
    unit = family.with_dispersion(1.0)
    pearson = _total(lambda eta, y: (y - unit.mean(eta)) ** 2 / unit.variance(eta), design, solution)
    fitted = family.with_dispersion(dispersion := pearson / (rows - solution.rank))
    # By convention, least squares reports its maximum over the variance too.
    least_squares = isinstance(family, Gaussian) and isinstance(family.link, Identity)
    return fitted, family.with_dispersion(pearson / rows) if least_squares else fitted, dispersion


def _total(term: Any, design: Design, solution: Solution) -> float:
    return float(design.total(lambda rows: design.weights[rows] @ term(solution.eta[rows], design.y[rows])))


def _uncentred(design: Design, solution: Solution, outputs: int) -> tuple[Array, Array]:
    """The coefficients of the user's own columns, with a column for each output, and their covariance."""
    shift: Array = np.eye(design.width)
    if design.intercept:
        shift[0, 1:] = -design.centre
    shift = np.kron(np.eye(outputs), shift)
    return (shift @ solution.coefficients).reshape(outputs, -1).T, shift @ solution.covariance @ shift.T


def _columns(involved: Array, design: Design) -> tuple[int, ...]:
    """The positions in x of the coefficients involved, or -1 if only the intercept is."""
    places = np.flatnonzero(involved.reshape(-1, design.width).any(0)) - design.intercept
    return tuple((places[places >= 0] if len(places) > 1 else places).tolist())
