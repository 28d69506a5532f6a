import copy
import os
import signal
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

import karush as ks
from karush.cli import main

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "Agg")
# Small problems would otherwise never reach the compiled kernels. jit/test_interpreted covers the other way.
os.environ.setdefault("KARUSH_COMPILE", "always")
os.environ.pop("KARUSH_BACKEND", None)

# The `backend` fixture holds no state that one example could leave for the next.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Whole fits, subprocesses and the manual.
SLOW = """
backends/test_integration backends/test_repeated_fits cli/test_commands cli/test_report data/test_streams
audit/test_trade_offs cli/test_density_commands cli/test_density_report cli/test_reason_codes
density/test_density density/test_samples flows/test_missing
diglm/test_diglm diglm/test_invariance diglm/test_safety estimators/test_constrained
estimators/test_constrained_defaults estimators/test_diglm estimators/test_diglm_distribution
estimators/test_invariance estimators/test_scikit_learn diglm/test_conformal
flows/test_spline_flow manual/test_composition manual/test_demo manual/test_docs manual/test_docstrings
nodes/test_convex_outputs nodes/test_declarative nodes/test_examples nodes/test_existence nodes/test_frameworks
nodes/test_geometry nodes/test_reference nodes/test_scales nodes/test_sparse plugins/test_conformance
plugins/test_packages rates/test_assurance rates/test_certificates rates/test_convergence rates/test_fit
rates/test_own_models rates/test_precision_floors rates/test_reference serving/test_no_framework training/test_devices
workers/test_workers estimators/test_panels rates/test_individuals
"""


def pytest_collection_modifyitems(items):
    slow = {Path(__file__).parent / f"{name}.py" for name in SLOW.split()}
    for item in items:
        if item.path in slow:
            item.add_marker(pytest.mark.slow)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where torch's tensors and new parameters go, such as cuda")


@pytest.fixture(scope="session", autouse=True)
def device(request):
    """Karush's own tensors are not moved, so one that fails to follow the parameters is an error."""
    if (chosen := request.config.getoption("--device")) == "cpu":
        yield chosen
        return
    kind = type(ks.get_backend(backend="torch"))
    make = kind.variable

    def variable(self, value, trainable=True, device=None):
        return make(self, value, trainable, device or chosen)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "variable", variable)
        yield chosen


@pytest.fixture(params=["torch", "tensorflow"])
def backend(request, device):
    with ks.use_backend(request.param) as chosen:
        if request.param == "torch" and device != "cpu":
            on_host, chosen = chosen.tensor, copy.copy(chosen)
            chosen.tensor = lambda *given, **options: on_host(*given, **options).to(device)
        yield chosen


@pytest.fixture
def little_memory(monkeypatch):
    """Makes a table of a few thousand rows too large to hold."""
    for name, value in {"BLOCK_ROWS": 1500, "BLOCK_BYTES": 2**15, "MAX_ROWS": 2500, "MAX_BYTES": 2**17}.items():
        monkeypatch.setattr(f"karush.toolkit.data.lazy.{name}", value)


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
