"""Default constrained fits on rows that they never saw: their quality, their stated chances, and their certificates.

The jobs "lenders", "parity" and "certificates" need --data, a folder with taiwan-credit.csv.gz and law-school.csv.gz.
"""

import sys
import tomllib
import warnings
from pathlib import Path

import harness

OPTIONS = harness.options(__doc__, ["lenders", "parity", "simulated", "networks", "adult", "certificates", "speed"])

import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
import rates_peers  # noqa: E402
from scipy.special import expit  # noqa: E402
from sklearn.model_selection import train_test_split  # noqa: E402

from karush.estimators import ConstrainedClassifier  # noqa: E402

EXAMPLES = Path(__file__).parents[1] / "examples"
TABLES = {"Taiwan": ("taiwan-credit.csv.gz", "default", "sex"), "Law school": ("law-school.csv.gz", "passed", "race")}
POPULATION_ROWS = 150_000
SIMULATED = {
    "floor": ("fpr()", ["recall() >= 0.8"]),
    "floor and gap": ("fpr()", ["recall() >= 0.7", "demographic_parity('g', gap_between_groups=0.1)"]),
    "gap": ("error()", ["equal_opportunity('g', gap_between_groups=0.08)"]),
    "ratio": ("error()", ["demographic_parity('g', ratio=0.7)"]),
    "precision": ("fnr()", ["precision() >= 0.75"]),
    "floor by money": ("fpr()", ["recall(weight='money') >= 0.85"]),
    "four floors": ("error()", ["recall(by='h') >= 0.7"]),
}


def by_group(decisions, weights, groups):
    return np.bincount(groups, decisions * weights) / np.bincount(groups, weights)


def positive_rates(decisions, frame):
    return by_group(decisions, np.ones(len(frame)), frame["g"])


HOLDS = {
    "floor": lambda d, p, _: d @ p >= 0.8 * p.sum(),
    "floor and gap": lambda d, p, frame: d @ p >= 0.7 * p.sum() and np.ptp(positive_rates(d, frame)) <= 0.1,
    "gap": lambda d, p, frame: np.ptp(by_group(d, p, frame["g"])) <= 0.08,
    "ratio": lambda d, _, frame: positive_rates(d, frame).min() >= 0.7 * positive_rates(d, frame).max(),
    "precision": lambda d, p, _: d @ p >= 0.75 * d.sum(),
    "floor by money": lambda d, p, frame: d @ (p * frame["money"]) >= 0.85 * p @ frame["money"],
    "four floors": lambda d, p, frame: by_group(d, p, frame["h"]).min() >= 0.7,
}
"""The same constraints on the population, from its decisions and its probabilities of a positive label."""


def splits(table, count, test_share):
    """Each is the training rows and labels, then the test rows and labels."""
    file, target, group = TABLES[table]
    frame = pd.read_csv(OPTIONS.data / file)
    if group == "race":
        frame[group] = np.where(frame[group] == "white", "white", "other")
    y = frame.pop(target)
    for seed in range(count):
        X, X_test, y_train, y_test = train_test_split(frame, y, test_size=test_share, random_state=seed)
        yield X, y_train, X_test, y_test


def parity_gap(decisions, groups):
    return np.ptp(pd.Series(np.asarray(decisions, float)).groupby(np.asarray(groups)).mean())


def two_requirements(table, floor, gap, **options):
    constraints = [f"recall() >= {floor}", f"demographic_parity({TABLES[table][2]!r}, gap_between_groups={gap})"]
    return ConstrainedClassifier("fpr()", constraints, **options)


def parity_only(table, gap, **options):
    return ConstrainedClassifier(
        "error()", [f"demographic_parity({TABLES[table][2]!r}, gap_between_groups={gap})"], **options
    )


def lenders():
    """Least FPR under a recall floor and a gap in the positive rate."""
    for table, floor, gap, assurance, count, test_share in (
        ("Taiwan", 0.6, 0.02, 0.9, 8, 0.5),
        ("Law school", 0.7, 0.05, 0.9, 8, 0.5),
        ("Taiwan", 0.6, 0.02, None, 6, 0.3),
    ):
        verdicts = [
            two_requirements(table, floor, gap, assurance=assurance).fit(X, y).evaluate(X_test, y_test)
            for X, y, X_test, y_test in splits(table, count, test_share)
        ]
        fpr = np.mean([each.objective for each in verdicts])
        held = sum(each.feasible for each in verdicts)
        recall, found_gap = np.mean([[line.value for line in each.requirements] for each in verdicts], 0)
        print(
            f"{table}, assurance {assurance}: FPR {fpr:.2%}, both hold in {held} of {count}, recall {recall:.3f}, "
            f"gap {found_gap:.4f}, by lot {max(each.lot_share for each in verdicts):.0%}",
            flush=True,
        )


def parity():
    """Least error under a parity gap with no margin, beside the peers if they are installed."""
    for table, gap in (("Taiwan", 0.01), ("Law school", 0.03)):
        group = TABLES[table][2]
        fits = {"Karush": lambda X, y, table=table, gap=gap: parity_only(table, gap, assurance=None).fit(X, y).predict}
        fits |= {
            name: lambda X, y, peer=peer, group=group, gap=gap: peer(X, y, group, gap)
            for name, peer in rates_peers.installed_blind_peers().items()
        }
        for name, fit in fits.items():
            results = []
            for X, y, X_test, y_test in splits(table, 6, 0.3):
                decisions = fit(X, y)(X_test)
                results.append((np.mean(decisions != y_test), parity_gap(decisions, X_test[group])))
            error, found_gap = np.mean(results, 0)
            print(f"{table}, parity {gap}, {name}: error {error:.2%}, gap {found_gap:.4f}", flush=True)


def population(rows, seed):
    """Features with an interaction, two groups that differ in one, four that differ in another, and P(y | x)."""
    random = np.random.default_rng(seed)
    g = random.random(rows) < 0.35
    x = random.normal(size=(rows, 6))
    x[:, 1] += g
    h = np.digitize(x[:, 2] + random.normal(size=rows), [-1, 0, 1])
    probabilities = expit(1.5 * x[:, 0] + x[:, 1] + 0.5 * x[:, 2] + x[:, 3] * x[:, 4] - 1.2)
    return pd.DataFrame(x).add_prefix("x").assign(g=g, h=h, money=random.lognormal(8, 1, rows)), probabilities


def simulate(sizes, **options):
    """For each problem and size, the share of fits that hold on the population, beside the chance that they state."""
    fresh, probabilities = population(POPULATION_ROWS, 10**6)
    stated, held = [], []
    for name, (objective, constraints) in SIMULATED.items():
        cells = []
        for rows, fits in sizes.items():
            for seed in range(fits):
                X, chances = population(rows, (seed, rows, len(stated)))
                y = np.random.default_rng((seed, rows, len(stated), 1)).random(rows) < chances
                model = ConstrainedClassifier(objective, constraints, on_infeasible="keep", **options).fit(X, y)
                stated.append(model.verdict_.assurance.chance)
                held.append(HOLDS[name](model.predict(fresh), probabilities, fresh))
            cells.append(f"{np.mean(held[-fits:]):.0%} ({np.mean(stated[-fits:]):.0%})")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    stated, held = np.array(stated), np.array(held)
    for low, high in ((0, 0.6), (0.6, 0.8), (0.8, 0.895), (0.895, 1.01)):
        chosen = (stated >= low) & (stated < high)
        if chosen.any():
            print(f"{chosen.sum()} fits state {stated[chosen].mean():.1%}, and {held[chosen].mean():.1%} of them hold")


def simulated():
    simulate({500: 40, 2000: 30, 10_000: 15, 50_000: 5})


def networks():
    simulate({2000: 12, 10_000: 8}, hidden=(16,))


def adult():
    """A recall floor from 1,000 rows, and the example's job under ten seeds."""
    train, test = (pd.read_csv(EXAMPLES / "data" / f"adult-{part}.csv.gz") for part in ("train", "test"))
    recalls = []
    for seed in range(40):
        rows = train.sample(1000, random_state=seed)
        model = ConstrainedClassifier("error()", ["recall() >= 0.8"], positive=">50K")
        model.fit(rows.drop(columns="income"), rows["income"])
        recalls.append(model.evaluate(test, test["income"]).requirements[0].value)
    share = np.mean(np.array(recalls) >= 0.8)
    print(f"Adult, 1,000 rows: median recall {np.median(recalls):.3f}, at least 0.8 in {share:.0%}")
    job = tomllib.loads((EXAMPLES / "adult.toml").read_text())["model"]
    del job["kind"]
    for seed in range(10):
        model = ConstrainedClassifier(**job, random_state=seed).fit(train.drop(columns="income"), train["income"])
        verdict = model.evaluate(test, test["income"])
        worst = max(verdict.violations.values())
        print(f"The Adult job, seed {seed}: error {verdict.objective:.4f}, worst violation {worst:+.4f}", flush=True)


def certificates():
    """Least FPR with a certified recall of 0.8."""
    results = []
    for X, y, X_test, y_test in splits("Taiwan", 24, 0.3):
        model = ConstrainedClassifier("fpr()", ["recall() >= 0.8"], confidence=0.95, withhold=["sex"]).fit(X, y)
        both = model.predict(X_test), rates_peers.umbrella(X, y, "sex", 0.8, 0.95)(X_test)
        results.append(
            [model.certificate_.certified, *(each[y_test == label].mean() for each in both for label in (0, 1))]
        )
    certified, fpr, recall, peer_fpr, peer_recall = np.mean(results, 0)
    print(f"Taiwan: {certified:.0%} of 24 fits are certified, with FPR {fpr:.2%} and recall {recall:.3f}")
    print(f"The Neyman-Pearson umbrella has FPR {peer_fpr:.2%} and recall {peer_recall:.3f}", flush=True)


def speed():
    """Whole fits from a data frame."""
    harness.header()
    for table, gap in (("Taiwan", 0.01), ("Law school", 0.03)):
        X, y, X_test, y_test = next(splits(table, 1, 0.3))
        group = TABLES[table][2]
        for job, assurance, peer_name, rounds in (("R4", 0.9, "Fairlearn", 1), ("R5", None, "OxonFair", 5)):
            peer = rates_peers.installed_blind_peers()[peer_name]
            harness.race(
                f"{job}, {table}",
                lambda: parity_only(table, gap, assurance=assurance).fit(X, y).predict,  # noqa: B023
                peer_name,
                lambda: peer(X, y, group, gap),  # noqa: B023
                rounds=rounds,
                accuracy=lambda predict: f"error {np.mean(predict(X_test) != y_test):.4f}",  # noqa: B023
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in OPTIONS.jobs:
        getattr(sys.modules[__name__], name)()
