"""The sparse path against the dense one and against finite differences, and `QP`'s bounds, starts and limits."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nodes.reference import differences, pull
from nodes.test_existence import objectives, slabs
from nodes.test_qp import KINDS, plant, rescale
from scipy import sparse

import karush as ks
from karush import nodes, ops
from karush.plugins.nodes.kkt.sparse.verifier import SparseVerifier
from karush.plugins.nodes.solvers.piqp import PIQP

pytestmark = pytest.mark.filterwarnings("ignore:This QP is a linear program", "ignore:Sparse ")
DENSE = nodes.QP(on_failure="mask")
SPARSE = nodes.QP(solver="piqp", on_failure="mask")
EYE = np.eye(2)


def spoil(data):
    """Make the first sample infeasible, the second unbounded and the third NaN."""
    Q, q, G, h, A, _ = data
    G[0, 1] = -G[0, 0]
    h[0, 1] = -h[0, 0] - 0.1
    Q[1] = 0
    for array in (Q, G, A):
        array[1, :, 0] = 0
    h[1] = 1e3
    q[2, 0] = np.nan


@settings(max_examples=5)
@given(st.integers(0, 2**32), KINDS)
def test_sparse_and_dense_answers_and_gradients_agree(backend, seed, kind):
    random = np.random.default_rng(seed)
    data, u = plant(random, kind, samples=5)
    spoil(data)
    dense, found = DENSE.solve(*data), SPARSE.solve(*data)
    assert found.status[:3].tolist() == ["infeasible", "unbounded", "not_finite"]
    assert found.status.tolist() == dense.status.tolist()
    np.testing.assert_allclose(found.value, dense.value, atol=1e-8)
    np.testing.assert_allclose(found.objective, dense.objective, atol=1e-8)
    weights = random.normal(size=u.shape)
    # Dependent rows share their multiplier in no particular way, so they have no gradients of their own.
    count = 6 if kind in ("regular", "singular", "linear") else 2
    for ours, theirs in zip(*(pull(backend, node, data, weights)[:count] for node in (SPARSE, DENSE)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("kind", ["regular", "singular", "linear", "weak", "redundant"])
def test_sparse_and_dense_second_derivatives_agree(backend, kind):
    random = np.random.default_rng(1)
    data, u = plant(random, kind, samples=4)
    spoil(data)
    weights = random.normal(size=u.shape)
    directions = [np.nan_to_num(x) * random.normal(size=x.shape) for x in data]
    if kind in ("weak", "redundant"):
        directions[2:] = [0 * x for x in directions[2:]]

    def curvature(node):
        def along(t):
            moved = [ops.add(x, ops.multiply(t, direction)) for x, direction in zip(data, directions, strict=True)]
            return ops.sum(ops.multiply(node(*moved), weights)[3:] ** 2)

        return pull(backend, lambda t: backend.vjp(along, [t], backend.tensor(1.0))[0], [np.array(0.0)], 1.0)[0]

    assert curvature(SPARSE) == pytest.approx(curvature(DENSE), rel=1e-6, abs=1e-9)


@settings(max_examples=25)
@given(st.integers(0, 2**32), KINDS)
def test_the_sparse_path_depends_on_no_unit(seed, kind):
    random = np.random.default_rng(seed)
    data, u = plant(random, kind)
    data, units = rescale(random, data, u)
    solution = SPARSE.solve(*data)
    np.testing.assert_allclose(solution.value * units, u, rtol=0, atol=1e-8)
    assert set(solution.status) == {"degenerate" if kind in ("weak", "redundant") else "optimal"}


@pytest.mark.parametrize("sign", [1, -1])
def test_a_far_objective_hides_no_conflict_and_makes_none(sign):
    random = np.random.default_rng(0)
    R, q = objectives(random, 12, (6, 12))
    solution = SPARSE.solve(R.mT @ R, q, *slabs(random, 12, sign))
    assert set(solution.status) <= ({"optimal", "degenerate", "not_converged"} if sign > 0 else {"infeasible"})


def test_tiny_slacks_and_flat_directions_have_their_derivatives(backend):
    far = np.eye(1), np.array([[1e-5], [-1e-5]]) - 1e6, np.eye(1), [1e6]
    np.testing.assert_allclose(SPARSE.jacobian(*far, argument="q").ravel(), [-1, 0], atol=1e-12)
    tiny = SPARSE.jacobian(EYE, [[-1, -1e-18], [-1, 1e-18]], lower=0.0, argument="q")
    np.testing.assert_allclose(tiny, [-EYE, -np.diag([1, 0])], atol=1e-12)
    Q = np.outer([1.0, 3.0], [1.0, 3.0])
    assert SPARSE.solve(Q, -Q[0]).status == "degenerate"
    np.testing.assert_allclose(SPARSE.jacobian(Q, -Q[0], argument="q"), -np.linalg.pinv(Q), atol=1e-10)


def test_float32_rows_that_are_dependent_but_for_rounding_count_as_dependent():
    A, q, u = (np.random.default_rng(0).normal(size=shape).astype("float32") for shape in [(5, 2, 4), (5, 4), (4, 1)])
    A = np.concatenate([A, A.sum(1, keepdims=True) / 3], 1)
    b = (A @ u)[..., 0]
    np.testing.assert_allclose(SPARSE(np.eye(4), q, A=A, b=b), DENSE(np.eye(4), q, A=A[:, :2], b=b[:, :2]), atol=1e-5)


def test_a_float32_q_that_is_singular_but_for_rounding_is_flagged():
    random = np.random.default_rng(0)
    factors = random.normal(size=(8, 6, 5)).astype("float32")
    Q = factors @ factors.mT
    q = (factors @ random.normal(size=(8, 5, 1)))[..., 0].astype("float32")
    assert "optimal" not in SPARSE.solve(Q, q).status
    assert set(SPARSE.solve(Q + np.eye(6, dtype="float32") / 1000, q).status) == {"optimal"}


def test_the_default_goes_on_to_the_dense_solvers_if_the_sparse_one_fails(backend, monkeypatch):
    q = np.linspace(-1, 1, 100)
    nowhere = nodes.Attempt(np.full((1, 100), np.nan), np.zeros((1, 100)))
    monkeypatch.setattr(PIQP, "solve", lambda *_: nowhere)

    def project(q):
        return nodes.QP()(sparse.eye_array(100), q, lower=0.0)

    monkeypatch.setattr(SparseVerifier, "diagnose", lambda *_: None)
    np.testing.assert_array_equal(project(q), np.maximum(-q, 0))
    np.testing.assert_allclose(pull(backend, project, [q], 1.0)[0], np.where(q < 0, -1, 0), atol=1e-14)


def test_a_large_nonconvex_qp_has_a_local_minimum():
    solution = nodes.QP().solve(sparse.diags_array([-1.0] + [1.0] * 149), np.full(150, 0.1), lower=-1.0, upper=5.0)
    assert solution.status == "local_minimum"
    assert solution.value[0] in (-1, 5)


def denoising(points):
    """Total variation with the weight 0.5, in the variables u and t >= |D u|. q is minus the signal, and then 0.5."""
    ones = sparse.eye_array(points - 1)
    D = sparse.eye_array(points - 1, points, k=1) - sparse.eye_array(points - 1, points)
    random = np.random.default_rng(0)
    signal = np.repeat(random.normal(size=points // 20), 20) + 0.3 * random.normal(size=points)
    Q = sparse.diags_array(np.repeat([1.0, 0], [points, points - 1]))
    q = np.concatenate([-signal, np.full(points - 1, 0.5)])
    return Q, q, sparse.block_array([[D, -ones], [-D, -ones]]), np.zeros(2 * points - 2)


def test_total_variation_takes_memory_in_proportion_and_averages_its_segments(backend):
    peaks = []
    for points in (400, 4000):
        Q, q, G, h = denoising(points)
        weights = np.append(np.random.default_rng(1).normal(size=points), np.zeros(points - 1))
        tracemalloc.start()
        (gradient,) = pull(backend, lambda q, Q=Q, G=G, h=h: nodes.QP()(Q, q, G, h), [q], weights)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    segments = np.append(0, np.cumsum(np.abs(np.diff(nodes.QP()(Q, q, G, h)[:points])) > 1e-11))
    means = np.bincount(segments, weights[:points]) / np.bincount(segments)
    np.testing.assert_allclose(gradient[:points], -means[segments], atol=1e-10)
    assert peaks[1] < 12 * peaks[0]


def sparse_tensor(backend, indices, entries, shape):
    if backend.name == "torch":
        import torch

        return torch.sparse_coo_tensor(indices, entries, shape, check_invariants=True)
    import tensorflow as tf

    return tf.SparseTensor(np.transpose(indices), entries, shape)


@pytest.mark.parametrize("points", [20, 100])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_sparse_tensor_has_the_dense_gradient_on_its_stored_entries(backend, points, batch):
    Q, q, G, h = denoising(points)
    G = G.toarray() * np.random.default_rng(0).uniform(0.9, 1.1, (*batch, *G.shape))
    G[(0,) * G.ndim] = 0
    indices = np.array(G.nonzero())
    weights = np.random.default_rng(1).normal(size=(*batch, len(q)))

    def layer(entries):
        return nodes.QP()(Q, q, sparse_tensor(backend, indices, entries, G.shape), h)

    (expected,) = pull(backend, lambda G: nodes.QP(solver="newton")(Q.toarray(), q, G, h), [G], weights)
    np.testing.assert_allclose(pull(backend, layer, [G[G != 0]], weights)[0], expected[G != 0], atol=1e-8)
    np.testing.assert_allclose(pull(backend, lambda G: nodes.QP()(Q, q, G, h), [G], weights)[0], expected, atol=1e-8)


def test_a_sparse_qp_works_in_a_compiled_function(backend):
    """`torch.func` takes no sparse tensor, so the entries go into one on TensorFlow only."""
    Q, q, G, h = denoising(100)
    G = G.tocoo()

    def gradient(entries):
        def layer(entries):
            if backend.name == "torch":
                return nodes.QP()(Q, ops.multiply(q, entries[0] ** 2), G, h)
            return nodes.QP()(Q, q, sparse_tensor(backend, np.array(G.coords), entries, G.shape), h)

        return backend.vjp(layer, [entries], backend.tensor(q))[0]

    entries = backend.tensor(G.data)
    np.testing.assert_allclose(*(ops.to_numpy(f(entries)) for f in (backend.compile(gradient), gradient)), atol=1e-12)


def test_a_sparse_tensor_may_be_an_argument_of_a_tensorflow_function():
    tf = pytest.importorskip("tensorflow")
    layer = tf.function(lambda Q: nodes.QP()(Q, [2.0, -4.0]))
    np.testing.assert_allclose(layer(tf.sparse.from_dense(2 * EYE)), [-1, 2])


@pytest.mark.parametrize("layout", ["to_sparse_coo", "to_sparse_csr"])
def test_a_sparse_leaf_of_torch_gets_a_sparse_gradient(layout):
    torch = pytest.importorskip("torch")
    dense = torch.tensor([[2.0, 0], [1, 3]], dtype=torch.float64, requires_grad=True)
    leaf = getattr(dense.detach(), layout)().requires_grad_()
    for Q in (dense, leaf):
        nodes.QP()(Q, [1.0, 2]).sum().backward()
    assert leaf.grad.layout != torch.strided
    np.testing.assert_allclose(leaf.grad.to_dense(), dense.grad * (dense != 0).detach())


@pytest.mark.parametrize("node", [DENSE, SPARSE], ids=["dense", "sparse"])
def test_bounds_clip_exactly_and_have_gradients_and_multipliers(backend, node):
    q, upper = np.array([[1.0, -2, -0.5], [-0.2, -3, -4]]), np.array([np.inf, 0.3, 1])
    solution = node.solve(np.eye(3), q, lower=0.1, upper=upper)
    np.testing.assert_array_equal(solution.value[[0, 0, 1, 1], [0, 1, 1, 2]], [0.1, 0.3, 0.3, 1])
    np.testing.assert_allclose(solution.multipliers[0], [1.1, 0, 0, 0, 1.7, 0], atol=1e-12)
    np.testing.assert_allclose(solution.objective, (solution.value * (solution.value / 2 + q)).sum(1))
    bounds = np.array(0.1), upper
    of_lower, of_upper = pull(backend, lambda a, b: node(np.eye(3), q, lower=a, upper=b), bounds, np.ones((2, 3)))
    np.testing.assert_allclose([of_lower, *of_upper], [1, 0, 2, 1], atol=1e-12)
    (of_q,) = pull(backend, lambda q: node.solve(np.eye(3), q, lower=0.1, upper=upper).objective, [q], np.ones(2))
    np.testing.assert_allclose(of_q, solution.value, atol=1e-12)
    assert node.solve(EYE, [1.0, 1], lower=1.0, upper=0.0).status == "infeasible"


def test_a_warm_start_needs_no_solver_and_a_bad_one_does_no_harm(monkeypatch):
    Q, q, G, h = denoising(200)
    earlier = nodes.QP().solve(Q, q, G, h)
    q[:200] += 0.01 * np.random.default_rng(0).normal(size=200)
    expected = nodes.QP()(Q, q, G, h)
    for start in (earlier.value, np.full(len(q), np.nan), 1e9 * q):
        np.testing.assert_allclose(nodes.QP()(Q, q, G, h, start=start), expected, atol=1e-12)
    monkeypatch.setattr(PIQP, "solve", None)
    np.testing.assert_allclose(nodes.QP()(Q, q, G, h, start=earlier), expected, atol=1e-12)


def test_a_time_limit_fails_what_is_left():
    assert DENSE.solve(*denoising(200), time_limit=1e-9).status == "not_converged"
    assert DENSE.solve(*denoising(200), time_limit=600).ok


@pytest.mark.parametrize("solver", [None, "piqp"])
def test_an_infeasible_sample_gives_the_best_point_of_least_violation(backend, solver):
    node = nodes.QP(solver=solver, on_infeasible="least_violation")
    G = np.array([[1.0, 0, 0], [-2, 0, 0], [0, -1, 0]])
    q, h = np.array([-3.0, 0, -0.4]), np.array([[0.5, 0, -0.5], [-1, -1, -5]])
    solution = node.solve(np.eye(3), q, G, h, upper=1.0)
    assert solution.status.tolist() == ["optimal", "least_violation"]
    np.testing.assert_allclose(solution.value, [[0.5, 0.5, 0.4], [0.2, 1, 0.4]])

    def loss(x):
        return ops.sum(node(np.eye(3), x[:3], G, ops.reshape(x[3:9], (2, 3)), upper=x[9]) ** 2)

    x = np.concatenate([q, h.ravel(), [1.0]])
    np.testing.assert_allclose(pull(backend, loss, [x], 1.0)[0], differences(loss, x, 1e-6), atol=1e-7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"G": sparse.eye_array(3), "h": np.ones(3)}, r"G must end in the shape \(3, 2\)"),
        ({"lower": np.zeros(3)}, "lower must be a number or end in"),
        ({"start": np.zeros(3)}, "start must be a value of 2 variables"),
        ({"time_limit": -1}, "time_limit"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ks.InputError, match=message):
        nodes.QP()(EYE, np.ones(2), **options)
