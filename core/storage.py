"""The model file: arrays in safetensors, and everything else as versioned JSON. Loading runs no code from it."""

import hashlib
import inspect
import json
import math
import os
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from karush.core import registry
from karush.core.arrays import Array
from karush.core.backend import Backend
from karush.core.dispatch import backend_of, get_backend, use_backend
from karush.core.errors import InputError, KarushError
from karush.core.module import parameter_budget

FORMAT_VERSION = 1
MAX_JSON_BYTES = 32 * 2**20
MAX_NESTING = 64

Record: TypeAlias = Mapping[str, Any]
"""A tree of dicts, lists, tuples, numbers, text, None, NumPy arrays and registered components.

A component is stored by its registered name. A `Saveable` one adds its record. Any other adds its
constructor's arguments, which it must keep in attributes of the same names.
"""
FilePath: TypeAlias = str | os.PathLike[str]


class Saveable(ABC):
    """A registered component that can be a file of its own."""

    @abstractmethod
    def to_record(self) -> Record: ...

    @classmethod
    @abstractmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        """Rebuild it on the current backend. `architecture` is the user's own network, if it had one."""

    def save(self, path: FilePath) -> None:
        """Write a file that `karush.load` opens on either backend. An old file stays whole until it is done."""
        arrays: dict[str, Array] = {}
        libraries = [name for name in ("karush", "numpy", "torch", "tensorflow", "keras") if name in sys.modules]
        versions = {name: str(sys.modules[name].__version__) for name in libraries}
        text = json.dumps({"libraries": versions, "model": encode(self, arrays)}, allow_nan=False)
        if len(text) > MAX_JSON_BYTES:
            raise InputError(f"The model's description is above the limit of {MAX_JSON_BYTES >> 20} MiB.")
        metadata = {"format_version": str(FORMAT_VERSION), "karush": text, "sha256": _digest(text, arrays)}
        with replacing(path) as temporary:
            temporary.write_bytes(save(arrays, metadata))


def load(path: FilePath, *, backend: str | Backend | None = None, architecture: Any = None) -> Any:
    """Open a saved model. One that holds a network of your own needs that network as `architecture`."""
    try:
        model, arrays = _read(path)
        context = copy_context()
        context.run(parameter_budget.set, 4 * sum(array.size for array in arrays.values()) + 2**20)
        return context.run(_rebuild, model, arrays, backend, architecture)
    except KarushError as error:
        raise type(error)(f"Cannot load {path}: {error}") from error
    except OSError as error:
        raise InputError(f"Cannot load {path}: {error.strerror or error}.") from error
    except Exception as error:
        raise InputError(f"Cannot load {path}: it is damaged, cut short or not a Karush model ({error}).") from error


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """A temporary path that becomes `path` if the block succeeds, and vanishes if it does not."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it is not a regular file.")
    temporary = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        temporary.touch(target.stat().st_mode & 0o777 | 0o200 if target.exists() else 0o666, exist_ok=False)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _read(path: FilePath) -> tuple[Any, dict[str, Array]]:
    with safe_open(path, "np") as file:
        metadata = file.metadata()
        if (version := int(metadata["format_version"])) > FORMAT_VERSION:
            raise InputError(f"it has format version {version}, and this Karush reads {FORMAT_VERSION}. Upgrade it.")
        if len(metadata["karush"]) > MAX_JSON_BYTES:
            raise InputError(f"its description is above the limit of {MAX_JSON_BYTES >> 20} MiB.")
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if _digest(metadata["karush"], arrays) != metadata["sha256"]:
        raise InputError("it is damaged: its checksum does not match.")
    return json.loads(metadata["karush"])["model"], arrays


def _rebuild(model: Any, arrays: Mapping[str, Array], backend: str | Backend | None, architecture: Any) -> Any:
    # A GLM result or a set of thresholds needs no framework, so none is loaded unless one is named.
    with (
        use_backend(get_backend(architecture, backend=backend))
        if backend or backend_of(architecture)
        else nullcontext()
    ):
        return decode(model, arrays, architecture)


def _digest(text: str, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise InputError(f"A model's description may not be nested more than {MAX_NESTING} deep.")


def encode(value: Any, arrays: dict[str, Array], depth: int = 0) -> Any:
    """Every JSON object in the result has one key, which says what it stands for."""
    _check_depth(depth)
    match value:
        case np.ndarray() if value.dtype.kind in "biuf":
            arrays[name := str(len(arrays))] = np.array(value, order="C")
            return {"array": name}
        case np.ndarray() | np.generic():
            return encode(value.tolist(), arrays, depth)
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | int() | float() | str():
            return value
        case list():
            return [encode(item, arrays, depth + 1) for item in value]
        case tuple():
            return {"tuple": encode(list(value), arrays, depth)}
        case Mapping():
            return {"dict": encode([list(pair) for pair in value.items()], arrays, depth)}
    kind, name = registry.name_of(type(value))
    if isinstance(value, Saveable):
        return {"saveable": [kind, name, encode(value.to_record(), arrays, depth + 1)]}
    return {"component": [kind, name, encode(arguments_of(value), arrays, depth + 1)]}


def arguments_of(component: object) -> dict[str, Any]:
    """What its constructor was given, from the attributes of the same names."""
    kind = type(component)
    options = list(inspect.signature(kind).parameters) if kind.__init__ is not object.__init__ else []
    if missing := [option for option in options if not hasattr(component, option)]:
        raise InputError(f"To be saved, {kind.__name__} must keep its argument {missing[0]!r} in an attribute.")
    return {option: getattr(component, option) for option in options}


def decode(model: Any, arrays: Mapping[str, Array], architecture: Any = None) -> Any:
    def visit(value: Any, depth: int) -> Any:
        _check_depth(depth)
        match value:
            case list():
                return [visit(item, depth + 1) for item in value]
            case {"array": name}:
                return arrays[name]
            case {"float": text}:
                return float(text)
            case {"tuple": items}:
                return tuple(visit(items, depth))
            case {"dict": pairs}:
                return dict(visit(pairs, depth))
            case {"saveable": [kind, name, record]}:
                return registry.find(kind, name).load().from_record(visit(record, depth + 1), architecture)
            case {"component": [kind, name, options]}:
                return registry.create(kind, name, **visit(options, depth + 1))
        return value

    return visit(model, 0)
