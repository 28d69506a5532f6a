"""Copies of a row do not lift its values over the bar for being stored."""

import attrs
import numpy as np
import pandas as pd
import pytest

from karush.estimators.rows import LabelledRows, TrainingRows
from karush.toolkit.tables import Survey, TableEncoder, as_table
from karush.toolkit.tables.encoding import survey

pytestmark = pytest.mark.filterwarnings("ignore:.*(is left out|count as one)")


def people(rows=201):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "name": [f"Person {row}" for row in range(rows)],
            "pay": random.integers(10**6, size=rows).astype(float),
            "town": random.choice(["Rom", "Ulm", "Oslo"], rows),
            "bonus": np.nan,
        }
    )
    frame.loc[:3, "town"] = "Four"
    frame.loc[4:8, "town"] = "Five"
    frame.loc[0, "bonus"] = 123.0
    return frame


def levels(encoder):
    return {column.name: column.levels for column in encoder.columns if column.name not in ("pay", "bonus")}


@pytest.mark.parametrize("sample_rows", [2**16, 150])
@pytest.mark.parametrize("copies", [5, 40, 5 + np.arange(201) % 4], ids=["5", "40", "uneven"])
def test_a_copied_table_stores_only_what_the_original_does(copies, sample_rows, monkeypatch):
    monkeypatch.setattr(survey, "MAX_SAMPLE_ROWS", sample_rows)
    frame = people()
    table = as_table(frame.loc[frame.index.repeat(copies)])
    parts = [table.take(slice(start, start + 333)) for start in range(0, table.rows, 333)]
    encoder = TableEncoder.fit(Survey.of(parts.__iter__), bins=8)
    assert encoder.names == ["pay", "town"]
    assert levels(encoder) == {"town": ["Five", "Oslo", "Rom", "Ulm"]}
    pay = encoder.columns[0]
    assert not np.isin([pay.median, *pay.edges], frame["pay"]).any()


def test_the_warning_names_the_copies():
    with pytest.warns(UserWarning, match="'name' is left out, because its values repeat only in copies"):
        TableEncoder.fit(as_table(pd.concat([people()] * 5)))


def test_declared_counts_count_in_full():
    encoder = TableEncoder.fit(attrs.evolve(as_table(people()), counts=np.full(201, 5.0)))
    assert len(levels(encoder)["name"]) == 201


@pytest.mark.parametrize("sample_rows", [2**16, 150])
def test_a_coarse_table_keeps_its_levels(sample_rows, monkeypatch):
    monkeypatch.setattr(survey, "MAX_SAMPLE_ROWS", sample_rows)
    towns = [f"town {number:02}" for number in range(30)]
    random = np.random.default_rng(0)
    drawn = pd.DataFrame({"town": random.choice(towns, 600), "sex": random.choice(["f", "m"], 600)})
    balanced = pd.DataFrame({"town": np.repeat(towns, 100), "sex": ["f", "m"] * 1500})
    for frame in (drawn, balanced):
        assert levels(TableEncoder.fit(as_table(frame))) == {"town": towns, "sex": ["f", "m"]}


def test_a_pasted_coarse_table_stores_no_rare_level():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"town": random.choice(list("abcdefghij"), 300), "sex": random.choice(["f", "m"], 300)})
    frame.loc[0, "town"] = "lone"
    assert levels(TableEncoder.fit(as_table(pd.concat([frame] * 5))))["town"] == list("abcdefghij")


def test_labels_show_that_equal_cells_are_no_copies():
    random = np.random.default_rng(0)
    town = random.integers(50, size=1000)
    table = as_table(pd.DataFrame({"town": [f"t{n}" for n in town], "region": [f"r{n % 8}" for n in town]}))
    for y in (random.integers(2, size=1000), random.normal(size=1000)):
        rows = TrainingRows.read(LabelledRows(table, y).parts, count_labels=False)
        assert len(levels(TableEncoder.fit(rows.survey))["town"]) == 50
