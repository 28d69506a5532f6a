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


def _as_tuple(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(names)


@attrs.frozen
class Spec:
    """What the registry knows of a component before it imports it.

    Attributes:
        kind: One of `KINDS`, such as "solver".
        name: What users call it.
        target: "module:attribute", which is imported on first use, or the factory itself.
        requires: Modules without which it is unavailable.
        summary: One line for `karush plugins`.
        install: What to tell a user who lacks one of the modules in `requires`.
        api_version: The plugin API that it was written for.

    Example:
        >>> Spec("selector", "mine", "my_package:Mine", requires=["absent"]).obstacle()
        'It needs what is not installed: absent. Run: pip install absent'
    """

    kind: str
    name: str
    target: Any
    requires: tuple[str, ...] = attrs.field(default=(), converter=_as_tuple)
    summary: str = ""
    install: str = ""
    api_version: int = API_VERSION

    def __attrs_post_init__(self) -> None:
        check_choice("kind", self.kind, KINDS)

    def obstacle(self) -> str | None:
        """Why the component cannot be used, as far as that shows without importing it."""
        if self.api_version != API_VERSION:
            return f"It was written for plugin API {self.api_version}, and this Karush has API {API_VERSION}."
        missing = " ".join(module for module in self.requires if importlib.util.find_spec(module) is None)
        if missing:
            advice = self.install or f"Run: pip install {missing}"
            return f"It needs what is not installed: {missing}. {advice}"
        return None

    def load(self) -> Any:
        """The factory, imported if need be. One that cannot be used raises a `PluginError` with the cause."""
        unavailable = f"The {self.kind} {self.name!r} is unavailable."
        obstacle = self.obstacle()
        if obstacle:
            raise PluginError(f"{unavailable} {obstacle}")
        if not isinstance(self.target, str):
            return self.target
        module, _, attribute = self.target.partition(":")
        try:
            return getattr(importlib.import_module(module), attribute)
        except Exception as error:
            raise PluginError(f"{unavailable} Importing it raised {type(error).__name__}: {error}") from error


class Hooks:
    """The specification that pluggy checks each plugin against."""

    @hookspec
    def karush_components(self) -> Iterable[Spec]:
        """The components that the plugin provides."""
        return ()


def read_registry(package: str) -> list[Spec]:
    """The specs in a package's `registry.toml`, which has a table `[kind.name]` for each.

    Args:
        package: The importable name of the package, which is `__name__` in its `__init__.py`.

    Example:
        >>> [spec.name for spec in read_registry("karush") if spec.kind == "backend"]
        ['torch', 'tensorflow']
    """
    tables = tomllib.loads((files(package) / "registry.toml").read_text(encoding="utf-8"))
    api_version = tables.pop("api_version", API_VERSION)
    specs = []
    for kind, components in tables.items():
        for name, fields in components.items():
            check_options(Spec, fields)
            specs.append(Spec(kind, name, api_version=api_version, **fields))
    return specs
