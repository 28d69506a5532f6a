"""`glm.fit`: maximum likelihood for a plain generalized linear model, in NumPy alone."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from karush.core import ops
from karush.core.arrays import Array
from karush.core.errors import InputError, SolveError, check_positive
from karush.core.glm import GLM
from karush.core.link import Link
from karush.plugins.glm.design import Design
from karush.plugins.glm.dispersion import dispersion_only_scales, estimate_dispersion
from karush.plugins.glm.family import Family, resolve_family
from karush.plugins.glm.irls import IRLS, TOLERANCE, IRLSResult
from karush.plugins.glm.orthogonal import MAX_CONDITION, OrthonormalBasis, is_ill_conditioned
from karush.plugins.glm.result import GLMResult, as_design_matrix
from karush.toolkit.data import (
    Dataset,
    Names,
    as_lazy,
    as_row_values,
    check_aligned,
    check_finite,
    check_labels,
    check_offset,
    column_names,
    is_sparse,
    to_float64,
)
from karush.toolkit.families import fit_family_parameters, initial_predictor

_STREAM_FIELDS = ("x", "y", "offset", "weights", "counts")
_MAX_ROUNDS = 200
_MAX_SEPARATED_ROUNDS = 3
_CENTRE_SAMPLE_ROWS = 256
_MIN_DEVIATIONS_TO_CENTRE = 4
_MIN_NULL_LOADING = 1e-4
_MIN_SEPARATION_LOADING = 0.05
"""A column with a smaller part in a collinear or a separating direction is not named."""
_BOUNDARY_PROBE = 1e-5
"""How far beyond the fitted linear predictors to look for the end of the means, as a share of their range."""
_NEGLIGIBLE = 1e-20


def fit(
    x: Any,
    y: Any = None,
    family: str | GLM = "gaussian",
    *,
    link: str | Link | None = None,
    offset: Any = None,
    weights: Any = None,
    counts: Any = None,
    ridge: float = 0.0,
    intercept: bool = True,
    names: Sequence[str] | None = None,
) -> GLMResult:
    """Fit link(mean of y) = intercept + x @ coefficients + offset.

    Columns that are collinear, or that separate the labels, get finite coefficients, and are named in a warning and
    in the result.

    Args:
        x: (n, features): an array, a memory map, a sparse matrix, a data frame of numbers, or a stream of batches
            (x, y) such as a torch `DataLoader`.
        y: The labels, (n,), or (n, 2) for successes and failures.
        family: A registered family's name, or a `GLM`.
        link: A link in place of the default one of a family that is given by name.
        offset: A known term of the linear predictor, such as the log of an exposure: (n,) or one number.
        weights: Frequency weights, (n,), which need not be whole. The standard errors count them as rows.
        counts: How many identical rows each line stands for, (n,).
        ridge: Adds ridge · |coefficients|² to the deviance. The intercept has no penalty.
        intercept: Whether to fit one.
        names: The columns' names, by default those of a data frame.

    Example:
        >>> result = fit([[0], [0], [1], [1]], [1, 3, 5, 7], "poisson")
        >>> result.predict([[0], [1]]).round(6).tolist()
        [2.0, 6.0]
    """
    check_positive("ridge", ridge, or_zero=True)
    family = resolve_family(family, link).on_host()
    data = Dataset(x, y, weights=weights, counts=counts, offset=offset).read(_STREAM_FIELDS)
    names = (column_names(data.x) or None) if names is None else tuple(names)
    design = _read_design(data, family, intercept, names)
    with design.threads():
        family, solved = _solve(design, family, ridge, names)
    _refuse_boundary(design, family, solved.eta)
    dispersion = estimate_dispersion(design, family, solved)
    coefficients, covariance = _undo_centring(design, solved)
    result = GLMResult(
        family=dispersion.family,
        names=names,
        estimates=coefficients if family.outputs else coefficients[:, 0],
        covariance=covariance * dispersion.covariance_scale,
        has_intercept=intercept,
        has_offset=data.offset is not None,
        ridge=ridge,
        rows=float(design.weights.sum()),
        rank=solved.rank,
        log_likelihood=dispersion.log_likelihood,
        deviance=float(solved.deviance),
        steps=solved.steps,
        collinear=_columns_involved(solved.null_loadings > _MIN_NULL_LOADING, design),
        separating=_columns_involved(solved.separation_loadings > _MIN_SEPARATION_LOADING, design),
    )
    for note in result.notes:
        warnings.warn(note, stacklevel=2)
    return result


def _read_design(data: Dataset, family: GLM, intercept: bool, names: Names) -> Design:
    """Check the rows, and prepare the family for their labels. The cells of x are checked only if the fit fails."""
    check_aligned(x=data.x, y=data.y, offset=data.offset, weights=data.weights, counts=data.counts)
    x = as_design_matrix(data.x, None, finite=False)
    count, width = x.shape
    if names is not None and len(names) != width:
        raise InputError(f"names must have {width} entries, but has {len(names)}.")
    if not count or not (width or intercept):
        raise InputError(f"There is nothing to fit: x has the shape {x.shape}.")
    if data.y is None:
        raise InputError("The fit needs labels: y, or batches of (x, y).")
    y = to_float64(as_row_values("y", data.y, count, family.label_columns))
    data = data.replace(x=ops.to_numpy(x) if ops.is_tensor(x) else x, y=y).check(features="as given")
    used = data.drop_weightless()
    if not len(used):
        raise InputError("At least one row needs a weight above 0.")
    labels = np.asarray(used.y)
    family.prepare(labels)
    has_weightless_rows = len(used) < count
    check_labels(y, count, family, counted=np.asarray(data.total_weights) > 0 if has_weightless_rows else None)
    if has_weightless_rows:
        check_finite("x", as_lazy(data.x), names)
    if used.offset is None:
        offset = np.broadcast_to(0.0, (len(used), 1) if family.outputs else len(used))
    else:
        offset = np.asarray(check_offset(used.offset, labels, family))
    centre = _centre(used.x) if intercept and not is_sparse(x) else np.zeros(width)
    return Design(used.x, labels, np.asarray(used.total_weights), offset, centre, intercept, family.outputs)


def _centre(x: Any) -> Array:
    """A typical value of each column that lies far from 0 for its spread. A constant one becomes exactly zero."""
    sample = np.sort(x[:: len(x) // _CENTRE_SAMPLE_ROWS + 1].astype(float), 0)
    median = sample[len(sample) // 2]
    with np.errstate(all="ignore"):
        return np.where(np.abs(median) > _MIN_DEVIATIONS_TO_CENTRE * sample.std(0), median, 0.0)


def _solve(design: Design, family: GLM, ridge: float, names: Names) -> tuple[GLM, IRLSResult]:
    """Maximise the likelihood on the design as it is or, if that is ill conditioned, on orthonormal columns."""
    try:
        fitted, solved = _maximise_likelihood(design, family, ridge)
        if solved.condition <= MAX_CONDITION or not is_ill_conditioned(design):
            return fitted, solved
    except SolveError:
        # A cell that is not finite spoils every sum, so only a failure needs this pass over x.
        check_finite("x", as_lazy(design.x), names)
        if not is_ill_conditioned(design):
            raise
    basis = OrthonormalBasis.of(design, ridge)
    fitted, solved = _maximise_likelihood(basis.design(design), family, basis.penalties(ridge))
    return fitted, basis.restore(solved, design)


def _maximise_likelihood(design: Design, family: GLM, ridge: float | Array) -> tuple[GLM, IRLSResult]:
    """Fit the coefficients and the family's own parameters in turn, unless those only scale the deviance."""
    if dispersion_only_scales(family) or not family.parameters():
        return family, IRLS(design, family, ridge).solve()
    rough_eta = initial_predictor(family, design.y)
    eta_spread = rough_eta.std() or 1.0
    eta = np.zeros_like(rough_eta) + (rough_eta - design.offset).mean(0) + design.offset
    warm_start = None
    for round_number in range(_MAX_ROUNDS):
        family = family.on_host(fit_family_parameters(family, eta, design.y, design.weights, near=round_number > 0))
        solved = IRLS(design, family, ridge).solve(warm_start)
        is_separated = solved.separation_loadings.any()
        has_settled = np.abs(solved.eta - eta).max() / eta_spread < TOLERANCE
        if has_settled or (is_separated and round_number >= _MAX_SEPARATED_ROUNDS):
            return family, solved
        eta = solved.eta
        warm_start = None if is_separated else solved.coefficients
    raise SolveError(f"The parameters of the {type(family).__name__} family did not settle.")


def _refuse_boundary(design: Design, family: GLM, eta: Array) -> None:
    """Where a link lets a mean reach 0 or 1, the information is infinite there, and Newton's steps stop short."""
    if family.outputs or not isinstance(family, Family):
        return
    extreme_rows = [eta.argmin(), eta.argmax()]
    spread = float(np.ptp(eta))
    beyond = eta[extreme_rows] + _BOUNDARY_PROBE * spread * np.array([-1, 1])
    y = design.y[extreme_rows]
    with np.errstate(all="ignore"):
        has_infinite_information = family.working(beyond, y)[1] * spread**2 > 1 / _NEGLIGIBLE
        fits_exactly = family.unit_deviance(beyond, y) < _NEGLIGIBLE
        has_no_variance = family.unit_variance(beyond, family.unit_mean(beyond)) < _NEGLIGIBLE
    if (has_infinite_information & fits_exactly & has_no_variance).any():
        raise SolveError(
            f"The best fit puts some means on the edge of what the {type(family).__name__} family allows, where it "
            f"has no standard errors. Use its default link in place of {type(family.link).__name__}."
        )


def _undo_centring(design: Design, solved: IRLSResult) -> tuple[Array, Array]:
    """The coefficients of the user's own columns, (width, outputs), and their covariance."""
    outputs = design.outputs or 1
    coefficients = solved.coefficients.reshape(outputs, -1).T.copy()
    covariance = solved.covariance.reshape(outputs, design.width, outputs, design.width).copy()
    if design.intercept:
        for intercept_first in (coefficients, np.moveaxis(covariance, 1, 0), np.moveaxis(covariance, 3, 0)):
            intercept_first[0] -= np.tensordot(design.centre, intercept_first[1:], 1)
    return coefficients, covariance.reshape(outputs * design.width, -1)


def _columns_involved(is_involved: Array, design: Design) -> tuple[int, ...]:
    """The positions in x of some coefficients, or -1 if the intercept is the only one."""
    columns = np.flatnonzero(is_involved.reshape(-1, design.width).any(0)) - design.first_feature
    if len(columns) > 1:
        columns = columns[columns >= 0]
    return tuple(columns.tolist())
