"""Problems whose exact floating-point answer is made of rounding errors."""

import numpy as np
import pytest
from products import matvec
from scipy import optimize

from karush import nodes, ops

QP = nodes.QP(on_failure="mask")


def normal(seed, *shape, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


class Quadratic(nodes.DeclarativeNode):
    input_ranks = (2, 1)

    def objective(self, Q, q, u):
        return ops.sum(u * (ops.matmul(Q, u) / 2 + q))

    def start(self, Q, q):
        return ops.zeros_like(q)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rank", [1, 3])
def test_a_singular_q_is_unbounded_unless_the_slope_lies_in_its_range(dtype, rank):
    factor, q = normal(0, 6, 4, rank, dtype=dtype), normal(1, 6, 4, dtype=dtype)
    Q = factor @ factor.mT
    assert set(QP.solve(Q, q).status) == {"unbounded"}
    q = matvec(factor, q[:, :rank])
    solution, jacobian = QP.solve(Q, q), QP.jacobian(Q, q, argument="q")
    assert set(solution.status) == {"degenerate"}
    np.testing.assert_allclose(matvec(Q, solution.value), -q, atol=1e-4)
    np.testing.assert_allclose(Q @ jacobian @ Q, -Q, atol=1e-3)
    assert np.abs(jacobian).max() < 1e3


def test_a_declarative_node_that_slides_down_a_flat_direction_is_unbounded():
    factor = normal(0, 4, 3, 1, dtype="float64")
    solution = Quadratic(on_failure="mask").solve(factor @ factor.mT, normal(1, 4, 3, dtype="float64"))
    assert set(solution.status) == {"unbounded"}


def test_a_singular_qp_is_solved_just_when_a_linear_program_finds_no_ray():
    random = np.random.default_rng(0)
    factor, G = random.integers(-2, 3, (60, 3, 1)), random.integers(-1, 2, (60, 2, 3))
    q, h = random.normal(size=(60, 3)), random.uniform(0.1, 2, (60, 2))
    rays = [optimize.linprog(q[i], G[i], [0, 0], factor[i].T, [0], bounds=(-1, 1)).fun < -1e-7 for i in range(60)]
    solution = QP.solve(factor @ factor.mT, q, G=G, h=h)
    np.testing.assert_array_equal(solution.ok, np.logical_not(rays))
    assert set(solution.status[rays]) == {"unbounded"}


def test_a_redundant_equality_in_float32_changes_nothing(backend):
    A = normal(0, 5, 2, 4)
    A, Q, q = np.concatenate([A, A.sum(1, keepdims=True) / 3], 1), np.eye(4, dtype="float32"), normal(1, 5, 4)
    b = matvec(A, normal(2, 5, 4))
    full, short = {"A": backend.tensor(A, "float32"), "b": b}, {"A": A[:, :2], "b": b[:, :2]}
    np.testing.assert_allclose(ops.to_numpy(QP(Q, q, **full)), QP(Q, q, **short), atol=1e-5)
    np.testing.assert_allclose(
        *(ops.to_numpy(QP.jacobian(Q, q, **each, argument="q")) for each in (full, short)), atol=1e-5
    )


def test_constraints_may_conflict_by_their_rounding_and_no_more():
    def solve(floor):
        return QP.solve(np.eye(10), np.arange(10.0), G=-np.eye(10), h=np.full(10, -floor), A=np.ones((1, 10)), b=[1])

    np.testing.assert_allclose(solve(np.float32(0.1)).value, 0.1, rtol=1e-6)
    assert not solve(np.float32(0.10001)).ok
    assert not solve(float(np.float32(0.1))).ok


def test_collinear_columns_in_float32_give_the_least_norm_fit():
    A, b = normal(0, 8, 2), normal(1, 8)
    A = np.column_stack([A, A.sum(1) / 3])
    solution = nodes.LeastSquares().solve(A, b)
    assert solution.status == "degenerate"
    np.testing.assert_allclose(solution.value, np.linalg.lstsq(A.astype(float), b, rcond=1e-6)[0], rtol=1e-5)
