"""Any Karush module as a `torch.nn.Module`."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

from karush.core.errors import InputError
from karush.core.layers import Layers, held_by
from karush.core.module import Module


class TorchLayers(Layers):
    def layer(self, module: Module) -> Any:
        return KarushLayer(module)


class KarushLayer(torch.nn.Module):
    """Calls `module`. Its variables are this layer's, under their names with "/" for "."."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.module, self._paths, self._listed = module, dict[str, str](), False
        self._adopt()
        for name, value in held_by(module):
            if isinstance(value, torch.nn.Module | torch.nn.Parameter):
                setattr(self, f"module/{name}", value)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        # The module must see what `functional_call` puts in place of the parameters.
        with self.module.substituted({path: getattr(self, name) for name, path in self._paths.items()}):
            result = self.module(*inputs, **options)  # type: ignore[operator]
        if self._adopt() and self._listed:
            raise InputError(
                f"{type(self.module).__name__} made its parameters only in this call, so an optimiser made earlier "
                "lacks them. Give it its input size, or call it once, before you make the layer."
            )
        return result

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[Any]:
        # Every listing of a model's parameters passes through here.
        self._listed = True
        yield from super().named_modules(*arguments, **options)

    def extra_repr(self) -> str:
        return type(self.module).__name__

    def _adopt(self) -> bool:
        """Register the variables that are new, and say whether there were any."""
        if self.module.unbuilt:
            self.module.build(backend="torch")
        new = {path: variable for path, variable in self.module.variables().items() if path not in self._paths.values()}
        for path, variable in new.items():
            name = path.replace(".", "/")
            name += "_" * hasattr(self, name)
            self._paths[name] = path
            if any(variable is buffer for buffer in self.module.buffers()):
                self.register_buffer(name, variable.data)
            else:
                self.register_parameter(name, variable)
        return bool(new)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        # `to` replaces buffers with new tensors, whose memory the module's own variables must go on sharing.
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for path, variable in self.module.variables().items():
            for name in (name for name in self._buffers if self._paths.get(name) == path):
                variable.data = getattr(self, name)
        return self
