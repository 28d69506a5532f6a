"""Times nodes beside their peers, forward and backward. The peers run on torch or NumPy: none serves TensorFlow."""

from harness import header, options, race

chosen = options(__doc__, ["N1", "N2", "N3", "SOC"])

import cvxpy as cp  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402

import karush as ks  # noqa: E402
from karush import nodes, ops  # noqa: E402

random = np.random.default_rng(0)


def torch_step(function, arrays, weights):
    inputs, weights = [torch.tensor(x, requires_grad=True) for x in arrays], torch.tensor(weights)

    def step():
        value = function(*inputs)
        return value.detach(), *torch.autograd.grad(value, inputs, weights)

    return step


def tensorflow_step(function, arrays, weights):
    import tensorflow as tf

    inputs, weights = [tf.constant(x) for x in arrays], tf.constant(weights)

    @tf.function
    def step(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            value = function(*inputs)
        return value, *tape.gradient(value, inputs, weights)

    return lambda: step(*inputs)


def compare(job, node, arrays, weights, peer_name, peer, exact, calls=1):
    """`exact` has the right value and, if known, the right gradient in the first input."""

    def accuracy(result):
        errors = (
            np.abs(np.asarray(x) - right).max() / np.abs(right).max() for x, right in zip(result, exact, strict=False)
        )
        return ", ".join(f"{name} {error:.0e}" for name, error in zip(("value", "gradient"), errors, strict=False))

    for backend in chosen.backends:
        with ks.use_backend(backend):
            ours = (torch_step if backend == "torch" else tensorflow_step)(node, arrays, weights)
            race(f"{job}, {backend}", ours, peer_name, peer, calls=calls, accuracy=accuracy)


def planted_qps(samples, size):
    factors, matrix = random.normal(size=(2, samples, size, size))
    hessian = factors @ factors.mT / size + 0.1 * np.eye(size)
    u, active = random.normal(size=(samples, size)), random.random((samples, size)) < 0.4
    multipliers, slacks = random.uniform(0.1, 1, (2, samples, size)) * [active, ~active]
    linear = -np.matvec(hessian, u) - np.vecmat(multipliers, matrix)
    return [hessian, linear, matrix, np.matvec(matrix, u) + slacks], u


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


def n1():
    for size in (10, 50, 100):
        arrays, u = planted_qps(128, size)
        weights = random.normal(size=u.shape)
        peer = moreau_step(arrays, weights, "active_set")
        compare(f"N1 128 QPs, n = {size}", nodes.QP(), arrays, weights, "Moreau", peer, [u], calls=1 + 200 // size**2)


class MinKL(nodes.DeclarativeNode):
    def objective(self, x, u):
        return -ops.sum(x * ops.log(u))

    def equalities(self, x, u):
        return ops.sum(u) - 1

    def start(self, x):
        return ops.ones_like(x) / x.shape[0]


def cvxpy_layer(problem, parameters, variable):
    from cvxpylayers.torch import CvxpyLayer

    layer = CvxpyLayer(problem, parameters, [variable])
    return lambda *inputs: layer(*inputs)[0]


def n2():
    p, u = cp.Parameter(5, nonneg=True), cp.Variable(5)
    layer = cvxpy_layer(cp.Problem(cp.Minimize(-p @ cp.log(u)), [cp.sum(u) == 1]), [p], u)
    for samples in (100, 1000):
        x, weights = random.uniform(0.1, 10, (samples, 5)), random.normal(size=(samples, 5))
        value = x / x.sum(1, keepdims=True)
        exact = value, (weights - (weights * value).sum(1, keepdims=True)) / x.sum(1, keepdims=True)
        compare(f"N2 KL, batch {samples}", MinKL(), [x], weights, "cvxpylayers", torch_step(layer, [x], weights), exact)


def n3():
    import entmax
    import ot

    x, weights = random.normal(size=(2, 128, 100))
    exact = [each.numpy() for each in torch_step(entmax.sparsemax, [x], weights)()]
    x, weights = x.astype("float32"), weights.astype("float32")
    peer = torch_step(entmax.sparsemax, [x], weights)
    compare("N3 sparsemax", nodes.Sparsemax(), [x], weights, "entmax", peer, exact, calls=50)

    def sinkhorn(cost, reg, tol=1e-9):
        return ot.solve_batch(cost, reg, method="sinkhorn", grad="autodiff", tol=tol, max_iter=10_000).plan

    points = random.random((2, 32, 100, 2))
    cost, weights = np.square(points[0][:, :, None] - points[1][:, None]).sum(-1), random.normal(size=(32, 100, 100))
    for reg in (0.1, 0.02):
        exact = [x.numpy() for x in torch_step(lambda cost, reg=reg: sinkhorn(cost, reg, 1e-14), [cost], weights)()]
        peer = torch_step(lambda cost, reg=reg: sinkhorn(cost, reg), [cost], weights)
        compare(f"N3 transport, regularization {reg}", nodes.OptimalTransport(reg), [cost], weights, "POT", peer, exact)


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
        exact = [x.numpy() for x in torch_step(Smooth(), arrays, weights)()[:2]]
        peer = torch_step(cvxpy_layer(problem, [matrix, target], u), arrays, weights)
        node = nodes.Convex(problem, [matrix, target], [u])
        compare(f"Second-order cones, 64 of n = {size}", node, arrays, weights, "cvxpylayers", peer, exact)


header()
for job in chosen.jobs:
    {"N1": n1, "N2": n2, "N3": n3, "SOC": soc}[job]()
