"""A network with a sparsemax layer, trained under a recall constraint."""

import numpy as np

import karush as ks
from karush import nodes, rates


class SparseGate(ks.Module):
    """Sends each row to a few of four experts, and scores it by their mix."""

    def __init__(self):
        self.gate = ks.MLP((16,), outputs=4)
        self.select = nodes.Sparsemax()
        self.experts = ks.MLP((), outputs=4)

    def __call__(self, x):
        return ks.ops.sum(self.select(self.gate(x)) * self.experts(x), axis=1)


random = np.random.default_rng(0)
x = random.normal(size=(1000, 2))
y = x[:, 0] * x[:, 1] + 0.2 * random.normal(size=1000) > 0.3

problem = rates.RateProblem(minimize=rates.error(), subject_to=[rates.recall() >= 0.95])
classifier = rates.fit(SparseGate(), problem, x, y, steps=400)
print(classifier.verdict)
