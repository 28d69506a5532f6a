"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import logging
import os
import signal
import sys
import warnings

from karush.cli.commands import app
from karush.core.errors import InputError, KarushError, PluginError
from karush.toolkit.terminal import Exit, tell

_COLLECTING_EVERY = 100_000


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.getLogger("tensorflow").addFilter(lambda record: record.levelno >= logging.ERROR)
    # As an exception, a request to stop lets half-written files be removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
    # The frameworks make a million lasting objects, which the collector would walk again and again, and at the exit.
    thresholds = gc.get_threshold()
    gc.set_threshold(_COLLECTING_EVERY)
    atexit.register(gc.freeze)
    try:
        app()
    except (KarushError, OSError, MemoryError, UnicodeEncodeError) as error:
        tell(f"error: {error or 'out of memory'}")
        sys.exit(Exit.BAD_INPUT if isinstance(error, InputError | PluginError) else Exit.FAILED)
    finally:
        gc.set_threshold(*thresholds)
