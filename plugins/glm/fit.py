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
from karush.plugins.glm.continuous import is_least_squares
from karush.plugins.glm.counts import NegativeBinomial
from karush.plugins.glm.design import Design
from karush.plugins.glm.family import Dispersed, Family, resolve_family
from karush.plugins.glm.irls import IRLS, Solution
from karush.plugins.glm.links import Link
from karush.plugins.glm.result import GLMResult, features
from karush.toolkit.data import inputs
from karush.toolkit.data.lazy import is_lazy
from karush.toolkit.data.spool import viewed
from karush.toolkit.data.streams import spool

_MAX_ROUNDS = 200
_EDGE = 1e-5
"""As a share of the linear predictor's range."""


def fit(
    x: Any,
    y: Any = None,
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

    `x` may be memory-mapped or sparse. It may also be a stream of batches (x, y), such as a torch `DataLoader`.
    `weights` are frequencies. `ridge` adds ridge |coefficients|² to the deviance. Columns that are collinear, or
    that separate the labels, get finite coefficients, and are named in a warning and in the result.
    """
    check_positive("ridge", ridge, or_zero=True)
    family = resolve_family(family, link).on_host()
    x, y, offset, weights = spool(x=x, y=y, offset=offset, weights=weights).values()
    names = (inputs.names_of(x) or None) if names is None else tuple(names)
    x = features(x, None, finite=False)
    x = ops.to_numpy(x) if ops.is_tensor(x) else x
    design = _design(x, y, family, offset, weights, intercept, names)
    try:
        with design.threads(family.outputs or 1):
            family, solution = _solve(design, family, ridge)
    except SolveError:
        # A cell that is not finite spoils every sum, so only a failure needs this pass over x.
        inputs.check_finite("x", viewed(x), names)
        raise
    _refuse_edge(design, family, solution.eta)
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
        log_likelihood=_log_likelihood(reported, design, solution),
        deviance=float(solution.deviance),
        steps=solution.steps,
        collinear=_columns(solution.flat > 1e-4, design),
        separating=_columns(solution.runaway > 0.05, design),
    )
    for note in result.notes:
        warnings.warn(note, stacklevel=2)
    return result


def _design(x: Any, y: Any, family: GLM, offset: Any, weights: Any, intercept: bool, names: inputs.Names) -> Design:
    count, width = x.shape
    if names is not None and len(names) != width:
        raise InputError(f"names must have {width} entries, but has {len(names)}.")
    if not count or not (width or intercept):
        raise InputError(f"There is nothing to fit: x has the shape {x.shape}.")
    if y is None:
        raise InputError("The fit needs labels: y, or batches of (x, y).")
    weights = np.broadcast_to(1.0, count) if weights is None else np.asarray(inputs.row_weights(weights, count))
    used = slice(None) if weights.min() > 0 else np.flatnonzero(weights)
    y = np.asarray(inputs.host(inputs.per_row("y", y, count, family.label_columns)))
    family.prepare(y[used])
    inputs.labels(y, count, family, counted=None if isinstance(used, slice) else weights > 0)
    offset = inputs.row_offset(offset, y, family)
    none = np.broadcast_to(0.0, (count, 1) if family.outputs else count)
    offset = none if offset is None else np.asarray(inputs.host(offset))
    if not isinstance(used, slice):
        inputs.check_finite("x", viewed(x), names)
        x = x[viewed(used) if is_lazy(x) else used]
    centre = _centre(x) if intercept and not hasattr(x, "nnz") else np.zeros(width)
    return Design(x, y[used], weights[used], offset[used], centre, intercept)


def _centre(x: Any) -> Array:
    """A typical value of each column that lies far from 0 for its spread. A constant one becomes exactly zero."""
    some = np.sort(x[:: len(x) // 256 + 1].astype(float), 0)
    median = some[len(some) // 2]
    with np.errstate(all="ignore"):
        return np.where(np.abs(median) > 4 * some.std(0), median, 0.0)


def _solve(design: Design, family: GLM, ridge: float) -> tuple[GLM, Solution]:
    """Coefficients and the family's own parameters in turn, unless those only scale the deviance."""
    if _only_scales(family) or not family.parameters():
        return family, IRLS(design, family, ridge).solve()
    eta = np.zeros_like(rough := generic.start(family, design.y)) + (rough - design.offset).mean(0) + design.offset
    warm = None
    for rounds in range(_MAX_ROUNDS):
        family = family.on_host(generic.fit_parameters(family, eta, design.y, design.weights, near=rounds > 0))
        solution = IRLS(design, family, ridge).solve(warm)
        change = np.abs(solution.eta - eta).max() / (rough.std() or 1.0)
        if change < 1e-7 or (solution.runaway.any() and rounds > 2):
            return family, solution
        eta, warm = solution.eta, None if solution.runaway.any() else solution.coefficients
    raise SolveError(f"The parameters of the {type(family).__name__} family did not settle.")


def _refuse_edge(design: Design, family: GLM, eta: Array) -> None:
    """Where a link lets a mean reach 0 or 1, the information is infinite there, and Newton's steps stop short."""
    if family.outputs or not isinstance(family, Family):
        return
    ends, spread = [eta.argmin(), eta.argmax()], float(np.ptp(eta))
    beyond, y = eta[ends] + _EDGE * spread * np.array([-1, 1]), design.y[ends]
    with np.errstate(all="ignore"):
        is_edge = (family.working(beyond, y)[1] * spread**2 > 1e20) & (family.unit_deviance(beyond, y) < 1e-20)
        is_edge &= family.unit_variance(beyond, family.unit_mean(beyond)) < 1e-20
    if is_edge.any():
        raise SolveError(
            f"The best fit puts some means on the edge of what the {type(family).__name__} family allows, where it "
            f"has no standard errors. Use its default link in place of {type(family.link).__name__}."
        )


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
    # By convention, least squares reports its maximum over the variance too.
    if is_least_squares(family):
        dispersion = max(solution.deviance, 0.0) / (rows - solution.rank)
        return family.with_dispersion(dispersion), family.with_dispersion(solution.deviance / rows), dispersion
    unit = family.with_dispersion(1.0)
    pearson = _total(lambda eta, y: (y - unit.mean(eta)) ** 2 / unit.variance(eta), design, solution)
    fitted = family.with_dispersion(dispersion := pearson / (rows - solution.rank))
    return fitted, fitted, dispersion


def _log_likelihood(family: GLM, design: Design, solution: Solution) -> float:
    if type(family).log_likelihood is not Family.log_likelihood or not isinstance(family, Family):
        return _total(family.log_likelihood, design, solution)
    saturated = _total(lambda _, y: family.saturated(y), design, solution)
    return saturated - float(solution.deviance / 2 / family.scale(np.zeros(())))


def _total(term: Any, design: Design, solution: Solution) -> float:
    return float(design.total(lambda rows: (design.weights[rows] * term(solution.eta[rows], design.y[rows])).sum()))


def _uncentred(design: Design, solution: Solution, outputs: int) -> tuple[Array, Array]:
    """The coefficients of the user's own columns, with a column for each output, and their covariance."""
    coefficients, width = solution.coefficients.reshape(outputs, -1).T.copy(), design.width
    covariance = solution.covariance.reshape(outputs, width, outputs, width).copy()
    if design.intercept:
        for intercept_first in (coefficients, np.moveaxis(covariance, 1, 0), np.moveaxis(covariance, 3, 0)):
            intercept_first[0] -= np.tensordot(design.centre, intercept_first[1:], 1)
    return coefficients, covariance.reshape(outputs * width, -1)


def _columns(involved: Array, design: Design) -> tuple[int, ...]:
    """The positions in x of the coefficients involved, or -1 if only the intercept is."""
    places = np.flatnonzero(involved.reshape(-1, design.width).any(0)) - design.intercept
    return tuple((places[places >= 0] if len(places) > 1 else places).tolist())
