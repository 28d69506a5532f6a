"""A fitted plain GLM: its estimates, predictions, intervals and summary table."""

from typing import Any, Self

import attrs
import numpy as np
from scipy import special

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_choice
from karush.core.glm import GLM
from karush.core.storage import Record, Saveable
from karush.plugins.glm.checks import as_design_matrix, check_mean_labels, check_variance_weights
from karush.plugins.glm.family import Dispersed, Family
from karush.plugins.glm.frames import FrameTerms, read_frame
from karush.plugins.glm.residuals import RESIDUAL_KINDS, compute_residuals
from karush.toolkit.data import (
    as_numbers,
    as_row_values,
    check_aligned,
    check_labels,
    check_offset,
    column_label,
    is_frame,
    is_sparse,
    map_in_blocks,
    to_float64,
)
from karush.toolkit.families import prediction_interval

_SUMMARY_HEADINGS = ("estimate", "std. error", "z", "P>|z|", "2.5%", "97.5%")
_UPPER_QUANTILE = 0.975


@attrs.frozen(eq=False, kw_only=True, repr=False)
class GLMResult(Saveable):
    """What `glm.fit` returns. It needs no framework.

    Its methods take x of the shape (n, features), and an `offset` exactly if the fit had one. Given tensors, they
    return differentiable ones. After a fit with variance weights, they describe a row whose variance weight is 1.

    Attributes:
        family: The family, with its fitted dispersion.
        names: Those of the `coefficients`, such as "age" and "fuel[diesel]", if x had any.
        estimates: The intercept, if there is one, and then the coefficients. For classes it has a column for each
            class after the first.
        covariance: That of the estimates, which it takes one column after another.
        covariance_kind: "model", "robust" or "clustered".
        rows: The total of the weights and counts.
        rank: The number of estimates that the rows determine, and that no requirement or lasso holds fixed.
        degrees_of_freedom: What `aic` counts: the rank, less what a ridge penalty takes away, and any parameters of
            the family on which the estimates depend.
        requirements: Those of `subject_to`.
        active: The requirements that hold the estimates back.
        terms: How a frame with categories becomes the columns that have coefficients.
        steps: The Newton steps on all rows.
        collinear: The positions in x of the columns that are collinear, with -1 for the intercept alone.
        separating: Likewise, those that separate the labels.

    Example:
        >>> from karush import glm
        >>> result = glm.fit([[0], [1], [2], [3]], [1.0, 2.9, 5.1, 7.0])
        >>> result.coefficients.round(2).tolist(), result.standard_errors.round(2).tolist()
        ([2.02], [0.04])
    """

    family: GLM
    names: tuple[str, ...] | None
    estimates: Array
    covariance: Array
    has_intercept: bool
    has_offset: bool
    ridge: float
    rows: float
    rank: int
    log_likelihood: float
    deviance: float
    steps: int
    collinear: tuple[int, ...]
    separating: tuple[int, ...]
    # A file of format version 1 has none of the rest.
    covariance_kind: str = "model"
    has_signed_weights: bool = False
    penalty: float = 0.0
    l1_ratio: float = 1.0
    degrees_of_freedom: float = attrs.field(default=attrs.Factory(lambda self: self.rank, takes_self=True))
    requirements: tuple[str, ...] = ()
    active: tuple[str, ...] = ()
    terms: FrameTerms | None = None

    @property
    def coefficients(self) -> Array:
        """The estimates without the intercept: (features,), or (features, classes - 1)."""
        return self.estimates[1:] if self.has_intercept else self.estimates

    @property
    def standard_errors(self) -> Array:
        """Those of the `coefficients`. One that a requirement or the lasso holds fixed has 0."""
        return self._errors[1:] if self.has_intercept else self._errors

    @property
    def intercept(self) -> Any:
        return self.estimates[0] if self.has_intercept else 0.0

    @property
    def intercept_standard_error(self) -> Any:
        return self._errors[0] if self.has_intercept else 0.0

    @property
    def dispersion(self) -> float:
        """The fixed or fitted dispersion, or 1 for a family that has none."""
        return float(self.family.current_dispersion(np.zeros(()))) if isinstance(self.family, Dispersed) else 1.0

    @property
    def aic(self) -> float:
        """2 · degrees_of_freedom - 2 · log_likelihood. It is NaN with signed weights, which give no likelihood."""
        return np.nan if self.has_signed_weights else 2 * (self.degrees_of_freedom - self.log_likelihood)

    @property
    def reference_levels(self) -> dict[str, str]:
        """For each column of categories, the level that its coefficients are relative to."""
        return {} if self.terms is None else self.terms.reference_levels

    @property
    def notes(self) -> list[str]:
        """What a reader of the coefficients must know."""
        notes = []
        if self.collinear:
            columns = self._list_columns(self.collinear)
            notes.append(f"Collinear: {columns}. Their coefficients are one choice among many. Drop one, or set ridge.")
        if self.separating:
            columns = self._list_columns(self.separating)
            notes.append(f"The labels are separated by {columns}, so no finite coefficients are best. Set ridge.")
        return notes

    def linear_predictor(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        """intercept + x @ coefficients + offset: (n,), or (n, classes - 1)."""
        if self.terms is not None:
            if not is_frame(x):
                raise InputError("The model was fitted on a data frame with categories, so x must be one too.")
            product = self.terms.matrix(read_frame(x).table).dot(self.coefficients)
            return self._add_constants(product, offset)
        x = as_design_matrix(x, len(self.coefficients), self.names)
        if is_sparse(x):
            product = x.dot(self.coefficients)
            like = as_numbers("x", x.data[:0])
        else:
            product = map_in_blocks(self._product, x)[0]
            like = x[:0]
        return ops.asarray(self._add_constants(product, offset), like)

    def predict(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        """The mean of y: (n,), or for classes their probabilities, (n, classes)."""
        return self.family.mean(self.linear_predictor(x, offset=offset))

    def variance(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        """The variance of y, in the shape of `predict`."""
        return self.family.variance(self.linear_predictor(x, offset=offset))

    def interval(self, x: Tensor, level: float = 0.95, *, offset: Tensor = None) -> tuple[Array, Array]:
        """The ends of the central prediction interval for each row, taking the coefficients as known."""
        return prediction_interval(self.family, to_float64(self.linear_predictor(x, offset=offset)), level)

    def label_log_prob(self, x: Tensor, y: Tensor, *, offset: Tensor = None) -> Tensor:
        """log p(y | x) for each row."""
        eta = self.linear_predictor(x, offset=offset)
        return self.family.log_likelihood(eta, ops.asarray(check_labels(y, eta.shape[0], self.family), eta))

    def residuals(
        self, x: Tensor, y: Tensor, kind: str = "deviance", *, offset: Tensor = None, variance_weights: Tensor = None
    ) -> Array:
        """The residual of each row, (n,). The result keeps no training rows, so pass them again.

        Args:
            x: The rows.
            y: Their labels.
            kind: "response" is y - mean. "pearson" divides that by the standard deviation at a dispersion of 1.
                "deviance" is the root of the row's deviance, with the sign of y - mean.
            offset: As for `predict`.
            variance_weights: As for the fit.

        Example:
            >>> from karush import glm
            >>> glm.fit([0, 0, 1], [2, 6, 5], "poisson").residuals([0, 0], [2, 6], "pearson").round(6).tolist()
            [-1.0, 1.0]
        """
        check_choice("kind of residual", kind, RESIDUAL_KINDS)
        check_aligned(x=x, y=y, offset=offset, variance_weights=variance_weights)
        eta = np.asarray(to_float64(self.linear_predictor(x, offset=offset)))
        labels = np.asarray(to_float64(as_row_values("y", y, len(eta), self.family.label_columns)))
        weights = np.ones(len(eta)) if variance_weights is None else check_variance_weights(variance_weights, len(eta))
        if isinstance(self.family, Family):
            check_mean_labels(labels, self.family, np.ones(len(eta), bool))
        else:
            check_labels(labels, len(eta), self.family)
        return compute_residuals(kind, self.family, eta, labels, weights)

    def sample(self, x: Tensor, *, offset: Tensor = None, seed: int | None = None) -> Array:
        """A label for each row."""
        return self.family.sample(to_float64(self.linear_predictor(x, offset=offset)), np.random.default_rng(seed))

    def summary(self) -> str:
        """A table of the estimates, with Wald tests and 95% intervals."""
        heading = f"{self.family.summary_title}, {self.rows:g} rows"
        if self.ridge:
            heading += f", ridge {self.ridge:g}"
        if self.penalty:
            heading += f", penalty {self.penalty:g} with l1_ratio {self.l1_ratio:g}"
        if self.covariance_kind != "model":
            heading += f", {self.covariance_kind} errors"
        facts = (
            f"log-likelihood {self.log_likelihood:.6g}, deviance {self.deviance:.6g}, dispersion {self.dispersion:.4g}"
        )
        if not self.has_signed_weights:
            facts += f", AIC {self.aic:.6g}"
        terms = self._term_names()
        width = max(map(len, terms))
        headings = "".join(f"{name:>12}" for name in _SUMMARY_HEADINGS)
        lines = [
            f"{term:<{width}}" + "".join(f"{cell:12.4g}" for cell in row)
            for term, row in zip(terms, self._table(), strict=True)
        ]
        return "\n".join([heading, facts, " " * width + headings, *lines, *self._footnotes(), *self.notes])

    def __repr__(self) -> str:
        return self.summary()

    def to_record(self) -> Record:
        terms = None if self.terms is None else self.terms.to_record()
        return attrs.asdict(self, recurse=False) | {"state": self.family.state(), "terms": terms}

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        fields = {name: value for name, value in record.items() if name != "state"}
        if fields.get("terms") is not None:
            fields["terms"] = FrameTerms.from_record(fields["terms"])
        return cls(**fields | {"family": record["family"].on_host(record["state"])})

    @property
    def _errors(self) -> Array:
        flat: Array = np.sqrt(np.abs(np.diag(self.covariance)))
        return flat.reshape(self.estimates.shape, order="F")

    def _add_constants(self, product: Tensor, offset: Tensor) -> Tensor:
        """With the intercept and the offset."""
        eta = ops.add(product, self.intercept)
        offset = check_offset(offset, eta, self.family, self.has_offset)
        return eta if offset is None else eta + ops.asarray(offset, eta)

    def _product(self, x: Tensor) -> list[Tensor]:
        return [ops.matmul(ops.astype(x, "float64"), self.coefficients)]

    def _list_columns(self, columns: tuple[int, ...]) -> str:
        return ", ".join("the intercept" if column < 0 else column_label(column, self.names) for column in columns)

    def _footnotes(self) -> list[str]:
        lines = []
        if self.reference_levels:
            levels = ", ".join(f"{column!r}: {level!r}" for column, level in self.reference_levels.items())
            lines.append(f"Reference levels: {levels}.")
        lines += [f"{'Active' if text in self.active else 'Met'}: {text!r}" for text in self.requirements]
        if self.active or (self.penalty and self.l1_ratio):
            lines.append(
                "The errors take the zeros and the active requirements as given, so the tests are only a guide."
            )
        return lines

    def _term_names(self) -> list[str]:
        columns = self.names or [f"x{column}" for column in range(len(self.coefficients))]
        terms = [name if name.isprintable() else repr(name) for name in columns]
        if self.has_intercept:
            terms.insert(0, "intercept")
        if not self.family.outputs:
            return terms
        return [f"{output}: {term}" for output in self.family.output_names for term in terms]

    def _table(self) -> Array:
        estimates = self.estimates.ravel("F")
        errors = self._errors.ravel("F")
        z = np.divide(estimates, errors, out=np.full_like(errors, np.nan), where=errors > 0)
        margin = special.ndtri(_UPPER_QUANTILE) * errors
        p_values = 2 * special.ndtr(-np.abs(z))
        return np.column_stack([estimates, errors, z, p_values, estimates - margin, estimates + margin])
