"""Every built-in passes the checks that outside authors get, and each check fails on a broken component."""

import attrs
import cvxpy
import numpy as np
import pytest

import karush as ks
from karush import flows, glm, nodes, ops, testing

OPTIONS = {
    "categorical": {"classes": 3},
    "binomial": {"trials": 5},
    "chain": {"layers": [flows.LULinear(3), flows.AffineCoupling(3)]},
    "autoregressive_spline": {"features": 3, "context": 2},
}


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for kind in ("solver", "selector", "node_solver", "flow", "glm") for name in ks.available(kind)],
)
def test_a_built_in_keeps_its_promises(kind, name):
    getattr(testing, f"check_{kind}")(name, **OPTIONS.get(name, {}))


VECTOR = [0.9, -0.4, 0.6, 1.7]
MATRIX = [[1.0, 0.2], [0.3, 2.0], [0.5, 0.7], [1.5, 0.1]]


def projection():
    x, u = cvxpy.Parameter(4), cvxpy.Variable(4)
    problem = cvxpy.Problem(cvxpy.Minimize(cvxpy.sum_squares(u - x)), [cvxpy.norm(u) <= 1])
    return {"problem": problem, "parameters": [x], "variables": [u]}


@pytest.mark.parametrize("name", ks.available("node"))
def test_a_built_in_node_keeps_its_promises(name):
    inputs = {"qp": [np.eye(4), VECTOR], "least_squares": [MATRIX, VECTOR], "optimal_transport": [MATRIX]}
    options = {"convex": projection(), "soft_top_k": {"k": 2}}
    testing.check_node(name, *inputs.get(name, [VECTOR]), **options.get(name, {}))


class WrongLogDeterminant(flows.AffineCoupling):
    def map_columns(self, columns, context, inverse):
        columns, log_det = super().map_columns(columns, context, inverse)
        return columns, -log_det


class WrongInverse(flows.AffineCoupling):
    def from_latent(self, z, context=None):
        return self.to_latent(z)


class WrongDerivative(ks.Node):
    def solve(self, x):
        done = np.zeros(x.shape[:-1], int)
        return nodes.Solution(x + ops.stop_gradient(x), done == 0, done, done, done)


class ShortWeights(ks.CandidateSelector):
    def select(self, candidates):
        return np.full(len(candidates), 1 / (len(candidates) + 1))


class NotNormalised(glm.Poisson):
    def saturated(self, y):
        return super().saturated(y) + 0.01


class DensityNotNormalised(glm.Gamma):
    def saturated(self, y):
        return super().saturated(y) + 0.01


class WrongSamples(glm.Gaussian):
    def sample(self, eta, random):
        return random.normal(eta, 1.2)


class FalseSuccess(ks.Solver):
    def solve(self, problem, training):
        start = [ops.to_numpy(problem.variables[0]).copy()]
        return ks.Run(ks.Candidates([0.0], np.zeros((1, len(problem.constraints)))), [start], {})


@attrs.frozen
class IgnoresConstraints(ks.IterativeSolver):
    def init(self, problem):
        return {"weights": ops.eye(1 + len(problem.constraints), problem.variables[0])[0]}

    def step(self, state, evaluation):
        return evaluation.loss(state["weights"]), state


class StaysAtStart(nodes.NodeSolver):
    def solve(self, problem):
        return nodes.Attempt(problem.start)


@pytest.mark.parametrize(
    ("check", "arguments", "promise"),
    [
        (testing.check_flow, [WrongLogDeterminant], "the log-determinant is that of the Jacobian"),
        (testing.check_flow, [WrongInverse], "from_latent undoes to_latent"),
        (testing.check_node, [WrongDerivative, [1.0, 2.0]], "the derivative matches finite differences"),
        (testing.check_selector, [ShortWeights], "the weights sum to 1"),
        (testing.check_glm, [NotNormalised], "the likelihood is normalised"),
        (testing.check_glm, [DensityNotNormalised], "the likelihood is normalised"),
        (testing.check_glm, [WrongSamples], "the samples follow the likelihood"),
        (testing.check_solver, [FalseSuccess], "no success is false"),
        (testing.check_solver, [IgnoresConstraints], "with an inequality, some candidate comes near the minimum"),
        (testing.check_node_solver, [StaysAtStart], "is near the minimiser"),
    ],
)
def test_a_broken_component_is_told_which_promise_it_broke(check, arguments, promise):
    with pytest.raises(AssertionError, match=f"Broken promise: .*{promise}"):
        check(*arguments)
