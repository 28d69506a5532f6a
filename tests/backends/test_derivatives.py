"""What every backend promises of derivatives, recordings and host calls."""

import numpy as np
import pytest

import karush as ks
from karush import ops

X, W = np.array([0.5, -1.0, 2.0]), np.array([1.0, 3.0, -2.0])


def derivative(backend, function):
    return lambda x: backend.vjp(function, [x], ops.ones_like(x))[0]


def test_the_three_modes_agree_with_the_closed_form(backend):
    def function(x):
        return ops.sin(x) * ops.sum(x)

    jacobian, (x, w) = np.diag(np.cos(X) * X.sum()) + np.sin(X)[:, None], map(backend.tensor, (X, W))
    np.testing.assert_allclose(ops.to_numpy(backend.linearize(function, x)[1]), jacobian)
    np.testing.assert_allclose(ops.to_numpy(backend.vjp(function, [x], w)[0]), W @ jacobian)
    np.testing.assert_allclose(ops.to_numpy(backend.jvp(function, x, w)[1]), jacobian @ W)


def test_an_unused_input_gets_zeros(backend):
    x = backend.tensor(X)
    np.testing.assert_array_equal(ops.to_numpy(backend.vjp(lambda a, b: 2 * a, [x, x], x)[1]), np.zeros(3))


def test_vmap_nests_with_linearize(backend):
    jacobians = backend.vmap(lambda x: backend.linearize(ops.exp, x)[1])(backend.tensor([X, W]))
    np.testing.assert_allclose(ops.to_numpy(jacobians), [np.diag(np.exp(X)), np.diag(np.exp(W))])


def test_a_pullback_serves_both_modes_and_every_order(backend):
    def exponential(x):
        (value,) = backend.host_call(lambda x: [np.exp(2 * x)], [x], [((3,), "float64")])
        return backend.with_pullback(value, [x], lambda y, weights, saved, _: [saved[1] * y * weights], [two])

    two, x = backend.tensor(2.0), backend.tensor(X)
    np.testing.assert_allclose(ops.to_numpy(backend.jvp(exponential, x, x)[1]), 2 * X * np.exp(2 * X))
    third = derivative(backend, derivative(backend, derivative(backend, exponential)))
    np.testing.assert_allclose(ops.to_numpy(third(x)), 8 * np.exp(2 * X))


def test_a_host_call_runs_in_compiled_code_and_has_no_derivative(backend):
    def function(x):
        return x * backend.host_call(lambda x: [np.sort(x)], [x], [((3,), "float64")])[0]

    np.testing.assert_array_equal(
        ops.to_numpy(backend.compile(derivative(backend, function))(backend.tensor(X))), np.sort(X)
    )


def test_a_trace_gives_what_its_function_gives_for_any_shape(backend):
    traced = backend.trace(derivative(backend, lambda x: ops.sin(x) * ops.sum(x * 0 + 1)), after=1)
    with backend.no_gradients():
        for x in (X, W, X, W[:2], X[:2]):
            np.testing.assert_allclose(ops.to_numpy(traced(backend.tensor(x))), len(x) * np.cos(x))


def test_a_recording_lifts_what_it_captures_and_computes_in_float64(backend):
    weight = backend.variable(W.astype("float32"))

    def record():
        return backend.record(lambda x: [weight * x], [backend.tensor(X)])

    def total():
        program = record()
        return ops.sum(program.run(program.captured, backend.tensor(X / 3))[0])

    first = record()
    backend.assign(weight, 2 * W)
    assert record().key == first.key
    value, (gradient,) = backend.gradients(total, [weight])
    assert ops.to_numpy(value) == pytest.approx(2 * W @ X / 3, rel=1e-14)
    np.testing.assert_allclose(ops.to_numpy(gradient), X / 3, rtol=1e-6)
    np.testing.assert_allclose(ops.to_numpy(first.run(first.captured, backend.tensor(X))[0]), W * X)


def test_other_operations_or_indices_make_another_key(backend):
    functions = [lambda x: [x[0]], lambda x: [x[1]], lambda x: [ops.exp(x[0])], lambda x: [ops.take(x, np.array([2]))]]
    functions.append(lambda x: [ops.take(x, np.array([1]))])
    assert len({backend.record(function, [backend.tensor(X)]).key for function in functions}) == len(functions)


@pytest.mark.parametrize("function", [lambda x: [x if x[0] > 0 else -x], lambda x: [x * float(x[0])]])
def test_reading_a_value_while_recording_is_refused(backend, function):
    with pytest.raises(ks.InputError, match="cannot branch"):
        backend.record(function, [backend.tensor(X)])


def test_a_recorded_squeeze_keeps_the_other_axes_of_length_one(backend):
    x = backend.tensor(X.reshape(1, 3, 1))
    program = backend.record(lambda x: [ops.squeeze(x)], [x])
    assert tuple(program.run(program.captured, x)[0].shape) == (1, 3)
