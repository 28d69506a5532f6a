"""A DIGLM on an augmented flow, whose extra latent coordinates carry learnt features to the GLM.

The flow maps (x, e) to (z, e + h(x)), where z is the table's own latent code and e is standard normal noise. That step
is an additive coupling, so p(x) is exactly that of the table's flow, whatever h is (Huang, Dinh and Courville,
"Augmented normalizing flows", 2020). The GLM reads the extra coordinates at e = 0. The joint likelihood then splits
into log p(x) and log p(y | x), which share no parameter, so each is fitted by itself and neither costs the other.
"""

import copy
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.errors import check_positive
from karush.core.glm import GLM
from karush.core.link import Link
from karush.core.storage import Record
from karush.plugins.flows.tabular import ParameterPlacement
from karush.plugins.models.diglm.augmented.columns import ColumnEncoding
from karush.plugins.models.diglm.augmented.families import FamilyOptions, family_options, link_score
from karush.plugins.models.diglm.augmented.linear import LinearSearch, with_offset
from karush.plugins.models.diglm.augmented.mean import MeanModel, add_network
from karush.plugins.models.diglm.augmented.pooling import PooledFlow
from karush.plugins.models.diglm.augmented.spread import SpreadModel, SpreadSearch
from karush.plugins.models.diglm.augmented.training import NetworkSettings, batch_size_for
from karush.plugins.models.diglm.base import DATASET_FIELDS, BaseDIGLM, labelled_rows
from karush.plugins.models.diglm.conformal import RankCalibration
from karush.toolkit.data import Dataset, check_offset, is_unlabelled, map_in_blocks, representative_rows, to_float64
from karush.toolkit.training import distributed_fit, gather_dataset

_USUAL_HELD_OUT_ROWS = 100
"""Enough for a 95% interval and a false-alarm rate of 1%. A smaller table gives a fifth, and a larger one a tenth."""
_MAX_HELD_OUT_ROWS = 10_000
_MIN_HELD_OUT_ROWS = 4
_MIN_ROWS_TO_SPLIT = 10
_MIN_LABELS_FOR_VARYING_SPREAD = 40
"""Fewer held-out labels cannot tell a spread that depends on the row from one that has memorised the training rows."""
_FLOW_STEPS_PER_ROOT_ROW = 3.5
"""A third of a joint fit's steps give as good a density, since none of them go to the labels."""
_FLOW_STEP_LIMITS = (60, 5000)
_MAX_FLOW_BATCH = 512


class AugmentedDIGLM(BaseDIGLM):
    """p(x) from a flow, and p(y | x) from a GLM on features that are learnt from the labels alone.

    It takes and gives NumPy arrays.

    Args:
        flow: The model of p(x).
        family: A registered name or a `GLM`. With None, the fit chooses one for numeric labels.
        link: The link function of a family that is given by name.
    """

    flow: PooledFlow
    columns: ColumnEncoding
    mean: MeanModel
    spread: SpreadModel
    plain: tuple[MeanModel, SpreadModel]
    """The plain GLM that the fit started from."""

    def __init__(self, flow: PooledFlow, family: str | GLM | None = None, *, link: str | Link | None = None) -> None:
        super().__init__(flow, family or "gaussian", link=link)
        self._asked = None if family is None and link is None else self.family

    def __call__(self, x: Tensor, *, offset: Tensor = None) -> Array:
        """The linear predictors, (n,) or (n, outputs), for rows of the shape (n, features)."""

        def predictors(block: Array, own_offset: Array | None) -> list[Array]:
            rows = self.columns.encode(block)
            return [self.spread(rows, with_offset(self.mean(rows), own_offset))]

        x = to_float64(self.flow.checked(x)[0])
        return np.asarray(map_in_blocks(predictors, x, check_offset(offset, x, self.family, self.has_offset))[0])

    def predict(self, x: Tensor, *, offset: Tensor = None) -> Array:
        """The mean of y, or the classes' probabilities. It needs no spread, so that network does not run."""
        mean_alone = self._with_parts(self.mean, attrs.evolve(self.spread, network=None))
        return np.asarray(self.family.mean(mean_alone(x, offset=offset)))

    def latent(self, x: Tensor) -> Array:
        """The flow's latent code, and then the extra coordinates, in which the mean's predictor is linear.

        The first of those are the linear start, and the others each member's last hidden layer.
        """

        def extra_coordinates(block: Array) -> list[Array]:
            rows = self.columns.encode(block)
            start = self.mean.start(self.columns, rows)
            network = self.mean.network
            hidden = network.features(network.dense_inputs(rows, start), rows.places) if network else []
            return [np.column_stack([start, *hidden])]

        x = to_float64(self.flow.checked(x)[0])
        (z,) = self.flow.ready().map_rows(lambda table_model, rows: [table_model.encode(rows).z], self.flow.pool(x))
        return np.hstack([z, *map_in_blocks(extra_coordinates, x)])

    def baseline(self) -> Self:
        """The plain GLM that the fit started from, with the same flow and with intervals that are not conformal."""
        plain = self._with_parts(*self.plain)
        plain.rank_calibration = None
        return plain

    def fit(
        self,
        x: Tensor,
        y: Tensor = None,
        *,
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
        backend: str | Backend | None = None,
    ) -> Self:
        """Fit the flow, then the label's mean, and then its spread. The arguments are those of `DIGLM.fit`.

        `penalty`, `steps`, `batch_size` and `optimizer` apply to each of the three.
        """
        check_positive("penalty", penalty, or_zero=True)
        with distributed_fit(self.flow, x, backend):
            rows = Dataset(x, y, offset=offset, weights=weights, counts=counts, individuals=individuals)
            given = gather_dataset(rows, DATASET_FIELDS)
            dataset = self._check_training_rows(given).canonical()
            if validation is None:
                validation = _held_out_share(dataset.row_count)
            # The labels are for later rows of the same individuals too, so only the flow holds individuals out.
            training, held_out = self._split(dataset.replace(individuals=None), validation)
            flow_rows = (training, held_out) if dataset.individuals is None else self._split(dataset, validation)
            place = ParameterPlacement.of(self.flow, given.x, backend, None, seed)
            settings = NetworkSettings(place, penalty, steps, batch_size, optimizer)
            self.flow.pool_levels(dataset)
            self._fit_flow(*flow_rows, settings)
            self.columns = ColumnEncoding.fit(flow_rows[0].replace(y=None, offset=None).sample().distinct(), self.flow)
            (labels,) = representative_rows(labelled_rows(dataset).y)
            if held_out is not None:
                held_out = None if is_unlabelled(held_out.y).all() else labelled_rows(held_out)
            self._fit_labels(family_options(self._asked, labels), labelled_rows(training), held_out, settings)
            self._calibrate_ranks(held_out)
        return self

    def to_record(self) -> Record:
        return {
            "flow": self.flow,
            "columns": attrs.asdict(self.columns),
            "parts": [part.to_record() for part in (self.mean, self.spread)],
            "plain": [part.to_record() for part in self.plain],
            "has_offset": self.has_offset,
            "history": self.history,
            "rank_scores": self.rank_calibration and self.rank_calibration.scores,
        }

    @classmethod
    def from_record(cls, record: Record, architecture: object = None) -> Self:
        columns = ColumnEncoding.from_record(record["columns"])

        def read_parts(mean: dict[str, object], spread: dict[str, object]) -> tuple[MeanModel, SpreadModel]:
            return MeanModel.from_record(mean, columns), SpreadModel.from_record(spread, columns)

        model = cls(record["flow"])
        model.columns = columns
        model.plain = read_parts(*record["plain"])
        model.has_offset = record["has_offset"]
        model.history = record["history"]
        model.rank_calibration = RankCalibration.from_scores(record["rank_scores"])
        return model._with_parts(*read_parts(*record["parts"]))

    def _with_parts(self, mean: MeanModel, spread: SpreadModel) -> Self:
        model = copy.copy(self)
        model.mean = mean
        model.spread = spread
        model.family = spread.family
        return model

    def _fit_flow(self, training: Dataset, held_out: Dataset | None, settings: NetworkSettings) -> None:
        steps = int(np.clip(_FLOW_STEPS_PER_ROOT_ROW * training.row_count**0.5, *_FLOW_STEP_LIMITS))
        batch_size = min(batch_size_for(training.row_count), _MAX_FLOW_BATCH)
        self.flow.fit(
            self.flow.pool(training.x),
            weights=training.weights,
            counts=training.counts,
            individuals=training.individuals,
            validation=0 if held_out is None else (self.flow.pool(held_out.x), None, held_out.weights, held_out.counts),
            penalty=settings.penalty,
            seed=settings.place.seed,
            steps=steps if settings.steps is None else settings.steps,
            batch_size=batch_size if settings.batch_size is None else settings.batch_size,
            optimizer=settings.optimizer,
            backend=settings.place.backend,
        )

    def _fit_labels(
        self, choices: list[FamilyOptions], training: Dataset, held_out: Dataset | None, settings: NetworkSettings
    ) -> None:
        """Both sets of rows have labels. With none held out, the training rows make every choice."""
        sample = training.sample().in_memory()
        validation = sample if held_out is None else held_out.sample().in_memory()
        options, linear_search = self._choose_link(choices, sample, validation)
        plain = linear_search.plain()
        plain_mean = MeanModel(self.columns, linear_search.with_large_categories(plain))
        additive_mean = MeanModel(self.columns, linear_search.with_large_categories(linear_search.additive(plain)))
        self.mean, self.history = add_network(additive_mean, options.criterion, training, held_out, settings)
        if held_out is None and training.row_count < _MIN_ROWS_TO_SPLIT:
            # No row could be spared to support more than the plain GLM.
            self.mean = plain_mean

        plain_search = SpreadSearch(plain_mean, validation)
        self.plain = plain_mean, plain_search.best([plain_search.constant(family) for family in options.classical])

        search = SpreadSearch(self.mean, validation)
        spreads = [search.constant(family) for family in options.classical] if options.may_be_classical else []
        if options.distributional and validation.row_count >= _MIN_LABELS_FOR_VARYING_SPREAD:
            spreads.append(search.varying(options.distributional, training, settings))
        elif options.distributional and not spreads:
            spreads.append(search.constant(options.distributional))
        self.spread = search.best(spreads)
        self.family = self.spread.family

    def _choose_link(
        self, choices: list[FamilyOptions], sample: Dataset, validation: Dataset
    ) -> tuple[FamilyOptions, LinearSearch]:
        """The options whose plain GLM is best, and the search that has begun under them."""
        pairs = [(options, LinearSearch(self.columns, options.criterion, sample, validation)) for options in choices]
        if len(pairs) == 1:
            return pairs[0]
        scores = [link_score(options, search.first_guess().held_out_predictor, validation) for options, search in pairs]
        return pairs[int(np.argmin(scores))]


def _held_out_share(rows: float) -> float:
    if rows < _MIN_ROWS_TO_SPLIT:
        return 0.0
    held_out = max(rows / 10, min(rows / 5, _USUAL_HELD_OUT_ROWS))
    return float(np.clip(held_out, _MIN_HELD_OUT_ROWS, _MAX_HELD_OUT_ROWS)) / rows
