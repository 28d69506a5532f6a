"""Kernels on torch. Host code gives values and first derivatives on the CPU, and the formula gives the rest."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from karush.core.arrays import Array, Tensor
from karush.core.kernels import Kernel, Kernels


class TorchKernels(Kernels):
    def on_host(self, x: Tensor) -> bool:
        return _are_plain([x])

    def run_kernel(self, kernel: Kernel, *inputs: Tensor) -> Sequence[Tensor]:
        if {x.dtype for x in inputs} not in ({torch.float32}, {torch.float64}) or not _are_plain(inputs):
            return kernel.formula(*inputs)
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
            return _tensors(kernel.forward(_arrays(inputs), False)[0])
        if kernel.backward is None:
            return kernel.formula(*inputs)
        outputs: Sequence[Tensor] = _Fused.apply(kernel, *inputs)  # type: ignore[no-untyped-call]
        return outputs


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: Kernel, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, kept = kernel.forward(_arrays(inputs), True)
        context.kernel, context.count = kernel, len(inputs)
        context.save_for_backward(*inputs, *_tensors(kept))
        return _tensors(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        kernel, saved = context.kernel, context.saved_tensors
        inputs, kept = saved[: context.count], saved[context.count :]
        # Recording is on during a backward pass only when a higher derivative is wanted.
        if torch.is_grad_enabled() or not _are_plain(gradients):
            return None, *torch.func.vjp(lambda *each: tuple(kernel.formula(*each)), *inputs)[1](gradients)
        return None, *_tensors(kernel.backward(*map(_arrays, (inputs, kept, gradients))))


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
        type(x) in (torch.Tensor, torch.nn.Parameter)
        and x.is_cpu
        and not torch._C._functorch.is_legacy_batchedtensor(x)
        for x in tensors
    )
