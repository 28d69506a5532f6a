"""`Convex` beside cvxpylayers, forward and backward, on quadratic programs and on other cones.

Each call gets fresh inputs. The accuracy is the error of one directional derivative, against central differences of
Karush's polished values. An interior-point solver's own are too rough for that, but the peer's error confirms them.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.harness import race
from benchmarks.problems import convex as problems
from benchmarks.problems.nodes import cvxpy_layer, training_step
from karush import nodes, ops

ROUNDS = 3
DIFFERENCE_STEP = 1e-7
PEER_SOLVERS = {"MOREAU": "Moreau", "DIFFCP": "diffcp"}


class Race(NamedTuple):
    name: str
    make_case: Callable[[], problems.Case]
    samples: int
    calls: int = 1
    solver: str = "MOREAU"
    """The fastest of the peer's solvers on this problem."""
    tuned: bool = True


QUADRATIC = [
    Race("Factor portfolio of 100 assets", partial(problems.portfolio, 100), 32, calls=2),
    Race("Factor portfolio of 250 assets", partial(problems.portfolio, 250), 24, tuned=False),
    Race("Factor portfolio of 500 assets", partial(problems.portfolio, 500), 16),
    Race("Linear MPC, horizon 20", partial(problems.mpc, 20), 32),
    Race("Linear MPC, horizon 50", partial(problems.mpc, 50), 16),
    Race("Linear MPC, horizon 200", partial(problems.mpc, 200), 4),
    Race("Linear MPC of 12 states, horizon 30", partial(problems.mpc, 30, 12, 4), 8, tuned=False),
    Race("Total variation of 1,000 points", partial(problems.total_variation, 1000), 8),
    Race("Total variation of 10,000 points", partial(problems.total_variation, 10_000), 1),
    Race("DC power flow, 57 buses", partial(problems.power_flow, 57), 32, tuned=False),
    Race("DC power flow, 118 buses", partial(problems.power_flow, 118), 32),
    Race("DC power flow, 300 buses", partial(problems.power_flow, 300), 16),
    Race("Safety filter", problems.safety_filter, 1, calls=50),
    Race("Safety filter", problems.safety_filter, 1024, calls=5),
    Race("Dense QP of 100 variables", partial(problems.dense_qp, 100), 16),
]
CONIC = [
    Race("LML layer of 100 labels", partial(problems.limited_multi_label, 100), 32),
    Race("Logistic regression, 100 rows of 10", partial(problems.logistic_regression, 100, 10), 32),
    Race("SDP of side 10", partial(problems.nearest_correlation, 10), 32),
    Race("SDP of side 30", partial(problems.nearest_correlation, 30), 4, solver="DIFFCP"),
    Race("SOCP of 20 variables", partial(problems.robust_regression, 20), 32, calls=2),
    Race("SOCP of 30 variables", partial(problems.robust_regression, 30), 64),
    Race("SOCP of 9 variables", partial(problems.robust_regression, 9), 48, calls=2, tuned=False),
]


def quadratic_programs(run):
    for each in QUADRATIC:
        yield _compare(run, each)


def other_cones(run):
    for each in CONIC:
        yield _compare(run, each)


def _slope_by_differences(case, batch, weights, direction):
    """For the first sample."""
    node = nodes.Convex(case.problem, case.parameters, [case.variable])
    first, *others = (
        x[0] if x.ndim > parameter.ndim else x for parameter, x in zip(case.parameters, batch, strict=True)
    )
    above = np.sum(weights[0] * node(first + DIFFERENCE_STEP * direction, *others))
    below = np.sum(weights[0] * node(first - DIFFERENCE_STEP * direction, *others))
    return (above - below) / (2 * DIFFERENCE_STEP)


def _compare(run, settings):
    random = np.random.default_rng(1)
    case = settings.make_case()
    batches = [case.draw(random, settings.samples) for _ in range(1 + ROUNDS * settings.calls)]
    weights = random.normal(size=(settings.samples, *case.variable.shape))
    direction = random.normal(size=case.parameters[0].shape)
    slope = _slope_by_differences(case, batches[-1], weights, direction)

    def describe_error(result):
        terms = ops.to_numpy(result[1])[0] * direction
        return f"{abs(terms.sum() - slope) / (np.linalg.norm(terms) or 1):.0e}"

    node = nodes.Convex(case.problem, case.parameters, [case.variable])
    layer = cvxpy_layer(case.problem, case.parameters, case.variable, solver=settings.solver)
    return race(
        f"{settings.name}, batch {settings.samples:,}",
        training_step(run.backend, node, batches, weights, run.device),
        PEER_SOLVERS[settings.solver],
        training_step("torch", layer, batches, weights, run.device),
        rounds=ROUNDS,
        calls=settings.calls,
        accuracy=describe_error,
        tuned=settings.tuned,
    )
