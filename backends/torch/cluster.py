"""The workers of `torch.distributed`."""

import atexit
import os
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as distributed

from karush.core.arrays import Tensor
from karush.core.workers import Workers

_latest_sums: deque[Any] = deque(maxlen=2)
"""The last sums. If one of gloo's threads is left to free a sum while Python exits, the process aborts."""


def workers(launch: bool) -> AbstractContextManager[Workers]:
    """The default process group. `launch` starts that of `torchrun`, unless the program has."""
    if not distributed.is_available():
        return nullcontext(Workers())
    has_peers = distributed.is_torchelastic_launched() and os.environ["WORLD_SIZE"] != "1"
    if launch and has_peers and not distributed.is_initialized():
        distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(_leave_group)
    if not distributed.is_initialized():
        return nullcontext(Workers())
    return nullcontext(Workers(distributed.get_rank(), distributed.get_world_size(), _sum, "torch"))


def _leave_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _sum(tensor: Tensor) -> Tensor:
    needs_gpu = tensor.is_cpu and "cpu" not in distributed.get_backend_config()
    total = tensor.to("cuda" if needs_gpu else tensor.device, copy=True, memory_format=torch.contiguous_format)
    work = distributed.all_reduce(total, async_op=True)
    _latest_sums.append(work)
    work.wait()
    return total.to(tensor.device)
