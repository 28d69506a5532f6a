"""A first camera pose from point correspondences, by RANSAC around the three-point solver, for a batch.

Three points fix up to four poses, which are the roots of Grunert's quartic: Haralick and others, "Review and analysis
of solutions of the three point perspective pose estimation problem" (1994). The pose with the least objective wins.
It works for points in a plane too, and needs no guess.
"""

from collections.abc import Callable

import numpy as np
from scipy.spatial.transform import Rotation

from karush.core.arrays import Array

_MAX_POINTS = 128
"""A draw of this many tells a good pose from a bad one as well as all points would."""
_BLOCK_ENTRIES = 2**17
"""How many reprojections are held at a time."""


def best_pose(
    pixels: Array, points: Array, weights: Array, camera: Array, cost: Callable[[Array], Array], triples: int, seed: int
) -> Array:
    """Each sample's rotation vector and translation, or NaN if no triple gives a pose.

    The shapes are (samples, n, 2), (samples, n, 3), (samples, n) and (samples, 3, 3). `cost` maps a squared
    reprojection error to its part in the objective.
    """
    samples, count, _ = points.shape
    random = np.random.default_rng(seed)
    if count > _MAX_POINTS:
        subset = np.argpartition(random.exponential(size=count) / weights, _MAX_POINTS, axis=1)[:, :_MAX_POINTS]
        pixels, points, weights = (x[np.arange(samples)[:, None], subset] for x in (pixels, points, weights))
        count = _MAX_POINTS
    # Sorting by these keys draws without replacement, in proportion to the weights, and alike anywhere in a batch.
    keys = random.exponential(size=(triples, count))
    block = max(_BLOCK_ENTRIES // (4 * triples * count), 1)
    poses = np.full((samples, 6), np.nan)
    for first in range(0, samples, block):
        rows = slice(first, first + block)
        chosen = np.argpartition(keys / weights[rows, None], 2, axis=2)[..., :3]
        sample = np.arange(len(chosen))[:, None, None]
        rays = _rays(pixels[rows], camera[rows])
        rotations, translations = _poses_of_triples(rays[sample, chosen], points[rows][sample, chosen])
        squares = _squared_errors(pixels[rows], points[rows], camera[rows], rotations, translations)
        objectives = np.nan_to_num(np.vecdot(cost(squares), weights[rows, None]), nan=np.inf, posinf=np.inf)
        (found,) = np.nonzero(np.isfinite(objectives).any(axis=1))
        if len(found):
            best = objectives[found].argmin(axis=1)
            poses[first + found, :3] = Rotation.from_matrix(rotations[found, best]).as_rotvec()
            poses[first + found, 3:] = translations[found, best]
    return poses


def _rays(pixels: Array, camera: Array) -> Array:
    """The direction of each pixel from the camera, of unit length."""
    # The adjugate is the inverse up to a factor, and needs no test for a singular matrix.
    adjugate = np.cross(np.roll(camera, -1, axis=1), np.roll(camera, -2, axis=1))
    determinant = np.vecdot(camera[:, 0], adjugate[:, 0])[:, None, None]
    return _unit((pixels @ adjugate[:, :2] + adjugate[:, 2:]) / determinant)


def _poses_of_triples(rays: Array, points: Array) -> tuple[Array, Array]:
    """From triples (samples, triples, 3, 3) to four rotations and translations for each, of which some are NaN."""
    in_camera = _depths(rays, points)[..., None] * rays[:, :, None]
    in_world = points[:, :, None]
    rotations = _frames(in_camera).mT @ _frames(in_world)
    translations = in_camera[..., 0, :] - np.vecdot(rotations, in_world[..., :1, :])
    return rotations.reshape(len(rays), -1, 3, 3), translations.reshape(len(rays), -1, 3)


def _depths(rays: Array, points: Array) -> Array:
    """The distances (s, u s, v s) of the three points along their rays, for each of the four roots v.

    The law of cosines holds for each side of the triangle. Two of those laws give u = numerator(v) / denominator(v),
    and the third is then a quartic in v. A polynomial is its coefficients on the last axis, from the constant up.
    """
    sides = np.roll(points, -1, axis=-2) - np.roll(points, -2, axis=-2)
    a2, b2, c2 = np.split(np.vecdot(sides, sides), 3, axis=-1)
    cos_a, cos_b, cos_c = np.split(np.vecdot(np.roll(rays, -1, axis=-2), np.roll(rays, -2, axis=-2)), 3, axis=-1)
    one = np.ones_like(a2)
    law_of_b = np.concatenate([one, -2 * cos_b, one], axis=-1)
    numerator = (a2 - c2) / b2 * law_of_b + [1, 0, -1]
    denominator = 2 * np.concatenate([cos_c, -cos_a, 0 * one], axis=-1)
    remainder = [1, 0, 0] - c2 / b2 * law_of_b
    quartic = _product(numerator, numerator - 2 * cos_c * denominator)
    quartic += _product(remainder, _product(denominator, denominator)[..., :3])

    companion = np.zeros((*quartic.shape[:-1], 4, 4))
    companion[..., 1:, :3] = np.eye(3)
    companion[..., 3] = np.nan_to_num(-quartic[..., :4] / quartic[..., 4:], posinf=0, neginf=0)
    # Noise can turn two close real roots into a complex pair, whose real part is still a good start.
    v = np.linalg.eigvals(companion).real
    u = _evaluate(numerator, v) / _evaluate(denominator, v)
    first = np.sqrt(b2 / _evaluate(law_of_b, v))
    return np.where(((u > 0) & (v > 0))[..., None], np.stack([first, u * first, v * first], axis=-1), np.nan)


def _product(first: Array, second: Array) -> Array:
    """The product of two quadratics."""
    result = np.zeros((*first.shape[:-1], 5))
    for power in range(3):
        result[..., power : power + 3] += first[..., power, None] * second
    return result


def _evaluate(quadratic: Array, v: Array) -> Array:
    values: Array = quadratic[..., :1] + v * (quadratic[..., 1:2] + v * quadratic[..., 2:])
    return values


def _frames(triangles: Array) -> Array:
    """Orthonormal axes that are fixed to each triangle, as rows."""
    along = _unit(triangles[..., 1, :] - triangles[..., 0, :])
    normal = _unit(np.cross(along, triangles[..., 2, :] - triangles[..., 0, :]))
    return np.stack([along, np.cross(normal, along), normal], axis=-2)


def _squared_errors(pixels: Array, points: Array, camera: Array, rotations: Array, translations: Array) -> Array:
    """The error of each point under each pose. One behind the camera is as far off as the whole image is wide."""
    samples, poses, _ = translations.shape
    matrices = (camera[:, None] @ rotations).reshape(samples, 3 * poses, 3)
    images = (matrices @ points.mT).reshape(samples, poses, 3, -1) + (translations @ camera.mT)[..., None]
    depths = images[:, :, 2]
    squares = np.square(images[:, :, 0] / depths - pixels[:, None, :, 0])
    squares += np.square(images[:, :, 1] / depths - pixels[:, None, :, 1])
    extent = np.square(np.ptp(pixels, axis=1)).sum(axis=1)[:, None, None]
    errors: Array = np.where(depths <= 0, extent, squares)
    return errors


def _unit(vectors: Array) -> Array:
    units: Array = vectors / np.sqrt(np.vecdot(vectors, vectors))[..., None]
    return units
