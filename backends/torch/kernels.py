"""Kernels on torch. Values and first derivatives come from host code or a CUDA graph, and the rest from the formula."""

from collections.abc import Sequence
from typing import Any

import torch

from karush.backends.torch import modes, private
from karush.backends.torch.executables import call_or_replay
from karush.backends.torch.loops import stepping
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.kernels import Kernel

_MAX_REPLAYED_ENTRIES = 2**20
"""Above this the device is busy enough, and a graph would only hold its memory."""


class TorchKernels(Backend):
    def on_host(self, x: Tensor) -> bool:
        return x.is_cpu and modes.are_plain([x])

    def can_read(self, x: Tensor) -> bool:
        if not modes.are_plain([x]) or x.is_meta:
            return False
        if x.is_cpu:
            return True
        is_capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
        return not stepping.get() and not is_capturing

    def run_kernel(self, kernel: Kernel, *inputs: Tensor) -> Sequence[Tensor]:
        if not _can_replace_formula(kernel, inputs):
            return kernel.formula(*inputs)
        needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        if not needs_gradient:
            outputs, _ = _forward(kernel, inputs, keep=False)
            return outputs
        fast_backward = kernel.backward if inputs[0].is_cpu else kernel.pullback
        if fast_backward is None:
            return kernel.formula(*inputs)
        attached: Sequence[Tensor] = _Fused.apply(kernel, *inputs)  # type: ignore[no-untyped-call]
        return attached


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: Kernel, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, kept = _forward(kernel, inputs, keep=True)
        context.kernel = kernel
        context.input_count = len(inputs)
        context.save_for_backward(*inputs, *kept)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        kernel = context.kernel
        count = context.input_count
        saved = context.saved_tensors
        inputs = saved[:count]
        kept = saved[count:]
        # Recording is on during a backward pass only when a higher derivative is wanted.
        if torch.is_grad_enabled() or not modes.are_plain(gradients):
            pull_back = torch.func.vjp(lambda *tensors: tuple(kernel.formula(*tensors)), *inputs)[1]
            return None, *pull_back(gradients)
        if inputs[0].is_cpu:
            return None, *_tensors(kernel.backward(_arrays(inputs), _arrays(kept), _arrays(gradients)))

        def pullback(*tensors: Tensor) -> Any:
            return kernel.pullback(tensors[:count], tensors[count:])

        return None, *call_or_replay((kernel.key, "pullback"), pullback, *inputs, *gradients)


def _forward(kernel: Kernel, inputs: Sequence[Tensor], keep: bool) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    if not inputs[0].is_cpu:
        return call_or_replay(kernel.key, kernel.formula, *inputs), ()
    outputs, kept = kernel.forward(_arrays(inputs), keep)
    return _tensors(outputs), _tensors(kept)


def _can_replace_formula(kernel: Kernel, inputs: Sequence[Tensor]) -> bool:
    if not modes.are_plain(inputs) or private.has_dispatch_mode(if_unknown=True):
        return False
    if {x.dtype for x in inputs} not in ({torch.float32}, {torch.float64}):
        return False
    first = inputs[0]
    if first.is_cpu:
        return True
    is_small = 0 < first.numel() <= _MAX_REPLAYED_ENTRIES
    return first.is_cuda and is_small and kernel.key is not None and not torch.is_autocast_enabled()


def _arrays(tensors: Sequence[Tensor]) -> list[Array]:
    return [tensor.numpy(force=True) for tensor in tensors]


def _tensors(arrays: Sequence[Array]) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, arrays))
