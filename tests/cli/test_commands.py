"""`fit`, `predict`, `evaluate` and `sample`, from files to files."""

import csv
import io
import json
import os
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from people import FAIR, people, recall_gaps

import karush as ks
from karush.core.workers import Workers
from karush.estimators import ConstrainedClassifier, DIGLMClassifier
from karush.toolkit.tables.files import chunk

FRAME = people().drop(columns="id")
DATA = '[data]\ntrain = "people.csv"\ntarget = "hired"\n'
MODEL = f'[model]\nkind = "constrained"\npositive = "yes"\nsteps = 300\nsubject_to = ["{FAIR}"]\n'
DIGLM = '[model]\nkind = "diglm"\nsteps = 100\nlayers = 1\n'


@pytest.fixture(scope="module")
def estimator():
    return ConstrainedClassifier(subject_to=[FAIR], positive="yes", steps=300).fit(FRAME.iloc[:, :-1], FRAME["hired"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, estimator):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("people.csv", index=False)
    estimator.save("model.karush")
    return tmp_path


@pytest.fixture
def fit(command):
    def fit(text, *options):
        Path("job.toml").write_text(text)
        return command("fit", "job.toml", *options)

    return fit


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.name != "job.toml"}


def test_adult_from_its_raw_files(command, backend, folder):
    shutil.copytree(Path(__file__).parents[2] / "examples" / "data", folder / "data")
    shutil.copy(Path(__file__).parents[2] / "examples" / "adult.toml", folder)
    result = json.loads(command("fit", "adult.toml", "--json", "--backend", backend.name).out)
    assert command("predict", "adult.karush", "data/adult-test.csv.gz", "--output", "out.csv").code == 0
    rows = pd.read_csv("out.csv")
    assert (result["feasible"], len(result["train"]["requirements"])) == (True, 4)
    assert result["test"]["decisions"]["objective"] == pytest.approx((rows["prediction"] != rows["income"]).mean())
    assert result["test"]["decisions"]["objective"] <= 0.140


def test_the_flag_comes_before_the_job_and_the_job_before_the_variable(fit, monkeypatch):
    used = []
    monkeypatch.setattr(ConstrainedClassifier, "fit_parts", lambda *_: used.append(ks.get_backend().name) or exit(0))
    monkeypatch.setenv("KARUSH_BACKEND", "tensorflow")
    fit(DATA + MODEL)
    fit('backend = "torch"\n' + DATA + MODEL)
    fit('backend = "torch"\n' + DATA + MODEL, "--backend", "tensorflow")
    assert used == ["tensorflow", "torch", "tensorflow"]


def test_an_infeasible_fit_reports_and_keeps_the_old_model(fit):
    old = Path("model.karush").read_bytes()
    result = fit('output = "model.karush"\n' + DATA + MODEL.replace(FAIR, 'recall() >= 0.99", "fpr() <= 0.01'))
    assert (result.code, Path("model.karush").read_bytes()) == (3, old)
    assert "<h1>The requirements do not hold" in Path("model.html").read_text()


def test_only_the_chief_of_several_workers_writes_and_prints(fit, monkeypatch):
    monkeypatch.setattr("karush.cli.fitting.is_launched", lambda: True)
    monkeypatch.setattr("karush.cli.fitting.workers", lambda: Workers(rank=1, size=2))
    before, result = contents(), fit(DATA + MODEL.replace("300", "20").replace(FAIR, 'recall() >= 1", "fpr() <= 0'))
    assert (result.code, result.out, result.err, contents()) == (0, "", "", before)


def test_evaluate_gates_on_the_counted_requirement(command):
    assert command("evaluate", "model.karush", "people.csv").code == 0
    worse = FRAME.assign(test=FRAME["test"] - 2 * (FRAME["sex"] == "Female"))
    worse.to_parquet("worse.parquet")
    result = command("evaluate", "model.karush", "worse.parquet", "--json", "--report", "worse.html")
    gap = recall_gaps(worse, ks.load("model.karush").predict(worse)).max()
    assert result.code == 4
    assert max(json.loads(result.out)["decisions"]["violations"].values()) == pytest.approx(gap - 0.02)
    assert "<h1>The requirements do not hold on worse.parquet" in Path("worse.html").read_text()


def test_predict_keeps_rows_order_and_text_across_chunks(command, estimator, monkeypatch):
    monkeypatch.setattr(chunk, "CHUNK_CELLS", 1000)
    frame = FRAME.assign(remark='a "b";\n c ').rename(columns=str.upper)
    frame.to_csv("in.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    assert command("predict", "model.karush", "in.csv", "--output", "out.csv").code == 0
    before, after = (pd.read_csv(name, sep=";", dtype=str, keep_default_na=False) for name in ("in.csv", "out.csv"))
    pd.testing.assert_frame_equal(after, before.assign(prediction=estimator.predict(FRAME)))


def test_parquet_keeps_its_types_and_csv_its_codes(command, estimator):
    frame = FRAME.astype({"job": "category"})
    frame.to_parquet("in.parquet")
    for source in ("in.parquet", "people.csv"):
        command("predict", "model.karush", source, "--output", f"{source}.parquet")
    pd.testing.assert_frame_equal(
        pd.read_parquet("in.parquet.parquet"), frame.assign(prediction=estimator.predict(frame))
    )
    assert pd.read_parquet("people.csv.parquet")["zip"].tolist() == FRAME["zip"].tolist()


def test_an_unseen_category_is_pointed_out(command):
    FRAME[:3].assign(job=["clerk", "clerck", "smith"]).to_csv("in.csv", index=False)
    result = command("predict", "model.karush", "in.csv")
    assert (result.code, result.out.count("\n")) == (0, 4)
    assert "Line 3, column 'job': 'clerck' was not in the training data" in result.err


def test_cells_that_karush_composes_are_never_formulas(fit, command):
    hostile = {"yes": "=1+1", "no": "-2", "pilot": "@SUM(A1)", "smith": "+cmd|x"}
    FRAME.replace(hostile).rename(columns={"job": "=job()"}).to_csv("people.csv", index=False)
    assert fit(DATA + DIGLM).code == 0
    header, *rows = csv.reader(command("sample", "job.karush", "--rows", 200, "--seed", 0).out.splitlines())
    assert (header[1], header[-1], len(rows)) == ("'=job()", "hired", 200)
    assert {row[1] for row in rows} == {"clerk", "'@SUM(A1)", "'+cmd|x"}
    assert {row[-1] for row in rows} == {"'=1+1", "-2"}


def test_drawn_labels_do_not_replace_a_feature_that_is_called_label(command):
    features = FRAME[["job"]].rename(columns={"job": "label"})
    DIGLMClassifier(steps=5, layers=1).fit(features, FRAME["hired"].to_numpy()).save("diglm.karush")
    rows = pd.read_csv(io.StringIO(command("sample", "diglm.karush", "--rows", 50).out))
    assert list(rows) == ["label", "label_"]
    assert (set(rows["label"]) <= set(FRAME["job"]), set(rows["label_"]) <= {"yes", "no"}) == (True, True)


def test_markup_and_escape_codes_stay_text_in_the_terminal(fit):
    FRAME.replace({"Female": "[bold]F\x1b[2J"}).to_csv("people.csv", index=False)
    assert r"sex=[bold]F\x1b[2J" in fit(DATA + MODEL).out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DATA.replace("target", "traget") + MODEL, "Did you mean 'target'"),
        (DATA.replace("hired", "hird") + MODEL, "Did you mean 'hired'"),
        (DATA + 'drop = ["zpi"]\n' + MODEL, "Did you mean 'zip'"),
        (DATA + 'drop = "zip"\n' + MODEL, "drop must be a list"),
        (DATA + MODEL.replace("steps", "stpes"), "Did you mean 'steps'"),
        (DATA + MODEL.replace("300", '"many"'), "'steps' parameter"),
        (DATA + MODEL.replace("recall(by", "recal(by"), "Did you mean 'recall'"),
        (DATA + MODEL.replace(FAIR, "__import__('os').getcwd() >= 0"), "__import__"),
        (DATA + MODEL + 'solver = "os:system"', "Unknown solver 'os:system'"),
        (DATA + MODEL.replace("constrained", "constraind"), "Did you mean 'constrained'"),
        (DATA + DIGLM + 'family = "poisson"', "Line 2, column 'hired'.*is not a number"),
        (DATA.replace("people", "absent") + MODEL, r"absent\.csv: there is no such file"),
        (DATA, "needs the key 'model'"),
        (DATA.replace('target = "hired"', "") + DIGLM, "needs the key 'target'"),
        (DATA + '[model]\nkind = "density"', "has no target"),
        ("[data", r"job\.toml"),
        ('output = "people.csv"\n' + DATA + MODEL, "would overwrite"),
        ('output = "a.html"\n' + DATA + MODEL, "would overwrite"),
        ('output = "absent/a.karush"\n' + DATA + MODEL, "folder that exists"),
    ],
)
def test_a_mistake_in_a_job_gets_one_line_and_changes_nothing(fit, text, message):
    before, result = contents(), fit(text)
    assert (result.code, result.err.count("\n"), contents()) == (2, 1, before)
    assert re.search(message, result.err), result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict model.karush people.csv --output ./people.csv", "would overwrite"),
        ("predict model.karush people.csv --output link.csv", "would overwrite"),
        ("evaluate model.karush people.csv --report model.karush", "would overwrite"),
        ("predict model.karush people.csv --column hired --output out.csv", "already has a column 'hired'"),
        ("predict model.karush people.csv --details --column decision_score", "--details adds a column"),
        ("predict people.csv model.karush", "not a Karush model"),
        ("predict absent.karush people.csv", "absent.karush"),
        ("predict model.karush people.csv --output other.karush", "must be a .csv"),
        ("evaluate model.karush people.csv --report other.csv", "must end in .html"),
        ("sample model.karush --rows 5", "Only a DIGLM"),
        ("impute model.karush people.csv", "Only a DIGLM"),
        ("predict model.karush people.csv --interval 0.9", "need a DIGLMRegressor"),
        ("predict model.karush people.csv --quantiles 5,95", "levels between 0 and 1"),
    ],
)
def test_a_mistake_in_a_command_gets_one_line_and_changes_nothing(command, arguments, message):
    os.link("people.csv", "link.csv")
    before, result = contents(), command(*arguments.split())
    assert (result.code, result.err.count("\n"), contents()) == (2, 1, before)
    assert message in result.err


@pytest.mark.parametrize(("failure", "code"), [(KeyboardInterrupt(), 130), (OSError(28, "No space left on device"), 1)])
@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_failure_halfway_leaves_the_old_output(command, monkeypatch, failure, code, name):
    def predict(self, table):
        if table.places[0] > 2:
            raise failure
        return table["hired"]

    Path(name).write_text("old")
    monkeypatch.setattr(chunk, "CHUNK_CELLS", 1000)
    monkeypatch.setattr(ConstrainedClassifier, "predict", predict)
    before = contents()
    assert command("predict", "model.karush", "people.csv", "--output", name).code == code
    assert contents() == before


def test_a_group_with_no_rows_does_not_pass_the_gate(command):
    FRAME[FRAME["sex"] == "Male"].to_csv("men.csv", index=False)
    result = command("evaluate", "model.karush", "men.csv", "--json", "--report", "men.html")
    assert (result.code, json.loads(result.out)["unchecked"]) == (4, [f"{FAIR} [sex=Female]"])
    assert "<h1>Some requirements could not be checked" in Path("men.html").read_text()


@pytest.mark.parametrize("index", [pd.RangeIndex(100, 1600, name="row"), pd.Index([7, 3, 5] * 500)])
def test_a_pandas_index_is_no_feature_and_survives(fit, command, index):
    FRAME.set_axis(index).to_parquet("in.parquet")
    assert "index" not in fit(DATA.replace("people.csv", "in.parquet") + 'drop = ["sex"]\n' + MODEL).out
    assert command("predict", "job.karush", "in.parquet", "--output", "out.parquet").code == 0
    pd.testing.assert_index_equal(pd.read_parquet("out.parquet").index, index)


def test_missing_marks_among_two_numbers_leave_a_classifier(fit):
    labels = (FRAME["hired"] == "yes").astype(int).astype(str).where(FRAME.index % 9 > 0, "?")
    FRAME.assign(hired=labels).to_csv("people.csv", index=False)
    assert fit(DATA + DIGLM + 'optimizer = { name = "adam", learning_rate = 0.02 }').code == 0
    assert ks.load("job.karush").classes_.tolist() == [0, 1]


def test_a_bad_test_file_is_named_and_the_fit_is_kept(fit):
    FRAME.replace({"no": "nope"}).to_csv("test.csv", index=False)
    result = fit(DATA + 'test = "test.csv"\n' + MODEL + 'solver = { name = "proxy_lagrangian", regret = "external" }')
    assert (result.code, Path("job.karush").exists(), Path("job.html").exists()) == (2, True, True), result.err
    assert re.search(r"test\.csv: Line \d+, column 'hired': 'nope' is not among the labels", result.err)


def test_the_decimal_mark_of_a_job_holds_for_later_commands(fit, command):
    price = pd.Series(range(1000, 9000, 20))
    frame = pd.DataFrame({"price": price, "rent": 2 * price + price % 7}).map(
        lambda cell: f"{cell:,}".replace(",", ".")
    )
    frame.assign(dear=(price > 5000).astype(int)).to_csv("prices.tsv", sep="\t", index=False)
    data = '[data]\ntrain = "prices.tsv"\ndecimal = ","\n'
    assert fit(data + 'target = "dear"\n[model]\nkind = "constrained"\nsteps = 200\n').code == 0
    command("predict", "job.karush", "prices.tsv", "--output", "out.tsv")
    assert (pd.read_csv("out.tsv", sep="\t")["prediction"] == (price > 5000)).mean() > 0.99
    fitted = json.loads(fit(data + 'target = "rent"\n' + DIGLM, "--json").out)["train"]
    assert json.loads(command("evaluate", "job.karush", "prices.tsv", "--json").out) == fitted


def test_a_column_of_counts_stands_for_repeated_rows(fit, command):
    lines = FRAME.assign(n=FRAME.index % 3)
    lines.to_csv("people.csv", index=False)
    lines.loc[lines.index.repeat(lines["n"])].drop(columns="n").to_csv("repeated.csv", index=False)
    counted = json.loads(fit(DATA + 'counts = "n"\n' + MODEL, "--json").out)["train"]["decisions"]
    assert "n" not in ks.load("job.karush").needed_columns
    repeated = json.loads(command("evaluate", "job.karush", "repeated.csv", "--counts", "", "--json").out)["decisions"]
    assert repeated["violations"] == pytest.approx(counted["violations"])
    lines.assign(n=1.5).to_csv("people.csv", index=False)
    assert "Line 2, column 'n': '1.5' is no count" in command("evaluate", "job.karush", "people.csv").err


def test_standard_output_is_utf_8_in_any_locale(command, monkeypatch):
    FRAME[:2].assign(name="Zoë €").to_csv("in.csv", index=False, encoding="cp1252")
    stdout = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", stdout)
    assert command("predict", "model.karush", "in.csv").code == 0
    stdout.flush()
    assert stdout.buffer.getvalue().decode().count("Zoë €") == 2
