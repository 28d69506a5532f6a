"""Every private name of torch that Karush uses, each with what takes its place if a version lacks it.

A name is here only if it gains a tenth or more of a whole job, or has no public form. Without it, Karush is slower and
gives the same results. Call these as `private.name(...)`, so that the tests can hide the names and load this again.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.optim.adamw import adamw

from karush.backends import find_private

_run_backward = find_private("torch.autograd.graph:_engine_run_backward")
_fused_adamw = find_private("torch:_fused_adamw_")
_foreach_copy = find_private("torch:_foreach_copy_")
_transforms_are_active = find_private("torch._C:_are_functorch_transforms_active")
_has_forward_level = find_private("torch.autograd.forward_ad:_current_level") is not None
_count_dispatch_modes = find_private("torch._C:_len_torch_dispatch_stack")
_DispatchMode = find_private("torch.utils._python_dispatch:TorchDispatchMode")
_tensor_hooks = find_private("torch:Tensor._backward_hooks")
untracked_view = find_private("torch:ops.aten._unsafe_view.default")
"""The operation that `reshape` and `matmul` leave in a trace. If it is None, a trace keeps those that do nothing."""
_global_module_hooks = [
    find_private(f"torch.nn.modules.module:_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]


# A training step. The checks in the public wrappers take a tenth of a small model's step, and a sixth for Adam.


def gradients(loss: Tensor, one: Tensor, variables: tuple[Tensor, ...]) -> Sequence[Tensor | None]:
    """`torch.autograd.grad` of a scalar, with None for an unused variable. `one` is the scalar's own gradient."""
    if _run_backward is None:
        return torch.autograd.grad(loss, variables, one, allow_unused=True)
    retain_graph = create_graph = False
    found: Sequence[Tensor | None] = _run_backward(
        (loss,), (one,), retain_graph, create_graph, variables, allow_unreachable=True, accumulate_grad=False
    )
    return found


def adamw_step(
    variables: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    count: Tensor,
    **settings: Any,
) -> None:
    """One step of the fused AdamW kernel, which is number `count`. `settings` are those of `torch.optim.adamw`."""
    if _fused_adamw is None:
        # The public function adds 1 to each count.
        adamw(variables, gradients, means, squares, [], [count - 1 for _ in variables], fused=True, **settings)
    else:
        _fused_adamw(variables, gradients, means, squares, [], [count] * len(variables), **settings)


# What is going on around a call. Asking by trial and error, as the fallbacks do, adds a seventh to a small node's time.


class _RefusesTransforms(torch.autograd.Function):
    """`torch.func` refuses a function that has no `setup_context`."""

    @staticmethod
    def forward(context: Any) -> None:
        return None


def is_transforming() -> bool:
    """Whether a transform of `torch.func` is running."""
    if _transforms_are_active is not None:
        return bool(_transforms_are_active())
    try:
        _RefusesTransforms.apply()  # type: ignore[no-untyped-call]
    except RuntimeError:
        return True
    return False


def is_in_forward_mode() -> bool:
    """Whether a `forward_ad.dual_level` is open."""
    if _has_forward_level:
        return forward_ad._current_level >= 0
    try:
        forward_ad.make_dual(torch.zeros(()), torch.zeros(()))
    except RuntimeError:
        return False
    return True


def has_dispatch_mode(*, if_unknown: bool) -> bool:
    """Whether something watches each operation, as a tracer does."""
    return if_unknown if _count_dispatch_modes is None else bool(_count_dispatch_modes())


def is_compiler_imported() -> bool:
    """Whether `torch.compile` may be in use. Importing it takes a second, which a program that has not is spared."""
    return "torch._dynamo" in sys.modules


# Tracing a node's derivatives, which makes it four times as fast.


def observing(observe: Callable[[Any, Any, Any, Any], None]) -> AbstractContextManager[Any] | None:
    """A block that calls `observe(operator, arguments, options, result)` after each operation of this thread."""
    if _DispatchMode is None:
        return None

    class Observer(_DispatchMode):  # type: ignore[misc, valid-type]
        def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
            options = options or {}
            result = operator(*arguments, **options)
            observe(operator, arguments, options, result)
            return result

    return Observer()


# CUDA graphs. A graph would skip any hook, so if hooks cannot be seen, a fit runs eagerly.


def copy_all(targets: list[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy a flow's dozens of weights into a graph's inputs with one launch, in place of one for each."""
    if _foreach_copy is not None:
        _foreach_copy(targets, sources)
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def may_have_hooks(tensor: Tensor) -> bool:
    return _tensor_hooks is None or bool(tensor._backward_hooks)


def may_have_global_module_hooks() -> bool:
    return any(hooks is None or len(hooks) > 0 for hooks in _global_module_hooks)


# `Module.to` and its kin replace a layer's buffers, and tell only a private method.


class ConvertibleModule(torch.nn.Module):
    def after_conversion(self) -> None:
        """Called once the parameters and buffers have a new dtype or device."""

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        super()._apply(*arguments, **options)  # type: ignore[no-untyped-call]
        self.after_conversion()
        return self


def holds_call_hooks(attribute: str) -> bool:
    """Whether a module's attribute of this name belongs to its forward or backward hooks."""
    return attribute.startswith(("_forward", "_backward"))
