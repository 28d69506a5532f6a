"""Runs a function as a graph, and under XLA where that pays or where a graph could not run."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import forwardprop_util
from tensorflow.python.eager.context import context
from tensorflow.python.framework.ops import EagerTensor

from karush.backends.tensorflow import recording
from karush.core.arrays import Tensor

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


class Trace:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._graph = tf.function(function, autograph=False, reduce_retracing=True)
        self._fused = tf.function(self._graph.__call__, autograph=False, jit_compile=True)
        self._compiles, self._concrete, self._stepwise = True, dict[Any, Any](), dict[Any, Any]()
        self._calls: Counter[Any] = Counter()

    def __call__(self, *inputs: Tensor) -> Any:
        if not isinstance(inputs[0], np.ndarray):
            # Forward mode cannot pass through a graph whose derivative is sparse, as one for any batch size is.
            if not tf.executing_eagerly() or forwardprop_util.pack_tangents(list(inputs)).tangents:
                return self._function(*inputs)
            return self._run(inputs, on_host=False)
        with tf.device(_HOST) if _has_accelerator() else nullcontext():
            # Every public conversion takes longer than a small function does.
            return [x._numpy() for x in self._run([EagerTensor(x, _HOST) for x in inputs], on_host=True)]

    def _run(self, inputs: Sequence[Tensor], on_host: bool) -> Any:
        shapes = tuple([x._shape_tuple() for x in inputs])
        self._calls[shapes] += 1
        # XLA runs on the calling thread, and so do single operations.
        if self._compiles and (_in_callback.get() or self._calls[shapes] > _CALLS_TO_REPAY_XLA):
            try:
                return self._run_fused(shapes, inputs, on_host)
            except tf.errors.InvalidArgumentError as error:
                if "unsupported operations" not in error.message:
                    raise
                self._compiles = False
        if not _in_callback.get():
            return self._graph(*inputs)
        if shapes not in self._stepwise:
            self._stepwise[shapes] = recording.record(self._graph, inputs)
        return self._stepwise[shapes].run(self._stepwise[shapes].captured, *inputs)

    def _run_fused(self, shapes: Any, inputs: Sequence[Tensor], on_host: bool) -> Any:
        if shapes not in self._concrete:
            self._concrete[shapes] = self._fused.get_concrete_function(*inputs)
        # Matching the arguments to a signature would take longer than running a small function.
        concrete = self._concrete[shapes]
        if on_host:
            return context().call_function(concrete.name, [*inputs, *concrete.captured_inputs], len(concrete.outputs))
        return concrete._call_flat(list(inputs), concrete.captured_inputs)


@cache
def _has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())
