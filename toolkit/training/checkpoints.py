"""A folder from which a fit goes on exactly where it stopped.

It holds safetensors files: "fingerprint", which says whose folder it is; "snapshot-1", "snapshot-2" and so on; and
"latest", which has the optimiser's state and says how many snapshots count. That one is written last, so an
interruption at any moment leaves a folder that can be resumed.

Of several workers, only the chief, of rank 0, touches the folder, so they need not share a disk.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.solver import Snapshot
from karush.core.storage import FilePath, replacing
from karush.toolkit.training.fingerprint import Fingerprinter
from karush.toolkit.training.workers import any_rank, broadcast, current_workers, sharing_errors

_LAYOUT_VERSION = 2
_STATE_PREFIX = "state/"


@attrs.frozen(eq=False)
class Checkpoint:
    """What the loop needs in order to replay one snapshot."""

    step: int
    batch_objective: float
    snapshot: Snapshot
    solver_state: Mapping[str, Array]
    units: Array
    """What the objective and each constraint are divided by for the solver."""


class CheckpointFolder:
    """Writes and reads one fit's checkpoints. Every worker makes the same calls, and only the chief's `path` counts."""

    def __init__(self, path: FilePath | None, fingerprinter: Fingerprinter) -> None:
        self._folder = Path(path or "")
        self._fingerprinter = fingerprinter
        with sharing_errors():
            if current_workers().is_chief:
                self._make_folder()

    def write(self, number: int, checkpoint: Checkpoint, optimizer_state: Sequence[Array]) -> None:
        """Add the checkpoint `number`, counted from 1."""
        arrays = {
            **_by_position(checkpoint.snapshot),
            **{_STATE_PREFIX + name: value for name, value in checkpoint.solver_state.items()},
            "step": np.array(checkpoint.step),
            "batch_objective": np.array(checkpoint.batch_objective),
            "units": checkpoint.units,
        }
        latest = {
            **_by_position(optimizer_state),
            "version": np.array(_LAYOUT_VERSION),
            "count": np.array(number),
        }
        with sharing_errors():
            # Every worker runs the model for this, in case a layer of the user's exchanges values with the others.
            fingerprint = self._fingerprinter.take(checkpoint.snapshot) if number == 1 else None
            if current_workers().is_chief:
                if fingerprint:
                    self._write("fingerprint", fingerprint)
                self._write(f"snapshot-{number}", arrays)
                self._write("latest", latest)

    def read(self) -> Iterator[Checkpoint]:
        """The checkpoints so far, oldest first. Those of another fit are refused before the first is given."""
        if not any_rank(current_workers().is_chief and self._path("latest").exists()):
            return
        latest = self._read("latest")
        self._require_own(latest)
        for number in range(1, int(latest["count"]) + 1):
            yield self._read_checkpoint(number)

    def optimizer_state(self) -> list[Array]:
        """The optimiser's moments and counters at the last checkpoint."""
        return _in_order(self._read("latest"))

    def _require_own(self, latest: Mapping[str, Array]) -> None:
        if not np.array_equal(latest.get("version", ()), _LAYOUT_VERSION):
            raise InputError(
                f"The checkpoint in {self._folder} comes from another release of Karush, so this one cannot tell "
                "whether it belongs to this fit. Finish the fit with that release, or name another folder."
            )
        fingerprint = self._read("fingerprint")
        first = self._read_checkpoint(1)
        with sharing_errors():
            difference = self._fingerprinter.find_difference(fingerprint, first.snapshot)
        # The fingerprint is the chief's, so the chief's answer holds for all.
        difference = broadcast((difference or "").encode()).decode()
        if difference:
            raise InputError(
                f"The checkpoint in {self._folder} comes from a fit with other data, settings or model: it differs in "
                f"{difference}. Repeat that call, or name another folder."
            )

    def _read_checkpoint(self, number: int) -> Checkpoint:
        arrays = self._read(f"snapshot-{number}")
        state = {name.removeprefix(_STATE_PREFIX): arrays[name] for name in arrays if name.startswith(_STATE_PREFIX)}
        step = int(arrays["step"])
        return Checkpoint(step, float(arrays["batch_objective"]), _in_order(arrays), state, arrays["units"])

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


def _by_position(arrays: Sequence[Array]) -> dict[str, Array]:
    return {str(index): array for index, array in enumerate(arrays)}


def _in_order(arrays: Mapping[str, Array]) -> list[Array]:
    """The inverse of `_by_position`, which leaves out the arrays that have names."""
    positions = sorted(int(name) for name in arrays if name.isdigit())
    return [arrays[str(position)] for position in positions]
