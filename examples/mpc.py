"""Learns the cost of a model predictive controller from its controls: Amos and others, "Differentiable MPC" (2018).

A cart with bounded force is steered to rest. An expert weighs position and speed in a way that we do not know.
Gauss-Newton steps through the sparse QP of the whole horizon recover those weights.
"""

import numpy as np
from scipy import optimize, sparse

from karush import nodes

HORIZON = 25
DYNAMICS = np.array([[1.0, 0.1], [0.0, 1.0]])
CONTROL = np.array([[0.005], [0.1]])
EXPERT_WEIGHTS = np.array([3.0, 0.5])

# The variables are the states after each step, and then the forces.
STEPS = sparse.eye_array(2 * HORIZON) - sparse.kron(sparse.eye_array(HORIZON, k=-1), DYNAMICS)
MOTION = sparse.hstack([STEPS, -sparse.kron(sparse.eye_array(HORIZON), CONTROL)])
LIMITS = np.concatenate([np.full(2 * HORIZON, np.inf), np.ones(HORIZON)])


def qp_inputs(weights, states):
    """The inputs of `QP` for a batch of initial states."""
    curvatures = np.concatenate([np.tile(weights, HORIZON), np.ones(HORIZON)])
    b = np.pad(states @ DYNAMICS.T, ((0, 0), (0, 2 * HORIZON - 2)))
    return {"Q": sparse.diags_array(curvatures), "q": np.zeros(3 * HORIZON), "A": MOTION, "b": b}


def main():
    node = nodes.QP()
    states = np.random.default_rng(0).normal(size=(3, 2))
    bounds = {"lower": -LIMITS, "upper": LIMITS}
    expert = node.solve(**qp_inputs(EXPERT_WEIGHTS, states), **bounds)
    forces = slice(2 * HORIZON, None)

    def errors(weights):
        return (node(**qp_inputs(weights, states), **bounds) - expert.value)[:, forces].ravel()

    def jacobian(weights):
        by_entry = node.jacobian(**qp_inputs(weights, states), **bounds, argument="Q")[:, forces, : 2 * HORIZON]
        return by_entry.reshape(-1, HORIZON, 2).sum(axis=1)

    weights = optimize.least_squares(errors, np.ones(2), jacobian, bounds=(1e-3, np.inf), xtol=1e-4).x
    print(f"The expert's weights are {EXPERT_WEIGHTS}, and the learnt ones {weights.round(4)}")
    return weights


if __name__ == "__main__":
    main()
