"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
import warnings

from karush.cli.commands import app
from karush.core.errors import InputError, KarushError, PluginError
from karush.toolkit.terminal import Exit, tell

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000
"""The frameworks make a million lasting objects, which the garbage collector would walk again and again."""


def main() -> None:
    """Run the command in `sys.argv`. It owns its process, so it may set what the library itself leaves alone."""
    _set_up_output()
    # As an exception, a request to stop lets half-written files be removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    thresholds = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    try:
        app()
    except (KarushError, OSError, MemoryError, UnicodeEncodeError) as error:
        tell(f"error: {str(error) or 'out of memory'}")
        sys.exit(Exit.BAD_INPUT if isinstance(error, InputError | PluginError) else Exit.FAILED)
    finally:
        gc.set_threshold(*thresholds)


def _set_up_output() -> None:
    """Results in UTF-8 with their line ends untouched, whatever the locale. Warnings as one line, and no chatter."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.getLogger("tensorflow").addFilter(lambda record: record.levelno >= logging.ERROR)
