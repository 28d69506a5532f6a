"""What the architecture page promises beyond the layers that import-linter holds."""

import ast
import importlib
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = ("core", "toolkit", "backends", "plugins", "src")
TREES = {
    file.relative_to(ROOT): ast.parse(file.read_text(encoding="utf-8"))
    for folder in FOLDERS
    for file in (ROOT / folder).rglob("*.py")
}


def imports(*folders):
    for file, tree in TREES.items():
        for node in ast.walk(tree) if file.parts[0] in folders else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("karush"):
                yield from ((str(file), node.module, alias.name) for alias in node.names)


def test_no_module_imports_a_private_name():
    assert [found for found in imports(*FOLDERS) if found[2].startswith("_") and found[2] != "__version__"] == []


def test_plugins_import_only_what_the_toolkit_exports():
    def is_exported(module, name):
        # `jit` is imported by its modules, so that only those that need Numba load it.
        if module == "karush.toolkit.jit":
            return hasattr(importlib.import_module(f"{module}.{name}"), "__all__")
        owner = module if module.startswith("karush.toolkit.jit.") else ".".join(module.split(".")[:3])
        return name in getattr(importlib.import_module(owner), "__all__", ())

    from_toolkit = [found for found in imports("plugins") if found[1].startswith("karush.toolkit")]
    assert len(from_toolkit) > 100
    assert [found for found in from_toolkit if not is_exported(*found[1:])] == []


def test_no_two_types_share_a_name():
    files = defaultdict(list)
    for file, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files[node.name].append(str(file))
            elif isinstance(node, ast.AnnAssign) and ast.unparse(node.annotation) == "TypeAlias":
                files[node.target.id].append(str(file))
    assert {name: found for name, found in files.items() if len(found) > 1 and not name.startswith("_")} == {}
