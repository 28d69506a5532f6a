"""The path that every built-in node takes: solve on the host, report failures, then attach the derivative."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import get_backend
from karush.core.errors import InputError, SolveError, check_choice, check_options
from karush.core.node import Node, Solution, Status
from karush.toolkit.jit.kernels import for_kernels
from karush.toolkit.nodes.batching import Batch, Inputs
from karush.toolkit.nodes.jacobian import jacobian

Result = TypeVar("Result")
Attached: TypeAlias = tuple[Any, Callable[[], Tensor] | None]
"""The value, or a tuple of them, and a function that gives the multipliers if there are any."""

_LAST_OK = Status.DEGENERATE.value

ADVICE = {
    Status.NOT_FINITE: "its input, or the problem or its derivatives at the start, hold NaN or infinity",
    Status.INFEASIBLE: "it is infeasible: no point was found that meets the constraints",
    Status.UNBOUNDED: "it is unbounded: the objective keeps falling as u grows",
    Status.NOT_A_MINIMUM: "the point found is a maximum, a saddle or a plateau, so try another start, or starts=8",
    Status.NO_MULTIPLIERS: "no multipliers exist at the point found, so it has no derivative; restate the constraints",
    Status.NOT_CONVERGED: (
        "it did not converge, so try a better start, more iterations or another solver. If the answer lies on a kink "
        "of abs, max or a norm, state that term by constraints, or use nodes.Convex"
    ),
}


@attrs.frozen(eq=False)
class Plan:
    """How to solve one batch."""

    inputs: Sequence[Tensor]
    """All that the answer depends on, each with a row per sample or one shared row."""
    search: Callable[..., Sequence[Array]]
    """From the inputs in NumPy to each sample's status code and residual, and then the arrays of `findings`."""
    findings: Sequence[tuple[Sequence[int | None], str]]
    """The shape for one sample and the dtype of each array that `attach` needs."""
    attach: Callable[[Sequence[Tensor], Sequence[Tensor]], Attached]
    """From the inputs and the findings to the differentiable results."""


class HostNode(Node):
    """A node that is solved in NumPy, in float64. `on_failure` is "raise", or "mask" to give zeros instead."""

    input_ranks: Sequence[int] = (1,)
    on_failure: str = "raise"

    def __new__(cls, *_: Any, **options: Any) -> Any:
        check_options(cls.__init__, options)
        return super().__new__(cls)

    def __init__(self, *, on_failure: str = "raise") -> None:
        check_choice("on_failure", on_failure, ("raise", "mask"))
        self.on_failure = on_failure

    @abstractmethod
    def plan(self, batch: Batch) -> Plan: ...

    def solve(self, *inputs: Any, **options: Any) -> Solution:
        return self._with_batch(self._solution, inputs, options)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self._with_batch(self._value, inputs, options)

    def jacobian(self, *inputs: Any, argument: int | str = 0, **options: Any) -> Any:
        """The derivative of each sample's value in one input, with the axes (*batch, *value, *input)."""

        def differentiate(batch: Batch, **settings: Any) -> Any:
            name = batch.names[argument] if argument in range(len(batch.names)) else argument  # type: ignore[index]
            check_choice("argument", name, batch.names)
            return jacobian(partial(self._value, **settings), batch, str(name))

        return self._with_batch(differentiate, inputs, options)

    def arguments(self, *inputs: Any) -> tuple[Inputs, dict[str, Any]]:
        """A call's inputs by name, each with its rank for one sample, and the further keywords for `plan`."""
        if len(inputs) != len(self.input_ranks):
            ranks = tuple(self.input_ranks)
            raise InputError(f"{type(self).__name__} has input_ranks={ranks}, but got {len(inputs)} inputs.")
        return {f"input {index}": pair for index, pair in enumerate(zip(inputs, self.input_ranks, strict=True))}, {}

    def _with_batch(self, action: Callable[..., Result], inputs: Sequence[Any], options: Mapping[str, Any]) -> Result:
        try:
            named, settings = self.arguments(*inputs, **options)
        except TypeError as error:
            check_options(self.arguments, options)
            raise InputError(f"The call does not fit {type(self).__name__}: {error}") from error
        backend = get_backend(self, *(x for x, _ in named.values()))
        result: Result = backend.uncompiled(lambda: action(Batch(backend, named), **settings))()
        return result

    def _value(self, batch: Batch, **settings: Any) -> Any:
        return self._carry_out(batch, settings)[0]

    def _solution(self, batch: Batch, **settings: Any) -> Solution:
        value, multipliers, code, residual = self._carry_out(batch, settings)
        flags = batch.restore(code <= _LAST_OK, "bool"), batch.restore(code, "int64")
        return Solution(value, *flags, multipliers(), batch.restore(residual, "float64"))

    def _carry_out(self, batch: Batch, settings: Mapping[str, Any]) -> tuple[Any, Callable[[], Tensor], Tensor, Tensor]:
        check_choice("on_failure", self.on_failure, ("raise", "mask"))
        if self.unbuilt:
            self.build(batch.like)
        plan = self.plan(batch, **settings)
        rows = math.prod(batch.shape) if all(isinstance(length, int) for length in batch.shape) else None
        findings = [((), "int64"), ((), "float64"), *plan.findings]
        search = partial(_search, plan, type(self).__name__, batch.shape if rows else (), self.on_failure)
        outputs = [((rows, *shape), dtype) for shape, dtype in findings]
        code, residual, *found = batch.backend.host_call(search, plan.inputs, outputs)
        ok = code <= _LAST_OK if self.on_failure == "mask" and rows != 0 else None
        value, multipliers = plan.attach(plan.inputs if ok is None else [_shield(x, ok) for x in plan.inputs], found)

        def restore(x: Tensor) -> Tensor:
            return batch.restore(x if ok is None else ops.where(_along(ok, x), x, ops.zeros_like(x)))

        value = tuple(map(restore, value)) if isinstance(value, tuple) else restore(value)
        return (
            value,
            lambda: restore(multipliers() if multipliers else ops.expand_dims(residual)[:, :0]),
            code,
            residual,
        )


def _search(plan: Plan, node: str, shape: tuple[int, ...], on_failure: str, *inputs: Array) -> list[Array]:
    if not all(map(len, inputs)):
        findings = [((), "int64"), ((), "float64"), *plan.findings]
        return [np.zeros((0, *(length or 0 for length in sample)), dtype) for sample, dtype in findings]
    with np.errstate(all="ignore"):
        code, residual, *found = plan.search(*map(for_kernels, inputs))
    if np.count_nonzero(failed := code > _LAST_OK):
        if on_failure == "raise":
            raise SolveError(_describe(node, code, shape))
        # A failed sample takes the place of the first good one, so that its derivative is finite before it is dropped.
        for array in found:
            array[failed] = 0 if failed.all() else array[failed.argmin()]
    return [code, residual, *found]


def _describe(node: str, code: Array, shape: tuple[int, ...]) -> str:
    failed = np.flatnonzero(code > _LAST_OK)
    places = np.argwhere(code.reshape(shape if math.prod(shape) == len(code) > 1 else -1) > _LAST_OK).tolist()
    causes = [
        f"For sample {tuple(place) if place[1:] else place[0]}, {ADVICE[Status(code[index])]}."
        for index, place in zip(failed[:3], places, strict=False)
    ]
    advice = 'With on_failure="mask", failed samples give zeros and `solve` reports the status of each.'
    return " ".join([f"{node} failed on {len(failed)} of {len(code)} samples.", *causes, advice])


def _along(flags: Tensor, x: Tensor) -> Tensor:
    return ops.reshape(flags, (-1, *[1] * (len(x.shape) - 1)))


def _shield(x: Tensor, ok: Tensor) -> Tensor:
    """An input whose failed samples are constant copies of the first good one. No NaN passes either way."""
    if x.shape[0] == 1:
        return ops.where(ops.any(ok), x, ops.stop_gradient(x))
    donor = ops.take(ops.stop_gradient(x), ops.reshape(ops.argmax(ops.astype(ok, "int32")), (1,)))
    return ops.where(_along(ok, x), x, donor)
