"""A progress bar, drawn only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from karush.toolkit.training.workers import current_workers


@contextmanager
def progress_bar(steps: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the number of steps done."""
    if not (current_workers().is_chief and sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return

    # Imported here, to keep `import karush` quick.
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("Training", total=steps)
        yield lambda done: bar.update(task, completed=done)
