"""What ten times the size costs, in time and in peak memory above the idle process. Memory needs Linux and glibc."""

import ctypes
import gc
import statistics
from functools import partial
from pathlib import Path

import numpy as np

import karush as ks
from benchmarks.harness import Row, duration, time_calls, warm_up
from benchmarks.problems import convex
from benchmarks.problems.flows import normal_rows
from benchmarks.problems.nodes import MinKL, Pendulum, planted_qps, training_step
from benchmarks.problems.rates import EQUAL_RECALL, grouped_rows
from karush import flows, glm, nodes, rates
from karush.estimators import ConstrainedClassifier

GROWTH = 10
GOAL = 12
ROUNDS = 3
LONG_SECONDS = 1.0
"""A call that takes longer is timed once."""


def network_fit(rows=20_000, constraints=4):
    x, y, group = grouped_rows(rows, constraints)
    return partial(rates.fit, ks.MLP(hidden=(16,)), EQUAL_RECALL, x, y, groups={"group": group}, on_infeasible="keep")


def default_fit(rows=4000, columns=10):
    x, y, _ = grouped_rows(rows, 2, columns)
    return partial(ConstrainedClassifier("fpr()", ["recall() >= 0.8"]).fit, x, y)


def node_step(node, arrays):
    return training_step(ks.get_backend().name, node, [arrays])


def qp_step(samples):
    arrays, _ = planted_qps(np.random.default_rng(0), samples, 30)
    return node_step(nodes.QP(), arrays)


def convex_step(make_case, size):
    case = make_case(size)
    node = nodes.Convex(case.problem, case.parameters, [case.variable])
    return node_step(node, case.draw(np.random.default_rng(0), 1))


def flow_log_prob(rows):
    return partial(flows.SplineFlow(10).build(seed=0).log_prob, normal_rows(rows, 10))


def glm_fit(rows):
    x = normal_rows(rows, 20)
    return partial(glm.fit, x, np.random.default_rng(0).poisson(np.exp(0.3 * x[:, 0])), "poisson")


def uniform(*shape):
    return np.random.default_rng(0).uniform(0.1, 1, shape)


GROWING = [
    ("Default constrained fit: {} rows", 10_000, lambda n: default_fit(rows=n)),
    ("Default constrained fit: {} columns", 50, lambda n: default_fit(columns=n)),
    ("Constrained network: {} rows", 20_000, lambda n: network_fit(rows=n)),
    ("Constrained network: {} constraints", 20, lambda n: network_fit(constraints=n)),
    ("QPs of 30 variables: batch {}", 300, qp_step),
    ("A node of your own: batch {}", 300, lambda n: node_step(MinKL(), [uniform(n, 20)])),
    ("Linear MPC: horizon {}", 200, partial(convex_step, convex.mpc)),
    ("Nonlinear control, batch 8: horizon {}", 200, lambda n: node_step(Pendulum(n), [0.4 * uniform(8, 2)])),
    ("Total variation: {} points", 10_000, partial(convex_step, convex.total_variation)),
    ("DC power flow: {} buses", 300, partial(convex_step, convex.power_flow)),
    ("Sparsemax of 1,000 entries: batch {}", 500, lambda n: node_step(nodes.Sparsemax(), [uniform(n, 1000)])),
    ("Optimal transport: batch {}", 30, lambda n: node_step(nodes.OptimalTransport(), [uniform(n, 100, 100)])),
    ("A flow's `log_prob`: {} rows", 50_000, flow_log_prob),
    ("Poisson GLM: {} rows", 100_000, glm_fit),
]
"""The name of a case, its first size, and a function from a size to the call that is timed."""


def ten_times(run):
    for name, size, make_call in GROWING:
        small_call = make_call(size)
        warm_up(small_call)
        small = _median_seconds(small_call)
        large_call = make_call(GROWTH * size)
        peak = _peak_bytes(large_call)
        large = _median_seconds(large_call)
        growth = round(large / small, 1)
        value = f"{growth:.1f}\N{MULTIPLICATION SIGN}, to {duration(large)} and {peak / 1e6:,.0f} MB"
        yield Row(name.format(f"{size:,} to {GROWTH * size:,}"), value, misses=growth > GOAL)


def _median_seconds(call):
    times = [time_calls(call)[0]]
    while len(times) < ROUNDS and times[0] < LONG_SECONDS:
        times.append(time_calls(call)[0])
    return statistics.median(times)


def _peak_bytes(call):
    """The most that a call adds to the resident memory."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = resident_bytes("VmRSS")
    call()
    return resident_bytes("VmHWM") - before


def resident_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    kilobytes = next(int(line.split()[1]) for line in lines if line.startswith(field))
    return kilobytes * 1024
