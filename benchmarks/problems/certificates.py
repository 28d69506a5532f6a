"""Populations whose rates are known, on which a certificate can be seen to be true or false."""

import copy
import itertools
import warnings
from functools import partial

import numpy as np
from scipy import stats

import karush as ks
from karush import rates
from karush.plugins.rates.compile.rows import read_rows
from karush.plugins.rates.evaluate.certificate import certify, excess_bounds
from karush.plugins.rates.evaluate.evidence import Evidence
from karush.plugins.rates.evaluate.melding import bound_expression

CONFIDENCE = 0.95
HAIR = 1e-6
CLASSES = np.array([0, 1])
A, B = "recall(where={'g': 0})", "recall(where={'g': 1})"


def compile_for_groups(constraint, groups):
    """A problem whose tables are counts in the order (label, group, decision)."""
    labels, group = np.indices((2, groups)).reshape(2, -1)
    problem = rates.RateProblem("error()", [constraint])
    data = rates.Dataset(np.arange(len(labels)), labels, {"g": group})
    return problem.compile(problem.read(partial(read_rows, CLASSES), data, None, ["g"]), CLASSES)


def bounds_for(expression, tables):
    """The lower and upper bounds on an expression, for tables of the shape (n, 2, groups, 2)."""
    compiled = compile_for_groups(f"{expression} <= 0", tables.shape[2])
    (comparison,) = compiled.comparisons.values()
    tail = 1 - CONFIDENCE
    evidence = (Evidence.from_table(compiled, table.ravel().astype(float)) for table in tables)
    return np.array([bound_expression(each, comparison.left, tail, tail) for each in evidence]).T


def worst_misses(probabilities, truths, lows, highs):
    """The largest probabilities, over the populations, that the lower and that the upper bound is wrong."""
    too_high = (probabilities * (lows > truths[:, None] + HAIR)).sum(1)
    too_low = (probabilities * (highs < truths[:, None] - HAIR)).sum(1)
    return too_high.max(), too_low.max()


TWO_GROUPS = {
    f"{A} - {B}": lambda a, b: a - b,
    f"{A} + {B}": lambda a, b: a + b,
    f"{A} / {B}": lambda a, b: a / b,
    "gap_between_groups(recall(by='g'))": lambda a, b: abs(a - b),
}


def enumerate_two_groups(expression, sizes):
    """Over every pair of counts of successes in two groups of fixed sizes."""
    successes = np.array(list(itertools.product(*(range(size + 1) for size in sizes))))
    tables = np.zeros((len(successes), 2, 2, 2))
    tables[:, 1] = np.stack([sizes - successes, successes], -1)
    recalls = np.array(list(itertools.product(np.linspace(0.005, 0.995, 100), repeat=2)))
    probabilities = stats.binom.pmf(successes, sizes, recalls[:, None]).prod(-1)
    return worst_misses(probabilities, TWO_GROUPS[expression](*recalls.T), *bounds_for(expression, tables))


def enumerate_weighted(sizes, weights):
    """The largest probability that a bound on a weighted recall is wrong, for light and heavy rows of these numbers."""
    problem = rates.RateProblem("error()", ["recall() <= 0"])
    rows = sizes.sum()
    data = rates.Dataset(np.arange(rows), np.ones(rows, int), weights=np.repeat(weights, sizes))
    compiled = problem.compile(problem.read(partial(read_rows, CLASSES), data, None), CLASSES)
    (comparison,) = compiled.comparisons.values()
    successes = np.array(list(itertools.product(*(range(size + 1) for size in sizes))))
    bounds = []
    for counts in successes:
        decisions = np.concatenate([np.arange(size) < count for size, count in zip(sizes, counts, strict=True)])
        evidence = Evidence.from_decisions(compiled, decisions.astype(int))
        bounds.append(bound_expression(evidence, comparison.left, 1 - CONFIDENCE, 1 - CONFIDENCE))
    recalls = np.array(list(itertools.product(np.linspace(0.005, 0.995, 100), repeat=2)))
    probabilities = stats.binom.pmf(successes, sizes, recalls[:, None]).prod(-1)
    truths = np.average(recalls, axis=1, weights=sizes * weights)
    return max(worst_misses(probabilities, truths, *np.transpose(bounds)))


CONFUSION = [(0, 0, 0), (0, 0, 1), (1, 0, 0), (1, 0, 1)]
POSITIVES = [(1, 0, 0), (1, 0, 1), (1, 1, 0), (1, 1, 1)]
FOUR_KINDS = {
    "precision()": (CONFUSION, lambda tn, fp, fn, tp: tp / (tp + fp)),
    "f1()": (CONFUSION, lambda tn, fp, fn, tp: 2 * tp / (2 * tp + fp + fn)),
    "cost(fp=1, fn=5)": (CONFUSION, lambda tn, fp, fn, tp: fp + 5 * fn),
    "balanced_accuracy()": (CONFUSION, lambda tn, fp, fn, tp: (tp / (tp + fn) + tn / (tn + fp)) / 2),
    f"recall() - {A}": (POSITIVES, lambda fn, tp, other_fn, other_tp: tp + other_tp - tp / (tp + fn)),
}


def enumerate_four_kinds(expression, rows):
    """Over every way to deal the rows to four kinds, for 5,000 random populations."""
    places, formula = FOUR_KINDS[expression]
    counts = np.array([each for each in itertools.product(range(rows + 1), repeat=4) if sum(each) == rows])
    tables = np.zeros((len(counts), 2, 2, 2))
    tables[:, *np.transpose(places)] = counts
    populations = np.random.default_rng(0).dirichlet(np.full(4, 0.7), 5000)
    probabilities = stats.multinomial.pmf(counts, rows, populations[:, None])
    return worst_misses(probabilities, formula(*populations.T), *bounds_for(expression, tables))


def population(shares, recalls, fprs):
    """The probability of each (label, group, decision), where half of each group is positive."""
    positive_rates = np.array([fprs, recalls], float)
    return np.stack([1 - positive_rates, positive_rates], -1) * np.array(shares)[:, None] / 2


def share_certified(constraint, cells, rows, trials):
    compiled = compile_for_groups(constraint, cells.shape[1])
    tables = np.random.default_rng(rows).multinomial(rows, cells.ravel(), trials).astype(float)
    return np.mean([(excess_bounds(Evidence.from_table(compiled, each), CONFIDENCE) <= 0).all() for each in tables])


AT_THE_BOUNDARY = {
    f"recall() >= {0.8 + HAIR}": population([0.3, 0.7], [0.8, 0.8], [0.2, 0.2]),
    f"precision() >= {0.8 + HAIR}": population([0.3, 0.7], [0.8, 0.8], [0.2, 0.2]),
    f"f1() >= {0.8 + HAIR}": population([0.3, 0.7], [0.8, 0.8], [0.2, 0.2]),
    f"equal_opportunity('g', gap_between_groups={0.2 - HAIR})": population([0.3, 0.7], [0.7, 0.9], [0.2, 0.2]),
    f"demographic_parity('g', ratio={0.6 + HAIR})": population([0.3, 0.7], [0.5, 0.8], [0.1, 0.2]),
    f"recall(by='g') >= recall() - {0.16 - HAIR}": population([0.2, 0.8], [0.6, 0.8], [0.2, 0.2]),
}
EQUAL_RECALLS = population([0.15, 0.2, 0.25, 0.4], [0.6] * 4, [0.2] * 4)
RECALL_GAP = "recall(by='g') >= recall() - 0.05"


def share_certified_with_money(rows, trials, spread):
    """Balances are log-normal, and the larger half of them is missed three times as often as the smaller."""
    random = np.random.default_rng(rows)
    large_share = stats.norm.cdf(spread)
    problem = rates.RateProblem("error()", [f"fnr(weight='balance') <= {0.1 + 0.2 * large_share - HAIR}"])
    certified = 0
    for _ in range(trials):
        balance = random.lognormal(0, spread, rows)
        decisions = random.random(rows) > np.where(balance > 1, 0.3, 0.1)
        data = rates.Dataset(np.arange(rows), np.ones(rows, int), {"balance": balance})
        compiled = problem.compile(problem.read(partial(read_rows, CLASSES), data, None), CLASSES)
        certified += certify(Evidence.from_decisions(compiled, decisions.astype(int)), CONFIDENCE).certified
    return certified / trials


TRUE_RECALL = 0.7
"""Of the classifier below. A floor a hair above it is false, so every certificate is."""


def draw_rows(random, rows):
    """The first column is a score, which is above 0 for 70% of the positive rows. The others identify the row."""
    y = random.random(rows) < 0.5
    x = random.normal(size=(rows, 4))
    x[:, 0] += np.where(y, stats.norm.ppf(TRUE_RECALL), -3)
    return x, y


class Memoriser:
    """Decides by the sign of the first column, but knows the label of every row that it was given."""

    def __init__(self, x, y):
        self.labels = dict(zip(map(tuple, x[:, 1:].round(6).tolist()), y.tolist(), strict=True))

    def __call__(self, x):
        keys = map(tuple, x[:, 1:].round(6).tolist())
        return np.array([self.labels.get(key, score > 0) for key, score in zip(keys, x[:, 0], strict=True)], float)


def certifies_overlap(random, overlap, saved):
    """Whether a test file, a share of which is training rows saved with six decimals, gives a false certificate."""
    x, y = draw_rows(random, 1000)
    problem = rates.RateProblem("error()", [f"recall() >= {TRUE_RECALL + HAIR}"])
    classifier = rates.fit(Memoriser(x, y), problem, x, y, solver="thresholds")
    test_x, test_y = draw_rows(random, 1000)
    shared = round(overlap * len(x))
    test_x[:shared] = x[:shared].round(6)
    test_y[:shared] = y[:shared]
    try:
        return (copy.copy(classifier) if saved else classifier).certify(test_x, test_y).certified
    except ks.InputError:
        return False


def fit_with_confidence(random, form):
    """Whether a fit on the scores is certified, and whether its recall on the population is below the floor."""
    rows = 20_000 if form == "declared counts" else 1000
    y = random.random(rows) < 0.5
    scores = random.normal(2.0 * y)
    population_scores = stats.norm.ppf(np.linspace(0, 1, 20_001)[1:-1], 2)
    importance = np.ones_like(population_scores)
    options = {}
    if form == "each row three times":
        scores = np.repeat(scores, 3)
        y = np.repeat(y, 3)
    elif form == "survey weights":
        options["weights"] = np.where(scores < 1.5, 3, 1) * random.integers(100, 2000, rows)
        importance = np.where(population_scores < 1.5, 3, 1)
    else:
        lines, options["counts"] = np.unique(np.c_[(4 * scores).round() / 4, y], axis=0, return_counts=True)
        scores, y = lines.T
        population_scores = (4 * population_scores).round() / 4
    problem = rates.RateProblem("fpr()", ["recall() >= 0.8"])
    with warnings.catch_warnings(action="ignore"):
        seed = int(random.integers(2**31))
        options |= {"confidence": CONFIDENCE, "seed": seed, "on_infeasible": "keep"}
        classifier = rates.fit(None, problem, scores, y, solver="thresholds", **options)
    recall = np.average(classifier.predict(population_scores), weights=importance)
    return classifier.certificate.certified, recall < 0.8


def certifies_at_the_boundary(random, form):
    """Whether new rows in this form give a false certificate for a fixed classifier."""
    floor = TRUE_RECALL + HAIR
    problem = rates.RateProblem("error()", [f"recall() >= {floor}"])
    x, y = draw_rows(random, 400)
    options = {}
    if form == "each row three times":
        x = np.repeat(x, 3, 0)
        y = np.repeat(y, 3)
    elif form == "survey weights":
        options["weights"] = random.lognormal(6, 1, len(y)).round()
    else:
        lines, options["counts"] = np.unique(np.c_[x[:, :2] > 0, y], axis=0, return_counts=True)
        x, y = lines[:, :2] - 0.5, lines[:, 2]
    rows = problem.read(partial(read_rows, CLASSES), rates.Dataset(x, y, **options), None)
    decisions = (rows.x[:, 0] > 0).astype(int)
    return certify(Evidence.from_decisions(problem.compile(rows, CLASSES), decisions), CONFIDENCE).certified


FORMS = ("each row three times", "survey weights", "declared counts")
