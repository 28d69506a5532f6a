"""What the conformance checks share."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from karush.core import ops, registry
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import get_backend, use_backend
from karush.core.errors import InputError
from karush.core.storage import Saveable, arguments_of


def on_every_backend(check: Callable[[Backend], None]) -> None:
    for name in registry.available("backend") or [get_backend().name]:
        with use_backend(name) as backend:
            try:
                check(backend)
            except AssertionError as error:
                raise AssertionError(f"On {name}: {error}") from error


def fresh(kind: str, component: Any, interface: type, /, **options: Any) -> Any:
    """A new instance, since a module stays on the backend of its first use."""
    options = copy.deepcopy(options)
    if isinstance(component, str):
        made = registry.create(kind, component, **options)
    else:
        made = copy.deepcopy(component) if isinstance(component, interface) else component(**options)
    require(isinstance(made, interface), f"a {kind} is an instance of {interface.__name__}", f"it is {made!r}")
    return made


def require(kept: object, promise: str, found: str = "") -> None:
    if not kept:
        raise AssertionError(f"Broken promise: {promise}{f', but {found}' if found else ''}.")


def require_close(actual: Tensor, expected: Tensor, tolerance: float, promise: str) -> None:
    """The tolerance is absolute up to a size of 1, and relative above it."""
    actual, expected = (ops.to_numpy(each).astype(float) for each in (actual, expected))
    require(actual.shape == expected.shape, promise, f"the shape is {actual.shape} and not {expected.shape}")
    errors = np.abs(actual - expected) / np.maximum(np.abs(expected), 1)
    for worst in np.argsort(errors, axis=None)[-1:]:
        found = f"it gave {actual.flat[worst]:.8g} in place of {expected.flat[worst]:.8g}"
        require(errors.flat[worst] <= tolerance, promise, found)


def require_storable(component: object) -> None:
    try:
        if not isinstance(component, Saveable):
            arguments_of(component)
    except InputError as error:
        require(False, "a model that holds it can be saved", f"it cannot: {str(error).rstrip('.')}")


def require_tensors(backend: Backend, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Array]) -> None:
    """`function` gives on tensors what it gives on NumPy arrays, in their dtype, with the right derivatives."""
    expected = function(*inputs)
    require(not any(map(ops.is_tensor, expected)), "NumPy in gives NumPy out")
    for dtype, tolerance in (("float64", 1e-8), ("float32", 2e-3)):
        for actual, wanted in zip(function(*(backend.tensor(x, dtype) for x in inputs)), expected, strict=True):
            require(ops.is_tensor(actual) and ops.dtype(actual) == dtype, f"a {dtype} tensor in gives one out")
            require_close(actual, wanted, tolerance, f"{dtype} tensors give the values that NumPy arrays do")

    random = np.random.default_rng(0)
    weights = [random.normal(size=np.shape(each)) for each in expected]

    def total(*arguments: Tensor) -> Tensor:
        return sum(ops.sum(ops.multiply(*pair)) for pair in zip(function(*arguments), weights, strict=True))

    variables = [backend.variable(x) for x in inputs]
    # The last term keeps the loss connected, so that a missing derivative shows as a wrong one.
    _, gradients = backend.gradients(lambda: total(*variables) + 0 * ops.sum(variables[0]), variables)
    for index, gradient in enumerate(gradients):
        step = 1e-6 * random.normal(size=inputs[index].shape)
        ahead, behind = (total(*inputs[:index], inputs[index] + each, *inputs[index + 1 :]) for each in (step, -step))
        slope = np.sum(ops.to_numpy(gradient) * step)
        require_close(slope / 1e-6, (ahead - behind) / 2e-6, 1e-4, "the derivative matches finite differences")
