"""Objects that a model holds only weakly. A state that outlasts a call must let them die when the script does."""

import contextlib
import operator
import weakref
from collections import ChainMap
from collections.abc import Iterator
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from autopar.frontend.python_state.objects import ObjectWalk
from autopar.frontend.python_state.reads import Reads
from autopar.frontend.watch import join, name_in


class WeakWalk(ObjectWalk):
    """It follows weak references last, to tell which objects nothing else leads to. It watches only their tables."""

    def __init__(self, model: nn.Module, reads: Reads | None = None, follows_weakly: bool = True) -> None:
        self._waiting: list[tuple[Any, str, int]] | None = []
        self.weakly_held: dict[str, weakref.ref[Any]] = {}
        """By path."""
        self.pinned: set[str] = set()
        """The paths of those that it cannot watch without keeping them alive, such as tensors."""
        super().__init__(model, reads)
        for item, path, depth in self._waiting if follows_weakly else ():  # the list grows meanwhile
            if id(item) not in self._paths and id(item) not in self.places and not _is_lasting(item):
                self.weakly_held[path] = weakref.ref(item)
            self._walk(item, path, depth)
        self._waiting = None
        if self.weakly_held:
            self._let_go()

    @property
    def classes(self) -> Iterator[type]:
        """Of the modules, and of the script's objects. One that has died has None's."""
        return map(type, chain(self._instances, map(operator.call, self.weakly_held.values())))

    def keeps(self, item: Any) -> bool:
        """Whether it has found a strong way to this object."""
        return id(item) in self._paths and not any(item is reference() for reference in self.weakly_held.values())

    def weakly_read(self) -> dict[str, Any]:
        """By path, the weakly held objects whose references, or weak containers, the script's code names."""
        names = self.reads.script_names if self.reads else ()
        return {path: x() for path, x in self.weakly_held.items() if name_in(path.partition(".data.")[0]) in names}

    def _walk_weakly(self, reference: Any, path: str, depth: int) -> None:
        """Of tensors, only the script's own. Torch's and libraries' point at those that the model holds anyway."""
        self.facts[path] = type(reference)
        is_scripts = self.reads is not None and name_in(path) in self.reads.script_names
        with contextlib.suppress(ReferenceError):
            item = reference.__repr__.__self__ if type(reference) in weakref.ProxyTypes else reference()
            if isinstance(item, Tensor):
                self.recognized.add(id(item))
            if item is None or (isinstance(item, Tensor) and not is_scripts):
                return
            if self._waiting is None:
                self._walk(item, join(path, "()"), depth)
            else:
                self._waiting.append((item, join(path, "()"), depth))

    def _let_go(self) -> None:
        items = {path: reference() for path, reference in self.weakly_held.items()}
        self.pinned = {path for path, item in items.items() if not self._is_watched_by_table(item, path)}
        loose = weakref.WeakValueDictionary({path: x for path, x in items.items() if path not in self.pinned})
        ids = set(map(id, loose.values()))
        self._instances = [x for x in self._instances if id(x) not in ids]
        self.objects, self._reached = (
            ChainMap({path: x for path, x in table.items() if path not in loose}, loose)
            for table in (self.objects, self._reached)
        )

    def _is_watched_by_table(self, item: Any, path: str) -> bool:
        is_object = self.watch.containers.get(path) is getattr(item, "__dict__", item)
        has_slots = any(vars(base).get("__slots__") for base in type(item).__mro__)
        return isinstance(item, nn.Module) or (self.facts[path] is type(item) and not has_slots and is_object)


def _is_lasting(item: Any) -> bool:
    """Whether it lives as long as the code does."""
    return isinstance(item, type | ModuleType) or (isinstance(item, FunctionType) and "<" not in item.__qualname__)
