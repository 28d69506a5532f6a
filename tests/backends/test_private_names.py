"""Private framework names are used in one file for each backend, and a missing one costs only speed."""

import ast
import importlib
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import torch
from nodes.reference import MinKL, kl_answer

import karush as ks
from karush import backends, flows, nodes, ops, rates
from karush.backends.tensorflow import execution
from karush.testing import check_backend

FOLDER = Path(backends.__file__).parent
PRIVATE_MODULE = re.compile(r"(torch|tensorflow|keras)\.(python|core|src|_|.*\._).*")
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 2))
Y = X[:, 0] + RANDOM.normal(size=200) > 0
POSITIVE = np.array([[1.0, 2, 3], [4, 1, 1]])


def is_private(name):
    return name == "__internal__" or bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def private_names(source):
    """Private imports, keywords, attributes and strings, but for the attributes that the file itself defines."""
    found = list(ast.walk(ast.parse(source)))
    attributes = [node for node in found if isinstance(node, ast.Attribute)]
    own = {node.name for node in found if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"}
    classes = {"self", *(node.name for node in found if isinstance(node, ast.ClassDef))}
    names = [node.attr for node in attributes if not (node.attr in own and ast.unparse(node.value) in classes)]
    for node in found:
        if isinstance(node, ast.keyword) and node.arg:
            names.append(node.arg)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.append(node.value)
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name for name in names if is_private(name) or PRIVATE_MODULE.fullmatch(name)}


@pytest.mark.parametrize(
    "line",
    [
        "torch._C.f()",
        "from tensorflow.python.eager import context",
        "from torch.autograd.graph import _engine_run_backward",
        "import keras.src.backend",
        "getattr(layer, '_init_seed')",
        "weight._value = 1",
        "self._buffers.clear()",
        "make_fx(f, _option=1)",
    ],
)
def test_the_search_finds_a_private_name(line):
    assert private_names(line)


def test_no_other_backend_file_uses_a_private_name():
    files = [path for path in FOLDER.glob("*/*.py") if path.name != "private.py"]
    assert len(files) > 20
    found = {str(path.relative_to(FOLDER)): private_names(path.read_text(encoding="utf-8")) for path in files}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.fixture
def hide():
    """Loads a backend's `private.py` again, as it would load if the framework had none of its names."""
    originals = []

    def reload_without_names(backend):
        module = importlib.import_module(f"karush.backends.{backend}.private")
        originals.append((module, dict(vars(module))))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(backends, "find_private", lambda name: None)
            importlib.reload(module)
        # Layers keep the base class that they were defined with.
        vars(module).update({name: x for name, x in originals[-1][1].items() if name == "ConvertibleModule"})

    yield reload_without_names
    for module, names in originals:
        vars(module).update(names)


def test_a_missing_module_or_attribute_is_not_found():
    assert backends.find_private("torch._no_such_module:name") is None
    assert backends.find_private("torch:Tensor._no_such_name") is None
    assert backends.find_private("torch:Tensor.add") is torch.Tensor.add


def test_this_version_has_every_name(backend, monkeypatch):
    """A failure here means a loss of speed that nothing else would show."""
    module = importlib.import_module(f"karush.backends.{backend.name}.private")
    found = {}
    find = backends.find_private
    monkeypatch.setattr(backends, "find_private", lambda name: found.setdefault(name, find(name)))
    module.__spec__.loader.exec_module(importlib.util.module_from_spec(module.__spec__))
    assert len(found) > 10
    assert [name for name, value in found.items() if value is None] == []


def results(backend, scale):
    """A fit, a flow's gradient and two nodes. Another `scale` makes a node whose derivatives are traced anew."""

    class Scaled(MinKL):
        def objective(self, x, u):
            return super().objective(x, u) + 0 * ops.sum(u**scale)

    x = backend.tensor(POSITIVE)
    problem = rates.RateProblem(rates.error(), [rates.recall() >= 0.8])
    found = [rates.fit(ks.MLP(()), problem, X, Y, steps=20, on_infeasible="keep").history["batch_objective"]]
    flow = flows.SplineFlow(2, 1, hidden=(4,)).build(seed=0, dtype="float64")
    found += backend.gradients(lambda: ops.sum(flow.log_prob(backend.tensor(X))), flow.parameters())[1]
    with backend.no_gradients():
        for node in (*[Scaled()] * 3, nodes.Simplex(4.0)):
            found += backend.vjp(node, [x], x * x)
    found.append(backend.compile(Scaled())(x))
    return [ops.to_numpy(each) for each in found]


def test_a_backend_gives_the_same_results_without_its_private_names(backend, hide, monkeypatch):
    monkeypatch.setattr(execution, "_is_brief", lambda *_: False)
    expected = results(backend, 2)
    hide(backend.name)
    for found, wanted in zip(results(backend, 3), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-9)
    with pytest.raises(ks.InputError, match=r"finite|NaN"):
        flows.SplineFlow(2, 1).log_prob(backend.tensor([[np.nan, 0.0]]))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchs_transforms_work_without_its_private_names(hide):
    hide("torch")
    check_backend("torch")
    x = torch.tensor(POSITIVE[0])
    for transform in (torch.func.jacfwd, torch.func.jacrev):
        np.testing.assert_allclose(transform(MinKL())(x), kl_answer(POSITIVE[0])[1])
    assert torch.autograd.gradcheck(MinKL(), x.requires_grad_(), check_forward_ad=True)


def test_tensorflow_refuses_forward_mode_through_a_node_without_its_private_names(hide):
    hide("tensorflow")
    x = tf.constant(POSITIVE)
    for node in (MinKL(), tf.function(MinKL())):
        with pytest.raises(ks.InputError, match=r"(?i)forward mode"), tf.autodiff.ForwardAccumulator(x, x):
            node(x)
