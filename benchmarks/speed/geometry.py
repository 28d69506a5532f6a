"""Camera poses, pooled vectors and top eigenvectors beside stand-ins for ddn, forward and backward, in float32.

The accuracy is the largest relative error of the gradient in the first input. The reference is the stand-in, run in
float64 to a far tighter tolerance.
"""

from functools import partial
from unittest import mock

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.harness import race, warm_up
from benchmarks.peers import geometry as stand_ins
from benchmarks.problems.nodes import training_step
from karush import nodes, ops

PEER = "Stand-in for ddn"
TRACING_CALLS = 10
"""`PnP` traces its derivatives within this many steps, which a training loop does not notice."""
TIGHT = {"max_iter": 500, "tolerance_grad": 1e-10, "tolerance_change": 1e-15}


def scenes(random, samples, count):
    """Points in a unit box, six units from the camera, with the noise of a pixel in an image 800 wide."""
    axes = random.normal(size=(samples, 3))
    angles = random.uniform(0.1, 2.5, (samples, 1))
    turns = Rotation.from_rotvec(angles * axes / np.linalg.norm(axes, axis=1, keepdims=True))
    points = random.uniform(-1, 1, (samples, count, 3))
    seen = points @ turns.as_matrix().mT + random.normal(0, 0.5, (samples, 1, 3)) + [0, 0, 6]
    return [seen[..., :2] / seen[..., 2:] + random.normal(0, 1 / 800, (samples, count, 2)), points]


def clouds(random, samples, count, size):
    """Vectors about one unit from their centre, of which a fifth are ten times as far."""
    spread = np.where(random.random((samples, count, 1)) < 0.2, 10, 1) / np.sqrt(size)
    return [random.normal(size=(samples, 1, size)) + spread * random.normal(size=(samples, count, size))]


def covariances(random, samples, size):
    """Of features whose variances fall as 1, 1/2, 1/3 and so on, along random axes."""
    features = random.normal(size=(samples, 2 * size, size)) / np.sqrt(np.arange(1, size + 1))
    features = features @ np.linalg.qr(random.normal(size=(size, size))).Q
    return [features.mT @ features / (2 * size)]


def vision_layers(run):
    for samples, count, tuned in ((8, 20, True), (32, 1000, True), (64, 100, False)):
        draw = partial(scenes, samples=samples, count=count)
        yield _compare(run, f"PnP, {samples} of {count:,} points", nodes.PnP(), stand_ins.PnP.apply, draw, tuned)
    for penalty, samples, count, size, tuned in (
        ("pseudo_huber", 8, 49, 16, True),
        ("pseudo_huber", 32, 1024, 128, True),
        ("welsch", 32, 1024, 128, True),
        ("welsch", 16, 196, 512, True),
        ("welsch", 24, 400, 64, False),
    ):
        case = f"Pooling by `{penalty}`, {samples} of {count:,} vectors of {size}"
        draw = partial(clouds, samples=samples, count=count, size=size)

        def pool(x, penalty=penalty):
            return stand_ins.RobustVectorPool.apply(x, penalty)

        yield _compare(run, case, nodes.RobustVectorPool(penalty), pool, draw, tuned)
    for samples, size, tuned in ((256, 4, True), (32, 32, True), (8, 256, True), (16, 100, False)):
        case = f"Top eigenvector, {samples} of side {size}"
        draw = partial(covariances, samples=samples, size=size)
        yield _compare(run, case, nodes.Eigenvectors(1), stand_ins.TopEigenvector.apply, draw, tuned, calls=5)


def _compare(run, case, node, peer, draw, tuned, calls=1):
    random = np.random.default_rng(0)
    arrays = [x.astype("float32") for x in draw(random)]
    weights = random.normal(size=node(*arrays).shape).astype("float32")
    with mock.patch.dict(stand_ins.LBFGS_OPTIONS, TIGHT):
        exact_step = training_step("torch", peer, [[x.astype(float) for x in arrays]], weights.astype(float))
        exact = ops.to_numpy(exact_step()[1])

    def describe_error(result):
        return f"{np.abs(ops.to_numpy(result[1]) - exact).max() / np.abs(exact).max():.0e}"

    ours = training_step(run.backend, node, [arrays], weights, run.device)
    theirs = training_step("torch", peer, [arrays], weights, run.device)
    for _ in range(TRACING_CALLS):
        warm_up(ours)
    return race(case, ours, PEER, theirs, rounds=5, calls=calls, accuracy=describe_error, tuned=tuned)
