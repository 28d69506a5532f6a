"""A Problem with no data, solved by the augmented Lagrangian and by SciPy."""

import numpy as np
from scipy.optimize import minimize

import karush as ks
from karush import ops

backend = ks.get_backend()
u = backend.variable(np.zeros(3))
problem = ks.FunctionProblem(
    [u],
    objective=lambda _: ops.sum(ops.square(ops.subtract(u, [2.0, 1.0, -1.0]))),
    inequalities={"in the ball": lambda _: ops.sum(ops.square(u)) - 1},
    equalities={"on the plane": lambda _: ops.sum(u) - 1},
)
training = ks.Training(steps=2000, optimizer=ks.Optimizer("adam", 0.02, ks.schedules.Cosine()))
by_karush = ks.create("solver", "augmented_lagrangian").solve(problem, training).snapshots[-1][0]


def measure_at(point):
    backend.assign(u, point)
    return problem.measure({})


constraints = [
    {"type": "ineq", "fun": lambda point: -measure_at(point).violations[0]},
    {"type": "eq", "fun": lambda point: measure_at(point).violations[1]},
]
by_scipy = minimize(lambda point: measure_at(point).objective, np.zeros(3), constraints=constraints, tol=1e-12).x
print(by_karush, by_scipy)
