"""The second-order test and the derivative at a KKT point that may be degenerate, for one sample at a time.

Its active constraints may be dependent or weakly active, and its reduced Hessian singular or indefinite. The null-space
method (Nocedal and Wright 2006, section 16.2) handles all of these, with an SVD in equilibrated units.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.core.node_solver import Expansion, NodeProblem
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.feasibility import linear_rows_conflict
from karush.plugins.nodes.kkt.rays import has_common_descent_ray, has_descent_ray, is_same_qp
from karush.plugins.nodes.kkt.scaling import equilibrate
from karush.plugins.nodes.kkt.smooth.diagnosis import lacks_multipliers
from karush.plugins.nodes.kkt.smooth.point import STRONGLY_ACTIVE, WEAKLY_ACTIVE, KKTPoint

_MAX_FACES = 1024
"""The faces double with each weakly active constraint. A point that has more, and negative curvature, is refused."""
_PROBE_LENGTHS = (1e-1, 1e-2, 1e-3)
_PLATEAU_LENGTHS = (0.2, 0.4, 0.6, 0.8, 1.0, 1.3, 1.6, 2.0)
_PROBED_AXES = 24
_PROBED_MIXTURES = 8
_PROJECTION_STEPS = 8


@attrs.frozen(eq=False)
class Face:
    """The reduced Hessian: the curvature along the directions that keep some constraints active."""

    right_inverse: Array
    """(variables, rows): the least step that changes the rows by given amounts."""
    directions: Array
    """(variables, free): the eigenvectors of the reduced Hessian."""
    curvatures: Array
    """Their eigenvalues, with zeros for those that are rounding."""

    @classmethod
    def of(cls, hessian: Array, jacobian: Array) -> "Face":
        """Both matrices are equilibrated."""
        left, singular_values, right = np.linalg.svd(jacobian)
        rank = np.count_nonzero(singular_values > tol.RANK_TOLERANCE)
        null_space = right[rank:].T
        curvatures, vectors = np.linalg.eigh(null_space.T @ hessian @ null_space)
        right_inverse = right[:rank].T / singular_values[:rank] @ left[:, :rank].T
        curvatures[np.abs(curvatures) <= tol.RANK_TOLERANCE] = 0
        return cls(right_inverse, null_space @ vectors, curvatures)


class IrregularPoint:
    """A KKT point of a problem of one sample. `hessian` is that of the point, without the entries that are rounding."""

    def __init__(self, problem: NodeProblem, point: KKTPoint, hessian: Array) -> None:
        self._problem = problem
        self._local = point.local
        self._u = point.u[0]
        self._roles = point.roles[0]
        self._active = point.active[0]
        self._multipliers = np.where(self._active, point.multipliers[0], 0)
        self._size = max(np.abs(self._u).max(), tol.MIN_SIZE)
        jacobian = point.local.jacobian[:, self._active]
        self._gradient_terms = np.abs(point.local.gradient[0])
        self._gradient_terms += np.abs(self._multipliers[self._active]) @ np.abs(jacobian[0])

        scaling = equilibrate(hessian[None], jacobian)
        self._units = scaling.variables[0]
        self._row_units = scaling.constraints[0]
        self._hessian = scaling.scale_hessian(hessian)[0]
        self._jacobian = scaling.scale_jacobian(jacobian)[0]
        self._face = Face.of(self._hessian, self._jacobian)

    def status(self, settled: bool) -> Status:
        """`settled` says that the curvature holds still near the point, so that a positive one proves a minimum."""
        quadratic = self._problem.quadratic
        weak = self._roles[self._active] == WEAKLY_ACTIVE
        if self._size > tol.FAR and linear_rows_conflict(self._problem, self._local.jacobian[0], self._active):
            return Status.INFEASIBLE
        if not quadratic and lacks_multipliers(self._local.gradient[0] * self._units, self._jacobian):
            return Status.NO_MULTIPLIERS
        # The span of the critical cone, in which the weakly active constraints are free to come loose.
        critical = Face.of(self._hessian, self._jacobian[~weak]) if weak.any() else self._face
        if self._hides_descent_ray() or self._hides_slope(critical):
            return Status.NOT_CONVERGED

        independent = len(self._jacobian) + len(self._face.curvatures) == len(self._u)
        # Dependent constraints leave a choice of multipliers, and so of Hessians. Then only probing can tell.
        hessian_decides = quadratic or independent
        if hessian_decides and (critical.curvatures < 0).any() and self._has_feasible_negative_curvature(weak):
            return Status.NOT_A_MINIMUM
        unproven = critical.directions[:, critical.curvatures <= 0] if settled else critical.directions
        if unproven.size and not quadratic and self._has_lower_neighbour(unproven, critical, ~weak):
            return Status.NOT_A_MINIMUM
        if independent and not weak.any() and not unproven.size:
            return Status.OPTIMAL
        return Status.DEGENERATE

    def inverse(self) -> Array:
        """A generalised inverse of the KKT matrix, which keeps active constraints active and gives least-norm steps."""
        face = self._face
        is_curved = face.curvatures > 0
        curved = face.directions[:, is_curved]
        primal = curved / face.curvatures[is_curved] @ curved.T
        coupling = face.right_inverse - primal @ self._hessian @ face.right_inverse
        dual = -face.right_inverse.T @ self._hessian @ coupling

        # The norm that is least is the one in the user's units, so the flat directions are projected out in those.
        flat, _ = np.linalg.qr(face.directions[:, ~is_curved] * self._units[:, None])
        unscale = (np.eye(len(flat)) - flat @ flat.T) * self._units
        primal = unscale @ primal @ unscale.T
        coupling = unscale @ coupling * self._row_units
        dual = dual * np.outer(self._row_units, self._row_units)
        return np.block([[primal, coupling], [coupling.T, dual]])

    @cached_property
    def _at_start(self) -> Expansion:
        return self._problem.expand(self._problem.start, self._multipliers[None])

    def _norm(self, gradient: Array) -> float:
        return float(np.linalg.norm(gradient * self._units))

    def _hides_descent_ray(self) -> bool:
        """Whether a ray of descent shows at the start, with a slope that is lost among the gradient's terms at u."""
        start = self._at_start
        local = self._local
        equalities = self._problem.equalities
        multipliers = self._multipliers.copy()
        multipliers[equalities:] = multipliers[equalities:].clip(0)
        terms_here = self._gradient_terms + np.abs(local.hessian[0]) @ np.abs(self._u)
        error = self._norm(np.abs(local.gradient[0] + multipliers @ local.jacobian[0]) + tol.POLISH_GOAL * terms_here)
        terms = self._norm(np.abs(start.gradient[0]) + np.abs(start.hessian[0]) @ np.abs(self._problem.start[0]))
        # At a start that is already a minimum, the slope is rounding.
        has_slope = self._norm(start.gradient[0]) > tol.MAX_RAY_SLOPE * terms
        if not (has_slope and error > tol.KKT_TOLERANCE * terms):
            return False
        if is_same_qp(start, local):
            return has_descent_ray(start, equalities)
        # Two expansions prove nothing about the rest of the problem, so the whole gradient must have been lost.
        return error > tol.LOST_GRADIENT * terms and has_common_descent_ray(start, local, equalities)

    def _hides_slope(self, face: Face) -> bool:
        """Whether a flat direction leads downhill. Far along it the slope is lost in rounding, but not at the start."""
        flat = face.directions[:, face.curvatures == 0]
        if not flat.size:
            return False
        _, gradient, _, jacobian, hessian = (array[0] for array in self._at_start.arrays)
        slopes = ((gradient + self._multipliers @ jacobian) * self._units) @ flat
        downhill = -(flat @ slopes) * self._units
        is_straight = abs(downhill @ hessian @ downhill) <= tol.STRAIGHT * (slopes @ slopes)
        terms_at_start = np.abs(gradient) + np.abs(self._multipliers) @ np.abs(jacobian)
        terms_at_start += np.abs(hessian) @ np.abs(self._problem.start[0])
        noise_at_start = tol.MIN_RAY_SLOPE * self._norm(terms_at_start)
        noise_here = tol.MIN_RAY_SLOPE * self._norm(np.abs(self._local.hessian[0]) @ np.abs(self._u))
        return bool(is_straight and noise_at_start < np.linalg.norm(slopes) < noise_here)

    def _has_feasible_negative_curvature(self, weak: Array) -> bool:
        """Kaplan's copositivity test (2000): if there is such a direction, one is an eigenvector on some face."""
        for count, rows in enumerate(_faces(weak)):
            if count == _MAX_FACES:
                return True
            face = Face.of(self._hessian, self._jacobian[rows])
            slopes = self._jacobian[weak] @ face.directions[:, face.curvatures < 0]
            feasible_forwards = (slopes <= tol.FEASIBLE_SLOPE).all(axis=0)
            feasible_backwards = (slopes >= -tol.FEASIBLE_SLOPE).all(axis=0)
            if (feasible_forwards | feasible_backwards).any():
                return True
        return False

    def _has_lower_neighbour(self, directions: Array, face: Face, strong: Array) -> bool:
        """Where second derivatives cannot tell, as for u³, look for a lower feasible point nearby."""
        mixtures = directions @ np.random.default_rng(0).normal(size=(directions.shape[1], _PROBED_MIXTURES))
        towards_origin = directions @ (directions.T @ (self._u / self._units)[:, None])
        steps = np.concatenate([directions[:, :_PROBED_AXES], mixtures, towards_origin], axis=1).T * self._units
        steps /= np.abs(steps).max(axis=1, keepdims=True) + tol.TINY
        lower, higher = self._probe(steps, _PROBE_LENGTHS, face, strong)
        # A lower point beyond a higher one belongs to another valley.
        if (lower.any(axis=1) & ~higher.any(axis=1)).any():
            return True
        level = ~(lower | higher).any(axis=1)
        if strong.any() or not level.any():
            return False
        # Where a function saturates, its slope is lost in rounding. Such a plateau ends in a drop, with no rise first.
        lower, higher = self._probe(steps, _PLATEAU_LENGTHS, face, strong)
        drops_first = (lower & ~np.logical_or.accumulate(higher, axis=1)).any(axis=1)
        return bool((level & drops_first).any())

    def _probe(self, steps: Array, lengths: Sequence[float], face: Face, strong: Array) -> tuple[Array, Array]:
        """Masks of the feasible points that are lower, and of those that are higher, by sign, length and step."""
        offsets = self._size * np.outer([1, -1], lengths)[..., None, None] * steps
        points = (self._u + offsets).reshape(-1, len(self._u))
        problem = self._problem.take(np.zeros(len(points), int))
        held = self._roles == STRONGLY_ACTIVE
        near = problem.expand(points, problem.no_multipliers())
        if held.any():
            for _ in range(_PROJECTION_STEPS):
                violations = near.constraints[:, held] * self._row_units[strong]
                points = points - violations @ face.right_inverse.T * self._units
                near = problem.expand(points, problem.no_multipliers())
        margins = tol.PROBE_FEASIBILITY * self._size * np.abs(self._local.jacobian[0]).sum(axis=1)
        feasible = (np.where(held, np.abs(near.constraints), near.constraints) <= margins).all(axis=1)

        objective = self._local.objective[0]
        rises = near.objective - objective
        noise = (
            tol.FLOAT64_ROUNDING * abs(objective)
            + tol.PROBE_GRADIENT_NOISE * self._gradient_terms.sum() * self._size
            + tol.KKT_TOLERANCE * np.abs(rises[feasible]).max(initial=0)
            + tol.PROBE_ABSOLUTE_NOISE * self._size**2
        )
        shape = offsets.shape[:-1]
        return (feasible & (rises < -noise)).reshape(shape), (feasible & (rises > noise)).reshape(shape)


def _faces(weak: Array) -> Iterator[Array]:
    """Masks of the strongly active rows, with each subset of the weakly active ones."""
    (choices,) = weak.nonzero()
    for count in range(len(choices) + 1):
        for subset in combinations(choices, count):
            rows = ~weak
            rows[list(subset)] = True
            yield rows
