"""Opens layers that `torch.save` pickled whole with Karush 0.1.0.

A pickle names each class by its module, and those modules have moved. The layer's own class is the first that the
pickle asks for, so the old module names are registered only then.
"""

import sys
from types import ModuleType
from typing import Any

from karush.backends.torch import private
from karush.backends.torch.layers import TorchLayer
from karush.core import registry
from karush.core.module import Module

_REGISTERED_NAMES = {
    "QP": ("node", "qp"),
    "Sparsemax": ("node", "sparsemax"),
    "Simplex": ("node", "simplex"),
    "L1Ball": ("node", "l1_ball"),
    "L2Ball": ("node", "l2_ball"),
    "LInfBall": ("node", "linf_ball"),
    "SoftTopK": ("node", "soft_top_k"),
    "RobustPool": ("node", "robust_pool"),
    "OptimalTransport": ("node", "optimal_transport"),
    "LeastSquares": ("node", "least_squares"),
    "Newton": ("node_solver", "newton"),
    "SciPy": ("node_solver", "scipy"),
    "DAQP": ("node_solver", "daqp"),
    "CVXPY": ("node_solver", "cvxpy"),
}
_OLD_MODULES = {
    "nodes": ("qp", "projections", "scalar", "transport", "least_squares", "convex", "cone_form"),
    "node_solvers": ("newton", "scipy", "daqp", "cvxpy", "conic"),
}


def old_layer_class() -> type:
    """What stands for `KarushLayer`, once the other old names can be found too."""
    # The old module of QP has the name of its present package, which must not be shadowed.
    _old_class("QP")
    for package, modules in _OLD_MODULES.items():
        for name in modules:
            path = f"karush.plugins.{package}.{name}"
            module = sys.modules.setdefault(path, ModuleType(path))
            vars(module).setdefault("__getattr__", _old_class)
    return _OldLayer


def _old_class(name: str) -> Any:
    if name in _REGISTERED_NAMES:
        return registry.find(*_REGISTERED_NAMES[name]).load()
    if name == "Convex":
        return _OldConvex
    if name in ("ConeForm", "ConeSizes"):
        return _OldFields
    raise AttributeError(name)


class _OldLayer(TorchLayer):
    """Becomes a new layer around the same module, which holds the same parameters."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = TorchLayer  # type: ignore[assignment]
        TorchLayer.__init__(self, state["module"])
        vars(self).update({name: value for name, value in state.items() if private.holds_call_hooks(name)})
        self.training = state["training"]


class _OldFields:
    """The fields of a record, in their order."""


class _OldConvex(Module):
    """Becomes a `Convex`, through the record that a model file of that release holds."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        form = next(vars(value) for value in state.values() if isinstance(value, _OldFields))
        form = {**form, "cones": tuple(vars(form["cones"]).values())}
        convex = registry.find("node", "convex").load()
        record = {"form": form, "solver": state["solver"], "on_failure": state["on_failure"]}
        rebuilt = convex.from_record(convex.upgrade_record(record, 1))
        self.__class__ = convex
        vars(self).update(vars(rebuilt))
