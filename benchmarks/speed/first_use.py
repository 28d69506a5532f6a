"""First calls after an install, each in a fresh process that has an empty kernel cache.

The processes are forked from one that has imported the framework, pandas and cvxpy, so those imports are not timed.
"""

import multiprocessing
import os
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import karush as ks
from benchmarks.harness import Row, duration, time_calls
from benchmarks.problems import convex
from benchmarks.problems import first_calls as jobs

MAX_COMPILE_SECONDS = 2.0
MAX_TIMES_THE_PEER = 2.0

SMALL_JOBS = {
    "128 QPs of 10 variables": partial(jobs.qp, 128, 10),
    "4 QPs of 100 variables": partial(jobs.qp, 4, 100),
    "256 LPs": jobs.lp,
    "A `DeclarativeNode` that rolls out 20 steps": jobs.rollout,
    "Four nodes of the gallery": jobs.gallery,
    "A flow, 100 steps": jobs.flow_fit,
    "`glm.fit` on 1,000 rows": jobs.glm_fit,
    "Constrained trees on 1,000 rows": jobs.constrained_fit,
    "An audit of 1,000 rows": jobs.audit,
}
CONVEX_JOBS = {
    "`Convex`: one safety filter": (convex.safety_filter, 1),
    "`Convex`: 32 portfolios of 100 assets": (partial(convex.portfolio, 100), 32),
    "`Convex`: 32 SOCPs of 20 variables": (partial(convex.robust_regression, 20), 32),
}


def first_calls(run):
    for case, set_up in SMALL_JOBS.items():
        yield wait_for_compiler(case, run, set_up)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.karush"
        jobs.constrained_fit()().save(path)
        yield wait_for_compiler("Loading those trees and predicting a row", run, partial(jobs.load_and_predict, path))

    for case, problem in CONVEX_JOBS.items():
        ours = in_fresh_process(run.backend, time_call, partial(jobs.convex, *problem, by_peer=False))
        if run.backend != "torch":
            yield Row(case, duration(ours))
            continue
        peer = in_fresh_process(run.backend, time_call, partial(jobs.convex, *problem, by_peer=True))
        misses = ours > MAX_TIMES_THE_PEER * peer
        yield Row(case, duration(ours), f"cvxpylayers {duration(peer)}", "twice the peer's time", misses)


def wait_for_compiler(case, run, set_up):
    seconds, compiling = in_fresh_process(run.backend, time_call_and_numba, set_up)
    # TensorFlow's own tracing and compiling cannot be told from its work, so there the whole call counts.
    wait = seconds if run.backend == "tensorflow" else compiling
    value = f"{duration(seconds)}; {compiling:.1f} s in Numba"
    return Row(case, value, goal=f"A wait of {MAX_COMPILE_SECONDS:g} s", misses=wait > MAX_COMPILE_SECONDS)


def time_call(set_up):
    return time_calls(set_up())[0]


def time_call_and_numba(set_up):
    """The seconds of a call, which include importing Numba, and how many of them Numba's compiler took."""
    call = set_up()
    compiling = []

    def watched_call():
        from numba.core import event

        with event.install_timer("numba:compiler_lock", compiling.append):
            call()

    return time_calls(watched_call)[0], sum(compiling)


def in_fresh_process(backend, measure, set_up):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([backend, "pandas", "cvxpy"])
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, context, start, (backend, cache)) as pool:
        return pool.submit(measure, set_up).result()


def start(backend, cache):
    warnings.simplefilter("ignore")
    os.environ["NUMBA_CACHE_DIR"] = cache
    os.environ["KARUSH_COMPILE"] = "auto"
    ks.use_backend(backend)
    ks.get_backend()
