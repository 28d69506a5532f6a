"""The order in which a backend is chosen, and what a user is told when that fails."""

import functools
import importlib.util
import subprocess
import sys
import threading

import numpy as np
import pytest

import karush as ks
from karush.core import dispatch


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    ks.use_backend(None)


@pytest.fixture
def hide(monkeypatch):
    def hide(*modules):
        find = importlib.util.find_spec
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name in modules else find(name))
        # Caches of its own, since clearing the real ones would give later tests a second instance of each backend.
        for name in ("_named", "_first_installed"):
            monkeypatch.setattr(dispatch, name, functools.cache(getattr(dispatch, name).__wrapped__))
        monkeypatch.setattr(dispatch, "_owners", {})

    return hide


@pytest.mark.parametrize(("one", "other"), [("torch", "tensorflow"), ("tensorflow", "torch")])
def test_each_source_overrides_the_ones_after_it(folder, monkeypatch, one, other):
    assert ks.get_backend().name == "torch"
    (folder / "pyproject.toml").write_text(f'[tool.karush]\nbackend = "{one}"')
    assert ks.get_backend().name == one
    (folder / "karush.toml").write_text(f'backend = "{other}"')
    assert ks.get_backend().name == other
    monkeypatch.setenv("KARUSH_BACKEND", one)
    assert ks.get_backend().name == one
    ks.use_backend(other)
    assert ks.get_backend().name == other
    asked = ks.get_backend(np.ones(1), backend=one)
    assert asked.name == one
    assert ks.get_backend(asked.tensor([1.0])).name == one


def test_a_block_restores_the_choice_and_leaves_other_threads_alone():
    seen = []
    ks.use_backend("torch")
    with pytest.raises(ZeroDivisionError), ks.use_backend("tensorflow"):
        with ks.use_backend("torch"):
            seen.append(ks.get_backend().name)
        seen.append(ks.get_backend().name)
        thread = threading.Thread(target=lambda: seen.append(ks.get_backend().name))
        thread.start()
        thread.join()
        raise ZeroDivisionError
    assert [*seen, ks.get_backend().name] == ["torch", "tensorflow", "torch", "torch"]


def test_a_model_keeps_the_backend_of_its_first_use():
    with ks.use_backend("tensorflow"):
        model = ks.MLP()
        model(np.ones((1, 2)))
    assert ks.get_backend(model).name == "tensorflow"
    with pytest.raises(ks.InputError, match="mix"):
        model(ks.get_backend(backend="torch").tensor([[1.0, 2.0]]))
    with pytest.raises(ks.InputError, match=r"backend='torch' was asked for.*on tensorflow"):
        ks.get_backend(model, backend="torch")


@pytest.mark.parametrize(("typed", "meant"), [("pytorch", "torch"), ("TensorFlow", "tensorflow")])
def test_a_misspelt_name_gets_the_nearest_and_its_source(folder, monkeypatch, typed, meant):
    with pytest.raises(ks.InputError, match=f"Did you mean '{meant}'"):
        ks.use_backend(typed)
    (folder / "karush.toml").write_text(f'backend = "{typed}"')
    with pytest.raises(ks.InputError, match=rf"Did you mean '{meant}'.*karush\.toml"):
        ks.get_backend()
    monkeypatch.setenv("KARUSH_BACKEND", typed)
    with pytest.raises(ks.InputError, match=f"Did you mean '{meant}'.*KARUSH_BACKEND"):
        ks.get_backend()


@pytest.mark.parametrize(
    ("text", "cause"),
    [('bakend = "torch"', "Did you mean 'backend'"), ("backend = torch", "line 1"), ("backend = 3", "got 3")],
)
def test_a_bad_config_file_is_named_with_its_cause(folder, text, cause):
    (folder / "karush.toml").write_text(text)
    with pytest.raises(ks.InputError, match=rf"karush\.toml.*{cause}"):
        ks.get_backend()


def test_a_missing_framework_says_how_to_install_it(hide):
    hide("torch")
    assert ks.get_backend().name == "tensorflow"
    with pytest.raises(ks.KarushError, match=r'pip install "\.\[torch\]"'):
        ks.use_backend("torch")
    hide("tensorflow")
    with pytest.raises(ks.KarushError, match=r"none is installed.*\[torch\].*\[tensorflow\]"):
        ks.get_backend()


def test_importing_karush_loads_nothing_heavy():
    listing = "import karush, sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", listing], capture_output=True, text=True, check=True).stdout.split()
    assert "karush" in loaded
    assert not {"torch", "tensorflow", "keras", "cvxpy", "sklearn", "matplotlib", "scipy", "numba"} & set(loaded)
