"""Settings from `karush.toml`, or from `[tool.karush]` in `pyproject.toml`, in the working directory."""

import tomllib
from functools import lru_cache
from pathlib import Path

import attrs

from karush.core.errors import InputError, check_options


@attrs.frozen
class Config:
    """`backend` names the default backend."""

    backend: str | None = None

    def __attrs_post_init__(self) -> None:
        if self.backend is not None and not isinstance(self.backend, str):
            raise InputError(f"'backend' must be a name, but got {self.backend!r}.")


def read_config() -> tuple[Config, Path]:
    """The settings, and the file that they are looked for in."""
    has_own_file = Path("karush.toml").is_file()
    path = Path("karush.toml" if has_own_file else "pyproject.toml")
    if not path.is_file():
        return Config(), path
    try:
        return _parse(path.read_text(encoding="utf-8-sig"), has_own_file), path
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot use {path.resolve()}: {error}") from error


@lru_cache(maxsize=1)
def _parse(text: str, is_own_file: bool) -> Config:
    """Cached, because a call with NumPy inputs looks for the backend each time."""
    tables = tomllib.loads(text)
    settings = tables if is_own_file else tables.get("tool", {}).get("karush", {})
    check_options(Config, settings)
    return Config(**settings)
