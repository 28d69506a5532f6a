"""A density model for tables."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import zip_longest
from numbers import Real
from typing import Any, Self

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.errors import InputError, check_count
from karush.core.flow import Flow
from karush.core.solver import Callback, History
from karush.core.storage import FilePath, Record, Saveable
from karush.plugins.flows.bijectors.chain import Chain
from karush.plugins.flows.bijectors.conditioner import ConditionerFactory
from karush.plugins.flows.tabular.architecture import Architecture
from karush.plugins.flows.tabular.calibration import Calibration, outliers
from karush.plugins.flows.tabular.columns import Column, Layout, declared_kinds
from karush.plugins.flows.tabular.fitting import Likelihood, Placement, train
from karush.plugins.flows.tabular.rows import Rows, canonical, counted, given, hold_out, without_copies
from karush.plugins.flows.tabular.table_model import TableModel
from karush.toolkit.data.inputs import Names, host, names_of, row_weights, table
from karush.toolkit.data.lazy import is_large, is_lazy
from karush.toolkit.data.sampling import representative
from karush.toolkit.data.spool import viewed
from karush.toolkit.training.workers import alone, distributed_fit

MAX_FEATURES = 4096


class SplineFlow(Flow, Saveable):
    """Standardises a table of shape (n, features), and maps it to a standard normal through `layers` bijectors.

    From Durkan, Bekasov, Murray and Papamakarios, "Neural spline flows" (2019). Densities are in the data's units.

    Args:
        features: The number of columns.
        layers: How many layers to make, or the flow or list of flows to use.
        bins: The bins of each spline. The default is 8, or 16 if a fit makes the parameters from 5,000 rows a column.
        hidden: The widths of each conditioner's hidden layers.
        columns: Kinds by position or name: "continuous", "rounded", "integer", "zero_inflated", "inflated",
            "binary", "categorical" or "constant". Any other is continuous, unless its training values show otherwise.
        names: The columns' names, for `columns` and for messages. A data frame brings its own.
        context: The width of the context that the density is conditional on. Give it on a scale of about 1.
        layer: The registered name of the bijector to repeat.
        linear: Whether an LU-linear layer comes before each one.
        masks: For each coupling in turn, which numeric columns it keeps. By default the columns are shuffled.
        split: How many columns each coupling keeps, or what share of them. The default is half.
        conditioner: A registered model's name, or a function of `inputs`, `outputs` and `hidden`.
    """

    def __init__(
        self,
        features: int,
        layers: int | Flow | Sequence[Flow] = 4,
        bins: int | None = None,
        hidden: Sequence[int] = (64, 64),
        *,
        columns: Mapping[Any, str] | None = None,
        names: Names = None,
        context: int = 0,
        layer: str = "spline_coupling",
        linear: bool = True,
        masks: Sequence[Sequence[bool]] | None = None,
        split: float | None = None,
        conditioner: ConditionerFactory = None,
    ) -> None:
        check_count("features", features, most=MAX_FEATURES)
        if names is not None and len(names) != features:
            raise InputError(f"names must have {features} entries, but has {len(names)}.")
        if not isinstance(hidden, list | tuple):
            raise InputError(f"hidden must be a tuple of widths, such as (64, 64), but got {hidden!r}.")
        self.features, self.columns, self.context = features, columns, context
        self.names = self._declared_names = None if names is None else tuple(names)
        self._default_bins, bins = bins is None, 8 if bins is None else bins
        chain = Chain(layers) if isinstance(layers, Sequence) else layers
        masks = None if masks is None else [list(mask) for mask in masks]
        self._architecture = Architecture(chain, bins, tuple(hidden), layer, linear, context, masks, split, conditioner)
        self.model: TableModel | None = None
        self.history: History = {}
        self.calibration: Calibration | None = None
        if set(declared_kinds(columns, features, names, lenient=True).values()) <= {"continuous"}:
            self._use(Layout([Column()] * features))

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kind of each column, as declared or as found in the training rows."""
        return tuple(column.kind for column in self.ready().layout.columns)

    @property
    def log_prob_is_bound(self) -> bool:
        """Whether `log_prob` is an estimate from below, as it is with integer or inflated columns."""
        return self.ready().layout.is_bound

    def to_latent(self, x: Tensor, context: Tensor = None) -> tuple[Tensor, Tensor]:
        """z and log |det dz/dx|. Discrete columns pass through as they are, and condition the rest."""
        z, log_det = self.ready(x).map_rows(partial(TableModel.transform, inverse=False), *self.checked(x, context))
        return z, log_det

    def from_latent(self, z: Tensor, context: Tensor = None) -> tuple[Tensor, Tensor]:
        x, log_det = self.ready(z).map_rows(partial(TableModel.transform, inverse=True), *self.checked(z, context))
        return x, log_det

    def log_prob(self, x: Tensor, context: Tensor = None) -> Tensor:
        """log p(x) for each row. See `log_prob_is_bound`."""
        x, context = self.checked(x, context)
        return self.ready(x).map_rows(lambda model, *block: [model.log_prob(*block)], x, context)[0]

    def sample(self, rows: int, *, context: Array | None = None, seed: int | None = None) -> Array:
        """New rows, in float64. `context` has one row for each, or one for all."""
        check_count("rows", rows, least=0)
        model = self.ready()
        like = np.zeros((rows, 0), ops.dtype(self.parameters()[0]))
        wanted = self._context(None if context is None else host(context), like)
        return model.sample(like if wanted is None else wanted, np.random.default_rng(seed))

    def is_outlier(self, x: Tensor, false_alarm_rate: float = 0.05, *, context: Tensor = None) -> Array:
        """Which rows have a density that only this share of held-out rows fell to. A NaN or infinite cell counts."""
        log_prob = partial(self.log_prob, context=None if context is None else host(context))
        return outliers(self.calibration, log_prob, table(x, self.features, self.names, finite=False), false_alarm_rate)

    def calibrate(self, x: Tensor, *, context: Tensor = None, weights: Tensor = None) -> Self:
        """Set the thresholds of `is_outlier` from rows that the flow was not trained on. `fit` does this itself."""
        rows = self._rows(x, context, weights)
        self.calibration = Calibration.of(self.log_prob(rows["x"], rows.get("context")), rows["weights"])
        return self

    def prepare(self, x: Array, context: Array | None = None, *, place: Placement | None = None) -> Self:
        """Take the columns' kinds, levels and scales from `x`, and then make the parameters that are missing.

        Parameters whose shapes no longer fit are made anew.
        """
        place = place or Placement.of(self, x)
        if names_of(x):
            self.adopt_names(x)
        with alone():
            rows = self._rows(**given(x=x, context=context, weights=None))
        return self.prepare_checked(rows, place)

    def prepare_checked(self, rows: Rows, place: Placement) -> Self:
        """`prepare`, for the rows of a fit, which have been checked already."""
        kinds = declared_kinds(self.columns, self.features, self.names)
        if self._default_bins and not self.backend and len(rows["x"]) >= 5000 * self.features:
            self._architecture, self.model = attrs.evolve(self._architecture, bins=16), None
        kept_as = viewed if is_large(rows["x"]) else np.asarray
        shown = representative(*(kept_as(rows[name]) for name in ("x", "context") if name in rows))
        model = self._use(Layout.describe(without_copies(shown[0]), kinds, self.names))
        place.build(self)
        model.prepare(shown[0], shown[1] if self.context else None)
        self.calibration = None
        return self

    def fit(
        self,
        x: Tensor,
        *,
        context: Tensor = None,
        weights: Tensor = None,
        penalty: float = 1.0,
        seed: int = 0,
        steps: int | None = None,
        batch_size: int | None = None,
        optimizer: object = None,
        validation: Any = None,
        callback: Callback | Sequence[Callback] | None = None,
        backend: str | Backend | None = None,
        dtype: str | None = None,
        checkpoint: FilePath | None = None,
    ) -> Self:
        """Maximise the likelihood, and keep the snapshot that is best on held-out rows.

        `x` may be memory-mapped, or a stream of batches such as (x, context).
        `validation` is the share of rows to hold out, or the rows themselves: x, or (x, context).
        `penalty` is the strength of a prior that keeps a fit on few rows smooth.
        A second fit goes on from the parameters that the first one left.
        """
        with distributed_fit(self, x, backend):
            data = given(x=x, context=context, weights=weights)
            self.adopt_names(x := data["x"])
            rows, held = canonical(self._rows(**data)), None
            if validation is None or isinstance(validation, Real):
                rows, held = hold_out(rows, validation)
            else:
                parts = validation if isinstance(validation, tuple) else (validation,)
                held = self._rows(**given(**dict(zip_longest(data, parts))))
            self.prepare_checked(rows, Placement.of(self, x, backend, dtype, seed))
            problem = Likelihood(self, self.ready(), rows, penalty)
            self.history = train(
                problem,
                held,
                seed=seed,
                steps=steps,
                batch_size=batch_size,
                optimizer=optimizer,
                callback=callback,
                checkpoint=checkpoint,
            )
            return self.calibrate(**held) if held else self

    def adopt_names(self, x: object) -> None:
        """Take the column names of a training table, unless some were given."""
        names = names_of(x)
        self.names = self._declared_names or (names if names and len(names) == self.features else None)

    def ready(self, like: Tensor = None) -> TableModel:
        """The model behind the public methods, with its parameters made."""
        if self.model is None:
            raise InputError("The flow must see its discrete columns first. Call fit(x) or prepare(x).")
        if self.backend is None:
            self.build(like, seed=0)
        return self.model

    def checked(self, x: Tensor, context: Tensor = None) -> tuple[Tensor, Tensor]:
        """`x` and its context as finite tables of the right widths."""
        x = table(x, self.features, self.names)
        return x, self._context(context, x)

    def to_record(self) -> Record:
        options = {"features": self.features, "columns": self.columns, "names": self.names}
        return {
            "options": options | attrs.asdict(self._architecture, recurse=False),
            "layout": [attrs.asdict(column) for column in self.ready().layout.columns],
            "dtype": ops.dtype(self.parameters()[0]),
            "state": self.state(),
            "history": self.history,
            "calibration": self.calibration and attrs.asdict(self.calibration),
        }

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        flow = cls(**record["options"])
        flow._use(Layout([Column(**column) for column in record["layout"]]))
        flow.history = record["history"]
        flow.calibration = record["calibration"] and Calibration(**record["calibration"])
        return flow.build(dtype=record["dtype"]).load_state(record["state"])

    def _use(self, layout: Layout) -> TableModel:
        old = self.model
        if old and (len(old.layout.numeric), old.layout.sizes) == (len(layout.numeric), layout.sizes):
            old.layout = layout
            return old
        self.model = self._architecture.model_for(layout)
        return self.model

    def _rows(self, x: Tensor, context: Tensor = None, weights: Tensor = None) -> Rows:
        x, context = self.checked(x, context)
        return counted({"x": x, "context": context, "weights": row_weights(weights, x.shape[0])})

    def _context(self, context: Tensor, x: Tensor) -> Tensor:
        if (context is None) != (self.context == 0):
            raise InputError(f"The flow has context={self.context}, but was given {'none' if self.context else 'one'}.")
        if context is None:
            return None
        if len(np.shape(context)) == 1 and self.context > 1:
            context = ops.expand_dims(context, 0)
        context = table(context, self.context, name="context")
        if context.shape[0] not in (1, None, x.shape[0]):
            raise InputError(f"context must have 1 row or {x.shape[0]}, but has {context.shape[0]}.")
        if is_lazy(context):
            return context
        return ops.broadcast_to(
            ops.asarray(context, x[:0] if is_lazy(x) else x),
            (ops.shape(x)[0] if ops.is_tensor(x) else len(x), self.context),
        )
