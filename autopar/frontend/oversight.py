"""Looking at each piece of the model's code as it first runs in a trace, for what a graph cannot stand for."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from autopar.errors import CaptureError
from autopar.frontend import surface
from autopar.frontend.data_dependent.guards import Guards
from autopar.frontend.data_dependent.values import Source
from autopar.frontend.devices import HOST, tests_tensor_types
from autopar.frontend.filling import Filler
from autopar.frontend.hints import Escape, Importing, Retrace
from autopar.frontend.origin import is_script, is_users
from autopar.frontend.python_state import memoized
from autopar.frontend.python_state.classes import RealClasses
from autopar.frontend.python_state.reads import Reader, mentions
from autopar.frontend.python_state.spying import Spies
from autopar.frontend.python_state.state import State
from autopar.frontend.watch import name_in

_REFLECTION = frozenset(("eval", "exec", "globals", "dir"))
"""These reach what no code names."""
_HISTORY = frozenset(("grad_fn", "_base", "_is_view"))
"""These tell how a tensor was made, which is otherwise after a pattern or a repeated block."""


class Oversight:
    """Of one trace, of a model with these `tensors`, as it was `before`. `leave` has the running function run plain."""

    def __init__(
        self,
        model: nn.Module,
        tensors: Sequence[Tensor],
        before: State,
        guards: Guards,
        home: torch.device,
        filler: Filler,
        leave: Callable[[], None],
    ) -> None:
        self._model, self._before, self._guards, self._home = model, before, guards, home
        self._filler, self._leave = filler, leave
        self._subclasses = {name for x in tensors for name in surface.of_subclass(x)}
        self._reader = Reader(self._see, self._see_module, leave)
        self._classes, self._spies = RealClasses(), Spies(self._touch)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Reader]:
        """Afterwards, however the trace ends, no memoized function is left with a fake."""
        try:
            with self._classes, self._spies:
                yield self._reader
        finally:
            self._filler.close()
            after = State(self._model, self._reader.reads([]))
            kept = [x for cache in after.caches for x in memoized.take_fakes(cache)]
        if any(self._guards.values.source(x) is not Source.CONSTANTS for x in kept):
            raise Escape("a memoized function keeps a tensor that differs from call to call")
        if after.has_optimizer and after.reads and "state" in after.reads.script_names:
            raise Escape("it may read an optimizer's state")
        for key, path in after.iterators.items() if after.reads and "next" in after.reads.names else ():
            if key not in self._before.iterators:  # it is too late to run uncompiled
                raise CaptureError(f"the model uses the iterator {path}. Take from it outside, and pass the item in.")

    def _see(self, frame: FrameType) -> None:
        before, hints, code = self._before, self._guards.hints, frame.f_code
        before.follow(frame)
        self._spies.watch(before.classes)
        self._reader.touched |= before.spelled
        self._classes.see(code, frame.f_globals)
        self._check_names(code)
        names, is_own = mentions(code).names, is_script(code.co_filename)
        if names & _HISTORY and is_own and not hints.bans_patterns:
            hints.bans_patterns = True
            raise Retrace
        if not hints.uses_host_chance and memoized.is_filling(before.caches):
            hints.uses_host_chance = True  # or its cache would keep a draw of the trace's
            raise Retrace
        if functions := memoized.wrappers_of(code, before.caches):
            self._reader.surround(code, self._filler.of(functions, self._reader))
        is_opaque = "__subclasses__" in names or _REFLECTION.intersection(mentions(code).globals)
        if (is_opaque or {"mkldnn", "enabled"} <= names) and is_own:
            self._leave()
        if self._home != HOST and tests_tensor_types(code):
            self._leave()

    def _see_module(self, frame: FrameType) -> None:
        spec, file, hints = frame.f_globals.get("__spec__"), frame.f_code.co_filename, self._guards.hints
        if spec and spec.origin == file and is_users(file) and spec.name not in hints.imported:
            hints.imported.add(spec.name)
            raise Importing(spec.name)

    def _check_names(self, code: CodeType) -> None:
        names = mentions(code).names
        for path in self._before.iterators.values():
            if name_in(path) in names or ("next" in names and not names.isdisjoint(re.findall(r"\w+", path))):
                raise Escape(f"it uses the iterator {path}, which no trace can look ahead in")
        for path in self._before.unknown if is_script(code.co_filename) else ():
            if name_in(path) in names:
                raise Escape(f"it uses {path}, whose state only C code knows")
        for name in sorted(names & self._subclasses):
            raise Escape(f"it uses `{name}` of a parameter's or buffer's own class")
        asks_for_class = "type" in mentions(code).globals or "__class__" in code.co_names
        if self._subclasses and asks_for_class and "Parameter" in names and is_script(code.co_filename):
            raise Escape("it may ask for the exact class of a parameter or a buffer that has one of its own")
        if "register_multi_grad_hook" in names:
            raise Escape("it hooks several gradients at once")

    def _touch(self, item: Any, name: str, code: CodeType) -> None:
        if self._before.holds(item):
            self._reader.touched.update((name, *self._before.names_leading_to(item)))
            self._reader.see_read(item, name, code)
