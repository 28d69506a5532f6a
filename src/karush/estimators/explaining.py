"""Turns what a model's inputs contribute to its scores into what the table's own columns do."""

from collections.abc import Callable, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from karush.core.arrays import Array

INTERCEPT = "(intercept)"


def column_shares(sources: Sequence[tuple[str, ...]], names: Sequence[str]) -> Array:
    """The map (inputs + 1, columns + 1) from inputs to columns. The time between two dates is shared by both."""
    shares = np.zeros((len(sources) + 1, len(names) + 1))
    position_of = {name: position for position, name in enumerate(names)}
    for own_shares, own_sources in zip(shares, sources, strict=False):
        own_shares[[position_of[name] for name in own_sources]] = 1 / len(own_sources)
    shares[-1, -1] = 1
    return shares


def probe_contributions(scores: Callable[[Array], Array], features: Array, sources: Sequence[tuple[str, ...]]) -> Array:
    """For any function: what it gains as each column's features are switched on from 0, with its value at 0 last.

    A gain depends on what was switched on before, so it is the mean of two opposite orders. It goes to the column's
    first feature.
    """
    features_of: dict[tuple[str, ...], list[int]] = {source: [] for source in sources}
    for position, source in enumerate(sources):
        features_of[source].append(position)
    at_zero = scores(np.zeros_like(features)).astype(float)
    contributions = np.zeros((*at_zero.shape, len(sources) + 1))
    contributions[..., -1] = at_zero
    for order in (list(features_of.values()), list(features_of.values())[::-1]):
        switched_on = np.zeros_like(features)
        before = at_zero
        for positions in order:
            switched_on[:, positions] = features[:, positions]
            after = scores(switched_on).astype(float)
            contributions[..., positions[0]] += (after - before) / 2
            before = after
    return contributions


def like_given(values: Array, names: Sequence[str], given: Any) -> Any:
    """A data frame of the library and with the index of `given`, or the array if that is no frame."""
    frame = nw.from_native(given, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        return values
    columns = dict(zip([*names, INTERCEPT], values.T, strict=True))
    series = (nw.new_series(name, column, backend=frame.implementation) for name, column in columns.items())
    return frame.with_columns(*series).select(list(columns)).to_native()
