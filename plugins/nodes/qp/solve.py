"""Solves a batch of dense QPs: by the compiled pass first, and in the general way for the samples that it leaves."""

from collections.abc import Iterator, Mapping

import attrs
import numpy as np
from scipy import linalg

from karush.core.arrays import Array
from karush.core.node import Status
from karush.core.node_solver import Attempt, NodeProblem, NodeSolver, take_rows
from karush.plugins.nodes.kkt.fallback import Retry, TrySolver, Verifier, fall_back
from karush.plugins.nodes.kkt.scaling import one_if_zero
from karush.plugins.nodes.kkt.smooth.inverse import ActiveSetInverse, refine_inverses, restore_units
from karush.plugins.nodes.kkt.smooth.solve import DEFAULT_SOLVER, retries_after_failure, solve_smooth
from karush.plugins.nodes.kkt.smooth.verifier import SmoothVerifier
from karush.plugins.nodes.kkt.sparse.solve import solve_sparse
from karush.plugins.nodes.kkt.tolerances import FLAT_CURVATURE, FLOAT32_ROUNDING, RANK_TOLERANCE
from karush.plugins.nodes.kkt.verified import AnyVerified, Verified
from karush.plugins.nodes.qp.layout import QPLayout
from karush.plugins.nodes.qp.problem import QuadraticProblem
from karush.plugins.nodes.qp.rounding import (
    are_positive_definite,
    depends_on_rounded_curvature,
    restore_dependent_rows,
    restore_singular_hessian,
)
from karush.plugins.nodes.qp.strictly_convex import solve_strictly_convex


def solve_dense(
    data: Mapping[str, Array], solver: str | NodeSolver | None, low_precision: frozenset[str], deadline: float
) -> Verified[ActiveSetInverse]:
    """`data` is as for `QuadraticProblem.of`, and `low_precision` names those of its arrays that came as float32."""
    if "A" in low_precision:
        data = {**data, "A": restore_dependent_rows(data["A"])}
    found = _solve_as_given(data, solver, low_precision, deadline)
    if "Q" in low_precision:
        (samples,) = (~found.ok | depends_on_rounded_curvature(data["Q"], found.factorization.inverse)).nonzero()
        if len(samples):
            singular, changed = restore_singular_hessian({name: take_rows(x, samples) for name, x in data.items()})
            if changed.any():
                other = _solve_as_given(singular, solver, low_precision - {"A"}, deadline)
                found.replace(samples, other, changed & (other.ok | (other.code == Status.UNBOUNDED)))
    return found


def _solve_as_given(
    data: Mapping[str, Array], solver: str | NodeSolver | None, low_precision: frozenset[str], deadline: float
) -> Verified[ActiveSetInverse]:
    problem = QuadraticProblem.of(data)
    rounded_constraints = bool(low_precision - {"Q", "q"})

    def retries() -> Iterator[Retry[NodeProblem]]:
        yield _SolveTheRest(DEFAULT_SOLVER)
        if not found.ok.all():
            yield from retries_after_failure(problem, may_change_solver=True, low_precision=rounded_constraints)
            yield _TryInteriorPoint()

    if solver is None:
        found = solve_strictly_convex(problem)
        if problem.units is not None:  # Otherwise what cancellation leaves is small beside every column of Q⁻¹.
            refine_inverses(found, problem.at_zero.hessian, problem.at_zero.jacobian)
        (maybe_nonconvex,) = found.code.nonzero()
        if len(maybe_nonconvex):
            fall_back(SmoothVerifier(problem), found, retries(), deadline)
    else:
        found = solve_smooth(problem, solver, low_precision=rounded_constraints)
        maybe_nonconvex = np.arange(len(found.code))
    if len(maybe_nonconvex) and "Q" in data:
        noise = FLOAT32_ROUNDING if "Q" in low_precision else FLAT_CURVATURE
        samples = maybe_nonconvex[found.ok[maybe_nonconvex]]
        found.code[samples[_is_nonconvex(problem, samples, noise)]] = Status.LOCAL_MINIMUM
    if problem.units is not None:
        restore_units(found, problem.units)
    return found


@attrs.frozen
class _SolveTheRest(TrySolver[NodeProblem]):
    """The compiled pass says nothing about a sample that it leaves, so even a failure here replaces its result."""

    def select(self, verifier: Verifier[NodeProblem], found: AnyVerified) -> Array:
        return ~found.ok

    def prefer(self, other: AnyVerified, found: AnyVerified, samples: Array) -> Array:
        return np.ones(len(samples), bool)


class _TryInteriorPoint(Retry[NodeProblem]):
    """The sparse solve, whose answer is then verified and factored like any dense one."""

    def run(self, verifier: Verifier[NodeProblem], reached: Array) -> AnyVerified:
        problem = verifier.problem
        local = problem.expand(np.zeros_like(reached), problem.no_multipliers())
        size = reached.shape[1]
        equalities = problem.equalities
        data = {"Q": local.hessian, "q": local.gradient}
        data["A"], data["G"] = np.split(local.jacobian, [equalities], axis=1)
        data["b"], data["h"] = np.split(-local.constraints, [equalities], axis=1)
        layout = QPLayout(list(data), size, equalities, problem.constraints - equalities)
        point = solve_sparse(layout.to_sparse(data)).point
        return verifier.verify(Attempt(point[:, :size].copy(), point[:, size:].copy()))


def _is_nonconvex(problem: QuadraticProblem, samples: Array, noise: float) -> Array:
    """For each of `samples`, whether Q curves down by more than `noise` in a direction that the equalities allow."""
    data = problem.at_zero.take(samples)
    size = data.hessian.shape[1]
    root_diagonal = one_if_zero(np.sqrt(np.abs(np.einsum("bii->bi", data.hessian))))
    hessians = data.hessian / root_diagonal[:, None] / root_diagonal[..., None]
    margins = noise * np.sqrt(size) * one_if_zero(np.abs(hessians).max(axis=(1, 2)))
    shifted = hessians + margins[:, None, None] * np.eye(size)
    nonconvex = np.zeros(len(samples), bool)
    if are_positive_definite(shifted):
        return nonconvex
    equalities = data.jacobian[:, : problem.equalities] / root_diagonal[:, None]
    equalities = equalities / one_if_zero(np.abs(equalities).max(axis=2, keepdims=True))
    for index in range(len(samples)):
        allowed = linalg.null_space(equalities[index % len(equalities)], rcond=RANK_TOLERANCE)
        nonconvex[index] = not are_positive_definite(allowed.T @ shifted[index % len(shifted)] @ allowed)
    return nonconvex
