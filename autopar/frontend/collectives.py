"""Keeping a model's own collectives out of traces and plain functions, which may run more often on one rank."""

import contextlib
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any

from autopar._torch.groups import before_using_a_group
from autopar.frontend.hints import Escape

_COLLECTIVE = re.compile("all_|broadcast|reduce|gather|scatter|barrier|send|recv")


@contextlib.contextmanager
def refusing_collectives() -> Iterator[None]:
    """Meanwhile each of `torch.distributed`'s collectives raises Escape in this thread, before it communicates."""
    thread = threading.get_ident()

    def check(*_: Any) -> None:
        name = sys._getframe(2).f_code.co_name
        if threading.get_ident() == thread and _COLLECTIVE.search(name):
            raise Escape(f"it communicates with other ranks, by `{name}`")

    with before_using_a_group(check):
        yield
