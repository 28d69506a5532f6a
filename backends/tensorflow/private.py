"""Every private name of TensorFlow and Keras that Karush uses, each with what takes its place if a version lacks it.

Most are here for speed, and without them Karush gives the same results more slowly. Three features have no public
form, and are refused if their names are missing: forward mode through a node, a `tf.function` inside a node's methods,
and a fit in the scope of a strategy. Call these as `private.name(...)`, so that the tests can hide the names and load
this again.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from karush.backends import find_private
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError

_CONTEXT = "tensorflow.python.eager.context"
_FRAMEWORK = "tensorflow.python.framework.ops"

_context = find_private(f"{_CONTEXT}:context")
_EagerTensor = find_private(f"{_FRAMEWORK}:EagerTensor")
_shared_array = find_private(f"{_FRAMEWORK}:EagerTensor._numpy")
_shape_tuple = find_private(f"{_FRAMEWORK}:EagerTensor._shape_tuple")
_gradient_registry = find_private(f"{_FRAMEWORK}:gradient_registry._registry")
_get_function = find_private(f"{_FRAMEWORK}:Graph._get_function")
_could_possibly_record = find_private("tensorflow.python.eager.record:could_possibly_record")
_should_record_backprop = find_private("tensorflow.python.eager.record:should_record_backprop")
_pack_tangents = find_private("tensorflow.python.eager.forwardprop_util:pack_tangents")
_push_forwardprop_state = find_private("tensorflow.python.eager.forwardprop_util:push_forwardprop_state")
_SCOPE_STACKS = ("_distribution_strategy_stack", "_variable_creator_stack")
_has_scope_stacks = all(find_private(f"{_FRAMEWORK}:Graph.{name}") for name in _SCOPE_STACKS)

can_call_by_name = _context is not None and all(
    find_private(f"{_CONTEXT}:Context.{name}") for name in ("call_function", "has_function", "add_function_def")
)
"""Whether `call_by_name` and `register_function` work."""


# Small calls from a node's solver. With the public conversions and calls, a node takes nearly twice as long.


def tensor_on(array: Array, device: str) -> Tensor:
    if _EagerTensor is not None:
        return _EagerTensor(array, device)
    with tf.device(device):
        return tf.convert_to_tensor(array)


def array_of(tensor: Tensor) -> Array:
    """The values of an eager tensor, which may share its memory."""
    array: Array = tensor.numpy() if _shared_array is None else _shared_array(tensor)
    return array


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    if _shape_tuple is None or isinstance(tensor, tf.Variable):
        return tuple(tensor.shape)
    shape: tuple[int, ...] = _shape_tuple(tensor)
    return shape


# Functions by name. With these, fits of one shape share an executable, and later ones run two to six times as fast.


def call_by_name(name: bytes, inputs: Sequence[Tensor], output_count: int) -> list[Tensor]:
    """Run a function that the runtime knows. The call has no derivative."""
    outputs: list[Tensor] = _context().call_function(name, inputs, output_count)
    return outputs


def register_function(definition: Any) -> None:
    """Give the runtime a `FunctionDef`, unless it has one of that name."""
    if not _context().has_function(definition.signature.name):
        _context().add_function_def(definition)


def forget_custom_gradients() -> None:
    """Unregister those of the graph being traced. TensorFlow would keep each for ever, and so the graph's data."""
    if _gradient_registry is None:
        return
    for operation in tf.compat.v1.get_default_graph().get_operations():
        if operation.type == "IdentityN" and "_gradient_op_type" in operation.node_def.attr:
            _gradient_registry.pop(operation.node_def.attr["_gradient_op_type"].s.decode(), None)


BOOKKEEPING_ATTRIBUTES = ("_gradient_op_type", "_class")
"""The attributes of an operation that differ between equal traces, and do not change what it computes."""


def require_xla(definition: Any) -> None:
    """What `jit_compile=True` does, for a `FunctionDef`."""
    definition.attr["_XlaMustCompile"].b = True


def output_shapes(operation: Any) -> Sequence[Any]:
    """What `as_graph_def(add_shapes=True)` has noted on a `NodeDef`."""
    shapes: Sequence[Any] = operation.attr["_output_shapes"].list.shape
    return shapes


# Which derivatives are being recorded. Where none is, compiled host code makes eager calls two to five times as fast.


def may_record() -> bool:
    """Whether any tape or accumulator is recording."""
    return _could_possibly_record is None or bool(_could_possibly_record())


def may_be_watched(tensors: Sequence[Tensor]) -> bool:
    """Whether a tape is recording what is done with any of the tensors."""
    return _should_record_backprop is None or bool(_should_record_backprop(tensors))


def may_have_tangents(tensors: Sequence[Tensor]) -> bool:
    """Whether an accumulator of forward mode follows any of the tensors."""
    return _pack_tangents is None or bool(_pack_tangents(list(tensors)).tangents)


def tapes_recording() -> AbstractContextManager[Any]:
    """A block in which new tapes record, as they otherwise do not while forward mode works out a tangent."""
    if _push_forwardprop_state is not None:
        block: AbstractContextManager[Any] = _push_forwardprop_state()
        return block
    probe = tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch(probe)
        doubled = 2 * probe
    if tape.gradient(doubled, probe) is None:
        raise _unsupported("Forward mode through a node", "Use a GradientTape.")
    return nullcontext()


# Features that have no public form.


def called_graph(operation: Any) -> Any:
    """The graph that a `PartitionedCall` runs."""
    if _get_function is None:
        raise _unsupported("A tf.function inside a node's methods", "Call the plain Python function.")
    return _get_function(operation.graph, operation.get_attr("f").name).graph


def has_runtime_started() -> bool:
    """Whether an operation has run, after which a new strategy for several workers may fail."""
    return _context is not None and bool(getattr(_context(), "_initialized", False))


@contextmanager
def outside_strategy() -> Iterator[None]:
    """A block in which no strategy is in scope, so that each new variable is the worker's own."""
    if not _has_scope_stacks:
        if tf.distribute.has_strategy():
            raise _unsupported("A fit in a strategy's scope", "Set TF_CONFIG, and fit outside any scope.")
        yield
        return
    graph = tf.compat.v1.get_default_graph()
    stacks = {name: getattr(graph, name) for name in _SCOPE_STACKS}
    for name in stacks:
        setattr(graph, name, [])
    try:
        yield
    finally:
        for name, stack in stacks.items():
            setattr(graph, name, stack)


def use_current_strategy(optimizer: Any) -> None:
    """A Keras optimiser that was made in a strategy's scope would try to sum the gradients once more."""
    optimizer._distribution_strategy = tf.distribute.get_strategy()


def allow_any_arguments(layer: Any) -> None:
    """Let a Keras layer take numbers and None by position, as a node does."""
    layer._allow_non_tensor_positional_args = True


def _unsupported(feature: str, advice: str) -> InputError:
    return InputError(f"{feature} is not supported with TensorFlow {tf.__version__}. {advice}")
