"""Every example in a docstring runs, and gives what it shows, on each backend."""

import doctest
import importlib
from pathlib import Path

import pytest

import karush
from karush.core import registry

PACKAGE = Path(karush.__file__).parent
FOLDERS = [PACKAGE, *(folder for folder in PACKAGE.iterdir() if folder.is_symlink())]
FILES = {file for folder in FOLDERS for file in folder.rglob("*.py") if ">>> " in file.read_text(encoding="utf-8")}
MODULES = sorted(".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts) for file in FILES)


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_run(name, backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_in_process", {})
    results = doctest.testmod(importlib.import_module(name.removesuffix(".__init__")), verbose=False)
    assert results.attempted > 0
    assert results.failed == 0
