"""Notes the TensorFlow operations that a function makes on its inputs, so that they can be compared and replayed.

The function is traced, and its graph is read operation by operation. Every other tensor that takes part, such as a
layer's weight, is lifted into one differentiable vector. The operations then make a pure function, and two recordings
with the same operations can share their compiled derivatives. All floats are float64.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import attrs
import numpy as np
import tensorflow as tf

from karush.backends.tensorflow import private
from karush.core.arrays import Tensor
from karush.core.derivatives import NEEDS_VALUES, Program
from karush.core.errors import InputError

_Source: TypeAlias = tuple[str, Any]
"""Where an operand comes from: an earlier value, a captured one, or a constant that is part of the program."""

_KEYWORDS = {("Squeeze", "squeeze_dims"): "axis"}
"""The attributes of operations that have another name in `tf.raw_ops`."""


@attrs.frozen
class _Operation:
    kind: str
    operands: tuple[_Source, ...]
    settings: tuple[tuple[str, Any], ...]


def record(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Program:
    shapes = tuple(tuple(x.shape) for x in inputs)
    graph, failure = _trace(function, shapes, tf.float64)
    if failure:
        # TensorFlow does not mix dtypes, so a function with float32 constants or layers is traced in float32.
        graph, failure = _trace(function, shapes, tf.float32)
    is_disallowed = isinstance(failure, tf.errors.OperatorNotAllowedInGraphError | NotImplementedError)
    if is_disallowed or "SymbolicTensor" in str(failure):
        raise InputError(NEEDS_VALUES) from failure
    if failure:
        raise failure
    recorder = _GraphRecorder(len(inputs))
    results = recorder.follow(graph, [("value", index) for index in range(len(inputs))])
    outputs = tuple(map(recorder.source, results))
    steps = tuple(recorder.steps)
    captured_shapes = tuple(tuple(x.shape) for x in recorder.captured)
    parts = [tf.reshape(x, [-1]) for x in recorder.captured]
    vector = tf.concat(parts, 0) if parts else tf.constant(np.zeros(0))
    return Program(partial(_replay, steps, outputs, captured_shapes), vector, (steps, outputs, captured_shapes, shapes))


def _trace(function: Callable[..., Any], shapes: Sequence[Any], dtype: Any) -> tuple[Any, Exception | None]:
    """The trace and the error that ended it. Were that raised, variables made on the way would stay uninitialised."""
    failures = []

    def guarded(*inputs: Tensor) -> Any:
        try:
            return function(*inputs)
        except (TypeError, ValueError, NotImplementedError, AttributeError) as error:
            failures.append(error)

    signature = [tf.TensorSpec(shape, dtype) for shape in shapes]
    trace = tf.function(guarded, signature, autograph=False).get_concrete_function()
    return trace.graph, next(iter(failures), None)


class _GraphRecorder:
    """An operation that no input reaches just runs. Its result is captured if a later one mixes it with an input."""

    def __init__(self, input_count: int) -> None:
        self.steps: list[_Operation] = []
        self.captured: list[Tensor] = []
        self._value_count = input_count

    def follow(self, graph: Any, inputs: Sequence[Any]) -> list[Any]:
        """The graph's outputs. Each is a source if it depends on an input, and otherwise a value."""
        # A tape sees a variable only if it is read as one, and not through its handle.
        variables = {id(variable.handle): variable for variable in graph.variables}
        given = [*inputs, *(variables.get(id(x), x) for x in graph.external_captures)][: len(graph.inputs)]
        known = {placeholder.name: value for placeholder, value in zip(graph.inputs, given, strict=True)}
        for operation in graph.get_operations():
            if operation.outputs and operation.outputs[0].name not in known:
                results = self._visit(operation, [known[x.name] for x in operation.inputs])
                known.update(zip((x.name for x in operation.outputs), results, strict=True))
        return [known[x.name] for x in graph.outputs]

    def source(self, value: Any, fixed: bool = False) -> _Source:
        """Where the replay finds a value. Integers, and floats that are `fixed`, are constants if they can be."""
        if isinstance(value, tuple):
            return value
        if fixed or not tf.as_dtype(value.dtype).is_floating:
            constant = tf.get_static_value(value)
            if constant is not None:
                return "constant", (np.asarray(constant).tobytes(), constant.dtype.name, constant.shape)
            self.captured.append(tf.cast(value, tf.float64))
            return "cast", (len(self.captured) - 1, _wide_dtype(value.dtype))
        self.captured.append(tf.cast(value, tf.float64))
        return "captured", len(self.captured) - 1

    def _visit(self, operation: Any, operands: list[Any]) -> Sequence[Any]:
        kind = operation.type
        if kind == "Const":
            return [_widen(np.asarray(tf.get_static_value(operation.outputs[0])))]
        if kind.endswith("PartitionedCall"):
            return self.follow(private.called_graph(operation), operands)
        if kind in ("Identity", "IdentityN"):
            return operands
        if kind in ("ReadVariableOp", "ResourceGather"):
            value = _widen(tf.convert_to_tensor(operands[0]))
            if kind == "ReadVariableOp":
                return [value]
            return self._apply("GatherV2", [value, operands[1], np.int32(0)], (), 1)
        if kind == "SplitV" and all(part.shape.is_fully_defined() for part in operation.outputs):
            return self._split_by_slices(operands[0], int(operands[2]), [part.shape for part in operation.outputs])
        if any(attribute.type == "func" for attribute in operation.op_def.attr):
            raise InputError(f"{NEEDS_VALUES} This one holds the control flow {kind}.")
        settings = tuple((keyword, _as_hashable(operation.get_attr(name))) for name, keyword in _settings(kind).items())
        return self._apply(kind, operands, settings, len(operation.outputs))

    def _split_by_slices(self, whole: Any, axis: int, shapes: Sequence[Any]) -> list[Any]:
        """In a graph, the parts of an uneven split that is vectorised over a batch can come out in the wrong shape."""
        parts: list[Any] = []
        begin = np.zeros(len(shapes[0]), np.int32)
        for shape in shapes:
            end = begin + np.array(shape, np.int32)
            parts += self._apply("StridedSlice", [whole, begin.copy(), end, np.ones_like(begin)], (), 1)
            begin[axis] += shape[axis]
        return parts

    def _apply(self, kind: str, operands: list[Any], settings: Any, count: int) -> Sequence[Any]:
        if not any(isinstance(operand, tuple) for operand in operands):
            return _run(kind, list(map(_widen, operands)), settings)
        if "PyFunc" in kind:
            raise InputError(f"{NEEDS_VALUES} This one calls the host, which has no derivative.")
        if kind == "Pow" and isinstance(operands[1], np.ndarray) and np.array_equal(operands[1], 2):
            # The third derivative of a power of 2 is 0 / 0 at zero, which is where a variable on its bound is.
            return self._apply("Square", operands[:1], (), count)
        # A constant exponent keeps the logarithm of the base out of the derivatives.
        sources = (self.source(x, fixed=kind == "Pow" and index == 1) for index, x in enumerate(operands))
        self.steps.append(_Operation(kind, tuple(sources), settings))
        self._value_count += count
        return [("value", index) for index in range(self._value_count - count, self._value_count)]


def _wide_dtype(dtype: Any) -> Any:
    return tf.float64 if dtype.is_floating else dtype


def _widen(value: Tensor) -> Tensor:
    if isinstance(value, np.ndarray):
        return value.astype(np.float64) if value.dtype.kind == "f" else value
    return tf.cast(value, _wide_dtype(value.dtype))


def _as_hashable(setting: Any) -> Any:
    if isinstance(setting, list):
        return tuple(map(_as_hashable, setting))
    if hasattr(setting, "unknown_rank"):
        return tuple(tf.TensorShape(setting))
    return _wide_dtype(setting) if isinstance(setting, tf.DType) else setting


@cache
def _definition(kind: str) -> Any:
    return tf.Graph().op_def_for_type(kind)


@cache
def _settings(kind: str) -> dict[str, str]:
    """The attributes of an operation that do not follow from its operands, each with its keyword in Python."""
    parameters = inspect.signature(getattr(tf.raw_ops, kind)).parameters
    keywords = {each.name: _KEYWORDS.get((kind, each.name), each.name) for each in _definition(kind).attr}
    return {name: keyword for name, keyword in keywords.items() if keyword in parameters}


def _run(kind: str, operands: Sequence[Tensor], settings: Sequence[tuple[str, Any]]) -> list[Tensor]:
    function = getattr(tf.raw_ops, kind)
    slots = _definition(kind).input_arg
    remaining = [tf.convert_to_tensor(operand) for operand in operands]
    arguments = dict(settings)
    for name, slot in zip(inspect.signature(function).parameters, slots, strict=False):
        takes_a_list = slot.number_attr or slot.type_list_attr
        if takes_a_list:
            # It takes all operands but one for each other slot.
            arguments[name] = [remaining.pop(0) for _ in range(len(operands) - len(slots) + 1)]
        else:
            arguments[name] = remaining.pop(0)
    return list(tf.nest.flatten(function(**arguments)))


def _replay(
    steps: Sequence[_Operation], outputs: Sequence[_Source], shapes: Sequence[Any], vector: Tensor, *inputs: Tensor
) -> list[Tensor]:
    parts = tf.split(vector, [math.prod(shape) for shape in shapes]) if shapes else ()
    captured = [tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]
    values = list(inputs)

    def fetch(source: _Source) -> Tensor:
        match source:
            case "constant", (content, dtype, shape):
                return tf.constant(np.frombuffer(content, dtype).reshape(shape))
            case "cast", (index, dtype):
                return tf.cast(captured[index], dtype)
            case "captured", index:
                return captured[index]
        return values[source[1]]

    for step in steps:
        values += _run(step.kind, [fetch(source) for source in step.operands], step.settings)
    return [fetch(source) for source in outputs]
