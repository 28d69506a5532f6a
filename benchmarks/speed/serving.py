"""One row of Adult through a saved estimator, beside LightGBM's scikit-learn class on a frame of one row."""

import tempfile
from itertools import cycle
from pathlib import Path

import pandas as pd

import karush as ks
from benchmarks.harness import race
from karush.estimators import ConstrainedClassifier

ADULT = Path(__file__).parents[2] / "examples" / "data" / "adult-train.csv.gz"
CALLS = 200
MODELS = {
    "under a floor on recall": ["recall() >= 0.7"],
    "under equal opportunity": ["recall(by='sex') >= recall() - 0.05"],
}
"""The second also estimates the group, and so has three times the models to run."""


def saved_and_loaded(estimator):
    with tempfile.TemporaryDirectory() as folder:
        estimator.save(Path(folder, "model.karush"))
        return ks.load(Path(folder, "model.karush"))


def each_in_turn(model, rows):
    """Each call gets another row."""
    endless = cycle(rows)
    return lambda: model.predict(next(endless))


def one_row(run):
    from lightgbm import LGBMClassifier

    frame = pd.read_csv(ADULT)
    y = frame.pop("income")
    categories = frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))
    peer = LGBMClassifier(verbose=-1, n_jobs=1).fit(categories, y)
    frames = [categories.iloc[[row]] for row in range(CALLS)]
    for name, constraints in MODELS.items():
        model = saved_and_loaded(ConstrainedClassifier(subject_to=constraints, positive=">50K").fit(frame, y))
        for form, rows in {"a dict": frame[:CALLS].to_dict("records"), "a frame": frames}.items():
            case = f"Trees {name}, from {form}"
            yield race(case, each_in_turn(model, rows), "LightGBM", each_in_turn(peer, frames), calls=CALLS, rounds=5)
