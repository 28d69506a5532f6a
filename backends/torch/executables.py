"""Replays work on a CUDA device as one graph, which spares Python's dispatch and a launch for each operation."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from karush.backends.torch import private

_MAX_CACHED_KEYS = 16
_MAX_CACHED_BYTES = 2**30
_CALLS_BEFORE_CAPTURE = 10
"""A capture costs about what this many replays save."""


class _Capture(NamedTuple):
    constants: list[Tensor]
    """The tensors that the graph must keep alive."""
    free_stream: torch.cuda.Stream
    """A stream that is not being captured."""


_lock = threading.RLock()
_current_capture: ContextVar[_Capture | None] = ContextVar("karush_capture", default=None)
_cache: OrderedDict[Hashable, "Executable | int"] = OrderedDict()
"""The most recent keys, each with its executable or its count of calls."""


class Executable:
    """The device's share of `function`, on copies of `inputs`. The function must have run before."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
        device = inputs[0].device
        self._graph = torch.cuda.CUDAGraph()
        self._constants: list[Tensor] = []
        # The copies last as long as the graph. One cut from a large cached block would keep all of it reserved.
        with _lock:
            torch.cuda.empty_cache()
        with torch.inference_mode(False):
            self.inputs = [x.detach().clone(memory_format=torch.contiguous_format) for x in inputs]
        token = _current_capture.set(_Capture(self._constants, torch.cuda.current_stream(device)))
        reserved_before = torch.cuda.memory_reserved(device)
        try:
            with _lock, _capturing(self._graph, device):
                self.outputs = function(*self.inputs)
        finally:
            _current_capture.reset(token)
        self.size = torch.cuda.memory_reserved(device) - reserved_before

    def replay(self) -> None:
        self._graph.replay()


def send_constant(host: Tensor, device: torch.device) -> Tensor:
    """A constant on the device. A blocking copy would wait for all the work that is queued before it."""
    capture = _current_capture.get()
    if capture is None:
        return host.to(device, non_blocking=True)
    with torch.cuda.stream(capture.free_stream):
        constant = host.to(device, non_blocking=True)
    capture.constants.append(constant)
    return constant


def call_or_replay(key: Hashable, function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Sequence[Tensor]:
    """`function(*inputs)` with no derivative, for a function that reads only its inputs. Equal keys share a graph."""
    if torch.cuda.is_current_stream_capturing():
        return function(*inputs)
    stream = torch.cuda.current_stream(inputs[0].device)
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)  # New in torch 2.9.
    key = (stream, key, precision, inputs[0].dtype, *[x.shape for x in inputs])
    with _lock:
        executable = _count_call(key, function, inputs)
        if executable is not None:
            private.copy_all(executable.inputs, inputs)
            executable.replay()
            return [x.clone() for x in executable.outputs]
    return function(*inputs)


def _count_call(key: Hashable, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Executable | None:
    """The key's executable, once it has been called often enough to have one."""
    entry = _cache.pop(key, 0)
    if isinstance(entry, int):
        captured = _capture_within_budget(function, inputs) if entry == _CALLS_BEFORE_CAPTURE else None
        entry = entry + 1 if captured is None else captured
    _cache[key] = entry
    if len(_cache) > _MAX_CACHED_KEYS:
        # No name holds the dropped graph, so that its memory is free before it is given back.
        dropped_a_graph = isinstance(_cache.popitem(last=False)[1], Executable)
        if dropped_a_graph:
            torch.cuda.empty_cache()
    return entry if isinstance(entry, Executable) else None


def _capture_within_budget(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Executable | None:
    held = sum(entry.size for entry in _cache.values() if isinstance(entry, Executable))
    with suppress(torch.OutOfMemoryError):
        executable = Executable(function, inputs)
        if held + executable.size <= _MAX_CACHED_BYTES:
            return executable
        del executable
    # Nothing else can use the memory of a dropped graph until it is given back.
    torch.cuda.empty_cache()
    return None


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    generator = torch.cuda.default_generators[device.index]
    state = generator.clone_state()
    with torch.cuda.stream(_capture_stream(device)), torch.autograd.set_multithreading_enabled(False):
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
