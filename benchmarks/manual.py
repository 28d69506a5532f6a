"""Turns a job's rows into a Markdown table, and puts it in the job's place in the manual."""

import re
from pathlib import Path

from benchmarks.harness import Row

REFERENCE = Path(__file__).parents[1] / "docs" / "reference"
PAGES = (REFERENCE / "performance.md", REFERENCE / "quality.md")
HEADINGS = {"torch": "torch", "tensorflow": "TensorFlow", None: "Karush"}

Results = dict[str | None, list[Row]]
"""The rows of one job, by backend."""


def format_table(results: Results) -> str:
    """One line for each case, and one column for each backend. A column that no case fills is left out."""
    by_case: dict[str, dict[str | None, Row]] = {}
    for backend, rows in results.items():
        for row in rows:
            by_case.setdefault(row.case, {})[backend] = row
    lines = [_cells(rows, list(results)) for rows in by_case.values()]
    headings = [heading for heading in lines[0] if any(line[heading] for line in lines)]
    table = [headings, ["---"] * len(headings), *([line[heading] for heading in headings] for line in lines)]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in table)


def _cells(rows: dict[str | None, Row], backends: list[str | None]) -> dict[str, str]:
    first = next(iter(rows.values()))
    cells = {"Problem": f"{first.case} \N{DAGGER}" if first.tuned else first.case}
    for backend in backends:
        row = rows.get(backend, Row(first.case, ""))
        cells[HEADINGS[backend]] = f"**{row.value}**" if row.misses else row.value
    cells["Peer"] = _distinct(row.peer for row in rows.values())
    cells["Goal"] = first.goal
    cells["Accuracy, Karush / peer"] = first.accuracy
    return cells


def _distinct(texts) -> str:
    return "; ".join(dict.fromkeys(filter(None, texts)))


def write_table(job: str, results: Results, pages: tuple[Path, ...] = PAGES) -> None:
    place = re.compile(rf"(<!-- bench {re.escape(job)} -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in pages:
        text = page.read_text(encoding="utf-8")
        if found := place.search(text):
            table = f"\n{format_table(results)}\n\n"
            page.write_text(text[: found.end(1)] + table + text[found.start(2) :], encoding="utf-8")
            return
    raise LookupError(f"No page has a place for the table of {job}.")
