"""Ill-conditioned problems, whose far answers could hide that they are infeasible or unbounded. HiGHS is the judge."""

import cvxpy as cp
import numpy as np
import pytest
from products import matvec, vecmat
from scipy import optimize

from karush import nodes, ops
from karush.plugins.nodes.kkt.feasibility import is_contradictory

SIZE, ROWS = 5, 4


class Quadratic(nodes.DeclarativeNode):
    input_ranks = (2, 1, 2, 1)

    def objective(self, R, q, G, h, u):
        return ops.sum(ops.matmul(R, u) ** 2) / 2 + ops.sum(q * u)

    def inequalities(self, R, q, G, h, u):
        return ops.matmul(G, u) - h

    def start(self, R, q, G, h):
        return ops.zeros_like(q)


def convex(constraints=lambda G, h, u: [G @ u <= h]):
    R, q, G, h = map(cp.Parameter, [(SIZE, SIZE), SIZE, (ROWS, SIZE), ROWS])
    u = cp.Variable(SIZE)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(R @ u) / 2 + q @ u), constraints(G, h, u))
    return nodes.Convex(problem, [R, q, G, h], [u], on_failure="mask")


def solve(kind, R, *rest):
    """Minimise |R u|² / 2 + qᵀu with G u <= h."""
    if kind == "qp":
        return nodes.QP(on_failure="mask").solve(R.mT @ R, *rest)
    return (convex() if kind == "convex" else Quadratic(solver="newton", on_failure="mask")).solve(R, *rest)


def objectives(random, samples, digits):
    """R and q, where RᵀR has a condition number of 10 to the power of a number in the range `digits`."""
    axes = np.linalg.qr(random.normal(size=(samples, SIZE, SIZE)))[0]
    roots = 10 ** (-random.uniform(*digits, (samples, 1, 1)) / 2 * np.linspace(0, 1, SIZE)[:, None])
    return roots * axes, random.normal(size=(samples, SIZE))


def slabs(random, samples, sign):
    """G and h. The last row opposes a mix of two that may be all but parallel, and leaves room if `sign` is 1."""
    G, slacks = random.normal(size=(samples, ROWS, SIZE)), np.zeros((samples, ROWS))
    G[::2, 1] = G[::2, 0] + 10 ** random.uniform(-8, -3) * G[::2, 1]
    G[:, -1] = -vecmat(random.uniform(0.5, 2, (samples, 2)), G[:, :2])
    slacks[:, 2], slacks[:, -1] = 1, sign * 10 ** random.uniform(-4, 0, samples)
    h = matvec(G, random.normal(size=(samples, SIZE))) + slacks
    for rows, limits in zip(G, h, strict=True):
        assert optimize.linprog(np.zeros(SIZE), rows, limits, bounds=(None, None)).status == (0 if sign > 0 else 2)
    units = 10 ** random.uniform(-5, 5, h.shape)
    return G * units[..., None], h * units


EVERY_NODE = pytest.mark.parametrize("kind", ["qp", "declarative", "convex"])


@EVERY_NODE
def test_contradictory_constraints_are_infeasible_however_far_the_objective_pulls(backend, kind):
    random = np.random.default_rng(0)
    assert set(solve(kind, *objectives(random, 12, (8, 15)), *slabs(random, 12, -1)).status) == {"infeasible"}


@EVERY_NODE
def test_thin_constraints_are_met_at_a_far_answer(backend, kind):
    random = np.random.default_rng(1)
    (R, q), (G, h) = objectives(random, 12, (6, 9)), slabs(random, 12, 1)
    solution = solve(kind, R, q, G, h)
    # An interior-point answer may be too rough to tell nearly parallel rows apart, and is then refused.
    assert solution.ok.sum() >= (11 if kind == "convex" else 12)
    R, q, G, h, u = (x[solution.ok] for x in (R, q, G, h, solution.value))
    excess, slopes = (matvec(G, u) - h) / np.abs(G).sum(2), matvec(R.mT @ R, u) + q
    assert (excess.max(1) < 1e-9 + 1e-13 * np.abs(u).max(1)).all()
    near = excess > -1e-9 * np.abs(u).max(1, keepdims=True)
    for slope, rows, tight in zip(slopes, G / np.abs(G).sum(2, keepdims=True), near, strict=True):
        assert optimize.nnls(np.column_stack([*rows[tight], np.zeros(SIZE)]), -slope)[1] < 1e-5


@EVERY_NODE
def test_a_gentle_ray_is_found_beside_ill_conditioned_curvature(backend, kind):
    random = np.random.default_rng(2)
    (R, q), G = objectives(random, 12, (4, 12)), random.normal(size=(12, ROWS, SIZE))
    rays, R[:, -1] = R[:, -1] / np.linalg.norm(R[:, -1], axis=1, keepdims=True), 0
    q -= (np.vecdot(q, rays) + 10 ** random.uniform(-5, -2, 12))[:, None] * rays
    G -= matvec(G, rays)[..., None] * rays[:, None]
    assert not solve(kind, R, q, G, np.ones(ROWS)).ok.any()


def test_a_singular_q_with_sound_pivots_is_unbounded():
    random = np.random.default_rng(3)
    axes = random.normal(size=(30, 4, 4))
    axes[:, -1, 0] *= 10 ** random.uniform(-5, -3, 30)
    factor = np.linalg.qr(axes)[0][..., 1:]
    assert set(nodes.QP(on_failure="mask").solve(factor @ factor.mT, axes[:, 0]).status) == {"unbounded"}


def test_nearly_opposite_rows_hide_no_ray_of_a_linear_program():
    random = np.random.default_rng(4)
    G, q = random.normal(size=(40, 8, SIZE)), random.normal(size=(40, SIZE))
    G[:, 1] = 10 ** random.uniform(-8, -5, (40, 1)) * G[:, 1] - G[:, 0]
    G[..., -1], q[:, -1] = 0, -1e-3
    axes = np.linalg.qr(random.normal(size=(SIZE, SIZE)))[0]
    assert not nodes.QP(on_failure="mask").solve(None, q @ axes, G @ axes, np.ones(8)).ok.any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("gap", [0, 1e-3])
def test_a_repeated_equality_must_agree_with_itself(dtype, gap):
    random = np.random.default_rng(5)
    A, q = np.repeat(random.normal(size=(6, 1, SIZE)), 2, 1), random.normal(size=(6, SIZE))
    Q, q, A, b = (np.asarray(x, dtype) for x in (1e-10 * np.eye(SIZE), q, A, [1, 1 + gap]))
    assert set(nodes.QP(on_failure="mask").solve(Q, q, A=A, b=b).status) == {"infeasible" if gap else "degenerate"}


@pytest.mark.parametrize(
    "curved", [lambda v: cp.norm(v[:2]) <= 1, lambda v: cp.exp(v[0] - 1) <= 1], ids=["norm", "exp"]
)
def test_a_curved_cone_holds_at_a_far_answer(curved):
    random = np.random.default_rng(6)
    R, q = 10 ** random.uniform(-7, -4, (12, 1, 1)) * np.eye(SIZE), random.normal(size=(12, SIZE))
    node, G = convex(lambda G, h, u: [curved(G @ u), G[0] @ u >= h[0]]), random.normal(size=(12, ROWS, SIZE))
    assert set(node.solve(R, q, G, np.full(ROWS, 1.01)).status) == {"infeasible"}
    solution = node.solve(R, q, G, np.full(ROWS, 0.5))
    values = matvec(G, solution.value)[solution.ok]
    assert len(values)
    assert all(curved(cp.Constant(v)).violation() < 0.05 and v[0] > 0.45 for v in values)


class Discs(nodes.DeclarativeNode):
    def objective(self, centre, u):
        return ops.sum((u - centre) ** 2)

    def inequalities(self, centre, u):
        return [ops.sum((u - centre + side) ** 2) - 1 for side in (1, -1)]

    def start(self, centre):
        return ops.add(centre, np.array([0.1, 0.3]))


def test_discs_that_lie_apart_do_so_far_from_the_origin_too(backend):
    assert not Discs(on_failure="mask").solve(np.array([[1e10, 1e10]])).ok.any()


def test_a_logarithm_has_no_maximum_unless_a_price_stops_it():
    price, u = cp.Parameter(nonneg=True), cp.Variable()
    node = nodes.Convex(cp.Problem(cp.Maximize(cp.log(u) - price * u)), [price], [u], on_failure="mask")
    solution = node.solve(np.array([0, 1e-5, 1]))
    assert solution.ok.tolist() == [False, True, True]
    np.testing.assert_allclose(solution.value[1:], [1e5, 1], rtol=1e-8)


def test_a_far_feasible_set_is_not_taken_for_empty():
    total, u = cp.Parameter(nonneg=True), cp.Variable(4)
    node = nodes.Convex(cp.Problem(cp.Maximize(cp.sum(cp.entr(u))), [cp.sum(u) == total]), [total], [u])
    totals = np.array([1e5, 1e8])
    np.testing.assert_allclose(node(totals), np.outer(totals, [0.25] * 4))


def test_a_warm_start_on_a_line_of_minimisers_is_no_ray(backend):
    random = np.random.default_rng(7)
    R, u = random.normal(size=(8, 2, SIZE)), random.normal(size=(8, SIZE))
    inputs = R, -matvec(R.mT @ R, u), np.eye(SIZE), np.full(SIZE, 10.0)
    assert set(Quadratic(on_failure="mask").solve(*inputs, start=u).status) == {"degenerate"}


@pytest.mark.parametrize("sign", [1, -1])
def test_a_conflict_is_found_in_any_units_and_beside_huge_limits(sign):
    random = np.random.default_rng(8)
    for G, h in zip(*slabs(random, 60, sign), strict=True):
        G, h = np.vstack([G * 10 ** random.uniform(-4, 4, SIZE), np.eye(SIZE)]), np.append(h, [1e20] * SIZE)
        assert is_contradictory(G, -h, np.zeros(len(h), bool)) == (sign < 0)
