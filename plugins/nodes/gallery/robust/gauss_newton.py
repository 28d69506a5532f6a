"""Improves camera poses by Gauss-Newton steps on the reweighted reprojection errors, for a batch.

Such a step costs a fraction of one with second derivatives by autodiff, so the node's own solver is left with only the
last digits. A step turns the camera by a small rotation vector, and moves it.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from karush.core.arrays import Array
from karush.plugins.nodes.gallery.robust.penalties import Penalty
from karush.plugins.nodes.kkt.tolerances import TINY

_MAX_STEPS = 8
_SETTLED = 1e-11
"""The steps end when none lowers its objective by this share."""
_DAMPING = 1e-12


class Scenes(NamedTuple):
    """The inputs of `PnP`, with a row for each sample, and with the points on the last axis."""

    pixels: Array
    points: Array
    weights: Array
    camera: Array


def improve_poses(poses: Array, scenes: Scenes, penalty: Penalty, scale: float) -> Array:
    """Each pose after the steps that lowered its objective. One that is not finite stays as it is."""
    is_finite = np.isfinite(poses).all(axis=1, keepdims=True)
    best = np.where(is_finite, poses, 0)
    trial = best
    lowest = np.full(len(poses), np.inf)
    for _ in range(_MAX_STEPS):
        rotations = Rotation.from_rotvec(trial[:, :3])
        objectives, steps = _find_steps(rotations.as_matrix(), trial[:, 3:], scenes, penalty, scale)
        best = np.where((objectives < lowest)[:, None], trial, best)
        if not (objectives < lowest * (1 - _SETTLED)).any():
            break
        lowest = np.fmin(objectives, lowest)
        turned = Rotation.from_rotvec(steps[:, :3]) * rotations
        trial = np.concatenate([turned.as_rotvec(), trial[:, 3:] + steps[:, 3:]], axis=1)
    return np.where(is_finite, best, poses)


def _find_steps(
    rotations: Array, translations: Array, scenes: Scenes, penalty: Penalty, scale: float
) -> tuple[Array, Array]:
    """The objective at each pose, and the step from there."""
    camera = scenes.camera
    turned = rotations @ scenes.points
    images = camera @ (turned + translations[..., None])
    # A point of no weight may be padding, with a depth of zero.
    depths = np.where(scenes.weights > 0, images[:, 2], 1)[:, None]
    projected = images[:, :2] / depths
    errors = projected - scenes.pixels
    squares = (errors[:, 0] ** 2 + errors[:, 1] ** 2) / scale**2
    objectives = np.vecdot(penalty.value(squares), scenes.weights)

    # For each sample, a row for each entry of the step and then one for the errors, by coordinate and point.
    roots = np.sqrt(scenes.weights * penalty.weight(squares))[:, None]
    rows = np.empty((len(camera), 7, *errors.shape[1:]))
    in_translation = rows[:, 3:6]
    in_translation[:] = camera.mT[:, :, :2, None] - camera[:, 2, :, None, None] * projected[:, None]
    in_translation *= (roots / depths)[:, None]
    for axis, (first, second) in enumerate([(1, 2), (2, 0), (0, 1)]):
        rows[:, axis] = turned[:, first, None] * in_translation[:, second]
        rows[:, axis] -= turned[:, second, None] * in_translation[:, first]
    rows[:, 6] = roots * errors
    rows = rows.reshape(len(rows), 7, -1)
    products = rows @ rows.mT
    products[~np.isfinite(products.sum(axis=(1, 2)))] = 0
    normal = products[:, :6, :6]
    normal += np.eye(6) * (_DAMPING * normal + TINY)
    return objectives, np.nan_to_num(-np.linalg.solve(normal, products[:, :6, 6:])[..., 0], posinf=0, neginf=0)
