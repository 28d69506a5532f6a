"""What torch is doing around the present call, which decides the short cuts that are safe."""

from collections.abc import Sequence

import torch
from torch import Tensor

from karush.backends.torch import private

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_differentiating() -> bool:
    """Whether a derivative, in either mode, may be taken of what is computed now."""
    return torch.is_grad_enabled() or private.is_transforming() or private.is_in_forward_mode()


def is_exporting() -> bool:
    """Whether the operations are being written down to run later, without the Python around them."""
    if torch.compiler.is_compiling():
        # torch 2.6 cannot tell. It fails by itself, on a tensor that has no values.
        return hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def has_saved_tensor_hooks() -> bool:
    """Whether this is inside a `checkpoint` or a `save_on_cpu`, where `torch.func` refuses to differentiate."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors hold ordinary values, with no tracer or transform that must see what is done with them."""
    is_watched = (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or private.is_transforming()
        or private.is_in_forward_mode()
        or private.has_dispatch_mode(if_unknown=False)
    )
    return not is_watched and all(type(x) in _PLAIN_TYPES and has_memory(x) for x in tensors)


def has_memory(x: Tensor) -> bool:
    """A batch of cotangents, as `autograd.grad(is_grads_batched=True)` makes, looks like one tensor but has none."""
    try:
        x.data_ptr()
    except RuntimeError:
        return False
    return True
