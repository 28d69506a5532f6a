"""Refuses, before any work, an output that cannot be written or that would destroy another file of the command."""

from collections.abc import Iterable
from pathlib import Path

from karush.core.errors import InputError
from karush.toolkit.tables import is_parquet, is_table


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """None stands for a file that the user did not ask for."""
    taken = [path for path in inputs if path]
    for path in filter(None, outputs):
        if not path.resolve().parent.is_dir() or path.is_dir():
            raise InputError(f"Cannot write {path}: it must be a file in a folder that exists.")
        for other in taken:
            if _is_same_file(path, other):
                raise InputError(f"Writing {path} would overwrite {other}, which this command also uses.")
            if is_parquet(path) and path.resolve().is_relative_to(other.resolve()):
                raise InputError(f"Writing {path} would add to the rows of {other}, which this command reads.")
        taken.append(path)


def check_page(path: Path | None) -> None:
    if path and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report is an HTML page, so its name must end in .html, but got {path}.")


def check_table_output(output: Path | None, as_json: bool, inputs: Iterable[Path]) -> None:
    check_outputs([output], inputs)
    if output and (not is_table(output) or output.name == "-"):
        raise InputError(f"--output must be a .csv, .tsv or .parquet file, but got {output}. Leave it out to print.")
    if as_json and not output:
        raise InputError("--json prints a summary in place of the rows, so it needs --output.")


def _is_same_file(path: Path, other: Path) -> bool:
    """Also by way of a symbolic or a hard link."""
    return path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other))
