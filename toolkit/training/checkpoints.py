"""A folder from which a fit goes on exactly where it stopped.

Each snapshot has a file of its own. The file "latest" is written after it, and says how many of them count.
Of several workers, only the chief touches the folder, so they need not share a disk.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from karush.core import ops
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.optimizer import Optimizer
from karush.core.problem import Problem
from karush.core.solver import Snapshot, Solver, Training
from karush.core.storage import FilePath, replacing
from karush.toolkit.data.lazy import blocks
from karush.toolkit.training.batches import host_values
from karush.toolkit.training.workers import any_rank, broadcast, current_workers, sharing_errors


@attrs.frozen(eq=False)
class Saved:
    step: int
    batch_objective: float
    snapshot: Snapshot
    state: Mapping[str, Array]


class Checkpoints:
    def __init__(self, folder: FilePath | None, identity: bytes) -> None:
        self._folder, self._identity = Path(folder or ""), np.frombuffer(identity, np.uint8)
        with sharing_errors():
            if current_workers().is_chief:
                self._make_folder()

    def write(self, number: int, saved: Saved, optimizer_state: Sequence[Array]) -> None:
        state = {f"state/{name}": value for name, value in saved.state.items()}
        scalars = {"step": np.array(saved.step), "batch_objective": np.array(saved.batch_objective)}
        latest = {**_numbered(optimizer_state), "count": np.array(number), "identity": self._identity}
        with sharing_errors():
            if current_workers().is_chief:
                self._write(f"snapshot-{number}", {**_numbered(saved.snapshot), **state, **scalars})
                self._write("latest", latest)

    def snapshots(self) -> Iterator[Saved]:
        if not any_rank(current_workers().is_chief and self._path("latest").exists()):
            return
        latest = self._read("latest")
        if not np.array_equal(latest.get("identity", ()), self._identity):
            raise InputError(
                f"The checkpoint in {self._folder} comes from a fit with other data, settings or model. "
                "Repeat that call, with the rows in the same order, or name another folder."
            )
        for number in range(1, int(latest["count"]) + 1):
            arrays = self._read(f"snapshot-{number}")
            state = {name.removeprefix("state/"): value for name, value in arrays.items() if name.startswith("state/")}
            yield Saved(int(arrays["step"]), float(arrays["batch_objective"]), _listed(arrays), state)

    def optimizer_state(self) -> list[Array]:
        return _listed(self._read("latest"))

    def _make_folder(self) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"checkpoint must be a folder, but {self._folder} cannot be made one: {error}.") from error

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"

    def _write(self, name: str, arrays: Mapping[str, Array]) -> None:
        with replacing(self._path(name)) as temporary:
            temporary.write_bytes(save({key: np.array(value, order="C") for key, value in arrays.items()}))

    def _read(self, name: str) -> dict[str, Array]:
        try:
            with sharing_errors():
                data = self._path(name).read_bytes() if current_workers().is_chief else b""
            return load(broadcast(data))
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot resume from {self._path(name)}: it is missing or damaged ({error}).") from error


def identity(solver: Solver, problem: Problem, training: Training) -> bytes:
    """A digest of what must be the same for a checkpoint, or another worker, to belong to a fit."""
    optimizer = training.optimizer
    settings = (
        (training.steps, training.batch_size, training.snapshots, training.seed, problem.backend.name),
        attrs.evolve(optimizer, schedule=None) if isinstance(optimizer, Optimizer) else type(optimizer),
        solver if attrs.has(type(solver)) else type(solver),
        (problem.constraints, problem.description),
        [(tuple(each.shape), ops.dtype(each)) for each in (*problem.variables, *problem.buffers)],
    )
    digest = hashlib.sha256(repr(settings).encode())
    for column in map(host_values, (*problem.data.values(), *(training.validation or {}).values())):
        for part in blocks(column):
            digest.update(np.ascontiguousarray(column[part]).data)
    return digest.digest()


def _numbered(arrays: Sequence[Array]) -> dict[str, Array]:
    return {str(index): array for index, array in enumerate(arrays)}


def _listed(arrays: Mapping[str, Array]) -> list[Array]:
    return [arrays[str(index)] for index in range(sum(map(str.isdigit, arrays)))]
