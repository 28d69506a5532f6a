import re

import pytest

from benchmarks import harness, manual
from benchmarks.harness import Row
from benchmarks.jobs import JOBS


def test_each_job_has_one_place_in_the_manual_and_each_place_a_job():
    text = "".join(page.read_text(encoding="utf-8") for page in manual.PAGES)
    assert sorted(re.findall(r"<!-- bench (\S+) -->", text)) == sorted(JOBS)


def test_a_table_merges_the_backends_and_marks_misses_and_tuned_problems():
    results = {
        "torch": [Row("Small", "3x", "Zuko", tuned=True), Row("Large", "4x", "Zuko")],
        "tensorflow": [Row("Small", "1x", "TFP", misses=True, tuned=True)],
    }
    assert manual.format_table(results).splitlines() == [
        "| Problem | torch | TensorFlow | Peer |",
        "| --- | --- | --- | --- |",
        "| Small \N{DAGGER} | 3x | **1x** | Zuko; TFP |",
        "| Large | 4x |  | Zuko |",
    ]


def test_writing_a_table_replaces_its_own_place_alone(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- bench A -->\nold\n<!-- end -->\n<!-- bench B -->\nkept\n<!-- end -->\n")
    manual.write_table("A", {None: [Row("Case", r"\1")]}, (page,))
    table = "| Problem | Karush |\n| --- | --- |\n| Case | \\1 |"
    assert page.read_text() == f"<!-- bench A -->\n\n{table}\n\n<!-- end -->\n<!-- bench B -->\nkept\n<!-- end -->\n"
    with pytest.raises(LookupError, match="table of C"):
        manual.write_table("C", {None: [Row("Case", "1")]}, (page,))


def test_a_race_divides_the_peers_median_by_ours(monkeypatch):
    monkeypatch.setattr(harness, "time_calls", lambda side, calls: (side(), None))
    ours = iter([1.0, 9.0, 2.0])
    theirs = iter([3.0, 3.0, 50.0])
    row = harness.race("Case", lambda: next(ours), "Peer", lambda: next(theirs), rounds=3, whole_fit=True)
    assert row.value == "2 s, 1.5\N{MULTIPLICATION SIGN}"
    assert row.misses
