"""Every code block in the README and the manual runs, in the order of its page, on each backend.

Python blocks share one namespace. A block with a file's name as its title is written to that file. In a shell block,
each `karush` command runs; the other lines install things, and CI runs those.

A page's blocks also draw the pictures that it shows. With `KARUSH_UPDATE_PICTURES=1`, as in `make pictures`, they
replace those in `docs/pictures`.
"""

import os
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path
from types import ModuleType

import matplotlib.pyplot as plt
import pytest
from PIL import Image

from karush.core import registry

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
PICTURE = re.compile(r"!\[[^]]+]\([^)]*pictures/([^)]+)\)")
ALL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [page for page in ALL_PAGES if BLOCK.search(page.read_text())]
# These fit only trees and linear models, so a second backend would repeat the same work.
NEEDS_NO_FRAMEWORK = {
    ROOT / "docs" / "rates" / f"{name}.md" for name in ("assurance", "certificates", "fair-classifier")
}
RUNS = [
    pytest.param(page, backend, id=f"{backend}-{page.relative_to(ROOT)}")
    for page in PAGES
    for backend in (["torch"] if page in NEEDS_NO_FRAMEWORK else ["torch", "tensorflow"])
]
PICTURES = ROOT / "docs" / "pictures"
OVERVIEW = "overview.png"  # The one picture that a script draws.


def check_picture(name):
    """The picture was drawn into the working directory, and is not blank."""
    with Image.open(name) as drawn:
        picture = drawn.convert("RGB")
    assert picture.getcolors(maxcolors=2) is None
    if os.environ.get("KARUSH_UPDATE_PICTURES"):
        # A palette makes the file several times smaller.
        small = picture.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
        small.save(PICTURES / name, optimize=True)


@pytest.mark.parametrize(("page", "backend"), RUNS, indirect=["backend"])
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
    plt.close("all")
    for name in set(PICTURE.findall(page.read_text())) - {OVERVIEW}:
        check_picture(name)


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_the_overview_is_drawn(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "overview.py"), run_name="__main__")
    check_picture(OVERVIEW)


def test_the_pictures_are_those_that_the_pages_show():
    shown = {name for page in ALL_PAGES for name in PICTURE.findall(page.read_text())}
    assert {picture.name for picture in PICTURES.iterdir()} == shown
