"""Perspective-n-point: the camera pose that best explains where known points appear in an image.

It is robust least squares on the reprojection errors, from a start that RANSAC finds. As a layer: Campbell, Liu and
Gould, "Solving the blind perspective-n-point problem end-to-end with robust differentiable geometric optimization".
"""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_count
from karush.core.node_solver import NodeSolver
from karush.plugins.nodes.gallery.robust.gauss_newton import Scenes, improve_poses
from karush.plugins.nodes.gallery.robust.least_squares import RobustLeastSquares
from karush.plugins.nodes.gallery.robust.p3p import best_pose
from karush.plugins.nodes.gallery.robust.penalties import penalty_named
from karush.toolkit.nodes import NodeBatch, NodeInputs, Plan, as_array

_FEWEST_POINTS = 4
"""Three leave up to four poses."""
_TRIPLES_WITHOUT_OUTLIERS = 16
_TRIPLES_WITH_OUTLIERS = 64
"""With half of many matches wrong, these miss every clean triple once in 5,000."""
_MAX_TRIPLES = 10_000
_LEFT_TO_THE_SOLVER = 1e-10
"""An error that the start is given. A variable that never moves is probed for a kink, which takes two evaluations."""
_NEARLY_ZERO = 1e-3
"""A camera's last row may be this far from (0, 0, 1), as it is in a test by finite differences."""
_SMALL_SQUARED_ANGLE = 1e-4
"""Below this, three terms of Taylor's series are exact to rounding, and have the derivatives that 0 / 0 lacks."""
_CROSS_PRODUCT = np.cross(np.eye(3)[:, None], np.eye(3)).reshape(3, 9)
"""A vector r times this is the matrix C with p @ C = cross(r, p)."""


class PnP(RobustLeastSquares):
    """The pose (r, t) that minimises the sum of weights[i] * penalty(|project(R points[i] + t) - pixels[i]| / scale).

    Call it as `PnP()(pixels, points, weights=, camera=)`, with the shapes (n, 2), (n, 3), (n,) and (3, 3) after any
    batch axes, and n >= 4. `camera` is the matrix of intrinsics, and defaults to the identity. The answer (6,) holds
    the rotation vector r of R (its axis times its angle) and then t, which take the world's axes to the camera's, as in
    OpenCV. `start=` gives a pose to refine, in place of the search.

    Args:
        penalty: As for `RobustPool`. Choose "welsch" or "truncated_quadratic" if some matches are wrong.
        scale: The reprojection error, in pixels, beyond which a point counts as an outlier.
        triples: How many triples of points RANSAC tries. The default is 64, or 16 with the quadratic penalty.
        solver: A node solver or its name. The default retries failed samples with others.
        seed: The seed of the triples.
        on_failure: "raise" or "mask".

    Example:
        >>> import numpy as np
        >>> from karush import nodes
        >>> points = np.array([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 1], [-1, 0, 1]])
        >>> seen = points + [0.5, -0.25, 4.0]
        >>> nodes.PnP()(seen[:, :2] / seen[:, 2:], points)[3:].round(6)
        array([ 0.5 , -0.25,  4.  ])
    """

    def __init__(
        self,
        penalty: str = "quadratic",
        scale: float = 1.0,
        *,
        triples: int | None = None,
        solver: str | NodeSolver | None = None,
        seed: int = 0,
        on_failure: str = "raise",
    ) -> None:
        super().__init__(penalty, scale, solver=solver, seed=seed, on_failure=on_failure)
        if triples is None:
            triples = _TRIPLES_WITHOUT_OUTLIERS if penalty == "quadratic" else _TRIPLES_WITH_OUTLIERS
        check_count("triples", triples, most=_MAX_TRIPLES)
        self.triples = triples

    def arguments(  # type: ignore[override]
        self, pixels: Tensor, points: Tensor, weights: Tensor = None, camera: Tensor = None, *, start: Tensor = None
    ) -> tuple[NodeInputs, dict[str, Any]]:
        # The defaults are integers, so that they have no say in the dtype of the answer.
        if weights is None:
            weights = np.ones(tuple(as_array("points", points).shape)[-2:-1] or 1, int)
        if camera is None:
            camera = np.eye(3, dtype=int)
        inputs = {"pixels": (pixels, 2), "points": (points, 2), "weights": (weights, 1), "camera": (camera, 2)}
        return inputs, {"warm_start": start}

    def plan(self, batch: NodeBatch, warm_start: Tensor = None) -> Plan:
        count = batch.sample_shapes[0][0]
        if batch.sample_shapes != [(count, 2), (count, 3), (count,), (3, 3)] or count < _FEWEST_POINTS:
            raise InputError(
                "pixels, points, weights and camera need the shapes (n, 2), (n, 3), (n,) and (3, 3), with n of at "
                f"least {_FEWEST_POINTS}, but have {batch.sample_shapes}."
            )
        if warm_start is None:
            (poses,) = batch.backend.host_call(self._search_for_start, batch.inputs, [((batch.samples, 6), "float64")])
            warm_start = ops.reshape(poses, (*batch.shape, 6))
        plan = super().plan(batch, warm_start)
        camera_position = len(batch.inputs)  # The captured values come first.

        def search(*arrays: Array) -> Sequence[Array]:
            _refuse_transposed(arrays[camera_position])
            return plan.search(*arrays)

        return attrs.evolve(plan, search=search)

    def start(self, pixels: Tensor, *_: Tensor) -> Tensor:
        """The structure of a pose. RANSAC or the caller gives its values."""
        return np.eye(6)[5]

    def errors(self, pixels: Tensor, points: Tensor, weights: Tensor, camera: Tensor, pose: Tensor) -> Tensor:
        """The reprojection errors."""
        # Joining the 3 by 3 matrices first leaves one product with all the points. They go on the last axis, along
        # which a framework's loops are fastest.
        projection = ops.matmul(camera, ops.matrix_transpose(_transposed_rotation(pose[:3])))
        images = ops.matmul(projection, ops.matrix_transpose(points)) + ops.matmul(camera, pose[3:, None])
        planar, depths = ops.split(images, [2, 1], 0)
        # A point of no weight may be padding, with a depth of zero.
        inverse_depths = 1 / ops.where(weights > 0, depths, 1.0)
        return ops.matrix_transpose(planar * inverse_depths - ops.matrix_transpose(pixels))

    def weights(self, pixels: Tensor, points: Tensor, weights: Tensor, camera: Tensor) -> Tensor:
        """The input of that name."""
        return weights

    def _search_for_start(self, *inputs: Array) -> list[Array]:
        samples = max(map(len, inputs)) if all(map(len, inputs)) else 0
        pixels, points, weights, camera = (np.broadcast_to(x, (samples, *x.shape[1:])).astype(float) for x in inputs)
        if (weights < 0).any():
            sample = np.argwhere(weights < 0)[0, 0]
            raise InputError(f"weights must not be negative, but sample {sample} has one that is.")
        penalty = penalty_named(self.penalty)

        def cost(squares: Array) -> Array:
            costs: Array = penalty.value(squares / self.scale**2)
            return costs

        with np.errstate(all="ignore"):
            poses = best_pose(pixels, points, weights, camera, cost, self.triples, self.seed)
            if not samples:
                return [poses]
            scenes = Scenes(np.ascontiguousarray(pixels.mT), np.ascontiguousarray(points.mT), weights, camera)
            return [improve_poses(poses, scenes, penalty, self.scale) * (1 + _LEFT_TO_THE_SOLVER)]


def _refuse_transposed(cameras: Array) -> None:
    """Another last row may be meant, as when the whole matrix is learnt."""
    if not cameras[:, 2, :2].any():
        return
    has_centre_in_last_row = np.abs(cameras[:, 2, :2]).max(axis=1) > _NEARLY_ZERO * np.abs(cameras[:, 2, 2])
    is_transposed = has_centre_in_last_row & ~cameras[:, :2, 2].any(axis=1)
    if is_transposed.any():
        last_row = cameras[is_transposed.argmax(), 2].tolist()
        raise InputError(f"camera is transposed: its last row must be (0, 0, 1), but is {last_row}.")


def _transposed_rotation(vector: Tensor) -> Tensor:
    """Rodrigues' formula: I + C sin(a) / a + C² (1 - cos(a)) / a², where a is the angle."""
    cross = ops.reshape(ops.matmul(vector, _CROSS_PRODUCT), (3, 3))
    square = ops.sum(vector * vector)
    is_small = square < _SMALL_SQUARED_ANGLE
    half_angle = ops.sqrt(ops.where(is_small, 1.0, square)) / 2
    # In terms of the half angle h, the two factors are sinc(h) cos(h) and sinc(h)² / 2, in which nothing cancels.
    sinc = ops.where(is_small, 1 - square / 24 + square * square / 1920, ops.sin(half_angle) / half_angle)
    cos = ops.where(is_small, 1 - square / 8 + square * square / 384, ops.cos(half_angle))
    return ops.eye(3, vector) + sinc * cos * cross + sinc * sinc / 2 * ops.matmul(cross, cross)
