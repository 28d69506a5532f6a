"""Derivatives, batching and host calls on torch."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from karush.backends.torch import ops, recording, tracing
from karush.backends.torch.kernels import TorchKernels
from karush.core.arrays import Array, Tensor
from karush.core.derivatives import Derivatives, Program, Pullback
from karush.core.errors import InputError

_RANDOM = (
    "A node's methods run many times in one solve, so they cannot draw random numbers, as dropout does in training. "
    "Draw them outside the node and pass them as an input, or call eval() on the layer."
)
_MAX_TRACES = 32
_HOST_DTYPES = torch.float32, torch.float64
_on_host = TorchKernels().on_host


class TorchDerivatives(Derivatives):
    def cannot_factor(self, error: Exception) -> bool:
        return isinstance(error, torch.linalg.LinAlgError)  # type: ignore[attr-defined]

    def gradients(self, loss: Callable[[], Tensor], variables: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        with torch.enable_grad():
            value = loss()
        return value, list(torch.autograd.grad(value, variables, create_graph=True, materialize_grads=True))

    def vjp(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], cotangent: Tensor) -> list[Tensor]:
        if not _differentiating() and not torch.is_inference_mode_enabled():
            return _last_vjp(function, inputs, cotangent)
        # Without a graph, the derivatives of `solve` and `det` use `lu_solve`, which is wrong under nested `vmap`s.
        with_graph = torch.is_grad_enabled() or _transforming()
        # A backward pass gets the wrappers of a transform that has ended. torch fails on one that is wrapped again.
        inputs = [torch._C._functorch.unwrap_if_dead(x) for x in inputs]
        return list(torch.func.vjp(function, *inputs)[1](cotangent, create_graph=with_graph))

    def jvp(self, function: Callable[[Tensor], Tensor], x: Tensor, tangent: Tensor) -> tuple[Tensor, Tensor]:
        value, derivative, *_ = torch.func.jvp(function, (x,), (tangent,))
        return value, derivative

    def linearize(self, function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        value, pull, *_ = torch.func.vjp(function, x)
        basis = torch.eye(value.numel(), dtype=value.dtype, device=value.device).reshape(value.numel(), *value.shape)
        # The graph keeps `lu_solve` out, as in `vjp`.
        (rows,) = torch.func.vmap(partial(pull, create_graph=True))(basis)
        return value, rows.reshape((*value.shape, *x.shape))

    def vmap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def mapped(*arguments: Tensor) -> Any:
            try:
                return torch.func.vmap(function)(*arguments)
            except RuntimeError as error:
                if "called random operation" not in str(error):
                    raise
                raise InputError(_RANDOM) from error

        return mapped

    def with_pullback(
        self,
        value: Tensor,
        inputs: Sequence[Tensor],
        pullback: Pullback,
        constants: Sequence[Tensor],
        on_host: Pullback | None = None,
    ) -> Tensor:
        if not _differentiating():
            return value
        if _transforming():
            return _attach_in_transform(self.uncompiled(pullback), value.detach(), *inputs, *constants)
        pullback = pullback if on_host is None else partial(_pull_by_either, pullback, on_host)
        # Inside a list the value is no input, so it can be the output without a copy.
        return _attach(self.uncompiled(pullback), [value.detach()], *inputs, *constants)

    def record(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Program:
        return recording.record(function, inputs)

    def trace(self, function: Callable[..., Any], after: int) -> Callable[..., Any]:
        @lru_cache(_MAX_TRACES)
        def trace_for(_: object) -> tracing.Trace:
            return tracing.Trace(function, after)

        def run(*inputs: Tensor) -> Any:
            if isinstance(inputs[0], np.ndarray):
                with torch.no_grad():
                    return [x.numpy() for x in run(*map(torch.from_numpy, map(ops.from_host, inputs)))]
            # A trace holds first derivatives as plain operations, which cannot all be differentiated again.
            if _differentiating():
                return function(*inputs)
            return trace_for((inputs[0].device, *[x.shape for x in inputs]))(*[x.contiguous() for x in inputs])

        return run

    def uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)  # type: ignore[no-any-return]
        # Nothing can be compiling before the compiler is imported, and importing it takes a second.
        return partial(_uncompiled_call(), function) if "torch._dynamo" in sys.modules else function

    def host_call(
        self,
        function: Callable[..., Sequence[Array]],
        inputs: Sequence[Tensor],
        outputs: Sequence[tuple[Sequence[int | None], str]],
    ) -> list[Tensor]:
        def call(*tensors: Tensor) -> tuple[Tensor, ...]:
            results = zip(function(*map(ops.to_numpy, tensors)), outputs, strict=True)
            return tuple(_beside(tensors[0], np.asarray(result), dtype) for result, (_, dtype) in results)

        if _transforming():
            return list(_call_host(call, *(x.detach() for x in inputs)))
        return list(call(*inputs))


def _last_vjp(function: Callable[..., Tensor], inputs: Sequence[Tensor], cotangent: Tensor) -> list[Tensor]:
    """Plain autograd costs less than `torch.func`, whose first use also imports the compiler."""
    leaves = [(x.clone() if x.is_inference() else x.detach()).requires_grad_() for x in inputs]
    with torch.enable_grad():
        value = function(*leaves)
    if not value.requires_grad:
        return list(map(torch.zeros_like, inputs))
    return list(torch.autograd.grad(value, leaves, cotangent, materialize_grads=True))


def _beside(like: Tensor, array: Array, dtype: str) -> Tensor:
    tensor, wanted = torch.from_numpy(ops.from_host(array)), getattr(torch, dtype)
    return tensor if tensor.dtype is wanted and like.is_cpu else tensor.to(like.device, wanted)


@cache
def _uncompiled_call() -> Any:
    return torch.compiler.disable(lambda function, *arguments: function(*arguments))


def _transforming() -> bool:
    return torch._C._are_functorch_transforms_active()


def _differentiating() -> bool:
    return torch.is_grad_enabled() or _transforming() or forward_ad._current_level >= 0


def _pull_by_either(pullback: Pullback, on_host: Pullback, output: Tensor, cotangent: Tensor, *rest: Any) -> Any:
    if _differentiating() or cotangent.dtype not in _HOST_DTYPES or not _on_host(cotangent):
        return pullback(output, cotangent, *rest)
    saved, wanted = rest
    arrays = [x.numpy(force=True) for x in (output, cotangent, *saved)]
    return list(map(torch.from_numpy, on_host(arrays[0], arrays[1], arrays[2:], wanted)))


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> Tensor:
    ctx.pullback = inputs[0]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output, *inputs[2:])
    ctx.save_for_forward(output, *inputs[2:])
    return output


class _WithPullback(torch.autograd.Function):
    """Takes the pullback, the value, and then the tensors that the pullback gets."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        return _save(ctx, inputs, inputs[1][0])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        output, *inputs = ctx.saved_tensors
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        pulled = [] if cotangent is None else ctx.pullback(output, cotangent, inputs, wanted)
        return None, None, *map(dict(zip(wanted, pulled, strict=False)).get, range(len(inputs)))

    @staticmethod
    def jvp(ctx: Any, _: None, __: Tensor, *tangents: Tensor) -> Tensor:
        output, *inputs = ctx.saved_tensors
        wanted = [index for index, tangent in enumerate(tangents) if tangent is not None]
        # torch turns forward mode off in here, which would silently drop the terms of an outer one.
        with forward_ad._set_fwd_grad_enabled(True):
            output, *inputs = (forward_ad.unpack_dual(x).primal for x in (output, *inputs))
            # The pullback is linear in the cotangent, so its own pullback is the forward derivative.
            push = torch.func.vjp(lambda x: list(ctx.pullback(output, x, inputs, wanted)), torch.zeros_like(output))[1]
            return push([tangents[index] for index in wanted])[0]


class _TransformableWithPullback(_WithPullback):
    """The form that `torch.func` requires. It costs more at each call."""

    setup_context = staticmethod(_save)

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return inputs[1].clone()

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], pullback: Pullback, value: Tensor, *inputs: Tensor) -> Any:
        """The generated rule would hand `jvp` mapped tensors, from which no tangent can be taken off."""

        def mapped(output: Tensor, cotangent: Tensor, saved: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
            each = torch.func.vmap(lambda y, weights, *x: pullback(y, weights, x, wanted), (0, 0, *axes[2:]))
            pulled = zip(each(output, cotangent, *saved), (axes[2 + index] for index in wanted), strict=True)
            return [x.sum(0) if axis is None else x.movedim(0, axis) for x, axis in pulled]

        value = value.expand(info.batch_size, *value.shape) if axes[1] is None else value.movedim(axes[1], 0)
        return _attach_in_transform(mapped, value, *inputs), 0


class _HostCall(torch.autograd.Function):
    """Reaches the values below the wrappers of `torch.func`."""

    @staticmethod
    def forward(call: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> tuple[Tensor, ...]:
        return call(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], call: Any, *inputs: Tensor) -> Any:
        """Make one batch of the mapped axis and the samples."""
        grids = [x[None] if axis is None else x.movedim(axis, 0) for x, axis in zip(inputs, axes[1:], strict=True)]
        shape = torch.broadcast_shapes(*(x.shape[:2] for x in grids))
        rows = (x[0] if x.shape[:2] == (1, 1) else x.expand(*shape, *x.shape[2:]).flatten(0, 1) for x in grids)
        results = _call_host(call, *rows)
        return tuple(result.unflatten(0, shape) for result in results), (0,) * len(results)


_attach: Callable[..., Tensor] = _WithPullback.apply
_attach_in_transform: Callable[..., Tensor] = _TransformableWithPullback.apply
_call_host: Callable[..., tuple[Tensor, ...]] = _HostCall.apply
