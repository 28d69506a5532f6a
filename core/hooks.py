"""What a plugin provides: one hook that returns component specs."""

import importlib
import importlib.util
import tomllib
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

import attrs
import pluggy

from karush.core.errors import PluginError, check_choice, check_options

API_VERSION = 1
KINDS = (
    "backend",
    "solver",
    "selector",
    "rate",
    "surrogate",
    "node",
    "node_solver",
    "flow",
    "glm",
    "link",
    "model",
    "result",
)

hookspec = pluggy.HookspecMarker("karush")
hookimpl = pluggy.HookimplMarker("karush")


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(names)


@attrs.frozen
class Spec:
    """A component. `target` is "module:attribute", imported on first use, or the factory itself."""

    kind: str = attrs.field(validator=lambda _, __, kind: check_choice("kind", kind, KINDS))
    name: str
    target: Any
    requires: tuple[str, ...] = attrs.field(default=(), converter=_names)
    summary: str = ""
    install: str = ""
    """What to tell a user who lacks one of the modules in `requires`."""
    api_version: int = API_VERSION

    def obstacle(self) -> str | None:
        """Why the component cannot be used, as far as that shows without importing it."""
        if self.api_version != API_VERSION:
            return f"It was written for plugin API {self.api_version}, and this Karush has API {API_VERSION}."
        missing = " ".join(module for module in self.requires if importlib.util.find_spec(module) is None)
        if missing:
            return f"It needs what is not installed: {missing}. {self.install or f'Run: pip install {missing}'}"
        return None

    def load(self) -> Any:
        unavailable = f"The {self.kind} {self.name!r} is unavailable."
        if obstacle := self.obstacle():
            raise PluginError(f"{unavailable} {obstacle}")
        if not isinstance(self.target, str):
            return self.target
        module, _, attribute = self.target.partition(":")
        try:
            return getattr(importlib.import_module(module), attribute)
        except Exception as error:
            raise PluginError(f"{unavailable} Importing it raised {type(error).__name__}: {error}") from error


class Hooks:
    @hookspec
    def karush_components(self) -> Iterable[Spec]:
        """The components that the plugin provides."""
        return ()


def read_registry(package: str) -> list[Spec]:
    """The specs in a package's `registry.toml`, which has a table `[kind.name]` for each."""
    tables = tomllib.loads((files(package) / "registry.toml").read_text(encoding="utf-8"))
    api_version = tables.pop("api_version", API_VERSION)
    specs = []
    for kind, components in tables.items():
        for name, fields in components.items():
            check_options(Spec, fields)
            specs.append(Spec(kind, name, api_version=api_version, **fields))
    return specs
