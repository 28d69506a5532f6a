"""`DeclarativeNode` on sparse matrices: against the dense path, closed forms and finite differences."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nodes import spans, units
from nodes.reference import MinKL, OrderedCircle, circle_answer, kl_answer, pull
from nodes.test_declarative import distance, double_well, node_of
from nodes.test_reference import HS7, HS13, HS21, HS28, HS71
from scipy import sparse, special

from karush import nodes, ops
from karush.plugins.nodes.declarative import recorded
from karush.plugins.nodes.declarative.sparsity import Compression, find_pattern
from karush.plugins.nodes.solvers.interior_point import InteriorPoint

SPARSE = {"solver": "interior_point", "on_failure": "mask"}
WEIGHTS = np.array([1, 0.1, 0.01])


@pytest.fixture
def no_dense_matrices(monkeypatch):
    monkeypatch.setattr(recorded.RecordedProblem, "evaluate", None)


@pytest.fixture
def always_sparse(monkeypatch):
    monkeypatch.setattr(nodes.DeclarativeNode, "solver", "interior_point")
    monkeypatch.setattr(nodes.DeclarativeNode, "__init__", lambda self, on_failure: setattr(self, "on_failure", "mask"))


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.integers(1, 400), st.integers(0, 3))
def test_a_pattern_and_its_entries_are_found_from_products(seed, width, dense_rows):
    random = np.random.default_rng(seed)
    height = width + random.integers(0, 50)
    matrix = sparse.random_array((height, height), density=min(1 / height, 1), rng=random).toarray()
    matrix[random.choice(height, dense_rows if width > 50 else 0)] = random.normal(size=height)
    matrix += matrix.T
    pattern = find_pattern(lambda seeds: (seeds @ matrix)[None], (height, width))
    np.testing.assert_array_equal([pattern.rows, pattern.columns], matrix[:, :width].nonzero())

    compression = Compression.of(pattern)
    grown = matrix.copy()
    zeros = np.argwhere(matrix[:width, :width] == 0)
    for row, column in zeros[random.permutation(len(zeros))[:1]]:
        grown[row, column] = grown[column, row] = 1e-6
    entries, is_incomplete = compression.read_entries(compression.seeds @ np.stack([matrix, grown]))
    np.testing.assert_array_equal(entries[0], matrix[pattern.rows, pattern.columns])
    assert is_incomplete.tolist() == [False, len(zeros) > 0]


class Chain(nodes.DeclarativeNode):
    """A convex problem with curved constraints. The second input turns its flaws on.

    The last variable is `spare`, and has curvature only if settings[0] is 1. settings[1] is the squared radius of each
    pair of neighbours, and settings[2] weighs a copy of the equality.
    """

    input_ranks = (1, 1)

    def objective(self, x, settings, u):
        v, spare = u[:-1], u[-1]
        links = ops.sum(ops.cosh(v[1:-1] - v[:-2]))
        return ops.sum((v - x) ** 2) + links + settings[0] * spare**2 - spare

    def equalities(self, x, settings, u):
        return u[0] + u[1] - u[2] / 2

    def inequalities(self, x, settings, u):
        copy = settings[2] * (u[0] + u[1] - u[2] / 2)
        return [u[:-3] ** 2 + u[1:-2] ** 2 - settings[1], copy + settings[2] - 1, -u[-2]]

    def start(self, x, settings):
        return np.zeros(x.shape[0] + 1)


def draw_chains(random):
    """Samples that are regular, redundant, weakly active, infeasible, unbounded and NaN."""
    x = random.normal(size=(7, 8))
    flaws = np.tile([1.0, 0.5, 0], (7, 1))
    flaws[2, 2] = 1
    x[3, -1] = 0
    flaws[4, 1] = -0.1
    flaws[5, 0] = 0
    x[6, 0] = np.nan
    return x, flaws


@pytest.mark.parametrize("seed", range(2))
def test_sparse_and_dense_paths_agree(backend, seed):
    random = np.random.default_rng(seed)
    x, flaws = draw_chains(random)
    both = Chain(**SPARSE), Chain(on_failure="mask")
    found, dense = (node.solve(x, flaws) for node in both)
    expected = ["optimal"] * 2 + ["degenerate"] * 2 + ["infeasible", "unbounded", "not_finite"]
    assert found.status.tolist() == dense.status.tolist() == expected
    np.testing.assert_allclose(found.value, dense.value, atol=1e-8)
    np.testing.assert_allclose(found.multipliers[:2], dense.multipliers[:2], atol=1e-8)

    weights, direction = random.normal(size=found.value.shape), random.normal(size=x.shape)
    ours = pull(backend, both[0], [x, flaws], weights)
    theirs = pull(backend, both[1], [x[:4], flaws[:4]], weights[:4])
    np.testing.assert_allclose(ours[0], np.pad(theirs[0], ((0, 3), (0, 0))), atol=1e-8)
    # The weight of a redundant row has no gradient of its own.
    np.testing.assert_allclose(ours[1][:, :2], np.pad(theirs[1][:, :2], ((0, 3), (0, 0))), atol=1e-8)

    def curvature(node):
        def along(t):
            return ops.sum(ops.multiply(node(ops.add(x[:4], ops.multiply(t, direction[:4])), flaws[:4]), weights[:4]))

        return pull(backend, lambda t: backend.vjp(along, [t], backend.tensor(1.0))[0], [np.array(0.0)], 1.0)[0]

    assert curvature(both[0]) == pytest.approx(curvature(both[1]), rel=1e-6, abs=1e-9)


class Pendulum(nodes.DeclarativeNode):
    """Holds a pendulum upright with a limited torque. The inputs are its first state and the weights of the cost."""

    input_ranks = (1, 1)

    def __init__(self, horizon, **options):
        super().__init__(**options)
        self.horizon = horizon

    def objective(self, first, weights, u):
        states, torques = u
        return ops.sum(weights[:2] * states**2) + weights[2] * ops.sum(torques**2)

    def equalities(self, first, weights, u):
        states, torques = u
        angles, speeds = states[:, 0], states[:, 1]
        accelerations = 10 * ops.sin(angles[:-1]) + 3 * torques
        return [
            states[0] - first,
            angles[1:] - angles[:-1] - speeds[1:] / 20,
            speeds[1:] - speeds[:-1] - accelerations / 20,
        ]

    def bounds(self, first, weights):
        return (None, -2.1), (None, 2.1)

    def start(self, first, weights):
        return np.zeros((self.horizon + 1, 2)), np.zeros(self.horizon)


FIRST_STATES = np.array([[0.5, 0.2], [-0.3, 0.1]])


def test_control_takes_memory_in_proportion_and_has_the_derivative_of_its_answer(backend, no_dense_matrices):
    peaks = []
    for horizon in (150, 1500):

        def loss(weights, horizon=horizon):
            return ops.sum(Pendulum(horizon)(FIRST_STATES, weights)[0] ** 2)

        (gradient,) = pull(backend, loss, [WEIGHTS], 1.0)
        tracemalloc.start()  # After the framework's traces, which would take far longer under it.
        pull(backend, loss, [WEIGHTS], 1.0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 12 * peaks[0]
    step = 1e-5 * WEIGHTS * [1, -2, 3]
    assert gradient @ step == pytest.approx((loss(WEIGHTS + step) - loss(WEIGHTS - step)) / 2, rel=1e-6)
    _, torques = Pendulum(1500)(FIRST_STATES, WEIGHTS)
    assert (torques.min(), torques.max()) == (-2.1, 2.1)


def test_the_pattern_is_found_once_and_a_warm_start_needs_no_solver(backend, no_dense_matrices, monkeypatch):
    node = Pendulum(150)
    earlier = node(FIRST_STATES, WEIGHTS)
    monkeypatch.setattr(recorded, "find_pattern", None)
    expected = node(1.001 * FIRST_STATES, WEIGHTS)
    poor_start = earlier[0] + 0.1, earlier[1]
    np.testing.assert_allclose(node(1.001 * FIRST_STATES, WEIGHTS, start=poor_start)[1], expected[1], atol=1e-12)
    monkeypatch.setattr(InteriorPoint, "solve", None)
    np.testing.assert_allclose(node(1.001 * FIRST_STATES, WEIGHTS, start=earlier)[1], expected[1], atol=1e-12)


def test_a_compiled_function_takes_the_sparse_path(backend, no_dense_matrices):
    def gradient(x):
        return backend.vjp(MinKL(), [x], backend.tensor(weights))[0]

    x, weights = np.random.default_rng(0).uniform(0.5, 2, (2, 2, 150))
    expected = np.einsum("bi,bij->bj", weights, kl_answer(x)[1])
    np.testing.assert_allclose(ops.to_numpy(backend.compile(gradient)(backend.tensor(x))), expected, atol=1e-14)


def test_entries_that_appear_later_are_found(backend, no_dense_matrices):
    """Each penalty couples two variables only where they are out of order, and the first input is in order."""
    node = node_of(lambda x, u: distance(x, u) + ops.sum(ops.relu(u[:60] - u[60:]) ** 2))
    x = np.repeat([-1.0, 1], 60)
    np.testing.assert_allclose(node(x, start=x), x)
    x[[7, 20]] = 4
    value = x.copy()
    value[[7, 20, 67, 80]] = 3, 3, 2, 2
    jacobian = np.eye(120)
    for pair in ([7, 67], [20, 80]):
        jacobian[np.ix_(pair, pair)] = np.array([[2, 1], [1, 2]]) / 3
    weights = np.random.default_rng(0).normal(size=120)
    np.testing.assert_allclose(node(x, start=x), value)
    np.testing.assert_allclose(pull(backend, lambda z: node(z, start=x), [x], weights)[0], weights @ jacobian)


def test_a_large_dense_problem_takes_the_dense_path(backend, monkeypatch):
    monkeypatch.setattr(InteriorPoint, "solve", None)
    node = node_of(lambda x, u: distance(x, u) + ops.sum(u) ** 2)
    x, weights = np.random.default_rng(0).normal(size=(2, 120))
    np.testing.assert_allclose(node(x), x - x.sum() / 121)
    for differentiate in (lambda f: f, backend.compile):
        gradient = differentiate(lambda x: backend.vjp(node, [x], backend.tensor(weights))[0])(backend.tensor(x))
        np.testing.assert_allclose(ops.to_numpy(gradient), weights - weights.sum() / 121)


def test_a_large_softmax_has_its_derivative_beside_tiny_entries(backend):
    node = spans.declare(spans.entropy, lambda x: ops.ones_like(x) / 120, equalities=spans.sums_to_one)
    x, weights = np.random.default_rng(0).normal(size=(2, 2, 120))
    x *= [[5], [30]]
    u = special.softmax(x, -1)
    np.testing.assert_allclose(node(x), u, rtol=1e-9, atol=1e-99)
    expected = u * (weights - (u * weights).sum(1, keepdims=True))
    np.testing.assert_allclose(pull(backend, node, [x], weights)[0], expected, atol=1e-12)


@pytest.mark.parametrize("name", ["softmax with bounds", "kl with a budget", "positive part", "square root"])
def test_no_answer_is_both_ok_and_wrong(name, always_sparse):
    solution, errors = spans.errors(name, 0, 16)
    assert errors[solution.ok].max() < 1e-6


@pytest.mark.parametrize("name", ["ball", "linear"])
def test_units_and_origins_change_nothing(name, always_sparse):
    solution, errors = units.errors(name, "all", 0, 16)
    assert errors[solution.ok].max() < 1e-6
    assert solution.ok.mean() >= 0.9


@pytest.mark.parametrize(
    ("node", "start", "answer"),
    [
        (HS7, [2, 2], [0, 3**0.5]),
        (HS13, [-2, -2], None),
        (HS21, [-1, -1], [2, 0]),
        (HS28, [-4, 1, 1], [0.5, -0.5, 0.5]),
        (HS71, [1, 5, 5, 1], [1, 4.7429996, 3.8211500, 1.3794083]),
    ],
)
def test_hock_schittkowski(node, start, answer):
    solution = node(**SPARSE).solve(np.array(start, float))
    assert solution.ok == (answer is not None)
    np.testing.assert_allclose(solution.value, answer or 0, atol=1e-7)


def test_several_starts_find_the_global_minimum():
    x = np.random.default_rng(0).uniform(0.1, 1, (6, 3))
    np.testing.assert_allclose(OrderedCircle(starts=8, **SPARSE)(x), [circle_answer(row)[0] for row in x], atol=1e-8)


def test_a_maximum_a_kink_a_plateau_and_a_limit_are_failed_solves():
    x = np.array([0.0, 2, 3])
    assert node_of(double_well, options=SPARSE).solve(x + 1).status == "not_a_minimum"
    assert not node_of(lambda x, u: distance(x, u) / 2 + ops.sum(ops.abs(u)), options=SPARSE).solve(x).ok
    assert not node_of(lambda x, u: -ops.exp(-distance(x, u)), lambda x: x * 0 + 40, SPARSE).solve(x).ok
    assert not node_of(lambda x, u: ops.sum(u**3), options=SPARSE).solve(x).ok
    assert not node_of(lambda x, u: ops.sum(ops.exp(u)), options=SPARSE).solve(x).ok
    assert not MinKL(solver=InteriorPoint(max_iterations=1), on_failure="mask").solve(np.array([0.01, 1, 50])).ok


def test_a_variable_that_nothing_reads_is_flagged_and_has_no_derivative(no_dense_matrices):
    node = node_of(lambda x, u: distance(x[:-1], u[:-1]), bounds=lambda x: (x * 0 - 1, None))
    x = np.linspace(-2, 2, 120)
    assert node.solve(x).status == "degenerate"
    np.testing.assert_allclose(node.jacobian(x), np.diag(np.append(x[:-1] > -1, 0)), atol=1e-12)


def test_equal_bounds_fix_a_variable_and_float32_limits_may_conflict_by_their_rounding(no_dense_matrices):
    x = np.linspace(-2, 2, 120)
    limits = np.where(np.arange(120) == 3, 0.3, np.inf)
    fixed = node_of(distance, bounds=lambda x: (np.where(limits < 1, limits, -np.inf), limits))
    np.testing.assert_allclose(fixed(x), np.where(limits < 1, limits, x), rtol=1e-14)
    budget = node_of(distance, equalities=lambda x, u: ops.sum(u) - 12, bounds=lambda x: (x[0], None))
    np.testing.assert_allclose(budget(np.append(0.1, x[1:]).astype("float32")), 0.1, rtol=1e-5)


def test_a_minimizer_is_verified_on_sparse_matrices(no_dense_matrices):
    node = node_of(lambda x, u: ops.sum(ops.cosh(u - x)), minimizer=lambda x: x + 1e-4)
    x = np.linspace(-2, 2, 120)
    np.testing.assert_allclose(node(x), x, atol=1e-14)


def test_captured_tensors_float32_and_batches_with_no_answer(backend, no_dense_matrices):
    weight = backend.variable(np.ones(120, "float32"))
    node = node_of(lambda x, u: distance(x, u) + ops.sum(weight * u**2), options={"on_failure": "mask"})
    x = np.random.default_rng(0).normal(size=(2, 120)).astype("float32")
    _, (gradient,) = backend.gradients(lambda: ops.sum(node(backend.tensor(x))), [weight])
    np.testing.assert_allclose(ops.to_numpy(gradient), -x.sum(0) / 4, atol=1e-6)
    assert (node(x).dtype, node(x[:0]).shape) == (x.dtype, (0, 120))
    np.testing.assert_array_equal(pull(backend, node, [x * np.nan], np.float32(1))[0], 0)


def test_torch_transforms_checkpoints_and_threads(no_dense_matrices):
    torch = pytest.importorskip("torch")
    from torch.utils.checkpoint import checkpoint

    x = torch.tensor(np.random.default_rng(0).uniform(0.5, 2, (4, 110)), requires_grad=True)
    value, jacobian = kl_answer(x.detach().numpy())
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        np.testing.assert_allclose(torch.func.vmap(transform(MinKL()))(x.detach()), jacobian, atol=1e-14)
    checkpoint(MinKL(), x, use_reentrant=False)[:, 0].sum().backward()
    np.testing.assert_allclose(x.grad, jacobian[:, 0], atol=1e-14)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(torch.stack(list(pool.map(MinKL(), x.detach()))), value)
