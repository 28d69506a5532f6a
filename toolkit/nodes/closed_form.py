"""The base class of a node that has a solver of its own, such as a sort, a factorisation or a library call.

The subclass solves a batch in NumPy. It gives the derivative either directly, as a vector-Jacobian product, or as the
optimality conditions, from which the implicit function theorem gives it.
"""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_options
from karush.core.node import Status, is_ok
from karush.toolkit.jit.kernels import as_kernel_array
from karush.toolkit.nodes import roots
from karush.toolkit.nodes.batching import NodeBatch, NodeInputs, Shape, find_nan, replace_samples
from karush.toolkit.nodes.host_node import Attached, HostNode, Plan
from karush.toolkit.nodes.implicit import solve_by_inverse
from karush.toolkit.nodes.recording import example_inputs, record
from karush.toolkit.nodes.refusals import isolate_refusals, regular_stand_in

_NEAR_A_ROOT = 1e-4
"""An answer with a larger backward error is wrong. One with a smaller error is polished."""
_POLISHING_STEPS = 4


class ForwardResult(NamedTuple):
    """What `ClosedFormNode.forward` gives when it has more to say than the answer. Each array has a row per sample.

    Attributes:
        value: The answer u.
        code: Each sample's `Status`. By default a finite answer is optimal.
        residual: How far each answer is from optimal, which `Solution.residual` reports. By default it is 0.
        saved: Constants for the derivative, in the shapes of `saved_shapes`.

    Example:
        >>> import numpy as np
        >>> from karush import nodes
        >>> class SquareRoot(nodes.ClosedFormNode):
        ...     def forward(self, x):
        ...         code = np.where((x < 0).any(axis=1), nodes.Status.INFEASIBLE, nodes.Status.OPTIMAL)
        ...         return ForwardResult(np.sqrt(np.abs(x)), code)
        ...     def vjp(self, x, u, cotangent):
        ...         return cotangent / (2 * u)
        >>> SquareRoot(on_failure="mask").solve([[4.0], [-1.0]]).status.tolist()
        ['optimal', 'infeasible']
    """

    value: Array
    code: Array | None = None
    residual: Array | None = None
    saved: Sequence[Array] = ()


class ClosedFormNode(HostNode):
    """A node with its own solver: write `forward` in NumPy, and either `vjp` or `residual` in `karush.ops`.

    Karush adds batch axes, dtypes, statuses, masking, tracing and derivatives of every order. The parameters of
    `forward` are the node's inputs, and `input_ranks` gives the rank of each for one sample. One whose default is None
    may be left out of a call, and is then None in every method.

    Args:
        on_failure: "raise" for a `SolveError` that names the failed samples, or "mask" to give them zeros.

    Example:
        >>> import numpy as np
        >>> from karush import nodes, ops
        >>> class Normalize(nodes.ClosedFormNode):
        ...     def forward(self, x):
        ...         return x / x.sum(axis=1, keepdims=True)
        ...     def residual(self, x, u):
        ...         return u * ops.sum(x) - x
        >>> Normalize().jacobian(np.array([1.0, 3.0])).round(4)
        array([[ 0.1875, -0.0625],
               [-0.1875,  0.0625]])
    """

    residual: Callable[..., Tensor] | None = None
    """`residual(*inputs, u, *saved)` gives the optimality conditions of one sample, which are zero at the answer.

    There is one for each entry of u. Karush verifies and polishes the answer by them, and differentiates them.
    """
    vjp: Callable[..., Tensor | Sequence[Tensor | None]] | None = None
    """`vjp(*inputs, u, *saved, cotangent)` gives the gradient of sum(cotangent * u) in each input, for a batch.

    Higher derivatives come from differentiating it, with u as a function of the inputs. None stands for zeros.
    """
    vjp_on_host: Callable[..., Array | Sequence[Array | None]] | None = None
    """Optional, for speed: `vjp` on NumPy arrays. It serves on the CPU when no higher derivative is wanted."""
    multipliers: Callable[..., Tensor] | None = None
    """Optional. `multipliers(*inputs, u, *saved)` gives those of a batch, in the shape (samples, constraints)."""
    keeps_dtype: ClassVar[bool] = False
    """Whether `vjp`, `output` and `multipliers` get the caller's dtype, which is faster, in place of float64."""
    low_precision: frozenset[str] = frozenset()
    """During a call, the names of the inputs that came in floats shorter than float64, for a tolerance to allow for."""

    @abstractmethod
    def forward(self, *inputs: Any, **_: Any) -> Array | ForwardResult:
        """The answer u for a batch. Each input is a read-only float64 array with a row per sample, and has no NaN."""

    def value_shape(self, *shapes: Any, **_: Any) -> Shape:
        """The shape of one sample's u, from those of its inputs. By default it is the first input's.

        This is the place to refuse shapes and settings that do not fit, with an `InputError`.
        """
        first: Shape = shapes[0]
        return first

    def saved_shapes(self, *shapes: Any, **_: Any) -> Sequence[Shape]:
        """The shape for one sample of each array in `ForwardResult.saved`."""
        return ()

    def output(self, *arguments: Any, **_: Any) -> Tensor | tuple[Tensor, ...]:
        """`output(*inputs, u, *saved)` gives the node's value for a batch, in `karush.ops`. By default it is u."""
        return arguments[len(self.input_ranks)]

    def arguments(self, *inputs: Any, **keywords: Any) -> tuple[NodeInputs, dict[str, Any]]:
        """The inputs that a call gives, under the names that `forward` has for them."""
        signature = _signature_of(type(self).forward)
        parameters = signature.parameters
        if len(parameters) != len(self.input_ranks):
            raise InputError(
                f"{type(self).__name__} has input_ranks={tuple(self.input_ranks)}, but its forward takes "
                f"{tuple(parameters)}. Give a rank for each."
            )
        # Binding takes as long as a small solve, and most calls do not need it.
        if keywords or len(inputs) != len(parameters):
            check_options(self.forward, keywords)
            bound = signature.bind(*inputs, **keywords)
            bound.apply_defaults()
            inputs = tuple(bound.arguments.values())
        named = {
            name: (value, rank)
            for name, value, rank in zip(parameters, inputs, self.input_ranks, strict=True)
            if value is not None or parameters[name].default is not None
        }
        return named, {}

    def plan(self, batch: NodeBatch) -> Plan:
        """The node's methods, joined to one batch."""
        if (self.vjp is None) == (self.residual is None):
            raise InputError(f"{type(self).__name__} needs exactly one of the methods vjp and residual.")
        # The backward pass, or a trace, runs later, and must see the attributes as they are now.
        node = object.__new__(type(self))
        vars(node).update(vars(self), low_precision=batch.low_precision)
        call = _ClosedFormCall(node, batch)
        if self.residual is not None:
            return call.plan_by_residual()
        if self.backend is not None and self.parameters():
            raise InputError(
                f"{type(self).__name__} has trainable parameters, but vjp gives gradients only to inputs. "
                "Pass them as inputs, or write residual in place of vjp."
            )
        return call.plan_by_vjp()


@lru_cache(256)
def _signature_of(forward: Callable[..., object]) -> inspect.Signature:
    """The signature of a class's `forward`, without `self`."""
    return inspect.signature(partial(forward, None))


class _ClosedFormCall:
    """One call of a `ClosedFormNode`."""

    def __init__(self, node: Any, batch: NodeBatch) -> None:
        self._node = node
        self._batch = batch
        self._names = batch.names
        self._declared = _signature_of(type(node).forward).parameters
        shapes = self._with_omitted(batch.sample_shapes)
        self._shapes = [tuple(node.value_shape(*shapes)), *map(tuple, node.saved_shapes(*shapes))]
        self._dtype = batch.dtype if node.keeps_dtype else "float64"
        self._host_dtype = np.float32 if node.keeps_dtype and node.vjp and batch.dtype == "float32" else np.float64
        self._masks = node.on_failure == "mask"
        # Masking then has no good sample to put in place of the failed ones. A trace learns that too late.
        self._all_failed = False

    def plan_by_vjp(self) -> Plan:
        pullback = partial(self._pullback, self._node.vjp)
        on_host = None if self._node.vjp_on_host is None else partial(self._pullback, self._node.vjp_on_host)

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            u, *saved = found
            inputs = self._for_each_sample(inputs, u)
            if self._all_failed:
                u = self._batch.backend.with_pullback(u, inputs, _no_gradients, [])
            elif not self._batch.from_numpy:
                u = self._batch.backend.with_pullback(u, inputs, pullback, saved, on_host)
            return self._results(inputs, u, saved)

        return Plan(self._batch.inputs, self._forward, [(shape, self._dtype) for shape in self._shapes], attach)

    def plan_by_residual(self) -> Plan:
        batch = self._batch
        value_shape, *saved_shapes = self._shapes
        size = math.prod(value_shape)
        if not 0 < size <= roots.MAX_DENSE_UNKNOWNS:
            raise InputError(
                f"With a residual, u must have from 1 to {roots.MAX_DENSE_UNKNOWNS} entries, but has {size}."
            )
        sample = example_inputs(batch)
        sample += [ops.ones(shape, sample[0]) for shape in (*saved_shapes, (size,))]
        recording, captured = record(batch, self._flat_residual, sample)
        shared = (True, *batch.shared, *[False] * len(saved_shapes))

        def search(captured: Array, *inputs: Array) -> list[Array]:
            code, _, u, *saved = self._forward(*inputs)
            u = u.reshape(len(u), size)
            linearize = roots.linearization(recording, shared, [captured, *inputs, *saved], size)
            is_near = roots.backward_error(u, *linearize(u)) <= _NEAR_A_ROOT
            found = roots.find_roots(linearize, u, _POLISHING_STEPS)
            verdict = np.where(is_near | (found.code == Status.NOT_FINITE), found.code, Status.NOT_CONVERGED)
            # The node's own status stands, unless the residual shows a failure that it did not report.
            overruled = (code == Status.OPTIMAL) | (is_ok(code) & ~is_ok(verdict))
            code = np.where(overruled, verdict, code)
            self._note_codes(code)
            return [code, found.residual, found.value, found.inverse, *saved]

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            u, inverse, *saved = found
            equation = roots.root_equation(recording, shared, solve_by_inverse)
            u = equation.root(u, [inverse], [*(ops.astype(x, "float64") for x in inputs), *saved])
            u, *saved = (ops.astype(x, self._dtype) for x in (ops.reshape(u, (-1, *value_shape)), *saved))
            return self._results(self._for_each_sample(inputs[1:], u), u, saved)

        outputs = [(shape, "float64") for shape in ((size,), (size, size), *saved_shapes)]
        return Plan([captured, *batch.inputs], search, outputs, attach)

    def _forward(self, *inputs: Array) -> list[Array]:
        """The status codes, the residuals, u and the saved arrays."""
        results = isolate_refusals(self._forward_together, inputs, self._is_masked_refusal, self._not_finite)
        self._note_codes(results[0])
        return results

    def _note_codes(self, code: Array) -> None:
        self._all_failed = self._masks and not is_ok(code).any()

    def _is_masked_refusal(self, error: Exception) -> bool:
        """Where a failure is to raise, NumPy's own error says more than a status would."""
        return self._masks and isinstance(error, np.linalg.LinAlgError)

    def _not_finite(self, samples: int = 1) -> list[Array]:
        blanks = [np.zeros((samples, *shape), self._host_dtype) for shape in self._shapes]
        return [np.full(samples, Status.NOT_FINITE), np.full(samples, np.inf), *blanks]

    def _forward_together(self, *inputs: Array) -> list[Array]:
        samples = max(map(len, inputs))
        has_nan = find_nan(inputs, samples)
        nan_samples = np.count_nonzero(has_nan)
        if nan_samples == samples:
            return self._not_finite(samples)
        if nan_samples:
            inputs = tuple(replace_samples(inputs, has_nan))
        result = self._node.forward(*self._with_omitted([_read_only_rows(x, samples) for x in inputs]))
        if not isinstance(result, ForwardResult):
            result = ForwardResult(result)

        # The result may be a view of an input, which is read-only and so gets copied.
        arrays = [as_kernel_array(x, self._host_dtype) for x in (result.value, *result.saved)]
        code = np.zeros(samples, int) if result.code is None else np.asarray(result.code, int)
        residual = np.zeros(samples) if result.residual is None else np.asarray(result.residual, float)
        self._check_shapes(samples, arrays, code, residual)
        if nan_samples or not math.isfinite(np.vdot(arrays[0], arrays[0])):
            is_finite = np.isfinite(arrays[0].reshape(samples, -1)).all(axis=1)
            not_finite = has_nan | (is_ok(code) & ~is_finite)
            code = np.where(not_finite, Status.NOT_FINITE, code)
            residual = np.where(not_finite, np.inf, residual)
        return [code, residual, *arrays]

    def _check_shapes(self, samples: int, arrays: Sequence[Array], code: Array, residual: Array) -> None:
        name = type(self._node).__name__
        found = [array.shape for array in arrays]
        expected = [(samples, *shape) for shape in self._shapes]
        if found != expected:
            raise InputError(
                f"By value_shape and saved_shapes, {name}.forward must give the shapes {expected}, but gave {found}."
            )
        if not code.shape == residual.shape == (samples,):
            raise InputError(f"{name}.forward must give one status code and one residual for each sample.")

    def _pullback(
        self, vjp: Callable[..., Any], u: Tensor, cotangent: Tensor, kept: Sequence[Tensor], wanted: Sequence[int]
    ) -> list[Tensor]:
        inputs = kept[: len(self._names)]
        saved = kept[len(self._names) :]
        gradients = vjp(*self._with_omitted(inputs), u, *saved, cotangent)
        if not isinstance(gradients, (tuple, list)):
            gradients = [gradients]
        if len(gradients) != len(self._declared):
            raise InputError(f"vjp must give a gradient for each of {tuple(self._declared)}, or None in its place.")
        if len(gradients) > len(inputs):
            gradients = [each for name, each in zip(self._declared, gradients, strict=True) if name in self._names]
        return [_gradient_like(self._names[index], gradients[index], inputs[index]) for index in wanted]

    def _flat_residual(self, *arguments: Tensor) -> list[Tensor]:
        """From the inputs, the saved arrays and u as a vector, to the residual as a vector."""
        *others, vector = arguments
        inputs = self._with_omitted(others[: len(self._names)])
        saved = others[len(self._names) :]
        residual = self._node.residual(*inputs, ops.reshape(vector, self._shapes[0]), *saved)
        return [roots.flatten_residual(residual, vector)]

    def _results(self, inputs: Sequence[Tensor], u: Tensor, saved: Sequence[Tensor]) -> Attached:
        if self._all_failed:
            *inputs, u = map(regular_stand_in, (*inputs, u))
        arguments = (*self._with_omitted(inputs), u, *saved)
        multipliers = None if self._node.multipliers is None else partial(self._node.multipliers, *arguments)
        return self._node.output(*arguments), multipliers

    def _for_each_sample(self, inputs: Sequence[Tensor], u: Tensor) -> list[Tensor]:
        """The inputs in the working dtype, with a row for each sample. Autodiff sums a shared one's gradients."""
        tensors = [ops.astype(x, self._dtype) for x in inputs]
        if all(self._batch.shared) or not any(self._batch.shared):
            return tensors
        samples = ops.shape(u)[0]
        return [ops.broadcast_to(x, (samples, *x.shape[1:])) for x in tensors]

    def _with_omitted(self, values: Sequence[Any]) -> Sequence[Any]:
        """A value for each input that the call gave, with None for the others."""
        if len(values) == len(self._declared):
            return values
        by_name = dict(zip(self._names, values, strict=True))
        return [by_name.get(name) for name in self._declared]


def _read_only_rows(x: Array, samples: int) -> Array:
    """A view with a row for each sample. `x` may be the caller's own memory."""
    if len(x) != samples:
        return np.broadcast_to(x, (samples, *x.shape[1:]))
    view = x.view()
    view.setflags(write=False)
    return view


def _no_gradients(u: Tensor, cotangent: Tensor, inputs: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
    return [ops.zeros_like(inputs[index]) for index in wanted]


def _gradient_like(name: str, gradient: Tensor | None, x: Tensor) -> Tensor:
    if gradient is None:
        return ops.zeros_like(x)
    if tuple(gradient.shape[1:]) != tuple(x.shape[1:]):
        raise InputError(f"vjp must give {name} a gradient of the shape {tuple(x.shape)}, not {tuple(gradient.shape)}.")
    return gradient
