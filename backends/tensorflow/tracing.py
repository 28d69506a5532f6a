"""Runs a function as a graph, and under XLA where that pays or where a graph could not run."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from karush.backends.tensorflow import executables, private, recording
from karush.core.arrays import Tensor
from karush.core.derivatives import Program

_Shapes: TypeAlias = tuple[tuple[int, ...], ...]

_CALLS_TO_REPAY_XLA = 200
_HOST = "/job:localhost/replica:0/task:0/device:CPU:0"
_in_callback = ContextVar("karush_in_callback", default=False)


@contextmanager
def callback() -> Iterator[None]:
    """Marks Python code that a graph has called, which may hold the last thread of the pool that graphs need."""
    token = _in_callback.set(True)
    try:
        yield
    finally:
        _in_callback.reset(token)


class TensorFlowTrace:
    """A function that captures nothing. Given NumPy arrays, it runs on the host and gives arrays.

    Inside a callback a graph could wait for a thread for ever. XLA runs on the calling thread, so it serves there from
    the first call. If XLA lacks an operation, the operations run one by one, which needs no other thread either.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._graph = tf.function(function, autograph=False, reduce_retracing=True)
        self._under_xla = tf.function(self._graph.__call__, autograph=False, jit_compile=True)
        self._xla_can_run = True
        self._compiled: dict[_Shapes, Any] = {}
        self._programs: dict[_Shapes, Program] = {}
        self._calls: Counter[_Shapes] = Counter()

    def __call__(self, *inputs: Tensor) -> Any:
        if isinstance(inputs[0], np.ndarray):
            with tf.device(_HOST) if _has_accelerator() else nullcontext():
                results = self._run([private.tensor_on(x, _HOST) for x in inputs], on_host=True)
                return list(map(private.array_of, results))
        # Forward mode cannot pass through a graph whose derivative is sparse, as one for any batch size is.
        if not tf.executing_eagerly() or private.may_have_tangents(inputs):
            return self._function(*inputs)
        return self._run(inputs, on_host=False)

    def _run(self, inputs: Sequence[Tensor], on_host: bool) -> Any:
        shapes = tuple(map(private.shape_of, inputs))
        self._calls[shapes] += 1
        if self._xla_can_run and (_in_callback.get() or self._calls[shapes] > _CALLS_TO_REPAY_XLA):
            try:
                return self._run_under_xla(shapes, inputs, on_host)
            except tf.errors.InvalidArgumentError as error:
                if not executables.is_refusal(error):
                    raise
                self._xla_can_run = False
        if not _in_callback.get():
            return self._graph(*inputs)
        if shapes not in self._programs:
            self._programs[shapes] = recording.record(self._function, inputs)
        program = self._programs[shapes]
        return program.run(program.captured, *inputs)

    def _run_under_xla(self, shapes: _Shapes, inputs: Sequence[Tensor], on_host: bool) -> Any:
        if shapes not in self._compiled:
            self._compiled[shapes] = self._under_xla.get_concrete_function(*inputs)
        compiled = self._compiled[shapes]
        if on_host and private.can_call_by_name:
            # Matching the arguments to a signature would take longer than running a small function.
            return private.call_by_name(compiled.name, [*inputs, *compiled.captured_inputs], len(compiled.outputs))
        return compiled(*inputs)


@cache
def _has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())
