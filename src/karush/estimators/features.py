"""From a table to the arguments of `rates.fit`: which columns the scoring model sees, and in which form."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
from sklearn.frozen import FrozenEstimator

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.estimators.model_choice import InputForm
from karush.estimators.named_columns import NamedColumns
from karush.estimators.rows import LabelledRows, gather_parts
from karush.toolkit.data import map_widening
from karush.toolkit.tables import Survey, Table, TableEncoder, plain_values, without_columns


def withheld_columns(
    sample: Table, stated: Sequence[str] | None, by_default: Sequence[str], estimator: object
) -> list[str]:
    """Those that the user `stated`, if any. A frozen estimator gets its own columns, whatever the problem names."""
    withheld = list(dict.fromkeys(map(sample.name, by_default if stated is None else stated)))
    if not isinstance(estimator, FrozenEstimator):
        return withheld
    wanted = set(map(sample.name, _trained_columns(estimator, list(sample.columns))))
    if stated is not None and wanted.intersection(withheld):
        raise InputError(f"The frozen estimator needs the column {min(wanted.intersection(withheld))!r}.")
    return [name for name in sample.columns if name not in wanted]


def seen_columns(names: Sequence[str], withheld: Sequence[str], estimator: object) -> Sequence[str]:
    """Those of the fit's columns that the scoring model reads."""
    if isinstance(estimator, FrozenEstimator):
        return _trained_columns(estimator, names)
    return [name for name in names if name not in withheld]


def _trained_columns(estimator: FrozenEstimator, names: Sequence[str]) -> Sequence[str]:
    """scikit-learn records no names for an estimator that was fitted on an array."""
    return list(getattr(estimator, "feature_names_in_", names))


@attrs.frozen
class ModelInputs:
    """Makes a scoring model's x from any table with the columns of the fit.

    Attributes:
        encoder: None for a pipeline or a frozen estimator, which has its own, and gets its `columns` as they came.
    """

    form: InputForm
    encoder: TableEncoder | None
    columns: Sequence[str]

    def features(self, table: Table, given: Any) -> Any:
        """`given` is the same rows as the user passed them. It is read only where there is no encoder."""
        if self.encoder is not None:
            return self.encoder.ordinal(table) if self.form == "ordinal" else self.encoder.features(table)
        kept = set(map(table.name, self.columns))
        return without_columns(given, [position for position, name in enumerate(table.columns) if name not in kept])

    def fit_arguments(
        self, parts: Iterable[LabelledRows], classes: Array, named: NamedColumns, names: Sequence[str], survey: Survey
    ) -> dict[str, Any]:
        """The rows with the group columns in `names`. A network's stay compact, and become one-hot as they are read."""
        compacting = self.encoder if self.form == "network" else None
        rows = gather_parts(
            {
                "x": compacting.compact(part.table) if compacting else self.features(part.table, part.given),
                "y": plain_values(part.labels, "y", classes.tolist()),
                "groups": named.read(part.table, names),
                "weights": part.table.weights,
                "counts": part.table.counts,
                "individuals": survey.identify(part.table),
            }
            for part in parts
        )
        if compacting:
            rows["x"] = map_widening(compacting.expand, rows["x"])
        return {**rows, "groups": rows["groups"] or {}}
