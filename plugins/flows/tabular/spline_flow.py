"""`SplineFlow`: the public methods of the density model for tables, which check their input and call a `TableModel`."""

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, Self

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import backend_for_loading
from karush.core.errors import InputError, check_count
from karush.core.flow import Flow
from karush.core.solver import Callback, History
from karush.core.storage import FilePath, Record, Saveable
from karush.plugins.flows.bijectors.base import MAX_FEATURES
from karush.plugins.flows.bijectors.chain import Chain
from karush.plugins.flows.bijectors.conditioner import ConditionerFactory
from karush.plugins.flows.tabular.architecture import Architecture
from karush.plugins.flows.tabular.calibration import Calibration, outliers
from karush.plugins.flows.tabular.checks import check_context, check_flow_rows, check_given, check_sample_size
from karush.plugins.flows.tabular.columns import ColumnSpec, declared_kinds
from karush.plugins.flows.tabular.fitting import Likelihood, ParameterPlacement, hold_out, train
from karush.plugins.flows.tabular.layout import TableLayout
from karush.plugins.flows.tabular.missing import (
    ConditionalSampler,
    Exclusions,
    fill_gaps,
    parameter_digest,
    with_rough_values,
)
from karush.plugins.flows.tabular.relations import LinearRelation
from karush.plugins.flows.tabular.table_model import TableModel
from karush.plugins.flows.tabular.version_1 import coarsen_calibration, coarsen_columns, upgrade_column
from karush.toolkit.data import Dataset, Names, as_matrix, column_names, to_float64
from karush.toolkit.training import distributed_fit, gather_dataset

_FIELDS = ("x", "context", "weights", "counts")
_TRAINING_FIELDS = (*_FIELDS, "individuals")
_ROWS_PER_COLUMN_FOR_MORE_BINS = 5000


class SplineFlow(Flow, Saveable):
    """A normalizing flow for a table of continuous, integer and categorical columns.

    p(x) = p(discrete columns) N(z; 0, I) |det dz/dx|, where z is what `layers` bijectors make of the standardised
    numeric columns, given the discrete ones. From Durkan, Bekasov, Murray and Papamakarios, "Neural spline flows"
    (2019). Densities are in the data's units.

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

    Example:
        >>> import numpy as np
        >>> from karush import flows
        >>> random = np.random.default_rng(0)
        >>> x = np.c_[random.normal(50, 10, 200), random.integers(2, size=200)]
        >>> flow = flows.SplineFlow(2, layers=1, hidden=(8,)).fit(x, steps=10)
        >>> flow.kinds, flow.log_prob(x).shape, flow.sample(5).shape
        (('continuous', 'binary'), (200,), (5, 2))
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
        self.features = features
        self.columns = columns
        self.context = context
        self.names = self._declared_names = None if names is None else tuple(names)
        self._has_default_bins = bins is None
        self._is_from_version_1 = False
        self._architecture = Architecture(
            layers=Chain(layers) if isinstance(layers, Sequence) else layers,
            bins=8 if bins is None else bins,
            hidden=tuple(hidden),
            layer=layer,
            linear=linear,
            context=context,
            masks=None if masks is None else [list(mask) for mask in masks],
            split=split,
            conditioner=conditioner,
        )
        self.model: TableModel | None = None
        self.history: History = {}
        self.calibration: Calibration | None = None
        self._sampler: ConditionalSampler | None = None
        if set(declared_kinds(columns, features, names, lenient=True).values()) <= {"continuous"}:
            self._use_layout(TableLayout([ColumnSpec()] * features))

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
        """x and log |det dx/dz|."""
        x, log_det = self.ready(z).map_rows(partial(TableModel.transform, inverse=True), *self.checked(z, context))
        return x, log_det

    def log_prob(self, x: Tensor, context: Tensor = None) -> Tensor:
        """log p(x | context), (n,), for rows of the shape (n, features). See `log_prob_is_bound`."""
        x, context = self.checked(x, context)
        return self.ready(x).map_rows(lambda model, *block: [model.log_prob(*block)], x, context)[0]

    def sample(
        self,
        rows: int,
        *,
        given: Mapping[Any, float] | None = None,
        context: Array | None = None,
        seed: int | None = None,
    ) -> Array:
        """New rows, (rows, features) in float64.

        `given` fixes some columns, by position or by name. `context` has one row for each new row, or one for all.
        """
        check_sample_size(rows, self.features)
        if given:
            known = check_given(given, self.features, self.names)
            return self._conditional_sampler().sample_given(rows, known, np.random.default_rng(seed))
        model = self.ready()
        no_context = np.zeros((rows, 0), ops.dtype(self.stored_parameters()[0]))
        context = check_context(None if context is None else to_float64(context), self.context, no_context)
        return model.sample(no_context if context is None else context, np.random.default_rng(seed))

    def sample_missing(
        self, x: Tensor, draws: int, seed: int | np.random.Generator = 0, *, excluded: Exclusions | None = None
    ) -> Array:
        """Draws of each row's NaN cells given its other cells, as completed rows of the shape (draws, n, features).

        Args:
            x: Shape (n, features).
            draws: How many times each row is completed.
            seed: With a number, all rows share their random numbers, so a row's draws depend on no other row. With a
                generator, each row has its own, as multiple imputation needs.
            excluded: By position, values that are not to be drawn.
        """
        check_count("draws", draws)
        rows = np.asarray(to_float64(as_matrix(x, self.features, self.names, finite=False)))
        check_sample_size(len(rows) * draws, self.features)
        Dataset(rows).check(features="gaps", names=self.names or ())
        return self._conditional_sampler().sample_missing(rows, draws, seed, excluded or {})

    def is_outlier(self, x: Tensor, false_alarm_rate: float = 0.05, *, context: Tensor = None) -> Array:
        """Which rows have a density that only this share of held-out rows fell to. A NaN or infinite cell counts."""
        log_prob = partial(self.log_prob, context=None if context is None else to_float64(context))
        x = as_matrix(x, self.features, self.names, finite=False)
        return outliers(self.calibration, log_prob, x, false_alarm_rate, self.model)

    def calibrate(self, x: Tensor, *, context: Tensor = None, weights: Tensor = None, counts: Tensor = None) -> Self:
        """Set the thresholds of `is_outlier` from rows that the flow was not trained on. `fit` does this itself."""
        dataset = self.check_dataset(Dataset(x, context=context, weights=weights, counts=counts).read(_FIELDS))
        self.calibration = Calibration.of(self.log_prob(dataset.x, dataset.context), dataset, self.ready())
        return self

    def prepare(self, x: Array, context: Array | None = None, *, place: ParameterPlacement | None = None) -> Self:
        """Take the columns' kinds, levels and scales from `x`, and then make the parameters that are missing.

        Parameters whose shapes do not fit these columns are made anew.
        """
        place = place or ParameterPlacement.of(self, x)
        dataset = Dataset(x, context=context).read(_FIELDS)
        if column_names(dataset.x):
            self.adopt_names(dataset.x)
        return self.prepare_checked(self.check_dataset(dataset).drop_weightless(), place)

    def fit(
        self,
        x: Tensor,
        *,
        context: Tensor = None,
        weights: Tensor = None,
        counts: Tensor = None,
        individuals: Tensor = None,
        allow_missing: bool = False,
        penalty: float = 1.0,
        seed: int = 0,
        steps: int | None = None,
        batch_size: int | None = None,
        optimizer: object = None,
        validation: object = None,
        callback: Callback | Sequence[Callback] | None = None,
        backend: str | Backend | None = None,
        dtype: str | None = None,
        checkpoint: FilePath | None = None,
    ) -> Self:
        """Maximise the likelihood, and keep the snapshot that is best on held-out rows.

        A second fit goes on from the parameters that the first one left.

        Args:
            x: Shape (n, features). It may be memory-mapped, or a stream of batches such as (x, context).
            context: Shape (n, context).
            weights: How much each row matters, (n,). Some may be negative, if the density that they add up to is not.
            counts: How many rows each line stands for, (n,).
            individuals: For panel data, whose each row is, (n,). They then count as one, and are held out together.
            allow_missing: Whether a NaN cell is a value that is missing at random. Otherwise it is an error.
            penalty: The strength of a prior that keeps a fit on few rows smooth.
            seed: Fixes the initial parameters, the batches and the noise.
            steps: By default 10 sqrt(rows), from 60 to 10,000, or fewer if the held-out loss keeps rising.
            batch_size: By default 256, or 512 from 8,192 rows.
            optimizer: A `karush.Optimizer` or the framework's own. The default is Adam with a cosine schedule.
            validation: The share of rows to hold out, or the rows themselves: x, or (x, context).
            callback: Called at each snapshot. A true result stops the fit.
            backend: The framework, if neither `x` nor the parameters settle it.
            dtype: The precision of new parameters.
            checkpoint: A file from which an interrupted fit resumes.
        """
        with distributed_fit(self, x, backend):
            rows = Dataset(x, context=context, weights=weights, counts=counts, individuals=individuals)
            given = gather_dataset(rows, _TRAINING_FIELDS)
            self.adopt_names(given.x)
            checked = self.check_dataset(given, allow_missing).drop_weightless().canonical()
            dataset, held_out = self._split(checked, validation, allow_missing)
            self.prepare_checked(dataset, ParameterPlacement.of(self, given.x, backend, dtype, seed))
            if allow_missing:
                dataset, held_out = fill_gaps(self, self.ready(), dataset, held_out, penalty=penalty, seed=seed)
            self.history = train(
                Likelihood(self, self.ready(), dataset, penalty),
                held_out,
                seed=seed,
                steps=steps,
                batch_size=batch_size,
                optimizer=optimizer,
                callback=callback,
                checkpoint=checkpoint,
            )
            if held_out is not None:
                self.calibrate(held_out.x, context=held_out.context, weights=held_out.weights, counts=held_out.counts)
            return self

    def prepare_checked(self, dataset: Dataset, place: ParameterPlacement) -> Self:
        """`prepare`, for a data set from `check_dataset`."""
        kinds = declared_kinds(self.columns, self.features, self.names)
        has_many_rows = dataset.row_count >= _ROWS_PER_COLUMN_FOR_MORE_BINS * self.features
        if self._has_default_bins and has_many_rows and not self.is_placed:
            self._use_bins(16)
        rows = dataset.replace(y=None).representative()
        distinct_rows = rows.replace(context=None, offset=None).distinct()
        model = self._use_layout(TableLayout.describe(distinct_rows, kinds, self.names))
        place.build(self)
        x, distinct_x = with_rough_values(model.layout, rows.x, distinct_rows.x)
        model.prepare(x, rows.context, distinct_rows.replace(x=distinct_x))
        self._is_from_version_1 = False
        self.calibration = None
        return self

    def check_dataset(self, dataset: Dataset, allow_missing: bool = False) -> Dataset:
        """`dataset.check()`, with this flow's columns and context in float64."""
        return check_flow_rows(dataset, self.features, self.names, self.context, allow_missing)

    def adopt_names(self, x: object) -> None:
        """Take the column names of a training table, unless some were given."""
        names = column_names(x)
        self.names = self._declared_names or (names if names and len(names) == self.features else None)

    def ready(self, like: Tensor = None) -> TableModel:
        """The model behind the public methods, with its parameters made."""
        if self.model is None:
            raise InputError("The flow must see its discrete columns first. Call fit(x) or prepare(x).")
        if not self.is_placed:
            self.build(like, seed=0)
        return self.model

    def checked(self, x: Tensor, context: Tensor = None) -> tuple[Tensor, Tensor]:
        """`x` and its context as finite tables of the right widths."""
        x = as_matrix(x, self.features, self.names)
        return x, check_context(context, self.context, x)

    def extra_state(self) -> Record:
        if self.model is None:
            return {}
        return {"names": self.names, "bins": self._architecture.bins, **self._fitted_record(self.model)}

    def load_extra_state(self, record: Record) -> None:
        place = ParameterPlacement.of(self, None) if self.is_placed else None
        self.names = record["names"]
        self._use_bins(record["bins"])
        self._load_fitted_record(record)
        if place:
            place.build(self)

    def to_record(self) -> Record:
        options = {"features": self.features, "columns": self.columns, "names": self.names}
        return {
            "options": options | attrs.asdict(self._architecture, recurse=False),
            **self._fitted_record(self.ready()),
            "dtype": ops.dtype(self.stored_parameters()[0]),
            "state": self.state(),
            "history": self.history,
        }

    @classmethod
    def upgrade_record(cls, record: Record, version: int) -> Record:
        layout = [upgrade_column(column) for column in record["layout"]]
        return {**record, "layout": layout, "relations": [], "is_from_version_1": True}

    @classmethod
    def from_record(cls, record: Record, architecture: object = None) -> Self:
        flow = cls(**record["options"])
        flow._load_fitted_record(record)
        flow.history = record["history"]
        return flow.build(backend=backend_for_loading(flow), dtype=record["dtype"]).load_state(record["state"])

    def _fitted_record(self, model: TableModel) -> Record:
        columns = coarsen_columns(model) if self._is_from_version_1 else model.layout.columns
        calibration = coarsen_calibration(self.calibration) if self._is_from_version_1 else self.calibration
        return {
            "layout": [attrs.asdict(column) for column in columns],
            "relations": [attrs.asdict(relation) for relation in model.layout.relations],
            "calibration": calibration and attrs.asdict(calibration),
        }

    def _load_fitted_record(self, record: Record) -> None:
        if len(record["layout"]) != self.features:
            raise InputError(f"The flow has {self.features} columns, but the saved one {len(record['layout'])}.")
        columns = [ColumnSpec(**column) for column in record["layout"]]
        self._use_layout(TableLayout(columns, [LinearRelation(**relation) for relation in record["relations"]]))
        self._is_from_version_1 = record.get("is_from_version_1", False)
        self.calibration = record["calibration"] and Calibration(**record["calibration"])

    def _conditional_sampler(self) -> ConditionalSampler:
        if self.context:
            raise InputError("A flow with a context cannot be given some columns. Add the context to x, as columns.")
        model = self.ready()
        if self._sampler is None or self._sampler.digest != parameter_digest(model):
            self._sampler = ConditionalSampler(model)
        return self._sampler

    def _use_bins(self, bins: int) -> None:
        if bins != self._architecture.bins:
            self._architecture = attrs.evolve(self._architecture, bins=bins)
            self.model = None

    def _use_layout(self, layout: TableLayout) -> TableModel:
        """Keep the parameters if their shapes suit the layout, and else make a new model."""
        old = self.model
        if old and len(old.layout.numeric) == len(layout.numeric) and old.layout.sizes == layout.sizes:
            old.layout = layout
            return old
        self.model = self._architecture.model_for(layout)
        return self.model

    def _split(self, dataset: Dataset, validation: object, allow_missing: bool) -> tuple[Dataset, Dataset | None]:
        if validation is None or isinstance(validation, Real):
            return hold_out(dataset, validation)
        parts = validation if isinstance(validation, tuple) else (validation,)
        if not 1 <= len(parts) <= len(_FIELDS):
            raise InputError(f"validation must be a share, x or (x, context), but has {len(parts)} parts.")
        held_out = gather_dataset(Dataset(**dict(zip(_FIELDS, parts, strict=False))), _FIELDS)
        return dataset, self.check_dataset(held_out, allow_missing).drop_weightless()
