"""Times what no peer is raced on: the command line, the estimators, every solver and selector, files and reports."""

import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from itertools import islice
from pathlib import Path

import harness

OPTIONS = harness.options(
    __doc__, ["commands", "rates", "components", "groups", "wide", "sparse", "estimators", "large"]
)

import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
from scipy import sparse  # noqa: E402

import karush as ks  # noqa: E402
from karush import rates  # noqa: E402
from karush.estimators import ConstrainedClassifier, DIGLMClassifier, DIGLMRegressor  # noqa: E402

EQUAL_RECALL = "recall(by='group') >= recall() - 0.1"
PROBLEM = rates.RateProblem("error()", [EQUAL_RECALL])
DIGLM = {"steps": 100, "layers": 2}
"""Short and shallow, so that the time is mostly what surrounds the training."""
JOB = """
[data]
train = "rows.csv"
target = "y"
[model]
"""


def show(job, function, calls=1):
    """Print the time of the first call and, with more `calls`, the median of the others. Returns the result."""
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    later = f"{np.median(times[1:]) * 1e3:,.2f} ms" if calls > 1 else ""
    print(f"| {job} | {ks.get_backend().name} | {times[0] * 1e3:,.0f} ms | {later} |", flush=True)
    return result


def arrays(rows, features=10, groups=4):
    random = np.random.default_rng(0)
    x, group = random.normal(size=(rows, features)).astype(np.float32), np.arange(rows) % groups
    y = x[:, 0] + x[:, 1] * (group % 2) + random.normal(size=rows) > 0
    return x, y, {"group": group}


def frame(rows, features=6, groups=4):
    x, y, columns = arrays(rows, features, groups)
    text = {"group": np.char.add("group ", columns["group"].astype(str)), "shop": np.where(x[:, 2] > 0, "East", "West")}
    return pd.DataFrame(x).add_prefix("x").assign(**text), y


def fit(x, y, groups, model=None, **options):
    return rates.fit(model or ks.MLP(hidden=()), PROBLEM, x, y, groups=groups, on_infeasible="keep", **options)


def three_estimators(y):
    amounts = y + np.random.default_rng(1).normal(size=len(y))
    yield ConstrainedClassifier(subject_to=[EQUAL_RECALL], on_infeasible="keep"), y
    yield DIGLMClassifier(**DIGLM), y
    yield DIGLMRegressor(**DIGLM), amounts


def commands(folder):
    """Each is a new process, so its time includes every import."""

    def karush(*words):
        return partial(subprocess.run, [sys.executable, "-m", "karush", *words], cwd=folder, check=True, stdout=-1)

    x, y = frame(1000)
    x.assign(y=y).to_csv(folder / "rows.csv", index=False)
    x[:1].to_csv(folder / "row.csv", index=False)
    (folder / "constrained.toml").write_text(f'{JOB}kind = "constrained"\nsubject_to = ["{EQUAL_RECALL}"]')
    (folder / "diglm.toml").write_text(JOB + 'kind = "diglm"\nsteps = {steps}\nlayers = {layers}'.format(**DIGLM))
    backend = "--backend", ks.get_backend().name
    framework = [sys.executable, "-c", f"import {backend[1]}"]
    show("Importing the framework alone", partial(subprocess.run, framework, check=True, capture_output=True))
    show("karush --help", karush("--help"))
    show("karush plugins", karush("plugins"))
    for kind in ("constrained", "diglm"):
        show(f"karush fit, {kind}, 1,000 rows", karush("fit", f"{kind}.toml", *backend))
        show(f"karush predict, {kind}, one row", karush("predict", f"{kind}.karush", "row.csv", *backend))
    show("karush evaluate, 1,000 rows", karush("evaluate", "constrained.karush", "rows.csv", *backend))
    show("karush sample, one row", karush("sample", "diglm.karush", "--rows", "1", *backend))


def small_rates(folder):
    x, y, groups = arrays(200)
    classifier = show("rates.fit, 200 rows", lambda: fit(x, y, groups, ks.MLP()), 2)
    show("predict, one row", lambda: classifier.predict(x[:1]), 20)
    show("decision_probability, one row", lambda: classifier.decision_probability(x[:1]), 20)
    show("evaluate, 200 rows", lambda: classifier.evaluate(x, y, groups=groups), 5)
    show("certify, 200 rows", lambda: classifier.certify(x + 1e-3, y, groups=groups), 5)
    show("save", lambda: classifier.save(folder / "model.karush"), 5)
    show("load", lambda: ks.load(folder / "model.karush"), 5)


def components(_):
    x, y, groups = arrays(10_000)
    show(
        "solver gradient, 10,000 rows",
        lambda: rates.fit(ks.MLP(()), rates.RateProblem("error()"), x, y, solver="gradient"),
    )
    show("solver thresholds", lambda: rates.fit(None, PROBLEM, x[:, 0], y, groups=groups, solver="thresholds"))
    for solver in ("lagrangian", "augmented_lagrangian", "proxy_lagrangian"):
        classifier = show(f"solver {solver}", partial(fit, x, y, groups, solver=solver))
    for selector in ks.available("selector"):
        show(f"selector {selector}", partial(classifier.reselect, selector))


def many_groups(folder):
    x, y, groups = arrays(100_000, groups=1000)
    options = {"groups": groups, "solver": "thresholds", "on_infeasible": "keep"}
    fitted = {
        "thresholds": show("1,000 groups, thresholds", lambda: rates.fit(None, PROBLEM, x[:, 0], y, **options)),
        "default": show("1,000 groups, default solver", lambda: fit(x, y, groups)),
    }
    for (name, classifier), rows in zip(fitted.items(), (x[:, 0], x), strict=True):
        one = {"group": groups["group"][:1]}
        show(f"1,000 groups, {name}: one row", partial(classifier.predict, rows[:1], groups=one), 5)
        show(f"1,000 groups, {name}: evaluate", partial(classifier.evaluate, rows, y, groups=groups))
        show(f"1,000 groups, {name}: certify", partial(classifier.certify, rows + 1e-3, y, groups=groups))
        show(f"1,000 groups, {name}: save", partial(classifier.save, folder / "model.karush"))
        show(f"1,000 groups, {name}: load", partial(ks.load, folder / "model.karush"))


def use_estimators(label, x, y, folder, count=2, files=True):
    for estimator, labels in islice(three_estimators(y), count):
        name = f"{type(estimator).__name__}, {label}"
        show(f"{name}: fit", partial(estimator.fit, x, labels))
        show(f"{name}: predict", partial(estimator.predict, x))
        show(f"{name}: predict one row", partial(estimator.predict, x[:1]), 10)
        if files:
            show(f"{name}: save", partial(estimator.save, folder / "model.karush"))
            show(f"{name}: load", partial(ks.load, folder / "model.karush"))
            show(f"{name}: report", partial(write_report, estimator, x, labels, folder / "page.html"))


def write_report(estimator, x, y, path):
    estimator.report(x, y).save(path)


def wide(folder):
    x, y, groups = arrays(10_000, features=200)
    show("rates.fit, 200 features", lambda: fit(x, y, groups, ks.MLP()))
    use_estimators("200 features", *frame(10_000, features=200), folder, files=False)


def one_hot(_):
    rows, columns, levels = 20_000, 10, 100
    codes = np.random.default_rng(0).integers(levels, size=(rows, columns))
    places = (codes + levels * np.arange(columns)).ravel()
    x = sparse.csr_array((np.ones(len(places), np.float32), places, np.arange(rows + 1) * columns))
    y = codes[:, 0] + codes[:, 1] > levels
    show("rates.fit, 1,000 sparse columns", lambda: fit(x, y, {"group": codes[:, 2] % 4}))
    estimator = ConstrainedClassifier(subject_to=["recall() >= 0.8"])
    show("ConstrainedClassifier, 1,000 sparse columns: fit", lambda: estimator.fit(x, y))
    show("ConstrainedClassifier, 1,000 sparse columns: predict", lambda: estimator.predict(x))
    show("ConstrainedClassifier, 1,000 sparse columns: predict one row", lambda: estimator.predict(x[:1]), 10)


def small_estimators(folder):
    use_estimators("200 rows", *frame(200), folder, count=3)


def large(folder):
    x, y = frame(200_000)
    use_estimators("200,000 rows", x, y, folder)


JOBS = {
    "commands": commands,
    "rates": small_rates,
    "components": components,
    "groups": many_groups,
    "wide": wide,
    "sparse": one_hot,
    "estimators": small_estimators,
    "large": large,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| Job | Backend | First call | Later calls |\n|---|---|---|---|")
    for backend in OPTIONS.backends:
        with ks.use_backend(backend), tempfile.TemporaryDirectory() as scratch:
            ks.get_backend()
            for job in OPTIONS.jobs:
                JOBS[job](Path(scratch))
