"""Compilation, loops and randomness on TensorFlow."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from karush.backends.tensorflow import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Carry, Execution, Step


class TensorFlowExecution(Execution):
    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _Compiled(function)

    def repeat(self, step: Step[Carry], capacity: int) -> Step[Carry]:
        @self.compile
        def loop(carry: Carry, inputs: Mapping[str, Tensor], count: Tensor) -> Any:
            def body(index: Tensor, carry: Carry) -> tuple[Tensor, Carry]:
                return index + 1, step(carry, {name: tf.gather(rows, index) for name, rows in inputs.items()})

            return tf.while_loop(lambda index, _: index < count, body, (0, carry), parallel_iterations=1)[1]

        def run(carry: Carry, inputs: Mapping[str, Array]) -> Any:
            # One shape for every call means one compilation.
            padded = {name: tf.constant(np.resize(rows, (capacity, *rows.shape[1:]))) for name, rows in inputs.items()}
            return loop(carry, padded, tf.constant(min(map(len, inputs.values()))))

        return run

    def uniform(self, shape: Sequence[int], seed: Tensor, like: Tensor) -> Tensor:
        return tf.random.stateless_uniform(shape, _key(seed), dtype=like.dtype)

    def normal(self, shape: Sequence[int], seed: Tensor, like: Tensor) -> Tensor:
        return tf.random.stateless_normal(shape, _key(seed), dtype=like.dtype)

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        # Keras layers share no random state: each keeps its own among the model's variables.
        return nullcontext()

    def no_gradients(self) -> AbstractContextManager[Any]:
        return nullcontext()


def _key(seed: Tensor) -> Tensor:
    return tf.stack([ops.convert(seed, tf.int64), tf.constant(0, tf.int64)])


class _Compiled:
    """Traces once for each shape, and runs the trace under XLA unless it holds what XLA cannot run."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._graph = tf.function(function, autograph=False)
        self._fused = tf.function(self._graph.__call__, autograph=False, jit_compile=True)
        self._chosen: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._chosen:
            return self._chosen(*arguments)
        if not _calls_host(self._graph.get_concrete_function(*arguments)):
            try:
                result = self._fused(*arguments)
                self._chosen = self._fused
                return result
            except tf.errors.InvalidArgumentError as error:
                # XLA refuses while compiling, before anything has run.
                if "unsupported operations" not in error.message:
                    raise
        self._chosen = self._graph
        return self._graph(*arguments)


def _calls_host(trace: Any) -> bool:
    graph = trace.graph.as_graph_def()
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    return any("PyFunc" in node.op for body in bodies for node in body)
