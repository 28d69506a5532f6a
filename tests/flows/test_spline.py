"""The spline's formula, its compiled kernel, and the routes that each framework takes between them."""

from itertools import pairwise

import numpy as np
import pytest
import tensorflow as tf
import threadpoolctl
import torch

import karush as ks
from karush import flows, ops
from karush.plugins.flows.bijectors import spline, spline_bin
from karush.plugins.flows.kernels import fused_host
from karush.plugins.flows.kernels.fused import FusedLayer, LayerKind


def case(spread=3.0, dtype="float64", rows=300, bins=6):
    random = np.random.default_rng(0)
    shapes = (2, rows), (2 * (3 * bins - 1), rows)
    return random.normal(0, 3, shapes[0]).astype(dtype), random.normal(0, spread, shapes[1]).astype(dtype)


def conditioned(rows, inputs=3, hidden=(17, 7), dtype="float64"):
    """No size is a multiple of a vector or of a tile."""
    random, widths = np.random.default_rng(1), (inputs, *hidden, 2 * (3 * 5 - 1))
    shapes = [shape for before, after in pairwise(widths) for shape in ((after, before), (after, 1))]
    weights = [random.normal(0, 0.4, shape) for shape in shapes]
    return [each.astype(dtype) for each in (*np.split(random.normal(0, 2.5, (2 + inputs, rows)), [2]), *weights)]


def by_autodiff(arrays):
    """The results and gradients of the formula in float64, with no kernel and no analytic derivative."""
    tensors = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in arrays]
    moved, log_det = spline.formula(*tensors, inverse=False)
    pulled = torch.autograd.grad((moved.sin().sum(0) + log_det).sum(), tensors)
    return [each.detach().numpy() for each in (moved, log_det, *pulled)]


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
    slope = spline_bin.positive(1.0)
    moved, _ = spline.formula(np.array([[2.0]]), np.array([[0.0], [0], [0], [0], [1]]), inverse=False)
    assert moved[0, 0] == pytest.approx(4 * (1 + slope) / (3 + slope))


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("bins", [2, 6])
def test_the_kernel_equals_the_formula_on_every_backend(backend, inverse, bins):
    arrays = case(bins=bins)
    compiled = fused_host.forward([FusedLayer(LayerKind.SPLINE, 0, 0)], inverse, arrays, keep=False)[0]
    for ours, expected in zip(spline.formula(*map(backend.tensor, arrays), inverse=inverse), compiled, strict=True):
        np.testing.assert_allclose(ops.to_numpy(ours), expected, atol=1e-10)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 2e-4)])
@pytest.mark.parametrize("sizes", [(0,), (1,), (37,), (37, 0, ()), (37, 33, ())])
def test_the_conditioner_in_the_kernel_equals_autodiff(backend, sizes, dtype, tolerance):
    arrays = conditioned(*sizes, dtype=dtype)
    ours = *spline.spline(*map(backend.tensor, arrays)), *gradients(backend, arrays)
    for found, expected in zip(ours, by_autodiff(arrays), strict=True):
        np.testing.assert_allclose(ops.to_numpy(found), expected, atol=tolerance * np.abs(expected).max(initial=1))


@pytest.mark.parametrize(("features", "context"), [(1, 0), (3, 2)])
def test_a_chain_in_one_kernel_equals_its_layers_in_turn(features, context):
    def layers():
        yield flows.LULinear(features, range(features)[::-1])
        yield flows.SplineCoupling(features, context=context, hidden=(300,), bins=4)
        yield flows.SplineCoupling(features, context=context, hidden=(), split=0.7)
        yield flows.AffineCoupling(features, context=context, hidden=(5,))
        yield flows.LULinear(features)

    torch.manual_seed(0)
    x, given = (torch.randn(3001, width, dtype=torch.float64, requires_grad=True) for width in (features, context))
    chain = flows.Chain(list(layers())).build(x)
    for parameter in chain.parameters():
        torch.nn.init.normal_(parameter, std=0.1)

    def results(parts):
        z, log_det = x, 0
        for part in parts:
            z, each = part.to_latent(z, given)
            log_det = log_det + each
        wanted = [x, given, *chain.parameters()]
        return z, log_det, torch.autograd.grad(z.sin().sum() + log_det.square().sum(), wanted, materialize_grads=True)

    torch.testing.assert_close(fused := results([chain]), results(chain.layers), rtol=1e-9, atol=1e-9)
    with torch.no_grad():
        torch.testing.assert_close(chain.from_latent(fused[0], given), (x, -fused[1]))


def test_many_blocks_give_one_answer_on_any_number_of_threads():
    arrays, torch_backend = conditioned(3001, hidden=(400,)), ks.get_backend(backend="torch")
    with threadpoolctl.threadpool_limits(1):
        alone = gradients(torch_backend, arrays)
    with threadpoolctl.threadpool_limits(2):
        shared = gradients(torch_backend, arrays)
    for one, other, expected in zip(alone, shared, by_autodiff(arrays)[2:], strict=True):
        np.testing.assert_array_equal(one, other)
        np.testing.assert_allclose(one, expected, atol=1e-11 * np.abs(expected).max())


@pytest.mark.parametrize("route", ["eager", "xla"])
def test_tensorflow_has_first_second_and_forward_derivatives(route):
    columns, *others = arrays = conditioned(3, hidden=(4,))

    def derivatives(x):
        def value(x):
            return total(x, *map(tf.constant, others))

        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = value(x)
            first = inner.gradient(y, x)
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            y = value(x)
        return first, outer.gradient(first, x), accumulator.jvp(y)

    signature = [tf.TensorSpec((2, None), tf.float64)]
    run = derivatives if route == "eager" else tf.function(derivatives, signature, False, jit_compile=True)
    first, second, forward = run(tf.constant(columns))
    below, above = (by_autodiff([columns + step, *others])[2] for step in (-1e-6, 1e-6))
    np.testing.assert_allclose(first, by_autodiff(arrays)[2], atol=1e-11)
    np.testing.assert_allclose(second, (above - below) / 2e-6, atol=1e-6)
    np.testing.assert_allclose(forward, np.sum(first, 0), atol=1e-11)


@pytest.mark.parametrize("shapes", [[(10, 39)], [(9, 40)], [(3, 40), (10, 4), (10, 1)]])
def test_the_kernel_refuses_shapes_that_would_take_it_out_of_bounds(shapes):
    with pytest.raises(ks.InputError, match="does not fit its layer"):
        spline.spline(*(torch.zeros(shape) for shape in [(2, 40), *shapes]))


def test_the_pullback_in_ops_equals_autodiff():
    arrays = conditioned(37)
    moved, log_det, *expected = by_autodiff(arrays)
    for found, wanted in zip(spline.pullback(arrays, (np.cos(moved), np.ones_like(log_det))), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-10)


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


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_a_flow_runs_under_torch_compile(device):
    x = torch.randn(20, 3, generator=torch.Generator().manual_seed(0)).to(device)
    flow = flows.SplineFlow(3, layers=1, hidden=(4,)).fit(x, steps=5)
    torch.testing.assert_close(torch.compile(flow.log_prob, backend="eager")(x), flow.log_prob(x))
