import numpy as np
import pandas as pd
import pytest
from people import people

import karush as ks
from karush.estimators import DIGLMClassifier, DIGLMRegressor

FRAME, FRESH = people(3000), people(3000, seed=1)
SMALL = {"layers": 1, "hidden": (16,), "steps": 400}


@pytest.fixture(scope="module", params=["torch", "tensorflow"])
def fitted(request):
    partly = FRAME["hired"].where(FRAME.index % 5 > 0)
    return DIGLMClassifier(backend=request.param, **SMALL).fit(FRAME.drop(columns="hired"), partly)


def test_it_predicts_from_a_partly_labelled_raw_table(fitted):
    assert fitted.classes_.tolist() == ["no", "yes"]
    assert fitted.score(FRESH, FRESH["hired"]) > 0.78


def test_samples_are_rows_like_the_training_ones(fitted):
    columns, labels = fitted.sample(3000, random_state=0)
    drawn = pd.DataFrame(columns)
    assert list(drawn) == ["sex", "job", "test", "height", "zip", "joined"]
    assert (set(drawn["zip"]), set(labels)) == (set(FRAME["zip"]), {"no", "yes"})
    assert drawn["joined"].between(FRAME["joined"].min(), FRAME["joined"].max()).all()
    assert drawn["height"].isna().mean() == pytest.approx(0.1, abs=0.04)
    assert drawn["height"].dropna().between(120, 220).all()


def test_strange_rows_are_outliers(fitted):
    assert 0.02 < fitted.is_outlier(FRESH).mean() < 0.09
    assert fitted.is_outlier(FRESH[:50].assign(job="astronaut")).all()
    assert fitted.is_outlier(FRESH[:50].assign(height=1.7)).all()


@pytest.mark.parametrize("target", ["torch", "tensorflow"])
def test_a_saved_estimator_is_the_same_on_either_backend(fitted, target, tmp_path):
    fitted.save(tmp_path / "model.karush")
    loaded = ks.load(tmp_path / "model.karush", backend=target)
    for method in ("predict", "predict_proba", "is_outlier"):
        np.testing.assert_array_equal(getattr(loaded, method)(FRESH), getattr(fitted, method)(FRESH))


def test_an_offset_column_scales_a_count(backend):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"risk": random.normal(size=2000), "log_years": random.uniform(0, 2, 2000)})
    rate = np.exp(0.5 * frame["risk"] + frame["log_years"])
    model = DIGLMRegressor("poisson", offset="log_years", **SMALL).fit(frame, counts := random.poisson(rate))
    assert np.median(np.abs(model.predict(frame) / rate - 1)) < 0.08
    np.testing.assert_allclose(
        model.predict(frame.assign(log_years=frame["log_years"] + 1)) / np.e, model.predict(frame)
    )
    lower, upper = model.predict_interval(frame, 0.8).T
    assert 0.8 <= np.mean((lower <= counts) & (counts <= upper)) < 0.95
