"""Stand-ins for three layers of ddn, which is not on PyPI. They are written from the papers, in plain torch.

Gould, Hartley and Campbell, "Deep declarative networks" (2019), solve by any method, most often torch's L-BFGS on the
whole batch, and differentiate by the Hessian at the answer. Gould and others, "Exploiting problem structure in deep
declarative networks" (2022), write that derivative out for robust pooling. Like the originals, these check nothing.
"""

import torch

LBFGS_OPTIONS = {"max_iter": 100, "tolerance_grad": 1e-6, "tolerance_change": 1e-9, "line_search_fn": "strong_wolfe"}


def _minimize(objective, start):
    """`objective` gives a number for each sample."""
    u = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([u], **LBFGS_OPTIONS)

    def evaluate():
        optimizer.zero_grad()
        loss = objective(u).sum()
        loss.backward()
        return loss

    optimizer.step(evaluate)
    return u.detach()


def _reprojection_error(pose, pixels, points):
    """By Rodrigues' formula, for a camera with the identity as its intrinsics."""
    angle = pose[:, None, :3].norm(dim=2, keepdim=True)
    axis = pose[:, None, :3] / angle
    along_axis = axis * (points @ axis.mT)
    across = torch.linalg.cross(axis.expand_as(points), points)
    seen = along_axis + angle.cos() * (points - along_axis) + angle.sin() * across + pose[:, None, 3:]
    return (seen[..., :2] / seen[..., 2:] - pixels).square().sum((1, 2))


def _linear_pose(pixels, points):
    """The direct linear transform, in place of OpenCV's RANSAC. It is cheaper, and serves if no match is wrong."""
    lifted = torch.nn.functional.pad(points, (0, 1), value=1.0)
    zeros = torch.zeros_like(lifted)
    of_x = torch.cat([lifted, zeros, -pixels[..., :1] * lifted], 2)
    of_y = torch.cat([zeros, lifted, -pixels[..., 1:] * lifted], 2)
    rows = torch.cat([of_x, of_y], 1).double()
    camera = torch.linalg.eigh(rows.mT @ rows).eigenvectors[..., 0].reshape(-1, 3, 4)
    camera = camera * camera[:, 2:, 3:].sign()
    left, sizes, right = torch.linalg.svd(camera[..., :3])
    rotation = left @ right
    sines = (rotation - rotation.mT)[:, [2, 0, 1], [1, 2, 0]] / 2
    sine = sines.norm(dim=1, keepdim=True)
    angle = torch.atan2(sine, (rotation.diagonal(0, 1, 2).sum(1, keepdim=True) - 1) / 2)
    return torch.cat([angle * sines / sine, camera[..., 3] / sizes.mean(1, keepdim=True)], 1).to(pixels.dtype)


class PnP(torch.autograd.Function):
    @staticmethod
    def forward(context, pixels, points):
        pose = _minimize(lambda pose: _reprojection_error(pose, pixels, points), _linear_pose(pixels, points))
        context.save_for_backward(pose, pixels, points)
        return pose

    @staticmethod
    def backward(context, cotangent):
        pose, *inputs = (x.detach().requires_grad_() for x in context.saved_tensors)
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(_reprojection_error(pose, *inputs).sum(), pose, create_graph=True)
            rows = [torch.autograd.grad(column.sum(), pose, retain_graph=True)[0] for column in gradient.T]
        return torch.autograd.grad(gradient, inputs, -torch.linalg.solve(torch.stack(rows, 1), cotangent))


def _pseudo_huber(squares):
    """The penalty of a distance with this square, its weight, and twice the weight's derivative in the square."""
    root = (1 + squares).sqrt()
    return root - 1, 1 / root, -1 / root**3


def _welsch(squares):
    weight = (-squares / 2).exp()
    return 1 - weight, weight, -weight


PENALTIES = {"pseudo_huber": _pseudo_huber, "welsch": _welsch}


class RobustVectorPool(torch.autograd.Function):
    @staticmethod
    def forward(context, x, penalty):
        def objective(u):
            return PENALTIES[penalty]((u[:, None] - x).square().sum(2))[0].sum(1)

        u = _minimize(objective, x.mean(1))
        if penalty == "welsch":  # It is not convex, so the median is a second start.
            other = _minimize(objective, x.median(1).values)
            u = torch.where((objective(other) < objective(u))[:, None], other, u)
        context.save_for_backward(x, u)
        context.penalty = penalty
        return u

    @staticmethod
    def backward(context, cotangent):
        x, u = context.saved_tensors
        offsets = u[:, None] - x
        _, weights, radial_weights = PENALTIES[context.penalty](offsets.square().sum(2, keepdim=True))
        weighted = radial_weights * offsets
        hessian = weights.sum(1, keepdim=True) * torch.eye(u.shape[1], device=u.device) + offsets.mT @ weighted
        z = torch.cholesky_solve(cotangent[..., None], torch.linalg.cholesky(hessian))
        return weights * z.mT + (offsets @ z) * weighted, None


class TopEigenvector(torch.autograd.Function):
    """A full decomposition, whose basis then applies the pseudo-inverse of λ I - A."""

    @staticmethod
    def forward(context, matrices):
        values, basis = torch.linalg.eigh((matrices + matrices.mT) / 2)
        top = basis[..., -1:]
        top = top * top.gather(1, top.abs().argmax(1, keepdim=True)).sign()
        context.save_for_backward(values, basis, top)
        return top

    @staticmethod
    def backward(context, cotangent):
        values, basis, top = context.saved_tensors
        others = basis[..., :-1]
        w = others @ (others.mT @ cotangent / (values[:, -1:] - values[:, :-1])[..., None])
        return (w @ top.mT + top @ w.mT) / 2
