"""Spline flows beside Zuko and TensorFlow Probability.

Both sides have four coupling layers of the same size. Karush's linear layers and standardisation come on top.
"""

from functools import partial
from typing import NamedTuple

import karush as ks
from benchmarks.harness import race
from benchmarks.peers.flows import LAYERS, ROWS, TensorFlowProbability, Zuko
from benchmarks.problems.flows import normal_rows, xor_rows
from karush import flows


class Size(NamedTuple):
    features: int
    hidden: int
    bins: int
    batch: int
    tuned: bool = True


SIZES = [Size(2, 64, 16, 1024), Size(10, 64, 8, 1024), Size(42, 128, 8, 512)]
SMALL_BATCH = Size(6, 48, 10, 128, tuned=False)


def _peer(run):
    return Zuko(run.device) if run.backend == "torch" else TensorFlowProbability()


def _our_flow(run, size):
    flow = flows.SplineFlow(size.features, LAYERS, size.bins, (size.hidden, size.hidden))
    return run.on_device(flow, seed=0).build(seed=0)


def _on_device(run, x):
    """NumPy rows for the CPU, and else a tensor."""
    return x if run.device == "cpu" else ks.get_backend().tensor(x, "float32").to(run.device)


def steps(run):
    peer = _peer(run)
    for size in [*SIZES, SMALL_BATCH]:
        x = normal_rows(size.batch, size.features)
        ours = _our_flow(run, size)
        theirs = peer.flow(size.features, size.hidden, size.bins)
        yield race(
            f"One Adam step on {size.batch:,} rows of {size.features} columns",
            peer.step(ours.log_prob, ours.parameters(), x),
            peer.name,
            peer.peer_step(theirs, x),
            calls=8,
            tuned=size.tuned,
        )


def predictions(run):
    peer = _peer(run)
    for size in SIZES:
        x = normal_rows(ROWS, size.features)
        ours = _our_flow(run, size)
        theirs = peer.flow(size.features, size.hidden, size.bins)
        rows = f"{ROWS:,} rows of {size.features} columns"
        log_prob = partial(ours.log_prob, _on_device(run, x))
        options = {"rounds": 3, "tuned": size.tuned}
        yield race(f"`log_prob` of {rows}", log_prob, peer.name, peer.peer_log_prob(theirs, x), **options)
        yield race(f"`sample` of {rows}", partial(ours.sample, ROWS), peer.name, peer.peer_sample(theirs), **options)


def whole_xor(run):
    x, y, test_x, test_y = xor_rows(0)

    def ours():
        model = ks.DIGLM(flows.SplineFlow(2)).fit(_on_device(run, x), y, density_weight=1.0)
        return ((model.predict(test_x) > 0.5) == test_y).mean(), model.loss(test_x, test_y)

    yield race(
        "XOR, whole fit of a DIGLM",
        ours,
        Zuko.name,
        partial(Zuko(run.device).peer_xor, x, y, test_x, test_y),
        rounds=1,
        whole_fit=True,
        accuracy=lambda result: "accuracy {:.4f}, loss {:.3f}".format(*result),
        tuned=True,
    )
