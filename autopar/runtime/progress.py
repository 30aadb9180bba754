"""Showing how far the compiler is, as it can work for minutes."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator

log = logging.getLogger("autopar")

PATIENCE = 3.0
"""Seconds in which a script hears nothing, unless it has asked."""


@contextlib.contextmanager
def progress(after: float = 0.0) -> Iterator[None]:
    """Print autopar's log meanwhile, with the time so far. All but warnings appear only `after` some seconds."""
    start = time.time()

    class Elapsed(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return f"[{record.created - start:5.1f} s] {record.getMessage()}"

    handler, level = logging.StreamHandler(), log.level
    handler.setFormatter(Elapsed())
    handler.addFilter(lambda record: record.levelno > logging.INFO or record.created - start >= after)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def progress_on_terminal(is_first_rank: bool = True) -> contextlib.AbstractContextManager[None]:
    """Unless the script has set up logging, and so made its own choice."""
    is_wanted = is_first_rank and sys.stderr.isatty() and not log.hasHandlers() and not log.level
    return progress(PATIENCE) if is_wanted else contextlib.nullcontext()
