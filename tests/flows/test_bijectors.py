import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import karush as ks
from karush import flows, ops

SMALL = {"hidden": (8,)}
BIJECTORS = {
    "coupling": lambda d: flows.SplineCoupling(d, bins=5, **SMALL),
    "masked": lambda d: flows.SplineCoupling(d, mask=np.arange(d) % 2, bins=2, context=2, **SMALL),
    "own_conditioner": lambda d: flows.SplineCoupling(d, split=0.7, conditioner="mlp", **SMALL),
    "affine": lambda d: flows.AffineCoupling(d, context=2, **SMALL),
    "autoregressive": lambda d: flows.AutoregressiveSpline(d, context=2, **SMALL),
    "elementwise": lambda d: flows.ElementwiseSpline(d),
    "conditional_elementwise": lambda d: flows.ElementwiseSpline(d, context=2, **SMALL),
    "lu": lambda d: flows.LULinear(d, np.roll(np.arange(d), 1)),
    "permutation": lambda d: flows.Permutation(d, np.roll(np.arange(d), 1)),
    "standardise": lambda d: flows.Standardise(d).prepare(np.random.default_rng(0).lognormal(size=(99, d)) - 1),
    "chain": lambda d: flows.Chain([flows.LULinear(d), flows.SplineCoupling(d, **SMALL), flows.Permutation(d)]),
}


def scrambled(flow, seed, spread, dtype="float64"):
    """`spread` is about the standard deviation of a spline's logits."""
    random, state = np.random.default_rng(seed), flow.build(dtype=dtype, seed=seed).state()
    scales = {"triangles": min(spread, 2), "log_scale": min(spread, 2), "bias": spread, "weight": 0.3}
    return flow.load_state(
        {
            name: random.normal(0, scale, state[name].shape)
            for name in state
            for key, scale in scales.items()
            if key in name
        }
    )


def jacobians(backend, function, x):
    """One for each row, from one backward pass over a copy of the rows for each output."""
    rows, features = x.shape
    copies, picks = np.repeat(x, features, 0), np.tile(np.eye(features, dtype=x.dtype), (rows, 1))
    gradient = backend.vjp(function, [backend.tensor(copies)], backend.tensor(picks))[0]
    return ops.to_numpy(gradient).reshape(rows, features, features).astype(float)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("spread", [1, 10])
@pytest.mark.parametrize("name", BIJECTORS)
@settings(max_examples=3)
@given(seed=st.integers(0, 10_000), features=st.integers(1, 4))
def test_the_inverse_undoes_the_map_and_the_log_determinant_is_the_jacobians(
    backend, name, spread, dtype, seed, features
):
    flow, random = scrambled(BIJECTORS[name](features), seed, spread, dtype), np.random.default_rng(seed)
    x, context = random.normal(0, 2.5, (40, features)).astype(dtype), random.normal(size=(40, 2)).astype(dtype)
    z, log_det = flow.to_latent(backend.tensor(x), context)
    back, inverse_log_det = flow.from_latent(z, context)
    # The reference is in float64, because autodiff in float32 loses most digits of a tiny slope.
    wide = x.astype(float)
    jacobian = jacobians(backend, lambda x: flow.to_latent(x, np.repeat(context, features, 0))[0], wide)
    assert ops.dtype(z) == ops.dtype(log_det) == dtype
    # Rounding z moves x by this much, so no inverse can do better than a small multiple of it.
    rounding = (
        np.finfo(dtype).eps * (4 + np.abs(ops.to_numpy(z)).max(1)) * (1 + np.abs(np.linalg.inv(jacobian)).sum(2).max(1))
    )
    assert (np.abs(ops.to_numpy(back) - x).max(1) < 100 * rounding).all()
    # The determinant of a rounded Jacobian is itself only as good as its condition allows.
    tolerance = 100 * np.finfo(dtype).eps * (100 + np.linalg.cond(jacobian))
    # In a sharp bend, the slope moves this much when x or a knot is rounded.
    shift = 8 * np.finfo(dtype).eps
    tolerance += np.abs(np.subtract(*(flow.to_latent(wide + each, context)[1] for each in (shift, -shift))))
    assert (np.abs(ops.to_numpy(log_det) - np.linalg.slogdet(jacobian)[1]) < tolerance).all()
    assert (np.abs(ops.to_numpy(log_det + inverse_log_det)) < tolerance + 1e4 * rounding).all()


@pytest.mark.parametrize("features", [1, 2])
@pytest.mark.parametrize("layer", ["spline_coupling", "affine_coupling", "autoregressive_spline", "elementwise_spline"])
def test_densities_integrate_to_one(backend, layer, features):
    data = np.random.default_rng(0).normal(50, 10, (500, features))
    flow = scrambled(flows.SplineFlow(features, 2, hidden=(8,), layer=layer).prepare(data), 1, 0.3)
    angles, step = np.linspace(-5, 5, 20_001 if features == 1 else 601, retstep=True)
    grid = np.stack(np.meshgrid(*[angles] * features), -1).reshape(-1, features)
    volumes = (10 * np.cosh(grid) * step).prod(1)
    assert np.exp(flow.log_prob(50 + 10 * np.sinh(grid))) @ volumes == pytest.approx(1, abs=2e-3)


def test_a_chain_prepares_each_layer_on_what_reaches_it(backend):
    x = np.random.default_rng(0).normal([0, 1000], [1, 50], (2000, 2))
    z = flows.Chain([flows.Permutation(2), flows.Standardise(2)]).prepare(x).to_latent(x)[0]
    np.testing.assert_allclose([z.mean(0), z.std(0)], [[0, 0], [1, 1]], atol=0.02)


def test_masks_and_splits_choose_the_columns_that_stay(backend):
    x = np.random.default_rng(0).normal(size=(5, 4))
    for options, kept in [({"mask": [0, 1, 1, 0]}, [1, 2]), ({"split": 3}, [0, 1, 2]), ({"split": 0.25}, [0])]:
        z = scrambled(flows.SplineCoupling(4, **options), 0, 1).to_latent(x)[0]
        assert np.flatnonzero((z == x).all(0)).tolist() == kept
    flow = scrambled(flows.SplineFlow(4, 2, masks=[[1, 0, 1, 0]], linear=False), 0, 1)
    assert np.flatnonzero((flow.to_latent(x)[0] == flows.Standardise(4).to_latent(x)[0]).all(0)).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: flows.SplineCoupling(3, mask=[1, 1, 1]), "at least one of them false"),
        (lambda: flows.SplineCoupling(3, split=3), "a count below 3"),
        (lambda: flows.SplineCoupling(3, bins=1), "bins must be"),
        (lambda: flows.Permutation(3, [0, 0, 1]), "each of 0 to 2 once"),
        (lambda: flows.Chain([flows.LULinear(2), flows.LULinear(3)]), "same number of features"),
        (lambda: flows.LULinear(2).to_latent(np.zeros((4, 3))), r"\(rows, 2\), but got \(4, 3\)"),
        (lambda: flows.AffineCoupling(2, context=1).to_latent(np.zeros((4, 2))), "needs a context"),
        (lambda: flows.SplineFlow(2, layer="spline_cupling"), "Did you mean 'spline_coupling'"),
        (lambda: flows.SplineFlow(2, layer="autoregressive_spline", split=1), "Unknown option 'split'"),
        (lambda: flows.SplineFlow(2, columns={1: "integr"}), "Did you mean 'integer'"),
        (lambda: flows.SplineFlow(2, columns={2: "integer"}), "Unknown column 2"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ks.InputError, match=message):
        make()
