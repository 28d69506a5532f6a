"""Copies of a problem's variables, kept on disk once they outgrow a memory budget."""

import tempfile
from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array
from karush.core.problem import Problem
from karush.core.solver import Snapshot

MEMORY_BUDGET = 64 * 2**20


def take_snapshot(problem: Problem, kept: Sequence[Snapshot] = ()) -> Snapshot:
    """The current values. A buffer that has not changed since the last of `kept` is shared with it."""
    arrays = [ops.to_numpy(variable) for variable in (*problem.variables, *problem.buffers)]
    buffers = range(len(problem.variables), len(arrays)) if kept else ()
    shared = {index for index in buffers if np.array_equal(arrays[index], kept[-1][index])}
    changed = [array for index, array in enumerate(arrays) if index not in shared]
    fits = len(kept) * sum(array.nbytes for array in changed) <= MEMORY_BUDGET
    copies = iter([array.copy() for array in changed] if fits else _spill(changed))
    return [kept[-1][index] if index in shared else next(copies) for index in range(len(arrays))]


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
