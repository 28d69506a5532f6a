"""Kernels on torch. Values and first derivatives come from host code or a CUDA graph, and the rest from the formula."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from karush.backends.torch.executables import replayed
from karush.backends.torch.loops import stepping
from karush.core.arrays import Array, Tensor
from karush.core.kernels import Kernel, Kernels

_MAX_REPLAYED_ENTRIES = 2**20
"""Above this the device is busy enough, and a graph would only hold its memory."""


class TorchKernels(Kernels):
    def on_host(self, x: Tensor) -> bool:
        return x.is_cpu and _are_plain([x])

    def can_read(self, x: Tensor) -> bool:
        if not _are_plain([x]) or x.is_meta:
            return False
        return x.is_cpu or not (stepping.get() or (x.is_cuda and torch.cuda.is_current_stream_capturing()))

    def run_kernel(self, kernel: Kernel, *inputs: Tensor) -> Sequence[Tensor]:
        is_plain = _are_plain(inputs) and {x.dtype for x in inputs} in ({torch.float32}, {torch.float64})
        if not is_plain or not (inputs[0].is_cpu or _is_replayable(kernel, inputs[0])):
            return kernel.formula(*inputs)
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
            return _forward(kernel, inputs, keep=False)[0]
        if (kernel.backward if inputs[0].is_cpu else kernel.pullback) is None:
            return kernel.formula(*inputs)
        outputs: Sequence[Tensor] = _Fused.apply(kernel, *inputs)  # type: ignore[no-untyped-call]
        return outputs


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: Kernel, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, kept = _forward(kernel, inputs, keep=True)
        context.kernel, context.count = kernel, len(inputs)
        context.save_for_backward(*inputs, *kept)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        kernel, saved, count = context.kernel, context.saved_tensors, context.count
        inputs, kept = saved[:count], saved[count:]
        # Recording is on during a backward pass only when a higher derivative is wanted.
        if torch.is_grad_enabled() or not _are_plain(gradients):
            return None, *torch.func.vjp(lambda *each: tuple(kernel.formula(*each)), *inputs)[1](gradients)
        if inputs[0].is_cpu:
            return None, *_tensors(kernel.backward(*map(_arrays, (inputs, kept, gradients))))
        key = kernel.key, "pullback"
        return None, *replayed(key, lambda *each: kernel.pullback(each[:count], each[count:]), *inputs, *gradients)


def _forward(kernel: Kernel, inputs: Sequence[Tensor], keep: bool) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    if not inputs[0].is_cpu:
        return replayed(kernel.key, kernel.formula, *inputs), ()
    outputs, kept = kernel.forward(_arrays(inputs), keep)
    return _tensors(outputs), _tensors(kept)


def _is_replayable(kernel: Kernel, first: Tensor) -> bool:
    is_small = 0 < first.numel() <= _MAX_REPLAYED_ENTRIES
    return first.is_cuda and is_small and kernel.key is not None and not torch.is_autocast_enabled()


def _arrays(tensors: Sequence[Tensor]) -> list[Array]:
    return [tensor.numpy(force=True) for tensor in tensors]


def _tensors(arrays: Sequence[Array]) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, arrays))


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    """torch has no public way to ask about its transforms, so the tests try each one."""
    transformed = (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
    )
    return not transformed and all(
        type(x) in (torch.Tensor, torch.nn.Parameter) and not torch._C._functorch.is_legacy_batchedtensor(x)
        for x in tensors
    )
