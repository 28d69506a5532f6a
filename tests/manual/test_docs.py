"""Every code block in the README and the manual runs, in the order of its page, on each backend.

Python blocks share one namespace. A block with a file's name as its title is written to that file. In a shell block,
each `karush` command runs; the other lines install things, and CI runs those.
"""

import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path
from types import ModuleType

import pytest

from karush.core import registry

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_page_runs(page, backend, command, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_in_process", {})
    monkeypatch.setitem(sys.modules, "page", module := ModuleType("page"))
    for language, title, code in BLOCK.findall(page.read_text()):
        assert language in ("python", "sh", "toml", "text"), code
        if "." in title:
            Path(title).write_text(code)
        if language == "toml":
            tomllib.loads(code)
        elif language == "python" and title in ("", backend.name):
            exec(compile(code, f"{page.name} block", "exec"), vars(module))  # noqa: S102
        elif language == "sh":
            for line in re.findall(r"^karush (.*)", code, re.MULTILINE):
                result = command(*shlex.split(line, comments=True))
                assert result.code == 0, (line, result.err)
