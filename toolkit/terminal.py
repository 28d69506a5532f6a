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


class Exit(IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    INFEASIBLE = 3
    REQUIREMENT_BROKEN = 4


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that a terminal does not obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def show(text: object) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(str(text)).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def tell(text: object) -> None:
    """Print a remark that is no part of the result."""
    print(printable(str(text)), file=sys.stderr, flush=True)


@contextmanager
def counting(enabled: bool) -> Iterator[Callable[[int], None]]:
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
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    show("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def show_json(value: Any) -> None:
    print(json.dumps(_strict(value), indent=2))


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    match value:
        case dict():
            return {str(key): _strict(each) for key, each in value.items()}
        case list() | tuple():
            return list(map(_strict, value))
        case np.ndarray() | np.generic():
            return _strict(value.tolist())
        case float() if not math.isfinite(value):
            return None
    return value
