"""The workers of `tf.distribute`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import tensorflow as tf

from karush.backends.tensorflow import private
from karush.core.errors import InputError
from karush.core.workers import Workers


@contextmanager
def workers(launch: bool) -> Iterator[Workers]:
    """The strategy in scope, or with `launch` that of TF_CONFIG. Within the block, variables are each worker's own."""
    strategy = None
    if tf.distribute.has_strategy():
        strategy = tf.distribute.get_strategy()
    elif launch:
        strategy = _strategy_from_environment()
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
    rank = _rank(strategy.cluster_resolver) if size > 1 else 0
    with private.outside_strategy():
        yield Workers(rank, size, lambda tensor: strategy.reduce("sum", tensor, axis=None), "tensorflow")


def local(variable: Any) -> Any:
    """This worker's part of a variable that was made in a strategy's scope."""
    return variable.values[0] if isinstance(variable, tf.distribute.DistributedValues) else variable


def _rank(resolver: Any) -> int:
    """The chief, if the cluster has one, comes before the workers."""
    follows_a_chief = resolver.task_type == "worker" and "chief" in resolver.cluster_spec().jobs
    return int(resolver.task_id) + (1 if follows_a_chief else 0)


@cache
def _strategy_from_environment() -> Any:
    cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec()
    if sum(map(cluster.num_tasks, {"chief", "worker"} & {*cluster.jobs})) < 2:
        return None
    if private.has_runtime_started():
        raise InputError(
            "TF_CONFIG lists several workers, but no strategy is in scope. Make a MultiWorkerMirroredStrategy as the "
            "program starts, and fit in its scope. To run a separate fit on each, use `with karush.alone():`."
        )
    return tf.distribute.MultiWorkerMirroredStrategy()
