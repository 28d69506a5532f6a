"""The second-order test and the derivative at a point that may be degenerate, for one sample at a time."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations, islice

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.core.node_solver import Expansion, NodeProblem
from karush.plugins.nodes.kkt.feasibility import FAR, linear_rows_conflict
from karush.plugins.nodes.kkt.rays import curves_alike, falls_forever, merged
from karush.plugins.nodes.kkt.regular import FIRM, LOOSE, WEAK
from karush.plugins.nodes.kkt.residual import GOAL, TOLERANCE

_RANK_TOLERANCE = 1e-10
_MAX_FACES = 1024
_PROBE_LENGTHS = (1e-1, 1e-2, 1e-3)
_PLATEAU_LENGTHS = (0.2, 0.4, 0.6, 0.8, 1.0, 1.3, 1.6, 2.0)


@attrs.frozen(eq=False)
class Face:
    """The curvature along the directions that keep some constraints tight."""

    right_inverse: Array
    """(variables, rows): the least step that changes the rows by given amounts."""
    directions: Array
    """(variables, free): the eigenvectors of the reduced Hessian."""
    curvatures: Array

    @classmethod
    def of(cls, hessian: Array, jacobian: Array, noise: float) -> "Face":
        """Curvatures within `noise` of zero become zero. The rows of `jacobian` have about unit length."""
        left, singular, right = np.linalg.svd(jacobian)
        rank = int(np.sum(singular > _RANK_TOLERANCE))
        curvatures, vectors = np.linalg.eigh(right[rank:] @ hessian @ right[rank:].T)
        right_inverse = right[:rank].T / singular[:rank] @ left[:, :rank].T
        return cls(right_inverse, right[rank:].T @ vectors, np.where(np.abs(curvatures) > noise, curvatures, 0))


class Point:
    """A KKT point of a problem of one sample, in units that balance its variables and constraints.

    Entries of the Hessian within `noise` count as zero.
    """

    def __init__(
        self, problem: NodeProblem, u: Array, multipliers: Array, local: Expansion, roles: Array, noise: Array
    ) -> None:
        self._problem, self._u, self._multipliers, self._local, self._roles = problem, u, multipliers, local, roles
        self._reach = max(np.abs(u).max(), 1e-2)
        self._tight = roles != LOOSE
        hessian, jacobian = local.hessian[0], local.jacobian[0][self._tight]
        self._forces = np.abs(local.gradient[0]) + np.abs(multipliers[self._tight]) @ np.abs(jacobian)
        hessian = hessian * (np.abs(hessian) > noise)
        self._units, self._row_units, self._scale = _balance(hessian, jacobian)
        self._hessian = hessian * np.outer(self._units, self._units) / self._scale
        self._jacobian = jacobian * np.outer(self._row_units, self._units)
        self._face = self._face_of(np.ones(len(jacobian), bool))

    def status(self, settled: bool) -> Status:
        """`settled` says that the curvature held still while the point was polished."""
        quadratic, weak = self._problem.quadratic, self._roles[self._tight] == WEAK
        if self._reach > FAR and linear_rows_conflict(self._problem, self._local.jacobian[0], self._tight):
            return Status.INFEASIBLE
        if not quadratic and lacks_multipliers(self._local.gradient[0] * self._units, self._jacobian):
            return Status.NO_MULTIPLIERS
        widest = self._face_of(~weak) if weak.any() else self._face
        if self._hides_a_ray() or self._hides_a_slope(widest):
            return Status.NOT_CONVERGED
        independent = len(weak) + len(self._face.curvatures) == len(self._u)
        # Dependent constraints leave a choice of multipliers, and so of Hessians. Then only probing can tell.
        if (quadratic or independent) and (widest.curvatures < 0).any() and self._curves_down(weak):
            return Status.NOT_A_MINIMUM
        doubtful = widest.directions[:, (widest.curvatures <= 0) | (not settled)]
        if doubtful.size and not quadratic and self._finds_lower(doubtful, widest, ~weak):
            return Status.NOT_A_MINIMUM
        return Status.OPTIMAL if independent and not weak.any() and not doubtful.size else Status.DEGENERATE

    def inverse(self) -> Array:
        """A generalised inverse of the KKT matrix that keeps tight constraints tight and gives least-norm steps."""
        face, units = self._face, self._units[:, None]
        curved = face.directions[:, face.curvatures > 0]
        compliance = curved / face.curvatures[face.curvatures > 0] @ curved.T
        coupling = face.right_inverse - compliance @ self._hessian @ face.right_inverse
        dual = -face.right_inverse.T @ self._hessian @ coupling * np.outer(self._row_units, self._row_units)
        flat = np.linalg.qr(face.directions[:, face.curvatures <= 0] * units)[0]
        back = (np.eye(len(units)) - flat @ flat.T) * self._units
        coupling = back @ coupling * self._row_units
        return np.block([[back @ compliance @ back.T / self._scale, coupling], [coupling.T, dual * self._scale]])

    def _face_of(self, rows: Array) -> Face:
        return Face.of(self._hessian, self._jacobian[rows], _RANK_TOLERANCE)

    @cached_property
    def _start(self) -> Expansion:
        return self._problem.expand(self._problem.start, self._multipliers[None] * self._tight)

    def _hides_a_ray(self) -> bool:
        """Whether a ray of descent shows at the start, with a slope that is lost among the forces at u."""
        start, local, equalities = self._start, self._local, self._problem.equalities
        pushing = np.where(np.arange(len(self._roles)) < equalities, self._multipliers, self._multipliers.clip(0))
        forces = self._forces + np.abs(local.hessian[0]) @ np.abs(self._u)
        doubt = np.abs(local.gradient[0] + pushing @ local.jacobian[0]) + GOAL * forces
        terms = np.abs(start.gradient[0]) + np.abs(start.hessian[0]) @ np.abs(self._problem.start[0])
        doubt, terms, slope = (np.linalg.norm(x * self._units) for x in (doubt, terms, start.gradient[0]))
        # At a start that is already a minimum, the slope is rounding.
        if not (doubt > TOLERANCE * terms and slope > 1e-6 * terms):
            return False
        if curves_alike(start, local):
            return falls_forever(start, equalities)
        # Two expansions prove nothing about the rest of the problem, so the whole gradient must have been lost.
        return bool(doubt > 1e-3 * terms) and falls_forever(merged(start, local, equalities), 2 * equalities)

    def _hides_a_slope(self, face: Face) -> bool:
        """Whether a flat direction leads downhill. Far along it the slope is lost in rounding, but not at the start."""
        flat = face.directions[:, face.curvatures == 0]
        if not flat.size:
            return False
        start = self._start
        hessian, jacobian, multipliers = start.hessian[0], start.jacobian[0], self._multipliers * self._tight
        slopes = ((start.gradient[0] + multipliers @ jacobian) * self._units) @ flat
        downhill = -(flat @ slopes) * self._units
        terms = np.abs(start.gradient[0]) + np.abs(multipliers) @ np.abs(jacobian)
        terms += np.abs(hessian) @ np.abs(self._problem.start[0])
        hiding = np.abs(self._local.hessian[0]) @ np.abs(self._u)
        least, most = (10 * TOLERANCE * np.linalg.norm(sizes * self._units) for sizes in (terms, hiding))
        straight = abs(downhill @ hessian @ downhill) <= 10 * _RANK_TOLERANCE * self._scale * (slopes @ slopes)
        return bool(straight and least < np.linalg.norm(slopes) < most)

    def _curves_down(self, weak: Array) -> bool:
        """Kaplan's test: a feasible direction of negative curvature is an eigenvector on some face of the cone."""
        for count, rows in enumerate(_faces(weak)):
            face = self._face_of(rows)
            slopes = self._jacobian[weak] @ face.directions[:, face.curvatures < 0]
            if count == _MAX_FACES or ((slopes <= 1e-8).all(0) | (slopes >= -1e-8).all(0)).any():
                return True
        return False

    def _finds_lower(self, directions: Array, face: Face, firm: Array) -> bool:
        """Where second derivatives cannot tell, as for u³, look for a lower feasible point nearby."""
        mixtures = directions @ np.random.default_rng(0).normal(size=(directions.shape[1], 8))
        inward = directions @ (directions.T @ (self._u / self._units)[:, None])
        steps = np.concatenate([directions[:, :24], mixtures, inward], axis=1).T * self._units
        steps /= np.abs(steps).max(axis=1, keepdims=True) + 1e-300
        lower, higher = self._probe(steps, _PROBE_LENGTHS, face, firm)
        # A lower point that is only found far away belongs to another valley.
        if (lower.any(axis=1) & ~higher.any(axis=1)).any():
            return True
        level = ~(lower | higher).any(axis=1)
        if firm.any() or not level.any():
            return False
        # Where a function saturates, its slope is lost in rounding. Such a plateau ends in a drop, with no rise first.
        lower, higher = self._probe(steps, _PLATEAU_LENGTHS, face, firm)
        return bool((level & (lower & ~np.logical_or.accumulate(higher, axis=1)).any(axis=1)).any())

    def _probe(self, steps: Array, lengths: Sequence[float], face: Face, firm: Array) -> tuple[Array, Array]:
        """Where the objective is lower, and where higher, at feasible points, by sign, length and step."""
        points = (self._u + self._reach * np.outer([1, -1], lengths)[..., None, None] * steps).reshape(-1, len(self._u))
        problem, held = self._problem.take(np.zeros(len(points), int)), self._roles == FIRM
        for _ in range(8 if held.any() else 1):
            near = problem.expand(points, problem.no_multipliers())
            points = points - near.constraints[:, held] * self._row_units[firm] @ face.right_inverse.T * self._units
        margins = 1e-12 * self._reach * np.abs(self._local.jacobian[0]).sum(axis=1)
        feasible = (np.where(held, np.abs(near.constraints), near.constraints) <= margins).all(axis=1)
        objective = self._local.objective[0]
        noise = 1e-14 * abs(objective) + 1e-11 * self._forces.sum() * self._reach
        noise += 1e-9 * np.abs(near.objective[feasible] - objective).max(initial=0) + 1e-15 * self._reach**2
        lower, higher = feasible & (near.objective < objective - noise), feasible & (near.objective > objective + noise)
        return lower.reshape(2, len(lengths), -1), higher.reshape(2, len(lengths), -1)


def lacks_multipliers(gradient: Array, rows: Array) -> bool:
    """Whether unit rows balance the gradient only by all but cancelling each other, as they do near a cusp."""
    _, singular, directions = np.linalg.svd(rows, full_matrices=False)
    needed = np.abs(directions @ gradient)[(singular > 1e-15) & (singular < 1e-7)]
    return bool((needed > 1e-3 * np.linalg.norm(gradient)).any())


def _faces(weak: Array) -> Iterator[Array]:
    """The firm rows, with each subset of the weak ones."""
    (choices,) = weak.nonzero()
    subsets = (subset for count in range(len(choices) + 1) for subset in combinations(choices, count))
    return (~weak | np.isin(np.arange(len(weak)), subset) for subset in islice(subsets, _MAX_FACES + 1))


def _balance(hessian: Array, jacobian: Array) -> tuple[Array, Array, float]:
    """Units for the variables, the constraints and the objective that even out the KKT matrix: Ruiz (2001)."""
    hessian, jacobian = np.abs(hessian), np.abs(jacobian)
    units, row_units = np.ones(len(hessian)), 1 / _nonzero(jacobian.max(axis=1, initial=0))
    scale = float(hessian.max()) or 1.0
    for _ in range(8):
        rows = jacobian * np.outer(row_units, units)
        columns = np.maximum((hessian * units).max(axis=1) * units / scale, rows.max(axis=0, initial=0))
        units, row_units = units / np.sqrt(_nonzero(columns)), row_units / np.sqrt(_nonzero(rows.max(axis=1)))
    return units, row_units, scale


def _nonzero(sizes: Array) -> Array:
    return np.where(sizes > 0, sizes, 1.0)
