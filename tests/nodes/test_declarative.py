"""What a user can write in a node, and what they are told when it is wrong."""

import numpy as np
import pytest
from nodes.reference import MinKL, differences, kl_answer, pull
from products import matvec
from scipy import optimize

import karush as ks
from karush import nodes, ops

X = np.array([[1.0, 2, 3], [4, 1, 1]])


def node_of(objective, start=ops.zeros_like, options=None, **methods):
    methods = {
        name: staticmethod(method) for name, method in {"objective": objective, "start": start, **methods}.items()
    }
    return type("Own", (nodes.DeclarativeNode,), methods)(**options or {})


def distance(x, u):
    return ops.sum((u - x) ** 2)


def test_a_solution_has_multipliers_and_a_residual_for_each_sample(backend):
    solution = MinKL().solve(np.stack([X, 2 * X]))
    np.testing.assert_allclose(solution.multipliers, [[[6], [6]], [[12], [12]]])
    assert solution.status.tolist() == [["optimal"] * 2] * 2
    assert solution.residual.shape == solution.ok.shape == (2, 2)
    assert solution.residual.max() < 1e-13
    np.testing.assert_allclose(pull(backend, lambda x: MinKL().solve(x).multipliers, [X], 1.0)[0], 1)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_result_has_the_dtype_and_the_kind_of_the_input(backend, dtype):
    assert MinKL()(X.astype(dtype)).dtype == dtype
    value = MinKL()(backend.tensor(X, dtype))
    assert (ops.is_tensor(value), ops.dtype(value)) == (True, dtype)
    np.testing.assert_array_equal(ops.to_numpy(value), MinKL()(X).astype(dtype))


def test_an_empty_batch_gives_an_empty_result(backend):
    assert MinKL()(X[:0]).shape == (0, 3)


def test_derivatives_of_every_order_are_exact(backend):
    def derivative(function):
        return lambda t: backend.vjp(function, [t], backend.tensor(1.0))[0]

    function, expected = lambda t: MinKL()(ops.stack([t, t * 0 + 2, t * 0 + 3]))[0], [5 / 36, -10 / 6**3, 30 / 6**4]
    for right in expected:
        function = derivative(function)
        assert float(function(backend.tensor(1.0))) == pytest.approx(right, rel=1e-10)


def test_nested_forward_mode_is_exact_or_refused(backend):
    def slope(t):
        return backend.jvp(lambda t: MinKL()(ops.stack([t, t * 0 + 2, t * 0 + 3]))[0], t, ops.ones_like(t))[1]

    one = backend.tensor(1.0)
    assert float(backend.vjp(slope, [one], one)[0]) == pytest.approx(-10 / 6**3, rel=1e-10)
    if backend.name == "tensorflow":
        with pytest.raises(ks.InputError, match="cannot be nested"):
            backend.jvp(slope, one, one)
    else:
        assert float(backend.jvp(slope, one, one)[1]) == pytest.approx(-10 / 6**3, rel=1e-10)


def test_forward_mode_matches_the_jacobian(backend):
    _, tangent = backend.jvp(MinKL(), backend.tensor(X), backend.tensor(X[::-1]))
    np.testing.assert_allclose(ops.to_numpy(tangent), matvec(kl_answer(X)[1], X[::-1]), atol=1e-14)


class Regression(nodes.DeclarativeNode):
    input_ranks = (2, 1, 0)

    def objective(self, matrix, target, ridge, u):
        slope, intercept = u
        return ops.sum((ops.matmul(matrix, slope) + intercept - target) ** 2) + ridge * ops.sum(slope**2)

    def start(self, matrix, target, ridge):
        return ops.zeros_like(matrix[0]), 0.0


def test_several_inputs_shared_or_batched_and_a_tuple_of_outputs(backend):
    random = np.random.default_rng(0)
    inputs = [random.normal(size=(6, 2)), random.normal(size=(3, 6)), np.array(0.5)]

    def exact(matrix, target, ridge):
        design = np.column_stack([matrix, np.ones(6)])
        return np.linalg.solve(design.T @ design + np.diag([ridge, ridge, 0]), design.T @ target.T).T

    slope, intercept = Regression()(*inputs)
    np.testing.assert_allclose(np.column_stack([slope, intercept]), exact(*inputs))
    for index, gradient in enumerate(pull(backend, lambda *x: Regression()(*x)[0], inputs, 1.0)):
        expected = differences(lambda x, i=index: exact(*inputs[:i], x, *inputs[i + 1 :])[:, :2].sum(), inputs[index])
        np.testing.assert_allclose(gradient, expected, atol=1e-7)
    in_ridge = differences(lambda ridge: exact(*inputs[:2], ridge), inputs[2])
    np.testing.assert_allclose(np.column_stack(Regression().jacobian(*inputs, argument=2)), in_ridge, atol=1e-7)


def test_bounds_may_depend_on_the_input_and_be_infinite(backend):
    node = node_of(distance, bounds=lambda x: ([-np.inf, 2.5, 0], x[0] + 1.75))
    np.testing.assert_allclose(node(X), [[1, 2.5, 2.75], [4, 2.5, 1]])
    np.testing.assert_allclose(node.jacobian(X)[0], [[1, 0, 0], [0, 0, 0], [1, 0, 0]], atol=1e-12)


class Shrink(nodes.DeclarativeNode):
    """u = (x + shift) / (1 + weight)"""

    def __init__(self, weight, shift=0.0):
        self.weight, self.shift = weight, shift

    def objective(self, x, u):
        return ops.sum(ops.subtract(u - x, self.shift) ** 2 + ops.multiply(self.weight, u**2))

    def start(self, x):
        return x


def test_a_changed_attribute_or_array_gives_the_new_answer(backend):
    node = Shrink(1.0, np.zeros(3))
    for _ in range(8):
        np.testing.assert_allclose(node(X), X / 2)
    node.shift[1] = 4
    np.testing.assert_allclose(node(X), (X + node.shift) / 2)
    node.weight = 3.0
    np.testing.assert_allclose(node(X), (X + node.shift) / 4)


def test_a_change_that_shows_only_in_the_derivative_is_seen(backend):
    settings = {"power": 2}
    node = node_of(lambda x, u: ops.sum((u - x ** settings["power"]) ** 2))
    for power in (2, 2, 2, 3):
        settings["power"] = power
        np.testing.assert_allclose(pull(backend, node, [np.ones((2, 3))], 1.0)[0], power)


def test_a_backward_pass_belongs_to_its_own_forward_pass(backend):
    node = Shrink(1.0)

    def twice(x):
        first, node.weight = node(x), 3.0
        return first + node(x)

    np.testing.assert_allclose(pull(backend, twice, [X], 1.0)[0], 1 / 2 + 1 / 4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_captured_trainable_tensor_gets_its_gradient(backend, dtype):
    weight = backend.variable(np.ones(3, dtype))
    node = node_of(lambda x, u: distance(x, u) + ops.sum(weight * u**2))
    for value in (1.0, 3.0):
        backend.assign(weight, np.full(3, value))
        _, (gradient,) = backend.gradients(lambda: ops.sum(node(backend.tensor(X, dtype))), [weight])
        np.testing.assert_allclose(ops.to_numpy(gradient), -X.sum(0) / (1 + value) ** 2, rtol=1e-6)


class Learnt(Shrink):
    def __init__(self):
        super().__init__(None)
        self.add_parameter("logarithm", np.zeros(3))

    def objective(self, x, u):
        return distance(x, u) + ops.sum(ops.exp(self.read("logarithm", u)) * u**2)


def test_a_masked_sample_adds_nothing_to_the_gradient_of_a_parameter(backend):
    node, x = Learnt().build(dtype="float64"), np.insert(X, 1, np.nan, axis=0)
    with pytest.raises(ks.SolveError, match=r"Learnt failed on 1 of 3 samples. For sample 1, .*NaN"):
        node(x)
    node.on_failure, variable = "mask", backend.variable(x)
    np.testing.assert_allclose(node(x), np.nan_to_num(x) / 2)
    _, gradients = backend.gradients(lambda: ops.sum(node(variable)), [variable, *node.parameters()])
    np.testing.assert_allclose(ops.to_numpy(gradients[0]), np.isfinite(x) / 2)
    np.testing.assert_allclose(ops.to_numpy(gradients[1]), -X.sum(0) / 4)


def double_well(x, u):
    return ops.sum((u**2 - x) ** 2)


def test_a_warm_start_chooses_the_valley(backend):
    node = node_of(double_well, ops.ones_like)
    np.testing.assert_allclose(node(X), np.sqrt(X))
    np.testing.assert_allclose(node(X, start=[[1, -1, 1], [-1, 1, 1]]), np.sqrt(X) * [[1, -1, 1], [-1, 1, 1]])
    with pytest.raises(ks.InputError, match="start must have the shapes"):
        node(X, start=np.ones(2))


@pytest.mark.parametrize("solver", [None, "scipy"])
def test_a_maximum_or_a_saddle_is_a_failed_solve(backend, solver):
    node = node_of(double_well, options={"solver": solver, "on_failure": "mask"})
    assert node.solve(np.array([[1.0, 1, 1], [-1, 1, -1], [-1, -1, -1]])).status.tolist() == ["not_a_minimum"] * 2 + [
        "optimal"
    ]


def test_flat_points_are_told_apart_by_probing(backend):
    node = node_of(
        lambda x, u: x[0] * (u[0] - 1) ** 3 + x[1] * (u[0] - 1) ** 4, lambda x: x[2:], {"on_failure": "mask"}
    )
    solution = node.solve(np.array([[1.0, 0, 1], [1, 0, 2], [0, -1, 1], [0, 1, 1], [0, 1, 2]]))
    assert solution.ok.tolist() == [False, False, False, True, True]
    assert solution.status[3:].tolist() == ["degenerate"] * 2
    np.testing.assert_allclose(solution.value[3:], 1, atol=1e-8)


@pytest.mark.parametrize("name", ["newton", "scipy"])
def test_an_iteration_limit_is_a_failed_solve(backend, name):
    with pytest.raises(ks.SolveError, match="did not converge"):
        MinKL(solver=ks.create("node_solver", name, max_iterations=1))(np.array([[0.01, 1, 50]] * 2))


def test_infeasible_and_unbounded_samples_are_told_apart(backend):
    node = node_of(
        lambda x, u: u[0] + x[0] * u[1] + (1 - x[0]) * u[1] ** 2,
        options={"on_failure": "mask"},
        inequalities=lambda x, u: u[0] ** 2 - x[1],
    )
    solution = node.solve(np.array([[0.0, 4], [0, -1], [1, 4]]))
    assert solution.status.tolist() == ["optimal", "infeasible", "unbounded"]
    np.testing.assert_allclose(solution.value, [[-2, 0], [0, 0], [0, 0]], atol=1e-12)


@pytest.mark.parametrize(("objective", "constraint"), [(1.0, 1.0), (1e-6, 1.0), (1.0, 1e-6)])
def test_scale_duplicates_and_a_thin_slack_change_nothing(backend, objective, constraint):
    node = node_of(
        lambda x, u: ops.multiply(distance(x, u), objective),
        equalities=lambda x, u: [u[2], 2 * u[2]],
        inequalities=lambda x, u: ops.multiply(ops.sum(u**2) - 1, constraint),
    )
    x = np.array([[1 - 1e-4, 0, 1], [1 + 1e-4, 0, 1]])
    np.testing.assert_allclose(node(x), [[1 - 1e-4, 0, 0], [1, 0, 0]], atol=1e-12)
    np.testing.assert_allclose(node.jacobian(x), [np.diag([1, 1, 0]), np.diag([0, 1 / (1 + 1e-4), 0])], atol=1e-9)


def test_a_circle_of_minimisers_is_flagged_and_has_a_bounded_derivative(backend):
    node = node_of(lambda x, u: ops.sum(x * u**2), ops.ones_like, equalities=lambda x, u: ops.sum(u**2) - 1)
    x = np.array([[0.3, 0.3, 1.0]] * 2)
    assert node.solve(x).status.tolist() == ["degenerate"] * 2
    assert np.abs(node.jacobian(x)).max() < 10


class RoughKL(nodes.DeclarativeNode):
    objective, equalities, error = MinKL.objective, MinKL.equalities, 1e-4

    def minimizer(self, x):
        assert isinstance(x, np.ndarray)
        return x / x.sum() + self.error * np.array([1, -1, 0])


def test_a_minimizer_is_polished_and_differentiated_but_not_believed(backend):
    node = RoughKL()
    np.testing.assert_allclose(node(X), kl_answer(X)[0], rtol=1e-12)
    np.testing.assert_allclose(node.jacobian(X), kl_answer(X)[1], rtol=1e-10)
    node.error = 0.1
    with pytest.raises(ks.SolveError, match="failed on 2 of 2"):
        node(X)


def test_an_outside_solver_works_and_is_not_believed(backend):
    class Outside(nodes.NodeSolver):
        def __init__(self, iterations):
            self.iterations = iterations

        def solve(self, problem):
            def objective(u):
                local = problem.expand(u.reshape(problem.start.shape), problem.no_multipliers())
                return local.objective.sum(), local.gradient.ravel()

            result = optimize.minimize(objective, problem.start.ravel(), jac=True, options={"maxiter": self.iterations})
            return nodes.Attempt(result.x.reshape(problem.start.shape))

    node = Shrink(np.array([1.0, 5, 30]))
    node.solver = Outside(100)
    np.testing.assert_allclose(node(X), X / (1 + node.weight), rtol=1e-13)
    node.solver, node.on_failure = Outside(1), "mask"
    assert not node.solve(X).ok.any()


def test_only_the_failed_samples_are_retried(backend, monkeypatch):
    newton, scipy = (type(ks.create("node_solver", name)) for name in ("newton", "scipy"))
    seen, solve = [], scipy.solve
    monkeypatch.setattr(newton, "solve", lambda _, problem: nodes.Attempt(problem.start))
    monkeypatch.setattr(scipy, "solve", lambda self, problem: seen.append(len(problem.start)) or solve(self, problem))
    x = np.array([[1.0, 1, 1], [1, 2, 3]])
    np.testing.assert_allclose(MinKL()(x), kl_answer(x)[0])
    assert seen == [1]


def test_both_backends_agree_in_one_process():
    node, results = MinKL(), []
    for name in ("torch", "tensorflow"):
        with ks.use_backend(name) as backend:
            results.append([node(X), *pull(backend, node, [X], X)])
    np.testing.assert_allclose(*results, rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: node_of(lambda x, u: distance(x, u) if x[0] > 2 else ops.sum(u**2)), "cannot branch"),
        (lambda: node_of(lambda x, u: np.sum(np.exp(u))), "cannot branch"),
        (lambda: node_of(lambda x, u: u**2), r"one number for a sample, but gave the shape \(3,\)"),
        (lambda: node_of(lambda x, u: None), "objective returned None"),
        (lambda: node_of(distance, inequalities=lambda x, u: u <= 1), "not a comparison"),
        (lambda: node_of(distance, inequality=lambda x, u: u), "Did you mean 'inequalities'"),
        (lambda: node_of(distance, bounds=lambda x: x), "the pair"),
        (lambda: node_of(distance, lambda x: np.zeros(2_000_000)), "from 1 to 1,000,000"),
        (lambda: node_of(lambda x, u: ops.sum(u) ** 2, lambda x: np.zeros(5000)), "may have up to 4,096"),
        (lambda: node_of(lambda x, u: ops.sum(u**2), lambda x: np.zeros(5000), {"solver": "newton"}), "up to 4,096"),
        (lambda: node_of(distance, options={"solver": "daqp"}), "does not support"),
        (lambda: node_of(distance, options={"start": None}), "Did you mean 'starts'"),
        (lambda: node_of(distance, options={"starts": 0}), "at least 1"),
        (lambda: lambda x: MinKL()(x, strat=x), "Did you mean 'start'"),
        (lambda: lambda x: MinKL()(x, x), "input_ranks"),
        (nodes.DeclarativeNode, "needs the method objective"),
    ],
)
def test_a_mistake_is_named(backend, make, message):
    with pytest.raises(ks.InputError, match=message):
        make()(X)


def test_an_answer_on_a_kink_is_a_failed_solve(backend):
    def lasso(x, u):
        return distance(x, u) / 2 + ops.sum(ops.abs(u))

    x = np.array([[0.0, 2, 3], [4, 2, 3]])
    assert node_of(lasso, options={"on_failure": "mask"}).solve(x).status.tolist() == ["not_converged", "optimal"]
    np.testing.assert_allclose(node_of(lasso, bounds=lambda x: (0, None))(x), np.maximum(x - 1, 0), atol=1e-12)


def test_an_objective_may_solve_a_linear_system_that_a_step_makes_singular(backend):
    def objective(x, u):
        return ops.sum(x * u) + ops.sum(ops.solve(ops.eye(3, u) * u, ops.ones((3, 1), u)))

    node = node_of(objective, ops.ones_like, bounds=lambda x: ([0, 0, None], None))
    x = np.array([[9.0, 4, 1], [1, 1, 1], [2, 1, 0.5]])
    np.testing.assert_allclose(node(x), x**-0.5)
    np.testing.assert_allclose(pull(backend, node, [x], 1.0)[0], -0.5 * x**-1.5)


def test_bounds_for_each_variable_are_not_taken_for_lower_and_upper(backend):
    with pytest.raises(ks.InputError, match="not a pair for each variable"):
        node_of(distance, bounds=lambda x: [(0, 1), (0, 1)])(X[:, :2])


def test_a_plateau_is_no_minimum_but_a_flat_floor_is(backend):
    def far(x):
        return x * 0 + 40

    well = node_of(lambda x, u: -ops.exp(-distance(x, u)), far, {"on_failure": "mask"})
    assert well.solve(X[0]).status == "not_a_minimum"
    assert node_of(lambda x, u: ops.sum(ops.relu(x - u) ** 2), far).solve(X[0]).status == "degenerate"


def test_a_node_inside_a_node_is_refused(backend):
    with pytest.raises(ks.InputError, match="another node"):
        node_of(lambda x, u: distance(nodes.Sparsemax()(x), u))(X)


def test_an_integer_input_used_as_an_index_says_how_to_convert_it(backend):
    with pytest.raises((TypeError, RuntimeError), match=r"ops\.astype"):
        node_of(lambda x, u: ops.sum(u**2) + ops.sum(ops.take(u, x)))(np.array([0, 1, 1]))
