"""The same information gives the same model, however the table is spelt, stored or scaled."""

import numpy as np
import pandas as pd
import pytest
from people import FAIR, people

import karush as ks
from karush.estimators import ConstrainedClassifier, DIGLMClassifier, DIGLMRegressor
from karush.toolkit.tables import table
from karush.toolkit.tables.encoding import survey
from karush.toolkit.tables.files import chunk

OPTIONS = {
    "constrained": {"subject_to": [FAIR], "positive": "yes", "steps": 150, "compare": False},
    "trees": {"subject_to": [FAIR], "positive": "yes", "compare": False},
    "diglm": {"layers": 1, "hidden": [8], "steps": 40},
}
SEEDS = [0, 1]
FRESH = people(1000, seed=9).drop(columns="id")

each_kind = pytest.mark.parametrize("kind", OPTIONS)
each_seed = pytest.mark.parametrize("seed", SEEDS)


def training(seed):
    return people(600, seed).drop(columns="id")


def fit(kind, frame, **arguments):
    estimator = (DIGLMClassifier if kind == "diglm" else ConstrainedClassifier)(**OPTIONS[kind])
    return estimator.fit(frame.drop(columns="hired"), frame["hired"], **arguments)


def chances(model, frame=FRESH):
    if isinstance(model, ConstrainedClassifier):
        return model.decision_probability(frame)
    return model.predict_proba(frame)[:, 1]


def assert_alike(found, expected):
    """Rounding may move a row that lies on a boundary."""
    assert np.mean(np.abs(found - expected) > 0.01) <= 0.005


@each_kind
@each_seed
def test_the_unit_and_offset_of_a_column(kind, seed):
    random = np.random.default_rng(seed)
    unit, offset = 10 ** random.uniform(-6, 6), 10 ** random.uniform(0, 7)

    def converted(frame):
        return frame.assign(test=(frame["test"] + offset) * unit, height=frame["height"] / unit)

    frame = training(seed)
    assert_alike(chances(fit(kind, converted(frame)), converted(FRESH)), chances(fit(kind, frame)))


@each_kind
@each_seed
@pytest.mark.filterwarnings("ignore:The column .* is left out")
def test_added_columns_that_the_model_does_not_use(kind, seed):
    def with_clutter(frame):
        rows = range(len(frame))
        clutter = {"host": [f"10.100.{100 + row // 99}.{100 + row % 99}x" for row in rows], "empty": np.nan}
        return frame.astype({"test": str}).assign(**clutter)

    frame = training(seed)
    model = fit(kind, with_clutter(frame))
    later = with_clutter(FRESH).assign(tags="1,2", seen="31/01/2024")
    np.testing.assert_array_equal(chances(model, later), chances(fit(kind, frame)))


@each_kind
@pytest.mark.parametrize("is_large", [False, True], ids=["whole", "in parts"])
def test_a_file_of_any_kind_and_a_frame(kind, is_large, command, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(table, "PART_CELLS", 1000)
        monkeypatch.setattr(chunk, "CHUNK_CELLS", 300)
        monkeypatch.setattr(survey, "MAX_SAMPLE_ROWS", 400)
    frame = training(0)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    frame.to_csv(tmp_path / "rows.txt", sep=";", decimal=",", date_format="%d.%m.%y", encoding="utf-16")
    frame.to_parquet(tmp_path / "rows.parquet", row_group_size=170)
    frame.to_excel(tmp_path / "rows.xlsx", index=False)
    expected = chances(fit(kind, frame))
    model = "\n".join(f"{key} = {value!r}".replace("False", "false") for key, value in OPTIONS[kind].items())
    job_kind = "diglm" if kind == "diglm" else "constrained"
    for name in ("rows.csv", "rows.txt", "rows.parquet", "rows.xlsx"):
        (tmp_path / "job.toml").write_text(
            f'[data]\ntrain="{name}"\ntarget="hired"\n[model]\nkind="{job_kind}"\n{model}'
        )
        with monkeypatch.context() as patch:
            patch.setattr("karush.report.Report.save", lambda *_: None)
            result = command("fit", tmp_path / "job.toml")
        assert result.code == 0, result.err
        np.testing.assert_array_equal(chances(ks.load(tmp_path / "job.karush")), expected, err_msg=name)


@each_kind
@each_seed
def test_a_table_of_rows_and_the_same_as_counts(kind, seed):
    lines = training(seed)[:300]
    counts = np.random.default_rng(seed).integers(0, 5, len(lines))
    counted = fit(kind, lines, counts=counts)
    repeated = fit(kind, lines.loc[lines.index.repeat(counts)])
    assert_alike(chances(counted), chances(repeated))


def test_a_frame_in_float32_gets_the_same_decisions():
    model = fit("constrained", training(0))
    narrow = FRESH.astype({"test": "float32", "height": "float32"})
    np.testing.assert_array_equal(model.predict(narrow), model.predict(FRESH))
    narrow_model = fit("constrained", training(0).astype({"test": "float32", "height": "float32"}))
    np.testing.assert_array_equal(narrow_model.predict(FRESH), model.predict(FRESH))


@pytest.mark.parametrize("argument", ["y", "sample_weight", "counts"])
@pytest.mark.parametrize("estimator", [ConstrainedClassifier(), DIGLMRegressor()], ids=repr)
def test_the_same_index_in_another_order_is_refused(estimator, argument):
    frame = pd.DataFrame({"x": np.arange(20.0), "y": np.arange(20) % 2, "ones": 1})
    shuffled = frame.sample(frac=1, random_state=0)
    arguments = {"y": shuffled["y"], argument: frame["y" if argument == "y" else "ones"]}
    with pytest.raises(ks.InputError, match=f"{argument} has the same index as X, but in another order"):
        estimator.fit(shuffled[["x"]], **arguments)
