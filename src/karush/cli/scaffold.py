"""`karush new-plugin`: an installable package with one working component."""

import keyword
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import jinja2

from karush.core import registry
from karush.core.errors import InputError, check_choice
from karush.core.hooks import API_VERSION
from karush.toolkit.terminal import show

SUMMARIES = {
    "solver": "Descends the objective plus a fixed quadratic penalty on each violation",
    "selector": "The candidate with the lowest objective plus penalised violations",
    "rate": "The share of positive decisions that are wrong",
    "surrogate": "The squared hinge",
    "model": "Scores that are linear in each feature and in its square",
    "node": "The nearest point whose entries sum to 1",
    "closed_form_node": "The nearest point on the unit sphere",
    "node_solver": "SciPy's SLSQP, one sample at a time",
    "flow": "A trained scale and shift for each column",
    "glm": "The Laplace distribution with a trained scale",
    "link": "The softplus link, for a positive mean",
}
"""Each template, with what its component does. A template is named after its kind, but for the second one of nodes."""


def write_plugin(folder: Path, template: str) -> None:
    """Write a package into the new or empty `folder`, with a component from `template` that is named after it."""
    check_choice("kind of plugin", template, SUMMARIES)
    kind = "node" if template == "closed_form_node" else template
    package = _package_name(folder.resolve().name)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists already. Name a new folder.")
    name = package.removeprefix("karush_")
    distribution = package.replace("_", "-")
    is_taken = name in registry.components(kind)
    class_words = package if name[0].isdigit() else name
    values = {
        "kind": kind,
        "summary": SUMMARIES[template],
        "package": package,
        "distribution": distribution,
        "name": name,
        "full_name": f"{distribution}:{name}" if is_taken else name,
        "class_name": class_words.title().replace("_", ""),
        "api_version": API_VERSION,
    }
    files = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"src/{package}/__init__.py": "__init__.py",
        f"src/{package}/registry.toml": "registry.toml",
        f"src/{package}/component.py": f"{template}.py",
        "tests/test_component.py": "test_component.py",
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("karush.cli"), keep_trailing_newline=True, trim_blocks=True
    )
    for path, source in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(environment.get_template(f"{source}.jinja").render(values), encoding="utf-8")
    show(f"Wrote the {kind} {values['full_name']!r} to {folder}. In that folder, run: pip install -e . && pytest")


def _package_name(folder: str) -> str:
    package = re.sub(r"[-. _]+", "_", folder).lower()
    if not re.fullmatch(r"[a-z](\w*[a-z0-9])?", package, re.ASCII) or keyword.iskeyword(package):
        raise InputError(
            f"The folder's name becomes a Python package's, such as student-t, so it cannot be {folder!r}."
        )
    installed = find_spec(package)
    # A plain folder of this name is found too, as a namespace package with no origin.
    if package in sys.stdlib_module_names or (installed and installed.origin):
        raise InputError(f"A module named {package!r} is installed already. Try the folder karush-{folder}.")
    return package
