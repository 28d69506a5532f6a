"""The `torch.autograd.Function`s that join an answer from the host to torch's derivatives and transforms."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch.autograd import forward_ad

from karush.core.arrays import Tensor
from karush.core.derivatives import Pullback


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> Tensor:
    pullback, _, *tensors = inputs
    ctx.pullback = pullback
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output, *tensors)
    ctx.save_for_forward(output, *tensors)
    return output


class _WithPullback(torch.autograd.Function):
    """Takes the pullback, a list that holds the value, and then the tensors that the pullback gets."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        (value,) = arguments[1]
        return _save(ctx, arguments, value)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        output, *inputs = ctx.saved_tensors
        gradients = [None] * len(inputs)
        if cotangent is not None:
            wanted = [index for index, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed]
            for index, gradient in zip(wanted, ctx.pullback(output, cotangent, inputs, wanted), strict=False):
                gradients[index] = gradient
        return None, None, *gradients

    @staticmethod
    def jvp(ctx: Any, _: None, __: Tensor, *tangents: Tensor) -> Tensor:
        wanted = [index for index, tangent in enumerate(tangents) if tangent is not None]
        records_graph = torch.is_grad_enabled()
        # torch turns forward mode off in here, which would silently drop the terms of an outer one. Leaving inference
        # mode turns both modes on.
        with torch.inference_mode(False), torch.set_grad_enabled(records_graph):
            output, *inputs = (forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors)

            def pull_back(cotangent: Tensor) -> list[Tensor]:
                return list(ctx.pullback(output, cotangent, inputs, wanted))

            # The pullback is linear in the cotangent, so its own pullback is the forward derivative.
            push_forward = torch.func.vjp(pull_back, torch.zeros_like(output))[1]
            return push_forward([tangents[index] for index in wanted])[0]


class _TransformableWithPullback(_WithPullback):
    """The form that `torch.func` requires. It takes the value itself, and costs more at each call."""

    setup_context = staticmethod(_save)

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return arguments[1].clone()

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], pullback: Pullback, value: Tensor, *inputs: Tensor) -> Any:
        """The generated rule would hand `jvp` mapped tensors, from which no tangent can be taken off."""
        _, value_axis, *input_axes = axes

        def mapped(output: Tensor, cotangent: Tensor, saved: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
            def for_one(output: Tensor, cotangent: Tensor, *saved: Tensor) -> Sequence[Tensor]:
                return pullback(output, cotangent, saved, wanted)

            gradients = torch.func.vmap(for_one, (0, 0, *input_axes))(output, cotangent, *saved)
            wanted_axes = [input_axes[index] for index in wanted]
            return [
                gradient.sum(0) if axis is None else gradient.movedim(0, axis)
                for gradient, axis in zip(gradients, wanted_axes, strict=True)
            ]

        value = value.expand(info.batch_size, *value.shape) if value_axis is None else value.movedim(value_axis, 0)
        return attach_in_transform(mapped, value, *inputs), 0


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

        def as_rows(grid: Tensor) -> Tensor:
            is_shared = grid.shape[:2] == (1, 1)
            return grid[0] if is_shared else grid.expand(*shape, *grid.shape[2:]).flatten(0, 1)

        results = call_host_in_transform(call, *map(as_rows, grids))
        return tuple(result.unflatten(0, shape) for result in results), (0,) * len(results)


_call_on_slice: ContextVar[Callable[[Tensor], Tensor]] = ContextVar("call_on_slice")


def call_host_on_slices(call: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """For a cotangent of `is_grads_batched` or `vectorize=True`. Torch loops over its slices only for an operator."""
    token = _call_on_slice.set(call)
    try:
        return _slice_operator()(x)
    finally:
        _call_on_slice.reset(token)


@cache
def _slice_operator() -> Callable[[Tensor], Tensor]:
    def call_on_slice(x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = _call_on_slice.get()(x)
        return result

    return torch.library.custom_op("karush::call_on_slice", call_on_slice, mutates_args=())


attach: Callable[..., Tensor] = _WithPullback.apply
attach_in_transform: Callable[..., Tensor] = _TransformableWithPullback.apply
call_host_in_transform: Callable[..., tuple[Tensor, ...]] = _HostCall.apply
