"""Spheres, eigenvectors, pooled vectors and camera poses, against SciPy, brute force and finite differences."""

import itertools

import numpy as np
import pytest
from nodes.reference import differences, pull
from scipy import linalg, optimize
from scipy.spatial.transform import Rotation

import karush as ks
from karush import nodes, ops
from karush.plugins.nodes.gallery.robust import vector_pooling

X = np.random.default_rng(0).normal(size=(6, 3)) * np.array([0.1, 0.3, 1, 1, 2, 3])[:, None]
CAMERA = np.array([[800.0, 0, 320], [0, 780, 240], [0, 0, 1]])
PENALTIES = {
    "quadratic": lambda r: r**2 / 2,
    "huber": lambda r: np.where(r < 1, r**2 / 2, r - 0.5),
    "pseudo_huber": lambda r: np.sqrt(1 + r**2) - 1,
    "welsch": lambda r: 1 - np.exp(-(r**2) / 2),
    "truncated_quadratic": lambda r: np.minimum(r**2, 1) / 2,
}


def nearest(x, candidates):
    return min(candidates, key=lambda u: np.linalg.norm(u - x))


def test_each_sphere_gives_the_nearest_point_of_all_its_faces(backend):
    signs = np.array(list(itertools.product([-1, 1], repeat=3)))
    on_l1 = [nearest(x, signs * nodes.Simplex(1.5)(signs * x)) for x in X]
    faces = list(itertools.product(np.eye(3, dtype=bool), [-1.5, 1.5]))
    on_linf = [nearest(x, [np.where(axis, side, x.clip(-1.5, 1.5)) for axis, side in faces]) for x in X]
    on_l2 = 1.5 * X / np.linalg.norm(X, axis=1, keepdims=True)
    for kind, expected in ((nodes.L1Sphere, on_l1), (nodes.L2Sphere, on_l2), (nodes.LInfSphere, on_linf)):
        np.testing.assert_allclose(kind(1.5)(X), expected, atol=1e-14)
        assert nodes.check(kind(1.5), X).findings == ()


@pytest.mark.parametrize(("kind", "order"), [(nodes.L1Sphere, 1), (nodes.L2Sphere, 2), (nodes.LInfSphere, np.inf)])
def test_the_centre_of_a_sphere_is_degenerate_but_a_tiny_point_is_not(backend, kind, order):
    x = np.array([[0.0, 0], [3e-200, 4e-200], [3e200, 4e200]])
    solution = kind().solve(x)
    assert solution.status.tolist() == ["degenerate", "optimal", "optimal"]
    np.testing.assert_allclose(np.linalg.norm(solution.value, order, axis=1), 1)
    assert np.isfinite(pull(backend, kind(), [x], np.array([1.0, 2]))[0]).all()


@pytest.mark.parametrize(("size", "k"), [(4, None), (4, 2), (40, 1)])
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_eigenvectors_match_scipy_and_differences(backend, size, k, scale):
    matrices = scale * np.random.default_rng(0).normal(size=(2, size, size))
    solution = nodes.Eigenvectors(k).solve(matrices)
    for matrix, vectors, values in zip(matrices, solution.value, solution.multipliers, strict=True):
        expected_values, expected = (x[..., ::-1][..., :k] for x in linalg.eigh((matrix + matrix.T) / 2))
        np.testing.assert_allclose(values, expected_values)
        largest = np.take_along_axis(expected, np.abs(expected).argmax(axis=0)[None], 0)
        np.testing.assert_allclose(vectors, expected * np.sign(largest), atol=1e-12)
    assert nodes.check(nodes.Eigenvectors(k), matrices).error < 1e-6


@pytest.mark.parametrize("size", [4, 40])
def test_only_the_chosen_eigenvalues_need_a_gap(backend, size):
    """The top eigenvector of a aᵀ is a / |a|, and all the other eigenvalues are 0."""
    a = np.arange(1.0, size + 1)
    weights = np.cos(a)
    (gradient,) = pull(backend, lambda a: nodes.Eigenvectors(1)(a[:, None] * a)[:, 0], [a], weights)
    np.testing.assert_allclose(gradient, (weights - a * (a @ weights) / (a @ a)) / np.linalg.norm(a), atol=1e-13)
    for node, matrix in ((nodes.Eigenvectors(2), np.outer(a, a)), (nodes.Eigenvectors(1), -np.outer(a, a))):
        assert node.solve(matrix).status == "degenerate"
        assert np.abs(pull(backend, node, [matrix], weights[:, None])[0]).max() < 1


def test_the_top_eigenvector_is_found_behind_small_gaps_and_hidden_from_lanczos(backend):
    random = np.random.default_rng(0)
    size = 60
    guesses = random.normal(size=(5, size, size))
    guesses[0, :, 0] = np.sin(np.arange(1, size + 1) ** 2)  # Lanczos starts on the lowest eigenvector.
    axes = np.linalg.qr(guesses).Q
    values = np.sort(random.uniform(-9, 1, (5, size)))
    gaps = np.array([1, 1, 1e-2, 1e-5, 1e-13])
    values[:, -1] = values[:, -2] + gaps
    matrices = axes * values[:, None] @ axes.mT
    solution = nodes.Eigenvectors(1).solve(matrices)
    assert solution.status.tolist() == ["optimal"] * 4 + ["degenerate"]
    weights = random.normal(size=(4, size, 1))
    (gradients,) = pull(backend, nodes.Eigenvectors(1), [matrices[:4]], weights)
    for sample, gap in enumerate(gaps[:4]):
        top, others = axes[sample, :, -1:], axes[sample, :, :-1]
        top = top * np.sign(top[np.abs(top).argmax()])
        np.testing.assert_allclose(solution.value[sample], top, atol=1e-13 / gap)
        w = others / (values[sample, -1] - values[sample, :-1]) @ others.T @ weights[sample]
        np.testing.assert_allclose(gradients[sample], (w @ top.T + top @ w.T) / 2, atol=1e-8 / gap)


@pytest.mark.parametrize("penalty", ["huber", "welsch"])
def test_pooling_fewer_points_than_entries_in_blocks(backend, penalty, monkeypatch):
    monkeypatch.setattr(vector_pooling, "_ENTRIES_AT_ONCE", 50)
    x = np.random.default_rng(0).normal(0, 0.4, (3, 4, 6))
    node = nodes.RobustVectorPool(penalty)
    weights = np.cos(np.arange(18.0)).reshape(3, 6)
    expected = differences(lambda x: (node(x) * weights).sum(), x, 1e-5)
    np.testing.assert_allclose(pull(backend, node, [x], weights)[0], expected, atol=1e-7)
    if backend.name == "torch":  # A plain backward pass runs in NumPy.
        leaf = backend.variable(x)
        node(leaf).backward(backend.tensor(weights))
        np.testing.assert_allclose(leaf.grad, expected, atol=1e-7)


def test_a_flat_valley_between_two_long_vectors_has_the_derivative_of_least_norm(backend):
    x = np.array([[0.0, 0, 0], [10, 0, 0]])
    np.testing.assert_allclose(nodes.RobustVectorPool().jacobian(x)[:, 0], np.diag([0, 0.5, 0.5]), atol=1e-12)


def test_a_pool_finds_the_largest_cluster_however_far_it_is_from_the_median(backend):
    x = np.concatenate([np.arange(300) * 10.0, 1e10 + np.linspace(-0.2, 0.2, 100)])
    assert nodes.RobustPool("welsch")(x) == pytest.approx(1e10, abs=1e-4)


@pytest.mark.parametrize("penalty", PENALTIES)
def test_pooled_vectors_are_the_best_of_scipys_minima(backend, penalty):
    random = np.random.default_rng(0)
    x = np.concatenate([random.normal(size=(2, 5, 3)) * 0.4 + 1e3, random.normal(size=(2, 6, 3)) * 8 + 1e3], axis=1)
    node = nodes.RobustVectorPool(penalty, scale=1.5)
    for points, value in zip(x, node(x), strict=True):

        def objective(u, points=points):
            return PENALTIES[penalty](np.linalg.norm(points - u, axis=1) / 1.5).sum()

        best = min((optimize.minimize(objective, start, tol=1e-9) for start in points), key=lambda result: result.fun)
        np.testing.assert_allclose(value, best.x, atol=1e-3)
        assert objective(value) <= best.fun + 1e-12
    np.testing.assert_allclose(node.jacobian(x[0]), differences(node, x[0], 1e-4), atol=1e-7)


@pytest.mark.parametrize("penalty", PENALTIES)
def test_pooling_vectors_of_one_entry_is_pooling_numbers(backend, penalty):
    x = np.random.default_rng(1).standard_cauchy(size=(20, 25))
    vectors, numbers = nodes.RobustVectorPool(penalty), nodes.RobustPool(penalty)
    np.testing.assert_allclose(vectors(x[..., None])[:, 0], numbers(x), atol=1e-9)
    np.testing.assert_allclose(vectors.jacobian(x[..., None])[:, 0, :, 0], numbers.jacobian(x), atol=1e-8)


def test_pooling_equal_points_far_points_and_a_flat_valley(backend):
    x = np.array([[[1.0, 2]] * 2, [[0, 0], [10, 0]], [[0, 0], [np.inf, 0]]])
    solution = nodes.RobustVectorPool(on_failure="mask").solve(x)
    assert solution.status.tolist() == ["optimal", "degenerate", "not_finite"]
    np.testing.assert_allclose(solution.value, [[1, 2], [5, 0], [0, 0]])


def project(pose, points):
    images = (Rotation.from_rotvec(pose[:3]).apply(points) + pose[3:]) @ CAMERA.T
    return images[:, :2] / images[:, 2:]


def scenes(samples, count, depth=1.0, noise=0.5):
    random = np.random.default_rng(0)
    poses = np.hstack([Rotation.random(samples, random).as_rotvec(), random.normal(size=(samples, 3)) / 2 + [0, 0, 6]])
    poses[0, :3] = 0
    points = random.uniform(-1, 1, (samples, count, 3)) * [1, 1, depth]
    pixels = np.stack(list(map(project, poses, points))) + noise * random.normal(size=(samples, count, 2))
    return pixels, points, poses


def assert_same_poses(found, expected, tolerance):
    turns = Rotation.from_rotvec(np.array(found[:, :3])).inv() * Rotation.from_rotvec(expected[:, :3])
    assert turns.magnitude().max() < tolerance
    np.testing.assert_allclose(found[:, 3:], expected[:, 3:], atol=tolerance)


@pytest.mark.parametrize(("count", "depth"), [(4, 1.0), (4, 0.0), (12, 0.0)])
def test_pnp_recovers_any_pose_from_few_points_or_a_plane(backend, count, depth):
    pixels, points, poses = scenes(16, count, depth, noise=0)
    assert_same_poses(nodes.PnP()(pixels, points, camera=CAMERA), poses, 1e-7)


def test_pnp_matches_scipy_and_differences(backend):
    pixels, points, poses = scenes(16, 12)
    weights = np.linspace(0.5, 2, 12)

    def errors(pose, pixels, points):
        return (np.sqrt(weights)[:, None] * (project(pose, points) - pixels)).ravel()

    expected = [
        optimize.least_squares(errors, pose, "3-point", args=scene, xtol=1e-14, ftol=1e-14).x
        for pose, *scene in zip(poses, pixels, points, strict=True)
    ]
    assert_same_poses(nodes.PnP()(pixels, points, weights, CAMERA), np.array(expected), 1e-6)
    assert nodes.check(nodes.PnP("huber"), pixels[:2], points[:2], weights, CAMERA)


def test_pnp_ignores_wrong_matches_and_padding_and_masks_a_nan(backend):
    pixels, points, poses = scenes(16, 30, noise=0)
    pixels[:, :12] = np.random.default_rng(1).uniform(0, 600, (16, 12, 2))
    points[:, -2:], pixels[-1, 0] = 0, np.nan
    node = nodes.PnP("truncated_quadratic", on_failure="mask")
    solution = node.solve(pixels, points, np.arange(30) < 28, CAMERA)
    assert solution.status.tolist() == ["optimal"] * 15 + ["not_finite"]
    assert_same_poses(solution.value[:-1], poses[:-1], 1e-7)
    assert node(pixels[:0], points[:0]).shape == (0, 6)


def test_pnp_finds_a_few_weighted_points_among_many(backend):
    pixels, points, poses = scenes(4, 400, noise=0)
    pixels[:, 60:] = np.random.default_rng(1).uniform(0, 600, (4, 340, 2))
    assert_same_poses(nodes.PnP("truncated_quadratic")(pixels, points, np.arange(400) < 90, CAMERA), poses, 1e-7)


def test_pnp_has_the_same_gradient_in_a_compiled_function(backend):
    pixels, points, _ = scenes(2, 6)

    def gradient(pixels):
        return backend.vjp(lambda x: nodes.PnP()(x, points, camera=CAMERA), [pixels], backend.tensor(X.T[:2]))[0]

    compiled, plain = (ops.to_numpy(f(backend.tensor(pixels))) for f in (backend.compile(gradient), gradient))
    np.testing.assert_allclose(compiled, plain, atol=1e-12)


def test_robust_least_squares_matches_scipy(backend):
    class Decay(nodes.RobustLeastSquares):
        input_ranks = (1, 1)

        def errors(self, times, readings, u):
            return u[0] * ops.exp(-u[1] * times) - readings

        def start(self, times, readings):
            return np.ones(2)

    times = np.linspace(0, 3, 12)
    readings = 2 * np.exp(-0.7 * times) + 0.05 * np.random.default_rng(0).standard_cauchy(12)
    expected = optimize.least_squares(
        lambda u: Decay().errors(times, readings, u),
        np.ones(2),
        "cs",
        loss="huber",
        f_scale=0.1,
        gtol=1e-14,
        ftol=1e-15,
        xtol=1e-15,
    )
    np.testing.assert_allclose(Decay("huber", 0.1)(times, readings), expected.x, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nodes.Eigenvectors()(X), "must be square"),
        (lambda: nodes.Eigenvectors(4)(X[:3]), "at least 4 rows"),
        (lambda: nodes.RobustVectorPool()(X[:0]), "needs a point"),
        (lambda: nodes.PnP()(X[:3, :2], X[:3]), "at least 4"),
        (lambda: nodes.PnP()(X, X[:, :2]), "need the shapes"),
        (lambda: nodes.PnP()(X[:, :2], X, -np.ones(6)), "must not be negative"),
        (lambda: nodes.PnP("welsh"), "Did you mean 'welsch'"),
    ],
)
def test_a_mistake_is_named(backend, call, message):
    with pytest.raises(ks.InputError, match=message):
        call()
