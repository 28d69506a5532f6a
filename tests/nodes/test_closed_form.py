"""A node with its own solver, written as an outsider would, by either route to the derivative."""

import numpy as np
import pytest
from nodes.reference import kl_answer, pull

import karush as ks
from karush import nodes, ops
from karush.testing import check_node

X = np.array([[1.0, 2, 3], [4, 1, 1]])


class Normalize(nodes.ClosedFormNode):
    def forward(self, x):
        return x / x.sum(axis=1, keepdims=True)


class ByResidual(Normalize):
    def residual(self, x, u):
        return u * ops.sum(x) - x


class ByVjp(Normalize):
    def vjp(self, x, u, cotangent):
        return (cotangent - ops.sum(cotangent * u, -1, keepdims=True)) / ops.sum(x, -1, keepdims=True)


class Power(nodes.ClosedFormNode):
    """scale * x ** (1 / degree)"""

    input_ranks = (1, 0)

    def __init__(self, degree=2):
        self.degree = degree

    def forward(self, x, scale=None):
        return x ** (1 / self.degree) * (1 if scale is None else scale[:, None])

    def vjp(self, x, scale, u, cotangent):
        return cotangent * u / (self.degree * x), None if scale is None else ops.sum(cotangent * u, -1) / scale


@pytest.mark.parametrize("kind", [ByResidual, ByVjp])
def test_either_route_gives_the_closed_form_jacobian(backend, kind):
    value, jacobian = kl_answer(X)
    np.testing.assert_allclose(kind()(X), value, atol=1e-15)
    np.testing.assert_allclose(kind().jacobian(X), jacobian, atol=1e-15)
    assert kind()(X[:0]).shape == (0, 3)


@pytest.mark.parametrize("kind", [ByResidual, ByVjp])
def test_either_route_keeps_every_promise(kind):
    check_node(kind, X[0])


def test_check_node_finds_a_vjp_that_is_right_only_to_first_order():
    class Frozen(ByVjp):
        def vjp(self, x, u, cotangent):
            return super().vjp(x, ops.stop_gradient(u), cotangent)

    with pytest.raises(AssertionError, match="second derivative"):
        check_node(Frozen, X[0])


def test_inputs_may_be_named_shared_or_left_out(backend):
    np.testing.assert_allclose(Power()(x=X), np.sqrt(X))
    of_x, of_scale = pull(backend, lambda x, scale: Power()(x, scale=scale), [X, 3.0], 1.0)
    np.testing.assert_allclose(of_x, 1.5 / np.sqrt(X))
    np.testing.assert_allclose(of_scale, np.sqrt(X).sum())


def test_the_backward_pass_sees_the_attributes_of_its_own_call(backend):
    node = Power(2)

    def call_then_change(x):
        value = node(x)
        node.degree = 5
        return value

    np.testing.assert_allclose(pull(backend, call_then_change, [X], 1.0)[0], 0.5 / np.sqrt(X))


def test_a_residual_exposes_a_wrong_answer_and_polishes_a_rough_one(backend):
    class Rough(ByResidual):
        def forward(self, x):
            return super().forward(x) * np.array([[1 + 1e-6], [1.1]])

    solution = Rough(on_failure="mask").solve(X)
    assert solution.status.tolist() == ["optimal", "not_converged"]
    np.testing.assert_allclose(solution.value[0], X[0] / 6, rtol=1e-14)


def test_a_parameter_gets_its_gradient_from_a_residual_and_is_refused_by_a_vjp(backend):
    class Scaled(nodes.ClosedFormNode):
        def __init__(self):
            self.add_parameter("scale", 2.0)

        def forward(self, x):
            return x / self.read("scale", x)

        def residual(self, x, u):
            return self.read("scale", u) * u - x

    node = Scaled().build(dtype="float64")
    _, (gradient,) = backend.gradients(lambda: ops.sum(node(backend.tensor(X))), node.parameters())
    np.testing.assert_allclose(ops.to_numpy(gradient), -X.sum() / 4)
    node = ByVjp()
    node.add_parameter("scale", 2.0)
    with pytest.raises(ks.InputError, match="Pass them as inputs"):
        node(X)


def test_forward_sees_no_nan_and_cannot_change_or_share_the_input(backend):
    class Same(ByVjp):
        def forward(self, x):
            assert np.isfinite(x).all()
            assert not x.flags.writeable
            return x

    assert not np.shares_memory(Same()(X), X)
    assert Same(on_failure="mask").solve(X * [[1], [np.nan]]).status.tolist() == ["optimal", "not_finite"]
    assert ByVjp(on_failure="mask").solve(X * [[1], [0]]).status.tolist() == ["optimal", "not_finite"]


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        (Normalize, {}, "exactly one of the methods"),
        (ByVjp, {"forward": lambda self, x: x[:, 0]}, "must give the shapes"),
        (ByVjp, {"forward": lambda self, x, y: x}, "Give a rank for each"),
        (ByVjp, {"vjp": lambda self, x, u, cotangent: cotangent[:, :1]}, "gradient of the shape"),
        (ByResidual, {"residual": lambda self, x, u: ops.sum(u) - 1}, "each of the 3 unknowns"),
    ],
)
def test_a_mistake_is_named(backend, base, members, message):
    with pytest.raises(ks.InputError, match=message):
        pull(backend, type("Mistaken", (base,), members)(), [X], 1.0)
