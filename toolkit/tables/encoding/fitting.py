"""Learns each column's kind, format and statistics: first from a sample, and then from one pass through all rows."""

from collections.abc import Iterable, Mapping

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError, check_choice
from karush.toolkit.tables.encoding.category import Category, LevelTally, warn_left_out
from karush.toolkit.tables.encoding.interval import Interval, find_intervals
from karush.toolkit.tables.encoding.quantity import MomentTally, Quantity
from karush.toolkit.tables.encoding.survey import Survey
from karush.toolkit.tables.parsing.dates import DateFormat
from karush.toolkit.tables.parsing.kinds import kind_of
from karush.toolkit.tables.parsing.numbers import NumberFormat

KINDS = ("number", "continuous", "integer", "rounded", "zero_inflated", "inflated", "date", "categorical")

_ASSURED_LEVELS = 100
"""Each column may keep this many levels, however many the others have."""


def fit_columns(
    survey: Survey, kinds: Mapping[str, str], bins: int, max_levels: int
) -> tuple[list[Quantity | Category], list[Interval]]:
    """The columns that a model can learn from, in the table's order, and the intervals between their dates."""
    sample = survey.sample
    for kind in kinds.values():
        check_choice("kind of column", kind, KINDS)
    declared = {sample.name(name): kind for name, kind in kinds.items()}
    survey = survey.with_declared(declared)

    level_tallies = []
    quantities: dict[str, Quantity] = {}
    date_values: dict[str, Array] = {}
    for name in sample.columns:
        kind = declared.get(name) or kind_of(sample, name)
        if kind == "categorical":
            level_tallies.append(LevelTally(name, survey))
            continue
        values, cell_format = DateFormat.fit(sample, name) if kind == "date" else NumberFormat.fit(sample, name)
        if survey.evidence.total(~np.isnan(values)) < survey.min_rows:
            warn_left_out(name, "hardly any row has a value in it")
            continue
        quantity = Quantity.fit(name, kind, values, survey, bins)
        quantities[name] = attrs.evolve(quantity, format=cell_format)
        if kind == "date":
            date_values[name] = values

    moment_tallies = [] if survey.is_whole else list(map(MomentTally, quantities.values()))
    for part in survey.parts():
        masses = part.row_masses()
        for moments in moment_tallies:
            moments.add(moments.quantity.read(part), masses)
        individuals = survey.identify(part) if level_tallies and not survey.is_whole else None
        for levels in level_tallies:
            levels.add(part, individuals)
    quantities |= {moments.quantity.name: moments.result() for moments in moment_tallies}

    found: dict[str, Quantity | Category] = {**quantities, **_categories(level_tallies, max_levels)}
    if not found:
        raise InputError("No column is left to learn from, apart from groups and columns that identify rows.")
    dates = [quantities[name] for name in date_values]
    intervals = find_intervals(dates, date_values, survey, bins)
    return [found[name] for name in sample.columns if name in found], intervals


def _categories(tallies: Iterable[LevelTally], max_levels: int) -> dict[str, Category]:
    """The columns share `max_levels`. What a narrow one leaves of its share goes to the wider ones."""
    narrowest_first = sorted(tallies, key=lambda tally: (len(tally.frequent), tally.name))
    categories = {}
    for done, tally in enumerate(narrowest_first):
        share = max_levels // (len(narrowest_first) - done)
        category = tally.result(max(share, _ASSURED_LEVELS))
        if category is not None:
            categories[tally.name] = category
            max_levels -= len(category.levels)
    return categories
