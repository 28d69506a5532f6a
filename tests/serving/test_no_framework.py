"""Saved models answer in a process that has no framework as they did on the one that trained them."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import karush as ks
from karush import flows, rates
from karush.estimators import DIGLMRegressor, TableDensity

VERSION_1 = Path(__file__).parents[1] / "files" / "version-1"
TABLE = pd.read_csv(VERSION_1 / "rows.csv", dtype={"zip": str})
X = np.column_stack([TABLE["test"], TABLE["height"].fillna(0), TABLE["job"] == "pilot"])


@pytest.fixture
def serve(tmp_path):
    def run(calls, mode):
        request = tmp_path / "request"
        reply = tmp_path / "reply"
        request.write_bytes(pickle.dumps(calls))
        program = Path(__file__).with_name("server.py")
        subprocess.run([sys.executable, program, request, reply, mode], check=True)
        return pickle.loads(reply.read_bytes())  # noqa: S301

    return run


def rows(count, seed):
    random = np.random.default_rng(seed)
    x = np.column_stack([random.normal(50, 10, count), random.normal(size=count), random.integers(2, size=count)])
    return x, x[:, 1] + x[:, 2] + random.normal(size=count)


def test_models_from_a_framework_answer_alike_without_it(backend, serve, tmp_path):
    x, y = rows(300, seed=0)
    new_x, _ = rows(500, seed=1)
    problem = rates.RateProblem("error()", ["positive_rate() <= 0.4"])
    options = {"steps": 30, "on_infeasible": "keep"}
    classes = np.digitize(y, [0, 1])
    diglm = ks.DIGLM(flows.SplineFlow(3, layers=1, hidden=(8,))).fit(x, y > 0, steps=5)
    network = ks.MLP((8,)).build(seed=0)
    network.prepare(x)
    models = {
        "network_thresholds": rates.fit(network, problem, x, y > 0, solver="thresholds"),
        "binary": rates.fit(ks.MLP((8,)), problem, x, y > 0, **options),
        "classes": rates.fit(ks.MLP((), outputs=3), rates.RateProblem("error()"), x, classes, **options),
        "thresholds": rates.fit(diglm, problem, x, y > 0, solver="thresholds"),
        "diglm": diglm,
        "mixture": ks.DIGLMMixture([(1, diglm), (2, diglm)]),
    }
    predictions = [(name, "predict", [new_x], {}) for name in models]
    models["density"] = TableDensity(hidden=(8,), steps=5).fit(x)
    for name, model in models.items():
        model.save(tmp_path / name)
    calls = [
        *predictions,
        ("density", "log_prob", [new_x], {}),
        ("density", "is_outlier", [new_x], {}),
        ("density", "impute", [new_x[:5] * [1, np.nan, 1]], {}),
        ("density", "sample", [20], {"given": {"x2": 1}, "random_state": 0}),
        ("binary", "decision_probability", [new_x], {}),
        ("diglm", "log_prob", [new_x], {}),
        ("diglm", "is_outlier", [new_x], {}),
        ("diglm", "sample", [20], {"seed": 0}),
        ("mixture", "sample", [20], {"seed": 0}),
    ]

    reply = serve([(tmp_path / name, *call) for name, *call in calls], "hide")

    assert not reply["available"]
    for (name, method, arguments, keywords), found in zip(calls, reply["answers"], strict=True):
        np.testing.assert_equal(found, getattr(models[name], method)(*arguments, **keywords), f"{name}.{method}")


def test_a_regressor_gives_intervals_and_fills_missing_values_without_a_framework(serve, tmp_path):
    x, y = rows(300, seed=0)
    model = DIGLMRegressor("flow", layers=1, hidden=(8,), steps=14).fit(x, y**2)
    model.save(tmp_path / "model")
    new_x = np.where(np.eye(10, 3), np.nan, x[:10])
    calls = [(method, [new_x], {}) for method in ("predict", "predict_interval", "impute")]
    calls.append(("sample", [5], {"given": {"x2": 1}, "random_state": 0}))

    reply = serve([(tmp_path / "model", *call) for call in calls], "hide")

    assert not reply["available"]
    for (method, arguments, keywords), found in zip(calls, reply["answers"], strict=True):
        np.testing.assert_equal(found, getattr(model, method)(*arguments, **keywords), method)


@pytest.mark.parametrize("mode", ["hide", "leave"])
def test_version_1_files_answer_as_they_did_and_import_no_framework(mode, serve):
    saved = json.loads((VERSION_1 / "answers.json").read_text())
    calls = []
    expected = []
    for name, answers in saved.items():
        method = "log_prob" if name == "flow" else "predict"
        is_estimator = name.endswith(("_classifier", "_regressor"))
        x = TABLE if is_estimator else X[:, :1] if name == "thresholds" else X
        options = {"groups": TABLE} if name in ("classifier", "thresholds") else {}
        calls.append((VERSION_1 / f"{name}.karush", method, [x], options))
        expected.append(answers[method])

    reply = serve(calls, mode)

    assert not reply["imported"]
    assert bool(reply["available"]) == (mode == "leave")
    for name, found, wanted in zip(saved, reply["answers"], expected, strict=True):
        assert found.tolist() == (pytest.approx(wanted, rel=1e-5) if isinstance(wanted[0], float) else wanted), name


def test_what_needs_a_framework_says_what_to_install(serve):
    flow = VERSION_1 / "flow.karush"
    reply = serve([(flow, "fit", [X], {}), (flow, "parameters", [], {})], "hide")
    for message in reply["answers"]:
        assert "none is installed" in message
        assert 'pip install ".[torch]"' in message
