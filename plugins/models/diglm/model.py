"""The DIGLM: a normalizing flow with a generalized linear model on its latent code."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Self

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import holder_of
from karush.core.errors import InputError, check_choice, check_positive
from karush.core.flow import Flow
from karush.core.glm import GLM
from karush.core.link import Link
from karush.core.model import DifferentiableModel
from karush.core.optimizer import Schedule
from karush.core.solver import Callback, History
from karush.core.storage import FilePath, Record, Saveable
from karush.plugins.flows.tabular import ParameterPlacement, SplineFlow, TableModel, check_sample_size, hold_out, train
from karush.plugins.glm.family import resolve_family
from karush.plugins.models.diglm.head import GLMHead, HeadShape, placeholder_label
from karush.plugins.models.diglm.problem import JointLikelihood, as_schedule
from karush.plugins.models.diglm.sampling import sample_given_label, sample_joint
from karush.toolkit.data import (
    Dataset,
    as_row_values,
    check_labels,
    check_offset,
    is_stream,
    is_unlabelled,
    representative_rows,
    to_float64,
)
from karush.toolkit.families import fit_family_parameters, prediction_interval
from karush.toolkit.training import distributed_fit, gather_dataset

_FIELDS = ("x", "y", "offset", "weights", "counts")
_MIN_LABELS_TO_SPLIT = 50
_MIN_LABELS_FOR_DISPERSION = 25


class DIGLM(DifferentiableModel, Saveable):
    """A deep invertible GLM: z = flow(x) is standard normal, and y follows a GLM on z.

    The loss is -mean(log p(y | x) + density_weight log p(x)). A label of NaN marks an unlabelled row, which has only
    the second term. From Nalisnick, Matsukawa, Teh, Gorur and Lakshminarayanan, "Hybrid models with deep and
    invertible features" (2019).

    Args:
        flow: Any `Flow`. One that is not a `SplineFlow` becomes the layers of one.
        family: The label's distribution: a registered name, or a `GLM`.
        link: The link function of a family that is given by name.

    Example:
        >>> import numpy as np
        >>> import karush as ks
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> model = ks.DIGLM(ks.flows.SplineFlow(2, layers=1, hidden=(8,))).fit(x, x[:, 0] > 0, steps=30)
        >>> model.predict([[2.0, 0.0], [-2.0, 0.0]]).round()
        array([1., 0.])
        >>> model.is_outlier([[0.0, 0.0], [9.0, 9.0]])
        array([False,  True])
    """

    def __init__(self, flow: Flow, family: str | GLM = "bernoulli", *, link: str | Link | None = None) -> None:
        if not isinstance(flow, Flow):
            raise InputError(f"flow must be a Flow, such as flows.SplineFlow(features=2), but got {flow!r}.")
        self.flow = flow if isinstance(flow, SplineFlow) else SplineFlow(flow.features, flow)
        if self.flow.context:
            raise InputError("A DIGLM's flow takes no context. Add the context to x, as columns.")
        self.family = resolve_family(family, link)
        self.head: GLMHead | None = None
        self.density_weight = 1 / flow.features
        """The weight that `loss` uses: the last fit's final one."""
        self.has_offset: bool | None = None
        self.history: History = {}
        self._match_head()

    def __call__(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        """The linear predictor, (n,) or (n, outputs), for rows of the shape (n, features)."""
        model, head = self.ready(x)
        x, _ = self.flow.checked(x)
        offset = check_offset(offset, x, self.family, self.has_offset)

        def predictor(table_model: TableModel, rows: Tensor, own_offset: Tensor) -> list[Tensor]:
            return [head(table_model.encode(rows), own_offset, rows)]

        return model.map_rows(predictor, x, offset)[0]

    def predict(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        """The mean of y, (n,): for Bernoulli the probability of a 1. For k classes, their probabilities, (n, k)."""
        return self.family.mean(self(x, offset=offset))

    def variance(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        """The variance of y given each row, in the shape of `predict`."""
        return self.family.variance(self(x, offset=offset))

    def interval(self, x: Tensor, level: float = 0.95, *, offset: Tensor = None) -> tuple[Array, Array]:
        """The lower and upper ends of the central prediction interval, each (n,)."""
        return prediction_interval(self.family, to_float64(self(x, offset=offset)), level)

    def latent(self, x: Tensor) -> Tensor:
        """The latent codes, with a column for each numeric column of x."""
        model, _ = self.ready(x)
        x, _ = self.flow.checked(x)
        return model.map_rows(lambda table_model, rows: [table_model.encode(rows).z], x)[0]

    def log_prob(self, x: Tensor) -> Tensor:
        """log p(x), (n,). It is a lower bound where `flow.log_prob_is_bound` says so."""
        self.ready(x)
        return self.flow.log_prob(x)

    def label_log_prob(self, x: Tensor, y: Tensor, *, offset: Tensor = None) -> Tensor:
        """log p(y | x), (n,), which is 0 for an unlabelled row."""
        _, head = self.ready(x)
        eta = self(x, offset=offset)
        return head.log_likelihood(self.family, eta, check_labels(y, eta.shape[0], self.family, unlabelled=True))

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
        x, _ = self.flow.checked(x)
        if density_weight is None:
            density_weight = self.density_weight
        if not ops.is_tensor(density_weight):
            check_positive("density_weight", density_weight, or_zero=True)
        latent = model.encode(x, None, model.noise(x, seed))
        eta = head(latent, check_offset(offset, x, self.family, self.has_offset), x)
        y = check_labels(y, x.shape[0], self.family, unlabelled=True)
        losses = -head.log_likelihood(self.family, eta, y) - ops.multiply(latent.log_prob, density_weight)
        if weights is None:
            return ops.mean(losses)
        weights = ops.asarray(as_row_values("weights", weights, x.shape[0]), losses)
        return ops.sum(weights * losses) / ops.sum(weights)

    def sample(
        self, rows: int, *, label: float | None = None, offset: Tensor = None, seed: int | None = None
    ) -> tuple[Array, Array]:
        """Draws of x, (rows, features), and y, (rows,). With a `label`, draws from p(x | y = label)."""
        check_sample_size(rows, self.flow.features)
        random = np.random.default_rng(seed)
        if label is None:
            return sample_joint(self, rows, offset, random)
        return sample_given_label(self, label, rows, offset, random)

    def is_outlier(self, x: Tensor, false_alarm_rate: float = 0.05) -> Array:
        """Which rows to abstain on. Of rows like the training data, the share `false_alarm_rate` is flagged."""
        return self.flow.is_outlier(x, false_alarm_rate)

    def calibrate(self, x: Tensor, *, weights: Tensor = None, counts: Tensor = None) -> Self:
        """Set the thresholds of `is_outlier` from rows that the model was not trained on. `fit` does this itself."""
        self.flow.calibrate(x, weights=weights, counts=counts)
        return self

    def prepare(self, x: Tensor, y: Tensor = None, *, offset: Tensor = None, seed: int = 0) -> Self:
        """Take the kinds and scales of the columns and labels from the data, before a training loop of your own."""
        given = gather_dataset(Dataset(x, y, offset=offset), _FIELDS)
        place = ParameterPlacement.of(self, given.x, seed=seed)
        self._prepare(self._check_training_rows(given), place)
        return self

    def fit(
        self,
        x: Tensor,
        y: Tensor = None,
        *,
        density_weight: float | Schedule | None = None,
        offset: Tensor = None,
        weights: Tensor = None,
        counts: Tensor = None,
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
        """Minimise the loss, and keep the snapshot that is best on held-out rows.

        A second fit goes on from the parameters that the first one left. The arguments that are not listed here are
        those of `SplineFlow.fit`.

        Args:
            x: Shape (n, features). It may be memory-mapped, or a stream of batches such as (x, y).
            y: The labels, (n,), with NaN for an unlabelled row.
            density_weight: A number, by default 1 / features, or a function of the share of steps done.
            offset: Added to the linear predictor: (n,), or one number.
            validation: The share of rows to hold out, or the rows themselves: (x, y), or a dict that may also have
                "offset", "weights" and "counts".
        """
        schedule = as_schedule(1 / self.flow.features if density_weight is None else density_weight)
        with distributed_fit(self, x, backend):
            given = gather_dataset(Dataset(x, y, offset=offset, weights=weights, counts=counts), _FIELDS)
            place = ParameterPlacement.of(self, given.x, backend, dtype, seed)
            dataset, held_out = self._split(self._check_training_rows(given).canonical(), validation)
            self._prepare(dataset, place)
            self.density_weight = float(schedule(1.0))
            self.history = train(
                JointLikelihood(self, dataset, schedule, penalty),
                held_out,
                seed=seed,
                steps=steps,
                batch_size=batch_size,
                optimizer=optimizer,
                callback=callback,
                checkpoint=checkpoint,
            )
            self._refit_family(dataset, held_out)
            if held_out is not None:
                self.calibrate(held_out.x, weights=held_out.weights, counts=held_out.counts)
            return self

    def ready(self, like: Tensor = None) -> tuple[TableModel, GLMHead]:
        """The two parts behind the public methods, with their parameters made."""
        self._match_head()
        if self.head is None:
            raise InputError("The model must see its columns and classes first. Call fit(x, y) or prepare(x, y).")
        if not self.head.is_placed:
            ParameterPlacement.of(self, like).build(self)
        return self.flow.ready(), self.head

    def extra_state(self) -> Record:
        return {
            "flow": self.flow.extra_state(),
            "family": self.family.extra_state(),
            "density_weight": self.density_weight,
            "has_offset": self.has_offset,
        }

    def load_extra_state(self, record: Record) -> None:
        place = ParameterPlacement.of(self, None) if self.is_placed else None
        if record["flow"]:
            self.flow.load_extra_state(record["flow"])
        if record["family"]:
            self.family.load_extra_state(record["family"])
        self.density_weight = record["density_weight"]
        self.has_offset = record["has_offset"]
        self._match_head()
        if place:
            place.build(self)

    def to_record(self) -> Record:
        self.ready()
        state = {name: value for name, value in self.state().items() if not name.startswith("flow.")}
        return {
            "flow": self.flow,
            "family": self.family,
            "state": state,
            "density_weight": self.density_weight,
            "has_offset": self.has_offset,
            "history": self.history,
        }

    @classmethod
    def upgrade_record(cls, record: Record, version: int) -> Record:
        """Version 1 kept the label of a training row as the placeholder."""
        placeholder = placeholder_label(record["family"], float(record["state"]["head.some_label"]))
        return {**record, "state": {**record["state"], "head.some_label": placeholder}}

    @classmethod
    def from_record(cls, record: Record, architecture: object = None) -> Self:
        model = cls(record["flow"], record["family"])
        model.density_weight = record["density_weight"]
        model.has_offset = record["has_offset"]
        model.history = record["history"]
        like = model.flow.stored_parameters()[0]
        return model.build(like, backend=holder_of(like)).load_state(record["state"])

    def _match_head(self) -> None:
        """Make a head for the flow's columns and the family's outputs, if they are known and it has none."""
        if self.flow.model is None or self.family.awaits_labels:
            return
        layout = self.flow.model.layout
        latent = len(layout.numeric)
        embedding_inputs = sum(layout.sizes) + latent if layout.sizes else 0
        shape = HeadShape(self.flow.features, latent, embedding_inputs, self.family.outputs)
        if self.head is None or self.head.shape != shape:
            self.head = GLMHead(shape)

    def _check_training_rows(self, given: Dataset) -> Dataset:
        """As `_check_labels`, once the names, the classes and the use of an offset have been taken from the rows."""
        self.flow.adopt_names(given.x)
        dataset = self._check_columns(given)
        labelled = _labelled(dataset.drop_weightless())
        if not len(labelled):
            raise InputError("No row has a label. To fit a density alone, fit the flow.")
        (labels,) = representative_rows(labelled.y)
        self.family.prepare(labels)
        self.has_offset = given.offset is not None
        dataset = self._check_labels(dataset)
        if not np.ptp(labels, axis=0).any():
            raise InputError(f"Every labelled row has the label {labels[0]}, so there is only one class or value.")
        return dataset

    def _check_columns(self, given: Dataset) -> Dataset:
        if given.y is None:
            raise InputError("A DIGLM needs labels, as y or in the batches of x. To fit a density alone, fit the flow.")
        dataset = self.flow.check_dataset(given)
        return dataset.replace(y=to_float64(as_row_values("y", dataset.y, len(dataset), self.family.label_columns)))

    def _check_labels(self, dataset: Dataset) -> Dataset:
        """The rows that have a weight, with their labels and offset checked against the family."""
        check_labels(dataset.y, len(dataset), self.family, unlabelled=True, counted=dataset.total_weights > 0)
        offset = check_offset(dataset.offset, dataset.x, self.family, self.has_offset)
        return dataset.replace(offset=offset).drop_weightless()

    def _split(self, dataset: Dataset, validation: object) -> tuple[Dataset, Dataset | None]:
        if validation is not None and not isinstance(validation, Real):
            given = gather_dataset(self._validation_dataset(validation), _FIELDS)
            return dataset, self._check_labels(self._check_columns(given))
        # Where labels are scarce and other rows are not, training gets all the labels.
        labels = _labelled(dataset).row_count
        are_scarce = labels < min(_MIN_LABELS_TO_SPLIT, dataset.row_count - labels)
        return hold_out(dataset, validation, is_unlabelled(dataset.y) if are_scarce else None)

    def _validation_dataset(self, validation: object) -> Dataset:
        if is_stream(validation):
            return Dataset(validation)
        if isinstance(validation, Mapping) and {"x", "y"} <= validation.keys():
            for name in validation:
                check_choice("option", name, _FIELDS)
            return Dataset(**validation)
        if isinstance(validation, tuple | list) and len(validation) == 2:
            if self.has_offset:
                raise InputError("The held-out rows need an offset too. Pass validation as a dict of x, y and offset.")
            return Dataset(*validation)
        raise InputError(
            f"validation must be a share, a stream, (x, y) or a dict with both, but got {type(validation)}."
        )

    def _prepare(self, dataset: Dataset, place: ParameterPlacement) -> None:
        self.flow.prepare_checked(dataset, place)
        self._match_head()
        place.build(self)
        _, head = self.ready()
        head.prepare(self.family, _labelled(dataset).sample())

    def _refit_family(self, dataset: Dataset, held_out: Dataset | None) -> None:
        """Residuals on the training rows are too small, so held-out ones set the dispersion where there are enough."""
        if not self.family.parameters():
            return
        if held_out is not None and _labelled(held_out).row_count >= _MIN_LABELS_FOR_DISPERSION:
            dataset = held_out
        rows = _labelled(dataset).sample()
        eta = self(rows.x, offset=rows.offset)
        self.family.load_state(fit_family_parameters(self.family, eta, rows.y, rows.total_weights))


def _labelled(dataset: Dataset) -> Dataset:
    return dataset.filter(~is_unlabelled(dataset.y))
