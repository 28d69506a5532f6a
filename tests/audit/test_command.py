"""`karush audit`, its page, and what they withhold."""

import base64
import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from karush import rates
from karush.report import audit_report
from karush.toolkit.tables.files import chunk

PARITY = "demographic_parity('sex', gap_between_groups=0.1)"
RECALL = "recall(where='age >= 40') >= 0.7"
ROLES = ["--decision", "decided", "--target", "label", "--positive", "yes", "--period", "month"]


def loans(rows=3000):
    random = np.random.default_rng(0)
    y = random.random(rows) < 0.4
    columns = {
        "month": random.choice(["Nov 2023", "Dec 2023", "Jan 2024"], rows),
        "sex": random.choice(["F", "M"], rows),
        "age": random.integers(18, 80, rows),
        "decided": np.where(random.normal(2.0 * y) > 1, "yes", "no"),
        "label": np.where(y, "yes", "no"),
    }
    frame = pd.DataFrame(columns)
    frame.loc[frame["month"] == "Jan 2024", "label"] = None
    return frame


@pytest.fixture
def audit(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def audit(frame, *options, rules=(PARITY, RECALL), **saving):
        frame.to_csv("loans.csv", index=False, **saving)
        return command(
            "audit", "loans.csv", *ROLES, *(word for rule in rules for word in ("--require", rule)), *options
        )

    return audit


def test_the_summary_equals_pandas(audit):
    frame = loans()
    found = json.loads(audit(frame, "--json").out)
    shares = (frame["decided"] == "yes").groupby(frame["sex"]).mean()
    older = frame[(frame["age"] >= 40) & (frame["label"] == "yes")]
    recall = (older["decided"] == "yes").groupby(older["month"]).mean()
    assert (found["status"], found["periods"]) == ("certified", ["Nov 2023", "Dec 2023", "Jan 2024"])
    assert list(found["rules"][0]["rates"].values()) == pytest.approx(shares.tolist())
    assert found["rules"][1]["findings"][0]["by_period"]["value"] == [recall["Nov 2023"], recall["Dec 2023"], None]
    assert [line["impact_ratio"] for line in found["groups"][1:3]] == pytest.approx((shares / shares.max()).tolist())
    assert found["confusion_matrix"]["rows"] == pd.crosstab(frame["label"], frame["decided"]).to_numpy().tolist()


def test_chunks_and_spellings_change_nothing(audit, monkeypatch):
    frame = loans()
    clean = audit(frame, "--json").out
    monkeypatch.setattr(chunk, "CHUNK_CELLS", 2000)
    frame.loc[2000:, "decided"] = frame["decided"].str.upper()
    frame.loc[2500:, "sex"] = frame["sex"].str.lower() + " "
    assert audit(frame, "--json", sep=";", na_rep="N/A", encoding="utf-16").out == clean


@pytest.mark.parametrize(
    ("limit", "status", "codes"),
    [(0.6, "certified", [0, 0]), (0.43, "inconclusive", [0, 4]), (0.3, "violated", [4, 4])],
)
def test_exit_codes(audit, limit, status, codes):
    results = [audit(loans(), *options, rules=[f"positive_rate() <= {limit}"]) for options in ([], ["--prove"])]
    assert [result.code for result in results] == codes
    assert results[0].out.startswith(status.capitalize())


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("decided", "", "Line 9, column 'decided'"),
        ("month", "", "Line 9, column 'month'"),
        ("age", "old", "Line 9, column 'age'"),
        ("label", "pending", "'pending'"),
    ],
)
def test_a_bad_cell_is_named(audit, column, cell, message):
    frame = loans(200).astype(object)
    frame.loc[7, column] = cell
    result = audit(frame)
    assert (result.code, message in result.err) == (2, True), result.err


def test_it_imports_no_framework(tmp_path):
    loans(200).to_csv(tmp_path / "loans.csv")
    words = ["-X", "importtime", "-m", "karush", "audit", tmp_path / "loans.csv", *ROLES, "--require", PARITY]
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "numpy" in imported
    assert not imported & {"torch", "tensorflow", "keras", "numba", "sklearn", "matplotlib"}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.pictures = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.pictures.append(base64.b64decode(dict(attributes)["src"].partition(",")[2]).decode())

    def handle_data(self, data):
        self.text += data


def test_the_page_has_the_terminals_words_and_names_stay_text(audit):
    hostile = "<script>$\\frac{$</script>"
    frame = loans().rename(columns={"sex": hostile}).replace({"F": f"{hostile}\x1b[2J\u202e"})
    frame["month"] = frame["month"].map({"Nov 2023": "<b>$_^ 1", "Dec 2023": "<b>$_^ 2", "Jan 2024": "<b>$_^ 3"})
    rules = ["positive_rate() <= 0.43", "recall() >= 0.95", f"positive_rate(by={hostile!r}) <= 0.9"]
    printed = audit(frame, "--report", "audit.html", rules=rules).out
    page = Page(Path("audit.html").read_text())
    assert (hostile in page.text, page.tags & {"script", "b"}, "\x1b" in page.text + printed) == (True, set(), False)
    assert "\u202e" not in page.text + printed
    assert len(page.pictures) == 4
    assert not any("<b>" in picture for picture in page.pictures)
    words = ["past the limit, but within the noise", "alarm in <b>$_^ 1", "Impact ratio", "Confusion matrix"]
    for expected in [*printed.splitlines()[:2], *words, *re.findall(r"\d\.\d{3,4}", printed)]:
        assert expected in printed
        assert expected in page.text


def test_a_small_group_is_withheld_everywhere():
    frame = loans()
    frame.loc[:2, "sex"] = "Ada Lovelace"
    rules = ["positive_rate(by='sex') <= 0.9", "positive_rate() <= 0.9"]
    result = rates.audit(rules, frame["decided"], groups=frame, positive="yes", period="month")
    report = audit_report(result)
    summary = report.assessments[0].summary()
    shown = f"{result}{report}{report.html()}{summary}"
    assert ("Lovelace" in shown, "small group 1" in shown) == (False, True)
    assert [rule["figures_withheld"] for rule in summary["rules"]] == [True, False]
    assert not any(f"{each.value:.4f}" in shown for each in result.findings[:3])
    assert len([line for line in summary["groups"] if line["column"] == "sex"]) == 1


def test_a_small_period_cannot_be_found_by_subtraction():
    groups = {"t": [1, 1, 2, 2, 3, 3, 4]}
    result = rates.audit(
        "positive_rate() <= 0.9", [0, 1] * 3 + [1], groups=groups, counts=[30, 10, 9, 9, 20, 20, 1], period="t"
    )
    (rule,) = audit_report(result).assessments[0].summary()["rules"]
    np.testing.assert_array_equal(rule["findings"][0]["by_period"]["value"], [0.25, np.nan, 0.5, np.nan])
    np.testing.assert_array_equal(rule["rates_by_period"]["positive_rate()"], [0.25, np.nan, 0.5, np.nan])


@pytest.mark.parametrize(
    ("labels", "positive"), [({"yes": "good", "no": "bad"}, "Good"), ({"yes": "0", "no": "1"}, "0")]
)
def test_labels_may_be_spelt_unlike_the_decisions(audit, labels, positive):
    frame = loans(400)
    alike = json.loads(audit(frame, "--json").out)
    frame["label"] = frame["label"].map(labels)
    assert "--positive-label" in audit(frame).err
    assert "Unknown positive label" in audit(frame, "--positive-label", "fine").err
    apart = json.loads(audit(frame, "--json", "--positive-label", positive).out)
    assert {**apart, "assumptions": None} == {**alike, "assumptions": None}


def test_a_group_that_is_small_in_some_periods_does_not_blank_the_large_ones():
    sizes = {"large": [400, 400, 400], "middle": [50, 60, 70], "small": [20, 3, 30]}
    town, period, decision = (each.ravel() for each in np.meshgrid(list(sizes), [1, 2, 3], [0, 1], indexing="ij"))
    rows = np.ravel(list(sizes.values()))
    counts = np.column_stack([rows - rows // 3, rows // 3]).ravel()
    groups = {"town": town, "t": period}
    result = rates.audit("positive_rate(by='town') <= 0.9", decision, groups=groups, counts=counts, period="t")
    (rule,) = audit_report(result).assessments[0].summary()["rules"]
    is_blank = np.isnan([finding["by_period"]["value"] for finding in rule["findings"]])
    assert is_blank.tolist() == [[False, False, False], [False, True, False], [True, True, False]]


def test_a_rule_and_the_table_of_groups_do_not_differ_by_one_row():
    town = np.repeat(["a", "b", "c"], [60, 50, 40])
    y = np.where(town == "c", 0, np.arange(150) % 2)
    y[-1] = 1

    def shown_towns(rule):
        report = audit_report(rates.audit(rule, np.arange(150) % 3 == 0, y, groups={"town": town}))
        return [line["group"] for line in report.assessments[0].summary()["groups"][1:]]

    assert shown_towns("positive_rate(by='town') <= 0.9") == ["a", "b", "c"]
    assert shown_towns("fpr(by='town') <= 0.9") == ["a"]


def test_a_column_with_one_group_does_not_pass_for_parity(audit):
    empty = audit(loans(200).assign(sex=""))
    assert (empty.code, "'sex' is empty" in empty.err) == (2, True)
    assert "All rows have the same 'sex'" in audit(loans(200).assign(sex="F")).out
