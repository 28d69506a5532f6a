"""A flow fitted to a biased sample, under the constraint that its mean is the known one."""

import numpy as np

import karush as ks
from karush import flows, ops

KNOWN_MEAN = 3.3
random = np.random.default_rng(0)
x = random.gamma(6.0, 0.5, (2000, 1))
flow = flows.SplineFlow(1, layers=2).prepare(x)

problem = ks.FunctionProblem(
    flow.parameters(),
    objective=lambda batch: -ops.mean(flow.log_prob(batch["x"])),
    equalities={"mean": lambda batch: ops.mean(flow.from_latent(batch["z"])[0]) - KNOWN_MEAN},
    data={"x": x, "z": random.normal(size=x.shape)},
)
training = ks.Training(steps=400, optimizer=ks.Optimizer("adam", 0.02, ks.schedules.Cosine()))
run = ks.create("solver", "augmented_lagrangian").solve(problem, training)

samples = flow.sample(20_000, seed=0)
print(f"mean of the data {x.mean():.3f}, and of the samples {samples.mean():.3f}")
