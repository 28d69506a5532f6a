"""What the two DIGLM estimators share: the way from a raw table to a model of p(x) and p(y | x), and back."""

import copy
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from karush.core.arrays import Array
from karush.core.storage import Record
from karush.estimators.assessing.diglm import DIGLMAssessor
from karush.estimators.base import TableEstimator
from karush.estimators.explaining import REASONS, like_given, reason_codes, table_contributions
from karush.estimators.missing import flow_sampler, given_for_flow, given_values, impute
from karush.estimators.rows import LabelledRows, TrainingRows, gather_parts
from karush.plugins.flows.tabular import SplineFlow, check_sample_size
from karush.plugins.models.diglm import DIGLM, AugmentedDIGLM
from karush.plugins.models.diglm.augmented.pooling import MAX_FLOW_LEVELS, PooledFlow
from karush.plugins.models.diglm.marginal import marginal_log_prob, marginal_mean
from karush.plugins.models.diglm.sampling import sample_rows
from karush.report import DIGLMAssessment
from karush.report.density.assessment import FALSE_ALARM_RATE
from karush.toolkit.data import is_unlabelled
from karush.toolkit.tables import Category, NumberFormat, Survey, Table, TableEncoder, as_column

_MAX_LEVELS = 20_000
"""Of all categories together. A joint fit has only those that the flow can model one by one."""
_MIN_LABELLED_SHARE = 0.25
"""With fewer labels, the shape of the other rows is worth more than a network that sees the labelled ones alone."""
_ROWS_TO_FIND_TYPICAL_LEVELS = 1000
_ROWS_TO_FIND_COMMON_LEVELS = 20_000
_MIN_SHARE_OF_COMMON_LEVEL = 0.005
"""A file of format version 1 has no counts. A level that its flow draws less often than this may be one row's."""


class DIGLMEstimator(TableEstimator):
    """What both DIGLM estimators share. A missing label marks an unlabelled row.

    The fit starts from a plain GLM, and adds learnt features to the flow's latent code as far as held-out rows support
    them. A value that is missing in a column that had none missing at the fit is integrated out through the density.

    Args:
        family: A registered GLM family, or an instance of one.
        density_weight: With a weight, the flow and the GLM are trained together on one latent code, as `DIGLM` does.
            So they are if under a quarter of the rows have a label.
        offset: The column of X that is added to the linear predictor. It is no feature.
        columns: Kinds by name, where the values mislead: "date", "categorical", or a flow's kind of numeric column.

    The other arguments are those of `SplineFlow`, `DIGLM` and its `fit`.
    """

    _saved = (*TableEstimator._saved, "_integrates_missing")
    _takes_signed_weights = True

    encoder_: TableEncoder
    _integrates_missing = True
    """False for a file of format version 1, whose model put the median in place of a missing value."""

    def __init__(
        self,
        family: Any = None,
        *,
        link: Any = None,
        density_weight: Any = None,
        penalty: float = 1.0,
        layers: int = 4,
        layer: str = "spline_coupling",
        bins: int = 8,
        hidden: Sequence[int] = (64, 64),
        columns: Mapping[str, str] | None = None,
        offset: str | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        optimizer: Any = None,
        validation: float | None = None,
        backend: str | None = None,
        random_state: Any = 0,
    ) -> None:
        self.family = family
        self.link = link
        self.density_weight = density_weight
        self.penalty = penalty
        self.layers = layers
        self.layer = layer
        self.bins = bins
        self.hidden = hidden
        self.columns = columns
        self.offset = offset
        self.steps = steps
        self.batch_size = batch_size
        self.optimizer = optimizer
        self.validation = validation
        self.backend = backend
        self.random_state = random_state

    @property
    def needed_columns(self) -> list[str]:
        return [*super().needed_columns, *self._offset_columns]

    def score_samples(self, X: Any) -> Array:
        """log p(x) for each row, in the units of its columns."""
        return self._by_blocks(lambda table: self.model_.log_prob(self.encoder_.matrix(table)), X)

    def is_outlier(self, X: Any, false_alarm_rate: float = 0.05) -> Array:
        """Which rows to abstain on. Of rows like the training data, the share `false_alarm_rate` is flagged."""
        return self._by_blocks(lambda table: self.model_.is_outlier(self.encoder_.matrix(table), false_alarm_rate), X)

    def label_log_prob(self, X: Any, y: Any) -> Array:
        """log p(y | x) for each row. It is 0 for a missing label, and -inf for one that the family rules out."""
        parts = self._labelled_parts(X, y, None, None)
        inputs = ((self._inputs(part.table), self._encode_labels(part.labels)) for part in parts)
        return np.concatenate([marginal_log_prob(self.model_, y=labels, **rows) for rows, labels in inputs])

    def impute(self, X: Any, *, random_state: int | None = None) -> dict[str, Array]:
        """The columns of X, with each missing feature filled in from the row's other ones.

        Args:
            X: The rows.
            random_state: With one, each value is a draw. Without, it is the likeliest category, or near the mean.
        """
        table = self._table(X)
        return impute(self._shown_encoder, table, flow_sampler(self.encoder_, self.model_.flow), random_state)

    def sample(
        self,
        rows: int,
        *,
        given: Mapping[str, Any] | None = None,
        offset: float | None = None,
        random_state: int | None = None,
    ) -> tuple[dict[str, Array], Array]:
        """Draw new rows. A category that only a few training rows held comes out as "(other)".

        Args:
            rows: How many.
            given: One value for each of some columns, which every row then has. The label goes by the name that it had
                at the fit, or else by "y".
            offset: The offset of every row, for a model that was fitted with one.
            random_state: Makes the rows the same each time.

        Returns:
            Named columns of the shape (rows,), which any data frame takes, and their labels.
        """
        check_is_fitted(self)
        check_sample_size(rows, self.model_.flow.features)
        label = None
        if isinstance(given, Mapping):
            given = dict(given)
            if self.offset in given:
                offset = given.pop(self.offset)
            target = self.roles_.get("target", "y")
            if target in given and target not in self.encoder_.names:
                (label,) = self._encode_labels(Table.of({"y": as_column([given.pop(target)])}))
        known = given_values(self.encoder_, given)
        draw_x = partial(self.model_.draw_features, given=given_for_flow(self.encoder_, given))
        x, y = sample_rows(self.model_, draw_x, rows, label, offset, random_state)
        values = np.where(np.isnan(known), self.encoder_.decode_values(x), known)
        columns = self._shown_encoder.to_cells(values)
        for name in self._offset_columns:
            columns[name] = np.full(rows, offset)
        return columns, self._decode_labels(y if label is not None else self._nearest_valid(y))

    def baseline(self) -> Self | None:
        """The plain GLM that the fit started from, as an estimator. It is None if the flow was trained with the GLM."""
        check_is_fitted(self)
        model = self.model_.baseline()
        if model is None:
            return None
        plain = copy.copy(self)
        plain.model_ = model
        return plain

    def explain(self, X: Any) -> Any:
        """What each column, and last "(intercept)", adds to a row's mean, beside a row of typical values.

        For two classes that is the probability of the second, and for more it is that of the likeliest.

        Returns:
            A data frame if X is one, and else an array of the shape (rows, columns + 1).
        """
        return like_given(self._contributions(X), self._names_in(), X)

    def reason_codes(self, X: Any, count: int = REASONS) -> dict[str, Array]:
        """As in `explain`. "reason 1" has the name of the strongest column, and "reason 1 effect" its contribution."""
        return reason_codes(self._contributions(X), self._names_in(), count)

    def assess_parts(self, parts: Iterable[LabelledRows], title: str) -> DIGLMAssessment:
        return DIGLMAssessor(self, self._facts, self._shown_encoder, self._encode_labels).assess(parts, title)

    def describe(self) -> str:
        return f"{super().describe()}, family: {self.model_.family.name}"

    @classmethod
    def upgrade_record(cls, record: Record, version: int) -> Record:
        fitted = {**record["fitted"], "_integrates_missing": False, "_label_column": None}
        return super().upgrade_record({**record, "fitted": fitted}, version)

    def _fit(self, rows: TrainingRows) -> None:
        usual_family = self._learn_labels(rows)
        for name in self._offset_columns:
            self.formats_[name] = NumberFormat.fit(rows.survey.sample, name)[1]
        survey = rows.survey.without(self._offset_columns).with_declared(self.columns)
        is_joint = self.density_weight is not None or self._labelled_share(survey.sample) < _MIN_LABELLED_SHARE
        self.encoder_ = TableEncoder.fit(survey, self.columns, max_levels=MAX_FLOW_LEVELS if is_joint else _MAX_LEVELS)
        names, kinds = zip(*self.encoder_.layout(), strict=True)
        declared = {position: kind for position, kind in enumerate(kinds) if kind}
        sizes = (len(names), self.layers, self.bins, self.hidden)
        options: dict[str, Any] = {"columns": declared, "names": names, "layer": self.layer}
        arguments = {
            name: values for name, values in self._arguments(rows.parts(), survey).items() if values is not None
        }
        self._learn_label_values(arguments["y"])
        self._integrates_missing = True
        family = copy.deepcopy(self.family) or usual_family
        model: DIGLM | AugmentedDIGLM
        if is_joint:
            model = DIGLM(SplineFlow(*sizes, **options), family or "gaussian", link=self.link)
            arguments["density_weight"] = self.density_weight
        else:
            model = AugmentedDIGLM(PooledFlow(*sizes, **options), family, link=self.link)
        self.model_ = model.fit(
            **arguments,
            penalty=self.penalty,
            steps=self.steps,
            batch_size=self.batch_size,
            optimizer=self.optimizer,
            validation=self.validation,
            backend=self.backend,
            seed=self._seed(),
        )

    def _labelled_share(self, sample: Table) -> float:
        y = self._encode_labels(LabelledRows(sample, sample.labels).labels)
        return float(np.average(~is_unlabelled(y), weights=sample.row_counts()))

    @property
    def _offset_columns(self) -> list[str]:
        return [self.offset] if self.offset else []

    @property
    def _shown_encoder(self) -> TableEncoder:
        """The encoder for samples and reports, which show its levels."""
        return self._encoder_without_rare_values() or self.encoder_

    def _common_codes(self) -> Mapping[str, Collection[int]]:
        x, _ = self.model_.sample(_ROWS_TO_FIND_COMMON_LEVELS, offset=0.0 if self.offset else None, seed=0)
        positions = {name: position for position, (name, _) in enumerate(self.encoder_.layout())}
        common = {}
        for column in self.encoder_.columns:
            if isinstance(column, Category):
                shares = np.bincount(x[:, positions[column.name]].astype(int)) / len(x)
                common[column.name] = np.flatnonzero(shares >= _MIN_SHARE_OF_COMMON_LEVEL).tolist()
        return common

    def _arguments(self, parts: Iterable[LabelledRows], survey: Survey) -> dict[str, Any]:
        """The rows as `DIGLM.fit` takes them."""
        return gather_parts(
            {
                "x": self.encoder_.matrix(part.table),
                "offset": self._offset_values(part.table),
                "y": self._encode_labels(part.labels),
                "weights": part.signed_weights,
                "counts": part.table.counts,
                "individuals": survey.identify(part.table),
            }
            for part in parts
        )

    def _inputs(self, table: Table) -> dict[str, Any]:
        """The rows to predict for, with NaN for a value that is to be integrated out."""
        x = self.encoder_.matrix(table, keep_gaps=self._integrates_missing)
        return {"x": x, "offset": self._offset_values(table)}

    def _offset_values(self, table: Table) -> Array | None:
        return self.formats_.get(self.offset, NumberFormat()).read(table, self.offset) if self.offset else None

    def _mean(self, X: Any) -> Array:
        return self._by_blocks(lambda table: marginal_mean(self.model_, **self._inputs(table)), X)

    def _contributions(self, X: Any) -> Array:
        columns, _ = self.sample(_ROWS_TO_FIND_TYPICAL_LEVELS, offset=0.0 if self.offset else None, random_state=0)
        explain = partial(table_contributions, self._mean, self.encoder_, Table.of(columns), self._names_in())
        return self._by_blocks(explain, X)

    def _outlier_column(self, X: Any) -> dict[str, Array]:
        calibration = self.model_.flow.calibration
        if calibration is None or not calibration.can_test(FALSE_ALARM_RATE):
            return {}
        return {"outlier": self.is_outlier(X, FALSE_ALARM_RATE)}

    def _learn_labels(self, rows: TrainingRows) -> str | None:
        """Take what is needed to encode the labels, and name the family for them. None lets the fit choose."""
        return None

    def _learn_label_values(self, y: Array) -> None:
        """Take what is needed from the encoded labels."""

    def _nearest_valid(self, y: Array) -> Array:
        """The encoded labels that draws of the family stand for."""
        return y

    @abstractmethod
    def _encode_labels(self, labels: Table) -> Array:
        """The column "y" as the numbers that the family takes, with NaN for a gap."""

    @abstractmethod
    def _decode_labels(self, y: Array) -> Array:
        """The inverse of `_encode_labels`."""
