"""Replays work on a CUDA device as one graph, which spares Python's dispatch and a launch for each operation."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

_MAX_SHARED = 16
_MAX_SHARED_BYTES = 2**30
_CALLS_TO_REPAY = 10
_lock = threading.RLock()
_constants: ContextVar[tuple[list[Tensor], Any] | None] = ContextVar("karush_constants", default=None)
"""In a capture: the tensors that its graph must keep alive, and a stream that is not being captured."""
_shared: OrderedDict[Hashable, "Executable | int"] = OrderedDict()
"""The most recent keys, each with its executable or its count of calls."""


class Executable:
    """The device's share of `function`, on copies of `inputs`. The function must have run before."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
        self._graph, self._constants, device = torch.cuda.CUDAGraph(), list[Tensor](), inputs[0].device
        with torch.inference_mode(False):
            self.inputs = [x.detach().clone(memory_format=torch.contiguous_format) for x in inputs]
        token = _constants.set((self._constants, torch.cuda.current_stream(device)))
        reserved = torch.cuda.memory_reserved(device)
        try:
            with _lock, _capturing(self._graph, device):
                self.outputs = function(*self.inputs)
        finally:
            _constants.reset(token)
        self.size = torch.cuda.memory_reserved(device) - reserved

    def replay(self) -> None:
        self._graph.replay()


def sent(host: Tensor, device: torch.device) -> Tensor:
    """A constant on the device. A blocking copy would wait for all the work that is queued before it."""
    if (capture := _constants.get()) is None:
        return host.to(device, non_blocking=True)
    with torch.cuda.stream(capture[1]):
        capture[0].append(host.to(device, non_blocking=True))
    return capture[0][-1]


def replayed(key: Hashable, function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Sequence[Tensor]:
    """`function(*inputs)` with no derivative, for a function that reads only its inputs. Equal keys share a graph."""
    if torch.cuda.is_current_stream_capturing():
        return function(*inputs)
    device, precision = inputs[0].device, getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    key = torch.cuda.current_stream(device), key, precision, inputs[0].dtype, *[x.shape for x in inputs]
    with _lock:
        known = _shared.pop(key, 0)
        if isinstance(known, int):
            known = (known == _CALLS_TO_REPAY and _affordable(function, inputs)) or known + 1
        _shared[key] = known
        if len(_shared) > _MAX_SHARED and isinstance(_shared.popitem(last=False)[1], Executable):
            torch.cuda.empty_cache()
        if isinstance(known, Executable):
            torch._foreach_copy_(known.inputs, inputs)
            known.replay()
            return [x.clone() for x in known.outputs]
    return function(*inputs)


def _affordable(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Executable | None:
    held = sum(each.size for each in _shared.values() if isinstance(each, Executable))
    with suppress(torch.OutOfMemoryError):
        if held + (executable := Executable(function, inputs)).size <= _MAX_SHARED_BYTES:
            return executable
        del executable
    # Nothing else can use the memory of a dropped graph until it is given back.
    torch.cuda.empty_cache()
    return None


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    generator = torch.cuda.default_generators[device.index]
    state, stream = generator.clone_state(), _capture_stream(device)
    with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
        # cuBLAS keeps a workspace for each thread and stream, which must not lie in one graph's memory.
        ones = torch.ones((2, 2), device=device)
        torch.addmm(ones[0], ones, ones) @ ones
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            yield
            graph.capture_end()
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            # A capture that fails leaves the generator waiting for its end.
            generator.graphsafe_set_state(state)
            raise


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
