"""What the conformance checks share.

A promise is one sentence of a plugin interface's contract, such as "the weights sum to 1". Each `require` raises an
AssertionError that quotes the broken one, so that a plugin's author can mend it without reading the check.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from karush.core import ops, registry
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import get_backend, use_backend
from karush.core.errors import InputError
from karush.core.storage import Saveable, arguments_of

_TOLERANCES = {"float64": 1e-8, "float32": 2e-3}
"""How far tensors of each dtype may be from NumPy's float64. They allow for a formula that loses some digits."""
ROUNDING = 1e-9
"""How far two ways to compute one number in float64 may differ."""
SOLVE_TOLERANCE = 1e-7
"""The same, if one of them is an iteration that stops short of the last digits."""
DIFFERENCE_STEP = 1e-6
DIFFERENCE_TOLERANCE = 1e-4
"""The step of a central difference, and how far that may be from the derivative."""
CHECKED_ROWS = 7
"""The rows of a batch: few, and a number that no other axis is likely to have."""


def on_every_backend(check: Callable[[Backend], None]) -> None:
    """Run `check` with each installed backend as the default. A failure names the backend."""
    # With none installed, `get_backend` raises the error that says what to install.
    for name in registry.available("backend") or [get_backend().name]:
        with use_backend(name) as backend:
            try:
                check(backend)
            except AssertionError as error:
                raise AssertionError(f"On {name}: {error}") from error


def fresh(kind: str, component: Any, interface: type, /, **options: Any) -> Any:
    """A new instance from a registered name, a class or an instance. A module stays on the backend of its first use."""
    options = copy.deepcopy(options)
    if isinstance(component, str):
        warn_if_hidden(kind, component)
        made = registry.create(kind, component, **options)
    elif isinstance(component, interface):
        made = copy.deepcopy(component)
    else:
        made = component(**options)
    require(isinstance(made, interface), f"a {kind} is an instance of {interface.__name__}", f"it is {made!r}")
    return made


def warn_if_hidden(kind: str, name: str) -> None:
    """A built-in keeps its bare name, so a check by that name would pass without running a plugin's namesake."""
    specs = registry.components(kind)
    for full_name in specs:
        if name in specs and full_name.endswith(f":{name}"):
            warnings.warn(
                f"This checks the built-in {kind} {name!r}. For the plugin's, use {full_name!r}.", stacklevel=3
            )


def require(kept: object, promise: str, found: str = "") -> None:
    """Fail unless `kept`. `found` says what happened instead."""
    if not kept:
        detail = f", but {found}" if found else ""
        raise AssertionError(f"Broken promise: {promise}{detail}.")


def require_close(actual: Tensor, expected: Tensor, tolerance: float, promise: str) -> None:
    """The tolerance is absolute up to a size of 1, and relative above it."""
    actual = ops.to_numpy(actual).astype(float)
    expected = ops.to_numpy(expected).astype(float)
    require(actual.shape == expected.shape, promise, f"the shape is {actual.shape} and not {expected.shape}")
    if not actual.size:
        return
    errors = np.abs(actual - expected) / np.maximum(np.abs(expected), 1)
    # A NaN counts as the largest.
    worst = np.argmax(errors)
    found = f"it gave {actual.flat[worst]:.8g} in place of {expected.flat[worst]:.8g}"
    require(errors.flat[worst] <= tolerance, promise, found)


def require_storable(component: object) -> None:
    """The component is `Saveable`, or keeps each of its constructor's arguments in an attribute."""
    try:
        if not isinstance(component, Saveable):
            arguments_of(component)
    except InputError as error:
        require(False, "a model that holds it can be saved", f"it cannot: {str(error).rstrip('.')}")


def require_tensors(backend: Backend, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Array]) -> None:
    """`function` gives on tensors what it gives on NumPy arrays, in their dtype, with the right derivatives."""
    expected = function(*inputs)
    require(not any(ops.is_tensor(each) for each in expected), "NumPy in gives NumPy out")
    for dtype, tolerance in _TOLERANCES.items():
        outputs = function(*(backend.tensor(x, dtype) for x in inputs))
        for actual, wanted in zip(outputs, expected, strict=True):
            require(ops.is_tensor(actual) and ops.dtype(actual) == dtype, f"a {dtype} tensor in gives one out")
            require_close(actual, wanted, tolerance, f"{dtype} tensors give the values that NumPy arrays do")
    _require_derivatives(backend, function, inputs, [np.shape(each) for each in expected])


def _require_derivatives(
    backend: Backend,
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Array],
    output_shapes: Sequence[tuple[int, ...]],
) -> None:
    """Compare the gradient of a random sum of the outputs with a central difference, in a random direction."""
    random = np.random.default_rng(0)
    weights = [random.normal(size=shape) for shape in output_shapes]

    def weighted_sum(arguments: Sequence[Tensor]) -> Tensor:
        outputs = function(*arguments)
        return sum(ops.sum(ops.multiply(output, weight)) for output, weight in zip(outputs, weights, strict=True))

    variables = [backend.variable(x) for x in inputs]
    # The last term keeps the loss connected, so that a missing derivative shows as a wrong one.
    _, gradients = backend.gradients(lambda: weighted_sum(variables) + 0 * ops.sum(variables[0]), variables)
    for index, gradient in enumerate(gradients):
        direction = random.normal(size=inputs[index].shape)
        ahead = list(inputs)
        behind = list(inputs)
        ahead[index] = inputs[index] + DIFFERENCE_STEP * direction
        behind[index] = inputs[index] - DIFFERENCE_STEP * direction
        difference = (weighted_sum(ahead) - weighted_sum(behind)) / (2 * DIFFERENCE_STEP)
        slope = np.sum(ops.to_numpy(gradient) * direction)
        require_close(slope, difference, DIFFERENCE_TOLERANCE, "the derivative matches finite differences")
