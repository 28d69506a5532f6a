from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import karush as ks


def select(name, objectives, violations):
    candidates = ks.Candidates(objectives, np.reshape(violations, (len(objectives), -1)))
    return ks.create("selector", name).select(candidates).tolist()


def test_ranked_may_miss_a_feasible_candidate_that_best_finds():
    candidates = [0.1, 0.2, 0.3], [0.2, 0.1, -0.1]
    assert select("ranked", *candidates) == [0, 1, 0]
    assert select("best", *candidates) == [0, 0, 1]
    assert select("last", *candidates) == [0, 0, 1]
    assert select("uniform", *candidates) == [1 / 3] * 3
    assert select("shrink", *candidates) == pytest.approx([1 / 3, 0, 2 / 3])


def test_best_ignores_how_slack_a_constraint_is():
    assert select("best", [0.3, 0.2, 0.1], [-0.5, 1e-10, 0.1]) == [0, 1, 0]


def test_with_nothing_feasible_the_largest_violation_comes_first():
    assert select("best", [0.1, 0.9], [[0.3, -1], [0.2, 0.2]]) == [0, 1]
    weights = select("shrink", [0.5, 0.5, 0.1, 0.0], [[0.3, 0.1], [0.1, 0.3], [0.2, 0.2], [0.4, 0.4]])
    assert weights == pytest.approx([0, 0, 1, 0], abs=1e-6)


@pytest.mark.parametrize("name", ["best", "ranked", "shrink"])
def test_with_no_constraints_the_lowest_objective_wins(name):
    assert select(name, [0.3, 0.1, np.inf, 0.2], np.zeros((4, 0))) == [0, 1, 0, 0]


@given(st.integers(0, 10**6))
def test_shrink_matches_a_search_over_pairs(seed):
    objectives, violations = np.random.default_rng(seed).normal(size=(2, 12))
    violations[0] = -1
    found = list(objectives[violations <= 0])
    for a, b in combinations(range(12), 2):
        if violations[a] * violations[b] < 0:
            share = violations[b] / (violations[b] - violations[a])
            found.append(share * objectives[a] + (1 - share) * objectives[b])
    assert objectives @ select("shrink", objectives, violations) == pytest.approx(min(found))


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_shrink_mixes_at_most_one_more_than_the_constraints(seed, count):
    random = np.random.default_rng(seed)
    violations = random.normal(size=(200, count))
    weights = np.array(select("shrink", -violations.sum(1) + random.normal(size=200), violations))
    assert np.count_nonzero(weights) <= count + 1
    assert (weights @ violations).max() <= 1e-9
    assert weights.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("objectives", "violations", "message"),
    [
        ([0, np.nan], [[0], [0]], "objective is NaN for candidate 1"),
        ([0, 0], [[np.nan], [0]], "'cap' is NaN for candidate 0"),
        ([0, 0], [[0]], "shape"),
        ([], np.zeros((0, 1)), "shape"),
    ],
)
def test_bad_candidates_are_named(objectives, violations, message):
    with pytest.raises(ks.InputError, match=message):
        ks.Candidates(objectives, violations, ("cap",))
