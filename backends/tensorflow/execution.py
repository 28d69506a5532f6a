"""Compiled functions and training loops on TensorFlow: as graphs, and under XLA where that pays."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from karush.backends.tensorflow import cluster, executables, private
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend, Carry, Step
from karush.core.workers import Workers

# What XLA takes to compile a graph, and what it then saves on each run.
_SECONDS_TO_COMPILE = 0.3
_SECONDS_TO_COMPILE_AN_OPERATION = 1e-3
_SECONDS_SAVED_ON_AN_OPERATION = 1e-6
_SECONDS_SAVED_ON_AN_ELEMENT = 3e-10
_COST_NOTHING = {"Const", "Identity", "Placeholder", "Reshape", "StatelessWhile", "While"}


class TensorFlowExecution(Backend):
    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _Compiled(function)

    def repeat(
        self,
        step: Step[Carry],
        capacity: int,
        total: int | None = None,
        like: Tensor = None,
        components: Sequence[object] | None = None,
    ) -> Step[Carry]:
        def loop(carry: Carry, inputs: Mapping[str, Tensor], count: Tensor) -> Any:
            def body(index: Tensor, carry: Carry) -> tuple[Tensor, Carry]:
                carry = step(carry, {name: tf.gather(rows, index) for name, rows in inputs.items()})
                private.forget_custom_gradients()
                return index + 1, carry

            _, carry = tf.while_loop(lambda index, _: index < count, body, (0, carry), parallel_iterations=1)
            return carry

        compiled = _Compiled(loop, repeats=total, is_loop=True)

        def run(carry: Carry, inputs: Mapping[str, Array]) -> Any:
            # One shape for every call means one compilation.
            padded = {name: tf.constant(np.resize(rows, (capacity, *rows.shape[1:]))) for name, rows in inputs.items()}
            return compiled(carry, padded, tf.constant(min(map(len, inputs.values()))))

        return run

    def workers(self, launch: bool = False) -> AbstractContextManager[Workers]:
        return cluster.workers(launch)


class _Compiled:
    """Traces once for each shape, and runs the trace under XLA unless XLA cannot run it or would not pay off."""

    def __init__(self, function: Callable[..., Any], repeats: int | None = None, is_loop: bool = False) -> None:
        self._repeats = repeats
        self._is_loop = is_loop
        self._graph = tf.function(function, autograph=False)
        self._chosen: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._chosen:
            return self._chosen(*arguments)
        trace = self._graph.get_concrete_function(*arguments)
        operations = _operations(trace)
        leaves_device = any("PyFunc" in operation.op or "Collective" in operation.op for operation in operations)
        if not leaves_device and not _is_brief(operations, self._repeats):
            under_xla = self._under_xla(trace)
            try:
                result = under_xla(*arguments)
            except tf.errors.InvalidArgumentError as error:
                if not executables.is_refusal(error):
                    raise
            else:
                self._chosen = under_xla
                return result
        self._chosen = self._graph
        return self._graph(*arguments)

    def _under_xla(self, trace: Any) -> Any:
        # Only a loop is sure to keep its shapes, and to need no derivative.
        if self._is_loop and private.can_call_by_name:
            return executables.shared_executable(trace)
        return tf.function(self._graph.__call__, autograph=False, jit_compile=True)


def _operations(trace: Any) -> list[Any]:
    """The `NodeDef`s of a trace and of every function that it calls."""
    graph = trace.graph.as_graph_def(add_shapes=True)
    return [*graph.node, *(node for function in graph.library.function for node in function.node_def)]


def _is_brief(operations: list[Any], repeats: int | None) -> bool:
    """Whether a plain graph would be done before XLA had made up for compiling it.

    This is judged from sizes and not from a clock, so that a seed always gives the same result.
    """
    if repeats is None:
        return False
    working = [operation for operation in operations if operation.op not in _COST_NOTHING]
    shapes = [shape for operation in working for shape in private.output_shapes(operation)]
    elements = sum(math.prod(max(axis.size, 1) for axis in shape.dim) for shape in shapes)
    saved_on_a_run = len(operations) * _SECONDS_SAVED_ON_AN_OPERATION + elements * _SECONDS_SAVED_ON_AN_ELEMENT
    spent = _SECONDS_TO_COMPILE + len(operations) * _SECONDS_TO_COMPILE_AN_OPERATION
    return repeats * saved_on_a_run < spent
