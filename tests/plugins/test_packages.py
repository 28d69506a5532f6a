"""Plugin packages, built and installed by pip: those that `karush new-plugin` writes, and the one in examples/."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import karush as ks
from karush import flows, glm, nodes, rates, testing
from karush.cli.scaffold import SUMMARIES, write_plugin
from karush.core import registry

EXAMPLE = Path(__file__).parents[2] / "examples" / "karush-robust"
random = np.random.default_rng(0)
X = random.normal(size=(400, 2))
Y = 2 * X[:, 0] + 0.3 * random.standard_t(5, 400)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("plugins")
    folders = [root / f"my-{kind}" for kind in SUMMARIES]
    for folder, kind in zip(folders, SUMMARIES, strict=True):
        write_plugin(folder, kind)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", root / "site", *folders, EXAMPLE], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root / "site")
        registry._installed.cache_clear()
        yield folders
    registry._installed.cache_clear()


@pytest.mark.parametrize("kind", SUMMARIES)
def test_a_new_plugin_is_listed_and_passes_its_tests(folders, command, kind):
    listed = {row["name"]: row for row in json.loads(command("plugins", "--json").out)}[f"my_{kind}"]
    provider = f"my-{kind}".replace("_", "-")
    expected = {"kind": kind.removeprefix("closed_form_"), "provider": provider, "version": "0.1.0", "unavailable": ""}
    assert expected.items() <= listed.items()
    tests = {}
    source = folders[0].parent / f"my-{kind}" / "tests" / "test_component.py"
    exec(source.read_text(), tests)  # noqa: S102
    tests["test_it_keeps_the_promises_of_its_kind"]()
    tests["test_it_is_found_by_name"]()


def test_new_plugins_work_by_name(folders, backend):
    problem = rates.RateProblem(rates.error(), [rates.recall() >= 0.98])
    classifier = rates.fit(
        ks.MLP(()), problem, X, Y > 0, solver="my_solver", selector="my_selector", on_infeasible="keep"
    )
    assert classifier.predict(X)[Y > 0].mean() >= 0.97
    node = ks.create("node", "my_node", solver="my_node_solver")
    assert isinstance(node, nodes.Node)
    np.testing.assert_allclose(node(np.array([1.0, 2.0])), [0, 1], atol=1e-9)
    model = ks.DIGLM(flows.SplineFlow(2, layers=1, layer="my_flow"), "my_glm").fit(X, Y, steps=300)
    assert np.abs(model.predict(X) - 2 * X[:, 0]).mean() < 0.15


def test_a_new_rate_surrogate_and_model_serve_a_fit_and_its_file(folders, backend, tmp_path):
    is_far = np.abs(X[:, 0]) + 0.3 * X[:, 1] ** 3 > 1
    problem = rates.RateProblem("fnr()", ["my_rate() <= 0.1"])
    classifier = rates.fit(ks.create("model", "my_model"), problem, X, is_far, surrogate="my_surrogate", steps=200)
    decisions = classifier.predict(X)
    assert is_far[decisions].mean() >= 0.9
    assert decisions[is_far].mean() > 0.7
    classifier.save(tmp_path / "model.karush")
    np.testing.assert_array_equal(ks.load(tmp_path / "model.karush").predict(X), decisions)


def test_a_new_link_and_closed_form_node_work_by_name(folders):
    counts = np.random.default_rng(1).poisson(np.logaddexp(0, 3 + 2 * X[:, 0]))
    np.testing.assert_allclose(glm.fit(X, counts, glm.Poisson("my_link")).coefficients, [2, 0], atol=0.3)
    np.testing.assert_allclose(ks.create("node", "my_closed_form_node")(np.array([3.0, 4.0])), [0.6, 0.8])


@pytest.mark.parametrize("name", ["json", "numpy", "2fast", "class", "naïve"])
def test_a_name_that_cannot_be_a_new_package_is_refused(tmp_path, name):
    with pytest.raises(ks.InputError, match=r"installed already|cannot be"):
        write_plugin(tmp_path / name, "glm")
    assert not list(tmp_path.iterdir())


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "README.md").write_text("notes")
    with pytest.raises(ks.InputError, match="exists already"):
        write_plugin(tmp_path / "mine", "glm")
    assert (tmp_path / "mine" / "README.md").read_text() == "notes"


def test_the_example_plugin_conforms(folders):
    testing.check_glm("student_t")
    testing.check_flow("sinh_arcsinh")
    np.testing.assert_allclose(ks.create("glm", "student_t").log_likelihood(X[:, 0], Y), stats.t(5).logpdf(Y - X[:, 0]))


def test_the_example_plugin_serves_a_job_and_its_saved_model(folders, command, backend, tmp_path, monkeypatch):
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": Y})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    model = 'kind = "diglm"\nfamily = "student_t"\nlayer = "sinh_arcsinh"\nlayers = 1\nsteps = 300'
    job = f'backend = "{backend.name}"\n[data]\ntrain = "rows.csv"\ntarget = "y"\n[model]\n{model}'
    (tmp_path / "job.toml").write_text(job)
    assert command("fit", tmp_path / "job.toml").code == 0
    on_torch, on_tensorflow = (ks.load(tmp_path / "job.karush", backend=name) for name in ("torch", "tensorflow"))
    assert type(on_torch.model_.family).__name__ == "StudentT"
    np.testing.assert_allclose(on_torch.predict(frame), on_tensorflow.predict(frame))
    assert np.abs(on_torch.predict(frame) - 2 * X[:, 0]).mean() < 0.15

    monkeypatch.setattr(registry, "_installed", list)
    failed = command("predict", tmp_path / "job.karush", tmp_path / "rows.csv")
    assert (failed.code, failed.err.count("\n")) == (2, 1)
    assert "job.karush" in failed.err
    assert "'sinh_arcsinh'" in failed.err
    assert "install that plugin" in failed.err
