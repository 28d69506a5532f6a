"""The layers in torch-0.1.0/layers.pt, which `torch.save` wrote with that release, and their inputs."""

import numpy as np

import karush as ks
from karush import nodes, ops

X = np.random.default_rng(0).normal(size=(4, 3))
INPUTS = {"qp": (np.eye(3), X), "transport": (X,), "least_squares": (X, X[:, 0] ** 2)}


class Shrink(nodes.DeclarativeNode):
    def __init__(self):
        super().__init__(solver=ks.create("node_solver", "scipy"))
        self.add_parameter("log_weight", np.array([0.0, 0.5, 1.0]))

    def objective(self, x, u):
        return ops.sum((u - x) ** 2 + ops.exp(self.read("log_weight", u)) * u**2)

    def start(self, x):
        return x
