"""Which of the script's objects a trace touches, where no code names them.

`attrgetter("schedule.beta")`, a class pattern and a library's `to_dict` all read attributes by names from elsewhere.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

from torch import nn

from autopar.frontend.origin import is_machinery, is_users


class Spies(contextlib.ExitStack):
    """Until its exit, `see` hears of each attribute that the model reads of an object of a watched class.

    It also gets the code that reads it.
    """

    def __init__(self, see: Callable[[Any, str, CodeType], None]) -> None:
        super().__init__()
        self._see, self._classes = see, set[type]()

    def watch(self, classes: Iterable[type]) -> None:
        """Modules have a spy of their own, in `Reader`."""
        for kind in set(classes) - self._classes:
            self._classes.add(kind)
            if not issubclass(kind, nn.Module) and kind.__getattribute__ is object.__getattribute__:
                with contextlib.suppress(TypeError):  # a class that is written in C
                    type.__setattr__(kind, "__getattribute__", self._spy())
                    self.callback(type.__delattr__, kind, "__getattribute__")

    def _spy(self) -> Callable[[Any, str], Any]:
        def spy(item: Any, name: str) -> Any:
            if name != "__class__" and _is_for_model(frame := sys._getframe(1)):
                self._see(item, name, frame.f_code)
            return object.__getattribute__(item, name)

        return spy


def _is_for_model(frame: FrameType | None) -> bool:
    """Whether the model's code asks, perhaps through Python's library."""
    while frame and not (is_users(frame.f_code.co_filename) or is_machinery(frame.f_code.co_filename)):
        frame = frame.f_back
    return frame is not None and is_users(frame.f_code.co_filename)
