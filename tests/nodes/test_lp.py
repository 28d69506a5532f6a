"""`LP` against SciPy, brute force and finite differences."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nodes.reference import differences, pull
from scipy import optimize, sparse

import karush as ks
from karush import nodes, ops
from karush.plugins.nodes.linear.highs import HighsModel

pytestmark = pytest.mark.filterwarnings("ignore:This LP is a linear program")
SIZE = 6
KNAPSACK = {"G": [[3.0, 4, 5, 2, 6, 3], [5, 2, 3, 6, 1, 4]], "h": [10.0, 11], "lower": 0, "upper": 1}
MIXED = np.array([True, True, False, False, False, False])


def random_program(seed, samples=()):
    """c, G, h, A, b, lower and upper, feasible at a point whose first two entries are whole."""
    random = np.random.default_rng(seed)
    G, A = random.normal(size=(*samples, 5, SIZE)), random.normal(size=(*samples, 2, SIZE))
    inside = np.concatenate([[1.0, 0], random.uniform(-1, 1, SIZE - 2)])
    bounds = -random.uniform(1.1, 1.9, (*samples, SIZE)), random.uniform(1.1, 1.9, (*samples, SIZE))
    return [random.normal(size=(*samples, SIZE)), G, G @ inside + random.random((*samples, 5)), A, A @ inside, *bounds]


def by_scipy(c, G, h, A, b, lower, upper):
    return optimize.linprog(c, G, h, A, b, list(zip(lower, upper, strict=True)), method="highs-ipm")


def by_brute_force(c, G, h, A, b, lower, upper):
    results = [
        by_scipy(c, G, h, A, b, [*whole, *lower[2:]], [*whole, *upper[2:]])
        for whole in itertools.product([-1, 0, 1], repeat=2)
    ]
    return min((result for result in results if result.success), key=lambda result: result.fun)


@pytest.mark.parametrize("batched", [(0,), (0, 2, 6), range(7)], ids=["costs", "limits", "everything"])
def test_values_and_multipliers_match_scipy(backend, batched):
    shared = random_program(0)
    shifts = np.random.default_rng(1).random(8)
    inputs = [
        np.stack([x + 0.2 * t * np.abs(x) ** 2 for t in shifts]) if i in batched else x for i, x in enumerate(shared)
    ]
    inputs[0] = np.random.default_rng(2).normal(size=(8, SIZE))
    solution = nodes.LP().solve(*inputs)
    assert solution.status.tolist() == ["optimal"] * 8
    for sample in range(8):
        expected = by_scipy(*(x[sample] if i in batched else x for i, x in enumerate(inputs)))
        np.testing.assert_allclose(solution.value[sample], expected.x, atol=1e-8)
        multipliers = -np.concatenate([expected.eqlin.marginals, expected.ineqlin.marginals])
        np.testing.assert_allclose(solution.multipliers[sample], multipliers, atol=1e-8)


def test_a_mixed_program_matches_brute_force(backend):
    inputs = random_program(3, (4,))
    expected = [by_brute_force(*sample).x for sample in zip(*inputs, strict=True)]
    np.testing.assert_allclose(nodes.LP(MIXED)(*inputs), expected, atol=1e-8)


@pytest.mark.parametrize("samples", [3, 40], ids=["searched", "listed"])
@pytest.mark.parametrize("extra", [{}, {"A": [[1.0, 1, 0, 0, -1, 2]], "b": [2.0], "lower": -1.5, "upper": 2}])
def test_an_integer_program_matches_brute_force(backend, samples, extra):
    data = KNAPSACK | extra
    points = np.array(list(itertools.product(range(int(data["lower"]), data["upper"] + 1), repeat=SIZE)))
    feasible = (points @ np.transpose(data["G"]) <= data["h"]).all(axis=1)
    feasible &= (points @ data["A"][0] == data["b"]) if extra else True
    costs = np.random.default_rng(0).normal(size=(samples, SIZE)) - 1
    expected = points[feasible][(costs @ points[feasible].T).argmin(axis=1)]
    np.testing.assert_array_equal(nodes.LP(integer=True)(costs, **data), expected)


@pytest.mark.parametrize("integer", [False, MIXED], ids=["continuous", "mixed"])
@pytest.mark.parametrize("part", ["value", "multipliers"])
def test_gradients_match_differences(backend, integer, part):
    inputs, node = random_program(4), nodes.LP(integer)

    def result(*arguments):
        return getattr(node.solve(*arguments), part)

    weights = np.random.default_rng(0).normal(size=result(*inputs).shape)
    for index, gradient in enumerate(pull(backend, result, inputs, weights)):
        step = np.random.default_rng(index).normal(size=gradient.shape)

        def along(t, index=index, step=step):
            return weights @ result(*inputs[:index], inputs[index] + t * step, *inputs[index + 1 :])

        assert np.sum(gradient * step) == pytest.approx(differences(along, np.array(0.0)), abs=1e-6)


def test_sparse_matrices_give_what_dense_ones_do(backend):
    c, G, h, A, b, lower, upper = random_program(5)
    weights = np.arange(SIZE) + 1.0

    def solve(convert):
        return lambda h, b: nodes.LP()(np.stack([c, -c]), convert(G), h, convert(A), b, lower, upper)

    dense, compressed = solve(np.asarray), solve(sparse.coo_matrix)
    np.testing.assert_allclose(compressed(h, b), dense(h, b), atol=1e-12)
    for ours, expected in zip(*(pull(backend, each, [h, b], weights) for each in (compressed, dense)), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-10)


@pytest.mark.parametrize("integer", [False, True, [True, False]])
def test_each_failure_has_its_status_and_spares_the_others(backend, integer):
    c = [[1.0, 2], [1, 2], [-1, 2], [np.nan, 2], [1, np.inf], [1, 2], [1, 2]]
    upper = np.full((7, 2), np.inf)
    upper[1], upper[5] = 0, -1
    h = np.array([[-1.0]] * 6 + [[-np.inf]])
    node = nodes.LP(integer, on_failure="mask")
    solution = node.solve(c, G=[[-1.0, -1]], h=h, lower=0, upper=upper)
    assert solution.status.tolist()[1:] == ["infeasible", "unbounded", *["not_finite"] * 2, *["infeasible"] * 2]
    np.testing.assert_array_equal(solution.value, [[1, 0]] + [[0, 0]] * 6)
    (gradient,) = pull(backend, lambda h: node(c, G=[[-1.0, -1]], h=h, lower=0, upper=upper), [h], 1.0)
    assert np.isfinite(gradient).all()
    assert not gradient[1:].any()


def test_ties_are_degenerate_and_a_search_that_is_cut_short_fails(backend):
    solution = nodes.LP().solve([[1.0, 1], [1, 2]], A=[[1.0, 1]], b=[1.0], lower=0)
    assert solution.status.tolist() == ["degenerate", "optimal"]
    weights = np.random.default_rng(0).integers(1, 100, (4, 30)).astype(float)
    market_split = {"A": weights, "b": weights.sum(axis=1) // 2, "lower": 0, "upper": 1}
    assert nodes.LP(True, max_nodes=2, on_failure="mask").solve(np.ones(30), **market_split).status == "not_converged"


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_units_do_not_matter(backend, scale):
    c, G, h, A, b, lower, upper = random_program(6)
    expected = by_scipy(c, G, h, A, b, lower, upper).x
    np.testing.assert_allclose(
        nodes.LP()(c * scale, G * scale, h * scale, A / scale, b / scale, lower, upper), expected
    )
    np.testing.assert_allclose(
        nodes.LP()(c, G, h * scale, A, b * scale, lower * scale, upper * scale), expected * scale
    )


@pytest.mark.parametrize("integer", [False, True])
def test_a_huge_cost_does_not_hide_the_small_ones(backend, integer):
    costs = [[1e15, 1.0, 1.00001], [1e15, 1.00001, 1.0]]
    np.testing.assert_array_equal(nodes.LP(integer)(costs, A=np.ones((1, 3)), b=[1], lower=0), np.eye(3)[1:])


def test_float32_masses_that_balance_only_to_rounding_are_feasible(backend):
    masses = np.random.default_rng(0).dirichlet(np.ones(3), 2).ravel()
    A = np.vstack([np.kron(np.eye(3), np.ones(3)), np.kron(np.ones(3), np.eye(3))])
    plan = nodes.LP()(np.arange(9.0) ** 2, A=A, b=backend.tensor(masses, "float32"), lower=0)
    np.testing.assert_allclose(A @ ops.to_numpy(plan), masses, atol=1e-6)


def test_only_bounds_and_an_empty_batch(backend):
    np.testing.assert_array_equal(nodes.LP()([1.0, -1], lower=[-2, 0], upper=3), [-2, 3])
    assert pull(backend, lambda top: nodes.LP()([1.0, -1, -2], lower=0, upper=top), [3.0], 1.0)[0] == 2
    assert nodes.LP()(np.zeros((0, SIZE)), **KNAPSACK).shape == (0, SIZE)


def test_a_kept_node_sees_changes_in_place_and_serves_threads_and_copies(backend):
    node, G, h = nodes.LP(), np.array([[1.0, 2]]), np.array([2.0])
    answers = []
    for changed in (G, h, h):
        answers.append(node([-1.0, -1], G=G, h=h, lower=0))
        changed.flat[0] *= 4
    np.testing.assert_allclose(answers, [[2, 0], [0, 1], [0, 4]])
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda top: node(-np.ones((20, 2)), G=G, h=[top], lower=0)[0], range(1, 9)))
    np.testing.assert_allclose(np.array(answers)[:, 1], np.arange(1, 9) / 2)
    np.testing.assert_allclose(copy.deepcopy(node)([-1.0, -1], G=G, h=h, lower=0), [0, 16])


def test_a_gradient_in_the_cost_is_zero_and_says_so(backend):
    with pytest.warns(UserWarning, match="linear program"):
        (gradient,) = pull(backend, lambda c: nodes.LP()(c, **KNAPSACK), [-np.arange(1.0, 7)], 1.0)
    assert not gradient.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nodes.LP([0, 2]), "integer must be"),
        (lambda: nodes.LP([True, False])(np.ones(3), lower=0), "integer must be one value"),
        (lambda: nodes.LP()(np.ones(3), G=np.eye(3)), "go together"),
        (lambda: nodes.LP()(np.ones(3), A=sparse.eye_array(2), b=np.ones(2)), r"A must end in \(2, 3\)"),
        (lambda: nodes.LP()(np.ones(3), lower=np.zeros(2)), "lower must be one value"),
        (lambda: nodes.LP()(np.ones(3), uper=1), "Did you mean 'upper'"),
    ],
)
def test_a_mistake_is_named(backend, call, message):
    with pytest.raises(ks.InputError, match=message):
        call()


@pytest.mark.parametrize("seed", range(4))
def test_many_costs_at_once_give_what_a_few_at_a_time_do(backend, seed, monkeypatch):
    """Many go by the tableau, and only those with no optimum may need HiGHS. Some rows and bounds are turned off."""
    _, G, h, A, b, lower, upper = random_program(seed)
    h[0], lower[:4], upper[2:] = np.inf, -np.inf, np.inf
    costs = np.random.default_rng(10 + seed).normal(size=(300, SIZE)) - G[1:].sum(axis=0)
    few = [nodes.LP(on_failure="mask").solve(part, G, h, A, b, lower, upper) for part in np.split(costs, 2)]
    calls, solve = [], HighsModel.solve
    monkeypatch.setattr(HighsModel, "solve", lambda *arguments: calls.append(1) or solve(*arguments))
    many = nodes.LP(on_failure="mask").solve(costs, G, h, A, b, lower, upper)
    for field in ("code", "value", "multipliers"):
        np.testing.assert_allclose(getattr(many, field), np.concatenate([getattr(x, field) for x in few]), atol=1e-9)
    assert many.ok.sum() > 100
    assert len(calls) <= 1 + 2 * np.count_nonzero(~many.ok)
