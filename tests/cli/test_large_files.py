"""Files that are read a part at a time. The parts are made small, and the answers are counted with pandas."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from people import FAIR, people, recall_gaps

import karush as ks
from karush.cli.outputs import check_outputs
from karush.toolkit.data import lazy
from karush.toolkit.tables import table
from karush.toolkit.tables.encoding import survey
from karush.toolkit.tables.files import chunk

FRAME = people(3000).drop(columns="id").assign(count=lambda frame: frame.index % 3)
# Each is in a few late rows only, and those of the first do not count.
FRAME.loc[2703:2718:3, "job"] = "ghost"
FRAME.loc[2803:2815:3, "job"] = "diver"
FRAME.loc[2903, "test"] = np.nan
DATA = '[data]\ntrain = "rows"\ntarget = "hired"\nweights = "count"\n'
MODEL = f'[model]\nkind = "constrained"\npositive = "yes"\nsteps = 200\nsubject_to = ["{FAIR}"]\ncompare = false\n'


@pytest.fixture(autouse=True)
def small_parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(table, "PART_CELLS", 4000)
    monkeypatch.setattr(survey, "MAX_SAMPLE_ROWS", 500)
    monkeypatch.setattr(chunk, "CHUNK_CELLS", 400)
    monkeypatch.setattr(lazy, "BLOCK_ROWS", 1100)


def fit(command, frame, model):
    frame.to_parquet("rows", partition_cols=["sex"], index=False)
    Path("rows/_SUCCESS").touch()
    Path("job.toml").write_text(DATA + model)
    result = command("fit", "job.toml", "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)["train"], ks.load("job.karush")


def test_a_folder_is_fitted_and_counted_exactly(command, backend):
    found, estimator = fit(command, FRAME, MODEL)
    rows = FRAME.loc[FRAME.index.repeat(FRAME["count"])].reset_index(drop=True)
    decided = estimator.predict(rows)
    assert found["decisions"]["objective"] == pytest.approx((decided != rows["hired"]).mean(), abs=1e-12)
    assert found["decisions"]["objective"] < 0.3
    np.testing.assert_allclose(
        [*found["decisions"]["violations"].values()], recall_gaps(rows, decided) - 0.02, atol=1e-12
    )
    alarms = (decided == "yes")[(rows["hired"] == "no") & (rows["sex"] == "Male")]
    assert found["groups"][2]["rates"]["False positive rate"]["value"] == pytest.approx(alarms.mean(), abs=1e-12)

    columns = {column.name: column for column in estimator.encoder_.columns}
    assert columns["job"].levels == ["clerk", "diver", "pilot", "smith"]
    assert columns["test"].has_missing
    assert columns["height"].mean == pytest.approx(rows["height"].mean(), abs=1e-4)

    FRAME.to_csv("rows.csv", index=False)
    assert json.loads(command("evaluate", "job.karush", "rows.csv", "--json").out)["decisions"] == found["decisions"]


def test_a_diglm_knows_a_rare_class_and_is_scored_on_every_row(command, monkeypatch):
    frame = FRAME.assign(hired=FRAME["hired"].mask(FRAME.index == 2999, "maybe").mask(FRAME.index % 7 == 0))
    found, estimator = fit(command, frame, '[model]\nkind = "diglm"\nsteps = 50\nlayers = 1\n')
    assert estimator.classes_.tolist() == ["maybe", "no", "yes"]
    known = frame.dropna(subset="hired")
    chances = estimator.predict_proba(known)[np.arange(len(known)), estimator.classes_.searchsorted(known["hired"])]
    assert found["accuracy"] == pytest.approx(estimator.score(known, known["hired"], known["count"]))
    assert found["label negative log-likelihood"] == pytest.approx(-np.average(np.log(chances), weights=known["count"]))
    assert re.search(r"come from [2-4]\d\d evenly spread rows", Path("job.html").read_text())


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (FRAME.assign(count=np.where(FRAME.index == 2000, -1, 1)), "Row 2000 of b.parquet, column 'count': '-1' is no"),
        (FRAME.drop(columns="zip"), "only one of a.parquet and b.parquet has the column 'zip'"),
    ],
)
def test_a_fault_in_a_folder_names_its_file(command, second, message):
    Path("rows").mkdir()
    for name, frame in (("a", FRAME), ("b", second)):
        frame.to_parquet(f"rows/{name}.parquet")
    Path("job.toml").write_text(DATA + MODEL)
    result = command("fit", "job.toml")
    assert (result.code, message in result.err) == (2, True), result.err


def test_predictions_are_not_written_into_the_folder_that_is_read():
    Path("rows").mkdir()
    with pytest.raises(ks.InputError, match="would add to the rows"):
        check_outputs([Path("rows/out.parquet")], [Path("rows")])
