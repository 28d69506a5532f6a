"""Polishes a conic solver's answer by a semismooth Newton method on the optimality conditions.

An interior-point answer has about half the digits, and a derivative taken there has fewer. A few Newton steps make both
exact to rounding. The same idea is in Busseti, Moursi and Boyd, "Solution refinement at regular points of conic
problems" (2019).
"""

import numpy as np

from karush.core.arrays import Array
from karush.core.cone_problem import ConeProblem
from karush.core.node import Status
from karush.core.node_solver import Attempt
from karush.plugins.nodes.conic.accuracy import assess_accuracy
from karush.plugins.nodes.conic.conditions import ConeConditions
from karush.plugins.nodes.conic.factors import ConeFactors, ConeJacobians
from karush.plugins.nodes.conic.jacobian import JacobianPattern
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.error_bounds import add_step
from karush.plugins.nodes.kkt.verified import Verified

_MAX_ROUNDS = 60
"""Far from its answer, an exponential cone's ratio moves by one in a round, and 1e-14 is e to the -32."""
_MAX_CHORD_STEPS = 8


def polish(problem: ConeProblem, attempt: Attempt, pattern: JacobianPattern, outputs: Array) -> Verified[ConeFactors]:
    """`outputs` lists the entries of z that the user sees. A point is degenerate only if one of those is not unique."""
    multipliers = np.zeros_like(problem.b) if attempt.multipliers is None else attempt.multipliers
    point = np.concatenate([attempt.value, multipliers], axis=1)
    count = len(point)
    code = np.full(count, Status.NOT_CONVERGED.value)
    if attempt.causes is not None:  # A solver that blames the problem returns its certificate, and no answer.
        point[attempt.causes != Status.NOT_CONVERGED.value] = np.nan
    factorization = ConeFactors.of(None, np.zeros(problem.b.shape))
    found = Verified(code, np.full(count, np.inf), np.full(count, np.nan), point, factorization)
    samples = np.flatnonzero(np.isfinite(point).all(axis=1))
    released = np.zeros(problem.b.shape, bool)
    for _ in range(_MAX_ROUNDS):
        if not len(samples):
            break
        running = problem if len(samples) == count else problem.take(samples)
        here = ConeConditions(running, found.point[samples], released[samples])
        samples = _newton_round(here, ConeJacobians(here, pattern), found, released, samples, outputs)
    return found


def _newton_round(
    here: ConeConditions,
    jacobians: ConeJacobians,
    found: Verified[ConeFactors],
    released: Array,
    samples: Array,
    outputs: Array,
) -> Array:
    """Judge the samples where they stand, move those that can improve, and return them."""
    residual = here.residual
    converged = residual <= tol.KKT_TOLERANCE
    improving = (residual > tol.POLISH_GOAL) & (residual < found.residual[samples] / 2)
    moving = np.where(converged, improving, residual < tol.MAX_POLISH_RESIDUAL)
    found.code[samples] = Status.NOT_CONVERGED.value
    found.residual[samples] = residual
    found.factorization.replace(samples, ConeFactors.of(jacobians, here.cases), np.ones(len(samples), bool))

    switched = np.zeros_like(moving)
    finishing = converged & ~moving
    if finishing.any():
        accuracy = assess_accuracy(here, jacobians)
        switched = finishing & accuracy.wrong_case.any(axis=1)
        released[samples[switched]] ^= accuracy.wrong_case[switched]
        is_accurate = accuracy.relative_step <= tol.CONE_ACCURACY
        moving |= finishing & ~switched & ~is_accurate & np.isfinite(accuracy.relative_step)
        verified = finishing & ~switched & is_accurate
        degenerate = accuracy.on_kink.any(axis=1) | jacobians.systems.undetermined[:, outputs].any(axis=1)
        found.code[samples[verified]] = np.where(degenerate, Status.DEGENERATE.value, Status.OPTIMAL.value)[verified]
    if moving.any():
        found.point[samples[moving]] = _chord_steps(here, jacobians)[moving]
    return np.compress(moving | switched, samples)


def _chord_steps(conditions: ConeConditions, jacobians: ConeJacobians) -> Array:
    """Newton steps with one matrix, for as long as they shrink."""
    point = conditions.point
    last_length = np.full((len(point), 1), np.inf)
    for _ in range(_MAX_CHORD_STEPS):
        step = jacobians.systems.solve(conditions.equations(point))
        length = np.abs(step / conditions.units).max(axis=1, keepdims=True)
        shrinks = length < last_length
        point = np.where(shrinks, add_step(point, -step), point)
        last_length = np.where(shrinks, length, 0)
        if last_length.max() < tol.CHORD_GOAL:
            break
    return point
