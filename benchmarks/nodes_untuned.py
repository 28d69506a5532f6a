"""Times what no peer is raced on: every node and node solver, first calls, growth with size, and long runs."""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import options

chosen = options(__doc__, ["untuned", "solvers", "cold", "scaling", "steady"])

import cvxpy as cp  # noqa: E402
import numpy as np  # noqa: E402
from nodes_cases import MinKL, planted_qps, step_of  # noqa: E402

import karush as ks  # noqa: E402
from karush import nodes, ops  # noqa: E402

random = np.random.default_rng(0)


def seconds(function, budget=0.3):
    """The first call, and the median of later ones. The calls between them let any trace be made."""
    times = []
    while len(times) < 4 or (sum(times[1:]) < budget and len(times) < 200):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return times[0], statistics.median(times[len(times) // 2 :])


def row(*cells):
    print("| " + " | ".join(f"{x * 1e3:,.2f} ms" if isinstance(x, float) else x for x in cells) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def vectors(samples, size):
    return [random.normal(size=(samples, size))]


def positive(samples, size):
    return [random.uniform(0.1, 10, (samples, size))]


def qps(samples, size, rows=None):
    return planted_qps(random, samples, size, rows)[0]


def lps(samples, size):
    matrix = np.concatenate([random.normal(size=(size, size)), np.eye(size), -np.eye(size)])
    return [*vectors(samples, size), matrix, np.ones(3 * size)]


def regressions(samples, size):
    return [random.normal(size=(samples, 4 * size, size)), *vectors(samples, 4 * size)]


def matrices(samples, size):
    return [random.normal(size=(samples, size, size))]


def features(samples, size):
    """Four times as many points as channels."""
    return [random.normal(size=(samples, 4 * size, size))]


def correspondences(samples, size):
    points = random.uniform(-1, 1, (samples, size, 3))
    seen = points + np.array([0, 0, 5])
    return [seen[..., :2] / seen[..., 2:] + random.normal(size=(samples, size, 2)) / 1000, points]


class CubeRoot(nodes.Root):
    def residual(self, x, u):
        return u**3 - x

    def start(self, x):
        return ops.ones_like(x)


class Equilibrium(nodes.FixedPoint):
    def __init__(self, size):
        self.weight = 0.9 * random.normal(size=(size, size)) / size**0.5

    def step(self, x, u):
        return ops.tanh(ops.matmul(self.weight, u) + x)

    def start(self, x):
        return ops.zeros_like(x)


def in_ball(size, **settings):
    x, u = cp.Parameter(size), cp.Variable(size)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(u - x)), [cp.norm(u) <= 1, u >= 0])
    return nodes.Convex(problem, [x], [u], **settings)


class InPolytope(nodes.DeclarativeNode):
    def __init__(self, size, rows):
        self.matrix = random.normal(size=(rows, size))

    def objective(self, x, u):
        return ops.sum(ops.cosh(u - x))

    def inequalities(self, x, u):
        return ops.matmul(self.matrix, u) - 1

    def start(self, x):
        return ops.zeros_like(x)


CASES = {
    "Sparsemax": (lambda _: nodes.Sparsemax(), vectors, (1000, 1000)),
    "L1Ball": (lambda _: nodes.L1Ball(), vectors, (1000, 1000)),
    "L2Ball": (lambda _: nodes.L2Ball(), vectors, (1000, 1000)),
    "LInfBall": (lambda _: nodes.LInfBall(), vectors, (1000, 1000)),
    "SoftTopK": (lambda _: nodes.SoftTopK(2), vectors, (1000, 1000)),
    "RobustPool, huber": (lambda _: nodes.RobustPool(), vectors, (1000, 1000)),
    "RobustPool, pseudo_huber": (lambda _: nodes.RobustPool("pseudo_huber"), vectors, (1000, 1000)),
    "RobustPool, welsch": (lambda _: nodes.RobustPool("welsch"), vectors, (1000, 1000)),
    "RobustVectorPool, huber": (lambda _: nodes.RobustVectorPool(), features, (16, 128)),
    "RobustVectorPool, welsch": (lambda n: nodes.RobustVectorPool("welsch", n**0.5), features, (16, 128)),
    "Eigenvectors, the top one": (lambda _: nodes.Eigenvectors(1), matrices, (32, 128)),
    "PnP": (lambda _: nodes.PnP(), correspondences, (32, 100)),
    "LeastSquares": (lambda _: nodes.LeastSquares(), regressions, (100, 50)),
    "OptimalTransport": (lambda _: nodes.OptimalTransport(), lambda b, n: [random.random((b, n, n))], (4, 500)),
    "QP": (lambda _: nodes.QP(), qps, (4, 400)),
    "QP, linear": (lambda _: partial(nodes.QP(), None), lps, (100, 30)),
    "Convex": (in_ball, vectors, (100, 50)),
    "DeclarativeNode": (lambda _: MinKL(), positive, (100, 50)),
    "Root": (lambda _: CubeRoot(), positive, (100, 50)),
    "FixedPoint": (Equilibrium, vectors, (16, 1000)),
}
"""How to make each node and its inputs, and the batch and size that count as large."""


def untuned(backend):
    header(f"Node on {backend}", "Batch, size", "First call", "Forward and backward", "Eager", "NumPy, forward")
    for name, (make, draw, large) in CASES.items():
        for samples, size in ((1, 5), (100, 5), large):
            node, arrays = make(size), draw(samples, size)
            first, step = seconds(step_of(backend, node, arrays))
            eager = seconds(step_of("eager", node, arrays))[1] if backend == "tensorflow" else ""
            row(name, f"{samples}, {size}", first, step, eager, seconds(partial(node, *arrays))[1])


def solvers(backend):
    header(f"Solver on {backend}", "Batch, size", "First call", "Forward and backward")
    kinds = [(partial(nodes.QP, solver=name), qps, name) for name in ("newton", "daqp", "cvxpy", "scipy")]
    kinds += [(partial(MinKL, solver=name), positive, name) for name in ("newton", "scipy")]
    for make, draw, name in kinds:
        for samples, size in ((1, 5), (20, 5), (10, 30)):
            times = seconds(step_of(backend, make(), draw(samples, size)))
            row(f"{name}, {make.func.__name__}", f"{samples}, {size}", *times)


FIRST_CALL = """
import time, numpy as np, karush as ks
from karush import nodes
from nodes_cases import MinKL, planted_qps, step_of
ks.use_backend("{backend}")
x = np.arange(1.0, 16).reshape(3, 5)
start = time.perf_counter()
step_of("{backend}", {call})()
print(time.perf_counter() - start)
"""


def cold(backend):
    header(f"First call in a new process, on {backend}", "After an install", "With Numba's cache")
    calls = {
        "Sparsemax": "nodes.Sparsemax(), [x]",
        "OptimalTransport": "nodes.OptimalTransport(), [x]",
        "QP": "nodes.QP(), planted_qps(np.random.default_rng(0), 3, 5)[0]",
        "DeclarativeNode": "MinKL(), [x]",
    }
    for name, call in calls.items():
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", FIRST_CALL.format(backend=backend, call=call)]
            run = partial(
                subprocess.check_output, cwd=Path(__file__).parent, env=os.environ | {"NUMBA_CACHE_DIR": cache}
            )
            row(name, float(run(command)), float(run(command)))


def memory(field):
    """Of this process, in bytes. It needs Linux."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


def peak(function):
    """The most that a call adds to the memory in use."""
    import ctypes

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    function()
    return memory("VmHWM") - before


GROWING = {
    # Past the cache, and past the size at which malloc maps fresh pages, any array operation slows down.
    "No node, 2 x of n = 1,000: batch 500": lambda k: (lambda x: 2 * x, vectors(500 * k, 1000)),
    "QP, n = m = 30: batch 300": lambda k: (nodes.QP(), qps(300 * k, 30)),
    "QP, 128 of n = 20: constraints 100": lambda k: (nodes.QP(), qps(128, 20, 100 * k)),
    "KL, n = 20: batch 300": lambda k: (MinKL(), positive(300 * k, 20)),
    "A user's node, 100 of n = 10: constraints 30": lambda k: (InPolytope(10, 30 * k), vectors(100, 10)),
    "Convex, n = 10: batch 100": lambda k: (in_ball(10), vectors(100 * k, 10)),
    "Sparsemax, n = 1,000: batch 500": lambda k: (nodes.Sparsemax(), vectors(500 * k, 1000)),
    "Sparsemax, batch 4: n = 100,000": lambda k: (nodes.Sparsemax(), vectors(4, 100_000 * k)),
    "Transport, 100 x 100: batch 30": lambda k: (nodes.OptimalTransport(), [random.random((30 * k, 100, 100))]),
}


def scaling(backend):
    header(f"Job on {backend}, and ten times that", "Time", "Ten times", "Ratio", "Its input", "Its peak memory")
    for name, make in GROWING.items():
        steps = [step_of(backend, *(case := make(times))) for times in (1, 10)]
        small, large = (seconds(step, 1)[1] for step in steps)
        sizes = sum(x.nbytes for x in case[1]), peak(steps[1])
        row(name, small, large, f"{large / small:.1f}", *(f"{size / 1e6:.1f} MB" for size in sizes))


def steady(backend):
    header(f"Calls on {backend}, after 600", "Memory that calls 1 to 500 add", "501 to 1,000")
    for name in ("Sparsemax", "OptimalTransport", "QP", "Convex", "DeclarativeNode"):
        make, draw, _ = CASES[name]
        for mode in [backend, "eager"] if backend == "tensorflow" else [backend]:
            step, marks = step_of(mode, make(5), draw(16, 5)), []
            for calls in (600, 500, 500):
                for _ in range(calls):
                    step()
                gc.collect()
                marks.append(memory("VmRSS"))
            row(f"{name}, {mode}", *(f"{size / 1e6:.2f} MB" for size in np.diff(marks)))


for job in chosen.jobs:
    for name in chosen.backends:
        with ks.use_backend(name):
            {"untuned": untuned, "solvers": solvers, "cold": cold, "scaling": scaling, "steady": steady}[job](name)
