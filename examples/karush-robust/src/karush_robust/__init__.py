"""Tells Karush of this package's components. They are imported on first use."""

import karush as ks


@ks.hookimpl
def karush_components() -> list[ks.Spec]:
    return ks.read_registry(__name__)
