"""Spline flows beside Zuko on torch, and beside TensorFlow Probability under XLA on TensorFlow.

F1 is one Adam step, F2 a whole fit of the XOR problem, and F3 `log_prob` and `sample` on 100,000 rows.
Both sides have four coupling layers of the same size. Karush's linear layers and standardisation come on top.
`untuned` has other sizes, the other bijectors, one row and first calls. `scaling` has ten times the rows.
`bound` times the conditioners' matrix products alone.
"""

from harness import header, options, placed, race

OPTIONS = options(__doc__, ["F1", "F2", "F3", "untuned", "scaling", "bound"])

import os  # noqa: E402
import subprocess  # noqa: E402
import sys  # noqa: E402
import tempfile  # noqa: E402
import timeit  # noqa: E402
import tracemalloc  # noqa: E402
from functools import partial  # noqa: E402
from itertools import pairwise  # noqa: E402

import numpy as np  # noqa: E402

import karush as ks  # noqa: E402
from karush import flows  # noqa: E402

SIZES = [(2, 64, 16, 1024), (10, 64, 8, 1024), (42, 128, 8, 512)]
UNTUNED = [(3, 32, 6, 64), (5, 96, 12, 3000), (200, 64, 8, 256)]
ROWS = 100_000
FIRST_CALL = """
import time, numpy, karush
flow = karush.flows.SplineFlow(10).build(backend="{backend}")
x = flow.backend.tensor(numpy.ones((512, 10), "float32"))
start = time.perf_counter()
flow.log_prob(numpy.ones((1, 10)))
print(f"one NumPy row {{time.perf_counter() - start:.3f}} s", end=", ")
start = time.perf_counter()
flow.backend.updater(karush.Optimizer("adam", 1e-3), flow.parameters()).descend(lambda: (flow.log_prob(x)[0], None))
print(f"an eager step {{time.perf_counter() - start:.2f}} s")
"""


def rows(count, features):
    return np.random.default_rng(0).normal(size=(count, features)).astype("float32")


def on_device(x, backend):
    """NumPy rows for the CPU, and else a tensor."""
    return x if OPTIONS.device == "cpu" else ks.get_backend(backend=backend).tensor(x, "float32").to(OPTIONS.device)


def our_flow(features, hidden, bins, backend):
    return placed(flows.SplineFlow(features, 4, bins, (hidden, hidden)), seed=0).build(backend=backend, seed=0)


class Torch:
    name = "Zuko"

    def __init__(self):
        import torch

        self.torch, self.tensor = torch, partial(torch.tensor, device=OPTIONS.device)
        # On the CPU, blocks are faster for Zuko than all rows at once.
        self.block = ROWS // 25 if OPTIONS.device == "cpu" else ROWS

    def flow(self, features, hidden, bins):
        import zuko

        self.torch.manual_seed(0)
        spline = {"univariate": zuko.transforms.MonotonicRQSTransform, "shapes": [(bins,), (bins,), (bins - 1,)]}
        return zuko.flows.NICE(features, transforms=4, hidden_features=(hidden, hidden), **spline).to(OPTIONS.device)

    def step(self, log_prob, parameters, x):
        optimizer, x = self.torch.optim.Adam(parameters, 1e-3, fused=True), self.tensor(x)

        def step():
            optimizer.zero_grad()
            loss = -log_prob(x).mean()
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    def peer_step(self, flow, x):
        return self.step(lambda x: flow().log_prob(x), flow.parameters(), x)

    def peer_log_prob(self, flow, x):
        blocks = self.tensor(x).split(self.block)
        return self.torch.no_grad()(lambda: self.torch.cat([flow().log_prob(block) for block in blocks]).cpu())

    def peer_sample(self, flow, count=ROWS):
        sizes = [(min(self.block, count),)] * max(count // self.block, 1)
        return self.torch.no_grad()(lambda: self.torch.cat([flow().sample(size) for size in sizes]).cpu())

    def other_flow(self, layer, features):
        import zuko

        if layer == "spline_coupling":
            return self.flow(features, 64, 8)
        kind = {"affine_coupling": zuko.flows.NICE, "autoregressive_spline": zuko.flows.NSF}.get(layer)
        return kind and kind(features, transforms=4, hidden_features=(64, 64)).to(OPTIONS.device)

    def peer_xor(self, x, y, test_x, test_y, steps=3000):
        """A logistic head on the latent codes, with the recipe that suits it best."""
        torch, flow = self.torch, self.flow(2, 64, 8)
        head = torch.nn.Linear(2, 1, device=OPTIONS.device)
        head.weight.data *= 2 / head.weight.data.norm()
        optimizer = torch.optim.Adam([{"params": flow.parameters()}, {"params": head.parameters()}], fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.005, 0.1], total_steps=steps, pct_start=0.1)

        def terms(x, y):
            z, log_det = flow().transform.call_and_ladj(x)
            logits = head(z)[:, 0]
            label_nll = torch.nn.functional.binary_cross_entropy_with_logits(logits, y)
            return logits, label_nll, (z.square().sum(1) / 2 - log_det).mean() + np.log(2 * np.pi)

        x, y, test_x, test_y = (self.tensor(each, dtype=torch.float32) for each in (x, y, test_x, test_y))
        x, test_x = x * 3**0.5, test_x * 3**0.5
        for step, batch in enumerate(torch.randint(len(x), (steps, 512), device=x.device)):
            _, label_nll, feature_nll = terms(x[batch], y[batch])
            optimizer.zero_grad()
            (label_nll + min(0.1 + 4.5 * step / steps, 1) * feature_nll).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            logits, label_nll, feature_nll = terms(test_x, test_y)
        return ((logits > 0) == test_y).float().mean().item(), (label_nll + feature_nll).item() - np.log(3)


class TensorFlow:
    name = "TFP"

    def __init__(self):
        import keras
        import tensorflow as tf
        from tensorflow_probability.python import bijectors, distributions

        self.keras, self.tf, self.bijectors, self.distributions = keras, tf, bijectors, distributions

    def flow(self, features, hidden, bins):
        self.keras.utils.set_random_seed(0)
        layers, networks = [], []
        for _ in range(4):
            dense = [self.keras.layers.Dense(hidden, "relu") for _ in range(2)]
            last = self.keras.layers.Dense((features - features // 2) * (3 * bins - 1))
            networks.append(self.keras.Sequential([self.keras.Input((features // 2,)), *dense, last]))
            coupling = self.bijectors.RealNVP(features // 2, bijector_fn=self._spline(networks[-1], bins))
            layers += [coupling, self.bijectors.Permute(list(range(features))[::-1])]
        base = self.distributions.Sample(self.distributions.Normal(0.0, 1.0), features)
        flow = self.distributions.TransformedDistribution(base, self.bijectors.Chain(layers[:-1]))
        return flow, [variable for network in networks for variable in network.trainable_variables]

    def _spline(self, network, bins):
        def make(kept, moved):
            raw = self.tf.reshape(network(kept), (-1, moved, 3 * bins - 1))
            widths, heights, slopes = self.tf.split(raw, (bins, bins, bins - 1), -1)
            sizes = [self.tf.nn.softmax(each) * (8 - 1e-2 * bins) + 1e-2 for each in (widths, heights)]
            return self.bijectors.RationalQuadraticSpline(*sizes, self.tf.nn.softplus(slopes) + 1e-2, -4.0)

        return make

    def step(self, log_prob, parameters, x):
        optimizer, x = self.keras.optimizers.Adam(1e-3), self.tf.constant(x)
        optimizer.build(parameters)

        @self.tf.function(jit_compile=True, autograph=False)
        def step(x):
            with self.tf.GradientTape() as tape:
                loss = -self.tf.reduce_mean(log_prob(x))
            optimizer.apply(tape.gradient(loss, parameters), parameters)
            return loss

        return lambda: float(step(x))

    def peer_step(self, flow, x):
        return self.step(flow[0].log_prob, flow[1], x)

    def peer_log_prob(self, flow, x):
        log_prob, blocks = self.tf.function(flow[0].log_prob, jit_compile=True), self.tf.split(x, 25)
        return lambda: np.concatenate([log_prob(block) for block in blocks])

    def peer_sample(self, flow):
        sample = self.tf.function(lambda seed: flow[0].sample(ROWS // 25, seed), jit_compile=True)
        return lambda: np.concatenate([sample(self.tf.constant([0, block])) for block in range(25)])


def steps(job, backend, side, sizes):
    for features, hidden, bins, batch in sizes:
        x, ours = rows(batch, features), our_flow(features, hidden, bins, backend)
        our_step = side.step(ours.log_prob, ours.parameters(), x)
        peer_step = side.peer_step(side.flow(features, hidden, bins), x)
        name = f"{job} {backend} {features, hidden, bins, batch}"
        race(name, our_step, side.name, peer_step, calls=8, accuracy=lambda loss: f"loss {loss:.2f}")


def predictions(backend, side):
    for features, hidden, bins, _ in SIZES:
        x, ours, peer = (
            rows(ROWS, features),
            our_flow(features, hidden, bins, backend),
            side.flow(features, hidden, bins),
        )
        name = f"F3 {backend} {features, hidden, bins}"
        race(
            f"{name} log_prob",
            partial(ours.log_prob, on_device(x, backend)),
            side.name,
            side.peer_log_prob(peer, x),
            rounds=3,
        )
        race(f"{name} sample", lambda f=ours: f.sample(ROWS), side.name, side.peer_sample(peer), rounds=3)


def bijectors(backend, side, features=10):
    """Each kind of layer in a flow of its own. Only the spline coupling has a peer on both frameworks."""
    x, many = rows(512, features), rows(20_000, features)
    for layer in ("spline_coupling", "affine_coupling", "autoregressive_spline", "elementwise_spline"):
        ours = placed(flows.SplineFlow(features, layer=layer), seed=0).build(backend=backend, seed=0)
        calls = {
            "step": side.step(ours.log_prob, ours.parameters(), x),
            "log_prob": partial(ours.log_prob, many),
            "sample": partial(ours.sample, len(many)),
            "one row": partial(ours.log_prob, x[:1]),
        }
        if backend == "torch" and (peer := side.other_flow(layer, features)):
            theirs = [
                side.peer_step(peer, x),
                side.peer_log_prob(peer, many),
                side.peer_sample(peer, len(many)),
                side.peer_log_prob(peer, x[:1]),
            ]
            for (name, call), other in zip(calls.items(), theirs, strict=True):
                race(f"{layer} {backend} {name}", call, side.name, other, rounds=3)
        else:
            for name, call in calls.items():
                print(f"| {layer} {backend} {name} | {1e3 * seconds(call):.3g} ms | | | | |", flush=True)


def first_calls(backend):
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("empty", "filled"):
            print(f"First calls on {backend}, with Numba's cache {cache}: ", end="", flush=True)
            script, settings = FIRST_CALL.format(backend=backend), {**os.environ, "NUMBA_CACHE_DIR": folder}
            subprocess.run([sys.executable, "-c", script], env=settings, check=True)


def seconds(call, repeat=4):
    return min(timeit.repeat(call, number=1, repeat=repeat))


def scaling(backend, side):
    """The peak counts what NumPy allocates, as a multiple of the rows that go in or come out."""
    flow = our_flow(10, 64, 8, backend)
    small, large = (seconds(side.step(flow.log_prob, flow.parameters(), rows(n, 10)), 8) for n in (1024, 10_240))
    print(f"{backend} step: {1e3 * small:.1f} ms for 1,024 rows, and {large / small:.1f} times that for 10,240")
    x = rows(500_000, 10)
    for name, call, size in [
        ("log_prob", lambda n: flow.log_prob(x[:n]), x.nbytes),
        ("sample", flow.sample, 8 * x.size),
    ]:
        small, large = (seconds(partial(call, n), 2) for n in (50_000, 500_000))
        tracemalloc.start()
        call(len(x))
        peak = tracemalloc.get_traced_memory()[1] / size
        tracemalloc.stop()
        print(f"{backend} {name}: {1e3 * small:.0f} ms for 50,000 rows, and {large / small:.1f} times that", end="")
        print(f" for 500,000, with a peak of {peak:.2f}", flush=True)


def bound():
    """By NumPy's BLAS, with no bias, ReLU or spline."""
    for features, hidden, bins, batch in SIZES:
        widths = features // 2, hidden, hidden, (features - features // 2) * (3 * bins - 1)
        layers = [(rows(m, k), rows(k, batch), rows(m, batch)) for k, m in pairwise(widths)]
        forward = 4 * sum(seconds(partial(np.dot, weight, x), 50) for weight, x, _ in layers)
        backward = 4 * sum(seconds(partial(np.dot, *pair), 50) for w, x, d in layers for pair in [(w.T, d), (d, x.T)])
        step, many = 1e3 * (forward + backward), 1e3 * forward * ROWS / batch
        print(f"Products alone, {features} columns: {step:.1f} ms in F1, and {many:.0f} ms in F3", flush=True)


def xor(backend):
    points = np.random.default_rng(0).uniform(-1, 1, (49_152, 2))
    x, test_x = np.split(points, [32_768])
    y, test_y = np.split(points.prod(1) < 0, [32_768])

    def ours():
        model = ks.DIGLM(flows.SplineFlow(2)).fit(on_device(x, backend), y, density_weight=1.0, backend=backend)
        return ((model.predict(test_x) > 0.5) == test_y).mean(), model.loss(test_x, test_y)

    def describe(result):
        return "accuracy {:.4f}, loss {:.3f}".format(*result)

    peer = Torch().peer_xor
    race(f"F2 {backend}", ours, "Zuko", lambda: peer(x, y, test_x, test_y), rounds=1, whole_fit=True, accuracy=describe)


if __name__ == "__main__":
    header()
    for backend in OPTIONS.backends:
        side = Torch() if backend == "torch" else TensorFlow()
        if "F1" in OPTIONS.jobs:
            steps("F1", backend, side, SIZES)
        if "untuned" in OPTIONS.jobs:
            steps("Step", backend, side, UNTUNED)
            bijectors(backend, side)
            first_calls(backend)
        if "F2" in OPTIONS.jobs:
            xor(backend)
        if "F3" in OPTIONS.jobs:
            predictions(backend, side)
        if "scaling" in OPTIONS.jobs:
            scaling(backend, side)
    if "bound" in OPTIONS.jobs:
        bound()
