"""Settings from `karush.toml`, or from `[tool.karush]` in `pyproject.toml`, in the working directory."""

import tomllib
from pathlib import Path
from typing import Any

import attrs

from karush.core.errors import InputError, check_options


@attrs.frozen
class Config:
    backend: str | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.instance_of(str))
    )


def read_config() -> tuple[Config, Path]:
    """The settings, and the file that they are looked for in."""
    own = Path("karush.toml")
    path = own if own.is_file() else Path("pyproject.toml")
    try:
        tables: Any = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path.is_file() else {}
        settings = tables if path is own else tables.get("tool", {}).get("karush", {})
        check_options(Config, settings)
        return Config(**settings), path
    except (ValueError, TypeError) as error:
        cause = error.args[0] if isinstance(error, TypeError) else error
        raise InputError(f"Cannot use {path.resolve()}: {cause}") from error
