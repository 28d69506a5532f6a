"""Copies of a problem's variables, kept on disk once they outgrow a memory budget."""

import tempfile

import numpy as np

from karush.core import ops
from karush.core.arrays import Array
from karush.core.problem import Problem
from karush.core.solver import Snapshot

MEMORY_BUDGET = 64 * 2**20


def take_snapshot(problem: Problem, kept: int = 0) -> Snapshot:
    """The current values. `kept` is how many snapshots the caller holds already."""
    arrays = [ops.to_numpy(variable) for variable in (*problem.variables, *problem.buffers)]
    if kept * sum(array.nbytes for array in arrays) <= MEMORY_BUDGET:
        return [array.copy() for array in arrays]
    return _spill(arrays)


def restore(problem: Problem, snapshot: Snapshot) -> None:
    backend = problem.backend
    for variable, value in zip((*problem.variables, *problem.buffers), snapshot, strict=True):
        backend.assign(variable, value)


def _spill(arrays: list[Array]) -> Snapshot:
    # The file has no name, and goes when the last array that maps it does.
    with tempfile.TemporaryFile() as file:
        offsets = []
        for array in arrays:
            offsets.append(file.tell())
            file.write(array.tobytes())
        file.flush()
        mapped = np.memmap(file, np.uint8, "r")
    return [np.ndarray(each.shape, each.dtype, mapped, at) for each, at in zip(arrays, offsets, strict=True)]
