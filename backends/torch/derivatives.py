"""Derivatives, batching and host calls on torch."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch

from karush.backends.torch import functions, layers, modes, ops, private, recording, tracing
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.derivatives import CANNOT_EXPORT, Program, Pullback
from karush.core.errors import InputError
from karush.core.layers import refuse_hidden_parameters

_NO_RANDOM_DRAWS = (
    "A node's methods run many times in one solve, so they cannot draw random numbers, as dropout does in training. "
    "Draw them outside the node and pass them as an input, or call eval() on the layer."
)
_MAX_TRACES = 32
"""How many sets of input shapes keep their trace, for each function."""
_HOST = torch.device("cpu")
_HOST_DTYPES = (torch.float32, torch.float64)


class TorchDerivatives(Backend):
    def stored_entries(self, x: Tensor) -> tuple[Array | None, Tensor]:
        if x.layout is torch.strided:
            return None, x
        if x.dense_dim():
            return None, x.to_dense()
        stored = (x if x.is_sparse else x.to_sparse_coo()).coalesce()
        return ops.to_numpy(stored.indices()), stored.values()

    def cannot_factor(self, error: Exception) -> bool:
        return isinstance(error, torch.linalg.LinAlgError)  # type: ignore[attr-defined]

    def gradients(self, loss: Callable[[], Tensor], variables: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        with torch.enable_grad():
            value = loss()
        return value, list(torch.autograd.grad(value, variables, create_graph=True, materialize_grads=True))

    def vjp(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], cotangent: Tensor) -> list[Tensor]:
        if not modes.is_differentiating() and not torch.is_inference_mode_enabled():
            return _final_vjp(function, inputs, cotangent)
        # Without a graph, the derivatives of `solve` and `det` use `lu_solve`, which is wrong under nested `vmap`s.
        with_graph = torch.is_grad_enabled() or private.is_transforming()
        # A backward pass gets the wrappers of a transform that has ended, and torch fails on one that is wrapped
        # again. Any operation takes such a wrapper off.
        inputs = [x.view_as(x) for x in inputs]
        pull_back = torch.func.vjp(function, *inputs)[1]
        return list(pull_back(cotangent, create_graph=with_graph))

    def jvp(self, function: Callable[[Tensor], Tensor], x: Tensor, tangent: Tensor) -> tuple[Tensor, Tensor]:
        value, derivative, *_ = torch.func.jvp(function, (x,), (tangent,))
        return value, derivative

    def linearize(self, function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        value, pull_back, *_ = torch.func.vjp(function, x)
        basis = torch.eye(value.numel(), dtype=value.dtype, device=value.device).reshape(value.numel(), *value.shape)
        # The graph keeps `lu_solve` out, as in `vjp`.
        (rows,) = torch.func.vmap(partial(pull_back, create_graph=True))(basis)
        return value, rows.reshape((*value.shape, *x.shape))

    def vmap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def mapped(*arguments: Tensor) -> Any:
            try:
                return torch.func.vmap(function)(*arguments)
            except RuntimeError as error:
                if "called random operation" not in str(error):
                    raise
                raise InputError(_NO_RANDOM_DRAWS) from error

        return mapped

    def with_pullback(
        self,
        value: Tensor,
        inputs: Sequence[Tensor],
        pullback: Pullback,
        constants: Sequence[Tensor],
        on_host: Pullback | None = None,
    ) -> Tensor:
        if not modes.is_differentiating():
            return value
        if private.is_transforming():
            return functions.attach_in_transform(_outside_compiler(pullback), value.detach(), *inputs, *constants)
        if on_host is not None:
            pullback = partial(_pull_back_by_either, pullback, on_host)
        # Inside a list the value is no input, so it can be the output without a copy.
        return functions.attach(_outside_compiler(pullback), [value.detach()], *inputs, *constants)

    def record(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Program:
        program = recording.record(function, inputs)
        if program.captured.requires_grad:
            refuse_hidden_parameters(torch.nn.Module, layers.trainable_in)
        return program

    def trace(self, function: Callable[..., Any], after: int) -> Callable[..., Any]:
        @lru_cache(_MAX_TRACES)
        def trace_for(device: torch.device, *shapes: torch.Size) -> tracing.TorchTrace:
            return tracing.TorchTrace(function, after)

        def run(*inputs: Tensor) -> Any:
            if isinstance(inputs[0], np.ndarray):
                if not private.is_transforming() and not private.is_in_forward_mode():
                    return trace_for(_HOST, *[x.shape for x in inputs]).on_host(inputs)
                with torch.no_grad():
                    results = function(*[torch.from_numpy(ops.shareable(x)) for x in inputs])
                    return [result.numpy() for result in results]
            # A trace holds first derivatives as plain operations, which cannot all be differentiated again.
            if modes.is_differentiating():
                return function(*inputs)
            trace = trace_for(inputs[0].device, *[x.shape for x in inputs])
            return trace(*[x.contiguous() for x in inputs])

        return run

    def uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if modes.is_exporting():
            raise InputError(CANNOT_EXPORT)
        return _outside_compiler(function)

    def host_call(
        self,
        function: Callable[..., Sequence[Array]],
        inputs: Sequence[Tensor],
        outputs: Sequence[tuple[Sequence[int | None], str]],
    ) -> list[Tensor]:
        def call(*tensors: Tensor) -> tuple[Tensor, ...]:
            results = zip(function(*map(ops.to_numpy, tensors)), outputs, strict=True)
            return tuple(_from_host(np.asarray(result), tensors[0], dtype) for result, (_, dtype) in results)

        if private.is_transforming():
            return list(functions.call_host_in_transform(call, *(x.detach() for x in inputs)))
        if len(outputs) == 1 and not modes.has_memory(inputs[0]):
            return [functions.call_host_on_slices(lambda first: call(first, *inputs[1:])[0], inputs[0])]
        return list(call(*inputs))


def _final_vjp(function: Callable[..., Tensor], inputs: Sequence[Tensor], cotangent: Tensor) -> list[Tensor]:
    """A vector-Jacobian product that will not be differentiated again.

    Plain autograd costs less than `torch.func`, whose first use also imports the compiler.
    """
    leaves = [(x.clone() if x.is_inference() else x.detach()).requires_grad_() for x in inputs]
    with torch.enable_grad():
        value = function(*leaves)
    if not value.requires_grad:
        return list(map(torch.zeros_like, inputs))
    return list(torch.autograd.grad(value, leaves, cotangent, materialize_grads=True))


def _from_host(array: Array, like: Tensor, dtype: str) -> Tensor:
    tensor = torch.from_numpy(ops.shareable(array))
    wanted = getattr(torch, dtype)
    return tensor if tensor.dtype is wanted and like.is_cpu else tensor.to(like.device, wanted)


def _outside_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(function)  # type: ignore[no-any-return]
    # A frame that the compiler has given up on runs eagerly, but the frames that it calls are compiled again.
    return partial(_uncompiled_caller(), function) if private.is_compiler_imported() else function


@cache
def _uncompiled_caller() -> Any:
    return torch.compiler.disable(lambda function, *arguments: function(*arguments))


def _pull_back_by_either(
    pullback: Pullback,
    on_host: Pullback,
    output: Tensor,
    cotangent: Tensor,
    saved: Sequence[Tensor],
    wanted: Sequence[int],
) -> Sequence[Tensor]:
    is_plain = cotangent.is_cpu and cotangent.dtype in _HOST_DTYPES and modes.are_plain([cotangent])
    if torch.is_grad_enabled() or not is_plain:
        return pullback(output, cotangent, saved, wanted)
    arrays = [x.numpy(force=True) for x in saved]
    gradients = on_host(output.numpy(force=True), cotangent.numpy(force=True), arrays, wanted)
    return list(map(torch.from_numpy, gradients))
