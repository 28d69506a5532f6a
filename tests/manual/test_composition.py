"""The parts combine in ways that the library has no code for."""

import runpy
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(__file__).parents[2] / "examples" / "composition"


def run(name):
    assert len((FOLDER / f"{name}.py").read_text().splitlines()) < 40
    return runpy.run_path(str(FOLDER / f"{name}.py"))


def test_a_fair_diglm_still_samples_and_abstains(backend):
    made = run("fair_diglm")
    x, y, group = (made[name][:3000] for name in ("x", "y", "group"))
    decisions = made["model"].predict(x) > 0.5
    assert y[~group].mean() < y.mean() - 0.08
    assert decisions[~group].mean() >= decisions.mean() - 0.03
    assert np.mean(decisions == y) > 0.7
    np.testing.assert_allclose(made["samples"].mean(axis=0), x.mean(axis=0), atol=0.15)
    assert made["model"].is_outlier(np.array([[0.0, 1.0], [9.0, -9.0]])).tolist() == [False, True]


def test_a_network_with_a_node_meets_its_recall(backend):
    made = run("node_under_recall")
    decisions, y = made["classifier"].predict(made["x"]), made["y"]
    assert decisions[y].mean() >= 0.95
    assert np.mean(decisions != y) < 0.2


def test_a_flow_takes_the_mean_that_it_is_held_to(backend):
    made = run("flow_with_moment")
    assert made["x"].mean() < 3.05
    assert made["samples"].mean() == pytest.approx(3.3, abs=0.06)


def test_two_solvers_agree_on_a_problem_without_data(backend):
    made = run("problem_without_data")
    exact = 1 / 3 + np.array([4, 1, -5]) / 42**0.5 * (2 / 3) ** 0.5
    np.testing.assert_allclose([made["by_karush"], made["by_scipy"]], [exact, exact], atol=1e-4)


def test_one_job_runs_on_each_backend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    errors = run("either_backend")["errors"]
    assert errors["torch"] == pytest.approx(errors["tensorflow"], abs=0.003)
    assert errors["torch"] < 0.14
