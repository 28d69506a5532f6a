"""One row as a dict gets the answer that it gets in a frame."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from people import people

import karush as ks
from karush.estimators import ConstrainedClassifier
from karush.toolkit.tables import as_table

VERSION_1 = Path(__file__).parents[1] / "files" / "version-1"


@pytest.fixture(scope="module")
def table():
    frame = people(300).drop(columns="id")
    frame["children"] = np.arange(300) % 4
    frame["insured"] = frame["test"] > 0.5
    frame["job"] = frame["job"].where(np.arange(300) % 7 > 0)
    frame["joined"] = frame["joined"].where(np.arange(300) % 5 > 0)
    return frame


@pytest.fixture(scope="module")
def classifier(table):
    estimator = ConstrainedClassifier("error()", model="linear", assurance=None)
    return estimator.fit(table.drop(columns="hired"), table["hired"])


@pytest.mark.parametrize("gap", [np.nan, None, pd.NA])
def test_each_kind_of_cell_is_read_as_in_a_frame(table, classifier, gap):
    rows = table[:30]
    for row, expected in zip(rows.to_dict("records"), classifier.decision_function(rows), strict=True):
        row = {name: gap if pd.isna(cell) else cell for name, cell in reversed(row.items())}
        assert classifier.decision_function(row) == pytest.approx([expected], rel=1e-9)


@pytest.mark.parametrize("name", ["constrained_classifier", "diglm_classifier"])
def test_a_saved_estimator_takes_it(name):
    rows = pd.read_csv(VERSION_1 / "rows.csv", dtype={"zip": str})[:20]
    model = ks.load(VERSION_1 / f"{name}.karush")
    assert [model.predict(row)[0] for row in rows.to_dict("records")] == model.predict(rows).tolist()


def test_a_dict_of_columns_or_one_that_lacks_a_column_is_refused(table, classifier):
    with pytest.raises(ks.InputError, match="A dict is one row"):
        classifier.predict(table.to_dict("list"))
    with pytest.raises(ks.InputError, match="several rows as a data frame"):
        classifier.predict(table.to_dict("records"))
    with pytest.raises(ks.InputError, match="test"):
        classifier.predict(table.drop(columns="test").iloc[1].to_dict())


@pytest.mark.parametrize("rows", [[0], [1], [0, 1, 2]])
def test_a_few_rows_of_pandas_are_read_as_they_are_among_many(rows):
    few = pd.DataFrame(
        {
            "single": np.float32([0.1, np.nan, 3]),
            "long": [2**60 + 1, 2, 3],
            "flag": [True, False, True],
            "text": ["a", None, "c"],
            "mixed": ["a", 1.5, None],
            "level": pd.Categorical(["a", None, "b"]),
            "code": pd.Categorical([1, 2, 1]),
            "nullable": pd.array([1, None, 3], "Int64"),
            "day": pd.to_datetime(["2024-01-02", None, "2024-01-03"]),
            "zoned": pd.to_datetime(["2024-01-02", None, "2024-01-03"]).tz_localize("Europe/Rome"),
        }
    ).iloc[rows]
    found = as_table(few)
    expected = as_table(pd.concat([few] * 20)).take(slice(len(few)))
    assert found.categorical == expected.categorical == {"level", "code"}
    for name in few:
        np.testing.assert_array_equal(found[name], expected[name], name, strict=True)
