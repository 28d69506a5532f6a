"""Snapshots: copies of a model's values, which a fit takes as it goes and later chooses among.

A snapshot is a list of NumPy arrays: the trained variables, and then the buffers, such as running means. A fit keeps
dozens, so they go to disk once they outgrow a memory budget.
"""

import tempfile
from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array
from karush.core.problem import Problem
from karush.core.solver import Snapshot

MEMORY_BUDGET = 64 * 2**20
"""The bytes of snapshots that one fit keeps in memory."""


def take_snapshot(problem: Problem, earlier: Sequence[Snapshot] = ()) -> Snapshot:
    """A NumPy copy of the problem's variables, and then of its buffers.

    Args:
        problem: Whose values to copy.
        earlier: The fit's snapshots so far. A buffer that has not changed is shared with the last of them, and the copy
            is mapped from a temporary file once they fill the memory budget.

    Example:
        >>> import numpy as np
        >>> import karush as ks
        >>> u = ks.get_backend().variable(np.zeros(1))
        >>> problem = ks.FunctionProblem([u], lambda batch: u[0] ** 2)
        >>> restore(problem, [np.array([3.0])])
        >>> take_snapshot(problem)
        [array([3.])]
    """
    arrays = [ops.to_numpy(variable) for variable in (*problem.variables, *problem.buffers)]
    unchanged = {}
    if earlier:
        buffers = range(len(problem.variables), len(arrays))
        last = earlier[-1]
        unchanged = {index: last[index] for index in buffers if np.array_equal(arrays[index], last[index])}
    changed = [array for index, array in enumerate(arrays) if index not in unchanged]
    bytes_in_use = len(earlier) * sum(array.nbytes for array in changed)
    copies = iter([array.copy() for array in changed] if bytes_in_use <= MEMORY_BUDGET else _copy_to_disk(changed))
    return [unchanged[index] if index in unchanged else next(copies) for index in range(len(arrays))]


def restore(problem: Problem, snapshot: Snapshot) -> None:
    """Give the problem's variables and buffers the values in `snapshot`."""
    backend = problem.backend
    for variable, value in zip((*problem.variables, *problem.buffers), snapshot, strict=True):
        backend.assign(variable, value)


def _copy_to_disk(arrays: list[Array]) -> Snapshot:
    # The file has no name, and goes when the last array that maps it does.
    with tempfile.TemporaryFile() as file:
        offsets = []
        for array in arrays:
            offsets.append(file.tell())
            file.write(array.tobytes())
        file.flush()
        mapped = np.memmap(file, np.uint8, "r")
    return [np.ndarray(array.shape, array.dtype, mapped, offset) for array, offset in zip(arrays, offsets, strict=True)]
