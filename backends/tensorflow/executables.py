"""Runs a trace under XLA by a name that stands for its content.

TensorFlow never frees an executable. So traces that differ only in the variables and tensors that they capture, as
those of two fits of one shape do, share one. That also spares the second fit its compilation.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.function.capture import capture_container
from tensorflow.python.eager.context import context
from tensorflow.python.framework.ops import gradient_registry

PREFIX = "karush"
"""Under another prefix, everything is compiled anew."""


def executable(trace: Any) -> Callable[..., Any]:
    """`trace` for tensors of the shapes that it was made for. The call has no derivative."""
    library = {each.signature.name: each for each in trace.graph.as_graph_def().library.function}
    top = _copied(trace.function_def)
    top.attr["_XlaMustCompile"].b = True
    name = _registered(top, library)

    def call(*arguments: Any) -> Any:
        inputs = [*map(tf.convert_to_tensor, tf.nest.flatten(arguments)), *trace.captured_inputs]
        outputs = context().call_function(name.encode(), inputs, len(trace.outputs))
        return tf.nest.pack_sequence_as(trace.structured_outputs, outputs)

    return call


@contextmanager
def capturing_all() -> Iterator[None]:
    """A trace would otherwise hold the values of small tensors, and so differ from one data set to the next."""
    usual, capture_container._EAGER_CONST_THRESHOLD = capture_container._EAGER_CONST_THRESHOLD, -1
    try:
        yield
    finally:
        capture_container._EAGER_CONST_THRESHOLD = usual


def forget_custom_gradients() -> None:
    """Those of the graph being traced. TensorFlow would keep each, and with it the graph and its data, for ever."""
    for operation in tf.compat.v1.get_default_graph().get_operations():
        if operation.type == "IdentityN" and "_gradient_op_type" in (attributes := operation.node_def.attr):
            gradient_registry._registry.pop(attributes["_gradient_op_type"].s.decode(), None)


def _registered(function: Any, library: Mapping[str, Any]) -> str:
    for value in (value for node in function.node_def for value in node.attr.values()):
        for called in [value.func] if value.HasField("func") else value.list.func:
            called.name = _registered(_copied(library[called.name]), library)
    function.signature.name = name = f"{PREFIX}_{_digest(function)}"
    if not context().has_function(name):
        context().add_function_def(function)
    return name


def _digest(function: Any) -> str:
    """Of the operations and how they connect, whatever they are called."""
    arguments, nodes = function.signature.input_arg, function.node_def
    numbers = {each.name: number for number, each in enumerate([*arguments, *nodes])}

    def source(text: str) -> tuple[bool, int, str]:
        name, _, output = text.lstrip("^").partition(":")
        return text.startswith("^"), numbers[name], output

    def settings(attributes: Any) -> list[tuple[str, bytes]]:
        kept = sorted(key for key in attributes if key not in ("_gradient_op_type", "_class"))
        return [(key, attributes[key].SerializeToString(deterministic=True)) for key in kept]

    content = (
        settings(function.attr),
        [each.type for each in arguments],
        [(node.op, node.device, _in_order([*map(source, node.input)]), settings(node.attr)) for node in nodes],
        [source(function.ret[each.name]) for each in function.signature.output_arg],
        sorted(map(source, function.control_ret.values())),
    )
    return hashlib.sha256(repr(content).encode()).hexdigest()


def _in_order(sources: list[tuple[bool, int, str]]) -> list[tuple[bool, int, str]]:
    """Control inputs come last, in no fixed order."""
    return [each for each in sources if not each[0]] + sorted(each for each in sources if each[0])


def _copied(function: Any) -> Any:
    return FunctionDef.FromString(function.SerializeToString())
