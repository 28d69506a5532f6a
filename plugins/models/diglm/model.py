"""The DIGLM: a normalizing flow with a generalized linear model on its latent code."""

from collections.abc import Sequence
from typing import Self

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import holder_of
from karush.core.errors import InputError, check_positive
from karush.core.flow import Flow
from karush.core.glm import GLM
from karush.core.link import Link
from karush.core.model import DifferentiableModel
from karush.core.optimizer import Schedule
from karush.core.solver import Callback
from karush.core.storage import FilePath, Record
from karush.plugins.flows.tabular import ParameterPlacement, TableModel, train
from karush.plugins.models.diglm.base import DATASET_FIELDS, BaseDIGLM, labelled_rows
from karush.plugins.models.diglm.conformal import RankCalibration
from karush.plugins.models.diglm.head import GLMHead, HeadShape, placeholder_label
from karush.plugins.models.diglm.problem import JointLikelihood, as_schedule
from karush.toolkit.data import (
    Dataset,
    as_row_values,
    check_labels,
    check_offset,
)
from karush.toolkit.families import fit_family_parameters
from karush.toolkit.training import distributed_fit, gather_dataset

_MIN_LABELS_FOR_DISPERSION = 25


class DIGLM(BaseDIGLM, DifferentiableModel):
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
        super().__init__(flow, family, link=link)
        self.head: GLMHead | None = None
        self.density_weight = 1 / flow.features
        """The weight that `loss` uses: the last fit's final one."""
        self._match_head()

    def __call__(self, x: Tensor, *, offset: Tensor = None) -> Tensor:
        """The linear predictor, (n,) or (n, outputs), for rows of the shape (n, features)."""
        model, head = self.ready(x)
        x, _ = self.flow.checked(x)
        offset = check_offset(offset, x, self.family, self.has_offset)

        def predictor(table_model: TableModel, rows: Tensor, own_offset: Tensor) -> list[Tensor]:
            return [head(table_model.encode(rows), own_offset, rows)]

        return model.map_rows(predictor, x, offset)[0]

    def latent(self, x: Tensor) -> Tensor:
        """The latent codes, with a column for each numeric column of x."""
        model, _ = self.ready(x)
        x, _ = self.flow.checked(x)
        return model.map_rows(lambda table_model, rows: [table_model.encode(rows).z], x)[0]

    def log_prob(self, x: Tensor) -> Tensor:
        """log p(x), (n,). It is a lower bound where `flow.log_prob_is_bound` says so."""
        self.ready(x)
        return super().log_prob(x)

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
        self.ready()
        return super().sample(rows, label=label, offset=offset, seed=seed)

    def prepare(self, x: Tensor, y: Tensor = None, *, offset: Tensor = None, seed: int = 0) -> Self:
        """Take the kinds and scales of the columns and labels from the data, before a training loop of your own."""
        given = gather_dataset(Dataset(x, y, offset=offset), DATASET_FIELDS)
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
        individuals: Tensor = None,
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
            rows = Dataset(x, y, offset=offset, weights=weights, counts=counts, individuals=individuals)
            given = gather_dataset(rows, DATASET_FIELDS)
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
            self._calibrate_ranks(held_out)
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
            "rank_scores": self.rank_calibration and self.rank_calibration.scores,
        }

    def load_extra_state(self, record: Record) -> None:
        place = ParameterPlacement.of(self, None) if self.is_placed else None
        if record["flow"]:
            self.flow.load_extra_state(record["flow"])
        if record["family"]:
            self.family.load_extra_state(record["family"])
        self.density_weight = record["density_weight"]
        self.has_offset = record["has_offset"]
        self.rank_calibration = RankCalibration.from_scores(record["rank_scores"])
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
            "rank_scores": self.rank_calibration and self.rank_calibration.scores,
            "history": self.history,
        }

    @classmethod
    def upgrade_record(cls, record: Record, version: int) -> Record:
        """Version 1 kept the label of a training row as the placeholder, and its intervals were not conformal."""
        placeholder = placeholder_label(record["family"], float(record["state"]["head.some_label"]))
        return {**record, "state": {**record["state"], "head.some_label": placeholder}, "rank_scores": None}

    @classmethod
    def from_record(cls, record: Record, architecture: object = None) -> Self:
        model = cls(record["flow"], record["family"])
        model.density_weight = record["density_weight"]
        model.has_offset = record["has_offset"]
        model.rank_calibration = RankCalibration.from_scores(record["rank_scores"])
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
        shape = HeadShape(
            self.flow.features, latent, embedding_inputs, self.family.outputs, self.family.is_distributional
        )
        if self.head is None or self.head.shape != shape:
            self.head = GLMHead(shape)

    def _prepare(self, dataset: Dataset, place: ParameterPlacement) -> None:
        self.rank_calibration = None
        self.flow.prepare_checked(dataset, place)
        self._match_head()
        place.build(self)
        _, head = self.ready()
        head.prepare(self.family, labelled_rows(dataset).sample())

    def _refit_family(self, dataset: Dataset, held_out: Dataset | None) -> None:
        """Residuals on the training rows are too small, so held-out ones set the dispersion where there are enough."""
        if not self.family.parameters():
            return
        if held_out is not None and labelled_rows(held_out).row_count >= _MIN_LABELS_FOR_DISPERSION:
            dataset = held_out
        rows = labelled_rows(dataset).sample()
        eta = self(rows.x, offset=rows.offset)
        self.family.load_state(fit_family_parameters(self.family, eta, rows.y, rows.total_weights))
