"""The ready-made nodes at ties, huge scales and masks."""

import numpy as np
import pytest
from nodes.reference import pull
from scipy import optimize

from karush import nodes


@pytest.mark.parametrize("scale", [1e3, 1e12, 1e300])
def test_soft_top_k_splits_a_tie_of_huge_entries(backend, scale):
    node, x = nodes.SoftTopK(2, temperature=1e-3), scale * np.array([2.0, 1, 1, 1, 0])
    np.testing.assert_allclose(node(x), [1, 1 / 3, 1 / 3, 1 / 3, 0], atol=1e-12)
    np.testing.assert_allclose(node.jacobian(x)[1:4, 1:4], (np.eye(3) - 1 / 3) * 2 / 9 / 1e-3)
    np.testing.assert_allclose(node.solve(x).multipliers, scale + 1e-3 * np.log(2))


def test_transport_is_solved_just_when_the_allowed_pairs_can_carry_the_masses(backend):
    random = np.random.default_rng(0)
    forbidden, a, b = random.random((40, 3, 4)) < 0.35, random.dirichlet([1] * 3, 40), random.dirichlet([1] * 4, 40)
    sums = np.vstack([np.kron(np.eye(3), np.ones(4)), np.kron(np.ones(3), np.eye(4))])
    least = [optimize.linprog(x.ravel(), A_eq=sums, b_eq=[*a[i], *b[i]]).fun for i, x in enumerate(forbidden)]
    cost = np.where(forbidden, np.inf, random.random(forbidden.shape))
    solution = nodes.OptimalTransport(0.5, on_failure="mask").solve(cost, a, b)
    assert solution.status.tolist() == ["infeasible" if mass > 1e-9 else "optimal" for mass in least]
    assert solution.value[forbidden].max() < 1e-40


def test_transport_may_be_padded_with_forbidden_pairs_of_no_mass(backend):
    node, cost, masses = nodes.OptimalTransport(0.5), np.array([[0, 1.0], [2, 0.5]]), np.array([0.3, 0.7])
    padded = np.pad(cost, (0, 1), constant_values=np.inf), np.append(masses, 0), np.append(masses, 0)
    np.testing.assert_allclose(node(*padded), np.pad(node(cost, masses, masses), (0, 1)), atol=1e-12)
    expected = pull(backend, node, [cost, masses, masses], np.eye(2))[0]
    np.testing.assert_allclose(pull(backend, node, padded, np.eye(3))[0], np.pad(expected, (0, 1)), atol=1e-10)
