"""A conformance check for a `Backend`, the adapter to a tensor framework, for its author to call from pytest.

Each operation is compared with NumPy's, each derivative with a closed form or a finite difference, and each optimiser
with a step worked out by hand. A failure names the promise that was broken.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from karush.core import numpy_ops, ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import backend_of, use_backend
from karush.core.kernels import Kernel
from karush.core.noise import uniform
from karush.core.ops_protocol import Ops
from karush.core.optimizer import Optimizer
from karush.testing.promises import require, require_close, require_tensors

_X = np.array([0.5, -1.0, 2.0])
_W = np.array([1.0, 3.0, -2.0])
_EXACT = 1e-12
_STEP_TOLERANCE = 1e-6
"""An optimiser adds a small epsilon to its divisor, and may hold its rate in float32."""

_SMOOTH_UNARY = (
    *("abs", "exp", "expm1", "log", "log1p", "sqrt", "square", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "sigmoid", "softplus", "relu", "silu", "lgamma", "digamma", "erf", "erfc"),
    *("ndtri", "softmax", "log_softmax", "cumulative_sum", "sort", "flip", "expand_dims", "diag_embed"),
    *("matrix_transpose", "diagonal", "tril", "triu"),
)
_SMOOTH_BINARY = ("add", "subtract", "multiply", "divide", "pow", "maximum", "minimum", "atan2", "logaddexp", "xlogy")
_REDUCTIONS = ("sum", "mean", "prod", "max", "min", "logsumexp")
_PIECEWISE_CONSTANT = (
    *("sign", "floor", "ceil", "round", "isfinite", "isnan", "argmax", "argmin", "argsort", "zeros_like", "ones_like"),
)


def check_backend(name: str, /) -> None:
    """Check a backend's operations, variables, derivatives and optimisers, and each optional method.

    The operations are compared with NumPy's, and their derivatives with finite differences. The framework's own models,
    layers and workers are not checked.

    Args:
        name: The registered name. Karush finds a tensor's backend through the registry, so a class will not do.

    Raises:
        AssertionError: It names the promise that was broken.

    Example:
        >>> from karush.testing import check_backend
        >>> check_backend("torch")
    """
    checks = (_check_tensors, _check_operations, _check_derivatives, _check_pullbacks, _check_updaters, _check_hooks)
    with use_backend(name) as backend:
        try:
            require(backend.name == name, "its name is the registered one", f"it is {backend.name!r}")
            for check in checks:
                check(backend)
        except AssertionError as error:
            raise AssertionError(f"On {name}: {error}") from error


def _check_tensors(backend: Backend) -> None:
    source = _X.copy()
    variable = backend.variable(source)
    for value in (backend.tensor(_X), variable):
        require(backend_of(value) is backend, "`requires` names the package that defines its tensors' class")
    for dtype in ("bool", "int64", "float32", "float64"):
        require(ops.dtype(backend.tensor(np.ones(2, dtype))) == dtype, f"a tensor keeps the dtype {dtype}")
    backend.assign(variable, _W)
    require_close(variable, _W, 0, "assign sets a variable")
    require_close(source, _X, 0, "a variable is a copy of its first value")
    with backend.substituted([variable], [2 * _W]):
        require_close(variable, 2 * _W, 0, "substituted sets the values")
    require_close(variable, _W, 0, "substituted restores the values")


def _check_operations(backend: Backend) -> None:
    missing = [name for name in vars(Ops) if not name.startswith("_") and not hasattr(backend.ops, name)]
    require(not missing, "ops has every member of the protocol", f"it lacks {', '.join(missing)}")
    x, y = np.random.default_rng(0).uniform(0.1, 0.9, (2, 3, 3))
    for name, operation in _smooth_operations():
        try:
            require_tensors(backend, partial(_as_list, operation), [x, y])
        except AssertionError as error:
            raise AssertionError(f"In ops.{name}: {error}") from error
    signed = 5 * (x - 0.5)
    for name, function in _piecewise_constant_operations():
        found = function(backend.tensor(signed))
        require(backend_of(found) is backend, f"ops.{name} gives one of the backend's tensors")
        require_close(found, function(signed), 0, f"ops.{name} gives what it gives on NumPy")


def _as_list(operation: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> list[Tensor]:
    return [operation(x, y)]


def _smooth_operations() -> Iterator[tuple[str, Callable[[Tensor, Tensor], Tensor]]]:
    """Functions of two matrices of the shape (3, 3), with entries between 0 and 1."""

    def of_first(name: str, *arguments: object) -> tuple[str, Callable[[Tensor, Tensor], Tensor]]:
        return name, lambda x, _: getattr(ops, name)(x, *arguments)

    def definite(x: Tensor) -> Tensor:
        return ops.matmul(x, ops.matrix_transpose(x)) + ops.eye(3, x)

    rows = np.array([2, 0, 2])
    for name in _SMOOTH_UNARY:
        yield of_first(name)
    for name in (*_SMOOTH_BINARY, "matmul"):
        yield name, getattr(ops, name)
    for name in _REDUCTIONS:
        yield of_first(name)
        yield of_first(name, 0, True)
    yield of_first("clip", 0.3, 0.7)
    yield of_first("reshape", (-1,))
    yield of_first("broadcast_to", (2, 3, 3))
    yield of_first("permute_dims", (1, 0))
    yield of_first("take", rows, 1)
    yield of_first("take_along_axis", rows[:, None])
    yield of_first("segment_sum", rows, 4)
    yield "squeeze", lambda x, _: ops.squeeze(x[:1], 0)
    yield "unstack", lambda x, _: ops.unstack(x, 1)[2]
    yield "split", lambda x, _: ops.split(x, [1, 2], 1)[1]
    yield "concat", lambda x, y: ops.concat([x, y], 1)
    yield "stack", lambda x, y: ops.stack([x, y], 1)
    yield "where", lambda x, y: ops.where(x > y, x, y)
    yield "linear", lambda x, y: ops.linear(x, y, y[0])
    yield "einsum", lambda x, y: ops.einsum("ij,kj->ik", x, y)
    yield "inv", lambda x, _: ops.inv(definite(x))
    yield "cholesky", lambda x, _: ops.cholesky(definite(x))
    yield "eigh", lambda x, _: ops.eigh(definite(x))[0]
    yield "slogdet", lambda x, _: ops.slogdet(definite(x))[1]
    yield "solve", lambda x, y: ops.solve(definite(x), y)
    yield "solve_triangular", lambda x, y: ops.solve_triangular(definite(x), y, True)


def _piecewise_constant_operations() -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    for name in _PIECEWISE_CONSTANT:
        yield name, getattr(ops, name)
    yield "equal", lambda x: ops.equal(ops.sign(x), 1.0)
    yield "not_equal", lambda x: ops.not_equal(ops.sign(x), 1.0)
    yield "logical_not", lambda x: ops.logical_not(x > 0)
    yield "logical_and", lambda x: ops.logical_and(x > 0, x < 1)
    yield "logical_or", lambda x: ops.logical_or(x < 0, x > 1)
    yield "any", lambda x: ops.any(x > 1, 0)
    yield "all", lambda x: ops.all(x > 0, 1)
    yield "searchsorted", lambda x: ops.searchsorted([-1.0, 0.0, 1.0], ops.round(x))
    yield "astype", lambda x: ops.astype(x, "int64")
    yield "full", lambda x: ops.full(ops.shape(x), 0.1, x)
    yield "arange", lambda x: ops.arange(4, x)


def _check_derivatives(backend: Backend) -> None:
    def function(x: Tensor) -> Tensor:
        return ops.sin(x) * ops.sum(x)

    x = backend.tensor(_X)
    w = backend.tensor(_W)
    jacobian = np.diag(np.cos(_X) * _X.sum()) + np.sin(_X)[:, None]
    require_close(backend.vjp(function, [x], w)[0], _W @ jacobian, _EXACT, "vjp gives wᵀ J")
    require_close(backend.jvp(function, x, w)[1], jacobian @ _W, _EXACT, "jvp gives J w")
    require_close(backend.linearize(function, x)[1], jacobian, _EXACT, "linearize gives J")
    require_close(backend.vjp(lambda a, _: 2 * a, [x, x], w)[1], 0 * _X, 0, "an unused input gets zeros")
    cut = backend.vjp(lambda a: a * ops.stop_gradient(a), [x], w)[0]
    require_close(cut, _W * _X, _EXACT, "no derivative passes through stop_gradient")
    mapped = backend.vmap(lambda row: backend.linearize(ops.exp, row)[1])(ops.stack([x, w]))
    require_close(mapped, np.array([np.diag(np.exp(_X)), np.diag(np.exp(_W))]), _EXACT, "vmap nests with linearize")


def _check_pullbacks(backend: Backend) -> None:
    def pullback(y: Tensor, cotangent: Tensor, saved: Sequence[Tensor], _: Sequence[int]) -> list[Tensor]:
        return [saved[1] * y * cotangent]

    def exponential(x: Tensor) -> Tensor:
        (value,) = backend.host_call(lambda array: [np.exp(2 * array)], [x], [((3,), "float64")])
        return backend.with_pullback(value, [x], pullback, [backend.tensor(2.0)])

    def derivative(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda x: backend.vjp(function, [x], ops.ones_like(x))[0]

    function: Callable[[Tensor], Tensor] = exponential
    for order in range(4):
        promise = f"with_pullback gives the derivative of order {order}"
        require_close(function(backend.tensor(_X)), 2**order * np.exp(2 * _X), _EXACT, promise)
        function = derivative(function)


def _check_updaters(backend: Backend) -> None:
    def descend(optimizer: Optimizer, start: Array, steps: int, state: Sequence[Array] | None = None) -> Tensor:
        x = backend.variable(start)
        updater = backend.updater(optimizer, [x])
        if state is not None:
            updater.load_state(state)
        for _ in range(steps):
            updater.descend(lambda: (ops.sum(x * x) / 2, None))
        return ops.to_numpy(x), updater.state()

    # The gradient is x. A first step that is scaled by it has a fixed length.
    first_steps = {"sgd": _X, "adam": np.sign(_X), "adagrad": np.sign(_X), "rmsprop": 10 * np.sign(_X)}
    for name, step in first_steps.items():
        optimizer = Optimizer(name, 0.01)
        after_one, state = descend(optimizer, _X, 1)
        require_close(after_one, _X - 0.01 * step, _STEP_TOLERANCE, f"{name} takes the step that torch's defaults give")
        resumed, _ = descend(optimizer, after_one, 2, state)
        require_close(resumed, descend(optimizer, _X, 3)[0], _EXACT, f"{name} resumes from its state")
    clipped, _ = descend(Optimizer("sgd", 1.0, clip_norm=0.5), _X, 1)
    require_close(clipped, _X - 0.5 * _X / np.linalg.norm(_X), _STEP_TOLERANCE, "clip_norm bounds the whole gradient")

    x = backend.variable(_X)
    updater = backend.updater(Optimizer("sgd"), [x], lambda gradients: [2 * each for each in gradients])
    extra = updater.descend(lambda: (ops.sum(x), "extra"), 0.25)
    require(extra == "extra", "descend returns the second result of the loss")
    require_close(x, _X - 0.5, _STEP_TOLERANCE, "descend applies `rate` and `combine`")


def _check_hooks(backend: Backend) -> None:
    x = backend.tensor(_X)
    scale = backend.variable(np.array(2.0))
    compiled = backend.compile(lambda x: x * scale)
    compiled(x)
    backend.assign(scale, np.array(5.0))
    require_close(compiled(x), 5 * _X, _EXACT, "a compiled function sees later assignments")

    program = backend.record(lambda x: [x * scale], [x])
    require_close(program.run(program.captured, backend.tensor(_W))[0], 5 * _W, _EXACT, "a recording replays")

    traced = backend.trace(lambda x: [ops.sin(x)], after=1)
    for values in (_X, _W, _X, _W[:2]):
        require_close(traced(values)[0], np.sin(values), _EXACT, "a trace gives what its function gives")

    run = backend.repeat(lambda total, row: total * row["factor"] + ops.sum(row["terms"]), capacity=3)
    total = run(backend.tensor(1.0), {"factor": np.array([2.0, 3.0]), "terms": np.ones((2, 2))})
    require_close(total, np.array((1 * 2 + 2) * 3 + 2), _EXACT, "repeat runs exactly the rows given")

    kernel = Kernel(lambda x: [ops.exp(x)], lambda arrays, _: ([np.exp(arrays[0])], []))
    gradient = backend.vjp(lambda x: backend.run_kernel(kernel, x)[0], [x], ops.ones_like(x))[0]
    require_close(gradient, np.exp(_X), _EXACT, "a kernel has the derivative of its formula")

    expected = uniform(numpy_ops, (2, 3), 7, _X)
    require_close(backend.uniform((2, 3), 7, x), expected, 0, "a seed gives the same draws on every backend")
