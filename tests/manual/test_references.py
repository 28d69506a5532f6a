"""What the manual names in its prose exists. mkdocs checks the links between its pages."""

import re
from pathlib import Path

import karush as ks
from karush import flows, glm, nodes, ops, rates, testing

ROOT = Path(__file__).parents[2]
MODULES = {"ks": ks, "flows": flows, "glm": glm, "nodes": nodes, "ops": ops, "rates": rates, "testing": testing}
# The changelog also names what was removed.
PAGES = [ROOT / "README.md", *(page for page in ROOT.glob("docs/**/*.md") if page.name != "changelog.md")]


def find_all(pattern):
    return {found for page in PAGES for found in re.findall(pattern, page.read_text())}


def test_every_public_name_exists():
    names = find_all(rf"`({'|'.join(MODULES)})\.(?!py`)(\w+)")
    assert len(names) > 50
    assert [f"{module}.{name}" for module, name in names if not hasattr(MODULES[module], name)] == []


def test_every_path_in_the_repository_exists():
    paths = find_all(r"`((?:benchmarks|docs|examples|tests)/[\w./-]*?(?:\.py|\.toml|\.md|/|/[\w-]+))`")
    assert len(paths) > 10
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_links_to_files_that_exist():
    targets = re.findall(r"]\((?!https?:|#)([^)#]+)", (ROOT / "README.md").read_text())
    assert len(targets) > 10
    assert [target for target in targets if not (ROOT / target).exists()] == []
