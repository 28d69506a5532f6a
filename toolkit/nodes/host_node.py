"""The path that every node takes: solve on the host, report failures, then attach the derivative.

The solve runs in NumPy and float64, outside autodiff, so it may use any algorithm or library. Its results come back
as constants, which the node then makes differentiable functions of its inputs.
"""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, TypeVar

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import get_backend
from karush.core.errors import InputError, SolveError, check_choice, check_options
from karush.core.node import Node, Solution, Status, is_ok
from karush.core.numpy_backend import NUMPY
from karush.toolkit.jit.kernels import as_kernel_array
from karush.toolkit.jit.tiers import note_node_call
from karush.toolkit.nodes.batching import NodeBatch, NodeInputs
from karush.toolkit.nodes.jacobian import jacobian

Result = TypeVar("Result")
Attached: TypeAlias = tuple[Tensor | tuple[Tensor, ...], Callable[[], Tensor] | None]
"""The value, or a tuple of them, and a function that gives the multipliers if there are any."""

ADVICE = {
    Status.NOT_FINITE: (
        "its input, or the problem or its derivatives at the start, hold NaN, infinity or a matrix that has no factors"
    ),
    Status.INFEASIBLE: "it is infeasible: no point was found that meets the constraints",
    Status.UNBOUNDED: "it is unbounded: the objective keeps falling as u grows",
    Status.NOT_A_MINIMUM: "the point found is a maximum, a saddle or a plateau, so try another start, or starts=8",
    Status.NO_MULTIPLIERS: "no multipliers exist at the point found, so it has no derivative; restate the constraints",
    Status.NOT_CONVERGED: (
        "it did not converge, so try a better start, more iterations or another solver. If the answer lies on a kink "
        "of abs, max or a norm, state that term by constraints, or use nodes.Convex"
    ),
}
"""What an error says of a sample with each failed status."""

_ON_FAILURE = ("raise", "mask")
_CODE_AND_RESIDUAL = (((), "int64"), ((), "float64"))
_MAX_SAMPLES_NAMED = 3


@attrs.frozen(eq=False)
class Plan:
    """How to solve one batch.

    Attributes:
        inputs: All that the answer depends on, each with a row for each sample or one shared row.
        search: From the inputs in NumPy to each sample's status code and residual, and then the `outputs`.
        outputs: The shape for one sample and the dtype of each array that `attach` needs.
        attach: From the inputs and the outputs, as tensors, to the differentiable results.
        objective: From the inputs and the value, as tensors, to each sample's objective.
        names: What errors call the first of the `inputs`. By default, those that are the batch's own have its names.
    """

    inputs: Sequence[Tensor]
    search: Callable[..., Sequence[Array]]
    outputs: Sequence[tuple[Sequence[int | None], str]]
    attach: Callable[[Sequence[Tensor], Sequence[Tensor]], Attached]
    objective: Callable[[Sequence[Tensor], Tensor], Tensor] | None = None
    names: Sequence[str] = ()


class _Outcome(NamedTuple):
    """The results of a plan. The value and the multipliers are in the caller's shapes.

    The code and the residual are flat, and are None if nobody asked for them.
    """

    value: Tensor | tuple[Tensor, ...]
    multipliers: Callable[[], Tensor]
    code: Tensor
    residual: Tensor
    objective: Tensor | None


class HostNode(Node):
    """A node that is solved in NumPy, in float64. A subclass gives a `Plan` for each batch.

    Args:
        on_failure: "raise" for a `SolveError` that names the failed samples, or "mask" to give them zeros.

    Example:
        >>> import numpy as np
        >>> class Rounded(HostNode):
        ...     def plan(self, batch):
        ...         def search(x):
        ...             return np.zeros(len(x), int), np.zeros(len(x)), x.round()
        ...         outputs = [(batch.sample_shapes[0], "float64")]
        ...         return Plan(batch.inputs, search, outputs, attach=lambda inputs, found: (found[0], None))
        >>> Rounded()([0.2, 1.7])
        array([0., 2.])
    """

    input_ranks: Sequence[int] = (1,)
    """The rank of each input for one sample. Any further leading axes are batch axes."""
    advice: Mapping[Status, str] = ADVICE
    """What an error says of a sample with each failed status."""
    quick_start: bool = False
    """Whether a process's first call leaves even cached kernels for the second to load, which takes some tenths of a
    second."""
    solves_in_numpy: ClassVar[bool] = False
    """Whether its plan needs no framework for NumPy inputs. They then stay in NumPy, which speeds up a small call."""

    def __new__(cls, *_: Any, **options: Any) -> Self:
        check_options(cls.__init__, options)
        return super().__new__(cls)

    def __init__(self, *, on_failure: str = "raise") -> None:
        check_choice("on_failure", on_failure, _ON_FAILURE)
        self.on_failure = on_failure

    @abstractmethod
    def plan(self, batch: NodeBatch) -> Plan:
        """How to solve this batch, and how to differentiate the answer."""

    def arguments(self, *inputs: Any) -> tuple[NodeInputs, dict[str, Any]]:
        """A call's inputs by name, each with its rank for one sample, and the further keywords for `plan`."""
        if len(inputs) != len(self.input_ranks):
            ranks = tuple(self.input_ranks)
            raise InputError(f"{type(self).__name__} has input_ranks={ranks}, but got {len(inputs)} inputs.")
        return {f"input {index}": pair for index, pair in enumerate(zip(inputs, self.input_ranks, strict=True))}, {}

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """The answer for each sample."""
        return self._with_batch(self._value, inputs, options, self.solves_in_numpy)

    def solve(self, *inputs: Any, **options: Any) -> Solution:
        """The answer for each sample, with its status, multipliers and residual."""
        return self._with_batch(self._solution, inputs, options, self.solves_in_numpy)

    def jacobian(self, *inputs: Any, argument: int | str = 0, **options: Any) -> Any:
        """The derivative of each sample's value in one input.

        Args:
            *inputs: As for a call.
            argument: The position or the name of the input.
            **options: As for a call.

        Returns:
            An array with the axes (*batch, *value, *input), or a tuple of them if the value is a tuple.
        """

        def differentiate(batch: NodeBatch, **settings: Any) -> Any:
            by_position: dict[int | str, str] = dict(enumerate(batch.names))
            name = by_position.get(argument, argument)
            check_choice("argument", name, batch.names)
            return jacobian(partial(self._value, **settings), batch, str(name))

        return self._with_batch(differentiate, inputs, options, numpy_suffices=False)

    def explain_failure(self, status: Status, inputs: Mapping[str, Array]) -> str:
        """What an error says of a failed sample, whose inputs are given by name."""
        with_nan = [repr(name) for name, x in inputs.items() if np.isnan(x).any()]
        if status == Status.NOT_FINITE and with_nan:
            return f"there is NaN in {' and '.join(with_nan)}"
        return self.advice[status]

    def _with_batch(
        self, action: Callable[..., Result], inputs: Sequence[Any], options: Mapping[str, Any], numpy_suffices: bool
    ) -> Result:
        try:
            named, settings = self.arguments(*inputs, **options)
        except TypeError as error:
            check_options(self.arguments, options)
            parameters = inspect.signature(self.arguments).parameters.values()
            keywords = ", ".join(f"{each.name}=" for each in parameters if each.kind is each.KEYWORD_ONLY)
            advice = f" These go only by keyword: {keywords}." if keywords else ""
            raise InputError(f"The call does not fit {type(self).__name__}: {error}.{advice}") from error
        values = [value for value, _ in named.values()]
        backend = get_backend(self, *values)
        holder = NUMPY if numpy_suffices and not any(map(ops.is_tensor, values)) else backend
        result: Result = backend.uncompiled(lambda: action(NodeBatch(holder, named), **settings))()
        return result

    def _value(self, batch: NodeBatch, **settings: Any) -> Any:
        return self._run_plan(batch, settings, with_status=False).value

    def _solution(self, batch: NodeBatch, **settings: Any) -> Solution:
        outcome = self._run_plan(batch, settings, with_status=True)
        return Solution(
            outcome.value,
            ok=batch.restore(is_ok(outcome.code), "bool"),
            code=batch.restore(outcome.code, "int64"),
            multipliers=outcome.multipliers(),
            residual=batch.restore(outcome.residual, "float64"),
            objective=outcome.objective,
        )

    def _run_plan(self, batch: NodeBatch, settings: Mapping[str, Any], with_status: bool) -> _Outcome:
        check_choice("on_failure", self.on_failure, _ON_FAILURE)
        if self.unbuilt:
            self.build(batch.like)
        plan = self.plan(batch, **settings)
        samples = batch.samples
        masks = self.on_failure == "mask"
        search = partial(self._search_and_report, plan, batch, masks)
        outputs = [((samples, *shape), dtype) for shape, dtype in (*_CODE_AND_RESIDUAL, *plan.outputs)]
        if with_status or masks or not plan.outputs:
            code, residual, *found = batch.backend.host_call(search, plan.inputs, outputs)
        else:
            # Each array that becomes a tensor costs as much as a small solve, and a failure would have raised.
            code = residual = None
            found = batch.backend.host_call(lambda *arrays: search(*arrays)[2:], plan.inputs, outputs[2:])

        ok = is_ok(code) if masks and samples != 0 else None
        inputs = plan.inputs if ok is None else [_replace_failed(x, ok) for x in plan.inputs]
        value, multipliers = plan.attach(inputs, found)

        def restore(rows: Tensor) -> Tensor:
            if ok is not None:
                rows = ops.where(_as_column(ok, rows), rows, ops.zeros_like(rows))
            return batch.restore(rows)

        def restore_multipliers() -> Tensor:
            return restore(multipliers() if multipliers else ops.expand_dims(residual)[:, :0])

        objective = restore(plan.objective(inputs, value)) if with_status and plan.objective else None
        value = tuple(map(restore, value)) if isinstance(value, tuple) else restore(value)
        return _Outcome(value, restore_multipliers, code, residual, objective)

    def _search_and_report(self, plan: Plan, batch: NodeBatch, masks: bool, *inputs: Array) -> list[Array]:
        if not all(map(len, inputs)):
            outputs = (*_CODE_AND_RESIDUAL, *plan.outputs)
            return [np.zeros((0, *(length or 0 for length in shape)), dtype) for shape, dtype in outputs]
        note_node_call(self.quick_start)
        with np.errstate(all="ignore"):
            code, residual, *found = plan.search(*map(as_kernel_array, inputs))
        ok = is_ok(code)
        if np.count_nonzero(ok) == len(ok):
            return [code, residual, *found]
        if not masks:
            raise SolveError(self._describe_failures(code, batch, _by_name(plan, batch, inputs)))
        # A failed sample copies the first good one, so that its derivative is finite before it is dropped.
        for array in found:
            array[~ok] = array[ok.argmax()] if ok.any() else 0
        return [code, residual, *found]

    def _describe_failures(self, code: Array, batch: NodeBatch, inputs: Mapping[str, Array]) -> str:
        batch_shape = batch.shape if batch.samples else ()
        failed = np.flatnonzero(~is_ok(code))
        # Under a transform such as `vmap`, the host sees more samples than the call did.
        has_several_axes = len(batch_shape) > 1 and math.prod(batch_shape) == len(code) > 1
        sentences = [f"{type(self).__name__} failed on {len(failed)} of {len(code)} samples."]
        for sample in failed[:_MAX_SAMPLES_NAMED]:
            place = tuple(map(int, np.unravel_index(sample, batch_shape))) if has_several_axes else sample
            own = {name: x[sample % len(x)] for name, x in inputs.items()}
            sentences.append(f"For sample {place}, {self.explain_failure(Status(code[sample]), own)}.")
        sentences.append('With on_failure="mask", failed samples give zeros and `solve` reports the status of each.')
        return " ".join(sentences)


def _by_name(plan: Plan, batch: NodeBatch, arrays: Sequence[Array]) -> dict[str, Array]:
    """Those of a search's arrays that have a name."""
    if plan.names:
        return dict(zip(plan.names, arrays, strict=False))
    names = {id(x): name for name, x in zip(batch.names, batch.inputs, strict=True)}
    return {names[id(x)]: array for x, array in zip(plan.inputs, arrays, strict=True) if id(x) in names}


def _as_column(flags: Tensor, like: Tensor) -> Tensor:
    """A flag for each sample, in a shape that broadcasts against `like`."""
    return ops.reshape(flags, (-1, *[1] * (len(like.shape) - 1)))


def _replace_failed(x: Tensor, ok: Tensor) -> Tensor:
    """An input whose failed samples are constant copies of the first good one. No NaN passes either way."""
    if x.shape[0] == 1:
        return ops.where(ops.any(ok), x, ops.stop_gradient(x))
    first_good = ops.reshape(ops.argmax(ops.astype(ok, "int32")), (1,))
    return ops.where(_as_column(ok, x), x, ops.take(ops.stop_gradient(x), first_good))
