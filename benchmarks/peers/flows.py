"""Zuko on torch, and TensorFlow Probability under XLA on TensorFlow, with flows of Karush's size."""

from functools import partial

import numpy as np

LAYERS = 4
ROWS = 100_000
BLOCKS = 25
"""On a CPU, the peers are faster on blocks than on all rows at once."""


class Zuko:
    name = "Zuko"

    def __init__(self, device):
        import torch

        self.torch = torch
        self.device = device
        self.tensor = partial(torch.tensor, device=device)
        self.block = ROWS // BLOCKS if device == "cpu" else ROWS

    def flow(self, features, hidden, bins):
        import zuko

        self.torch.manual_seed(0)
        spline = {"univariate": zuko.transforms.MonotonicRQSTransform, "shapes": [(bins,), (bins,), (bins - 1,)]}
        return zuko.flows.NICE(features, transforms=LAYERS, hidden_features=(hidden, hidden), **spline).to(self.device)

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

    def peer_sample(self, flow):
        sizes = [(self.block,)] * (ROWS // self.block)
        return self.torch.no_grad()(lambda: self.torch.cat([flow().sample(size) for size in sizes]).cpu())

    def peer_xor(self, x, y, test_x, test_y, steps=3000):
        """A logistic head on the latent codes, with the recipe that suits it best."""
        torch, flow = self.torch, self.flow(2, 64, 8)
        head = torch.nn.Linear(2, 1, device=self.device)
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


class TensorFlowProbability:
    name = "TFP"

    def __init__(self):
        import keras
        import tensorflow as tf
        from tensorflow_probability.python import bijectors, distributions

        self.keras, self.tf, self.bijectors, self.distributions = keras, tf, bijectors, distributions

    def flow(self, features, hidden, bins):
        self.keras.utils.set_random_seed(0)
        layers, networks = [], []
        for _ in range(LAYERS):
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
        log_prob, blocks = self.tf.function(flow[0].log_prob, jit_compile=True), self.tf.split(x, BLOCKS)
        return lambda: np.concatenate([log_prob(block) for block in blocks])

    def peer_sample(self, flow):
        sample = self.tf.function(lambda seed: flow[0].sample(ROWS // BLOCKS, seed), jit_compile=True)
        return lambda: np.concatenate([sample(self.tf.constant([0, block])) for block in range(BLOCKS)])
