"""Runs one job on one backend, in this process, and saves its rows. The runner starts one such process for each."""

import json
import os
import pkgutil
import sys
import warnings
from pathlib import Path

from benchmarks.harness import MissingData, Run
from benchmarks.jobs import JOBS

LEFT_OUT = 3
"""The exit status of a job whose data or peer is missing."""


def run_job(name: str, run: Run, output: Path) -> None:
    warnings.simplefilter("ignore")
    function = pkgutil.resolve_name(f"benchmarks.{JOBS[name].function}")
    if run.backend is not None:
        import karush

        karush.use_backend(run.backend)
        karush.get_backend()  # Importing a framework is timed on neither side.
    rows = []
    for row in function(run):
        cells = [row.case, row.value, row.peer, row.accuracy, "MISSES THE GOAL" if row.misses else ""]
        print(f"{name}, {run.backend or 'no framework'}:", " | ".join(filter(None, cells)), flush=True)
        rows.append(row._replace(misses=bool(row.misses)))
    output.write_text(json.dumps(rows))


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    # XLA sizes its own thread pool by the cores that the process may use.
    if request["cores"]:
        os.sched_setaffinity(0, request["cores"])
    data = request["data"] and Path(request["data"])
    try:
        run_job(request["job"], Run(request["backend"], data, request["device"]), Path(request["output"]))
    except (MissingData, ModuleNotFoundError) as error:
        print(f"{request['job']} is left out. {type(error).__name__}: {error}", flush=True)
        sys.exit(LEFT_OUT)
