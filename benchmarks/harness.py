"""What a job is given and what it yields, and the timing of Karush and a peer in turns."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

SPEED_GOAL = 2.0


class MissingData(Exception):
    """A job needs a file that the data folder lacks, so it is left out."""


class Run(NamedTuple):
    """The settings of one run of a job. Its backend is already Karush's default."""

    backend: str | None
    data: Path | None = None
    device: str = "cpu"

    def file(self, name: str) -> Path:
        if self.data is None or not (self.data / name).exists():
            raise MissingData(name)
        return self.data / name

    def table(self, name: str, **options):
        import pandas as pd

        return pd.read_csv(self.file(name), **options)

    def on_device(self, model, **options):
        """A Karush model, built on the device if one was chosen."""
        if self.device == "cpu":
            return model
        return model.build(sys.modules["torch"].zeros((), device=self.device), **options)


class Row(NamedTuple):
    """One line of a job's table. The lines of the two backends are merged by `case`."""

    case: str
    value: str
    """Karush's figure."""
    peer: str = ""
    """The name and the figure of each peer."""
    goal: str = ""
    misses: bool = False
    """Whether Karush falls short of the goal. Such a figure is set in bold."""
    accuracy: str = ""
    """Beside a time: Karush's, then the peer's."""
    tuned: bool = False
    """Whether the defaults were chosen with this problem in view. Such a case gets a dagger."""


def race(
    case: str,
    ours: Callable[[], object],
    peer_name: str,
    peer: Callable[[], object],
    *,
    goal: float = SPEED_GOAL,
    rounds: int = 7,
    calls: int = 1,
    whole_fit: bool = False,
    accuracy: Callable[[object], str] | None = None,
    tuned: bool = False,
) -> Row:
    """Time both sides in turns, and give the ratio of their medians.

    Args:
        calls: The calls that one timing spans, for a function that is too quick to time alone.
        whole_fit: Count the first call and its compilation. Otherwise each side is called once before the clock starts.
        accuracy: Describes what either side returned last.
    """
    if not whole_fit:
        warm_up(ours)
        peer()
    our_times = []
    peer_times = []
    for _ in range(rounds):
        if whole_fit:
            forget_executables()
        our_time, our_result = time_calls(ours, calls)
        peer_time, peer_result = time_calls(peer, calls)
        our_times.append(our_time)
        peer_times.append(peer_time)
    our_time = statistics.median(our_times)
    speed_up = round(statistics.median(peer_times) / our_time, 1)
    return Row(
        case,
        f"{duration(our_time)}, {speed_up:.1f}\N{MULTIPLICATION SIGN}",
        peer_name,
        f"{goal:g}\N{MULTIPLICATION SIGN}",
        misses=speed_up < goal,
        accuracy=f"{accuracy(our_result)} / {accuracy(peer_result)}" if accuracy else "",
        tuned=tuned,
    )


def warm_up(function: Callable[[], object]) -> None:
    """Call it once, and have its kernels compiled, as they are a few calls into a training loop."""
    with mock.patch.dict(os.environ, KARUSH_COMPILE="always"):
        function()


def time_calls(function: Callable[[], object], calls: int = 1) -> tuple[float, object]:
    """The mean seconds of a call, and the last result."""
    start = time.perf_counter()
    for _ in range(calls):
        result = function()
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls, result


def forget_executables() -> None:
    """Make the next TensorFlow fit compile again, as a user's first one does."""
    executables = sys.modules.get("karush.backends.tensorflow.executables")
    if executables is not None:
        executables.PREFIX += "x"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms"
