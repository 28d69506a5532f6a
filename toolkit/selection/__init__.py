"""What selectors and post-processors share. It imports SciPy's optimisers, so `import karush` leaves it alone."""

from karush.toolkit.selection.best_mixture import best_mixture

__all__ = ["best_mixture"]
