"""What `lift` and the passes make of a traced graph, kept on disk.

The model's Python runs at every start, and the key is the FX graph that results. So nothing that the model reads has
to be foreseen: an edit that matters gives another graph.
"""

import functools
import hashlib
import logging
import operator
from typing import Any

import torch
from torch import Tensor, fx

from autopar import _torch, cache
from autopar._torch.fake_cache import PLAIN
from autopar._torch.replaying import surrounding_code
from autopar.analysis.rules import are_built_in
from autopar.compiler.stored.entries import Entry
from autopar.frontend.captured import Capture

log = logging.getLogger("autopar")

MAX_CONSTANT_BYTES = 2**24
_NAMESPACES = ("aten", "autopar")
"""The code behind any other operator is not in the key."""


def graph_entry(captured: Capture, settings: object) -> Entry | None:
    """The entry for a capture's `Lifted` and `Graph`. None if the cache is off, or if no key can stand for them.

    `settings` is all else that `lift` and the passes are given.
    """
    if not cache.folder() or captured.symbols or not are_built_in() or surrounding_code():
        return None
    try:
        text = _GraphText(captured.module)
    except _Unstorable as reason:
        log.debug("the graph is not kept on disk: %s", reason)
        return None
    ends = captured.names, captured.parameters, len(captured.reach)
    flags = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
    return Entry("autopar-graphs", (text.digest, ends, settings, flags), text.shared)


class _Unstorable(Exception):
    """There is something in a graph that text cannot stand for."""


class _GraphText:
    """A digest of an FX graph: its operators, arguments, tensor types, constants' values and origins."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.shared: list[object] = []
        """The objects that an entry refers to by number: constants, origins, calls of modules and their classes."""
        self._numbers: dict[int, int] = {}
        self._module, self._types, self._name_of = module, dict[int, str](), functools.cache(_operator_name)
        self._stack = functools.cache(
            lambda calls: repr([(self._number(x), x.path, self._number(x.kind)) for x in calls])
        )
        self.digest = hashlib.sha256("\n".join(map(self._line, module.graph.nodes)).encode()).hexdigest()

    def _line(self, node: fx.Node) -> str:
        target: object = node.op
        if node.op == "get_attr":
            target = self._constant(getattr(self._module, str(node.target)))
        elif node.op not in ("placeholder", "output"):
            target = self._name_of(node.target)
        fx.node.map_aggregate(arguments := (node.args, node.kwargs), _check_argument)
        if id(value := node.meta.get("val")) not in self._types:  # the repeats of a block share their template's
            self._types[id(value)] = repr(fx.node.map_aggregate(value, _described))
        if (x := node.meta.get("origin")) is not None:
            x = self._number(x), x.position, x.backward, self._stack(x.calls), x.line
        return f"{node.name} {target} {arguments} {self._types[id(value)]} {x}"

    def _constant(self, x: Any) -> object:
        if type(x) is not Tensor or x.is_meta or x.layout != torch.strided or x.nbytes > MAX_CONSTANT_BYTES:
            raise _Unstorable("it has a large or unusual constant")
        with _torch.clean_slate():
            flat = x.new_empty(x.numel(), device="cpu").copy_(x.reshape(-1))
            return self._number(x), _described(x), hashlib.sha256(flat.view(torch.uint8).numpy().tobytes()).hexdigest()

    def _number(self, item: object) -> int:
        if id(item) not in self._numbers:
            self._numbers[id(item)] = len(self.shared)
            self.shared.append(item)
        return self._numbers[id(item)]


def _operator_name(op: Any) -> str:
    if op is not operator.getitem and not (isinstance(op, _torch.OpOverload) and op.namespace in _NAMESPACES):
        raise _Unstorable(f"it calls {op}")
    return str(op)


def _check_argument(item: Any) -> None:
    """Each of these has a `repr` that says all about it. A node's is its name."""
    if type(item) is not fx.Node and type(item) not in PLAIN:
        raise _Unstorable(f"it passes a {type(item).__name__} to an operator")


def _described(x: Any) -> Any:
    if not isinstance(x, Tensor):
        _check_argument(x)
        return x
    if x.layout != torch.strided:
        raise _Unstorable("it has a sparse tensor")
    return x.shape, x.stride(), x.storage_offset(), x.dtype, x.requires_grad
