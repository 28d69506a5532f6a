"""Compiled code against NumPy, at sizes on each side of a register, a block of them and a panel."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from products import matvec, vecmat

from karush import nodes
from karush.plugins.nodes.kkt.inversion import invert


def planted(size, samples=3):
    """The data of QPs, their minimisers, and which rows of G are active there."""
    random, equalities = np.random.default_rng(size), size // 5
    factors, G, A = (random.normal(size=(samples, rows, size)) for rows in (2 * size, size + 3, equalities))
    u, Q = random.normal(size=(samples, size)), factors.mT @ factors
    active = random.permuted(np.tile(np.arange(size + 3) < size // 2, (samples, 1)), axis=1)
    multipliers, slacks = random.uniform(0.1, 1, (2, *active.shape)) * [active, ~active]
    q = -matvec(Q, u) - vecmat(multipliers, G) - A.sum(axis=1)
    return [Q, q, G, matvec(G, u) + slacks, A, matvec(A, u)], u, active


def first_derivatives(backend, node, inputs, weights, differentiable):
    """Only a pass that nothing differentiates in turn is compiled."""
    if backend.name == "torch":
        tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
        found = torch.autograd.grad(node(*tensors), tensors, torch.tensor(weights), create_graph=differentiable)
        return [x.detach().numpy() for x in found]
    tensors = list(map(tf.constant, inputs))
    if not differentiable:
        return backend.vjp(node, tensors, tf.constant(weights))
    with tf.GradientTape():
        return backend.vjp(node, tensors, tf.constant(weights))


@pytest.mark.parametrize("solver", [None, "newton"])
@pytest.mark.parametrize("size", [1, 4, 5, 15, 16, 17, 38])
def test_a_qp_has_the_derivative_of_its_kkt_system(size, solver):
    data, u, active = planted(size)
    solution = nodes.QP(solver=solver).solve(*data)
    np.testing.assert_allclose(solution.value, u, atol=1e-12)
    assert set(solution.status) == {"optimal"}
    rows = np.concatenate([data[4][0], data[2][0, active[0]]])
    inverse = np.linalg.inv(np.block([[data[0][0], rows.T], [rows, np.zeros((len(rows), len(rows)))]]))
    in_q, in_h = (nodes.QP(solver=solver).jacobian(*data, argument=name)[0] for name in "qh")
    np.testing.assert_allclose(in_q, -inverse[:size, :size], atol=1e-12)
    np.testing.assert_allclose(in_h[:, active[0]], inverse[:size, size + size // 5 :], atol=1e-12)


def test_a_batch_may_mix_regular_degenerate_and_linear_programs():
    Q, q = np.eye(2) * np.array([1.0, 0, 1, 1])[:, None, None], np.array([[0.5, 0], [-1, -2], [-1, 0], [-3, 0]])
    solution = nodes.QP().solve(Q, q, np.eye(2), np.ones(2))
    np.testing.assert_allclose(solution.value, [[-0.5, 0], [1, 1], [1, 0], [1, 0]], atol=1e-12)
    assert solution.status.tolist() == ["optimal", "optimal", "degenerate", "optimal"]
    expected = [np.eye(2) * diagonal for diagonal in ([-1, -1], [0, 0], [0, -1], [0, -1])]
    np.testing.assert_allclose(nodes.QP().jacobian(Q, q, np.eye(2), np.ones(2), argument="q"), expected, atol=1e-12)


def test_a_large_batch_with_few_active_rows_keeps_its_derivative(backend):
    q = np.random.default_rng(0).normal(size=(40, 30))
    inputs, weights = [np.eye(30), q, np.eye(30), np.full(30, 1.5)], np.ones_like(q)
    np.testing.assert_allclose(first_derivatives(backend, nodes.QP(), inputs, weights, False)[1], -1.0 * (-q < 1.5))


QP_DATA, X = planted(19)[0], np.random.default_rng(0).normal(size=(3, 19))
PASSES = {
    "qp": (nodes.QP(), QP_DATA),
    "shared qp": (nodes.QP(), [x if x is QP_DATA[1] else x[0] for x in QP_DATA]),
    "sparsemax": (nodes.Sparsemax(), [X]),
    "l1 ball": (nodes.L1Ball(14), [(X * [[0.1], [1], [2]]).astype("float32")]),
}


@pytest.mark.parametrize(("node", "inputs"), PASSES.values(), ids=PASSES)
def test_a_compiled_backward_pass_equals_the_formula(backend, node, inputs):
    weights = np.cos(X).astype(inputs[0].dtype)
    passes = (first_derivatives(backend, node, inputs, weights, again) for again in (False, True))
    for compiled, formula in zip(*passes, strict=True):
        np.testing.assert_allclose(compiled, formula, atol=1e3 * np.finfo(weights.dtype).eps)


def test_an_empty_batch_gives_a_shared_matrix_no_gradient(backend):
    gradients = first_derivatives(backend, nodes.QP(), [np.eye(3), np.zeros((0, 3))], np.zeros((0, 3)), False)
    np.testing.assert_array_equal(gradients[0], np.zeros((3, 3)))


@pytest.mark.parametrize("size", [1, 5, 12, 13, 41])
def test_sparse_matrices_with_zeros_on_the_diagonal_are_inverted(size):
    random = np.random.default_rng(size)
    matrices = random.normal(size=(4, size, size)) * (random.random((4, size, size)) < 0.2) * (1 - np.eye(size))
    matrices += 3 * np.eye(size)[random.permutation(size)]
    inverses, undetermined, _ = invert(matrices, random.uniform(0.5, 2, (4, size)))
    np.testing.assert_allclose(inverses, np.linalg.inv(matrices), atol=1e-11)
    assert not undetermined.any()
