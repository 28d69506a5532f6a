"""A matrix that a user's method cannot factor fails its own sample alone, in every kind of node."""

import numpy as np
import pytest
from nodes.reference import pull

from karush import nodes, ops

GOOD = np.diag([2.0, 4.0])
SINGULAR = np.zeros((2, 2))
NAN = np.full((2, 2), np.nan)


def by_solve(A):
    return ops.solve(A, ops.ones_like(A[..., :1]))[..., 0]


def by_cholesky(A):
    return ops.sum(ops.inv(ops.cholesky(A)) ** 2, -1)


def node_of(base, **methods):
    members = {"input_ranks": (2,), "start": lambda self, A: np.zeros(2), "value_shape": lambda self, A: (2,)}
    return type("Reciprocals", (base,), members | methods)(on_failure="mask")


KINDS = {
    "root": lambda f: node_of(nodes.Root, residual=lambda self, A, u: u - f(A) - ops.solve(A, 0 * u[:, None])[:, 0]),
    "start": lambda f: node_of(nodes.Root, residual=lambda self, A, u: u - f(A), start=lambda self, A: f(A)),
    "fixed point": lambda f: node_of(nodes.FixedPoint, step=lambda self, A, u: (u + f(A)) / 2),
    "declarative": lambda f: node_of(nodes.DeclarativeNode, objective=lambda self, A, u: ops.sum((u - f(A)) ** 2)),
    "closed form": lambda f: node_of(
        nodes.ClosedFormNode,
        forward=lambda self, A: f(A),
        residual=lambda self, A, u: u - f(A),
        output=lambda self, A, u: (u + f(A)) / 2,
    ),
}


@pytest.mark.parametrize("reciprocals", [by_solve, by_cholesky])
@pytest.mark.parametrize("kind", KINDS)
def test_a_singular_sample_is_masked(backend, kind, reciprocals):
    node = KINDS[kind](reciprocals)
    batch = np.stack([SINGULAR, GOOD, NAN])
    solution = node.solve(batch)
    assert solution.status.tolist() == ["not_finite", "optimal", "not_finite"]
    np.testing.assert_allclose(solution.value, [[0, 0], [0.5, 0.25], [0, 0]])
    (gradient,) = pull(backend, node, [batch], 1.0)
    np.testing.assert_allclose(np.einsum("bii->bi", gradient), [[0, 0], [-1 / 4, -1 / 16], [0, 0]])


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_with_no_good_sample_is_masked(backend, kind):
    node = KINDS[kind](by_solve)
    assert node.solve(SINGULAR).status == "not_finite"
    assert not pull(backend, node, [SINGULAR], 1.0)[0].any()
