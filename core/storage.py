"""The model file: arrays in safetensors, and everything else as versioned JSON.

Loading runs no code from the file, which can only name registered components. The layout is described in
`docs/reference/file-format.md`.
"""

import hashlib
import inspect
import json
import math
import os
import sys
import textwrap
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from karush.core import registry
from karush.core.arrays import Array
from karush.core.backend import Backend
from karush.core.dispatch import backend_in_block, backend_of, get_backend
from karush.core.errors import InputError, KarushError, PluginError
from karush.core.module import parameter_budget

FORMAT_VERSION = 2
MAX_JSON_BYTES = 32 * 2**20
MAX_NESTING = 64

_PARAMETERS_PER_STORED_VALUE = 12
"""A layer counts when it is checked and again when it is made, and an estimator keeps its unfitted model too."""
_SPARE_PARAMETERS = 2**20
"""Loading may make this many parameter values beyond a multiple of those that the file holds."""
_MAX_CAUSE_LENGTH = 1000
"""An error may quote the file, which can hold text of any length."""
_LIBRARIES = ("karush", "numpy", "torch", "tensorflow", "keras")
_VERSION_1_RESULTS = frozenset(
    {"classifier", "glm_result", "constrained_classifier", "diglm_classifier", "diglm_regressor", "diglm_mixture"}
)
"""Components of the kind "result" that version 1 files list under the kind "model"."""

Record: TypeAlias = Mapping[str, Any]
"""A tree of dicts, lists, tuples, numbers, text, None, NumPy arrays and registered components.

A component is stored by its registered name. A `Saveable` one adds its record. Any other adds its
constructor's arguments, which it must keep in attributes of the same names.
"""
FilePath: TypeAlias = str | os.PathLike[str]


class Saveable(ABC):
    """A registered component that can be a file of its own.

    Example:
        >>> import tempfile
        >>> import karush as ks
        >>> class Threshold(ks.Saveable):
        ...     def __init__(self, value):
        ...         self.value = value
        ...
        ...     def to_record(self):
        ...         return {"value": self.value}
        ...
        ...     @classmethod
        ...     def from_record(cls, record, architecture=None):
        ...         return cls(record["value"])
        >>> ks.register(ks.Spec("result", "threshold", Threshold))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Threshold(0.3).save(f"{folder}/model.karush")
        ...     ks.load(f"{folder}/model.karush").value
        0.3
    """

    @abstractmethod
    def to_record(self) -> Record:
        """All that `from_record` needs, and nothing from which a training row could be recovered."""

    @classmethod
    @abstractmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        """Rebuild it on the current backend. `architecture` is the user's own network, if it had one."""

    @classmethod
    def upgrade_record(cls, record: Record, version: int) -> Record:
        """Turn a record of the format `version` into one of the next version. The default changes nothing.

        Loading calls this once for each version that the record is behind, so `from_record` only ever sees the
        present layout. Components inside the record have been upgraded and rebuilt already.
        """
        return record

    def save(self, path: FilePath) -> None:
        """Write a file that `karush.load` opens on either backend. An old file stays whole until it is done."""
        arrays: dict[str, Array] = {}
        libraries = {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
        text = json.dumps({"libraries": libraries, "model": encode(self, arrays)}, allow_nan=False)
        if len(text) > MAX_JSON_BYTES:
            raise InputError(f"The model's description is above the limit of {MAX_JSON_BYTES >> 20} MiB.")
        metadata = {"format_version": str(FORMAT_VERSION), "karush": text, "sha256": checksum(text, arrays)}
        with replacing(path) as temporary:
            temporary.write_bytes(save(arrays, metadata))


def load(path: FilePath, *, backend: str | Backend | None = None, architecture: Any = None) -> Any:
    """Open a model that this or an earlier release saved.

    Args:
        path: The file that `save` wrote.
        backend: The framework to hold the parameters. It need not be the one that trained them. Without this or
            `use_backend`, the model predicts in NumPy, and moves to a framework when it first needs one.
        architecture: For a model that holds a network or an estimator of your own, that network or estimator.

    Returns:
        An object of the class that was saved.

    Raises:
        InputError: The file is missing, damaged, from a newer release, or names a component that is not registered.

    Example:
        >>> import tempfile
        >>> import karush as ks
        >>> from karush import glm
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     glm.fit([[0], [1], [2]], [1.0, 3.0, 5.1]).save(f"{folder}/line.karush")
        ...     ks.load(f"{folder}/line.karush").coefficients.round(2).tolist()
        [2.05]
    """
    try:
        model, arrays = _read(path)
        stored_values = sum(array.size for array in arrays.values())
        context = copy_context()
        context.run(parameter_budget.set, _PARAMETERS_PER_STORED_VALUE * stored_values + _SPARE_PARAMETERS)
        return context.run(_rebuild, model, arrays, backend, architecture)
    except PluginError as error:
        raise PluginError(f"Cannot load {path}: {error}") from error
    except KarushError as error:
        raise InputError(f"Cannot load {path}: {_one_line(error)}") from error
    except OSError as error:
        raise InputError(f"Cannot load {path}: {_one_line(error.strerror or error)}.") from error
    except Exception as error:
        cause = f"it is damaged, cut short or not a Karush model ({_one_line(error)})"
        raise InputError(f"Cannot load {path}: {cause}.") from error


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """A temporary path that becomes `path` if the block succeeds, and vanishes if it does not."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it is not a regular file.")
    # A private file stays private, but its owner must be able to write the new one.
    mode = (target.stat().st_mode & 0o777) | 0o200 if target.exists() else 0o666
    temporary = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        temporary.touch(mode, exist_ok=False)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def checksum(text: str, arrays: Mapping[str, Array]) -> str:
    """The SHA-256 of a description and its arrays. It shows damage, but anyone can forge it."""
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def encode(value: Any, arrays: dict[str, Array], depth: int = 0) -> Any:
    """`value` as JSON, with its arrays moved into `arrays`. Each object has one key, which says what it stands for."""
    _check_depth(depth)
    match value:
        case np.ndarray() if value.dtype.kind in "biuf":
            name = str(len(arrays))
            arrays[name] = np.array(value, order="C")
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
        # Each record carries its version, because a framework's own file can hold one too.
        return {"saveable": [kind, name, encode(value.to_record(), arrays, depth + 1), FORMAT_VERSION]}
    return {"component": [kind, name, encode(arguments_of(value), arrays, depth + 1)]}


def decode(model: Any, arrays: Mapping[str, Array], architecture: Any = None) -> Any:
    """The inverse of `encode`. `architecture` goes to each `from_record`."""
    # Each array serves once, or a small file could have a large array copied any number of times.
    unused = dict(arrays)

    def visit(value: Any, depth: int) -> Any:
        _check_depth(depth)
        match value:
            case list():
                return [visit(item, depth + 1) for item in value]
            case {"array": str(name)} if name in unused:
                return unused.pop(name)
            case {"float": str(text)}:
                return float(text)
            case {"tuple": list(items)}:
                return tuple(visit(items, depth))
            case {"dict": list(pairs)}:
                return dict(visit(pairs, depth))
            case {"saveable": [str(kind), str(name), record]}:
                return _from_record(kind, name, visit(record, depth + 1), 1, architecture)
            case {"saveable": [str(kind), str(name), record, int(version)]}:
                return _from_record(kind, name, visit(record, depth + 1), version, architecture)
            case {"component": [str(kind), str(name), options]} if kind != "backend":
                return registry.create(kind, name, **visit(options, depth + 1))
            case dict():
                raise InputError(f"its description holds {value!r:.80}, which stands for nothing.")
        return value

    return visit(model, 0)


def arguments_of(component: object) -> dict[str, Any]:
    """What its constructor was given, from the attributes of the same names."""
    kind = type(component)
    if kind.__init__ is object.__init__:
        return {}
    options = list(inspect.signature(kind).parameters)
    for option in options:
        if not hasattr(component, option):
            raise InputError(f"To be saved, {kind.__name__} must keep its argument {option!r} in an attribute.")
    return {option: getattr(component, option) for option in options}


def _read(path: FilePath) -> tuple[Any, dict[str, Array]]:
    """The model's description and its arrays, from a file whose version and checksum are in order."""
    # Opening a pipe would wait for a writer.
    if Path(path).exists() and not Path(path).is_file():
        raise InputError("it is not a regular file.")
    with safe_open(path, "np") as file:
        metadata = file.metadata()
        version = int(metadata["format_version"])
        _check_version(version)
        text = metadata["karush"]
        if len(text) > MAX_JSON_BYTES:
            raise InputError(f"its description is above the limit of {MAX_JSON_BYTES >> 20} MiB.")
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if checksum(text, arrays) != metadata["sha256"]:
        raise InputError("it is damaged: its checksum does not match.")
    model = json.loads(text)["model"]
    return model, arrays


def _rebuild(model: Any, arrays: Mapping[str, Array], backend: str | Backend | None, architecture: Any) -> Saveable:
    if backend or backend_of(architecture):
        with backend_in_block(get_backend(architecture, backend=backend)):
            rebuilt = decode(model, arrays, architecture)
    else:
        rebuilt = decode(model, arrays, architecture)
    if not isinstance(rebuilt, Saveable):
        raise InputError(f"it holds a {type(rebuilt).__name__}, and not a model.")
    return rebuilt


def _from_record(kind: str, name: str, record: Record, version: int, architecture: Any) -> Saveable:
    _check_version(version)
    if version == 1 and kind == "model" and name in _VERSION_1_RESULTS:
        kind = "result"
    factory = registry.find(kind, name).load() if kind != "backend" else None
    if not (isinstance(factory, type) and issubclass(factory, Saveable)):
        raise InputError(f"it holds a record for the {kind} {name!r}, which has none.")
    for old_version in range(version, FORMAT_VERSION):
        record = factory.upgrade_record(record, old_version)
    return factory.from_record(record, architecture)


def _check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(f"it has format version {version}, and this Karush reads {FORMAT_VERSION}. Upgrade it.")
    if version < 1:
        raise InputError(f"it is damaged: there is no format version {version}.")


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise InputError(f"A model's description may not be nested more than {MAX_NESTING} deep.")


def _one_line(cause: object) -> str:
    return textwrap.shorten(str(cause)[: 2 * _MAX_CAUSE_LENGTH], _MAX_CAUSE_LENGTH, placeholder=" ...")
