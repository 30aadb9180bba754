"""Compiled groups on disk, so that a warm start neither imports Inductor's compiler nor traces a group.

They are code. So they lie in Inductor's folder, from which the process loads code anyway, and never beside the plans.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autopar import _torch, cache
from autopar._torch.generated import Generated, Loaded, circumstances, folder, generated_by

log = logging.getLogger("autopar")


def compile_once(group: fx.GraphModule, inputs: Sequence[Tensor]) -> Any:
    """`compile_boxed(group, inputs)`, or what an earlier process has stored of it."""
    if (key := _key(group, inputs)) is None:
        return _torch.compile_boxed(group, inputs)
    if loaded := cache.load("autopar", key, _load, folder()):
        return loaded
    compiled = _torch.compile_boxed(group, inputs)
    if code := generated_by(compiled):
        with contextlib.suppress(OSError):  # someone has cleared the folder meanwhile
            cache.store("autopar", key, json.dumps([dataclasses.asdict(code), _checksum(code)]), folder())
    return compiled


def _key(group: fx.GraphModule, inputs: Sequence[Tensor]) -> object:
    """None if the cache is off, or if the group's text does not say all that it does."""
    if not (cache.folder() and all(map(_is_spelled_out, group.graph.nodes))):
        return None
    made = (node.kwargs.get("device") for node in group.graph.nodes)
    devices = sorted({*(x.device for x in inputs), *filter(None, made)}, key=str)
    found = [circumstances(torch.device(device)) for device in devices]
    if not found or None in found:
        return None
    return group.code, group.meta.get("is_exact"), [(x.shape, x.stride(), x.dtype, x.device) for x in inputs], found


def _is_spelled_out(node: fx.Node) -> bool:
    """A constant's values are not in the text, nor is the code behind another library's operator."""
    if node.op != "call_function":
        return node.op in ("placeholder", "output")
    target = node.target
    return target is operator.getitem or (isinstance(target, _torch.OpOverload) and target.namespace == "aten")


def _load(text: str) -> Loaded | None:
    try:
        fields, checksum = json.loads(text)
        code = Generated(**fields)
        return code.load() if checksum == _checksum(code) else None
    except Exception as error:  # whatever is at fault, compiling either mends it or raises it properly
        log.debug("a stored group cannot be loaded: %r", error)
        return None


def _checksum(code: Generated) -> str:
    """Damaged code may still run, and give other numbers."""
    digest = hashlib.sha256(repr(code).encode())
    for file in code.libraries.values():
        digest.update((folder() / file).read_bytes())
    return digest.hexdigest()
