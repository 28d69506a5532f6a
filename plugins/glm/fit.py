"""`glm.fit`: maximum likelihood for a generalized linear model, with no framework."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError, SolveError, check_choice, check_positive
from karush.core.glm import GLM
from karush.core.link import Link
from karush.plugins.glm.dispersion import dispersion_only_scales, estimate_dispersion
from karush.plugins.glm.estimation import Objective, estimate
from karush.plugins.glm.family import Family, resolve_family
from karush.plugins.glm.newton.design import Design
from karush.plugins.glm.newton.irls import IRLSResult
from karush.plugins.glm.requirements.binding import as_texts, bind_requirements
from karush.plugins.glm.result import GLMResult
from karush.plugins.glm.rows import GLMRows, read_rows
from karush.toolkit.data import Dataset, check_aligned, column_names, is_frame, named_columns

_STREAM_FIELDS = ("x", "y", "offset", "weights", "counts")
_MIN_NULL_LOADING = 1e-4
_MIN_SEPARATION_LOADING = 0.05
"""A column with a smaller part in a collinear or a separating direction is not named."""
_BOUNDARY_PROBE = 1e-5
"""How far beyond the fitted linear predictors to look for the end of the means, as a share of their range."""
_NEGLIGIBLE = 1e-20
"""A variance or a deviance below this is that of a mean on the edge of its range."""


def fit(
    x: Any,
    y: Any = None,
    family: str | GLM = "gaussian",
    *,
    link: str | Link | None = None,
    offset: Any = None,
    weights: Any = None,
    counts: Any = None,
    variance_weights: Any = None,
    ridge: float = 0.0,
    penalty: float = 0.0,
    l1_ratio: float = 1.0,
    covariance: str | None = None,
    clusters: Any = None,
    subject_to: str | Iterable[str] | None = None,
    groups: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
) -> GLMResult:
    """Fit link(mean of y) = intercept + x @ coefficients + offset.

    Columns that are collinear, or that separate the labels, get finite coefficients, and are named in a warning and
    in the result.

    Args:
        x: (n, features): an array, a memory map, a sparse matrix, a data frame, or a stream of batches (x, y) such as
            a torch `DataLoader`. A frame's column of categories gets a coefficient for each level but the first.
        y: The labels, (n,), or (n, 2) for successes and failures.
        family: A registered family's name, or a `GLM`.
        link: A link in place of the default one of a family that is given by name.
        offset: A known term of the linear predictor, such as the log of an exposure: (n,) or one number.
        weights: Frequency weights, (n,), which need not be whole. The standard errors count them as rows. If any is
            negative, all are the signed weights of independent rows, and the errors are robust ones.
        counts: How many identical rows each line stands for, (n,).
        variance_weights: Each label is an average over this much exposure, which divides its variance: (n,). Labels
            may then be rates or shares.
        ridge: Adds ridge · |coefficients|² to the deviance. The intercept has no penalty.
        penalty: The elastic net. It adds penalty · (l1_ratio · |b|₁ + (1 - l1_ratio) · |b|² / 2) to half the weighted
            mean deviance, for the coefficients b in their columns' own units.
        l1_ratio: From 0 to 1, which is the lasso.
        covariance: "model", or "robust" for the sandwich, which is the default with clusters or signed weights.
        clusters: A value for each row, (n,). Rows that share one need not be independent.
        subject_to: Requirements as text, such as "coefficient('age') >= 0", "increasing('band')" or
            "mean_prediction(where={'sex': 'f'}) <= 1.05 * mean_prediction(where={'sex': 'm'})".
        groups: Columns that requirements may name and that are not in x, as a dict or a data frame.
        intercept: Whether to fit one.
        names: The columns' names, by default those of a data frame.

    Raises:
        InfeasibleError: No coefficients meet the requirements. It names those that conflict.

    Example:
        >>> result = fit([[0], [0], [1], [1]], [1, 3, 5, 7], "poisson")
        >>> result.predict([[0], [1]]).round(6).tolist()
        [2.0, 6.0]
    """
    check_positive("ridge", ridge, or_zero=True)
    check_positive("penalty", penalty, or_zero=True)
    check_positive("l1_ratio", l1_ratio, or_zero=True)
    if l1_ratio > 1:
        raise InputError(f"l1_ratio may be at most 1, but got {l1_ratio!r}.")
    requirements = as_texts(subject_to)
    family = resolve_family(family, link).on_host()
    if family.is_distributional:
        raise InputError(f"glm.fit models the mean alone. Give the family {family.name!r} to a DIGLM.")
    if variance_weights is not None:
        family = _family_for_means(family)
    data = Dataset(x, y, weights=weights, counts=counts, offset=offset).read(_STREAM_FIELDS)
    side_columns = {"variance_weights": variance_weights, "clusters": clusters, "groups": groups}
    if data.is_streamed and any(column is not None for column in side_columns.values()):
        raise InputError("variance_weights, clusters and groups need x as an array or a frame, and not as a stream.")
    check_aligned(x=data.x, y=data.y, offset=data.offset, weights=data.weights, counts=data.counts, **side_columns)
    rows = read_rows(data, family, intercept, names, variance_weights, clusters)
    design = rows.design
    covariance_kind = _choose_covariance(covariance, rows)
    group_columns = _group_columns(x, groups) if requirements else {}
    constraints = bind_requirements(requirements, rows, family, group_columns)

    total_penalty = penalty * float(design.weights.sum())
    objective = Objective(ridge + total_penalty * (1 - l1_ratio), total_penalty * l1_ratio, constraints)
    with design.threads():
        solved = estimate(rows, family, objective, is_robust=covariance_kind != "model")
    _refuse_boundary(design, solved.family, solved.result.eta)
    dispersion = estimate_dispersion(rows, solved.family, solved.result)
    coefficients, unit_covariance = _undo_centring(design, solved.result)
    result = GLMResult(
        family=dispersion.family,
        names=rows.names,
        terms=rows.terms,
        estimates=coefficients if family.outputs else coefficients[:, 0],
        covariance=unit_covariance * dispersion.covariance_scale if covariance_kind == "model" else unit_covariance,
        covariance_kind=covariance_kind,
        has_intercept=intercept,
        has_offset=data.offset is not None,
        has_signed_weights=design.has_negative_weights,
        ridge=ridge,
        penalty=penalty,
        l1_ratio=l1_ratio,
        requirements=requirements,
        active=solved.result.active,
        rows=float(rows.weights.sum()),
        rank=solved.result.rank,
        degrees_of_freedom=solved.degrees_of_freedom,
        log_likelihood=dispersion.log_likelihood,
        deviance=float(solved.result.deviance),
        steps=solved.result.steps,
        collinear=_columns_involved(solved.result.null_loadings > _MIN_NULL_LOADING, design),
        separating=_columns_involved(solved.result.separation_loadings > _MIN_SEPARATION_LOADING, design),
    )
    for note in result.notes:
        warnings.warn(note, stacklevel=2)
    return result


def _family_for_means(family: GLM) -> Family:
    """The family to fit where the labels have variance weights."""
    name = type(family).__name__
    if not isinstance(family, Family):
        raise InputError(f"variance_weights need a family that derives from glm.Family, which {name} does not.")
    if family.parameters() and not dispersion_only_scales(family):
        raise InputError(
            f"The {name} family cannot fit its dispersion to averages. Give it one, or pass the totals as labels with "
            "offset=np.log(exposure)."
        )
    return family.for_means()


def _choose_covariance(covariance: str | None, rows: GLMRows) -> str:
    """`GLMResult.covariance_kind`."""
    needs_sandwich = rows.clusters is not None or rows.design.has_negative_weights
    if covariance is None:
        covariance = "robust" if needs_sandwich else "model"
    check_choice("covariance", covariance, ("model", "robust"))
    if needs_sandwich and covariance == "model":
        raise InputError('Clusters and negative weights need covariance="robust".')
    return covariance if rows.clusters is None else "clustered"


def _group_columns(x: Any, groups: Any) -> dict[str, Any]:
    """The columns by which a requirement may name a group."""
    own_names = (column_names(x) or ()) if is_frame(x) else ()
    return {name: x[name] for name in own_names} | dict(named_columns(groups))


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
