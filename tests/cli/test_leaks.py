"""Values that one row or a few hold are planted in the training rows. No file, report or sample may show them."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from people import FAIR, people
from safetensors import safe_open

import karush as ks

ROWS = 1001
RANDOM = np.random.default_rng(0)
FRAME = people(ROWS).assign(
    note=[f"write to person{row}@example.org" if row % 33 == 0 else "" for row in range(ROWS)],
    surname=[f"Zyx{row // 3}ski" if row < 60 else f"Common{row % 7}" for row in range(ROWS)],
    passport=pd.Series(RANDOM.integers(10**12, 10**13, ROWS), dtype="Int64").where(np.arange(ROWS) % 30 == 0),
    account=RANDOM.integers(10**12, 10**13, ROWS),
    salary=RANDOM.lognormal(11, 0.6, ROWS).round(4),
)
PLANTED_TEXT = re.compile(r"example\.org|zyx\d|u0\d{6}", re.IGNORECASE)
PLANTED_NUMBERS = np.concatenate([FRAME[name].dropna().to_numpy(float) for name in ("passport", "account", "salary")])
MODELS = {
    "constrained": f'kind = "constrained"\npositive = "yes"\nsteps = 100\nsubject_to = ["{FAIR}"]\n',
    "trees": f'kind = "constrained"\npositive = "yes"\nmodel = "trees"\nsubject_to = ["{FAIR}"]\n',
    "linear": f'kind = "constrained"\npositive = "yes"\nmodel = "linear"\nsubject_to = ["{FAIR}"]\n',
    "diglm": 'kind = "diglm"\nsteps = 60\nlayers = 1\nhidden = [8]\n',
    "density": 'kind = "density"\nsteps = 30\nhidden = [8, 8]\n',
}
VERSION_1 = Path(__file__).parents[1] / "files" / "version-1"


def planted_in(text, arrays=()):
    numbers = np.array(re.findall(r"\d+\.?\d*(?:e\+?\d+)?", text), float)
    numbers = np.concatenate([numbers, *(array.ravel() for array in arrays if array.dtype.kind in "fi")])
    return PLANTED_TEXT.findall(text) + np.intersect1d(numbers, PLANTED_NUMBERS).tolist()


def contents(path):
    with safe_open(path, "np") as file:
        return json.dumps(file.metadata()), [file.get_tensor(name) for name in file.keys()]  # noqa: SIM118


def test_the_search_finds_what_is_planted():
    assert len(planted_in(FRAME[:1].to_csv())) == 6
    assert planted_in("", [FRAME["salary"].to_numpy()[:1]]) == [FRAME["salary"][0]]


@pytest.mark.parametrize("kind", MODELS)
def test_no_planted_value_is_in_the_model_the_report_or_a_sample(kind, command, tmp_path):
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    target = "" if kind == "density" else 'target = "hired"\n'
    (tmp_path / "job.toml").write_text(f'[data]\ntrain = "rows.csv"\n{target}[model]\n{MODELS[kind]}')
    result = command("fit", tmp_path / "job.toml")
    assert result.code == 0, result.err
    assert planted_in(result.out + result.err) == []
    assert planted_in(*contents(tmp_path / "job.karush")) == []
    assert planted_in((tmp_path / "job.html").read_text()) == []
    if kind in ("diglm", "density"):
        sample = command("sample", tmp_path / "job.karush", "--rows", 20_000, "--seed", 0).out
        assert ("Common3" in sample, "(other)" in sample) == (True, True)
        assert planted_in(sample) == []


def test_an_old_classifier_is_saved_again_without_the_text_of_its_levels(tmp_path):
    rows = pd.read_csv(VERSION_1 / "rows.csv")
    old = ks.load(VERSION_1 / "constrained_classifier.karush")
    old.save(tmp_path / "again.karush")
    assert "pilot" in contents(VERSION_1 / "constrained_classifier.karush")[0]
    assert not re.search("pilot|smith|clerk|01234", contents(tmp_path / "again.karush")[0])
    again = ks.load(tmp_path / "again.karush")
    np.testing.assert_array_equal(again.encoder_.features(again._table(rows)), old.encoder_.features(old._table(rows)))


def test_an_old_model_keeps_its_century_for_short_years():
    old = ks.load(VERSION_1 / "diglm_classifier.karush")
    rows = pd.read_csv(VERSION_1 / "rows.csv")[:2]
    short, long = rows.assign(joined=["1/31/55", "1/31/85"]), rows.assign(joined=["2055-01-31", "1985-01-31"])
    np.testing.assert_array_equal(old.score_samples(short), old.score_samples(long))


def test_an_old_diglm_keeps_the_text_of_its_common_levels_only(tmp_path, monkeypatch):
    rows = pd.read_csv(VERSION_1 / "rows.csv")
    old = ks.load(VERSION_1 / "diglm_classifier.karush")
    assert set(old.sample(200, random_state=0)[0]["job"]) == {"clerk", "pilot", "smith"}
    # No level of this file is rare, so the bar is raised above the share of each job.
    monkeypatch.setattr("karush.estimators.diglm_base._MIN_SHARE_OF_COMMON_LEVEL", 0.42)
    old.save(tmp_path / "again.karush")
    again = ks.load(tmp_path / "again.karush")
    assert "pilot" not in contents(tmp_path / "again.karush")[0]
    for model in (old, again):
        columns, _ = model.sample(200, random_state=0)
        assert (set(columns["job"]), set(columns["sex"])) == ({"(other)"}, {"Female", "Male"})
    np.testing.assert_array_equal(again.predict_proba(rows), old.predict_proba(rows))
