"""A bilevel problem: SciPy's L-BFGS-B minimises |y(x)|² + (|x| - 10)², where y(x) is itself a minimiser.

The answer is x = 10 / sqrt(5) and y = 0.2 in every entry.
"""

import numpy as np
from scipy import optimize

import karush as ks
from karush import nodes, ops


class MinKL(nodes.DeclarativeNode):
    def objective(self, x, u):
        return -ops.sum(x * ops.log(u))

    def equalities(self, x, u):
        return ops.sum(u) - 1

    def start(self, x):
        return ops.ones_like(x) / x.shape[0]


def main():
    backend = ks.get_backend()
    node = MinKL()

    def loss_and_gradient(point):
        x = backend.variable(point)
        loss, (gradient,) = backend.gradients(lambda: ops.sum(node(x) ** 2) + (ops.vector_norm(x) - 10) ** 2, [x])
        return ops.to_numpy(loss), ops.to_numpy(gradient)

    settings = {"jac": True, "method": "L-BFGS-B", "bounds": [(1e-6, None)] * 5, "options": {"ftol": 0, "gtol": 1e-9}}
    result = optimize.minimize(loss_and_gradient, np.arange(1.0, 6), **settings)
    print(f"After {result.nit} iterations, x = {result.x} and y = {node(result.x)}")
    return result.x


if __name__ == "__main__":
    main()
