"""A density job, `sample --given`, `impute`, and a regressor's quantiles, from files to files."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import karush as ks
from karush.estimators import DIGLMRegressor, TableDensity
from karush.toolkit.tables.files import chunk


def homes(rows=600, seed=0):
    """The size follows the kind, and the rent follows the size."""
    random = np.random.default_rng(seed)
    is_house = random.random(rows) < 0.4
    size = random.normal(50 + 70 * is_house, 8).round()
    columns = {
        "kind": np.where(is_house, "=house", "flat"),
        "size=m2": size.astype(int),
        "built": pd.Timestamp("2000-01-01") + pd.to_timedelta(random.integers(0, 5000, rows), "D"),
        "rent": (10 * size + random.normal(0, 40, rows)).round(2),
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    frame = homes()
    TableDensity(hidden=(16, 32), steps=250).fit(frame).save(folder / "density.karush")
    DIGLMRegressor(layers=2, hidden=(16,), steps=300).fit(frame.iloc[:, :-1], frame["rent"]).save(
        folder / "diglm.karush"
    )
    return folder


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def table(command):
    def run(*arguments, **reading):
        result = command(*arguments)
        assert result.code == 0, result.err
        return pd.read_csv(io.StringIO(result.out), **reading)

    return run


def test_a_density_job_has_no_target_and_takes_negative_weights(command, table):
    homes(300).assign(weight=np.where(np.arange(300) % 10, 1, -0.5)).to_csv("train.csv", index=False)
    data = '[data]\ntrain = "train.csv"\nweights = "weight"\ndrop = ["built"]\n'
    Path("job.toml").write_text(f'{data}[model]\nkind = "density"\nhidden = [8, 8]\nsteps = 20\n')
    fitted = json.loads(command("fit", "job.toml", "--json").out)["train"]
    rows = table("predict", "job.karush", "train.csv")
    assert fitted["negative log-likelihood"] == pytest.approx(-np.average(rows["log density"], weights=rows["weight"]))
    assert json.loads(command("evaluate", "job.karush", "train.csv", "--json").out) == fitted
    assert list(table("sample", "job.karush", "--rows", 5)) == ["kind", "size=m2", "rent"]


@pytest.mark.parametrize("name", ["density", "diglm"])
def test_samples_follow_their_conditions(table, models, name):
    def sample(*conditions):
        options = (word for condition in conditions for word in ("--given", condition))
        return table("sample", models / f"{name}.karush", "--rows", 200, "--seed", 0, *options)

    houses = sample("KIND==house")
    assert (set(houses["kind"]), houses["rent"].median() > 900) == ({"'=house"}, True)
    assert set(sample("size=m2=50", "kind=flat")["size=m2"]) == {50}
    dear = sample("rent=1200")
    assert (set(dear["rent"]), dear["size=m2"].median()) == ({1200}, pytest.approx(120, abs=15))


@pytest.mark.parametrize(
    ("condition", "message"),
    [("kind", "NAME=VALUE"), ("knid=flat", "Did you mean 'kind'"), ("kind=flta", "'flat'"), ("rent=dear", "'dear'")],
)
def test_a_bad_condition_is_named(command, models, condition, message):
    result = command("sample", models / "density.karush", "--rows", 5, "--given", condition)
    assert (result.code, result.out, message in result.err) == (2, "", True), result.err


def with_gaps():
    truth = homes(60, seed=1).assign(note=" 007 ")
    frame = truth.astype({"size=m2": "Int64"})
    for start, name in enumerate(["kind", "size=m2", "built", "rent"]):
        frame[name] = frame[name].mask(frame.index % 6 == start)
    return truth, frame


def test_impute_fills_the_gaps_and_copies_every_other_cell(command, models, monkeypatch):
    monkeypatch.setattr(chunk, "CHUNK_CELLS", 100)
    truth, frame = with_gaps()
    frame.to_csv("in.csv", index=False, sep=";", decimal=",")
    result = command("impute", models / "density.karush", "in.csv", "--output", "out.csv", "--json")
    assert json.loads(result.out)["filled"] == frame.isna().sum()[:-1].to_dict()
    before, after = (pd.read_csv(name, sep=";", dtype=str) for name in ("in.csv", "out.csv"))
    pd.testing.assert_frame_equal(after.mask(before.isna()), before)
    filled = pd.read_csv("out.csv", sep=";", decimal=",", parse_dates=["built"])
    assert (filled.isna().any(axis=None), filled["size=m2"].dtype, filled["built"].dtype.kind) == (False, int, "M")
    assert (filled["kind"].str.lstrip("'") == truth["kind"]).all()
    is_gap = frame["rent"].isna()
    assert (filled["rent"] - truth["rent"])[is_gap].abs().mean() < 0.4 * truth["rent"].std()


def test_impute_writes_a_percentage_as_one_and_points_out_a_misspelt_category(command):
    frame = homes(100).assign(share=lambda rows: rows["size=m2"].astype(str) + "%")[["kind", "share"]]
    TableDensity(hidden=(8, 8), steps=2).fit(frame).save("model.karush")
    Path("in.csv").write_text("kind,share\nflta,50%\nflat,\n,60%\n")
    result = command("impute", "model.karush", "in.csv")
    assert re.fullmatch(r"flat,\d\d+%", result.out.splitlines()[2])
    assert re.search(r"'flta' was not in the training data.*\(1 such", result.err)


def test_impute_keeps_the_types_of_parquet_and_draws_with_a_seed(command, models):
    _, frame = with_gaps()
    frame = frame.astype({"kind": "category", "rent": "float32"})
    frame.to_parquet("in.parquet")
    for seed in (1, 2):
        command("impute", models / "density.karush", "in.parquet", "--output", f"{seed}.parquet", "--seed", seed)
    first, second = (pd.read_parquet(f"{seed}.parquet") for seed in (1, 2))
    assert not first.isna().any(axis=None)
    pd.testing.assert_frame_equal(first.mask(frame.isna()), frame, check_categorical=False)
    assert ((first["rent"] != second["rent"]) == frame["rent"].isna()).all()


def test_impute_fills_a_column_that_has_no_value_and_no_type(command, models):
    homes(5).assign(**{"size=m2": None}).to_parquet("in.parquet")
    assert command("impute", models / "diglm.karush", "in.parquet", "--output", "out.parquet").code == 0
    assert pd.read_parquet("out.parquet")["size=m2"].between(20, 160).all()


def test_a_regressor_gives_quantiles_and_intervals(table, models):
    frame = homes(400, seed=1)
    frame.to_csv("in.csv", index=False)
    found = table("predict", models / "diglm.karush", "in.csv", "--quantiles", "0.1,0.9", "--interval", 0.8)
    assert list(found)[4:] == ["prediction", "quantile 0.1", "quantile 0.9", "lower 80%", "upper 80%"]
    expected = ks.load(models / "diglm.karush").predict_quantiles(frame, [0.1, 0.9])
    np.testing.assert_allclose(found.iloc[:, 5:], np.hstack([expected, expected]))
    assert frame["rent"].between(found["lower 80%"], found["upper 80%"]).mean() == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize("model", [TableDensity(hidden=(8, 8), steps=2), DIGLMRegressor("gaussian", layers=1, steps=2)])
def test_details_leave_out_the_outlier_flag_after_a_fit_on_few_rows(table, model):
    frame = homes(60)
    frame.to_csv("in.csv", index=False)
    model.set_params(validation=0.2).fit(frame.iloc[:, :-1], frame["rent"]).save("small.karush")
    found = table("predict", "small.karush", "in.csv", "--details")
    assert (len(found), "outlier" in found) == (60, False)
