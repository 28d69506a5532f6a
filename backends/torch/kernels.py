"""Kernels on torch. Host code gives values and first derivatives on the CPU, and the formula gives the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from karush.core.arrays import Array, Tensor
from karush.core.kernels import Kernel, Kernels


class TorchKernels(Kernels):
    def on_host(self, x: Tensor) -> bool:
        return _is_plain(x)

    def run_kernel(self, kernel: Kernel, *inputs: Tensor) -> Sequence[Tensor]:
        if not all(_is_plain(x) and x.dtype in (torch.float32, torch.float64) for x in inputs):
            return kernel.formula(*inputs)
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
            return _run(kernel.forward, inputs)
        outputs: Sequence[Tensor] = _Fused.apply(kernel, *inputs) if kernel.backward else kernel.formula(*inputs)
        return outputs


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: Kernel, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.kernel = kernel
        context.save_for_backward(*inputs)
        return _run(kernel.forward, inputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        kernel, inputs = context.kernel, context.saved_tensors
        # Recording is on during a backward pass only when a higher derivative is wanted.
        if torch.is_grad_enabled() or not all(map(_is_plain, gradients)):
            return None, *torch.func.vjp(lambda *each: tuple(kernel.formula(*each)), *inputs)[1](gradients)
        return None, *_run(kernel.backward, (*inputs, *gradients))


def _run(function: Callable[..., Sequence[Array]], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, function(*(tensor.detach().numpy() for tensor in tensors))))


def _is_plain(x: Tensor) -> bool:
    return bool(
        not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and type(x) in (torch.Tensor, torch.nn.Parameter)
        and x.is_cpu
        and not (torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack())
        and not torch._C._functorch.is_legacy_batchedtensor(x)
        and forward_ad.unpack_dual(x).tangent is None
    )
