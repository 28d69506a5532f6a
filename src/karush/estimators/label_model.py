"""A model of the label alone, beside a network whose own scores the constraints have moved."""

from collections.abc import Sequence

import numpy as np

from karush import rates
from karush.core.arrays import Array
from karush.core.model import SelfFittingModel
from karush.estimators.rows import LabelledRows, TrainingRows
from karush.estimators.wrapping import categorical_positions
from karush.plugins.rates.crossfit.estimates import RowEstimates
from karush.toolkit.data import CodedColumn
from karush.toolkit.tables import TableEncoder, plain_values
from karush.toolkit.training import alone

_MAX_ROWS = 20_000
_MAX_CELLS = 2**21


def fit_label_model(
    models: Sequence[SelfFittingModel], rows: TrainingRows, encoder: TableEncoder, labels: Array, seed: int
) -> RowEstimates:
    """The best of `models` on an even sample of the rows. It takes `encoder.ordinal`, and scores the `labels`."""
    most_rows = min(_MAX_ROWS, _MAX_CELLS // len(encoder.ordinal_columns))
    stride = 1 + rows.survey.rows // most_rows
    x, y, weights = [], [], []
    for part in rows.parts():
        counted = np.flatnonzero(part.table.row_masses())[::stride]
        sample = LabelledRows(part.table.take(counted), part.y[counted])
        x.append(encoder.ordinal(sample.table))
        y.append(CodedColumn.of("y", plain_values(sample.labels, "y", labels.tolist())).codes_in(labels.tolist()))
        weights.append(sample.table.row_masses())
    # A row of weight 0 for each class gives it a column even if the sample has none of it.
    x.append(np.zeros((len(labels), len(encoder.ordinal_columns))))
    y.append(np.arange(len(labels)))
    weights.append(np.zeros(len(labels)))
    with alone():
        classifier = rates.fit(
            [model.for_codes(categorical_positions(encoder)) for model in models],
            rates.RateProblem("error()"),
            np.concatenate(x),
            np.concatenate(y),
            weights=np.concatenate(weights),
            selector="best",
            seed=seed,
        )
    estimates: RowEstimates = classifier.scoring_model
    return estimates
