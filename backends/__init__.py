"""The frameworks. Each has a package, with the same file name for the same job. No other code imports a framework."""

import pkgutil
from typing import Any


def find_private(name: str) -> Any:
    """A framework's object named "package.module:attribute.attribute", or None if this version has none."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None
