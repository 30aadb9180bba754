"""The functions that transformers offers for replacement by a library's kernel, if they are as it released them."""

import base64
import functools
import hashlib
import importlib.metadata
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from autopar import _torch

_DECORATORS = "transformers.integrations.hub_kernels"


@dataclass(frozen=True)
class Offer:
    kernel: str
    """The name of the library's function that may stand in."""
    reference: FunctionType
    """Transformers' own form, in plain PyTorch."""


def namespaces(model: nn.Module) -> list[dict[str, Any]]:
    """The globals of the files of transformers' models that this model's classes come from."""
    names = {base.__module__ for kind in set(map(type, model.modules())) for base in kind.__mro__}
    return [vars(sys.modules[x]) for x in sorted(names) if x.startswith("transformers.models.") and x in sys.modules]


def offer_of(item: Any) -> Offer | None:
    """What a global offers. With the package `kernels`, the function lies in a module that `kernelize` may change."""
    if isinstance(item, nn.Module) and _home(type(item).forward).startswith("kernels."):
        item = None if _is_changed(item) else _variables(type(item).forward).get("func")
    if _home(item) != _DECORATORS:
        return None
    kernel, reference = map(_variables(item).get, ("func_name", "torch_function"))
    return Offer(kernel, reference) if isinstance(kernel, str) and isinstance(reference, FunctionType) else None


def released_parts(function: FunctionType) -> tuple[FunctionType, ...]:
    """It, and the functions of its file that it calls. None of them if any has been patched, or a file edited."""
    parts, seen = [function], set[str]()
    for part in parts:
        for name in sorted(set(_names(part.__code__)) - seen):
            seen.add(name)
            if not callable(item := function.__globals__.get(name)) or isinstance(item, type):
                continue
            if not isinstance(item, FunctionType) or item.__name__ != name or not _is_unedited(item):
                return ()
            if item.__globals__ is function.__globals__:
                parts.append(item)
    return tuple(parts) if _is_unedited(function) else ()


def _home(function: Any) -> str:
    """The name of the module that defines it, which `functools.wraps` cannot change."""
    return str(function.__globals__.get("__name__")) if isinstance(function, FunctionType) else ""


def _is_changed(holder: nn.Module) -> bool:
    """Whether it has hooks or another forward, or the model that is running has been given a kernel for it."""
    forward = type(holder).forward
    active = forward.__globals__.get("_ACTIVE_KERNEL_FUNCS")
    chosen = ((active and active.get()) or {}).get(id(holder))
    return "forward" in vars(holder) or _torch.has_hooks(holder) or bool(chosen and chosen[1] is not forward)


def _variables(function: Any) -> dict[str, Any]:
    """Those of its closure."""
    if not isinstance(function, FunctionType):
        return {}
    return dict(zip(function.__code__.co_freevars, (x.cell_contents for x in function.__closure__ or ()), strict=True))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _is_unedited(function: FunctionType) -> bool:
    return _matches_record(function.__code__.co_filename)


@functools.cache
def _matches_record(filename: str) -> bool:
    """Whether a file has the hash that transformers' installer recorded. A checkout has no such record."""
    root = Path(str(sys.modules["transformers"].__file__)).parents[1]
    try:
        digest = base64.urlsafe_b64encode(hashlib.sha256(Path(filename).read_bytes()).digest()).decode().rstrip("=")
        record = importlib.metadata.distribution("transformers").read_text("RECORD") or ""
        return f"{Path(os.path.relpath(filename, root)).as_posix()},sha256={digest}," in record
    except (OSError, importlib.metadata.PackageNotFoundError):
        return False
