"""Finds a framework's private names, any of which a new version may drop. Only each backend's `private.py` uses it."""

import pkgutil
from typing import Any


def find(name: str) -> Any:
    """The object named "package.module:attribute.attribute", or None if there is none."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None
