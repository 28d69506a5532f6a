"""What every backend promises of variables, optimisers, compilation and randomness."""

import numpy as np
import pytest
from scipy import stats

import karush as ks
from karush import ops

CURVATURE = np.array([1.0, 4.0])


def descend(backend, optimizer, steps, start=(1.0, -2.0), state=None):
    x = backend.variable(np.array(start))
    updater = backend.updater(optimizer, [x])
    if state is not None:
        updater.load_state(state)
    for _ in range(steps):
        updater.descend(lambda: (ops.sum(ops.multiply(x * x, CURVATURE / 2)), None))
    return ops.to_numpy(x), updater.state()


def by_hand(name, rate, steps):
    x, mean, square = np.array([1.0, -2.0]), 0, 0
    for step in range(1, steps + 1):
        gradient = CURVATURE * x
        if name == "adam":
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            gradient = mean / (1 - 0.9**step) / np.sqrt(square / (1 - 0.999**step))
        elif name != "sgd":
            square = square + gradient**2 if name == "adagrad" else 0.99 * square + 0.01 * gradient**2
            gradient = gradient / np.sqrt(square)
        x = x - rate * gradient
    return x


@pytest.mark.parametrize("name", ["sgd", "adam", "adagrad", "rmsprop"])
def test_an_optimiser_name_means_the_same_steps_on_both(backend, name):
    np.testing.assert_allclose(descend(backend, ks.Optimizer(name, 0.05), 5)[0], by_hand(name, 0.05, 5), rtol=1e-4)


def test_clipping_bounds_the_whole_step(backend):
    moved = descend(backend, ks.Optimizer("sgd", 1.0, clip_norm=0.5), 1)[0] - [1, -2]
    np.testing.assert_allclose(moved, np.array([-1, 8]) / 65**0.5 * 0.5, rtol=1e-5)


def test_an_optimiser_resumes_from_its_state(backend):
    halfway, state = descend(backend, ks.Optimizer(), 3)
    resumed, _ = descend(backend, ks.Optimizer(), 3, halfway, state)
    np.testing.assert_array_equal(resumed, descend(backend, ks.Optimizer(), 6)[0])


def test_something_else_as_optimiser_is_refused(backend):
    with pytest.raises(ks.InputError, match=r"optimizer must be.*got 3"):
        descend(backend, 3, 1)


def test_a_variable_is_a_copy_that_keeps_its_dtype(backend):
    source = np.array([0.1, 0.2])
    variable = backend.variable(source)
    backend.assign(variable, np.array([0.3, 0.7]))
    assert (source.tolist(), ops.to_numpy(variable).tolist()) == ([0.1, 0.2], [0.3, 0.7])


def test_a_compiled_function_sees_later_assignments(backend):
    scale = backend.variable(np.array(2.0))
    scaled = backend.compile(lambda x: x * scale)
    before = ops.to_numpy(scaled(backend.tensor([1.0])))
    backend.assign(scale, np.array(5.0))
    assert (before.tolist(), ops.to_numpy(scaled(backend.tensor([1.0, 2.0]))).tolist()) == ([2], [5, 10])


def test_repeat_runs_exactly_the_rows_given(backend):
    run = backend.repeat(lambda total, row: total * row["factor"] + ops.sum(row["terms"]), capacity=3)
    total = run(backend.tensor(1.0), {"factor": np.array([2.0, 3.0, 4.0]), "terms": np.ones((3, 2))})
    total = run(total, {"factor": np.array([0.5]), "terms": np.zeros((1, 2))})
    assert ops.to_numpy(total) == (((1 * 2 + 2) * 3 + 2) * 4 + 2) / 2


@pytest.mark.parametrize(("draw", "law"), [("uniform", "uniform"), ("normal", "norm")])
def test_draws_follow_their_law_and_depend_on_the_seed_alone(backend, draw, law):
    like = backend.tensor(0.0)
    first, again, other = (ops.to_numpy(getattr(backend, draw)((4000,), seed, like)) for seed in (1, 1, 2))
    assert first.dtype == np.float64
    assert stats.kstest(first, law).pvalue > 0.01
    np.testing.assert_array_equal(first, again)
    assert abs(np.corrcoef(first, other)[0, 1]) < 0.06


def test_noise_is_split_mix(backend):
    def mixed(bits):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = (bits ^ bits >> shift) * factor % 2**64
        return bits

    expected = [((mixed((mixed(7) + place * 0x9E3779B97F4A7C15) % 2**64) >> 12) + 0.5) / 2**52 for place in range(6)]
    for seed in (7, backend.tensor(7)):
        assert ops.to_numpy(backend.uniform((2, 3), seed, backend.tensor(0.0))).ravel().tolist() == expected
