"""The workers of `tf.distribute`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from karush.core.errors import InputError
from karush.core.workers import Workers


@contextmanager
def workers(launch: bool) -> Iterator[Workers]:
    """The strategy in scope, or with `launch` that of TF_CONFIG. Within the block, variables are each worker's own."""
    strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else _launched() if launch else None
    if strategy is None:
        yield Workers()
        return
    is_collective = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    size = strategy.num_replicas_in_sync
    if len(strategy.extended.worker_devices) > 1 or (size > 1 and not is_collective):
        raise InputError(
            f"A fit runs under MultiWorkerMirroredStrategy with one device for each worker, but {strategy} has "
            f"{strategy.extended.worker_devices}. Start a worker for each device, and let it see only that one."
        )
    rank = strategy.extended._id_in_cluster if size > 1 else 0
    with _unscoped():
        yield Workers(rank, size, lambda tensor: strategy.reduce("sum", tensor, axis=None), "tensorflow")


def local(variable: Any) -> Any:
    """This worker's part of a variable that was made in a strategy's scope."""
    return variable.values[0] if isinstance(variable, tf.distribute.DistributedValues) else variable


@cache
def _launched() -> Any:
    cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec()
    if sum(map(cluster.num_tasks, {"chief", "worker"} & {*cluster.jobs})) < 2:
        return None
    if context.context()._initialized:
        raise InputError(
            "TF_CONFIG lists several workers, but no strategy is in scope. Make a MultiWorkerMirroredStrategy as the "
            "program starts, and fit in its scope. To run a separate fit on each, use `with karush.alone():`."
        )
    return tf.distribute.MultiWorkerMirroredStrategy()


@contextmanager
def _unscoped() -> Iterator[None]:
    graph = tf.compat.v1.get_default_graph()
    stacks = graph._distribution_strategy_stack, graph._variable_creator_stack
    graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
    try:
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = stacks
