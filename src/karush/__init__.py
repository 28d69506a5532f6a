"""Learning with hard requirements, on torch or TensorFlow."""

import importlib
from typing import TYPE_CHECKING, Any

from karush import ops, schedules
from karush.core.arrays import Tensor
from karush.core.backend import Backend
from karush.core.dispatch import get_backend, use_backend
from karush.core.errors import InfeasibleError, InputError, KarushError, PluginError, SolveError
from karush.core.flow import Flow
from karush.core.glm import GLM
from karush.core.hooks import Spec, hookimpl, read_registry
from karush.core.model import DifferentiableModel, SelfFittingModel
from karush.core.module import Module, as_layer
from karush.core.node import Node
from karush.core.optimizer import Optimizer
from karush.core.problem import Evaluation, Measurement, Problem
from karush.core.registry import available, create, register
from karush.core.selector import Candidates, CandidateSelector
from karush.core.solver import Progress, Run, Solver, Training
from karush.core.storage import Saveable, load
from karush.plugins.models.mlp import MLP
from karush.toolkit.training import FunctionProblem, IterativeSolver, Proxied, across_workers, alone
from karush.toolkit.training.workers import workers

if TYPE_CHECKING:
    from karush.plugins.models.diglm import DIGLM, DIGLMMixture
    from karush.plugins.models.tabular.linear import LinearModel
    from karush.plugins.models.tabular.scikit_learn import ScikitLearnModel
    from karush.plugins.models.tabular.trees import BoostedTrees

__version__ = "0.2.0"
__all__ = [
    "DIGLM",
    "GLM",
    "MLP",
    "Backend",
    "BoostedTrees",
    "CandidateSelector",
    "Candidates",
    "DIGLMMixture",
    "DifferentiableModel",
    "Evaluation",
    "Flow",
    "FunctionProblem",
    "InfeasibleError",
    "InputError",
    "IterativeSolver",
    "KarushError",
    "LinearModel",
    "Measurement",
    "Module",
    "Node",
    "Optimizer",
    "PluginError",
    "Problem",
    "Progress",
    "Proxied",
    "Run",
    "Saveable",
    "ScikitLearnModel",
    "SelfFittingModel",
    "SolveError",
    "Solver",
    "Spec",
    "Tensor",
    "Training",
    "across_workers",
    "alone",
    "as_layer",
    "available",
    "create",
    "get_backend",
    "hookimpl",
    "load",
    "ops",
    "read_registry",
    "register",
    "schedules",
    "use_backend",
    "workers",
]


def __getattr__(name: str) -> Any:
    # These pull in SciPy, so they load on first use.
    if name in ("rates", "nodes", "flows", "glm"):
        return importlib.import_module(f"karush.{name}")
    if name in ("DIGLM", "DIGLMMixture"):
        return getattr(importlib.import_module("karush.plugins.models.diglm"), name)
    if name == "BoostedTrees":
        return importlib.import_module("karush.plugins.models.tabular.trees").BoostedTrees
    if name == "LinearModel":
        return importlib.import_module("karush.plugins.models.tabular.linear").LinearModel
    if name == "ScikitLearnModel":
        return importlib.import_module("karush.plugins.models.tabular.scikit_learn").ScikitLearnModel
    raise AttributeError(f"module 'karush' has no attribute {name!r}")
