"""Turns a function into a list of its primitive operations, which run without the dispatch of `torch.func`.

The operations are noted as one call makes them, and written out as Python by `torch.fx`. torch's own `make_fx` would do
the same, but patches `torch.nn.Module` for all threads while it runs.
"""

import contextvars
import itertools
import operator
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import torch
from torch import Tensor, fx

from karush.backends.torch import modes, ops, private
from karush.core.arrays import Array

_aten = torch.ops.aten
_TAKE_A_SHAPE = {_aten.view.default, _aten.expand.default, _aten.permute.default}
_ALIASES = {_aten.alias.default, _aten.detach.default}
_VIEWS = {*_TAKE_A_SHAPE, private.untracked_view, _aten.slice.Tensor, _aten.transpose.int, _aten.t.default}
_NEUTRAL_OPERANDS = {_aten.mul.Tensor: 1, _aten.add.Tensor: 0}
_METHODS = {
    *_TAKE_A_SHAPE,
    *(getattr(_aten, name).default for name in ("exp", "log", "neg", "bmm", "unsqueeze")),
    *(getattr(_aten, name).Tensor for name in ("add", "div", "mul", "sub")),
    *(_aten.mul.Scalar, _aten.pow.Tensor_Scalar, _aten.select.int, _aten.squeeze.dim, _aten.sum.dim_IntList),
}
"""Operators whose tensor method has the same name and arguments, and is reached in half the time."""

_lock = threading.RLock()
"""torch keeps a flag for the whole process while a thread's operations are observed."""


class TorchTrace:
    """A function of tensors of fixed shapes, traced after it has been called `after` times. It has no derivative."""

    def __init__(self, function: Callable[..., Any], after: int) -> None:
        self._function = function
        self._eager_calls_left = after
        self._traced: Callable[..., Any] | None = None

    def on_host(self, arrays: Sequence[Array]) -> list[Array]:
        """The same for NumPy arrays. As no tensor escapes, a trace may run in inference mode, which is faster."""
        with torch.no_grad() if self._traced is None else torch.inference_mode():
            results = self(*[torch.from_numpy(ops.shareable(x)).contiguous() for x in arrays])
            return [result.numpy() for result in results]

    def __call__(self, *inputs: Tensor) -> Any:
        if self._traced is not None:
            return self._traced(*inputs)
        if modes.has_saved_tensor_hooks():
            return _in_new_thread(self, inputs)
        self._eager_calls_left -= 1
        # Exactly one call traces. Other threads carry on eagerly meanwhile.
        if self._eager_calls_left == -1:
            self._traced = _trace(self._function, [x.detach().clone() for x in inputs])
        return (self._traced or self._function)(*inputs)


def _in_new_thread(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
    """Hooks on saved tensors belong to a thread, and torch has no way to suspend them."""
    stream = torch.cuda.current_stream(inputs[0].device) if inputs[0].is_cuda else None

    def run() -> Any:
        with torch.no_grad():
            if stream is None:
                return function(*inputs)
            with torch.cuda.stream(stream):
                return function(*inputs)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, run).result()


def _trace(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[..., Any] | None:
    builder = _GraphBuilder(inputs)
    observing = private.observing(builder.add_operation)
    if observing is None:
        return None
    with _lock, observing:
        results = function(*inputs)
    graph = builder.graph
    graph.output(builder.as_argument(results))
    graph.eliminate_dead_code()
    writes_in_place = any(node.op == "call_function" and node.is_impure() for node in graph.nodes)
    if not writes_in_place:
        _fold_constants(graph, builder.constants)
        _skip_needless_work(graph, builder.constants)
    for node in graph.nodes:
        _call_as_method(node)
    constants = {node.name: value for node, value in builder.constants.items() if node.op == "get_attr"}
    forward: Callable[..., Any] = fx.GraphModule(constants, graph).forward
    return forward


class _GraphBuilder:
    """Makes a node for each operation. A tensor that no operation made, and that is no input, is a constant."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.graph = fx.Graph()
        self.constants: dict[fx.Node, Any] = {}
        # By `id`. Each tensor is kept too, so that no later one takes its `id`.
        self._nodes: dict[int, tuple[fx.Node, Tensor]] = {}
        for index, x in enumerate(inputs):
            self._bind(x, self.graph.placeholder(f"input{index}"))

    def add_operation(self, operation: Any, arguments: Any, options: Any, result: Any) -> None:
        if operation is _aten.lift_fresh.default:
            # The tensor of a `torch.tensor(...)`. Each run needs its own, in case it is written to.
            self._nodes.pop(id(result), None)
            arguments = (result.clone(),)
            operation = _aten.clone.default
        options = {name: self.as_argument(value) for name, value in options.items()}
        node = self.graph.call_function(operation, self.as_argument(tuple(arguments)), options)
        self._bind(result, node)

    def as_argument(self, value: Any) -> Any:
        """`value` with each tensor in it replaced by its node."""
        if isinstance(value, list | tuple):
            items = [self.as_argument(item) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._nodes:
            name = f"constant{len(self.constants)}"
            node = self.graph.create_node("get_attr", name, name=name)
            self.constants[node] = value
            self._bind(value, node)
        return self._nodes[id(value)][0]

    def _bind(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[id(result)] = (node, result)
            node.meta["layout"] = (result.shape, result.stride(), result.dtype, result.device)
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                self._bind(item, self.graph.call_function(operator.getitem, (node, index)))


def _fold_constants(graph: fx.Graph, constants: dict[fx.Node, Any]) -> None:
    """Compute once what depends on no input, such as the basis vectors of a Jacobian."""
    node: Any
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if all(source in constants for source in node.all_input_nodes):
            arguments, options = fx.map_arg((node.args, node.kwargs), constants.__getitem__)
            constants[node] = node.target(*arguments, **options)
    for node, value in constants.items():
        if node.op == "call_function" and isinstance(value, Tensor):
            node.op = "get_attr"
            node.target = node.name
            node.args = ()
            node.kwargs = {}
    graph.eliminate_dead_code()


def _skip_needless_work(graph: fx.Graph, constants: dict[fx.Node, Any]) -> None:
    """Drop the operations that change nothing or repeat an earlier one. `torch.func` leaves many of both."""
    earlier: dict[tuple[object, str], fx.Node] = {}
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        first_of_its_kind = earlier.setdefault((node.target, repr((node.args, node.kwargs))), node)
        same = _unchanged_operand(node, constants) or first_of_its_kind
        if same is not node:
            node.replace_all_uses_with(same)
    graph.eliminate_dead_code()


def _unchanged_operand(node: Any, constants: dict[fx.Node, Any]) -> fx.Node | None:
    """The operand that equals the result and is laid out like it, as x does in `x.view(x.shape)` or `x * ones`."""

    def has_same_layout(operand: object) -> bool:
        return isinstance(operand, fx.Node) and operand.meta["layout"] == node.meta["layout"]

    if node.target in _ALIASES or (node.target in _VIEWS and has_same_layout(node.args[0])):
        return cast("fx.Node", node.args[0])
    if node.target in _NEUTRAL_OPERANDS and not node.kwargs:
        for source, other in itertools.permutations(node.args):
            is_neutral = other in constants and bool((constants[other] == _NEUTRAL_OPERANDS[node.target]).all())
            if is_neutral and has_same_layout(source):
                return cast("fx.Node", source)
    return None


def _call_as_method(node: Any) -> None:
    if node.target is _aten.cat.default:
        node.target = torch.cat
    elif node.target in _METHODS and isinstance(node.args[0], fx.Node):
        if node.target in _TAKE_A_SHAPE and node.args[1]:
            # Separate numbers are parsed sooner than a list.
            node.args = (node.args[0], *node.args[1])
        node.op = "call_method"
        node.target = node.target.overloadpacket.__name__
