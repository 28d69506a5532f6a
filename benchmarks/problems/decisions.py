"""Decision-focused learning on PyEPO's own data: a linear model trained by SPO+, by Karush and by PyEPO.

Both sides start from the same weights and see the same batches, with Adam at 0.01. PyEPO uses OR-Tools, whose GLOP and
SCIP are its fastest free solvers for these problems, and gets the true costs' solutions before the clock starts.
Karush finds those in its first epoch, which is not timed either.
"""

import numpy as np
import pyepo
import torch
from pyepo.model import ort

from karush import nodes, ops

FEATURES = 5
BATCH = 32
RATE = 0.01


class Task:
    """The same problem for both sides. PyEPO maximises a knapsack's values, so Karush gets them times `sign`."""

    def __init__(self, name, peer_model, data, sign, integer, constraints):
        self.name = name
        self.peer_model = peer_model
        features, costs = (x.astype("float32") for x in data)
        self.features, self.new_features = np.split(features, 2)
        self.costs, self.new_costs = np.split(costs, 2)
        self.sign = sign
        self.integer = integer
        self.constraints = constraints

    def oracle(self):
        lp = nodes.LP(self.integer)
        return lambda costs: lp(costs, **self.constraints, lower=0.0, upper=1.0)

    def first_weights(self, seed):
        bound = FEATURES**-0.5
        return np.random.default_rng(seed).uniform(-bound, bound, (FEATURES + 1, self.costs.shape[1])).astype("float32")

    def batches(self, random):
        order = random.permutation(len(self.features))
        return np.split(order, range(BATCH, len(order), BATCH))

    def regret(self, weights):
        """Normalised, as PyEPO reports it."""
        decide = self.oracle()
        true = self.sign * self.new_costs
        best = np.vecdot(true, decide(true))
        reached = np.vecdot(true, decide(self.sign * predict(self.new_features, ops.to_numpy(weights))))
        return (reached - best).sum() / np.abs(best).sum()


def shortest_path(side, rows, seed=135):
    model = ort.shortestPathModel((side, side))
    tails, heads = np.transpose(model.arcs)
    crossings = np.eye(side * side)
    flow = {"A": crossings[:, tails] - crossings[:, heads], "b": crossings[0] - crossings[-1]}
    data = pyepo.data.shortestpath.genData(2 * rows, FEATURES, (side, side), deg=4, noise_width=0.5, seed=seed)
    return Task(f"Shortest path on a grid of {side} by {side}", model, data, 1, False, flow)


def knapsack(items, rows, capacity=20.0, seed=135):
    sizes, *data = pyepo.data.knapsack.genData(2 * rows, FEATURES, items, dim=2, deg=4, noise_width=0.5, seed=seed)
    capacities = np.full(2, capacity)
    model = ort.knapsackModel(sizes, capacities)
    return Task(f"Knapsack of {items} items", model, data, -1, True, {"G": sizes, "h": capacities})


def predict(features, weights):
    return features @ weights[:-1] + weights[-1]


def torch_epochs(task, seed, loss_of):
    """A function that trains for one more epoch, and gives the weights."""
    weights = torch.tensor(task.first_weights(seed), requires_grad=True)
    optimizer = torch.optim.Adam([weights], RATE)
    features = torch.tensor(task.features)
    random = np.random.default_rng(seed)

    def epoch():
        for rows in task.batches(random):
            optimizer.zero_grad()
            loss_of(predict(features[rows], weights), rows).backward()
            optimizer.step()
        return weights.detach().clone()

    return epoch


def peer_epochs(task, seed=0):
    solved = pyepo.data.dataset.optDataset(task.peer_model, task.features, task.costs)
    costs, decisions, objectives = (torch.as_tensor(x).float() for x in (solved.costs, solved.sols, solved.objs))
    loss = pyepo.func.SPOPlus(task.peer_model, processes=1)
    return torch_epochs(task, seed, lambda guess, rows: loss(guess, costs[rows], decisions[rows], objectives[rows]))


def our_epochs(task, backend, seed=0):
    loss = nodes.SPOPlus(task.oracle())
    costs = task.sign * task.costs
    if backend == "torch":
        return torch_epochs(task, seed, lambda guess, rows: loss(task.sign * guess, costs[rows]).mean())

    import keras
    import tensorflow as tf

    weights = tf.Variable(task.first_weights(seed))
    optimizer = keras.optimizers.Adam(RATE, epsilon=1e-8)
    random = np.random.default_rng(seed)

    @tf.function
    def step(features, costs):
        with tf.GradientTape() as tape:
            value = tf.reduce_mean(loss(task.sign * predict(features, weights), costs))
        optimizer.apply_gradients([(tape.gradient(value, weights), weights)])

    # A concrete function skips the matching of its arguments, which takes as long as a small batch's solves.
    traced = step.get_concrete_function(*(tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in (task.features, costs)))

    def epoch():
        for rows in task.batches(random):
            traced(tf.constant(task.features[rows]), tf.constant(costs[rows]))
        return weights.numpy()

    return epoch
