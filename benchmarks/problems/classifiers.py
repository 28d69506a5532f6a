"""Public tables for constrained classifiers, their random splits, and the requirements that are put on them."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from karush.estimators import ConstrainedClassifier


class Split(NamedTuple):
    train: pd.DataFrame
    labels: np.ndarray
    test: pd.DataFrame
    test_labels: np.ndarray

    def rate(self, predict, label):
        """The share of positive decisions among the test rows with this label: the recall, or for 0 the FPR."""
        return np.asarray(predict(self.test))[self.test_labels == label].mean()

    def error(self, predict):
        return np.mean(np.asarray(predict(self.test)) != self.test_labels)

    def gap(self, predict, group):
        decisions = pd.Series(np.asarray(predict(self.test), float))
        return np.ptp(decisions.groupby(self.test[group].to_numpy()).mean())


class Task(NamedTuple):
    """`group` is a column of `frame` that no model sees."""

    name: str
    frame: pd.DataFrame
    labels: np.ndarray
    group: str

    def splits(self, count, test_share):
        for seed in range(count):
            parts = train_test_split(self.frame, self.labels, test_size=test_share, random_state=seed)
            train, test, labels, test_labels = parts
            yield Split(train, labels, test, test_labels)

    def parity(self, gap):
        return f"demographic_parity({self.group!r}, gap_between_groups={gap})"

    def fit(self, split, objective, constraints, **options):
        model = ConstrainedClassifier(objective, constraints, withhold=[self.group], **options)
        return model.fit(split.train, split.labels)


def _task(name, frame, labels, group):
    return Task(name, frame, np.asarray(labels, int), group)


def taiwan(run):
    frame = run.table("taiwan-credit.csv.gz")
    return _task("Taiwan credit", frame, frame.pop("default"), "sex")


def law_school(run):
    frame = run.table("law-school.csv.gz")
    frame["race"] = np.where(frame["race"] == "white", "white", "other")
    return _task("Law school", frame, frame.pop("passed"), "race")


def diamond_cuts(run):
    frame = run.table("diamonds.csv.gz")
    return _task("The five cuts of diamonds", frame, pd.factorize(frame.pop("cut"))[0], "color")


def protein(run):
    frame = run.table("protein.csv.gz")
    deviations = frame.pop("y")
    frame["x7"] = frame["x7"] > frame["x7"].median()
    return _task("Protein", frame, deviations > deviations.median(), "x7")


def doctor_visits():
    from statsmodels.datasets import randhie

    frame = randhie.load_pandas().data
    return _task("RAND health insurance", frame, frame.pop("mdvis") > 0, "idp")


def affairs():
    from statsmodels.datasets import fair

    frame = fair.load_pandas().data
    frame["religious"] = frame["religious"] > 2
    return _task("Fair's affairs", frame, frame.pop("affairs") > 0, "religious")


def parity_tasks(run):
    """Each with the largest gap in the positive rate."""
    return [(taiwan(run), 0.01), (law_school(run), 0.03)]
