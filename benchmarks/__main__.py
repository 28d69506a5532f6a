"""Runs jobs beside Karush's peers, prints their figures, and on request writes them in the manual."""

import argparse
import json
import os
import queue
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import manual
from benchmarks.harness import Row
from benchmarks.jobs import BOTH, JOBS, QUALITY, SPEED
from benchmarks.worker import LEFT_OUT

ROOT = Path(__file__).parents[1]
GROUPS = {"speed": SPEED, "quality": QUALITY}
THREAD_SETTINGS = (
    *(f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA", "RAYON")),
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "2", "TQDM_DISABLE": "1"}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join([*GROUPS, *JOBS])} (default: all)")
    parser.add_argument("--data", type=Path, help="the folder with the public tables; a job that lacks one is left out")
    parser.add_argument("--backend", choices=BOTH, help="default: both")
    parser.add_argument("--device", default="cpu", help="a torch device, such as cuda (default: cpu)")
    parser.add_argument("--threads", type=int, default=1, help="for each job, on both sides (default: 1)")
    parser.add_argument("--workers", type=int, default=1, help="the jobs that run at once (default: 1)")
    parser.add_argument("--write", action="store_true", help="put the tables in the manual")
    options = parser.parse_args()
    options.jobs = [job for name in options.jobs or JOBS for job in GROUPS.get(name, [name])]
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {min(unknown)}")
    if options.device != "cpu":
        options.backend = "torch"
    if options.write and (options.backend or options.threads != 1):
        parser.error("the manual's tables are for both backends on one thread of a CPU")
    return options


def share_cores(options: argparse.Namespace) -> queue.Queue:
    """The cores of each worker, or an empty list where a process is not held to any."""
    can_pin = sys.platform == "linux" and options.device == "cpu"
    cores = sorted(os.sched_getaffinity(0)) if can_pin else []
    shares: queue.Queue = queue.Queue()
    for worker in range(options.workers):
        shares.put(cores[worker * options.threads : (worker + 1) * options.threads])
    return shares


def run_worker(job: str, backend: str | None, cores: list[int], options: argparse.Namespace) -> list[Row]:
    environment = {**QUIET, **os.environ, **dict.fromkeys(THREAD_SETTINGS, str(options.threads))}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "rows.json"
        request = {
            "job": job,
            "backend": backend,
            "data": options.data and str(options.data.resolve()),
            "device": options.device,
            "cores": cores,
            "output": str(output),
        }
        command = [sys.executable, "-m", "benchmarks.worker", json.dumps(request)]
        subprocess.run(command, cwd=ROOT, env=environment, check=True)
        return [Row(*cells) for cells in json.loads(output.read_text())]


def main() -> int:
    options = parse_options()
    free_cores = share_cores(options)

    def run_on_free_cores(job: str, backend: str | None) -> list[Row]:
        cores = free_cores.get()
        try:
            return run_worker(job, backend, cores, options)
        finally:
            free_cores.put(cores)

    failed = []
    with ThreadPoolExecutor(options.workers) as pool:
        runs = {job: {} for job in options.jobs}
        for job in runs:
            for backend in JOBS[job].backends:
                if backend is None or options.backend in (None, backend):
                    runs[job][backend] = pool.submit(run_on_free_cores, job, backend)
        for job, by_backend in runs.items():
            try:
                results = {backend: run.result() for backend, run in by_backend.items()}
            except subprocess.CalledProcessError as error:
                if error.returncode != LEFT_OUT:
                    failed.append(job)
                continue
            if results and options.write:
                manual.write_table(job, results)
    if failed:
        print(f"These jobs failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
