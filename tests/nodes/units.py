"""Problems restated in other units and about other origins, which must not change their answers."""

import numpy as np

from karush import nodes, ops

SIZE = 3
EYE = np.eye(SIZE)
ROWS = np.array([[1.0, 2, -1], [-1, 0, 0], [0, -1, 0], [0, 0, -1], [1, 1, 1]])
LIMITS = np.array([0.7, 0, 0, 0, 1])


def in_polytope(u):
    return ops.matmul(ops.asarray(ROWS, u), u) - ops.asarray(LIMITS, u)


PROBLEMS = {
    "softmax": (lambda x, u: ops.sum(u * ops.log(u) - x * u), lambda u: ops.sum(u) - 1, None),
    "ball": (lambda x, u: ops.sum(ops.cosh(u - x)), None, lambda u: ops.sum(u**2) - 1),
    "polytope": (lambda x, u: ops.sum((u - x) ** 2), None, in_polytope),
    "linear": (lambda x, u: ops.sum(x * u), None, in_polytope),
    "unconstrained": (lambda x, u: ops.sum(ops.exp(u) - x * u) + ops.sum(u**2) + (u[0] - u[1]) ** 4, None, None),
}
CHANGES = ["objective unit", "objective offset", "constraint unit", "variable unit", "variable offset", "all"]


class Restated(nodes.DeclarativeNode):
    """The problem in v, where u = (v - origin) * unit."""

    input_ranks = (1, 0, 0, 0, 1, 1)

    def __init__(self, name):
        super().__init__(on_failure="mask")
        self.cost, self.equal, self.at_most = PROBLEMS[name]

    def objective(self, x, weight, offset, row_unit, unit, origin, v):
        return weight * self.cost(x, (v - origin) * unit) + weight * offset

    def equalities(self, x, weight, offset, row_unit, unit, origin, v):
        return row_unit * self.equal((v - origin) * unit) if self.equal else []

    def inequalities(self, x, weight, offset, row_unit, unit, origin, v):
        return row_unit * self.at_most((v - origin) * unit) if self.at_most else []

    def start(self, x, weight, offset, row_unit, unit, origin):
        return origin + 0.2 / unit


def draw_change(random, change, samples):
    def sized(kind, low, high, otherwise, shape=()):
        drawn = 10 ** random.uniform(low, high, (samples, *shape))
        return drawn if change in (kind, "all") else np.full_like(drawn, otherwise)

    unit = sized("variable unit", -8, 8, 1, (SIZE,))
    origin = sized("variable offset", 0, 5, 0, (SIZE,)) * random.choice([-1, 1], (samples, SIZE)) / unit
    return (
        sized("objective unit", -12, 12, 1),
        sized("objective offset", 0, 9, 0),
        sized("constraint unit", -12, 12, 1),
        unit,
        origin,
    )


def errors(name, change, seed, samples):
    """The restated problem's `Solution`, and each sample's worst difference from the plain one's value and Jacobian."""
    random = np.random.default_rng(seed)
    node, x = Restated(name), random.normal(size=(samples, SIZE))
    plain, restated = draw_change(random, None, samples), draw_change(random, change, samples)
    *_, unit, origin = restated
    expected, solution = node.solve(x, *plain), node.solve(x, *restated)
    assert expected.ok.all()
    in_value = np.abs((solution.value - origin) * unit - expected.value).max(1)
    in_jacobian = np.abs(node.jacobian(x, *restated) * unit[..., None] - node.jacobian(x, *plain)).max((1, 2))
    return solution, np.maximum(in_value, in_jacobian)
