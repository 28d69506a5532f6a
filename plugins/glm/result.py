"""A fitted plain GLM."""

from typing import Any, Self

import attrs
import numpy as np
from scipy import special

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.glm import GLM
from karush.core.storage import Record, Saveable
from karush.plugins.glm import generic
from karush.plugins.glm.family import Dispersed
from karush.toolkit.data import inputs
from karush.toolkit.data.spool import viewed


def features(x: Any, width: int | None, names: inputs.Names = None, *, finite: bool = True) -> Any:
    """As `inputs.table`, but a sparse matrix stays sparse, and a file or a table of integers is converted in blocks."""
    if hasattr(x, "tocsr") and x.ndim == 2:
        inputs.table(np.broadcast_to(np.zeros((), x.dtype), x.shape)[:1], width)
        x = x.tocsr()
        if finite and not np.isfinite(x.data).all():
            inputs.check_finite("x", viewed(x), names)
        return x
    in_blocks = isinstance(x, np.ndarray) and x.ndim == 2 and (isinstance(x, np.memmap) or x.dtype.kind in "biu")
    return inputs.table(viewed(x) if in_blocks and len(x) else x, width, names, finite=finite)


@attrs.frozen(eq=False, kw_only=True, repr=False)
class GLMResult(Saveable):
    """`estimates` has the intercept, if there is one, and then the coefficients.

    For classes it has a column for each class after the first, and `covariance` runs down one column after another.
    `collinear` and `separating` hold positions in x, with -1 for the intercept alone.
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
        return self.estimates[int(self.has_intercept) :]

    @property
    def standard_errors(self) -> Array:
        return self._errors[int(self.has_intercept) :]

    @property
    def intercept(self) -> Any:
        return self.estimates[0] if self.has_intercept else 0.0

    @property
    def intercept_standard_error(self) -> Any:
        return self._errors[0] if self.has_intercept else 0.0

    @property
    def dispersion(self) -> float:
        return float(self.family.current_dispersion(np.zeros(()))) if isinstance(self.family, Dispersed) else 1.0

    @property
    def notes(self) -> list[str]:
        """What a reader of the coefficients must know."""
        causes = (
            (self.collinear, "Collinear: {}. Their coefficients are one choice among many. Drop one, or set ridge."),
            (self.separating, "The labels are separated by {}, so no finite coefficients are best. Set ridge."),
        )
        return [text.format(", ".join(map(self._label, columns))) for columns, text in causes if columns]

    def linear_predictor(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        x = features(x, len(self.coefficients), self.names)
        is_sparse = hasattr(x, "nnz")
        eta = ops.add(x.dot(self.coefficients) if is_sparse else inputs.in_blocks(self._product, x)[0], self.intercept)
        offset = inputs.row_offset(offset, eta, self.family, self.has_offset)
        like = inputs.numbers("x", x.data[:0]) if is_sparse else x[:0]
        return ops.asarray(eta if offset is None else eta + ops.asarray(offset, eta), like)

    def predict(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        """The mean of y."""
        return self.family.mean(self.linear_predictor(x, offset=offset))

    def variance(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        return self.family.variance(self.linear_predictor(x, offset=offset))

    def interval(self, x: Tensor, level: float = 0.95, *, offset: Tensor = None) -> tuple[Array, Array]:
        """The ends of the central prediction interval for each row, taking the coefficients as known."""
        return generic.interval(self.family, inputs.host(self.linear_predictor(x, offset=offset)), level)

    def label_log_prob(self, x: Tensor, y: Tensor, *, offset: Tensor = None) -> Tensor:
        eta = self.linear_predictor(x, offset=offset)
        return self.family.log_likelihood(eta, ops.asarray(inputs.labels(y, eta.shape[0], self.family), eta))

    def sample(self, x: Tensor, *, offset: Tensor = None, seed: int | None = None) -> Array:
        """A label for each row."""
        return self.family.sample(inputs.host(self.linear_predictor(x, offset=offset)), np.random.default_rng(seed))

    def summary(self) -> str:
        """A table of the estimates, with Wald tests and 95% intervals."""
        link = getattr(self.family, "link", None)
        title = f"{type(self.family).__name__} GLM" + (f", {type(link).__name__} link" if link else "")
        facts = (
            f"log-likelihood {self.log_likelihood:.6g}, deviance {self.deviance:.6g}, dispersion {self.dispersion:.4g}"
        )
        terms = self._terms()
        width = max(map(len, terms))
        headings = "".join(f"{name:>12}" for name in ("estimate", "std. error", "z", "P>|z|", "2.5%", "97.5%"))
        lines = [
            f"{term:<{width}}" + "".join(f"{cell:12.4g}" for cell in row)
            for term, row in zip(terms, self._table(), strict=True)
        ]
        heading = f"{title}, {self.rows:g} rows" + (f", ridge {self.ridge:g}" if self.ridge else "")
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
        return np.sqrt(np.abs(np.diag(self.covariance))).reshape(self.estimates.shape, order="F")  # type: ignore[no-any-return]

    def _product(self, x: Tensor) -> list[Tensor]:
        return [ops.matmul(ops.astype(x, "float64"), self.coefficients)]

    def _label(self, column: int) -> str:
        return "the intercept" if column < 0 else inputs.column_label(column, self.names)

    def _terms(self) -> list[str]:
        columns = self.names or [f"x{column}" for column in range(len(self.coefficients))]
        terms = ["intercept"] * self.has_intercept + [name if name.isprintable() else repr(name) for name in columns]
        if not self.family.outputs:
            return terms
        classes = getattr(self.family, "classes", range(-1, self.family.outputs))[1:]
        return [f"{each}: {term}" for each in classes for term in terms]

    def _table(self) -> Array:
        estimates, errors = self.estimates.ravel("F"), self._errors.ravel("F")
        z = np.divide(estimates, errors, out=np.full_like(errors, np.nan), where=errors > 0)
        margin = special.ndtri(0.975) * errors
        return np.c_[estimates, errors, z, 2 * special.ndtr(-np.abs(z)), estimates - margin, estimates + margin]  # type: ignore[no-any-return]
