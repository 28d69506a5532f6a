"""Decides which backend a value belongs to, and which one to use when no value says."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from karush.core import registry
from karush.core.backend import Backend
from karush.core.config import read_config
from karush.core.errors import InputError, KarushError, PluginError
from karush.core.numpy_backend import NUMPY

_process_choice: Backend | None = None
_block_choice: ContextVar[Backend | None] = ContextVar("karush_backend", default=None)
_owners: dict[type, Backend | None] = {}
"""A plain dictionary, because `torch.compile` traces through `functools.cache` into the registry."""


@cache
def _named(name: str) -> Backend:
    backend: Backend = registry.resolve("backend", name, Backend)
    return backend


def load_backend(backend: str | Backend) -> Backend:
    """The one instance of a named backend, or the instance given."""
    if isinstance(backend, str):
        return _named(backend)
    checked: Backend = registry.resolve("backend", backend, Backend)
    return checked


def _find_owner(kind: type) -> Backend | None:
    """The first backend that requires the package which defines `kind`, or else one of its base classes."""
    packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
    if set(packages) <= {"builtins", "numpy"}:
        return None
    specs = registry.components("backend")
    for package in packages:
        for name, spec in specs.items():
            if package in spec.requires:
                return _named(name)
    return None


def backend_of(value: object) -> Backend | None:
    """The backend of a tensor, a framework's model or a built `Module`. None for anything else."""
    kind: type = type(value)
    if kind not in _owners:
        _owners[kind] = _find_owner(kind)
    owner = _owners[kind]
    if owner is not None:
        return owner
    declared = getattr(value, "backend", None)
    return declared if isinstance(declared, Backend) else None


def get_backend(*values: object, backend: str | Backend | None = None) -> Backend:
    """The backend for a call.

    In order: that of the tensors and models in `values`, `backend`, `use_backend`, the variable
    KARUSH_BACKEND, the config file, then the first one installed.

    Args:
        values: Any arguments of the call. NumPy arrays and numbers belong to no backend.
        backend: A name or an instance. It must agree with `values`.

    Raises:
        InputError: If the arguments belong to different backends.

    Example:
        >>> import karush as ks
        >>> tensor = ks.get_backend().tensor([1.0])
        >>> ks.get_backend(tensor).name == ks.get_backend().name
        True
    """
    found = {owner.name: owner for owner in map(backend_of, values) if owner}
    if len(found) > 1:
        raise InputError(
            f"The tensors and models given mix {' and '.join(found)}. Use one, or pass NumPy arrays. "
            "To choose the backend of the models that Karush builds, call karush.use_backend(name) first."
        )
    if backend is None:
        if found:
            return found.popitem()[1]
        return _block_choice.get() or _process_choice or _configured()
    asked = load_backend(backend)
    if found and asked.name not in found:
        raise InputError(f"backend={asked.name!r} was asked for, but a tensor or model given is on {min(found)}.")
    return asked


def holder_of(value: object) -> Backend:
    """What holds a variable, or those of a built model: its framework, or else NumPy."""
    return backend_of(value) or NUMPY


def backend_for_loading(model: object = None) -> Backend:
    """Where a saved model's variables go: to the framework that it has or that `use_backend` chose, or else to NumPy.

    KARUSH_BACKEND and the config file only say which framework to use once one is needed.
    """
    return backend_of(model) or _block_choice.get() or _process_choice or NUMPY


def warn_of_overlooked_framework() -> None:
    """For `as_layer`: warn if nothing chooses a backend, and the process has imported another than the default.

    To choose the imported one instead would make the result depend on whether an earlier call had loaded the default.
    """
    is_chosen = _block_choice.get() or _process_choice or os.environ.get("KARUSH_BACKEND", "").strip()
    if is_chosen or read_config()[0].backend:
        return
    specs = registry.components("backend")
    installed = registry.available("backend")
    imported = [name for name in installed if any(package in sys.modules for package in specs[name].requires)]
    if imported and installed[0] not in imported:
        warnings.warn(
            f"as_layer gives a layer of {installed[0]}, the default, although only {imported[0]} was imported. "
            f"Pass backend={imported[0]!r}, or call karush.use_backend({imported[0]!r}) first.",
            stacklevel=3,
        )


def _configured() -> Backend:
    name: str | None = os.environ.get("KARUSH_BACKEND", "").strip()
    source = "KARUSH_BACKEND"
    if not name:
        config, path = read_config()
        name = config.backend
        source = str(path)
    if name is None:
        return _first_installed()
    try:
        return _named(name)
    except KarushError as error:
        raise type(error)(f"{error} (The name comes from {source}.)") from error.__cause__


@cache
def _first_installed() -> Backend:
    names = registry.available("backend")
    if names:
        return _named(names[0])
    advice = " ".join(f"For {name}: {spec.install}" for name, spec in registry.components("backend").items())
    raise PluginError(f"This needs a framework, and none is installed. {advice}")


@contextmanager
def backend_in_block(backend: Backend) -> Iterator[None]:
    """Choose the backend for a block. Unlike `use_backend`, this never touches the choice that other threads see."""
    token = _block_choice.set(backend)
    try:
        yield
    finally:
        _block_choice.reset(token)


class use_backend:
    """Choose the backend for the process, or with `with`, for a block in the current thread.

    Args:
        backend: A name, an instance, or None to undo an earlier choice.

    Example:
        >>> import karush
        >>> with karush.use_backend("torch") as backend:
        ...     backend.name
        'torch'
    """

    def __init__(self, backend: str | Backend | None) -> None:
        global _process_choice
        self._backend = None if backend is None else load_backend(backend)
        self._earlier_process_choice = _process_choice
        self._earlier_block_choice = _block_choice.get()
        if _block_choice.get():
            _block_choice.set(self._backend)
        else:
            _process_choice = self._backend

    def __enter__(self) -> Backend:
        global _process_choice
        # The constructor cannot know that a block follows, so its choice for the process is undone here.
        _process_choice = self._earlier_process_choice
        _block_choice.set(self._backend)
        return get_backend()

    def __exit__(self, *_: object) -> None:
        _block_choice.set(self._earlier_block_choice)
