"""How often the requirements of a default fit hold on the population, beside the probability that it states."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.model_selection import train_test_split

from benchmarks.harness import Row
from karush.estimators import ConstrainedClassifier

EXAMPLES = Path(__file__).parents[2] / "examples"
POPULATION_ROWS = 100_000
FITS_BY_ROWS = {500: 60, 2000: 30, 10_000: 6, 50_000: 2}
"""For each problem."""
ADULT_SPLITS = 24
STATED_RANGES = {"below 60%": (0, 0.6), "60% to 89%": (0.6, 0.895), "90% or more": (0.895, 1.01)}


def draw(rows, seed):
    """Features with an interaction, two groups that differ in one, four that differ in another, and P(y | x)."""
    random = np.random.default_rng(seed)
    g = random.random(rows) < 0.35
    x = random.normal(size=(rows, 6))
    x[:, 1] += g
    h = np.digitize(x[:, 2] + random.normal(size=rows), [-1, 0, 1])
    probabilities = expit(1.5 * x[:, 0] + x[:, 1] + 0.5 * x[:, 2] + x[:, 3] * x[:, 4] - 1.2)
    return pd.DataFrame(x).add_prefix("x").assign(g=g, h=h, money=random.lognormal(8, 1, rows)), probabilities


class TrueRates:
    """The rates of some decisions on the population, counted without Karush."""

    def __init__(self, decisions, frame, probabilities):
        self._decisions = decisions
        self._frame = frame
        self.recall = np.average(decisions, weights=probabilities)
        self.recall_by_money = np.average(decisions, weights=probabilities * frame["money"])
        self.precision = probabilities @ decisions / max(decisions.sum(), 1)
        self.recall_by_g = self._by_group("g", probabilities)
        self.recall_by_h = self._by_group("h", probabilities)
        self.positive_rates = self._by_group("g", np.ones(len(frame)))

    def _by_group(self, column, weights):
        groups = self._frame[column]
        return np.bincount(groups, self._decisions * weights) / np.bincount(groups, weights)


PROBLEMS = [
    ("fpr()", ["recall() >= 0.8"], lambda true: true.recall >= 0.8),
    (
        "fpr()",
        ["recall() >= 0.7", "demographic_parity('g', gap_between_groups=0.1)"],
        lambda true: true.recall >= 0.7 and np.ptp(true.positive_rates) <= 0.1,
    ),
    ("error()", ["equal_opportunity('g', gap_between_groups=0.08)"], lambda true: np.ptp(true.recall_by_g) <= 0.08),
    ("error()", ["demographic_parity('g', gap_between_groups=0.03)"], lambda true: np.ptp(true.positive_rates) <= 0.03),
    (
        "error()",
        ["demographic_parity('g', ratio=0.7)"],
        lambda true: true.positive_rates.min() >= 0.7 * true.positive_rates.max(),
    ),
    ("fnr()", ["precision() >= 0.75"], lambda true: true.precision >= 0.75),
    ("fpr()", ["recall(weight='money') >= 0.85"], lambda true: true.recall_by_money >= 0.85),
    ("error()", ["recall(by='h') >= 0.7"], lambda true: true.recall_by_h.min() >= 0.7),
]
"""The objective, the constraints, and whether they hold."""


def simulate(fits_by_rows, problems=PROBLEMS):
    """A line for each fit."""
    population, probabilities = draw(POPULATION_ROWS, 10**6)
    fits = []
    for number, (objective, constraints, holds) in enumerate(problems):
        for rows, count in fits_by_rows.items():
            for seed in range(count):
                frame, of_label = draw(rows, (number, rows, seed))
                labels = np.random.default_rng((number, rows, seed, 1)).random(rows) < of_label
                model = ConstrainedClassifier(objective, constraints, on_infeasible="keep").fit(frame, labels)
                held = holds(TrueRates(model.predict(population), population, probabilities))
                fits.append({"problem": number, "rows": rows, "stated": model.verdict_.assurance.chance, "held": held})
    return pd.DataFrame(fits)


def stated_chances(run):
    fits = simulate(FITS_BY_ROWS)
    for name, (low, high) in STATED_RANGES.items():
        chosen = fits[fits["stated"].between(low, high, inclusive="left")]
        stated, held = chosen[["stated", "held"]].mean()
        value = f"{held:.0%} of {len(chosen)} hold; {stated:.0%} stated"
        misses = abs(held - stated) > 0.1
        yield Row(f"Simulated fits that state {name}", value, goal="Within ten points", misses=misses, tuned=True)
    for rows, chosen in fits[fits["stated"] >= 0.895].groupby("rows"):
        held = chosen["held"].mean()
        case = f"Those that state 90% or more, from {rows:,} rows"
        yield Row(case, f"{held:.0%} of {len(chosen)} hold", goal="85%", misses=held < 0.85, tuned=True)
    yield from _adult()


def _adult():
    train, test = (pd.read_csv(EXAMPLES / "data" / f"adult-{part}.csv.gz") for part in ("train", "test"))
    recalls = []
    for seed in range(30):
        rows = train.sample(1000, random_state=seed)
        model = ConstrainedClassifier("error()", ["recall() >= 0.8"], positive=">50K")
        model.fit(rows.drop(columns="income"), rows["income"])
        recalls.append(model.evaluate(test, test["income"]).requirements[0].value)
    median = np.median(recalls)
    case = "Adult, recall 0.8 from 1,000 rows: median test recall of 30 fits"
    yield Row(case, f"{median:.3f}", goal="0.80 to 0.87", misses=not 0.8 <= median <= 0.87, tuned=True)

    options = tomllib.loads((EXAMPLES / "adult.toml").read_text())["model"]
    del options["kind"]
    model = ConstrainedClassifier(**options).fit(train.drop(columns="income"), train["income"])
    verdict = model.evaluate(test, test["income"])
    yield Row(
        "`examples/adult.toml` on the test file",
        f"Error {verdict.objective:.3f}; {'holds' if verdict.feasible else 'fails'}",
        goal="0.133; holds",
        misses=verdict.objective > 0.133 or not verdict.feasible,
        tuned=True,
    )

    all_rows = pd.concat([train, test], ignore_index=True)
    verdicts = []
    for seed in range(ADULT_SPLITS):
        train, test = train_test_split(all_rows, test_size=len(test), random_state=seed)
        model = ConstrainedClassifier(**options).fit(train.drop(columns="income"), train["income"])
        verdicts.append(model.evaluate(test, test["income"]))
    error = np.mean([each.objective for each in verdicts])
    value = f"Error {error:.3f}; holds in {sum(each.feasible for each in verdicts)} of {ADULT_SPLITS}"
    yield Row("The same job on random splits of both files", value, tuned=True)
