"""Times Karush and a peer in turns, and prints the ratio of their medians."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

DEVICE = "cpu"
"""Where both sides' torch tensors and models go."""


def options(description: str, jobs: list[str]) -> argparse.Namespace:
    """Read the command line. Call this before importing a framework, which reads its thread count once."""
    global DEVICE
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(jobs)} (default: all)")
    parser.add_argument("--backend", choices=["torch", "tensorflow"], help="default: both")
    parser.add_argument("--data", type=Path, help="the folder with the UCI tables")
    parser.add_argument("--threads", type=int, default=1, help="for both sides (default: 1)")
    parser.add_argument("--device", default="cpu", help="a torch device, such as cuda (default: cpu)")
    chosen = parser.parse_args()
    unknown = set(chosen.jobs) - set(jobs)
    if unknown:
        parser.error(f"unknown job {min(unknown)}")
    chosen.jobs = chosen.jobs or jobs
    DEVICE = chosen.device
    default_backends = ["torch", "tensorflow"] if DEVICE == "cpu" else ["torch"]
    chosen.backends = [chosen.backend] if chosen.backend else default_backends
    for library in ("OMP", "OPENBLAS", "MKL", "NUMBA", "RAYON"):
        os.environ[f"{library}_NUM_THREADS"] = str(chosen.threads)
    os.environ["TF_NUM_INTRAOP_THREADS"] = os.environ["TF_NUM_INTEROP_THREADS"] = str(chosen.threads)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # XLA sizes its own thread pool by the cores that the process may use.
    if sys.platform == "linux" and DEVICE == "cpu":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: chosen.threads])
    return chosen


def placed(model, **options):
    """A Karush model, built on the device if one was chosen."""
    return model if DEVICE == "cpu" else model.build(sys.modules["torch"].zeros((), device=DEVICE), **options)


def race(
    job: str,
    ours: Callable[[], object],
    peer_name: str,
    peer: Callable[[], object],
    *,
    rounds: int = 7,
    calls: int = 1,
    whole_fit: bool = False,
    accuracy: Callable[[object], str] | None = None,
) -> float:
    """Print one table row and return the speed-up. `accuracy` describes what either side returned.

    The first call of a step is reported apart. For a `whole_fit` it counts like any other.
    """
    first = "" if whole_fit else " / ".join(_duration(_time(side, 1)[0]) for side in (ours, peer))
    turns = [[_time(side, calls, whole_fit) for side in (ours, peer)] for _ in range(rounds)]
    our_time, peer_time = (statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
    quality = " / ".join(accuracy(result) for _, result in turns[-1]) if accuracy else ""
    cells = [job, _duration(our_time), f"{peer_name} {_duration(peer_time)}", f"{peer_time / our_time:.1f}x"]
    print("| " + " | ".join([*cells, quality, first]) + " |", flush=True)
    return peer_time / our_time


def header() -> None:
    print("| Job | Karush | Peer | Speed-up | Accuracy (Karush / peer) | First call (Karush / peer) |")
    print("|---|---|---|---|---|---|", flush=True)


def _time(function: Callable[[], object], calls: int, compiles: bool = False) -> tuple[float, object]:
    # A later fit would reuse the first one's executable.
    executables = sys.modules.get("karush.backends.tensorflow.executables")
    if compiles and executables:
        executables.PREFIX += "x"
    start = time.perf_counter()
    for _ in range(calls):
        result = function()
    if DEVICE != "cpu":
        sys.modules["torch"].accelerator.synchronize()
    return (time.perf_counter() - start) / calls, result


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
