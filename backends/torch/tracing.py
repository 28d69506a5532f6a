"""Turns a function into its primitive operations, which run without the dispatch of `torch.func`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
# These methods are reached in half the time of the same operations through `torch.ops`.
_METHODS = {
    *(getattr(_aten, name).default for name in ("exp", "expand", "log", "neg", "permute", "unsqueeze", "view", "bmm")),
    *(getattr(_aten, name).Tensor for name in ("add", "div", "mul", "sub")),
    *(_aten.mul.Scalar, _aten.pow.Tensor_Scalar, _aten.select.int, _aten.squeeze.dim, _aten.sum.dim_IntList),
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
        _fold_constants(module)
    for node in module.graph.nodes:
        if node.target in _METHODS and isinstance(node.args[0], torch.fx.Node):
            node.op, node.target = "call_method", node.target.overloadpacket.__name__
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


def _fold_constants(module: torch.fx.GraphModule) -> None:
    values: dict[torch.fx.Node, Any] = {}
    for node in list(module.graph.nodes):
        if node.op == "call_function" and all(source in values for source in node.all_input_nodes):
            arguments, options = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*arguments, **options)
    for node in (node for node, value in values.items() if isinstance(value, Tensor)):
        setattr(module, node.name, values[node])
        node.op, node.target, node.args, node.kwargs = "get_attr", node.name, (), {}
    module.graph.eliminate_dead_code()


def _is_identity(node: Any) -> bool:
    if node.target in (_aten.view.default, _aten.expand.default):
        return "val" in node.args[0].meta and list(node.args[1]) == list(node.args[0].meta["val"].shape)
    if node.target is _aten.permute.default:
        return list(node.args[1]) == sorted(node.args[1])
    return node.target in _COPIES
