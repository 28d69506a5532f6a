"""The reference problems, each with its published figures and its pictures."""

import importlib
from pathlib import Path
from typing import TypeAlias

PARTS = ("rates", "nodes", "diglm")

Line: TypeAlias = tuple[str, str, str]
"""What was measured, Karush's figure, and the published or exact one."""


def run(part: str, folder: Path) -> list[Line]:
    """Solve the problems of one of the `PARTS`, and draw their pictures into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    lines: list[Line] = importlib.import_module(f"karush.demo.{part}").run(folder)
    return lines
