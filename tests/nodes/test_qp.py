"""QPs with planted solutions, and the bad inputs on which other layers go wrong silently."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nodes.reference import differences, pull
from products import matvec, vecmat
from scipy import optimize

import karush as ks
from karush import nodes, ops

EYE, BOX = np.eye(2), np.concatenate([np.eye(2), -np.eye(2)])


def plant(random, kind="regular", samples=4):
    """Data (Q, q, G, h, A, b) built around a unique minimiser, and that minimiser."""
    size = random.integers(2, 9)
    equalities = random.integers(0, size // 2 + 1)
    active = size - equalities if kind == "linear" else random.integers(1, size - equalities + 1)
    rank = {"linear": 0, "singular": size - equalities - active}.get(kind, 2 * size)
    factor, u = random.normal(size=(samples, size, rank)), random.normal(size=(samples, size))
    G, A = (random.normal(size=(samples, rows, size)) for rows in (active + 4, equalities))
    held = np.arange(active + 4) < active
    multipliers, slacks = (random.uniform(0.1, 2, (samples, active + 4)) * mask for mask in (held, ~held))
    if kind == "weak":
        slacks[:, -2:] = 0
    if kind == "redundant":
        G[:, -1], slacks[:, -1], A = 2 * G[:, 0], 0, np.concatenate([A, -3 * A], axis=1)
    Q = factor @ factor.mT
    q = -matvec(Q, u) - vecmat(multipliers, G) - vecmat(random.normal(size=A.shape[:2]), A)
    return [Q, q, G, matvec(G, u) + slacks, A, matvec(A, u)], u


def rescale(random, data, u):
    """The same problem in other units, which are returned too."""
    Q, q, G, h, A, b = data
    units, weight = 10 ** random.uniform(-3, 3, u.shape[1]), 10 ** random.uniform(-6, 6)
    of_g, of_a = (10 ** random.uniform(-6, 6, x.shape[1]) for x in (h, b))
    matrices = weight * Q * np.outer(units, units), G * np.outer(of_g, units), A * np.outer(of_a, units)
    return [matrices[0], weight * q * units, matrices[1], h * of_g, matrices[2], b * of_a], units


KINDS = st.sampled_from(["regular", "singular", "linear", "weak", "redundant"])


@settings(max_examples=100)
@given(st.integers(0, 2**32), KINDS, st.booleans())
def test_planted_solutions_are_found(backend, seed, kind, scaled):
    random = np.random.default_rng(seed)
    data, u = plant(random, kind)
    data, units = rescale(random, data, u) if scaled else (data, 1)
    solution = nodes.QP().solve(*data)
    np.testing.assert_allclose(solution.value * units, u, rtol=0, atol=1e-8)
    assert set(solution.status) == {"degenerate" if kind in ("weak", "redundant") else "optimal"}


@pytest.mark.filterwarnings("ignore:This QP is a linear program")
@settings(max_examples=8)
@given(st.integers(0, 2**32), st.sampled_from(["regular", "singular", "linear"]), st.booleans())
def test_first_and_second_derivatives_match_differences(backend, seed, kind, scaled):
    random = np.random.default_rng(seed)
    data, u = plant(random, kind, samples=2)
    data, units = rescale(random, data, u) if scaled else (data, 1)
    weights, directions = random.normal(size=u.shape) * units, [x * random.normal(size=x.shape) for x in data]

    def along(t):
        moved = [ops.add(x, ops.multiply(t, direction)) for x, direction in zip(data, directions, strict=True)]
        return ops.sum(ops.multiply(nodes.QP()(*moved), weights))

    def slope(t):
        return backend.vjp(along, [t], backend.tensor(1.0))[0]

    zero = np.array(0.0)
    assert float(slope(backend.tensor(zero))) == pytest.approx(differences(along, zero, 1e-7), rel=1e-5)
    expected = differences(lambda t: ops.to_numpy(slope(backend.tensor(t))), zero, 1e-7)
    assert pull(backend, slope, [zero], 1.0)[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("solver", ["newton", "daqp", "scipy", "cvxpy", "piqp"])
@pytest.mark.parametrize("kind", ["regular", "singular", "linear", "redundant"])
def test_every_solver_reaches_the_planted_solution(backend, solver, kind):
    data, u = plant(np.random.default_rng(3), kind)
    np.testing.assert_allclose(nodes.QP(solver=solver)(*data), u, atol=1e-9)


def test_linear_programs_agree_with_highs(backend):
    random = np.random.default_rng(0)
    G, q = np.concatenate([random.normal(size=(40, 12)), np.eye(12), -np.eye(12)]), random.normal(size=(20, 12))
    expected = [optimize.linprog(row, G, np.ones(64), bounds=(None, None)).x for row in q]
    np.testing.assert_allclose(nodes.QP()(None, q, G=G, h=np.ones(64)), expected, atol=1e-9)


def test_no_constraints_and_equalities_alone(backend):
    Q, q = np.array([[2.0, 2.0], [0.0, 3.0]]), np.array([1.0, -1.0])
    np.testing.assert_allclose(nodes.QP()(Q, q), np.linalg.solve((Q + Q.T) / 2, -q))
    np.testing.assert_allclose(nodes.QP()(EYE, q, A=[[1, 1]], b=[1]), [-0.5, 1.5])


def test_an_infinite_limit_turns_its_row_off(backend):
    inputs = EYE, np.array([-3.0, -3.0]), EYE, np.array([np.inf, 1.0])
    np.testing.assert_allclose(nodes.QP()(*inputs), [3, 1])
    assert all(np.isfinite(gradient).all() for gradient in pull(backend, nodes.QP(), inputs, np.ones(2)))


def bad_batch(cause):
    Q, q, h = np.tile(EYE, (3, 1, 1)), np.array([[-3.0, 0.5], [1, 1], [0.2, 0.3]]), np.ones((3, 3))
    if cause == "infeasible":
        h[1, 0] = -2
    elif cause == "unbounded":
        Q[1] = 0
    else:
        q[1, 0] = np.nan
    return Q, q, BOX[:3], h


@pytest.mark.parametrize(("cause", "words"), [("infeasible",) * 2, ("unbounded",) * 2, ("not_finite", "NaN")])
def test_one_bad_sample_is_named_or_masked(backend, cause, words):
    inputs = bad_batch(cause)
    with pytest.raises(ks.SolveError, match=rf"1 of 3 samples. For sample 1, .*{words}"):
        nodes.QP()(*inputs)
    node, weights = nodes.QP(on_failure="mask"), np.arange(6.0).reshape(3, 2)
    solution = node.solve(*inputs)
    assert (solution.status.tolist(), solution.ok.tolist()) == (["optimal", cause, "optimal"], [True, False, True])
    np.testing.assert_allclose(solution.value, [[1, -0.5], [0, 0], [-0.2, -0.3]])
    others = pull(backend, node, [x if x is inputs[2] else x[::2] for x in inputs], weights[::2])
    for gradient, expected in zip(pull(backend, node, inputs, weights), others, strict=True):
        np.testing.assert_allclose(gradient, expected if expected.shape == (3, 2) else np.insert(expected, 1, 0, 0))


def test_a_batch_in_which_all_fail_has_zero_gradients(backend):
    inputs = EYE, np.full((2, 2), np.nan), BOX, np.ones(4)
    assert not any(gradient.any() for gradient in pull(backend, nodes.QP(on_failure="mask"), inputs, np.ones(2)))


def test_a_duplicated_equality_changes_nothing(backend):
    inputs = {"A": np.ones((2, 2)), "b": np.ones(2)}
    solution = nodes.QP().solve(EYE, np.array([1.0, -1.0]), **inputs)
    np.testing.assert_allclose(solution.value, [-0.5, 1.5])
    np.testing.assert_allclose(nodes.QP().jacobian(EYE, [1.0, -1.0], **inputs, argument="q"), 0.5 - EYE)
    np.testing.assert_allclose(nodes.QP().jacobian(EYE, [1.0, -1.0], **inputs, argument="b").sum(1), 0.5)
    assert (solution.ok, solution.status) == (True, "degenerate")


@pytest.mark.parametrize("q", [[-1.0, -1.0], [-1.0, -3.0]])
def test_three_active_constraints_pin_a_vertex_in_the_plane(backend, q):
    inputs = EYE, q, np.array([[1.0, 0], [0, 1], [1, 1]]), np.zeros(3)
    np.testing.assert_allclose(nodes.QP()(*inputs), 0, atol=1e-14)
    np.testing.assert_allclose(nodes.QP().jacobian(*inputs, argument="q"), 0, atol=1e-12)


@pytest.mark.parametrize(("objective", "constraint"), [(1e-6, 1), (1, 1e-6), (1e6, 1e-6)])
@pytest.mark.parametrize("slack", [1e-4, -1e-4])
def test_scale_and_a_thin_slack_leave_the_active_set_right(backend, objective, constraint, slack):
    inputs = objective * EYE, objective * np.array([slack - 1, 0]), constraint * EYE[:1], [constraint]
    np.testing.assert_allclose(nodes.QP()(*inputs), [min(1 - slack, 1), 0], atol=1e-12)
    np.testing.assert_allclose(
        nodes.QP().jacobian(*inputs, argument="q") * objective, -np.diag([slack > 0, 1]), atol=1e-9
    )


def test_a_weakly_active_constraint_gives_a_flagged_one_sided_derivative(backend):
    inputs = EYE, [-1.0, 0.0], EYE[:1], [1.0]
    assert nodes.QP().solve(*inputs).status == "degenerate"
    np.testing.assert_allclose(nodes.QP().jacobian(*inputs, argument="q"), -np.diag([0, 1]), atol=1e-12)


def test_a_line_of_minimisers_gives_a_flagged_least_norm_derivative(backend):
    Q = np.outer([1.0, 3.0], [1.0, 3.0])
    solution = nodes.QP().solve(Q, -Q[0])
    assert solution.status == "degenerate"
    assert solution.value @ [1, 3] == pytest.approx(1, abs=1e-12)
    np.testing.assert_allclose(nodes.QP().jacobian(Q, -Q[0], argument="q"), -np.linalg.pinv(Q), atol=1e-12)


def test_a_saddle_is_no_answer(backend):
    assert nodes.QP(on_failure="mask").solve(np.diag([1.0, -1.0]), np.zeros(2)).status == "not_a_minimum"


def test_negative_curvature_outside_the_feasible_cone_is_no_saddle(backend):
    solution = nodes.QP().solve(np.array([[1.0, 2], [2, 1]]), np.zeros(2), -EYE, np.zeros(2))
    assert (solution.status, solution.value.tolist()) == ("local_minimum", [0, 0])


def test_float32_is_solved_in_float64_and_returned_in_float32(backend):
    inputs = [backend.tensor(x, "float32") for x in (EYE, [-1.000001, 0], EYE[:1], [1])]
    assert ops.dtype(nodes.QP()(*inputs)) == "float32"
    np.testing.assert_allclose(ops.to_numpy(nodes.QP().jacobian(*inputs, argument="q")), -np.diag([0, 1]), atol=1e-7)


def test_the_gradient_of_a_shared_input_is_the_sum(backend):
    (Q, q, G, h, *_), _ = plant(np.random.default_rng(0))
    shared, weights = [Q[0], q, G[0], np.abs(h[0])], np.ones_like(q)
    tiled = [np.broadcast_to(x, full.shape) for x, full in zip(shared, (Q, q, G, h), strict=True)]
    for one, each in zip(*(pull(backend, nodes.QP(), inputs, weights) for inputs in (shared, tiled)), strict=True):
        np.testing.assert_allclose(one, each if one.shape == each.shape else each.sum(0), atol=1e-10)


def test_batch_axes_broadcast_and_may_be_empty(backend):
    scales, q = np.array([1.0, 2.0])[:, None, None], np.arange(6.0).reshape(3, 2)
    np.testing.assert_allclose(nodes.QP()(scales[..., None] * EYE, q), -q / scales)
    assert nodes.QP()(EYE, q[:0], BOX, np.ones(4)).shape == (0, 2)


def test_several_threads_give_the_same_answers(backend, monkeypatch):
    data, u = plant(np.random.default_rng(1), samples=7)
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    monkeypatch.setattr("karush.toolkit.jit.kernels._OPERATIONS_WORTH_A_THREAD", 1)
    for solver in (None, "daqp", "cvxpy"):
        np.testing.assert_allclose(nodes.QP(solver=solver)(*data), u, atol=1e-10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nodes.QP(on_faliure="mask"), "Did you mean 'on_failure'"),
        (lambda: nodes.QP(on_failure="maks"), "Did you mean 'mask'"),
        (lambda: nodes.QP(solver="newtn"), "Did you mean 'newton'"),
        (lambda: nodes.QP()(EYE, np.ones(2), g=EYE), "Unknown option 'g'"),
        (lambda: nodes.QP()(EYE, np.ones(2), G=EYE), "G and h go together"),
        (lambda: nodes.QP()(EYE, np.ones(3)), r"Q must end in the shape \(3, 3\)"),
        (lambda: nodes.QP()(np.ones(2), np.ones(2)), "'Q' must have at least 2 axes"),
        (lambda: nodes.QP()(EYE, ["a", "b"]), "real numbers"),
        (lambda: nodes.QP()(np.ones((3, 2, 2)), np.ones((4, 2))), "do not broadcast"),
    ],
)
def test_a_mistake_is_named(backend, call, message):
    with pytest.raises(ks.InputError, match=message):
        call()


def test_an_infeasible_program_with_a_ray_of_descent_is_infeasible():
    random = np.random.default_rng(0)
    factors, G, q = (random.normal(size=(6, *shape)) for shape in ((6, 3), (2, 6), (6,)))
    G[:, 1] = -G[:, 0]
    solution = nodes.QP(solver="newton", on_failure="mask").solve(factors @ factors.mT, q, G, np.array([1, -1.0001]))
    assert set(solution.status) == {"infeasible"}


def test_a_far_minimum_is_not_called_unbounded():
    random = np.random.default_rng(0)
    axes = np.linalg.qr(random.normal(size=(6, 8, 8)))[0]
    solution = nodes.QP(on_failure="mask").solve(axes * np.logspace(0, -12, 8) @ axes.mT, random.normal(size=(6, 8)))
    assert "unbounded" not in solution.status


@pytest.mark.parametrize("solver", [None, "newton"])
def test_a_minimum_of_a_nonconvex_qp_is_called_local(backend, solver):
    Q, box = np.array([-1.0, 1])[:, None, None], {"G": [[-1.0], [1]], "h": [1.0, 5]}
    solution = nodes.QP(solver=solver).solve(Q, [0.1], **box)
    assert (solution.status.tolist(), solution.ok.tolist()) == (["local_minimum", "optimal"], [True, True])
    np.testing.assert_allclose(solution.value, [[-1], [-0.1]])


def test_a_qp_that_is_convex_where_its_equalities_hold_has_a_global_minimum(backend):
    assert nodes.QP().solve(np.diag([1.0, -1]), [1.0, 1], A=[[0, 1]], b=[2]).status == "optimal"


@pytest.mark.parametrize("Q", [None, 0 * EYE], ids=["none", "zeros"])
def test_a_linear_program_warns_once_that_its_cost_gets_no_gradient(backend, Q):
    node, q, h = nodes.QP(), np.array([1.0, -2]), np.ones(4)
    with warnings.catch_warnings(action="error"):
        node(Q, q, BOX, h)
        np.testing.assert_allclose(pull(backend, lambda h: node(Q, q, BOX, h), [h], np.ones(2))[0], [0, 1, -1, 0])
        pull(backend, lambda q: node(0.1 * EYE, q, BOX, h), [q], np.ones(2))
    with pytest.warns(UserWarning, match="Add a small quadratic term") as caught:
        gradients = [pull(backend, lambda q: node(Q, q, BOX, h), [q], np.ones(2)) for _ in range(3)]
    assert len(caught) == 1
    np.testing.assert_array_equal(gradients, 0)


def test_empty_constraints_may_be_written_as_in_qpth(backend):
    q, empty = backend.tensor([-3.0, 0.5]), backend.tensor(np.zeros(0), "float32")
    np.testing.assert_allclose(ops.to_numpy(nodes.QP()(EYE, q, BOX, np.ones(4), empty, empty)), [1, -0.5])
    np.testing.assert_allclose(ops.to_numpy(nodes.QP()(EYE, q, [], [], np.zeros((0, 2)), empty)), [3, -0.5])


def test_a_dense_qp_above_the_size_limit_is_refused(backend):
    with pytest.raises(ks.InputError, match="up to 4,096 variables, but q has 4,100"):
        nodes.QP()(np.ones((4100, 4100)), np.ones(4100))
    with pytest.raises(ks.InputError, match=r"up to 4,096 variables .* has 100,000"):
        nodes.QP(solver="daqp")(None, np.ones(100_000))


def test_a_batch_of_single_rows_may_have_bounds(backend):
    """Joining such rows to the bounds gives an array that is not in C order."""
    G = np.array([[[2.0, 0]], [[10.0, 0]]])
    value = nodes.QP()(EYE, [[-2.0, 0], [-2.0, 0]], G=G, h=[[0.5], [24.0]], lower=-1.0, upper=1.0)
    np.testing.assert_allclose(value, [[0.25, 0], [1, 0]], atol=1e-12)
