"""Three small nodes against their closed forms, and a bilevel problem solved through one.

A declarative node (Gould, Hartley and Campbell, "Deep declarative networks", 2021) maps x to the u that minimises an
objective under constraints, and gets du/dx by implicit differentiation.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize

from karush import get_backend, nodes, ops
from karush.core.arrays import Array, Tensor
from karush.demo import Line

_CIRCLE_POINT = np.array([0.50740436, 0.31461995, 0.4479928])
"""The input for which the objective was published."""
_SWEEP_POINTS = 60


class MinKL(nodes.DeclarativeNode):
    """The distribution u with the least cross-entropy against x, which is x / sum(x)."""

    def objective(self, x: Tensor, u: Tensor) -> Tensor:
        return -ops.sum(x * ops.log(u))

    def equalities(self, x: Tensor, u: Tensor) -> Tensor:
        return ops.sum(u) - 1

    def start(self, x: Tensor) -> Tensor:
        return ops.ones_like(x) / x.shape[0]


class Circle(nodes.DeclarativeNode):
    """The least of sum(x u²) where a cylinder meets a plane. If u is a minimiser, so is -u."""

    def objective(self, x: Tensor, u: Tensor) -> Tensor:
        return ops.sum(x * u**2)

    def equalities(self, x: Tensor, u: Tensor) -> Tensor:
        return [u[0] ** 2 + u[1] ** 2 - 1, ops.sum(u)]

    def start(self, x: Tensor) -> Tensor:
        return np.array([1, 3**0.5, -(3**0.5) - 1]) / 2


class OrderedCircle(Circle):
    """`Circle` with u1 <= u2, which leaves one of the two minimisers."""

    def inequalities(self, x: Tensor, u: Tensor) -> Tensor:
        return u[0] - u[1]


def run(folder: Path) -> list[Line]:
    lines = [
        *_sweep("KL", MinKL(), np.array([1.0, 2, 3]), _exact_kl, folder / "node-kl.png"),
        *_sweep("circle", Circle(), _CIRCLE_POINT, _exact_circle, folder / "node-circle.png", up_to_sign=True),
        *_sweep("u1 <= u2", OrderedCircle(starts=8), _CIRCLE_POINT, _exact_circle, folder / "node-inequality.png"),
    ]
    first_row = " ".join(f"{entry:.6g}" for entry in 36 * MinKL().jacobian(np.array([1.0, 2, 3]))[0])
    return [
        ("KL: 36 times the Jacobian's first row at (1, 2, 3)", first_row, "5 -1 -1 exactly"),
        ("circle: objective", f"{_CIRCLE_POINT @ Circle()(_CIRCLE_POINT) ** 2:.6f}", "0.400759 published"),
        *lines,
        *_bilevel(folder / "node-bilevel.png"),
    ]


def _exact_kl(x: Array) -> tuple[Array, Array]:
    """The value, and its derivative in x1."""
    return x / x.sum(), (np.eye(3)[0] - x / x.sum()) / x.sum()


def _exact_circle(x: Array) -> tuple[Array, Array]:
    """The value with u1 <= u2, and its derivative in x1.

    With u3 = -u1 - u2, the objective is a quadratic form in the unit vector (u1, u2). So that is the form's lowest
    eigenvector, whose derivative comes from first-order perturbation theory. `lift` puts u3 back.
    """
    values, vectors = np.linalg.eigh(np.diag(x[:2]) + x[2])
    low, high = vectors.T * np.sign(vectors[1, 0] - vectors[0, 0])
    lift = np.array([[1, 0], [0, 1], [-1, -1]])
    return lift @ low, lift @ high * high[0] * low[0] / (values[0] - values[1])


def _sweep(
    name: str,
    node: nodes.DeclarativeNode,
    point: Array,
    exact: Callable[[Array], tuple[Array, Array]],
    path: Path,
    up_to_sign: bool = False,
) -> list[Line]:
    """Compare the node's value and derivative with the `exact` ones, as x1 runs through two decades."""
    x = np.tile(point, (_SWEEP_POINTS, 1))
    x[:, 0] = np.geomspace(0.1, 10, _SWEEP_POINTS)
    found = np.array([node(x), node.jacobian(x)[:, :, 0]])
    expected = np.stack([exact(row) for row in x], axis=1)
    if up_to_sign:
        found *= np.sign(np.sum(found[0] * expected[0], axis=1, keepdims=True))
    figure = Figure((10, 4), layout="constrained")
    qualifier = ", up to sign" if up_to_sign else ""
    figure.suptitle(f"The {name} node{qualifier}: Karush as dots, the closed form as lines")
    for axes, ours, theirs, label in zip(figure.subplots(1, 2), found, expected, ("u", "du / dx1"), strict=True):
        axes.plot(x[:, 0], theirs, color="grey", linewidth=1)
        axes.plot(x[:, 0], ours, ".", label=["u1", "u2", "u3"])
        axes.set(xscale="log", xlabel="x1", ylabel=label)
        axes.legend()
    figure.savefig(path)
    errors = zip(("value", "derivative"), np.abs(found - expected).max(axis=(1, 2)), strict=True)
    return [(f"{name}: largest {what} error, x1 from 0.1 to 10", f"{error:.0e}", "0 exactly") for what, error in errors]


def _bilevel(path: Path) -> list[Line]:
    """Minimise |u(x)|² + (|x| - 10)² through the node u, by L-BFGS-B on the node's implicit gradient."""
    backend = get_backend()
    node = MinKL()
    values = []

    def upper_objective(point: Array) -> tuple[float, Array]:
        x = backend.variable(point)
        value, (gradient,) = backend.gradients(lambda: ops.sum(node(x) ** 2) + (ops.vector_norm(x) - 10) ** 2, [x])
        values.append(float(ops.to_numpy(value)))
        return values[-1], ops.to_numpy(gradient)

    options = {"ftol": 1e-15, "gtol": 1e-10}
    start = np.arange(1.0, 6)
    bounds = [(1e-6, None)] * len(start)
    x = minimize(upper_objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(np.maximum(np.array(values) - 0.2, 1e-17), "o-")
    axes.set(title="The bilevel problem under L-BFGS-B", xlabel="evaluation", ylabel="objective above its least, 0.2")
    figure.savefig(path)
    return [("bilevel: x", f"{x.min():.5f} to {x.max():.5f}", f"{10 / 5**0.5:.5f} exactly")]
