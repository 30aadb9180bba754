"""An entry on disk that holds autopar's records, torch's operators and plain data.

It bears on what is computed, as a kernel does. So it lies in Inductor's folder, and not beside the plans. It is a
pickle that can call only the constructors which are listed here.
"""

import base64
import contextlib
import dataclasses
import functools
import io
import json
import logging
import pickle
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from autopar import _torch, cache
from autopar._torch.fake_cache import PLAIN, Result
from autopar._torch.generated import folder
from autopar.frontend.origin import Origin
from autopar.ir.graph import Call, Graph, Node, Region, Role, Slot, TensorType, Use, Value, When
from autopar.passes.lift import Lifted

log = logging.getLogger("autopar")


@dataclasses.dataclass(frozen=True)
class Entry:
    kind: str
    key: object
    shared: Sequence[object] = ()
    """Objects that it refers to by their place here. Under one key, each process must give their like."""

    def load(self) -> Any:
        """None if it is missing or damaged."""
        with contextlib.suppress(OSError):
            return cache.load(self.kind, self.key, self._parse, folder())
        return None

    def save(self, item: object) -> None:
        try:
            _Pickler(file := io.BytesIO(), self.shared).dump(item)
            text = base64.b64encode(zlib.compress(file.getvalue(), 1)).decode()
            cache.store(self.kind, self.key, json.dumps(text), folder())
        except (pickle.PicklingError, OSError) as reason:
            log.debug("an entry of %s is not kept: %s", self.kind, reason)

    def _parse(self, text: str) -> Any:
        try:
            return _Unpickler(io.BytesIO(zlib.decompress(base64.b64decode(json.loads(text)))), self.shared).load()
        except Exception as error:  # whatever is at fault, doing the work again mends it or raises it properly
            log.debug("an entry of %s cannot be loaded: %r", self.kind, error)
            return None


def _operator(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


def _device(name: str) -> torch.device:
    return torch.device(name)


def _constant(name: str) -> Any:
    return _CONSTANTS[name]


def _shared(_place: int) -> Any:
    """In a pickle, stands for a look-up in `Entry.shared`."""
    raise NotImplementedError


_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
_CONSTANTS = {str(x): x for x in (*PLAIN, *(x for x in vars(torch).values() if type(x) in _ENUMS))}
_RECORDS = frozenset((Lifted, Graph, Region, Node, Use, Value, Call, Slot, TensorType, Origin))
_MAKERS: frozenset[Any] = frozenset(
    (*_RECORDS, Result, Role, When, Counter, torch.Size, _operator, _device, _constant, _shared)
)
"""All that a pickle may call."""


class _Pickler(pickle.Pickler):
    """Writes a record as the arguments of its constructor, so that what it has cached is left out."""

    def __init__(self, file: io.BytesIO, shared: Sequence[object]) -> None:
        super().__init__(file)
        self._places = {id(item): place for place, item in enumerate(shared)}

    def reducer_override(self, item: Any) -> Any:
        kind = type(item)
        if id(item) in self._places:
            return _shared, (self._places[id(item)],)
        if kind in _RECORDS:
            return kind, tuple(getattr(item, field.name) for field in dataclasses.fields(item) if field.init)
        if isinstance(item, _torch.OpOverload):
            return _operator, (str(item),)
        if kind in _ENUMS or (isinstance(item, type) and item in PLAIN):
            return _constant, (str(item),)
        if kind is torch.device:
            return _device, (str(item),)
        if kind in _MAKERS or any(item is maker for maker in _MAKERS):
            return NotImplemented
        raise pickle.PicklingError(f"it holds a {kind.__name__}")


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, shared: Sequence[object]) -> None:
        super().__init__(file)
        makers = {maker: maker for maker in _MAKERS} | {_shared: shared.__getitem__}
        self._makers = {(name.__module__, name.__qualname__): maker for name, maker in makers.items()}

    def find_class(self, module: str, name: str) -> Any:
        return self._makers[module, name]
