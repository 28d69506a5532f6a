"""Decides whether a CUDA graph would do all that a training step does.

A graph holds the device's operations, and skips the Python that queued them: a user's counter, branch or hook would
stop working. So a step is replayed only if all of its components are Karush's own or torch's stock layers.
"""

import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from karush.backends.torch import private
from karush.core.backend import Backend
from karush.core.node import Node

_KNOWN_PACKAGES = {"karush", "torch", "numpy", "builtins", "collections", "functools"}
_STOCK_LAYERS = ("torch.nn.modules.", "karush.")


def can_replay(components: Sequence[object]) -> bool:
    """Whether the components, and all that they hold, are known to queue the same operations at every step."""
    if torch.is_autocast_enabled() or private.has_dispatch_mode(if_unknown=True):
        return False
    if private.may_have_global_module_hooks():
        return False
    return all(map(_is_replayable, _walk(components)))


def settings(components: Sequence[object]) -> list[Any]:
    """What a graph has fixed, and a callback may change: each layer's settings, and where each parameter lies."""
    found: list[Any] = []
    for part in _walk(components):
        if isinstance(part, torch.nn.Parameter):
            found.append(_setting(part))
        elif isinstance(part, torch.nn.Module):
            found.append(_setting(vars(part)))
    return found


def _is_replayable(part: Any) -> bool:
    if isinstance(part, Tensor):
        return not private.may_have_hooks(part)
    # A node solves on the host, and torch's optimisers keep counts there.
    if isinstance(part, Node | torch.optim.Optimizer):
        return False
    if isinstance(part, torch.nn.Module):
        return type(part).__module__.startswith(_STOCK_LAYERS)
    return _package_of(part) in _KNOWN_PACKAGES


def _package_of(part: Any) -> str:
    """Where the code of a function, or of an object's class, is defined."""
    is_code = inspect.isfunction(part) or inspect.isclass(part)
    return str((part if is_code else type(part)).__module__).partition(".")[0]


def _walk(components: Sequence[object]) -> Iterator[Any]:
    # Each part is kept, so that no later one takes its `id`.
    seen: dict[int, object] = {}
    pending = list(components)
    while pending:
        part = pending.pop()
        if id(part) not in seen:
            seen[id(part)] = part
            yield part
            pending.extend(_contents(part))


def _contents(part: Any) -> Iterable[Any]:
    if isinstance(part, Mapping):
        return part.values()
    if isinstance(part, list | tuple | set | frozenset):
        return part
    if isinstance(part, functools.partial):
        return part.func, part.args, part.keywords
    if inspect.ismethod(part):
        return part.__func__, part.__self__
    if inspect.isfunction(part):
        return inspect.getclosurevars(part).nonlocals.values()
    is_ours = _package_of(part) == "karush" and not isinstance(part, Backend | type)
    if is_ours and attrs.has(type(part)):
        return attrs.astuple(part, recurse=False)
    if is_ours or isinstance(part, torch.nn.Module):
        return getattr(part, "__dict__", {}).values()
    return ()


def _setting(value: Any) -> Any:
    if isinstance(value, dict):
        return [_setting(item) for item in value.values()]
    if isinstance(value, Tensor):
        return value.data_ptr(), value.requires_grad, private.may_have_hooks(value)
    return value if isinstance(value, int | float | str) else id(value)
