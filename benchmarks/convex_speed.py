"""Times `Convex` beside cvxpylayers, forward and backward, on quadratic programs (N4) and on other cones (N5).

Each call gets fresh inputs. The accuracy is the error of one directional derivative, against central differences of
Karush's polished values. An interior-point solver's own are too rough for that, but the peer's error confirms them.
"""

import itertools
from functools import partial

from harness import header, options, race

chosen = options(__doc__, ["N4", "N5"])

import convex_cases as cases  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from cvxpylayers.torch import CvxpyLayer  # noqa: E402

import karush as ks  # noqa: E402
from karush import nodes, ops  # noqa: E402

ROUNDS = 3
STEP = 1e-7
# The job, its problem, the size of a batch, the calls in a round, and the fastest of the peer's solvers on it.
JOBS = {
    "N4": [
        ("portfolio of 100 assets", partial(cases.portfolio, 100), 32, 2, "MOREAU"),
        ("portfolio of 500 assets", partial(cases.portfolio, 500), 16, 1, "MOREAU"),
        ("MPC, horizon 20", partial(cases.mpc, 20), 32, 1, "MOREAU"),
        ("MPC, horizon 50", partial(cases.mpc, 50), 16, 1, "MOREAU"),
        ("MPC, horizon 200", partial(cases.mpc, 200), 4, 1, "MOREAU"),
        ("total variation, 1,000 points", partial(cases.total_variation, 1000), 8, 1, "MOREAU"),
        ("total variation, 10,000 points", partial(cases.total_variation, 10_000), 1, 1, "MOREAU"),
        ("power flow, 118 buses", partial(cases.power_flow, 118), 32, 1, "MOREAU"),
        ("power flow, 300 buses", partial(cases.power_flow, 300), 16, 1, "MOREAU"),
        ("safety filter", cases.safety_filter, 1, 50, "MOREAU"),
        ("safety filter", cases.safety_filter, 1024, 5, "MOREAU"),
        ("dense QP of 100", partial(cases.dense_qp, 100), 16, 1, "MOREAU"),
    ],
    "N5": [
        ("LML of 100", partial(cases.limited_multi_label, 100), 32, 1, "MOREAU"),
        ("logistic regression, 100 x 10", partial(cases.logistic_regression, 100, 10), 32, 1, "MOREAU"),
        ("SDP of 10", partial(cases.nearest_correlation, 10), 32, 1, "MOREAU"),
        ("SDP of 30", partial(cases.nearest_correlation, 30), 4, 1, "DIFFCP"),
        ("SOCP of 20", partial(cases.robust_regression, 20), 32, 2, "MOREAU"),
    ],
}


def make_step(backend, layer, batches, weights):
    """Each call takes the next batch, and gives the gradient in the first parameter."""
    tensors = ks.get_backend(backend)
    weights = tensors.tensor(weights, "float64")
    inputs = itertools.cycle([[tensors.tensor(x, "float64") for x in batch] for batch in batches])

    def on_torch(*batch):
        batch = [x.requires_grad_() for x in batch]
        return torch.autograd.grad(layer(*batch), batch, weights)

    def on_tensorflow(*batch):
        with tf.GradientTape() as tape:
            tape.watch(batch)
            value = layer(*batch)
        return tape.gradient(value, batch, weights)

    gradients = on_torch
    if backend == "tensorflow":
        import tensorflow as tf

        gradients = tf.function(on_tensorflow)
    return lambda: gradients(*next(inputs))[0]


def slope_by_differences(case, batch, weights, direction):
    """For the first sample."""
    node = nodes.Convex(case.problem, case.parameters, [case.variable])
    first, *others = (
        x[0] if x.ndim > parameter.ndim else x for parameter, x in zip(case.parameters, batch, strict=True)
    )
    above, below = (np.sum(weights[0] * node(first + step * direction, *others)) for step in (STEP, -STEP))
    return (above - below) / (2 * STEP)


def compare(job, make_case, samples, calls, solver):
    random = np.random.default_rng(1)
    case = make_case()
    batches = [case.draw(random, samples) for _ in range(1 + ROUNDS * calls)]
    weights = random.normal(size=(samples, *case.variable.shape))
    direction = random.normal(size=case.parameters[0].shape)

    def accuracy(gradient):
        slope = slope_by_differences(case, batches[-1], weights, direction)
        terms = ops.to_numpy(gradient)[0] * direction
        return f"{abs(terms.sum() - slope) / (np.linalg.norm(terms) or 1):.0e}"

    layer = CvxpyLayer(case.problem, case.parameters, [case.variable], solver=solver)
    for backend in chosen.backends:
        ours = make_step(backend, nodes.Convex(case.problem, case.parameters, [case.variable]), batches, weights)
        peer = make_step("torch", lambda *inputs: layer(*inputs)[0], batches, weights)
        name = f"{job}, batch {samples}, {backend}"
        race(name, ours, f"cvxpylayers ({solver.lower()})", peer, rounds=ROUNDS, calls=calls, accuracy=accuracy)


header()
for group in chosen.jobs:
    for description, *settings in JOBS[group]:
        compare(f"{group} {description}", *settings)
