"""What a plain function does outside Python's state, such as appending to a file, on a branch that no trace took.

A guard may stop the program afterwards, and the function would do it again. So it is stopped before it acts, and the
call runs uncompiled. Where no call can, it acts, and the call raises if it must start again.
"""

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from autopar.frontend.hints import Escape
from autopar.frontend.python_state import outside
from autopar.garbage import noting_collections

_VERBS = re.compile(r"write|open|dump|save|send|execute|system|mkdir|rename|unlink|to_csv|to_json|add_scalar|^put")


@functools.lru_cache(maxsize=64)
def may_act(names: frozenset[str]) -> bool:
    """Whether code with these names is worth watching, which slows it down."""
    return any(map(_VERBS.search, names))


class Acts:
    """Those of one run of a plain function."""

    def __init__(self, are_stopped: bool) -> None:
        self._are_stopped, self._profiler = are_stopped, outside.profiler(lambda: None)
        self.first = ""
        """What it has done, if it was not stopped."""

    def see(self, act: str) -> None:
        """Before the function does this."""
        if self._are_stopped:
            raise Escape(act)
        self.first = self.first or act

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Meanwhile the function keeps to the rules of a trace. Another profiler stays, as it could not be put back."""
        with noting_collections(), contextlib.ExitStack() as stack:
            if sys.getprofile() is None:
                stack.callback(sys.setprofile, None)
                sys.setprofile(self._on_event)
            yield

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        try:
            if event == "c_call":
                self._profiler(frame, event, argument)
            elif event == "call" and id(frame.f_code) in outside.WATCHED:
                outside.see_call(frame)
        except Escape as escape:
            self.see(str(escape))
