"""The training loop, and what a `Problem` or a solver needs around it: batches, snapshots, networks and workers."""

from karush.toolkit.training.batches import HostColumn, Minibatches, host_values, minibatches, place_columns
from karush.toolkit.training.feed import measurement_batch
from karush.toolkit.training.functions import FunctionProblem, Proxied
from karush.toolkit.training.loop import IterativeSolver
from karush.toolkit.training.networks import as_network, assign_values, current_values, holding
from karush.toolkit.training.pooling import gather_dataset
from karush.toolkit.training.schedules import Constant, Cosine, Linear
from karush.toolkit.training.snapshots import restore, take_snapshot
from karush.toolkit.training.workers import (
    across_workers,
    all_reduce,
    alone,
    any_rank,
    broadcast,
    current_workers,
    distributed_fit,
    require_same,
    sharing_errors,
)

__all__ = [
    "Constant",
    "Cosine",
    "FunctionProblem",
    "HostColumn",
    "IterativeSolver",
    "Linear",
    "Minibatches",
    "Proxied",
    "across_workers",
    "all_reduce",
    "alone",
    "any_rank",
    "as_network",
    "assign_values",
    "broadcast",
    "current_values",
    "current_workers",
    "distributed_fit",
    "gather_dataset",
    "holding",
    "host_values",
    "measurement_batch",
    "minibatches",
    "place_columns",
    "require_same",
    "restore",
    "sharing_errors",
    "take_snapshot",
]
