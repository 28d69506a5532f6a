"""A fitted plain GLM: its estimates, predictions, intervals and summary table."""

from typing import Any, Self

import attrs
import numpy as np
from scipy import special

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.glm import GLM
from karush.core.storage import Record, Saveable
from karush.plugins.glm.family import Dispersed
from karush.toolkit.data import (
    Names,
    as_lazy,
    as_matrix,
    as_numbers,
    check_finite,
    check_labels,
    check_offset,
    column_label,
    is_sparse,
    map_in_blocks,
    to_float64,
)
from karush.toolkit.families import prediction_interval

_SUMMARY_HEADINGS = ("estimate", "std. error", "z", "P>|z|", "2.5%", "97.5%")
_UPPER_QUANTILE = 0.975


def as_design_matrix(x: Any, width: int | None, names: Names = None, *, finite: bool = True) -> Any:
    """As `as_matrix`, but a sparse matrix stays sparse, and a file or a table of integers is converted in blocks."""
    if is_sparse(x) and x.ndim == 2:
        row_of_zeros = np.broadcast_to(np.zeros((), x.dtype), x.shape)[:1]
        as_matrix(row_of_zeros, width)  # Checks the width and the dtype.
        x = x.tocsr()
        if finite and not np.isfinite(x.data).all():
            check_finite("x", as_lazy(x), names)
        return x
    is_plain_matrix = isinstance(x, np.ndarray) and x.ndim == 2 and len(x) > 0 and not np.ma.isMaskedArray(x)
    if is_plain_matrix and (isinstance(x, np.memmap) or x.dtype.kind in "biu"):
        x = as_lazy(x)
    return as_matrix(x, width, names, finite=finite)


@attrs.frozen(eq=False, kw_only=True, repr=False)
class GLMResult(Saveable):
    """What `glm.fit` returns. It needs no framework.

    Its methods take x of the shape (n, features), and an `offset` exactly if the fit had one. Given tensors, they
    return differentiable ones.

    Attributes:
        family: The family, with its fitted dispersion.
        estimates: The intercept, if there is one, and then the coefficients. For classes it has a column for each
            class after the first.
        covariance: That of the estimates, which it takes one column after another.
        rows: The total weight.
        rank: The number of estimates that the rows determine.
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

    @property
    def coefficients(self) -> Array:
        """The estimates without the intercept: (features,), or (features, classes - 1)."""
        return self.estimates[1:] if self.has_intercept else self.estimates

    @property
    def standard_errors(self) -> Array:
        """Those of the `coefficients`, from the expected information."""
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
        x = as_design_matrix(x, len(self.coefficients), self.names)
        if is_sparse(x):
            product = x.dot(self.coefficients)
            like = as_numbers("x", x.data[:0])
        else:
            product = map_in_blocks(self._product, x)[0]
            like = x[:0]
        eta = ops.add(product, self.intercept)
        offset = check_offset(offset, eta, self.family, self.has_offset)
        if offset is not None:
            eta = eta + ops.asarray(offset, eta)
        return ops.asarray(eta, like)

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

    def sample(self, x: Tensor, *, offset: Tensor = None, seed: int | None = None) -> Array:
        """A label for each row."""
        return self.family.sample(to_float64(self.linear_predictor(x, offset=offset)), np.random.default_rng(seed))

    def summary(self) -> str:
        """A table of the estimates, with Wald tests and 95% intervals."""
        heading = f"{self.family.summary_title}, {self.rows:g} rows"
        if self.ridge:
            heading += f", ridge {self.ridge:g}"
        facts = (
            f"log-likelihood {self.log_likelihood:.6g}, deviance {self.deviance:.6g}, dispersion {self.dispersion:.4g}"
        )
        terms = self._terms()
        width = max(map(len, terms))
        headings = "".join(f"{name:>12}" for name in _SUMMARY_HEADINGS)
        lines = [
            f"{term:<{width}}" + "".join(f"{cell:12.4g}" for cell in row)
            for term, row in zip(terms, self._table(), strict=True)
        ]
        return "\n".join([heading, facts, " " * width + headings, *lines, *self.notes])

    def __repr__(self) -> str:
        return self.summary()

    def to_record(self) -> Record:
        return attrs.asdict(self, recurse=False) | {"state": self.family.state()}

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        fields = {name: value for name, value in record.items() if name != "state"}
        return cls(**fields | {"family": record["family"].on_host(record["state"])})

    @property
    def _errors(self) -> Array:
        flat: Array = np.sqrt(np.abs(np.diag(self.covariance)))
        return flat.reshape(self.estimates.shape, order="F")

    def _product(self, x: Tensor) -> list[Tensor]:
        return [ops.matmul(ops.astype(x, "float64"), self.coefficients)]

    def _list_columns(self, columns: tuple[int, ...]) -> str:
        return ", ".join("the intercept" if column < 0 else column_label(column, self.names) for column in columns)

    def _terms(self) -> list[str]:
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
