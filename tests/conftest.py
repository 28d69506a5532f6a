import os
import signal
import sys
import warnings
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

import karush as ks
from karush.cli import main

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.pop("KARUSH_BACKEND", None)

# The `backend` fixture holds no state that one example could leave for the next.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["torch", "tensorflow"])
def backend(request):
    with ks.use_backend(request.param) as chosen:
        yield chosen


@pytest.fixture
def little_memory(monkeypatch):
    """Makes a table of a few thousand rows too large to hold."""
    for name, value in {"BLOCK_ROWS": 1500, "BLOCK_BYTES": 2**15, "MOST_ROWS": 2500, "MOST_BYTES": 2**17}.items():
        monkeypatch.setattr(f"karush.plugins.training.lazy.{name}", value)


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `karush` in this process, and gives its exit code and what it printed."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["karush", *map(str, arguments)])
        capsys.readouterr()
        with warnings.catch_warnings(), pytest.raises(SystemExit) as exited:
            main()
        return SimpleNamespace(code=exited.value.code, **capsys.readouterr()._asdict())

    return run
