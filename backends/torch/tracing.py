"""Turns a function into its primitive operations, which run without the dispatch of `torch.func`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
# As methods, these are reached in half the time that `torch.ops` takes, and sooner still without a list to parse.
_RESHAPES = {_aten.view.default, _aten.unsqueeze.default, _aten.squeeze.dim}
_SHAPED = {_aten.view.default, _aten.expand.default, _aten.permute.default}
_BROADCASTING = {getattr(_aten, name).Tensor for name in ("add", "div", "mul", "sub")}
_METHODS = {
    *(getattr(_aten, name).default for name in ("exp", "log", "neg", "bmm")),
    *(_aten.mul.Scalar, _aten.pow.Tensor_Scalar, _aten.select.int, _aten.sum.dim_IntList),
    *(_RESHAPES | _SHAPED | _BROADCASTING),
}
_COPIES = {_aten.alias.default, _aten.detach.default}


class Trace:
    """A function of tensors of fixed shapes, traced after it has been called `after` times."""

    def __init__(self, function: Callable[..., Any], after: int) -> None:
        self._function, self._calls_left = function, after

    def __call__(self, *inputs: Tensor) -> Any:
        self._calls_left -= 1
        if self._calls_left == -1:
            self._function = _trace(self._function, [x.detach().clone() for x in inputs])
        return self._function(*inputs)


def _trace(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[..., Any]:
    from torch.fx.experimental.proxy_tensor import make_fx

    module = make_fx(function, _error_on_data_dependent_ops=False)(*inputs)
    module.graph.eliminate_dead_code()
    if not any(node.op == "call_function" and node.is_impure() for node in module.graph.nodes):
        _simplify(module.graph)
        _skip_needless_views(module.graph, _fold_constants(module))
    for node in module.graph.nodes:
        _shorten_call(node)
    module.recompile()
    forward: Callable[..., Any] = module.forward
    return forward


def _simplify(graph: torch.fx.Graph) -> None:
    """Drop operations that change nothing, and those that repeat an earlier one."""
    seen: dict[str, torch.fx.Node] = {}
    for node in (node for node in list(graph.nodes) if node.op == "call_function"):
        same = node.args[0] if _is_identity(node) else seen.setdefault(str((node.target, node.args, node.kwargs)), node)
        if same is not node:
            node.replace_all_uses_with(same)
    graph.eliminate_dead_code()


def _fold_constants(module: torch.fx.GraphModule) -> dict[torch.fx.Node, Any]:
    values: dict[torch.fx.Node, Any] = {}
    for node in list(module.graph.nodes):
        if node.op == "call_function" and all(source in values for source in node.all_input_nodes):
            arguments, options = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*arguments, **options)
    for node in (node for node, value in values.items() if isinstance(value, Tensor)):
        setattr(module, node.name, values[node])
        node.op, node.target, node.args, node.kwargs = "get_attr", node.name, (), {}
    module.graph.eliminate_dead_code()
    return values


def _skip_needless_views(graph: torch.fx.Graph, constants: dict[torch.fx.Node, Any]) -> None:
    """Merge reshapes in a row, and drop products with one and the expansions that broadcasting would do."""
    node: Any
    for node in (node for node in graph.nodes if node.op == "call_function" and _shape(node) is not None):
        source: Any = node.args[0] if node.args else None
        if node.target in _RESHAPES and getattr(source, "target", None) in _RESHAPES:
            node.target, node.args = _aten.view.default, (source.args[0], _shape(node))
        for side in (0, 1) if node.target in _BROADCASTING else ():
            own, other = node.args[side], node.args[1 - side]
            if not _shape(own) or _shape(other) != _shape(node):
                continue
            if own.target is _aten.expand.default and _shape(own.args[0]):
                node.update_arg(side, own.args[0])
            elif node.target is _aten.mul.Tensor and _is_one(constants.get(own)) and _layout(other) == _layout(node):
                node.replace_all_uses_with(other)
    _simplify(graph)


def _shorten_call(node: Any) -> None:
    if node.target in _METHODS and isinstance(node.args[0], torch.fx.Node):
        node.args = (node.args[0], *node.args[1]) if node.target in _SHAPED and node.args[1] else node.args
        node.op, node.target = "call_method", node.target.overloadpacket.__name__
    elif node.target is _aten.cat.default:
        node.target = torch.cat


def _is_one(value: Any) -> bool:
    return isinstance(value, Tensor) and bool((value == 1).all())


def _shape(node: Any) -> list[int] | None:
    value = getattr(node, "meta", {}).get("val")
    return list(value.shape) if isinstance(value, Tensor) else None


def _layout(node: Any) -> tuple[Any, ...]:
    """A later `view` relies on the strides."""
    return node.meta["val"].dtype, node.meta["val"].stride()


def _is_identity(node: Any) -> bool:
    if node.target in (_aten.view.default, _aten.expand.default):
        return list(node.args[1]) == _shape(node.args[0])
    if node.target is _aten.permute.default:
        return list(node.args[1]) == sorted(node.args[1])
    return node.target in _COPIES
