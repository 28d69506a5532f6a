"""`SPOPlus` and `Perturbed` against their definitions and closed forms."""

import numpy as np
import pytest
from nodes.reference import pull
from scipy import stats

import karush as ks
from karush import nodes, ops

PREDICTED, TRUE = np.random.default_rng(0).normal(size=(2, 20, 4))


def cheapest(costs):
    return np.eye(costs.shape[-1])[costs.argmin(axis=-1)]


def by_lp(costs):
    return nodes.LP(on_failure="mask").solve(costs, A=np.ones((1, 4)), b=[1.0], lower=0)


@pytest.mark.parametrize(
    "node",
    [nodes.SPOPlus(cheapest), nodes.SPOPlus(by_lp), nodes.SPOPlus(lambda c: c == c.min(), batched=False)],
    ids=["function", "lp", "one at a time"],
)
def test_spo_plus_is_its_definition_and_bounds_the_regret(backend, node):
    best = cheapest(TRUE)
    expected = (TRUE - 2 * PREDICTED).max(axis=1) + 2 * np.sum(PREDICTED * best, 1) - TRUE.min(axis=1)
    np.testing.assert_allclose(node(PREDICTED, TRUE), expected, atol=1e-14)
    np.testing.assert_allclose(node(PREDICTED, TRUE, true_decisions=best), expected, atol=1e-14)
    assert (expected >= np.sum(TRUE * (cheapest(PREDICTED) - best), 1) - 1e-14).all()
    assert not node(TRUE, TRUE).any()
    gradient = pull(backend, node, [PREDICTED, TRUE], 1.0)[0]
    np.testing.assert_allclose(gradient, 2 * (best - cheapest(2 * PREDICTED - TRUE)), atol=1e-14)


def test_the_perturbed_choice_of_two_has_the_derivatives_of_a_normal_cdf(backend):
    """Of the costs (0, t), the first is chosen with the probability Phi(t / (noise sqrt(2)))."""
    node, spread = nodes.Perturbed(cheapest, noise=0.5, samples=4, seed=0), stats.norm(scale=0.5 * np.sqrt(2))
    t, one = backend.tensor(0.6, "float64"), backend.tensor(1.0, "float64")

    def share(t):
        return ops.mean(node(ops.multiply(t, np.tile([0.0, 1.0], (50_000, 1))))[:, 0])

    def slope(t):
        return backend.vjp(share, [t], one)[0]

    assert float(share(t)) == pytest.approx(spread.cdf(0.6), abs=0.005)
    assert float(slope(t)) == pytest.approx(spread.pdf(0.6), abs=0.01)
    assert float(backend.vjp(slope, [t], one)[0]) == pytest.approx(-0.6 / spread.var() * spread.pdf(0.6), abs=0.03)


def test_draws_follow_the_seed_and_are_new_at_each_call_even_when_compiled(backend):
    first, second = nodes.Perturbed(cheapest, seed=0), backend.compile(nodes.Perturbed(by_lp, seed=0).__call__)
    ours = [ops.to_numpy(second(backend.tensor(TRUE))) for _ in range(2)]
    np.testing.assert_allclose(ours, [first(TRUE), first(TRUE)], atol=1e-14)
    assert (ours[0] != ours[1]).any()


def test_a_node_that_is_made_for_each_call_makes_new_draws(backend):
    assert (nodes.Perturbed(cheapest)(TRUE) != nodes.Perturbed(cheapest)(TRUE)).any()


def test_an_oracle_that_maximises_is_found_out(backend):
    def dearest(costs):
        return cheapest(-costs)

    with pytest.raises(ks.SolveError, match="the oracle does not minimise"):
        nodes.SPOPlus(dearest)(PREDICTED, TRUE)
    assert nodes.SPOPlus(dearest, on_failure="mask").solve([3.0, 1.0], [1.0, 2.0]).status == "not_a_minimum"
    assert nodes.SPOPlus(dearest, tolerance=1)([3.0, 1.0], [1.0, 2.0]) == -5
    assert nodes.SPOPlus(dearest).solve([1.001, 1.0], [1.0, 1.001]).ok


def test_a_failure_of_the_oracle_fails_its_sample_alone(backend):
    def unbounded_if_negative(costs):
        return nodes.LP(on_failure="mask").solve(costs, lower=1)

    costs = np.array([[5.0, 5], [-5, 5], [np.inf, 5]])
    for node, inputs in ((nodes.SPOPlus, [costs, np.ones(2)]), (nodes.Perturbed, [costs])):
        masking = node(unbounded_if_negative, on_failure="mask")
        assert masking.solve(*inputs).status.tolist() == ["optimal", "unbounded", "not_finite"]
        assert not pull(backend, masking, inputs, 1.0)[0][1:].any()
        with pytest.raises(ks.SolveError, match="sample 1, it is unbounded"):
            node(unbounded_if_negative)(*inputs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nodes.SPOPlus(lambda c: c == c.min())(PREDICTED, TRUE), "batched=False"),
        (lambda: nodes.SPOPlus(lambda c: c.argmin(axis=1))(PREDICTED, TRUE), "in the shape"),
        (lambda: nodes.SPOPlus(lambda c: (cheapest(c), c.min(axis=1)))(PREDICTED, TRUE), "Leave out the objective"),
        (lambda: nodes.SPOPlus(cheapest)(PREDICTED, TRUE[:, :3]), "the same entries"),
        (lambda: nodes.Perturbed("lp"), "oracle must be a function"),
        (lambda: nodes.Perturbed(cheapest, noise=0), "noise must be"),
        (lambda: nodes.Perturbed(cheapest, samples=10**9)(TRUE), "too many"),
    ],
)
def test_a_mistake_is_named(backend, call, message):
    with pytest.raises(ks.InputError, match=message):
        call()


def test_the_oracle_runs_on_the_backend_of_its_call(backend):
    seen = []

    def oracle(costs):
        seen.append(ks.get_backend().name)
        return cheapest(costs)

    costs = backend.tensor(TRUE)
    with ks.use_backend("tensorflow" if backend.name == "torch" else "torch"):
        backend.compile(nodes.Perturbed(oracle).__call__)(costs)
    assert set(seen) == {backend.name}
