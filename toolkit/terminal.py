"""What the commands print, and how they exit. Nothing here interprets markup."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

_CONTROL_CHARACTERS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
"""All but the tab and the newline, and also those that turn the direction of the text that follows."""


class Exit(IntEnum):
    """The exit codes other than 0."""

    FAILED = 1
    BAD_INPUT = 2
    INFEASIBLE = 3
    REQUIREMENT_BROKEN = 4


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that a terminal or a browser does not obey them."""
    return re.sub(_CONTROL_CHARACTERS, lambda found: repr(found[0])[1:-1], text)


def show(text: object) -> None:
    """Print a result."""
    print(printable(str(text)), flush=True)


def tell(text: object) -> None:
    """Print a remark that is no part of the result."""
    print(printable(str(text)), file=sys.stderr, flush=True)


@contextmanager
def row_counter(enabled: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that shows, on a terminal, how many rows are done."""
    with Progress(
        BarColumn(),
        "{task.completed:,} rows",
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not (enabled and sys.stderr.isatty()),
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda rows: bar.update(task, completed=rows)


def show_table(rows: Iterable[Sequence[str]]) -> None:
    """Print rows of text in aligned columns."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    show("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def show_json(value: Any) -> None:
    print(json.dumps(_as_strict_json(value), indent=2))


def _as_strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    match value:
        case dict():
            return {str(key): _as_strict_json(each) for key, each in value.items()}
        case list() | tuple():
            return list(map(_as_strict_json, value))
        case np.ndarray() | np.generic():
            return _as_strict_json(value.tolist())
        case float() if not math.isfinite(value):
            return None
    return value
