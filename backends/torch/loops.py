"""The steps of a fit on torch: one by one, or on a CUDA device as a graph, if no code of the user's takes part."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from karush.backends.torch.executables import Executable
from karush.core.arrays import Array
from karush.core.backend import Step

_STATELESS_PACKAGES = {"karush", "torch", "numpy", "attr", "attrs", *sys.stdlib_module_names}
_STATEFUL_MODULES = ("torch.optim", "torch.distributed", "torch._dynamo", "torch.nn.parallel", "torch.jit")
_TRIES = 2
"""The first step in a process may also run imports."""
stepping = ContextVar("karush_stepping", default=False)
"""Whether a fit's steps are being queued on a device, which they must not wait for."""


def run_eagerly(step: Step[Any], device: torch.device | None, carry: Any, inputs: Mapping[str, Array]) -> Any:
    columns = [each.tolist() if each.ndim == 1 else _sent(each, device) for each in inputs.values()]
    for row in zip(*columns, strict=True):
        carry = step(carry, dict(zip(inputs, row, strict=True)))
    return carry


class GraphLoop:
    """Watches one eager step, and then captures the step if a graph would do the same."""

    def __init__(self, step: Step[Any], capacity: int, device: torch.device) -> None:
        self._step, self._capacity, self._device = step, capacity, device
        self._watch, self._tries = _Watch(), 0
        self._executable: Executable | None = None

    def __call__(self, carry: Any, inputs: Mapping[str, Array]) -> Any:
        token = stepping.set(True)
        try:
            return self._run(carry, inputs)
        finally:
            stepping.reset(token)

    def _run(self, carry: Any, inputs: Mapping[str, Array]) -> Any:
        if self._watch.is_outdated() if self._executable else self._tries < _TRIES:
            self._tries += 1
            self._watch, self._executable = _Watch(), None
            first = {name: rows[:1] for name, rows in inputs.items()}
            with self._watch.watching():
                carry = run_eagerly(self._step, self._device, carry, first)
            inputs = {name: rows[1:] for name, rows in inputs.items()}
            if self._watch.can_replay and all(isinstance(x, Tensor) and x.is_cuda for x in tree_leaves(carry)):
                self._executable = self._captured(carry, first)
        if self._executable is None:
            return run_eagerly(self._step, self._device, carry, inputs)
        (place, *held), (leaves, structure) = self._executable.inputs, tree_flatten(carry)
        place.zero_()
        torch._foreach_copy_(held[: len(leaves)], leaves)
        for column, rows in zip(held[len(leaves) :], inputs.values(), strict=True):
            column[: len(rows)] = _sent(rows, self._device)
        for _ in range(min(map(len, inputs.values()))):
            self._executable.replay()
        return tree_unflatten([x.clone() for x in held[: len(leaves)]], structure)

    def _captured(self, carry: Any, first: Mapping[str, Array]) -> Executable | None:
        leaves, structure = tree_flatten(carry)
        columns = [_sent(row, self._device).expand(self._capacity, *row.shape[1:]) for row in first.values()]

        def advance(place: Tensor, *held: Tensor) -> None:
            row = {name: rows.index_select(0, place)[0] for name, rows in zip(first, held[len(leaves) :], strict=True)}
            results = structure.flatten_up_to(self._step(tree_unflatten(held[: len(leaves)], structure), row))
            for target, result in zip(held, results, strict=False):
                target.copy_(result)
            place += 1

        try:
            return Executable(advance, [leaves[0].new_zeros(1, dtype=torch.int64), *leaves, *columns])
        except RuntimeError:
            # Some of torch's own layers wait for the device. Nothing has run, so the eager loop can take over.
            return None


class _Watch:
    """The Python code that a step runs. A graph would skip any count, branch or random draw in the user's own."""

    def __init__(self) -> None:
        self.can_replay = sys.getprofile() is None and not torch.is_autocast_enabled()
        self._used: dict[int, torch.nn.Module | Tensor] = {}
        self._settings: list[Any] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        usual = sys.getprofile()
        sys.setprofile(usual or self._note)
        try:
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            sys.setprofile(usual)
        self._settings = self._current_settings()

    def is_outdated(self) -> bool:
        """Whether a callback has changed a layer or a parameter."""
        return self._settings != self._current_settings()

    def _note(self, frame: FrameType, event: str, _: object) -> None:
        if event != "call":
            return
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        is_known = module.partition(".")[0] in _STATELESS_PACKAGES or module.startswith("namedtuple_")
        if not is_known or module.startswith(_STATEFUL_MODULES) or function == "to_numpy":
            self.can_replay = False
        for value in frame.f_locals.values() if self.can_replay else ():
            if issubclass(type(value), torch.nn.Module | torch.nn.Parameter):
                self._used[id(value)] = value
                self.can_replay &= not isinstance(value, torch.jit.ScriptModule)

    def _current_settings(self) -> list[Any]:
        return [_setting(each if isinstance(each, Tensor) else vars(each)) for each in self._used.values()]


def _setting(value: Any) -> Any:
    if isinstance(value, dict):
        return list(map(_setting, value.values()))
    if isinstance(value, Tensor):
        return value.data_ptr(), value.requires_grad, list(value._backward_hooks or ())
    return value if isinstance(value, int | float | str) else id(value)


def _sent(rows: Array, device: torch.device | None) -> Tensor:
    return torch.as_tensor(rows, device="cpu").to(device, non_blocking=True)
