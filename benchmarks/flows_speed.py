"""Spline flows beside Zuko on torch, and beside TensorFlow Probability under XLA on TensorFlow.

F1 is one Adam step, F2 a whole fit of the XOR problem, and F3 `log_prob` and `sample` on 100,000 rows.
Both sides have four coupling layers of the same size. Karush's linear layers and standardisation come on top.
"""

from harness import header, options, race

OPTIONS = options(__doc__, ["F1", "F2", "F3", "untuned"])

import numpy as np  # noqa: E402

import karush as ks  # noqa: E402
from karush import flows  # noqa: E402

SIZES = [(2, 64, 16, 1024), (10, 64, 8, 1024), (42, 128, 8, 512)]
UNTUNED = [(3, 32, 6, 64), (5, 96, 12, 3000), (200, 64, 8, 256)]
ROWS = 100_000


def rows(count, features):
    return np.random.default_rng(0).normal(size=(count, features)).astype("float32")


def our_flow(features, hidden, bins, backend):
    return flows.SplineFlow(features, 4, bins, (hidden, hidden)).build(backend=backend, seed=0)


class Torch:
    name = "Zuko"

    def __init__(self):
        import torch

        self.torch = torch

    def flow(self, features, hidden, bins):
        import zuko

        self.torch.manual_seed(0)
        spline = {"univariate": zuko.transforms.MonotonicRQSTransform, "shapes": [(bins,), (bins,), (bins - 1,)]}
        return zuko.flows.NICE(features, transforms=4, hidden_features=(hidden, hidden), **spline)

    def step(self, log_prob, parameters, x):
        optimizer, x = self.torch.optim.Adam(parameters, 1e-3, fused=True), self.torch.tensor(x)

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
        # In blocks, which is faster for Zuko than all rows at once.
        blocks = self.torch.tensor(x).split(4096)
        return self.torch.no_grad()(lambda: self.torch.cat([flow().log_prob(block) for block in blocks]).numpy())

    def peer_sample(self, flow):
        return self.torch.no_grad()(lambda: self.torch.cat([flow().sample((ROWS // 25,)) for _ in range(25)]).numpy())

    def peer_xor(self, x, y, test_x, test_y, steps=3000):
        """A logistic head on the latent codes, with the recipe that suits it best."""
        torch, flow = self.torch, self.flow(2, 64, 8)
        head = torch.nn.Linear(2, 1)
        head.weight.data *= 2 / head.weight.data.norm()
        optimizer = torch.optim.Adam([{"params": flow.parameters()}, {"params": head.parameters()}], fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.005, 0.1], total_steps=steps, pct_start=0.1)

        def terms(x, y):
            z, log_det = flow().transform.call_and_ladj(x)
            logits = head(z)[:, 0]
            label_nll = torch.nn.functional.binary_cross_entropy_with_logits(logits, y)
            return logits, label_nll, (z.square().sum(1) / 2 - log_det).mean() + np.log(2 * np.pi)

        x, y, test_x, test_y = (torch.tensor(each, dtype=torch.float32) for each in (x, y, test_x, test_y))
        x, test_x = x * 3**0.5, test_x * 3**0.5
        for step, batch in enumerate(torch.randint(len(x), (steps, 512))):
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
        race(f"{name} log_prob", lambda f=ours, x=x: f.log_prob(x), side.name, side.peer_log_prob(peer, x), rounds=3)
        race(f"{name} sample", lambda f=ours: f.sample(ROWS), side.name, side.peer_sample(peer), rounds=3)


def xor(backend):
    points = np.random.default_rng(0).uniform(-1, 1, (49_152, 2))
    x, test_x = np.split(points, [32_768])
    y, test_y = np.split(points.prod(1) < 0, [32_768])

    def ours():
        model = ks.DIGLM(flows.SplineFlow(2)).fit(x, y, density_weight=1.0, backend=backend)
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
        if "F2" in OPTIONS.jobs:
            xor(backend)
        if "F3" in OPTIONS.jobs:
            predictions(backend, side)
