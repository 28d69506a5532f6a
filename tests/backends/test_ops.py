"""Every operation, on every namespace, against NumPy or SciPy and against finite differences."""

import inspect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import linalg, special

import karush as ks
from karush import ops

random = np.random.default_rng(0)
X, Y = random.uniform(0.1, 0.9, (2, 2, 3, 4))
SIGNED = random.normal(size=(3, 4)) * 3
SQUARE = random.normal(size=(2, 3, 3))
DEFINITE = SQUARE @ SQUARE.mT + np.eye(3)
ROWS = np.array([2, 0, 2])
PICKS = random.integers(0, 3, (2, 5, 4))


def case(name, reference, *inputs, call=None):
    return pytest.param(name, call or getattr(ops, name), reference, inputs, id=name)


def along(name, reference, x, **options):
    return case(name, lambda x: reference(x, **options), x, call=lambda x: getattr(ops, name)(x, **options))


SMOOTH = [
    *(case(name, getattr(np, name), X) for name in ["log", "log1p", "sqrt", "asin", "acos", "tan"]),
    *(case(name, getattr(np, name), SIGNED) for name in ["abs", "exp", "expm1", "square", "sin", "cos", "atan"]),
    *(case(name, getattr(np, name), SIGNED) for name in ["sinh", "cosh", "tanh", "asinh"]),
    *(case(name, getattr(special, name), X) for name in ["digamma", "erf", "erfc", "ndtri"]),
    *(case(name, getattr(np, name), X, Y[0]) for name in ["maximum", "minimum", "pow", "atan2", "logaddexp"]),
    *(case(name, getattr(np, name), X, Y[0]) for name in ["add", "subtract", "multiply", "divide", "vecdot"]),
    *(case(name, getattr(np, name), X) for name in ["matrix_transpose", "tril", "triu"]),
    *(
        along(name, getattr(special if name == "logsumexp" else np, name), X, axis=axis, keepdims=keepdims)
        for name in ["sum", "mean", "prod", "max", "min", "logsumexp"]
        for axis, keepdims in [(None, False), (None, True), (-2, True), ((0, 2), False)]
    ),
    *(along(name, getattr(np, name), X, axis=1) for name in ["sort", "flip", "expand_dims"]),
    along("cumulative_sum", np.cumsum, X, axis=1),
    *(along(name, getattr(special, name), X, axis=axis) for name in ["softmax", "log_softmax"] for axis in [0, -1]),
    *(
        case("matmul", np.matmul, a, b)
        for a, b in [(X, Y.mT), (X, Y[0, 0]), (X[0, :, 0], Y), (X[0, 0], Y[0, 0]), (X, Y[0].T)]
    ),
    case("lgamma", special.gammaln, X),
    case("sigmoid", special.expit, SIGNED),
    case("softplus", lambda x: np.log1p(np.exp(x)), SIGNED * 4),
    case("relu", lambda x: x * (x > 0), SIGNED),
    case("silu", lambda x: x / (1 + np.exp(-x)), SIGNED),
    case("xlogy", special.xlogy, X, Y),
    case("diagonal", np.linalg.diagonal, SQUARE),
    case("diag_embed", lambda x: np.array([np.diag(row) for row in x]), SIGNED),
    case("inv", np.linalg.inv, DEFINITE),
    case("solve", np.linalg.solve, DEFINITE, X),
    case("solve", np.linalg.solve, DEFINITE, SQUARE[:, :, :1]),
    case("slogdet", lambda x: np.linalg.slogdet(x)[1], SQUARE, call=lambda x: ops.slogdet(x)[1]),
    case(
        "eigh", lambda x: np.linalg.eigvalsh(x + x.mT), SQUARE, call=lambda x: ops.eigh(x + ops.matrix_transpose(x))[0]
    ),
    case(
        "cholesky",
        lambda x: np.linalg.cholesky(x + x.mT),
        DEFINITE,
        call=lambda x: ops.cholesky(x + ops.matrix_transpose(x)),
    ),
    case(
        "solve_triangular",
        linalg.solve_triangular,
        DEFINITE[0],
        X[0],
        call=lambda a, b: ops.solve_triangular(a, b, upper=True),
    ),
    case("linear", lambda x, w, b: x @ w + b, X[0], Y[0].T, Y[1, :, 0]),
    case("einsum", lambda a, b: (a * b).sum(1), X, Y, call=lambda a, b: ops.einsum("bij,bij->bj", a, b)),
    case("where", np.fmax, X, Y, call=lambda a, b: ops.where(a > b, a, b)),
    case("concat", lambda a, b: np.hstack([a, b]), X, Y, call=lambda a, b: ops.concat([a, b], 1)),
    case("stack", lambda a, b: np.stack([a, b], -1), X, Y, call=lambda a, b: ops.stack([a, b], -1)),
    case("unstack", lambda x: x[:, 2], X, call=lambda x: ops.unstack(x, 1)[2]),
    case("split", lambda x: x[..., 1:], X, call=lambda x: ops.split(x, [1, 3], -1)[1]),
    case("take", lambda x: x[:, ROWS], X, call=lambda x: ops.take(x, ROWS, -2)),
    case(
        "take_along_axis",
        lambda x: np.take_along_axis(x, PICKS, 1),
        X,
        call=lambda x: ops.take_along_axis(x, PICKS, 1),
    ),
    case(
        "segment_sum",
        lambda x: np.eye(4)[ROWS].T @ x,
        SIGNED,
        call=lambda x: ops.segment_sum(x, ROWS, 4),
    ),
    case("clip", lambda x: np.clip(x, 0.3, 0.7), X, call=lambda x: ops.clip(x, min=0.3, max=0.7)),
    case("clip", lambda x: np.clip(x, 0.3, None), X, call=lambda x: ops.clip(x, min=0.3)),
    along("squeeze", np.squeeze, X[:1], axis=0),
    case("reshape", lambda x: x.reshape(4, -1), X, call=lambda x: ops.reshape(x, shape=(4, -1))),
    along("broadcast_to", np.broadcast_to, X[0], shape=(5, 3, 4)),
    along("permute_dims", np.permute_dims, X, axes=(2, 0, 1)),
    along("vector_norm", np.linalg.vector_norm, X, axis=-1),
]

STEPPED = [
    *(case(name, getattr(np, name), SIGNED) for name in ["sign", "floor", "ceil", "round", "zeros_like", "ones_like"]),
    *(case(name, getattr(np, name), np.array([0, np.inf, np.nan])) for name in ["isfinite", "isnan"]),
    *(case(name, getattr(np, name), X.round(), Y.round()) for name in ["equal", "not_equal"]),
    *(case(name, getattr(np, name), X > 0.5, Y > 0.5) for name in ["logical_and", "logical_or"]),
    *(along(name, getattr(np, name), X > 0.5, axis=axis) for name in ["any", "all"] for axis in [None, 0]),
    *(along(name, getattr(np, name), X, axis=-2) for name in ["argmax", "argmin", "argsort"]),
    case("logical_not", np.logical_not, X > 0.5),
    case("floating", lambda x: x + 0.0, X),
    case("stop_gradient", np.copy, X),
    case("astype", lambda x: x.astype("int64"), SIGNED, call=lambda x: ops.astype(x, "int64")),
    case("full", lambda x: np.full((2, 3), 0.1, x.dtype), X, call=lambda x: ops.full((2, 3), 0.1, x)),
    case("zeros", lambda x: np.zeros((), x.dtype), X, call=lambda x: ops.zeros((), x)),
    case("ones", lambda x: np.ones(2, x.dtype), X, call=lambda x: ops.ones((2,), x)),
    case("eye", lambda x: np.eye(3, dtype=x.dtype), X, call=lambda x: ops.eye(3, x)),
    case("arange", lambda x: np.arange(3, dtype=x.dtype), X, call=lambda x: ops.arange(3, x)),
    case(
        "searchsorted",
        lambda x: np.digitize(x.round(), [-1.0, 0.0, 2.0]),
        SIGNED,
        call=lambda x: ops.searchsorted([-1.0, 0.0, 2.0], ops.round(x)),
    ),
]


@pytest.fixture(params=["torch", "tensorflow", "numpy"])
def tensor(request):
    return np.asarray if request.param == "numpy" else ks.get_backend(backend=request.param).tensor


def test_every_operation_has_a_case():
    operations = {name for name, _ in inspect.getmembers(ops, inspect.isfunction)}
    assert all(getattr(ops, name).__doc__ for name in operations)
    covered = {each.id for each in SMOOTH + STEPPED}
    assert operations - covered == {"asarray", "dtype", "is_tensor", "shape", "to_numpy"}


@pytest.mark.parametrize(("name", "operation", "reference", "inputs"), SMOOTH + STEPPED)
def test_values_shapes_and_dtypes(tensor, name, operation, reference, inputs):
    for dtype, tolerance in [("float64", 1e-12), ("float32", 1e-4)]:
        typed = [x.astype(dtype) if x.dtype.kind == "f" else x for x in inputs]
        result = operation(*map(tensor, typed))
        assert ops.is_tensor(result) == (tensor is not np.asarray)
        expected = np.asarray(reference(*typed))
        np.testing.assert_allclose(ops.to_numpy(result), expected, rtol=tolerance, atol=tolerance)
        assert ops.shape(result) == expected.shape
        assert ops.dtype(result) == (dtype if expected.dtype.kind == "f" else expected.dtype.name)


@pytest.mark.parametrize(("name", "operation", "reference", "inputs"), SMOOTH)
def test_gradients_match_finite_differences(backend, name, operation, reference, inputs):
    random = np.random.default_rng(1)
    weights = random.normal(size=np.shape(reference(*inputs)))
    directions = [random.normal(size=x.shape) for x in inputs]
    variables = [backend.variable(x) for x in inputs]
    _, gradients = backend.gradients(lambda: ops.sum(ops.multiply(operation(*variables), weights)), variables)

    def moved(step):
        return np.sum(weights * reference(*(x + step * d for x, d in zip(inputs, directions, strict=True))))

    slope = sum(np.sum(ops.to_numpy(g) * d) for g, d in zip(gradients, directions, strict=True))
    assert slope == pytest.approx((moved(1e-6) - moved(-1e-6)) / 2e-6, rel=1e-6, abs=1e-7)


@given(x=arrays.arrays(float, arrays.array_shapes(max_dims=3), elements=st.floats(-800, 800)))
def test_saturating_functions_stay_exact_at_extremes(tensor, x):
    np.testing.assert_allclose(ops.to_numpy(ops.softplus(tensor(x))), np.logaddexp(0, x), rtol=1e-12, atol=1e-300)
    np.testing.assert_allclose(ops.to_numpy(ops.logsumexp(tensor(x))), special.logsumexp(x), atol=1e-12)


def test_python_numbers_keep_float64_precision(tensor):
    x = tensor(np.zeros(2))
    for result in (ops.maximum(x, 0.1), ops.maximum(0.1, x), ops.clip(x, 0.1), ops.where(x > 1, x, 0.1)):
        assert ops.to_numpy(result).tolist() == [0.1, 0.1]
    assert ops.to_numpy(ops.where(x > 1, 0.2, 0.1)).tolist() == [0.1, 0.1]


def test_a_fraction_beside_an_integer_tensor_is_not_truncated(tensor):
    counts = tensor(np.array([1, 2]))
    assert ops.to_numpy(ops.multiply(counts, 0.5)).tolist() == [0.5, 1.0]
    assert ops.to_numpy(ops.maximum(np.array([1.5, 1.5]), counts)).tolist() == [1.5, 2.0]
    assert ops.to_numpy(ops.multiply(counts, tensor(np.array([0.5, 0.5])))).tolist() == [0.5, 1.0]


def test_mixed_float_widths_take_the_wider(tensor):
    result = ops.matmul(tensor(np.ones((1, 1), "float32")), tensor(np.array([0.1])))
    assert ops.to_numpy(result).tolist() == [0.1]


def test_numpy_constants_follow_the_tensor(backend):
    backwards = np.arange(6.0).reshape(2, 3)[:, ::-1]
    backwards.flags.writeable = False
    result = ops.matmul(backwards, backend.tensor([1, 0, 0], "float32"))
    assert (ops.dtype(result), ops.to_numpy(result).tolist()) == ("float32", [2, 5])


def test_stop_gradient_cuts_the_derivative(backend):
    x = backend.variable(np.array(3.0))
    _, (gradient,) = backend.gradients(lambda: x * ops.stop_gradient(x), [x])
    assert ops.to_numpy(gradient) == 3


@pytest.mark.parametrize("operation", [ops.add, ops.asarray, lambda a, b: ops.stack([a, b])])
def test_two_frameworks_in_one_call_are_refused(operation):
    a, b = (ks.get_backend(backend=name).tensor([1.0]) for name in ("torch", "tensorflow"))
    with pytest.raises(ks.InputError, match="mix"):
        operation(a, b)
