"""Each ready-made node against the same problem written as a plain `DeclarativeNode`."""

import numpy as np
import pytest
from nodes.reference import differences, pull
from scipy import special

import karush as ks
from karush import nodes, ops

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(6, 4)) * np.array([0.1, 0.3, 1, 1, 2, 3])[:, None]
MASSES = RANDOM.dirichlet([5] * 2, 6), RANDOM.dirichlet([5] * 3)


class Nearest(nodes.DeclarativeNode):
    def objective(self, x, u):
        return ops.sum((u - x) ** 2) / 2

    def start(self, x):
        return ops.zeros_like(x)


class OnSimplex(Nearest):
    def __init__(self, total):
        self.total = total

    def equalities(self, x, u):
        return ops.sum(u) - self.total

    def bounds(self, x):
        return 0, None


class InL1Ball(Nearest):
    def inequalities(self, x, u):
        return ops.matmul(np.indices([2] * 4).reshape(4, -1).T * 2.0 - 1, u) - 1.5


class InL2Ball(Nearest):
    def inequalities(self, x, u):
        return ops.sum(u**2) - 1.5**2


class InBox(Nearest):
    def bounds(self, x):
        return -1.5, 1.5


class TopTwo(OnSimplex):
    def objective(self, x, u):
        return ops.sum(2 * (u * ops.log(u) + (1 - u) * ops.log1p(-u)) - x * u)

    def bounds(self, x):
        return None

    def start(self, x):
        return ops.ones_like(x) / 2


class Pooled(nodes.DeclarativeNode):
    starts = 8

    def __init__(self, penalty):
        self.penalty = penalty

    def objective(self, x, u):
        return ops.sum(self.penalty((u - x) / 2))

    def start(self, x):
        return ops.mean(x)


class Fitted(nodes.DeclarativeNode):
    input_ranks = (2, 1, 1)

    def objective(self, matrix, target, weights, u):
        return ops.sum(weights * (ops.matmul(matrix, u) - target) ** 2) + 0.25 * ops.sum(u**2)

    def start(self, matrix, target, weights):
        return ops.zeros_like(matrix[0])


class Transported(nodes.DeclarativeNode):
    input_ranks = (2, 1, 1)

    def objective(self, cost, a, b, plan):
        return ops.sum(plan * (cost + 0.5 * ops.log(plan)))

    def equalities(self, cost, a, b, plan):
        return [ops.sum(plan, 1) - a, ops.sum(plan, 0) - b * ops.sum(a) / ops.sum(b)]

    def start(self, cost, a, b):
        return a[:, None] * b


CASES = {
    "sparsemax": (nodes.Sparsemax(), OnSimplex(1), [X]),
    "simplex": (nodes.Simplex(2.5), OnSimplex(2.5), [X]),
    "l1": (nodes.L1Ball(1.5), InL1Ball(), [X]),
    "l2": (nodes.L2Ball(1.5), InL2Ball(), [X]),
    "linf": (nodes.LInfBall(1.5), InBox(), [X]),
    "top_k": (nodes.SoftTopK(2, temperature=2.0), TopTwo(2), [X]),
    "huber": (
        nodes.RobustPool("huber", 2.0),
        Pooled(lambda r: ops.where(ops.abs(r) < 1, r * r / 2, ops.abs(r) - 0.5)),
        [X],
    ),
    "pseudo_huber": (nodes.RobustPool("pseudo_huber", 2.0), Pooled(lambda r: ops.sqrt(1 + r * r)), [X]),
    "welsch": (nodes.RobustPool("welsch", 2.0), Pooled(lambda r: -ops.exp(-r * r / 2)), [X]),
    "least_squares": (nodes.LeastSquares(0.25), Fitted(), [RANDOM.normal(size=(6, 4, 2)), X, RANDOM.random(4)]),
    "transport": (nodes.OptimalTransport(0.5), Transported(), [RANDOM.random((6, 2, 3)), *MASSES]),
}
EVERY_CASE = pytest.mark.parametrize(("node", "plain", "inputs"), CASES.values(), ids=CASES)


@EVERY_CASE
def test_values_and_gradients_equal_those_of_the_plain_node(backend, node, plain, inputs):
    value = node(*inputs)
    np.testing.assert_allclose(value, plain(*inputs), atol=1e-11)
    weights = np.random.default_rng(1).normal(size=value.shape)
    for ours, expected in zip(*(pull(backend, each, inputs, weights) for each in (node, plain)), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-9)


@EVERY_CASE
def test_second_derivatives_match_differences(backend, node, plain, inputs):
    random = np.random.default_rng(2)
    weights, direction = backend.tensor(random.normal(size=node(*inputs).shape)), random.normal(size=inputs[0].shape)

    def gradient(x):
        return backend.vjp(lambda x: node(x, *inputs[1:]) ** 2, [x], weights)[0]

    expected = differences(lambda t: ops.to_numpy(gradient(backend.tensor(inputs[0] + t * direction))), np.array(0.0))
    np.testing.assert_allclose(pull(backend, gradient, inputs[:1], direction)[0], expected, atol=1e-6)


@EVERY_CASE
def test_a_nan_sample_is_named_or_masked(backend, node, plain, inputs, monkeypatch):
    spoilt = [inputs[0].copy(), *inputs[1:]]
    spoilt[0][2].flat[0] = np.nan
    with pytest.raises(ks.SolveError, match=r"sample 2, .*NaN"):
        node(*spoilt)
    monkeypatch.setattr(node, "on_failure", "mask")
    value = node(*inputs)
    kept = np.ones_like(value)
    kept[2] = 0
    np.testing.assert_allclose(node(*spoilt), value * kept, atol=1e-12)
    for ours, expected in zip(
        pull(backend, node, spoilt, value), pull(backend, node, inputs, value * kept), strict=True
    ):
        np.testing.assert_allclose(ours, expected, atol=1e-10)


@EVERY_CASE
def test_dtypes_empty_batches_and_single_samples(backend, node, plain, inputs):
    value, batched = node(*inputs), [len(x) == 6 for x in inputs]
    narrow = node(*(backend.tensor(x, "float32") for x in inputs))
    assert ops.dtype(narrow) == "float32"
    np.testing.assert_allclose(ops.to_numpy(narrow), value, atol=1e-5)
    for rows in (slice(0), 3):
        part = node.solve(*(x[rows] if flag else x for x, flag in zip(inputs, batched, strict=True)))
        np.testing.assert_allclose(part.value, value[rows], atol=1e-12, strict=True)
        assert part.ok.shape == np.zeros(6)[rows].shape


def test_sparsemax_takes_masked_huge_and_tied_entries(backend):
    x = np.array([[0.3, -np.inf, 0.1], [1e17, 1e17, 0], [1, 0, -5]])
    solution = nodes.Sparsemax().solve(x)
    np.testing.assert_allclose(solution.value, [[0.6, 0, 0.4], [0.5, 0.5, 0], [1, 0, 0]])
    assert solution.status.tolist() == ["optimal", "optimal", "degenerate"]
    np.testing.assert_allclose(pull(backend, nodes.Sparsemax(), [x], np.array([1.0, 0, 0]))[0][0], [0.5, 0, -0.5])


@pytest.mark.parametrize("temperature", [1e-6, 1e-2, 1e3])
def test_soft_top_k_keeps_its_total_at_any_temperature(backend, temperature):
    node, x = nodes.SoftTopK(2, temperature), np.column_stack([X, np.full(6, -np.inf)])
    np.testing.assert_allclose(node(x).sum(1), 2, rtol=1e-9)
    assert np.isfinite(pull(backend, node, [x], np.arange(5.0))[0]).all()
    assert not node(x)[:, -1].any()


def test_welsch_pooling_finds_the_densest_cluster_and_not_the_median(backend):
    x = np.array([-30, -20, -10, 0, 10, 49.9, 50, 50.1])
    assert nodes.RobustPool("welsch")(x) == pytest.approx(50)
    assert nodes.RobustPool("huber").solve(x).status == "degenerate"


def test_collinear_least_squares_gives_the_least_norm_answer(backend):
    matrix = X[:, :2] @ np.array([[1.0, 0, 100], [0, 1, 1]])
    solution = nodes.LeastSquares().solve(matrix, X[:, 3])
    np.testing.assert_allclose(solution.value, np.linalg.lstsq(matrix, X[:, 3])[0], atol=1e-12)
    assert solution.status == "degenerate"


@pytest.mark.parametrize("regularization", [1.0, 1e-2, 1e-4])
@pytest.mark.parametrize("shape", [(12, 12), (15, 7)])
def test_transport_meets_its_marginals_however_sharp(backend, regularization, shape):
    cost, node = np.random.default_rng(0).random((3, *shape)), nodes.OptimalTransport(regularization)
    plan = node(cost)
    np.testing.assert_allclose(plan.sum(2), 1 / shape[0], rtol=1e-9)
    np.testing.assert_allclose(plan.sum(1), 1 / shape[1], rtol=1e-9)
    weights, direction = np.random.default_rng(1).normal(size=(2, *cost.shape))
    expected = differences(lambda t: np.sum(weights * node(cost + t * direction)), np.array(0.0), 1e-3 * regularization)
    assert np.sum(pull(backend, node, [cost], weights)[0] * direction) == pytest.approx(expected, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("shared", [0, 1])
def test_transport_has_the_same_gradients_in_blocks(backend, monkeypatch, shared):
    random = np.random.default_rng(0)
    inputs = [random.random((7, 3, 4)), random.dirichlet(np.ones(3), 7), random.dirichlet(np.ones(4), 7)]
    inputs[shared], weights = inputs[shared][0], random.normal(size=(7, 3, 4))
    whole = pull(backend, nodes.OptimalTransport(), inputs, weights)
    monkeypatch.setattr("karush.plugins.nodes.gallery.transport.node._BLOCK_ENTRIES", 24)
    for found, expected in zip(pull(backend, nodes.OptimalTransport(), inputs, weights), whole, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)


def test_transport_takes_zero_masses_and_forbidden_pairs(backend):
    cost, a = np.array([[np.inf, 1, 2], [1, 0, 1], [3, 1, 0]]), np.array([1.0, 0, 2])
    plan = nodes.OptimalTransport(1.0)(cost, a, np.ones(3))
    share = special.expit(-1)
    np.testing.assert_allclose(plan, [[0, 1 - share, share], [0, 0, 0], [1, share, 1 - share]], atol=1e-12)
    with pytest.raises(ks.SolveError, match="infeasible"):
        nodes.OptimalTransport()(cost, a, 2 * np.ones(3))


def test_every_ready_made_node_is_registered():
    made = {type(node) for node, _, _ in CASES.values()} | {nodes.QP, nodes.Convex}
    assert {ks.core.registry.find("node", name).load() for name in ks.available("node")} >= made


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nodes.L1Ball(-1), "radius must be"),
        (lambda: nodes.L2Ball(raduis=1), "Did you mean 'radius'"),
        (lambda: nodes.SoftTopK(4)(X), "below the 4 entries"),
        (lambda: nodes.RobustPool("hubert"), "Did you mean 'huber'"),
        (lambda: nodes.Sparsemax()(X[:, :0]), "at least one entry"),
        (lambda: nodes.LeastSquares()(X, X[:, 0], -np.ones(6)), "must not be negative"),
        (lambda: nodes.LeastSquares()(X, X[0]), "an entry for each row"),
        (lambda: nodes.OptimalTransport()(X, np.ones(4)), "must match the rows"),
    ],
)
def test_a_mistake_is_named(backend, call, message):
    with pytest.raises(ks.InputError, match=message):
        call()


def test_a_flat_huber_pool_has_the_derivative_of_the_median(backend):
    x, node = np.array([0.0, 10, 12, -5]), nodes.RobustPool("huber")
    np.testing.assert_allclose(node.jacobian(x), differences(node, x), atol=1e-8)
    np.testing.assert_allclose(nodes.RobustPool("welsch").jacobian(np.array([0.0, 2])), 0.5)


@pytest.mark.parametrize("penalty", ["huber", "pseudo_huber", "welsch"])
def test_an_outlier_whose_square_overflows_counts_as_any_other(backend, penalty):
    x, node = np.array([[0, 0.1, 0.3, 1e9], [0, 0.1, 0.3, 1e200]]), nodes.RobustPool(penalty)
    np.testing.assert_allclose(*node(x))
    np.testing.assert_allclose(*node.jacobian(x), atol=1e-12)


def test_a_mask_may_leave_exactly_k_entries(backend):
    solution = nodes.SoftTopK(2, on_failure="mask").solve(np.array([[1, 2, -np.inf], [1, -np.inf, -np.inf]]))
    assert solution.status.tolist() == ["optimal", "infeasible"]
    np.testing.assert_allclose(solution.value[0], [1, 1, 0])


AWKWARD = {
    "big-endian": lambda x: x.astype(">f8"),
    "longdouble": lambda x: x.astype(np.longdouble),
    "reversed": lambda x: x[::-1].copy()[::-1],
}


@pytest.mark.parametrize("convert", AWKWARD.values(), ids=AWKWARD)
def test_any_layout_of_an_array_works(backend, convert):
    calls = [(node, inputs) for node, _, inputs in CASES.values()]
    calls += [(Nearest(), [X]), (nodes.QP(), [np.eye(4), X]), (lambda x: Nearest()(x, start=x), [X])]
    for node, inputs in calls:
        one_row = [x[:1] if len(x) == 6 else x for x in inputs]
        np.testing.assert_allclose(node(*map(convert, one_row)), node(*one_row), atol=1e-14, strict=True)
    assert nodes.Sparsemax()(X.astype(">f4")).dtype == np.float32
