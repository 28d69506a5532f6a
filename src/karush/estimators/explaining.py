"""What each column of a table adds to a model's score, and the reason codes that follow from that.

Trees and linear models know their contributions. Any other model is probed: the columns of a reference row are replaced
by the row's own, one after another, and each gets the change in the score. That depends on the order, so it is the mean
of two opposite orders. It is the Shapley value wherever no more than two columns interact (Mitchell and others,
"Sampling permutations for Shapley value estimation", 2022).
"""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import attrs
import narwhals.stable.v2 as nw
import numpy as np

from karush import rates
from karush.core.arrays import Array
from karush.core.errors import InputError, check_count
from karush.toolkit.tables import MIN_ROWS_TO_STORE, Category, CodedText, Table, TableEncoder, fold
from karush.toolkit.tables.encoding.category import OTHER

INTERCEPT = "(intercept)"
REASONS = 3
"""How many reason codes a row gets by default."""

_NEGLIGIBLE = 1e-9
"""A contribution below this share of the row's largest is rounding, and no reason."""
_REFERENCE_ROWS = 2000
_REFERENCE_DIGITS = 3
"""In a saved mean. With all digits, it could be solved for one row."""


def reason_codes(contributions: Array, names: Sequence[str], count: int) -> dict[str, Array]:
    """The columns with the largest contributions of either sign, from (rows, columns + 1). With none left, a gap."""
    check_count("count", count)
    by_column = contributions[:, :-1]
    sizes = np.abs(by_column)
    is_reason = sizes > _NEGLIGIBLE * np.abs(contributions).max(axis=1, keepdims=True)
    rows = np.arange(len(by_column))
    codes = {}
    for rank, columns in enumerate(np.argsort(-sizes, axis=1, kind="stable")[:, :count].T, 1):
        has_reason = is_reason[rows, columns]
        codes[f"reason {rank}"] = np.where(has_reason, np.array(names, object)[columns], np.array(None))
        codes[f"reason {rank} effect"] = np.where(has_reason, by_column[rows, columns], np.nan)
    return codes


@attrs.frozen(eq=False)
class ClassifierExplainer:
    """Explains a `rates.Classifier` that was fitted on an encoded table.

    Attributes:
        is_ordinal: Whether the model's inputs are the encoder's `ordinal`, and not its `features`.
        names: The table's columns.
        reference: The inputs from which a model is probed. A file of format version 1 has none, and gets zeros.
    """

    classifier: rates.Classifier
    encoder: TableEncoder
    is_ordinal: bool
    names: Sequence[str]
    reference: Array | None

    @property
    def sources(self) -> Sequence[tuple[str, ...]]:
        """For each of the model's inputs, the columns that it comes from."""
        if self.is_ordinal:
            return [column.sources for column in self.encoder.ordinal_columns]
        return self.encoder.feature_sources

    def contributions(self, inputs: Array, groups: Mapping[str, Array]) -> Array:
        """(rows, columns + 1). `groups` are the columns that choose each row's threshold, if any do."""
        try:
            by_input = self.classifier.explain(inputs, groups=groups)
            sources = self.sources
        except InputError:
            sources = list(dict.fromkeys(self.sources))
            by_input = self._probe(inputs, groups, sources)
        contributions = _of_highest_score(by_input) @ _column_shares(sources, self.names)
        if groups:
            effects = self.classifier.group_effect(inputs, groups=groups)
            contributions[:, -1] -= effects
            is_group = np.isin(list(map(fold, self.names)), list(map(fold, groups)))
            contributions[:, np.flatnonzero(is_group)] += effects[:, None] / is_group.sum()
        return np.asarray(contributions)

    def _probe(self, inputs: Array, groups: Mapping[str, Array], sources: Sequence[tuple[str, ...]]) -> Array:
        reference = np.zeros(inputs.shape[1]) if self.reference is None else self.reference
        source_of_input = np.array([sources.index(source) for source in self.sources])

        def score_with(own: Collection[int]) -> Array:
            mixed = np.where(np.isin(source_of_input, list(own)), inputs, reference.astype(inputs.dtype))
            return self.classifier.decision_function(mixed, groups=groups, members_of=inputs)

        return _probe(score_with, len(sources))


def reference_inputs(encoder: TableEncoder, sample: Table, is_ordinal: bool) -> Array:
    """The average row's inputs: each one's mean, or for the code of a category, the commonest."""
    rows = sample.take(slice(None, None, 1 + sample.rows // _REFERENCE_ROWS))
    inputs = encoder.ordinal(rows) if is_ordinal else encoder.features(rows)
    is_known = ~np.isnan(inputs)
    masses = rows.row_masses()
    with np.errstate(invalid="ignore"):
        means = masses @ np.where(is_known, inputs, 0) / (masses @ is_known)
    means[is_known.sum(axis=0) < min(MIN_ROWS_TO_STORE, rows.rows)] = np.nan
    if not is_ordinal:
        return np.asarray(means.round(_REFERENCE_DIGITS))
    for position, column in enumerate(encoder.ordinal_columns):
        if column.is_categorical:
            means[position] = np.bincount(inputs[:, position].astype(int), masses).argmax()
        else:
            means[position] = float(f"{means[position]:.{_REFERENCE_DIGITS}g}")
    return np.asarray(means)


def table_contributions(
    score: Callable[[Table], Array], encoder: TableEncoder, samples: Table, names: Sequence[str], table: Table
) -> Array:
    """(rows, columns + 1) for any function of a table, from a row of medians and of the levels commonest in `samples`.

    `names` are the table's columns. What those outside the encoder add, such as an offset, is in the intercept.
    """
    typical = [
        np.bincount(column.read(samples)).argmax() if isinstance(column, Category) else column.median
        for column in encoder.columns
    ]

    def score_with(own: Collection[int]) -> Array:
        values = {position: np.full(table.rows, value) for position, value in enumerate(typical) if position not in own}
        return score(with_values(table, encoder, values))

    with made_up_rows():
        by_column = _of_highest_score(_probe(score_with, len(typical)))
    return np.asarray(by_column @ _column_shares([(name,) for name in encoder.names], names))


def with_values(table: Table, encoder: TableEncoder, values: Mapping[int, Array]) -> Table:
    """The table with other values, in the form that `read` gives, in the encoder's columns at these positions."""
    columns = dict(table.columns)
    parsed = dict(table.parsed)
    for position, own_values in values.items():
        column = encoder.columns[position]
        if isinstance(column, Category):
            cells = np.array([*column.levels, OTHER], object)
            columns[table.name(column.name)] = CodedText(cells, own_values.astype(int))
        else:
            parsed[column.name] = own_values
    return attrs.evolve(table, columns=columns, parsed=parsed)


@contextmanager
def made_up_rows() -> Iterator[None]:
    """Within the block, an estimator does not warn that a column is unlike that of the fit."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Most rows of|The numbers in) the column")
        yield


def like_given(values: Array, names: Sequence[str], given: Any) -> Any:
    """A data frame of the library and with the index of `given`, or the array if that is no frame."""
    frame = nw.from_native(given, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        return values
    columns = dict(zip([*names, INTERCEPT], values.T, strict=True))
    series = (nw.new_series(name, column, backend=frame.implementation) for name, column in columns.items())
    return frame.with_columns(*series).select(list(columns)).to_native()


def _probe(score_with: Callable[[Collection[int]], Array], count: int) -> Array:
    """What each of `count` columns adds, and last the reference row's score, along a new last axis.

    `score_with` scores rows that have their own values in the columns that it is given, and else the reference's.
    """
    at_reference = score_with(()).astype(float)
    at_row = score_with(range(count)).astype(float)
    contributions = np.zeros((*at_row.shape, count + 1))
    contributions[..., -1] = at_reference
    for order in (range(count), range(count)[::-1]):
        before = at_reference
        for done, column in enumerate(order, 1):
            after = at_row if done == count else score_with(order[:done]).astype(float)
            contributions[..., column] += (after - before) / 2
            before = after
    return contributions


def _of_highest_score(contributions: Array) -> Array:
    """From (rows, classes, inputs), those of the class that each row gets. With one score there is no such axis."""
    if contributions.ndim == 2:
        return contributions
    return np.asarray(contributions[np.arange(len(contributions)), contributions.sum(2).argmax(1)])


def _column_shares(sources: Sequence[tuple[str, ...]], names: Sequence[str]) -> Array:
    """The map (inputs + 1, columns + 1) from inputs to columns. The time between two dates is shared by both."""
    shares = np.zeros((len(sources) + 1, len(names) + 1))
    position_of = {name: position for position, name in enumerate(names)}
    for own_shares, own_sources in zip(shares, sources, strict=False):
        own_shares[[position_of[name] for name in own_sources]] = 1 / len(own_sources)
    shares[-1, -1] = 1
    return shares
