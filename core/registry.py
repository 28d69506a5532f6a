"""Finds components by kind and name. Each plugin loads by itself, so a broken one harms no other."""

import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib import metadata
from typing import Any

import attrs
import pluggy

from karush.core.errors import InputError, PluginError, check_choice, check_options, unknown
from karush.core.hooks import KINDS, Hooks, Spec, hookimpl, read_registry


@attrs.frozen
class Provider:
    """A loaded plugin: its specs, or the error that stopped it."""

    name: str
    specs: tuple[Spec, ...] = ()
    failure: BaseException | None = None

    @property
    def version(self) -> str:
        return next((each.version for each in metadata.distributions(name=self.name)), "")

    def obstacle(self, spec: Spec) -> str | None:
        """Why a component is unavailable. One from outside is imported to find out; built-ins are known to load."""
        try:
            if self is not _built_in():
                spec.load()
        except PluginError as error:
            return str(error)
        return spec.obstacle()


class _BuiltIns:
    @hookimpl
    def karush_components(self) -> list[Spec]:
        return read_registry("karush")


_in_process: dict[tuple[str, str], Spec] = {}


def _specs_of(plugin: object) -> tuple[Spec, ...]:
    manager = pluggy.PluginManager("karush")
    manager.add_hookspecs(Hooks)
    manager.register(plugin)
    manager.check_pending()
    specs = tuple(spec for result in manager.hook.karush_components() for spec in result)
    if not specs or not all(isinstance(spec, Spec) for spec in specs):
        raise PluginError("A plugin needs a @hookimpl named karush_components that returns Spec records.")
    return specs


def _load(name: str, import_plugin: Callable[[], object]) -> Provider:
    try:
        return Provider(name, _specs_of(import_plugin()))
    except (Exception, SystemExit) as error:
        return Provider(name, failure=error)


@cache
def _built_in() -> Provider:
    return Provider("karush", _specs_of(_BuiltIns()))


@cache
def _installed() -> list[Provider]:
    # Named by distribution, because two of them may use the same entry-point name.
    points = metadata.entry_points(group="karush")
    return [_load(point.dist.name if point.dist else point.name, point.load) for point in points]


def providers() -> Iterator[Provider]:
    """Built-ins first. Installed plugins are imported only when the iteration reaches them."""
    yield _built_in()
    yield Provider("local", tuple(_in_process.values()))
    yield from _installed()


def register(*specs: Spec) -> None:
    """Add components in this process, under the provider "local". A later one replaces its namesake.

    Args:
        specs: One `Spec` for each component. None may have the name of a built-in one of its kind.

    Example:
        >>> import karush as ks
        >>> class First(ks.CandidateSelector):
        ...     def select(self, candidates):
        ...         return candidates.only(0)
        >>> ks.register(ks.Spec("selector", "first", First))
        >>> type(ks.create("selector", "first")).__name__
        'First'
    """
    for spec in specs:
        if not isinstance(spec, Spec):
            raise InputError(f"register takes Spec(kind, name, factory) records, but got {spec!r}.")
        if any((spec.kind, spec.name) == (own.kind, own.name) for own in _built_in().specs):
            raise InputError(f"The {spec.kind} {spec.name!r} is built in, and keeps its name. Choose another.")
        _in_process[spec.kind, spec.name] = spec


def components(kind: str) -> dict[str, Spec]:
    """Every spec of a kind, under the shortest name that finds it."""
    check_choice("kind", kind, KINDS)
    found = [(provider, spec) for provider in providers() for spec in provider.specs if spec.kind == kind]
    names = [spec.name for _, spec in found]
    specs = {}
    for provider, spec in found:
        has_bare_name = provider is _built_in() or names.count(spec.name) == 1
        specs[spec.name if has_bare_name else f"{provider.name}:{spec.name}"] = spec
    return specs


def available(kind: str) -> list[str]:
    """The names of the components of a kind whose requirements are installed.

    Args:
        kind: Such as "solver", "node" or "glm".

    Example:
        >>> "shrink" in available("selector")
        True
    """
    return [name for name, spec in components(kind).items() if spec.obstacle() is None]


def find(kind: str, name: str) -> Spec:
    """The spec for "name" or "provider:name"."""
    wanted, _, bare = name.rpartition(":")
    matches = {}
    for provider in providers():
        for spec in provider.specs:
            if (spec.kind, spec.name) == (kind, bare) and wanted in ("", provider.name):
                if provider is _built_in():
                    return spec
                matches[f"{provider.name}:{bare}"] = spec
    if len(matches) > 1:
        raise InputError(f"The {kind} {name!r} is ambiguous. Use one of: {', '.join(matches)}.")
    if not matches:
        raise _not_found(kind, name, wanted)
    return matches.popitem()[1]


def name_of(factory: type) -> tuple[str, str]:
    """The kind and name under which a class is registered."""
    for provider in providers():
        for spec in provider.specs:
            module, _, attribute = str(spec.target).partition(":")
            if factory is spec.target or factory is getattr(sys.modules.get(module), attribute, None):
                name = spec.name if provider is _built_in() else f"{provider.name}:{spec.name}"
                return spec.kind, name
    raise InputError(f"A file names registered components only, and {factory.__qualname__} is not one.")


def _not_found(kind: str, name: str, wanted: str) -> InputError:
    if wanted and wanted not in (provider.name for provider in providers()):
        return InputError(f"Unknown {kind} {name!r}: no plugin named {wanted!r} is installed.")
    advice = "If it is a plugin's, install that plugin or register it."
    error = InputError(f"{unknown(kind, name, components(kind))} {advice}")
    for provider in providers():
        if provider.failure and wanted in ("", provider.name):
            error = InputError(f"{error} The plugin {provider.name!r} failed to load: {provider.failure!r}.")
            error.__cause__ = provider.failure
    return error


def create(kind: str, name: str, /, **options: Any) -> Any:
    """Make a registered component.

    Args:
        kind: Such as "solver", "node" or "glm".
        name: Its name, or "provider:name".
        **options: Arguments for its constructor.

    Example:
        >>> create("solver", "proxy_lagrangian", regret="swap").regret
        'swap'
    """
    factory = find(kind, name).load()
    check_options(factory, options)
    return factory(**options)


def resolve(kind: str, component: object, interface: type) -> Any:
    """The component that an argument gives by name or as an instance."""
    made = create(kind, component) if isinstance(component, str) else component
    if not isinstance(made, interface):
        raise InputError(f"A {kind} must be a name or an instance of {interface.__name__}, but got {made!r}.")
    return made
