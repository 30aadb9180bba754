"""The entries of a model's `state_dict` that are no tensors, as from `get_extra_state`.

Each is stored as one pickle, since its structure may change during a run, and loaded without running code.
"""

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autopar.checkpoint.reading import read_into, read_metadata
from autopar.errors import UsageError

_NUMPY: tuple[Any, ...] = (
    *(np.ndarray, np.dtype, np.zeros(1).__reduce__()[0], np.float32(0).__reduce__()[0]),
    *(type(np.dtype(code)) for code in "?bBhHiIlLefdFD"),
)
"""What the pickles of NumPy's arrays and scalars of numbers name."""


def pickled(entries: Mapping[str, Any]) -> dict[str, bytes]:
    """Each entry's pickle. What could not be loaded is refused now, and not when the run has to resume."""
    found = {}
    for name, item in entries.items():
        try:
            torch.save(item, file := io.BytesIO())
            _unpickled(name, file.getvalue(), item)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise UsageError(f"the model's {name} cannot be saved: {error}") from error
        found[name] = file.getvalue()
    return found


def read(pickles: Mapping[str, bytes] | None, version: Path, own: Mapping[str, Any]) -> dict[str, Any]:
    """The entries, for a model whose `state_dict` is now `own`. Without `pickles`, they lie among the tensors."""
    if pickles is None:
        return _among_tensors(version, own)
    return {name: _unpickled(name, data, own.get(name)) for name, data in pickles.items()}


def _among_tensors(version: Path, own: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of an older checkpoint, which has each leaf of their dicts and lists by itself, and no empty dict."""
    metadata, found = read_metadata(version), dict[str, Any]()
    for key, (part, name, *inside) in (metadata.planner_data or {}).items():
        stored: Any = metadata.state_dict_metadata[key]
        if part != "model" or (hasattr(stored, "size") and not inside):
            continue
        leaf = {key: torch.empty(stored.size, dtype=stored.properties.dtype) if hasattr(stored, "size") else b""}
        read_into(leaf, version)
        item = _unpickled(name, data, own.get(name)) if isinstance(data := leaf[key], bytes) else data
        found[name] = _with_leaf(found.get(name), inside, item)
    return {name: {} for name, item in own.items() if isinstance(item, Mapping)} | found


def _with_leaf(tree: Any, path: list[Any], leaf: Any) -> Any:
    if not path:
        return leaf
    step, *rest = path
    if isinstance(step, str):
        return (tree := tree or {}) | {step: _with_leaf(tree.get(step), rest, leaf)}
    items = [*(tree or ()), *[None] * (step + 1 - len(tree or ()))]
    items[step] = _with_leaf(items[step], rest, leaf)
    return items


def _unpickled(name: str, data: bytes, like: object) -> Any:
    """An entry from its pickle, which may hold plain data, tensors, arrays, and the classes in `like`."""
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([x for x in (*_NUMPY, *_classes_in(like)) if x not in allowed]):
        try:
            return torch.load(io.BytesIO(data), weights_only=True)
        except pickle.UnpicklingError as error:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
            raise pickle.UnpicklingError(
                f"{name} holds {', '.join(names) or 'an object'}, which is no tensor or plain Python data. To allow"
                " classes that you trust, call `torch.serialization.add_safe_globals`."
            ) from error


def _classes_in(item: object) -> set[type]:
    found: set[type] = set()

    class Collector(pickle.Pickler):
        def persistent_id(self, each: object) -> int | None:
            if isinstance(each, Tensor):
                return 0
            if not callable(each):
                found.add(type(each))
            return None

    Collector(io.BytesIO()).dump(item)
    return {kind for kind in found if kind.__module__ != "builtins" or kind in (frozenset, range)}
