"""Every built-in passes the checks that outside authors get, and each check fails on a broken component."""

import attrs
import cvxpy
import numpy as np
import pytest

import karush as ks
from karush import flows, glm, nodes, ops, testing
from karush.core import hooks, link, model, node_solver, rate, surrogate

BASE_CLASSES = {
    "backend": [ks.Backend],
    "solver": [ks.Solver],
    "selector": [ks.CandidateSelector],
    "rate": [rate.Rate],
    "surrogate": [surrogate.Surrogate],
    "node": [ks.Node],
    "node_solver": [node_solver.NodeSolver],
    "flow": [ks.Flow],
    "glm": [ks.GLM],
    "link": [link.Link],
    "model": [model.DifferentiableModel, model.SelfFittingModel],
    "result": [ks.Saveable],
}
# A node's check needs inputs, and a result is checked by the files in tests/files.
CHECKED_BY_NAME = [kind for kind in hooks.KINDS if kind not in ("node", "result")]
OPTIONS = {
    "power": {"exponent": 0.25},
    "diglm": {"flow": flows.SplineFlow(3, layers=1)},
    "scikit_learn": {"estimator": "LogisticRegression"},
    "cost": {"fp": 1.0, "fn": 5.0},
    **{name: {"baseline": "earlier"} for name in ("churn", "wins", "losses")},
    "categorical": {"classes": 3},
    "binomial": {"trials": 5},
    "chain": {"layers": [flows.LULinear(3), flows.AffineCoupling(3)]},
    "autoregressive_spline": {"features": 3, "context": 2},
}


@pytest.mark.parametrize("kind", hooks.KINDS)
def test_each_built_in_derives_from_its_kinds_base_class_in_core(kind):
    bases = tuple(BASE_CLASSES[kind])
    assert all(base.__module__.startswith("karush.core.") for base in bases)
    built_ins = [spec for spec in ks.read_registry("karush") if spec.kind == kind]
    assert built_ins
    assert [spec.name for spec in built_ins if not issubclass(spec.load(), bases)] == []


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in CHECKED_BY_NAME for name in ks.available(kind)])
def test_a_built_in_keeps_its_promises(kind, name):
    getattr(testing, f"check_{kind}")(name, **OPTIONS.get(name, {}))


VECTOR = [0.9, -0.4, 0.6, 1.7]
MATRIX = [[1.0, 0.2], [0.3, 2.0], [0.5, 0.7], [1.5, 0.1]]


def projection():
    x, u = cvxpy.Parameter(4), cvxpy.Variable(4)
    problem = cvxpy.Problem(cvxpy.Minimize(cvxpy.sum_squares(u - x)), [cvxpy.norm(u) <= 1])
    return {"problem": problem, "parameters": [x], "variables": [u]}


# The value of "perturbed" is random, so no two calls agree. tests/nodes compares it with its expectation.
@pytest.mark.filterwarnings("ignore:This LP is a linear program")
@pytest.mark.parametrize("name", [name for name in ks.available("node") if name != "perturbed"])
def test_a_built_in_node_keeps_its_promises(name):
    points = np.column_stack([MATRIX, np.add(VECTOR, 5)])
    inputs = {
        "qp": [np.eye(4), VECTOR],
        "lp": [[-1.0, -1.3], MATRIX, [1.0, 2.0, 3.0, 4.0]],
        "spo_plus": [VECTOR, VECTOR[::-1]],
        "least_squares": [MATRIX, VECTOR],
        "optimal_transport": [MATRIX],
        "robust_vector_pool": [MATRIX],
        "eigenvectors": [points[:3]],
        "pnp": [points[:, :2] / points[:, 2:] + 0.01, points],
    }
    options = {"convex": projection(), "soft_top_k": {"k": 2}, "spo_plus": {"oracle": lambda costs: costs < 0}}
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


class GrowsItsState(IgnoresConstraints):
    def step(self, state, evaluation):
        return evaluation.loss(state["weights"]), {**state, "last": evaluation.objective}


class NotOne(ks.CandidateSelector):
    picks_one = True

    def select(self, candidates):
        return np.full(len(candidates), 1 / len(candidates))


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
        (testing.check_solver, [GrowsItsState], "step keeps the names and shapes of the state"),
        (testing.check_selector, [NotOne], "one candidate has all the weight"),
        (testing.check_node_solver, [StaysAtStart], "is near the minimiser"),
    ],
)
def test_a_broken_component_is_told_which_promise_it_broke(check, arguments, promise):
    with pytest.raises(AssertionError, match=f"Broken promise: .*{promise}"):
        check(*arguments)
