"""What a new user gets wrong, or looks for first, and what they are told."""

import subprocess
import sys

import numpy as np
import pytest
from nodes.reference import pull
from scipy import sparse

import karush as ks
from karush import nodes, ops

EYE = np.eye(2)
X = np.array([1.0, 2.0])
POINTS = np.array([[0.0, 0, 4], [1, 0, 4], [0, 1, 4], [1, 1, 5], [-1, 0, 5]])
CAMERA = np.array([[800.0, 0, 320], [0, 800, 240], [0, 0, 1]])
PIXELS = (POINTS @ CAMERA.T)[:, :2] / POINTS[:, 2:]


class Nearest(nodes.DeclarativeNode):
    def objective(self, x, u):
        return ops.sum((u - x) ** 2)

    def start(self, x):
        return x


def sums_to_one(self, x, u):
    return ops.sum(u) - 1


def nearest_with(**methods):
    """The methods are inherited, as they may be."""
    return type("Child", (type("Parent", (Nearest,), methods),), {})()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nearest_with(constraints=sums_to_one)(X), "Did you mean 'equalities' or 'inequalities'"),
        (lambda: nearest_with(ineq_constraints=sums_to_one)(X), "Did you mean 'inequalities'"),
        (lambda: nearest_with(equalities=lambda self, x, u: None)(X), "equalities returned None"),
        (lambda: nearest_with(inequalities=lambda self, x, u: None)(X), "inequalities returned None"),
        (lambda: nodes.PnP()(PIXELS, POINTS, camera=CAMERA.T), "camera is transposed"),
        (lambda: nodes.PnP()(PIXELS, POINTS, camera=CAMERA.T, start=np.zeros(6)), "camera is transposed"),
        (lambda: nodes.QP()(EYE, X, lb=0), "Did you mean 'lower'"),
        (lambda: nodes.QP()(EYE, X, None, None, None, None, 0, 1), "only by keyword: lower=, upper="),
        (lambda: nodes.QP()(EYE, X, G=EYE, h=X[:, None]), "If h is a column"),
        (lambda: nodes.LP()(X, A=EYE, b=X[:, None]), "If b is a column"),
        (lambda: nodes.LP([1])(X, lower=0), "no list of indices"),
        (lambda: nodes.QP(verbose=True), r"Choices: on_failure, on_infeasible, solver\."),
        (lambda: Nearest()(X, verbose=True), r"Choices: start\."),
        (lambda: nodes.QP(solver="SCS"), "'cvxpy', method='scs'"),
    ],
)
def test_a_mistake_is_named(backend, call, message):
    with pytest.raises(ks.InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nodes.QP()(EYE, X, lower=[[0, 0], [0, np.nan]]), "sample 1, there is NaN in 'lower'"),
        (lambda: Nearest()([np.nan, 0]), "NaN in 'input 0'"),
        (lambda: nodes.QP()(EYE, X, lower=1, upper=[2, 0]), "lower is above upper for variable 1"),
        (lambda: nodes.LP()(X, lower=1, upper=0), "lower is above upper"),
    ],
)
def test_a_failure_names_its_input(backend, call, message):
    with pytest.raises(ks.SolveError, match=message):
        call()


def test_a_helper_may_have_any_name_and_a_method_may_give_no_constraints(backend):
    node = nearest_with(
        constraints=sums_to_one,
        equalities=lambda self, x, u: self.constraints(x, u),
        bounds=lambda self, x: (None, None),
    )
    np.testing.assert_allclose(node(X), [0, 1], atol=1e-12)
    np.testing.assert_allclose(nearest_with(inequalities=lambda self, x, u: [])(X), X)


def test_a_column_of_numbers_warns_that_every_pair_is_solved(backend):
    class Shifted(nodes.Root):
        input_ranks = (1, 0)

        def residual(self, x, shift, u):
            return x + shift - u

        def start(self, x, shift):
            return x

    length = 13 + len(backend.name)  # The warning comes once for each combination of shapes.
    with pytest.warns(UserWarning, match="every pair is solved"):
        assert Shifted()(np.ones((length, 2)), np.ones((length, 1))).shape == (length, length, 2)


def test_a_triangular_sparse_q_warns_and_counts_as_its_symmetric_part(backend):
    size = len(backend.name)  # The warning comes once for each pattern.
    upper = 2 * np.eye(size) + np.eye(size, k=1)
    with pytest.warns(UserWarning, match="Q is triangular"):
        u = nodes.QP()(sparse.csr_array(upper), -np.ones(size))
    np.testing.assert_allclose((upper + upper.T) / 2 @ u, 1)


def test_lp_takes_scipys_mask(backend):
    u = nodes.LP(integer=[0, 1])([-1.0, -1.0], lower=0, upper=1.5)
    np.testing.assert_allclose(u, [1.5, 1])


def test_the_objective_is_the_value_function(backend):
    """The squared distance to the plane sum(u) = 1 is (sum(x) - 1)² / 2."""
    node = nearest_with(equalities=sums_to_one)
    node.on_failure = "mask"
    x = np.array([[1.0, 2.0], [np.nan, 0.0], [3.0, 1.0]])

    def value(x):
        return node.solve(x).objective

    def slope(x):
        return backend.vjp(value, [x], ops.ones_like(x[:, 0]))[0]

    np.testing.assert_allclose(value(x), [2, 0, 4.5])
    np.testing.assert_allclose(ops.to_numpy(backend.compile(value)(backend.tensor(x))), [2, 0, 4.5])
    np.testing.assert_allclose(pull(backend, value, [x], 1.0)[0], [[2, 2], [0, 0], [3, 3]])
    np.testing.assert_allclose(pull(backend, slope, [x], 1.0)[0], [[2, 2], [0, 0], [2, 2]])
    assert value(x[:0]).shape == (0,)


def test_a_layer_says_which_samples_are_ok(backend):
    layer = ks.as_layer(nodes.Sparsemax(on_failure="mask"))
    assert ops.to_numpy(layer.solve(backend.tensor([[1.0, 0.5], [np.nan, 0.0]])).ok).tolist() == [True, False]


def test_tensorflow_mistakes_are_named():
    backend = ks.get_backend(backend="tensorflow")
    x = backend.tensor(X)
    with pytest.raises(ks.InputError, match="status needs values"):
        backend.compile(lambda x: nodes.Sparsemax().solve(x).status)(x)
    with pytest.raises(ks.InputError, match="first input by position"):
        ks.as_layer(nodes.QP(), backend=backend)(Q=EYE, q=x)
    with pytest.raises(ks.InputError, match="Give as_layer backend='tensorflow'"):
        ks.as_layer(nodes.QP(), backend="torch")(ks.get_backend(backend="torch").tensor(EYE), x)


def test_as_layer_warns_if_only_the_other_framework_is_imported(tmp_path):
    """A stand-in for the module spares the import."""
    script = (
        "import sys, karush as ks; from karush import nodes; from karush.core import registry;"
        "registry.available('backend'); import importlib.util as util;"
        "sys.modules['keras'] = util.module_from_spec(util.find_spec('keras')); ks.as_layer(nodes.Sparsemax())"
    )
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "only tensorflow was imported" in ran.stderr
