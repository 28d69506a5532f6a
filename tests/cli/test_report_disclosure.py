"""A report gives away no group that is too small to hide a row, directly or by subtraction."""

import json

import numpy as np
import pandas as pd
import pytest

from karush.estimators import ConstrainedClassifier, DIGLMClassifier
from karush.report import group_rates
from karush.report.disclosure import MIN_ROWS

CLASSES = np.array([0, 1])


def table(groups, y=None, weights=None, counts=None):
    rows = len(next(iter(groups.values())))
    y = np.arange(rows) % 2 if y is None else y
    decisions = np.random.default_rng(0).integers(2, size=rows)
    lines = group_rates(y, decisions, CLASSES, groups, weights, counts)
    return {(line.column, line.group): line for line in lines if line.column}


def test_a_lone_row_takes_the_next_smallest_group_with_it():
    town = np.repeat(["a", "b", "c", "lone"], [60, 40, 50, 1])
    assert list(table({"town": town})) == [("town", "a"), ("town", "c")]


def test_small_groups_that_hide_each_other_cost_no_other():
    town = np.repeat(["a", "b", "x", "y", "z"], [60, 40, 4, 4, 4])
    assert list(table({"town": town})) == [("town", "a"), ("town", "b")]


def test_a_weight_does_not_hide_a_row_but_a_count_does():
    town = np.repeat(["a", "b", "c"], [60, 40, 2])
    heavy = np.where(town == "c", 1000.0, 1.0)
    assert ("town", "c") not in table({"town": town}, weights=heavy)
    assert ("town", "c") in table({"town": town}, counts=heavy)


def test_two_columns_that_differ_by_one_row_are_not_both_shown():
    sex = np.repeat(["f", "m"], 50)
    title = np.repeat(["Ms", "Mr"], [49, 51])
    assert list(table({"sex": sex, "title": title})) == [("sex", "f"), ("sex", "m")]
    assert len(table({"sex": sex, "title": np.repeat(["Ms", "Mr"], 50)})) == 4


def test_towns_that_add_up_to_a_region_but_for_one_row_are_not_all_shown():
    town = np.repeat(["a", "b", "c", "d"], [30, 40, 50, 60])
    region = np.repeat(["north", "south"], [71, 109])
    shown = {group for column, group in table({"region": region, "town": town}) if column == "town"}
    assert shown
    assert not {"a", "b"} <= shown
    assert not {"c", "d"} <= shown


def test_a_group_with_one_positive_shows_only_its_share_of_positive_decisions():
    town = np.repeat(["a", "b", "c"], [60, 50, 40])
    y = np.where(town == "c", 0, np.arange(150) % 2)
    y[-1] = 1
    lines = table({"town": town}, y)
    shown = {group: [name for name, share in line.rates.items() if share] for (_, group), line in lines.items()}
    assert shown["b"] == shown["c"] == ["Positive decisions"]
    assert len(shown["a"]) == 4


@pytest.mark.parametrize("seed", range(30))
def test_what_is_left_of_the_total_is_never_a_few_rows(seed):
    random = np.random.default_rng(seed)
    town = random.zipf(1.6, 300) % 12
    y = (random.random(300) < 0.3).astype(int)
    lines = table({"town": town}, y)
    with_line = [group for _, group in lines]
    with_recall = [group for (_, group), line in lines.items() if line.rates["Recall"]]
    visible = [town == group for group in with_line] + [~np.isin(town, with_line)]
    by_label = [town == group for group in with_recall] + [~np.isin(town, with_recall)]
    visible += [rows & (y == label) for rows in by_label for label in CLASSES]
    assert not [rows.sum() for rows in visible if 0 < rows.sum() < MIN_ROWS]


def people(seed, rows=400):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"score": random.normal(size=rows), "town": random.choice(["Bath", "York", "Hull"], rows)})
    return frame, (frame["score"] + random.normal(size=rows) > 0).astype(int)


def everything_in(report):
    return report.html() + str(report) + json.dumps([each.summary() for each in report.assessments])


def test_a_requirement_on_one_row_is_judged_but_neither_named_nor_counted():
    frame, y = people(0)
    model = ConstrainedClassifier(subject_to=["positive_rate(by='town') >= 0.2"], steps=50).fit(frame, y)
    assert "Bath" in everything_in(model.report(*people(1)))
    fresh, labels = people(1)
    fresh.loc[0] = [-5.0, "Lonetown"]
    report = model.report(fresh, labels)
    assert "Lonetown" not in everything_in(report)
    assert "The requirements do not hold" in report.html()
    summary = report.assessments[0].summary()
    assert (summary["feasible"], summary["figures_withheld"]) == (False, True)
    assert np.isnan([*summary["violations"].values(), *(each["decided"] for each in summary["requirements"])]).all()


def test_a_group_that_was_small_in_the_fit_is_not_named_or_drawn():
    frame, y = people(0)
    frame.loc[0] = [5.0, "Lonetown"]
    model = ConstrainedClassifier(subject_to=["positive_rate(by='town') >= 0.2"], steps=50).fit(frame, y)
    report = model.report(*people(1))
    assert "Lonetown" not in everything_in(report)
    assert "<img" not in report.html()


def test_no_bar_of_a_histogram_is_a_few_rows():
    frame, y = people(0, rows=90)
    frame.loc[0, "score"] = 40.0
    assessment = DIGLMClassifier(layers=1, steps=5).fit(frame, y).assess(frame, y)
    for marginal in assessment.samples.marginals:
        rows = np.rint(marginal.data * len(frame))
        assert rows.sum() > 70
        assert not ((rows > 0) & (rows < MIN_ROWS)).any()
        assert marginal.edges.max() < 20
    assert (assessment.reliability, assessment.rejection, assessment.effects) == (None, None, [])
