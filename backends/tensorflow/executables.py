"""Runs a trace under XLA by a name that stands for its content.

TensorFlow never frees an executable. So traces that differ only in the variables and tensors that they capture, as
those of two fits of one shape do, share one. That also spares the second fit its compilation.
"""

import copy
import hashlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from karush.backends.tensorflow import private

PREFIX = "karush"
"""Under another prefix, everything is compiled anew."""


class _OperationInput(NamedTuple):
    """An input of an operation, in terms that do not depend on any name."""

    is_control: bool
    producer: int
    output: str


def is_refusal(error: tf.errors.InvalidArgumentError) -> bool:
    """Whether XLA lacks an operation. It says so while compiling, before anything has run."""
    return "unsupported operations" in error.message


def shared_executable(trace: Any) -> Callable[..., Any]:
    """`trace` for tensors of the shapes that it was made for. The call has no derivative."""
    library = {function.signature.name: function for function in trace.graph.as_graph_def().library.function}
    definition = copy.deepcopy(trace.function_def)
    private.require_xla(definition)
    name = _register(definition, library).encode()

    def call(*arguments: Any) -> Any:
        inputs = [*map(tf.convert_to_tensor, tf.nest.flatten(arguments)), *trace.captured_inputs]
        outputs = private.call_by_name(name, inputs, len(trace.outputs))
        return tf.nest.pack_sequence_as(trace.structured_outputs, outputs)

    return call


def _register(function: Any, library: Mapping[str, Any]) -> str:
    """Rename a `FunctionDef` and all that it calls by their content, and give them to the runtime."""
    for node in function.node_def:
        for value in node.attr.values():
            called_functions = [value.func] if value.HasField("func") else value.list.func
            for called in called_functions:
                called.name = _register(copy.deepcopy(library[called.name]), library)
    name = f"{PREFIX}_{_digest(function)}"
    function.signature.name = name
    private.register_function(function)
    return name


def _digest(function: Any) -> str:
    """A digest of the operations and how they connect, whatever they are called."""
    arguments = function.signature.input_arg
    numbers = {each.name: number for number, each in enumerate([*arguments, *function.node_def])}

    def source(text: str) -> _OperationInput:
        name, _, output = text.lstrip("^").partition(":")
        return _OperationInput(text.startswith("^"), numbers[name], output)

    def inputs(node: Any) -> list[_OperationInput]:
        # Control inputs come last, in no fixed order.
        sources = [source(text) for text in node.input]
        return [each for each in sources if not each.is_control] + sorted(each for each in sources if each.is_control)

    def settings(attributes: Any) -> list[tuple[str, bytes]]:
        kept = sorted(key for key in attributes if key not in private.BOOKKEEPING_ATTRIBUTES)
        return [(key, attributes[key].SerializeToString(deterministic=True)) for key in kept]

    content = (
        settings(function.attr),
        [argument.type for argument in arguments],
        [(node.op, node.device, inputs(node), settings(node.attr)) for node in function.node_def],
        [source(function.ret[output.name]) for output in function.signature.output_arg],
        sorted(map(source, function.control_ret.values())),
    )
    return hashlib.sha256(repr(content).encode()).hexdigest()
