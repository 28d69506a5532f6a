"""The DIGLM's public methods."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Self

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.errors import InputError, check_count, check_options, check_positive
from karush.core.flow import Flow
from karush.core.glm import GLM
from karush.core.module import Module
from karush.core.optimizer import Schedule
from karush.core.solver import Callback, History
from karush.core.storage import FilePath, Record, Saveable
from karush.plugins.flows.tabular.fitting import Placement, train
from karush.plugins.flows.tabular.rows import Rows, canonical, counted, given, hold_out, sampled, select
from karush.plugins.flows.tabular.spline_flow import SplineFlow
from karush.plugins.flows.tabular.table_model import TableModel
from karush.plugins.glm import generic
from karush.plugins.glm.family import resolve_family
from karush.plugins.glm.links import Link
from karush.plugins.models.diglm.head import Head
from karush.plugins.models.diglm.problem import JointLikelihood, as_schedule
from karush.plugins.models.diglm.sampling import given_label, joint
from karush.toolkit.data import inputs
from karush.toolkit.data.sampling import representative
from karush.toolkit.data.spool import positions
from karush.toolkit.data.streams import is_stream
from karush.toolkit.training.workers import distributed_fit

_MIN_LABELS_TO_SPLIT = 50


class DIGLM(Module, Saveable):
    """A deep invertible GLM: z = flow(x) is standard normal, and y follows a GLM on z.

    From Nalisnick, Matsukawa, Teh, Gorur and Lakshminarayanan, "Hybrid models with deep and invertible features"
    (2019). The loss is -mean(log p(y | x) + density_weight log p(x)). A label of NaN marks an unlabelled row,
    which has only the second term. Any `Flow` will do: one that is not a `SplineFlow` becomes the layers of one.
    """

    def __init__(self, flow: Flow, family: str | GLM = "bernoulli", *, link: str | Link | None = None) -> None:
        if not isinstance(flow, Flow):
            raise InputError(f"flow must be a Flow, such as flows.SplineFlow(features=2), but got {flow!r}.")
        self.flow = flow if isinstance(flow, SplineFlow) else SplineFlow(flow.features, flow)
        if self.flow.context:
            raise InputError("A DIGLM's flow takes no context. Add the context to x, as columns.")
        self.family = resolve_family(family, link)
        self.head: Head | None = None
        self.density_weight = 1 / flow.features
        """The weight that `loss` uses: the last fit's final one."""
        self.has_offset: bool | None = None
        self.history: History = {}
        self._match_head()

    def __call__(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        """The linear predictor."""
        model, head = self.ready(x)
        x = self.flow.checked(x)[0]
        offset = inputs.row_offset(offset, x, self.family, self.has_offset)
        return model.map_rows(lambda own, rows, known: [head(own.encode(rows), known, rows)], x, offset)[0]

    def predict(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        """The mean of y: for Bernoulli the chance of a 1, and for classes a column of chances for each."""
        return self.family.mean(self(x, offset=offset))

    def variance(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        return self.family.variance(self(x, offset=offset))

    def interval(self, x: Tensor, level: float = 0.95, *, offset: Tensor = None) -> tuple[Array, Array]:
        """The lower and upper ends of the central prediction interval for each row."""
        return generic.interval(self.family, inputs.host(self(x, offset=offset)), level)

    def latent(self, x: Tensor) -> Tensor:
        """The latent codes, with a column for each numeric column of x."""
        return self.ready(x)[0].map_rows(lambda model, rows: [model.encode(rows).z], self.flow.checked(x)[0])[0]

    def log_prob(self, x: Tensor) -> Tensor:
        """log p(x). It is a lower bound where `flow.log_prob_is_bound` says so."""
        self.ready(x)
        return self.flow.log_prob(x)

    def label_log_prob(self, x: Tensor, y: Tensor, *, offset: Tensor = None) -> Tensor:
        """log p(y | x), which is 0 for an unlabelled row."""
        eta = self(x, offset=offset)
        y = inputs.labels(y, eta.shape[0], self.family, unlabelled=True)
        return self.ready(x)[1].log_likelihood(self.family, eta, y)

    def loss(
        self,
        x: Tensor,
        y: Tensor,
        *,
        density_weight: float | None = None,
        offset: Tensor = None,
        weights: Tensor = None,
        seed: Tensor = None,
    ) -> Tensor:
        """The loss on a batch, for a training loop of your own. `seed` varies the noise that integer columns need."""
        model, head = self.ready(x)
        x = self.flow.checked(x)[0]
        density_weight = self.density_weight if density_weight is None else density_weight
        if not ops.is_tensor(density_weight):
            check_positive("density_weight", density_weight, or_zero=True)
        latent = model.encode(x, None, model.noise(x, seed))
        eta = head(latent, inputs.row_offset(offset, x, self.family, self.has_offset), x)
        y = inputs.labels(y, x.shape[0], self.family, unlabelled=True)
        losses = -head.log_likelihood(self.family, eta, y) - ops.multiply(latent.log_prob, density_weight)
        if weights is None:
            return ops.mean(losses)
        weights = ops.asarray(inputs.per_row("weights", weights, x.shape[0]), losses)
        return ops.sum(weights * losses) / ops.sum(weights)

    def sample(
        self, rows: int, *, label: float | None = None, offset: Tensor = None, seed: int | None = None
    ) -> tuple[Array, Array]:
        """Draws of (x, y). With a `label`, draws from p(x | y = label)."""
        check_count("rows", rows, least=0)
        random = np.random.default_rng(seed)
        return joint(self, rows, offset, random) if label is None else given_label(self, label, rows, offset, random)

    def is_outlier(self, x: Tensor, false_alarm_rate: float = 0.05) -> Array:
        """Which rows to abstain on. Of rows like the training data, the share `false_alarm_rate` is flagged."""
        return self.flow.is_outlier(x, false_alarm_rate)

    def calibrate(self, x: Tensor, *, weights: Tensor = None) -> Self:
        """Set the thresholds of `is_outlier` from rows that the model was not trained on. `fit` does this itself."""
        self.flow.calibrate(x, weights=weights)
        return self

    def prepare(self, x: Tensor, y: Tensor = None, *, offset: Tensor = None, seed: int = 0) -> Self:
        """Take the kinds and scales of the columns and labels from the data, before a training loop of your own."""
        data = given(x=x, y=y, offset=offset, weights=None)
        place = Placement.of(self, data["x"], seed=seed)
        self._prepare(self._training_rows(**data), place)
        return self

    def fit(
        self,
        x: Tensor,
        y: Tensor = None,
        *,
        density_weight: float | Schedule | None = None,
        offset: Tensor = None,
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
        """Minimise the loss, and keep the snapshot that is best on held-out rows.

        `x` may be memory-mapped, or a stream of batches such as (x, y).
        `density_weight` is a number, by default 1 / features, or a function of the share of steps done.
        `validation` is the share of rows to hold out, or the rows themselves: (x, y), or a dict that may also
        have "offset" and "weights". `penalty` is the strength of a prior that keeps a fit on few rows smooth.
        A second fit goes on from the parameters that the first one left.
        """
        schedule = as_schedule(1 / self.flow.features if density_weight is None else density_weight)
        with distributed_fit(self, x, backend):
            data = given(x=x, y=y, offset=offset, weights=weights)
            place = Placement.of(self, data["x"], backend, dtype, seed)
            rows, held = self._split(canonical(self._training_rows(**data)), validation)
            self._prepare(rows, place)
            self.density_weight = float(schedule(1.0))
            problem = JointLikelihood(self, rows, schedule, penalty)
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
            self._refit_family(rows, held)
            return self.calibrate(held["x"], weights=held["weights"]) if held else self

    def to_record(self) -> Record:
        self.ready()
        own = {name: value for name, value in self.state().items() if not name.startswith("flow.")}
        fitted = {name: getattr(self, name) for name in ("density_weight", "has_offset", "history")}
        return {"flow": self.flow, "family": self.family, "state": own, **fitted}

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        model = cls(record["flow"], record["family"])
        model.density_weight, model.has_offset = record["density_weight"], record["has_offset"]
        model.history = record["history"]
        return model.build(model.flow.parameters()[0]).load_state(record["state"])

    def ready(self, like: Tensor = None) -> tuple[TableModel, Head]:
        """The two parts behind the public methods, with their parameters made."""
        if self._match_head() or not (self.head and self.head.backend):
            Placement.of(self, like).build(self)
        if self.head is None:
            raise InputError("The model must see its columns and classes first. Call fit(x, y) or prepare(x, y).")
        return self.flow.ready(), self.head

    def _match_head(self) -> bool:
        """Make a head for the flow's columns and the family's outputs, if they are known and it has none."""
        if self.flow.model is None or getattr(self.family, "classes", ()) is None:
            return False
        layout = self.flow.model.layout
        shape = (
            self.flow.features,
            len(layout.numeric),
            sum(layout.sizes) + len(layout.numeric) * bool(layout.sizes),
            self.family.outputs,
        )
        stale = self.head is None or self.head.shape != shape
        self.head = Head(*shape) if stale else self.head
        return stale

    def _training_rows(self, x: Tensor, y: Tensor, offset: Tensor, weights: Tensor) -> Rows:
        if y is None:
            raise InputError("A DIGLM needs labels, as y or in the batches of x. To fit a density alone, fit the flow.")
        self.flow.adopt_names(x)
        x = self.flow.checked(x)[0]
        y = inputs.host(inputs.per_row("y", y, x.shape[0], self.family.label_columns))
        used = ~inputs.is_unlabelled(y) & (inputs.row_weights(weights, x.shape[0]) > 0)
        if not used.any():
            raise InputError("No row has a label. To fit a density alone, fit the flow.")
        known = representative(y[positions(used)])[0]
        self.family.prepare(known)
        self.has_offset = offset is not None
        rows = self._rows(x, y, offset, weights)
        if not np.ptp(known, axis=0).any():
            raise InputError(f"Every labelled row has the label {known[0]}, so there is only one class or value.")
        return rows

    def _rows(self, x: Tensor, y: Tensor, offset: Tensor = None, weights: Tensor = None) -> Rows:
        x = self.flow.checked(x)[0]
        weights = inputs.row_weights(weights, x.shape[0])
        y = inputs.labels(y, x.shape[0], self.family, unlabelled=True, counted=weights > 0)
        offset = inputs.row_offset(offset, x, self.family, self.has_offset)
        return counted({"x": x, "y": y, "offset": offset, "weights": weights})

    def _held_rows(self, x: Tensor, y: Tensor, offset: Tensor = None, weights: Tensor = None) -> Rows:
        return self._rows(**given(x=x, y=y, offset=offset, weights=weights))

    def _split(self, rows: Rows, validation: Any) -> tuple[Rows, Rows | None]:
        validation = {"x": validation, "y": None} if is_stream(validation) else validation
        if isinstance(validation, Mapping) and {"x", "y"} <= validation.keys():
            check_options(self._rows, validation)
            return rows, self._held_rows(**validation)
        if isinstance(validation, tuple | list) and len(validation) == 2:
            if self.has_offset:
                raise InputError("The held-out rows need an offset too. Pass validation as a dict of x, y and offset.")
            return rows, self._held_rows(*validation)
        if not isinstance(validation, Real | None):
            raise InputError(
                f"validation must be a share, a stream, (x, y) or a dict with both, but got {type(validation)}."
            )
        # Where labels are scarce and other rows are not, training gets all the labels.
        unlabelled = inputs.is_unlabelled(rows["y"])
        scarce = (~unlabelled).sum() < min(_MIN_LABELS_TO_SPLIT, unlabelled.sum())
        return hold_out(rows, validation, unlabelled if scarce else None)

    def _prepare(self, rows: Rows, place: Placement) -> None:
        self.flow.prepare_checked(rows, place)
        self._match_head()
        place.build(self)
        known = _labelled(rows)
        self.ready()[1].prepare(self.family, known["y"], known.get("offset"), known["weights"])

    def _refit_family(self, rows: Rows, held: Rows | None) -> None:
        """Residuals on the training rows are too small, so held-out ones set the dispersion where there are enough."""
        if self.family.parameters():
            known = _labelled(held if held and len(_labelled(held)["y"]) >= _MIN_LABELS_TO_SPLIT / 2 else rows)
            eta = self(known["x"], offset=known.get("offset"))
            self.family.load_state(generic.fit_parameters(self.family, eta, known["y"], known["weights"]))


def _labelled(rows: Rows) -> Rows:
    return sampled(select(rows, positions(~inputs.is_unlabelled(rows["y"]))))
