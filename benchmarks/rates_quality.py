"""How good the default fits are: beside tuned thresholds on Adult, and in certificates on simulated data."""

import sys
import warnings
from pathlib import Path

import harness

OPTIONS = harness.options(__doc__, ["thresholds", "certificates"])
sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import adult  # noqa: E402
import numpy as np  # noqa: E402
from scipy import stats  # noqa: E402
from sklearn.linear_model import LogisticRegression  # noqa: E402

import karush as ks  # noqa: E402
from karush import rates  # noqa: E402

DATA_SETS = 200
PROBLEMS = {
    "recall at 0.8 precision": rates.RateProblem(maximize="recall()", subject_to=["precision() >= 0.8"]),
    "error at 0.07 churn": rates.RateProblem("error()", ["churn('old') <= 0.07"]),
    "error under equalised odds": rates.RateProblem(
        "error()", ["equalized_odds(['sex', 'race'], gap_to_overall=0.05)"]
    ),
}


def against_thresholds():
    """The rival is a logistic regression with the best randomised thresholds, for all rows or for each group."""
    train, _ = adult.load()
    regression = LogisticRegression(max_iter=1000).fit(train.x, train.y)
    old = LogisticRegression(max_iter=1000).fit(train.x[:, :60], train.y).predict(train.x[:, :60])
    models = {
        "linear": lambda: (ks.MLP(hidden=()), "proxy_lagrangian"),
        "64 hidden units": lambda: (ks.MLP(), "proxy_lagrangian"),
        "one threshold": lambda: (regression, ks.create("solver", "thresholds", by=())),
        "thresholds by group": lambda: (regression, "thresholds"),
    }
    for task, problem in PROBLEMS.items():
        for name, make in models.items():
            model, solver = make()
            options = {"groups": train.groups.assign(old=old), "solver": solver, "on_infeasible": "keep"}
            verdict = rates.fit(model, problem, train.x, train.y, **options).verdict
            print(f"{task}, {name}: {verdict.objective:.4f}", "" if verdict.feasible else "(not feasible)", flush=True)


def certificates():
    """A positive row's feature is normal around 1, so a classifier's true recall is an integral."""
    problem = rates.RateProblem("error()", ["recall() >= 0.9"])
    positives = stats.norm.ppf(np.linspace(0, 1, 20_001)[1:-1], 1)
    certified = wrong = 0
    for seed in range(DATA_SETS):
        random = np.random.default_rng(seed)
        y = random.random(5000) < 0.5
        with warnings.catch_warnings(action="ignore"):
            options = {"confidence": 0.95, "seed": seed, "steps": 100, "snapshots": 5}
            classifier = rates.fit(ks.MLP(hidden=()), problem, random.normal(2.0 * y - 1), y, **options)
        (finding,) = classifier.certificate.findings
        certified += classifier.certificate.certified
        wrong += not finding.low <= 0.9 - classifier.decision_probability(positives).mean() <= finding.high
    print(f"Of {DATA_SETS} fits, {certified} are certified, and {wrong} have bounds that miss the true recall.")


if __name__ == "__main__":
    for backend in OPTIONS.backends:
        print(f"On {backend}:")
        with ks.use_backend(backend):
            if "thresholds" in OPTIONS.jobs:
                against_thresholds()
            if "certificates" in OPTIONS.jobs:
                certificates()
