"""The script's signal handlers, which Python may run at any point of a trace.

There they would meet fake tensors, and what they do would be taken for the model's. So they run after it.
"""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def signals_held_back() -> Iterator[None]:
    """Each signal that arrives meanwhile is handled once, at the end. Python's own handler of Ctrl-C runs at once."""
    is_main = threading.current_thread() is threading.main_thread()
    found: dict[int, Any] = {number: signal.getsignal(number) for number in signal.valid_signals() if is_main}
    handlers = {number: x for number, x in found.items() if callable(x) and x is not signal.default_int_handler}
    arrived: dict[int, None] = {}

    def note(number: int, _frame: object) -> None:
        arrived[number] = None

    try:
        for number in handlers:
            signal.signal(number, note)
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is note:
                signal.signal(number, handler)
        for number in arrived:
            handlers[number](number, sys._getframe())
