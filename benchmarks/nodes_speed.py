"""Times nodes beside their peers, forward and backward. The peers run on torch or NumPy: none serves TensorFlow."""

from contextlib import nullcontext
from functools import partial

from harness import header, options, race

chosen = options(__doc__, ["N1", "N2", "N3", "SOC", "nearby", "floor"])

import cvxpy as cp  # noqa: E402
import numpy as np  # noqa: E402
from nodes_cases import MinKL, planted_qps, step_of  # noqa: E402

import karush as ks  # noqa: E402
from karush import nodes, ops  # noqa: E402

random = np.random.default_rng(0)
torch_step = partial(step_of, "torch")


def compare(job, node, arrays, weights, peer_name, peer, exact, calls=1):
    """`exact` has the right value and, if known, the right gradient in the first input."""

    def accuracy(result):
        errors = (
            np.abs(ops.to_numpy(x) - right).max() / np.abs(right).max() for x, right in zip(result, exact, strict=False)
        )
        return ", ".join(f"{name} {error:.0e}" for name, error in zip(("value", "gradient"), errors, strict=False))

    for backend in chosen.backends:
        with ks.use_backend(backend):
            ours = step_of(backend, node, arrays, weights)
            race(f"{job}, {backend}", ours, peer_name, peer, calls=calls, accuracy=accuracy)


def moreau_step(arrays, weights, method):
    import moreau

    hessian, linear, matrix, limits = arrays
    samples, size = linear.shape
    pattern = np.arange(size + 1) * size, np.tile(np.arange(size), size)
    settings = moreau.Settings(batch_size=samples, enable_grad=True, device="cpu", solver=method)
    solver = moreau.CompiledSolver(size, size, *pattern, *pattern, moreau.Cones(num_nonneg_cones=size), settings)

    def step():
        solver.setup(hessian.reshape(samples, -1), matrix.reshape(samples, -1))
        value = solver.solve(linear, limits).x
        solver.backward(weights)
        return [value]

    return step


def n1(shapes=((128, 10), (128, 50), (128, 100))):
    for samples, size in shapes:
        arrays, u = planted_qps(random, samples, size)
        weights = random.normal(size=u.shape)
        peer = moreau_step(arrays, weights, "active_set")
        compare(
            f"N1 {samples} QPs, n = {size}", nodes.QP(), arrays, weights, "Moreau", peer, [u], calls=1 + 2000 // size**2
        )


def cvxpy_layer(problem, parameters, variable):
    from cvxpylayers.torch import CvxpyLayer

    layer = CvxpyLayer(problem, parameters, [variable])
    return lambda *inputs: layer(*inputs)[0]


def n2(shapes=((100, 5), (1000, 5))):
    for samples, size in shapes:
        p, u = cp.Parameter(size, nonneg=True), cp.Variable(size)
        layer = cvxpy_layer(cp.Problem(cp.Minimize(-p @ cp.log(u)), [cp.sum(u) == 1]), [p], u)
        x, weights = random.uniform(0.1, 10, (samples, size)), random.normal(size=(samples, size))
        value = x / x.sum(1, keepdims=True)
        exact = value, (weights - (weights * value).sum(1, keepdims=True)) / x.sum(1, keepdims=True)
        peer = torch_step(layer, [x], weights)
        compare(f"N2 KL, n = {size}, batch {samples}", MinKL(), [x], weights, "cvxpylayers", peer, exact, calls=3)


def n3():
    sparsemax(128, 100)
    transport(32, 100, (0.1, 0.02))


def sparsemax(samples, size):
    import entmax

    x, weights = random.normal(size=(2, samples, size))
    exact = [ops.to_numpy(each) for each in torch_step(entmax.sparsemax, [x], weights)()]
    x, weights = x.astype("float32"), weights.astype("float32")
    peer = torch_step(entmax.sparsemax, [x], weights)
    compare(f"N3 sparsemax, {samples} x {size}", nodes.Sparsemax(), [x], weights, "entmax", peer, exact, calls=50)


def transport(samples, size, regularizations):
    import ot

    def sinkhorn(cost, reg, tol=1e-9):
        # POT makes its first scaling on torch's default device.
        with nullcontext() if cost.is_cpu else cost.device:
            return ot.solve_batch(cost, reg, method="sinkhorn", grad="autodiff", tol=tol, max_iter=10_000).plan

    points = random.random((2, samples, size, 2))
    cost, weights = (
        np.square(points[0][:, :, None] - points[1][:, None]).sum(-1),
        random.normal(size=(samples, size, size)),
    )
    for reg in regularizations:
        exact = [
            ops.to_numpy(x) for x in torch_step(lambda cost, reg=reg: sinkhorn(cost, reg, 1e-14), [cost], weights)()
        ]
        peer = torch_step(lambda cost, reg=reg: sinkhorn(cost, reg), [cost], weights)
        job = f"N3 transport, {samples} x {size} x {size}, regularization {reg}"
        compare(job, nodes.OptimalTransport(reg), [cost], weights, "POT", peer, exact)


def soc():
    """Robust regression in a ball. The exact answer is that of the same problem as a smooth node."""

    class Smooth(nodes.DeclarativeNode):
        input_ranks = (2, 1)

        def objective(self, matrix, target, u):
            return ops.vector_norm(ops.matmul(matrix, u) - target)

        def inequalities(self, matrix, target, u):
            return ops.sum(u * u) - 0.25

        def bounds(self, matrix, target):
            return 0.0, None

        def start(self, matrix, target):
            return ops.zeros_like(matrix[0])

    for size in (5, 30):
        matrix, target, u = cp.Parameter((2 * size, size)), cp.Parameter(2 * size), cp.Variable(size)
        problem = cp.Problem(cp.Minimize(cp.norm(matrix @ u - target)), [cp.norm(u) <= 0.5, u >= 0])
        arrays = [random.normal(size=(64, *parameter.shape)) for parameter in (matrix, target)]
        weights = random.normal(size=(64, size))
        exact = [ops.to_numpy(x) for x in torch_step(Smooth(), arrays, weights)()[:2]]
        peer = torch_step(cvxpy_layer(problem, [matrix, target], u), arrays, weights)
        node = nodes.Convex(problem, [matrix, target], [u])
        compare(f"Second-order cones, 64 of n = {size}", node, arrays, weights, "cvxpylayers", peer, exact)


def nearby():
    n1([(128, 7), (64, 10), (256, 10), (128, 15), (100, 35), (32, 130)])
    n2([(64, 5), (150, 3), (100, 10)])
    for shape in ((64, 100), (256, 60), (128, 300)):
        sparsemax(*shape)
    for shape in ((64, 50), (16, 150)):
        transport(*shape, [0.1])


def floor():
    """What the frameworks alone take: a call to the host that computes nothing, and a gradient of one product."""
    import entmax

    def nothing(*inputs):
        backend, like = ks.get_backend(), inputs[-1]
        (value,) = backend.host_call(lambda *x: [x[-1].copy()], inputs, [(like.shape, ops.dtype(like))])
        return backend.with_pullback(value, inputs, lambda *_: [2 * x for x in inputs], [])

    arrays, u = planted_qps(random, 128, 10)
    compare("The floor of N1, n = 10", nothing, arrays, u, "Moreau", moreau_step(arrays, u, "active_set"), [], 20)
    x = random.normal(size=(128, 100)).astype("float32")
    compare("The floor of sparsemax", nothing, [x], x, "entmax", torch_step(entmax.sparsemax, [x], x), [], 50)


header()
for job in chosen.jobs:
    {"N1": n1, "N2": n2, "N3": n3, "SOC": soc, "nearby": nearby, "floor": floor}[job]()
