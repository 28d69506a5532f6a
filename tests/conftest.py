import os

import pytest
from hypothesis import HealthCheck, settings

import karush as ks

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
