"""The steps of a fit on torch: one by one, or on a CUDA device as replays of one graph."""

from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from karush.backends.torch import replaying
from karush.backends.torch.executables import Executable
from karush.core.arrays import Array
from karush.core.backend import Step

stepping = ContextVar("karush_stepping", default=False)
"""Whether a fit's steps are being queued on a device, which they must not wait for."""


def run_eagerly(step: Step[Any], device: torch.device | None, carry: Any, inputs: Mapping[str, Array]) -> Any:
    columns = [rows.tolist() if rows.ndim == 1 else _to_device(rows, device) for rows in inputs.values()]
    for row in zip(*columns, strict=True):
        carry = step(carry, dict(zip(inputs, row, strict=True)))
    return carry


class GraphLoop:
    """Runs one eager step, and then captures the step if a graph would do the same.

    The graph's inputs are a row counter, the tensors of the carry, and a column of `capacity` rows for each input. A
    replay reads the row at the counter, overwrites the carry and advances the counter.
    """

    def __init__(
        self, step: Step[Any], capacity: int, device: torch.device, components: Sequence[object] | None
    ) -> None:
        self._step = step
        self._capacity = capacity
        self._device = device
        self._components = components or ()
        self._may_capture = components is not None
        self._executable: Executable | None = None
        self._captured_settings: list[Any] = []

    def __call__(self, carry: Any, inputs: Mapping[str, Array]) -> Any:
        token = stepping.set(True)
        try:
            return self._run(carry, inputs)
        finally:
            stepping.reset(token)

    def _run(self, carry: Any, inputs: Mapping[str, Array]) -> Any:
        if self._executable is not None and self._captured_settings != replaying.settings(self._components):
            self._executable = None
        if self._executable is None and self._may_capture:
            first = {name: rows[:1] for name, rows in inputs.items()}
            inputs = {name: rows[1:] for name, rows in inputs.items()}
            # On this thread, as in the capture, so that whatever the libraries set up for a thread is there by then.
            with torch.autograd.set_multithreading_enabled(False):
                carry = run_eagerly(self._step, self._device, carry, first)
            if replaying.can_replay(self._components):
                self._executable = self._capture(carry, first)
                self._captured_settings = replaying.settings(self._components)
            self._may_capture = self._executable is not None
        if self._executable is None:
            return run_eagerly(self._step, self._device, carry, inputs)
        return self._replay(self._executable, carry, inputs)

    def _capture(self, carry: Any, first: Mapping[str, Array]) -> Executable | None:
        leaves = _flatten(carry)
        if not all(isinstance(x, Tensor) and x.is_cuda for x in leaves):
            return None
        columns = [_to_device(row, self._device).expand(self._capacity, *row.shape[1:]) for row in first.values()]

        def advance(counter: Tensor, *held: Tensor) -> None:
            held_leaves = held[: len(leaves)]
            held_columns = dict(zip(first, held[len(leaves) :], strict=True))
            row = {name: rows.index_select(0, counter)[0] for name, rows in held_columns.items()}
            results = _flatten(self._step(_unflatten(carry, iter(held_leaves)), row))
            for target, result in zip(held_leaves, results, strict=True):
                target.copy_(result)
            counter += 1

        try:
            return Executable(advance, [leaves[0].new_zeros(1, dtype=torch.int64), *leaves, *columns])
        except RuntimeError:
            # Some of torch's own layers wait for the device. Nothing has run, so the eager loop can take over.
            return None

    def _replay(self, executable: Executable, carry: Any, inputs: Mapping[str, Array]) -> Any:
        counter, *held = executable.inputs
        leaves = _flatten(carry)
        held_leaves = held[: len(leaves)]
        counter.zero_()
        for target, leaf in zip(held_leaves, leaves, strict=True):
            target.copy_(leaf)
        for column, rows in zip(held[len(leaves) :], inputs.values(), strict=True):
            column[: len(rows)] = _to_device(rows, self._device)
        for _ in range(min(map(len, inputs.values()))):
            executable.replay()
        return _unflatten(carry, (x.clone() for x in held_leaves))


def _flatten(tree: Any) -> list[Any]:
    """The leaves of nested tuples, lists and mappings. A mapping's come in the order of its sorted keys."""
    if isinstance(tree, Mapping):
        return [leaf for key in sorted(tree) for leaf in _flatten(tree[key])]
    if isinstance(tree, tuple | list):
        return [leaf for item in tree for leaf in _flatten(item)]
    return [tree]


def _unflatten(tree: Any, leaves: Iterator[Tensor]) -> Any:
    """`tree` with other leaves."""
    if isinstance(tree, Mapping):
        return {key: _unflatten(tree[key], leaves) for key in sorted(tree)}
    if isinstance(tree, tuple | list):
        return type(tree)([_unflatten(item, leaves) for item in tree])
    return next(leaves)


def _to_device(rows: Array, device: torch.device | None) -> Tensor:
    return torch.as_tensor(rows, device="cpu").to(device, non_blocking=True)
