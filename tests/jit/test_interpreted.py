"""The built-in kernels give the same results in Python as in machine code, and first calls compile nothing."""

import os
import subprocess
import sys

import cvxpy as cp
import numpy as np
import pytest
from nodes.test_qp import plant

import karush as ks
from karush import nodes, ops
from karush.estimators import ConstrainedClassifier
from karush.plugins.nodes.kkt.inversion import invert
from karush.toolkit.jit.tiers import TieredKernel


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def solve(node, *inputs):
    """Statuses, values, and gradients by the plain backward pass."""
    backend = ks.get_backend(backend="torch")
    tensors = [backend.tensor(x, "float64").requires_grad_() for x in inputs]
    solution = node.solve(*tensors)
    solution.value.sin().sum().backward()
    return [solution.code, solution.value, *(x.grad for x in tensors)]


class OnACircle(nodes.DeclarativeNode):
    def objective(self, x, u):
        return -ops.sum(x * ops.log(u))

    def equalities(self, x, u):
        return ops.sum(u * u) - 1

    def bounds(self, x):
        return None, 0.6

    def start(self, x):
        return ops.ones_like(x) / 10


def cone_program():
    target = cp.Parameter(4)
    u = cp.Variable(4)
    problem = cp.Problem(cp.Minimize(cp.norm(u - target)), [cp.norm(u) <= 0.5, u >= 0])
    return solve(nodes.Convex(problem, [target], [u]), normal(3, 4))


def inverses():
    matrices = normal(4, 15, 15)
    matrices[1, :, 3] = matrices[1, 3] = 0
    matrices[2, 4] = matrices[2, 5]
    return invert(matrices, np.exp(normal(4, 15)))


def trees():
    x = normal(300, 3)
    labels = x[:, 0] + x[:, 1] * x[:, 2] > 0
    x[::7, 1] = np.nan
    model = ConstrainedClassifier("fpr()", ["recall() >= 0.8"], model="trees", assurance=None).fit(x, labels)
    return [model.decision_function(x[:20])]


JOBS = {
    "regular QPs": lambda: solve(nodes.QP(), *plant(np.random.default_rng(0))[0]),
    "singular QPs": lambda: solve(nodes.QP(), *plant(np.random.default_rng(1), "singular")[0]),
    "redundant rows": lambda: solve(nodes.QP(), *plant(np.random.default_rng(2), "redundant")[0])[:2],
    "a smooth node": lambda: solve(OnACircle(on_failure="mask"), np.r_[np.exp(normal(3, 5)), np.full((1, 5), np.nan)]),
    "a cone program": cone_program,
    "inverses": inverses,
    "LPs": lambda: [nodes.LP()(normal(300, 6), G=normal(4, 6), h=np.ones(4), lower=0, upper=1)],
    "top eigenvectors": lambda: solve(nodes.Eigenvectors(1), normal(3, 13, 13)),
    "sparse QPs": lambda: solve(nodes.QP(solver="piqp"), *plant(np.random.default_rng(0))[0]),
    "an L1 ball": lambda: solve(nodes.L1Ball(3.0), normal(5, 7)),
    "transport": lambda: solve(nodes.OptimalTransport(0.1), abs(normal(2, 5, 7))),
    "trees": trees,
}


@pytest.mark.filterwarnings("ignore:This QP is a linear program")
@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_no_result_depends_on_whether_kernels_are_compiled(job, monkeypatch):
    monkeypatch.setenv("KARUSH_COMPILE", "always")
    compiled = job()
    modules = [module for name, module in sys.modules.items() if name.startswith("karush.")]
    kernels = {value for module in modules for value in vars(module).values() if isinstance(value, TieredKernel)}
    for kernel in kernels:
        monkeypatch.setattr(kernel, "is_compiled", False)
    seconds_before = sum(kernel._interpreter.seconds for kernel in kernels)

    monkeypatch.setenv("KARUSH_COMPILE", "never")
    for found, expected in zip(job(), compiled, strict=True):
        np.testing.assert_allclose(ops.to_numpy(found), ops.to_numpy(expected), rtol=1e-8, atol=1e-9)
    assert sum(kernel._interpreter.seconds for kernel in kernels) > seconds_before
    assert not any(kernel.is_compiled for kernel in kernels)


@pytest.mark.slow
def test_after_an_install_small_calls_compile_nothing_and_convex_does_not_import_numba(tmp_path):
    script = """
import sys, cvxpy as cp
from karush import nodes
x, u = cp.Parameter(2), cp.Variable(2)
nodes.Convex(cp.Problem(cp.Minimize(cp.sum_squares(u - x)), [u >= 0]), [x], [u])([1.0, -1.0])
assert "numba" not in sys.modules
assert nodes.QP()([[2.0]], [-2.0], lower=0).round(9) == 1
assert nodes.Sparsemax()([3.0, 0.0]).tolist() == [1, 0]
"""
    settings = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "KARUSH_COMPILE": "auto"}
    subprocess.run([sys.executable, "-c", script], env=settings, check=True)
    assert not list(tmp_path.iterdir())
