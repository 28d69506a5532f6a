"""Two workers on loopback, beside one process."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from workers import fits

import karush as ks

MATCHING = ["same_rows", "shards", "reordered", "diglm"]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def launch(backend, folder, *names):
    """Runs two workers until one fails or both are done, and gives the exit code."""
    arguments, log = [fits.__file__, backend, str(folder), *names], {"stderr": subprocess.STDOUT}
    with (folder / "log").open("a") as log["stdout"]:
        if backend == "torch":
            options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
            command = [sys.executable, "-m", "torch.distributed.run", *options, *arguments]
            return subprocess.run(
                command, timeout=300, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, **log
            ).returncode
        cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
        configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}}) for rank in range(2)]
        chief, other = (
            subprocess.Popen([sys.executable, *arguments], env={**os.environ, "TF_CONFIG": each}, **log)
            for each in configs
        )
        try:
            return other.wait(300) or chief.wait(60)
        finally:
            for process in (chief, other):
                process.kill()
                process.wait()


@pytest.fixture(scope="module", params=["torch", "tensorflow"])
def ran(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    first = launch(request.param, folder, *MATCHING, "regressor", "whole", "disagreeing", "killed")
    second = launch(request.param, folder, "resumed")
    assert (first != 0, second) == (True, 0), (folder / "log").read_text()[-5000:]

    def results(name):
        assert Path(folder, f"{name}-1.json").exists(), (folder / "log").read_text()[:5000]
        return [json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in range(2)]

    return SimpleNamespace(backend=request.param, folder=folder, results=results)


@pytest.mark.parametrize("name", MATCHING)
def test_two_workers_match_one_process(ran, name):
    chief, other = ran.results(name)
    with ks.use_backend(ran.backend):
        single = fits.run(name, None)
    assert chief == other
    if name == "same_rows":
        assert (single.pop("ran on"), chief["ran on"]) == ([1, 0], [0, 1])
    for key, wanted in single.items():
        np.testing.assert_allclose(chief[key], wanted, rtol=1e-7, atol=1e-9, err_msg=key)


def test_two_workers_fit_the_regressor_of_one_process(ran):
    """It trains in float32, so the workers' sums round differently."""
    chief, other = ran.results("regressor")
    with ks.use_backend(ran.backend):
        single = fits.run("regressor", None)
    assert chief == other
    for key, wanted in single.items():
        np.testing.assert_allclose(chief[key], wanted, rtol=1e-4, atol=1e-4, err_msg=key)


def test_a_fit_resumes_to_the_same_result_after_a_worker_is_killed(ran):
    for resumed, whole in zip(ran.results("resumed"), ran.results("whole"), strict=True):
        assert resumed.pop("steps") == [30, 40]
        assert resumed == whole


def test_only_the_chief_writes(ran):
    assert [folder.name for folder in ran.folder.glob("checkpoint-*")] == ["checkpoint-0"]


def test_different_calls_are_refused_unless_each_worker_fits_alone(ran):
    results = ran.results("disagreeing")
    assert [each["rows"] for each in results] == [601, 600]
    for errors in results:
        assert "workers differ in their data, settings or model" in errors["seed"]
        assert "an estimator needs all rows" in errors["table"]
        assert "the same number of rows" in errors["length"]
        assert "took different steps" in errors["rate"]
