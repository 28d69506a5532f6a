"""Small jobs such as a new user tries first. Each function sets one up, and gives the call to time."""

import numpy as np
import pandas as pd

import karush as ks
from karush import estimators, flows, glm, nodes, ops, rates


def forward_and_backward(layer, *arrays):
    backend = ks.get_backend()
    inputs = [backend.tensor(x, "float64") for x in arrays]
    if backend.name == "torch":
        return lambda: layer(*(x.requires_grad_() for x in inputs)).square().sum().backward()
    import tensorflow as tf

    def step():
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = ops.sum(layer(*inputs) ** 2)
        return tape.gradient(loss, inputs)

    return step


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def qp(samples, size):
    factors = normal(samples, size, size + 1)
    hessians = factors @ factors.mT / size + 0.1 * np.eye(size)
    arrays = hessians, normal(samples, size), normal(samples, size, size), np.ones((samples, size))
    return forward_and_backward(nodes.QP(), *arrays)


def lp():
    node = nodes.LP()
    return lambda: node(normal(256, 10), G=normal(5, 10), h=np.ones(5), lower=0, upper=1)


class Rollout(nodes.DeclarativeNode):
    """The torques that bring a pendulum to rest."""

    horizon = 20

    def objective(self, state, torques):
        angle = state[0]
        speed = state[1]
        cost = 0.1 * ops.sum(torques**2)
        for step in range(self.horizon):
            speed = speed + 0.1 * (torques[step] - ops.sin(angle))
            angle = angle + 0.1 * speed
            cost = cost + angle**2 + 0.1 * speed**2
        return cost

    def bounds(self, state):
        return -1.0, 1.0

    def start(self, state):
        return ops.zeros((self.horizon,), state)


def rollout():
    return forward_and_backward(Rollout(), normal(16, 2) / 2)


def gallery():
    steps = [
        forward_and_backward(nodes.Sparsemax(), normal(128, 100)),
        forward_and_backward(nodes.SoftTopK(5), normal(32, 100)),
        forward_and_backward(nodes.RobustPool(), normal(32, 100)),
        forward_and_backward(nodes.OptimalTransport(0.1), abs(normal(8, 20, 20))),
    ]
    return lambda: [step() for step in steps]


def flow_fit():
    return lambda: flows.SplineFlow(4).fit(normal(500, 4), steps=100)


def table():
    x = normal(1000, 6)
    frame = pd.DataFrame(x[:, :4], columns=list("abcd")).assign(sex=np.where(x[:, 4] > 0, "F", "M"))
    return frame, x[:, 0] + x[:, 1] * x[:, 2] + x[:, 4] / 2 + x[:, 5] > 0


def glm_fit():
    frame, labels = table()
    return lambda: glm.fit(frame, labels, "bernoulli")


def constrained_fit():
    frame, labels = table()
    rule = "demographic_parity('sex', gap_between_groups=0.1)"
    return lambda: estimators.ConstrainedClassifier("error()", [rule], model="trees").fit(frame, labels)


def audit():
    frame, labels = table()
    return lambda: rates.audit("demographic_parity('sex', ratio=0.8)", labels, groups=frame)


def load_and_predict(path):
    frame, _ = table()
    return lambda: ks.load(path).predict(frame[:1])


def convex(make_case, samples, by_peer):
    """The layer is made inside the call, so that no work can hide in its constructor."""
    if by_peer:
        from cvxpylayers.torch import CvxpyLayer
    case = make_case()
    layers = []

    def layer(*inputs):
        if not layers:
            arguments = case.problem, case.parameters, [case.variable]
            layers.append(CvxpyLayer(*arguments, solver="MOREAU") if by_peer else nodes.Convex(*arguments))
        return layers[0](*inputs)[0] if by_peer else layers[0](*inputs)

    return forward_and_backward(layer, *case.draw(np.random.default_rng(0), samples))
