"""Compilation, loops and randomness on TensorFlow."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from karush.backends.tensorflow import cluster, executables
from karush.core import noise
from karush.core.arrays import Array, Tensor
from karush.core.backend import Carry, Execution, Step
from karush.core.workers import Workers

# In seconds: what XLA takes to compile a small graph, and what it then saves on each run.
_COMPILING, _COMPILING_EACH_OPERATION = 0.3, 1e-3
_SAVED_EACH_OPERATION, _SAVED_EACH_ELEMENT = 1e-6, 3e-10
_SMALL_GRAPH = 1000
_FREE = {"Const", "Identity", "Placeholder", "Reshape", "StatelessWhile", "While"}


class TensorFlowExecution(Execution):
    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _Compiled(function)

    def repeat(self, step: Step[Carry], capacity: int, total: int | None = None, like: Tensor = None) -> Step[Carry]:
        @partial(_Compiled, repeats=total, is_loop=True)
        def loop(carry: Carry, inputs: Mapping[str, Tensor], count: Tensor) -> Any:
            def body(index: Tensor, carry: Carry) -> tuple[Tensor, Carry]:
                carry = step(carry, {name: tf.gather(rows, index) for name, rows in inputs.items()})
                executables.forget_custom_gradients()
                return index + 1, carry

            with executables.capturing_all():
                return tf.while_loop(lambda index, _: index < count, body, (0, carry), parallel_iterations=1)[1]

        def run(carry: Carry, inputs: Mapping[str, Array]) -> Any:
            # One shape for every call means one compilation.
            padded = {name: tf.constant(np.resize(rows, (capacity, *rows.shape[1:]))) for name, rows in inputs.items()}
            return loop(carry, padded, tf.constant(min(map(len, inputs.values()))))

        return run

    uniform, normal = staticmethod(noise.uniform), staticmethod(noise.normal)

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        # Keras layers share no random state: each keeps its own among the model's variables.
        return nullcontext()

    def workers(self, launch: bool = False) -> AbstractContextManager[Workers]:
        return cluster.workers(launch)

    def no_gradients(self) -> AbstractContextManager[Any]:
        return nullcontext()


class _Compiled:
    """Traces once for each shape, and runs the trace under XLA unless XLA cannot run it or would not pay off."""

    def __init__(self, function: Callable[..., Any], repeats: int | None = None, is_loop: bool = False) -> None:
        self._repeats, self._is_loop = repeats, is_loop
        self._graph = tf.function(function, autograph=False)
        self._chosen: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._chosen:
            return self._chosen(*arguments)
        operations = _operations(trace := self._graph.get_concrete_function(*arguments))
        leaves_device = any("PyFunc" in each.op or "Collective" in each.op for each in operations)
        if not leaves_device and not _is_brief(operations, self._repeats):
            try:
                result = (fused := self._fused(trace))(*arguments)
                self._chosen = fused
                return result
            except tf.errors.InvalidArgumentError as error:
                # XLA refuses while compiling, before anything has run.
                if "unsupported operations" not in error.message:
                    raise
        self._chosen = self._graph
        return self._graph(*arguments)

    def _fused(self, trace: Any) -> Any:
        if self._is_loop:
            return executables.executable(trace)
        return tf.function(self._graph.__call__, autograph=False, jit_compile=True)


def _operations(trace: Any) -> list[Any]:
    graph = trace.graph.as_graph_def(add_shapes=True)
    return [*graph.node, *(node for function in graph.library.function for node in function.node_def)]


def _is_brief(operations: list[Any], repeats: int | None) -> bool:
    """Whether a plain graph would be done before XLA had made up for compiling it.

    This is judged from sizes and not from a clock, so that a seed always gives the same result.
    """
    if repeats is None or len(operations) > _SMALL_GRAPH:
        return False
    shapes = [shape for each in operations if each.op not in _FREE for shape in each.attr["_output_shapes"].list.shape]
    elements = sum(math.prod(max(axis.size, 1) for axis in shape.dim) for shape in shapes)
    saved = repeats * (len(operations) * _SAVED_EACH_OPERATION + elements * _SAVED_EACH_ELEMENT)
    return saved < _COMPILING + len(operations) * _COMPILING_EACH_OPERATION
