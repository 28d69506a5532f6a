"""What a fitted classifier's report shares with an audit's: the matrix, the impact ratio, and the words."""

import datetime
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix

import karush as ks
from karush.estimators import ConstrainedClassifier

RULE = "recall() >= 0.8"


def people(seed, rows=800):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"score": random.normal(size=rows), "town": random.choice(["Bath", "York"], rows)})
    return frame, (frame["score"] + random.normal(size=rows) > 0).astype(int)


@pytest.fixture(scope="module")
def model():
    return ConstrainedClassifier(subject_to=[RULE, "positive_rate(by='town') >= 0.1"], model="linear").fit(*people(0))


def with_recall(model, hits, misses):
    """New rows on which the model has so many true positives and false negatives."""
    frame, _ = people(1)
    decided = model.predict(frame)
    y = np.zeros(len(frame), int)
    y[np.flatnonzero(decided == 1)[:hits]] = 1
    y[np.flatnonzero(decided == 0)[:misses]] = 1
    return frame, y


def test_the_matrix_the_impact_ratio_and_the_chances(model):
    frame, y = people(1)
    report = model.report(frame, y)
    summary = report.assessments[0].summary()
    shares = pd.Series(model.predict(frame)).groupby(frame["town"]).mean()
    assert summary["confusion_matrix"]["rows"] == confusion_matrix(y, model.predict(frame)).tolist()
    assert [line["impact_ratio"] for line in summary["groups"][1:]] == pytest.approx(list(shares / shares.max()))
    for words in ("Impact ratio", f"{shares.min() / shares.max():.3f}", "Confusion matrix", "Decision: 1"):
        assert (words in report.html(), words in str(report)) == (True, True)
    assert f'"Chance">{model.verdict_.assurance.chances[RULE]:.0%}<' in report.html()


def test_a_miss_within_the_noise_is_no_violation(model):
    near, far = (model.report(*with_recall(model, hits, 100 - hits)) for hits in (78, 50))
    for words in ("inconclusive", "past the limit, but within the noise"):
        assert [words in text for text in (near.html(), str(near), far.html(), str(far))] == [True, True, False, False]
    assert ('<header class="unsure">' in near.html(), '<header class="bad">' in far.html()) == (True, True)


def test_a_job_says_what_was_fitted_on_what_and_names_no_small_group(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, y = people(0)
    frame.loc[:2, "town"] = "Lonetown"
    frame.assign(y=y).to_csv("people.csv", index=False)
    options = 'kind = "constrained"\nmodel = "linear"\nsubject_to = ["positive_rate(by=\'town\') <= 1"]\n'
    Path("job.toml").write_text(f'[data]\ntrain = "people.csv"\ntarget = "y"\n[model]\n{options}')
    days = {datetime.datetime.now(datetime.UTC).date().isoformat()}
    printed = command("fit", "job.toml", "--json").out
    days.add(datetime.datetime.now(datetime.UTC).date().isoformat())
    assert json.loads(printed)["train"]["figures_withheld"]
    assert "Lonetown" not in printed + Path("job.html").read_text()
    page = ks.load("job.karush").report(*people(1)).html()
    assert "Lonetown" not in page
    assert any(f"It was fitted on 800 rows of people.csv, on {day}." in page for day in days)
    assert ("<li>number: score</li>" in page, "<li>no feature: town</li>" in page) == (True, True)
