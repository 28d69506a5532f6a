"""Any Karush module as a `torch.nn.Module`."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from karush.backends.torch import modes, ops, private
from karush.core import storage
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.derivatives import CANNOT_EXPORT
from karush.core.dispatch import backend_of
from karush.core.errors import InputError
from karush.core.layers import ModuleLayer, held_by
from karush.core.module import Module
from karush.core.node import Node

_EXTRA_STATE = "karush_extra_state"
"""The entry of a `state_dict` for what a fit found beside its parameters, such as the kinds of a flow's columns."""


class TorchLayerSupport(Backend):
    def layer(self, module: Module) -> Any:
        return TorchLayer(module)


def trainable_in(value: object) -> Iterable[Tensor]:
    """The trainable parameters of a layer, or a trainable parameter itself."""
    if isinstance(value, torch.nn.Module):
        return [parameter for parameter in value.parameters() if parameter.requires_grad]
    return [value] if isinstance(value, torch.nn.Parameter) and value.requires_grad else []


class TorchLayer(private.ConvertibleModule, ModuleLayer):
    """Calls `module`. Its variables are this layer's, under their names with "/" for "."."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.module = module
        # By the module's name for each variable: the layer's name for it, and the variable when it was registered.
        self._names: dict[str, str] = {}
        self._registered: dict[str, Tensor] = {}
        self._was_listed = False
        self._holds_node = any(isinstance(part, Node) for _, part in module.named_modules())
        self._follow_module()
        for name, value in held_by(module):
            if isinstance(value, torch.nn.Module | torch.nn.Parameter):
                setattr(self, f"module/{name}", value)
        self.register_state_dict_pre_hook(TorchLayer._before_saving)  # type: ignore[no-untyped-call]
        self.register_state_dict_post_hook(TorchLayer._add_extra_state)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(TorchLayer._load_extra_state)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(TorchLayer._after_loading)  # type: ignore[no-untyped-call]

    def forward(self, *inputs: Any, **options: Any) -> Any:
        if self._holds_node and modes.is_exporting():
            # Before a strict export fails on something in the node that says less.
            raise InputError(CANNOT_EXPORT)
        has_new_parameters = self._follow_module()
        # The module must see what `functional_call` puts in place of the parameters.
        with self.module.substituted(self._tensors()):
            try:
                result = self.module(*inputs, **options)  # type: ignore[operator]
            except Exception as error:
                _note_other_framework(error, inputs)
                raise
        if self._follow_module() or has_new_parameters:
            self._refuse_if_listed("Give it its input size, or call or fit it once, before you make the layer.")
        return result

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[Any]:
        # Every listing of a model's parameters passes through here.
        if not self._was_listed:
            self._follow_module()
        self._was_listed = True
        yield from super().named_modules(*arguments, **options)

    def extra_repr(self) -> str:
        return type(self.module).__name__

    def after_conversion(self) -> None:
        # Buffers have been replaced by new tensors. The module's own variables take over their memory.
        for path, tensor in self._tensors().items():
            variable = self._registered[path]
            if tensor is not variable and not isinstance(tensor, torch.nn.Parameter):
                variable.data = tensor
                self.register_buffer(self._names[path], variable)

    def _tensors(self) -> dict[str, Tensor]:
        return {path: getattr(self, name) for path, name in self._names.items()}

    def _follow_module(self) -> bool:
        """Register the variables that the module has now. Returns whether any is new."""
        if self.module.unbuilt:
            self.module.build(backend="torch")
        variables = self.module.variables()
        for path in [path for path, known in self._registered.items() if variables.get(path) is not known]:
            delattr(self, self._names.pop(path))
            del self._registered[path]
        new = {path: variable for path, variable in variables.items() if path not in self._registered}
        for path, variable in new.items():
            name = path.replace(".", "/")
            if hasattr(self, name):
                name += "_"
            self._names[path] = name
            self._registered[path] = variable
            if any(variable is buffer for buffer in self.module.buffers()):
                self.register_buffer(name, variable)
            else:
                self.register_parameter(name, variable)
        return bool(new)

    def _refuse_if_listed(self, advice: str) -> None:
        if self._was_listed:
            name = type(self.module).__name__
            raise InputError(f"{name} has just made new parameters, so an optimiser made earlier lacks them. {advice}")

    def _before_saving(self, *_: object) -> None:
        self._follow_module()

    def _add_extra_state(self, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        records = {path: part.extra_state() for path, part in self.module.named_modules()}
        records = {path: record for path, record in records.items() if record}
        if records:
            state[prefix + _EXTRA_STATE] = _pack(records)

    def _load_extra_state(self, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        packed = state.pop(prefix + _EXTRA_STATE, None)
        if packed is not None:
            records = _unpack(packed)
            for path, part in self.module.named_modules():
                if path in records:
                    part.load_extra_state(records[path])
        if self._follow_module():
            self._refuse_if_listed("Load the state again, and then make the optimiser.")

    def _after_loading(self, *_: object) -> None:
        # With `assign=True`, torch has put the loaded tensors in place of the layer's.
        self._registered = self._tensors()
        self.module.replace_variables(self._registered)
        # It has also made parameters of the buffers, because they are of that class.
        buffers = {id(buffer) for buffer in self.module.buffers()}
        for path, tensor in self._registered.items():
            if id(tensor) in buffers:
                delattr(self, self._names[path])
                self.register_buffer(self._names[path], tensor)


def _note_other_framework(error: Exception, inputs: Iterable[object]) -> None:
    others = [owner.name for owner in map(backend_of, inputs) if owner and owner.name != "torch"]
    if others:
        error.add_note(f"This layer is torch's, but got a tensor of {others[0]}. Give as_layer backend={others[0]!r}.")


def _pack(records: Mapping[str, Any]) -> Tensor:
    """Records as a tensor of bytes, since tools that handle a `state_dict` expect only tensors."""
    arrays: dict[str, Array] = {}
    text = json.dumps(storage.encode(records, arrays))
    content = safetensors.numpy.save({**arrays, "json": np.frombuffer(text.encode(), np.uint8)})
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _unpack(packed: Tensor) -> Any:
    arrays = safetensors.numpy.load(ops.to_numpy(packed.to(torch.uint8)).tobytes())
    return storage.decode(json.loads(arrays.pop("json").tobytes()), arrays)


def __getattr__(name: str) -> type:
    if name != "KarushLayer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from karush.backends.torch.old_pickles import old_layer_class

    return old_layer_class()
