"""The spline's formula, its compiled kernel, and the routes that torch takes between them."""

import numpy as np
import pytest
import torch

import karush as ks
from karush import flows, ops
from karush.plugins.flows import spline, spline_kernel


def case(spread=3.0, dtype="float64", rows=300, bins=6):
    random = np.random.default_rng(0)
    shapes = (2, rows), (2 * (3 * bins - 1), rows)
    return random.normal(0, 3, shapes[0]).astype(dtype), random.normal(0, spread, shapes[1]).astype(dtype)


def total(columns, *conditioner, inverse=False):
    moved, log_det = spline.spline(columns, *conditioner, inverse=inverse)
    return ops.sum(ops.sin(moved), 0) + log_det


def gradients(backend, arrays, inverse=False):
    tensors = [backend.tensor(each) for each in arrays]
    if backend.name == "torch":  # Plain autograd is the route that reaches the kernel.
        return torch.autograd.grad(total(*(each.requires_grad_() for each in tensors), inverse=inverse).sum(), tensors)
    return backend.vjp(lambda *each: total(*each, inverse=inverse), tensors, ops.ones_like(tensors[0][0]))


def test_one_bin_by_hand():
    # Two equal bins, with the slope d at the middle knot. Halfway along the second, the rise is (1 + d) / (3 + d).
    slope = spline.positive(1.0)
    moved, _ = spline.formula(np.array([[2.0]]), np.array([[0.0], [0], [0], [0], [1]]), inverse=False)
    assert moved[0, 0] == pytest.approx(4 * (1 + slope) / (3 + slope))


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("bins", [2, 6])
def test_the_kernel_equals_the_formula_on_every_backend(backend, inverse, bins):
    arrays = case(bins=bins)
    compiled = (spline_kernel.inverse if inverse else spline_kernel.forward)(arrays, False)[0]
    for ours, expected in zip(spline.formula(*map(backend.tensor, arrays), inverse=inverse), compiled, strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-10)


@pytest.mark.parametrize("inverse", [False, True])
def test_gradients_agree_across_backends(inverse):
    results = [gradients(ks.get_backend(backend=name), case(), inverse) for name in ("torch", "tensorflow")]
    for one, other in zip(*results, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("spread", [0, 10, 1e6])
def test_knots_bounds_and_far_tails_are_finite_in_float32(backend, spread, inverse):
    columns, parameters = case(spread, "float32", bins=8)
    columns[0, :13] = [*range(-4, 5), 1e20, -1e20, np.nextafter(np.float32(4), 0), 1e-30]
    columns[1] = np.random.default_rng(0).standard_cauchy(300)
    moved, log_det = map(ops.to_numpy, spline.spline(*map(backend.tensor, (columns, parameters)), inverse=inverse))
    same = np.abs(columns) >= (4 if spread else 0)
    np.testing.assert_allclose(moved[same], columns[same], atol=1e-6)
    assert all(
        np.isfinite(ops.to_numpy(each)).all()
        for each in (moved, log_det, *gradients(backend, (columns, parameters), inverse))
    )


def test_torch_has_first_second_forward_and_batched_derivatives():
    tensors = [torch.tensor(each, requires_grad=True) for each in case(1.0, rows=3, bins=3)]
    assert torch.autograd.gradcheck(total, tensors, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(total, tensors)


def test_torch_transforms_and_traces_see_the_same_flow():
    flow, x = flows.SplineFlow(2, 2, hidden=(4,)), torch.randn(5, 2, dtype=torch.float64)
    for parameter in flow.build(x).parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    expected = torch.autograd.grad(flow.log_prob(x.requires_grad_()).sum(), x)[0]
    torch.testing.assert_close(torch.vmap(torch.func.grad(lambda row: flow.log_prob(row[None])[0]))(x), expected)
    traced = torch.fx.experimental.proxy_tensor.make_fx(lambda x: flow.log_prob(x))(x.detach())
    torch.testing.assert_close(traced(x + 1), flow.log_prob(x + 1))
