"""The values of a trace's fake tensors, as far as they can be known without running the model.

What comes from inputs, buffers and constants is computed. A float that depends on weights or on chance is made up, and
what follows from it is computed from that: a top-k of noise is still a valid choice of experts.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, fx

from autopar import _torch
from autopar.frontend.functionalize import is_mutation, targets
from autopar.ir.graph import map_leaves
from autopar.ir.sizes import hint, is_symbolic
from autopar.ops import host

MAX_BYTES = 2**28
"""No larger tensor is computed."""


class Source(IntEnum):
    CONSTANTS = 0
    INPUTS = 1
    GUESSES = 2


class Values:
    def __init__(self, fakes: Sequence[Tensor], real: Sequence[Tensor], parameters: int, state: int) -> None:
        """From inside a trace of `real`'s fakes. The first `state` are the model's own, its parameters first."""
        self._state = [_torch.storage_id(x) for x in fakes[:state]]
        self._graph, self._root = _torch.traced_graph()
        self._last: fx.Node | None = None
        self._sources: dict[fx.Node, Source] = {}
        self._known: dict[fx.Node, Any] = {}
        self._writes: dict[int, list[fx.Node]] = defaultdict(list)
        for place, (fake, tensor) in enumerate(zip(fakes, real, strict=True)):
            has_values = place >= parameters and not tensor.is_meta and type(tensor) is Tensor
            self._note(_torch.node_of(fake), tensor if has_values else None, Source.INPUTS)

    def source(self, x: Tensor) -> Source:
        self._catch_up()
        return self._source_now(_torch.node_of(x)) if isinstance(x, _torch.FakeTensor) else Source.CONSTANTS

    def tell(self, x: Tensor, value: Tensor | None, source: Source) -> None:
        """What a plain function has given for `x`."""
        self._catch_up()
        self._note(
            _torch.node_of(x), value if value is not None and value.shape == size_hints(x.shape) else None, source
        )

    def of(self, x: Tensor) -> Tensor | None:
        """None if that would take too much memory, or if it fails on what was made up."""
        if not isinstance(x, _torch.FakeTensor):
            return x
        self._catch_up()
        needed = self._needed(wanted := _torch.node_of(x))
        if any(_bytes(node.meta.get("val")) > MAX_BYTES for node in needed):
            return None
        found: dict[fx.Node, Any] = {}
        with _torch.outside_trace(), _torch.clean_slate():
            try:
                for node in sorted(needed):
                    found[node] = self._compute(node, found)
            except (RuntimeError, IndexError):
                return None
        return found[wanted]  # type: ignore[no-any-return]

    def draws_behind(self, x: Tensor) -> list[fx.Node]:
        """The random scalars that `x` comes from, if it comes from nothing else that is unknown."""
        leaves = [node for node in self._needed(_torch.node_of(x)) if self._is_made_up(node)]
        return leaves if all(node.target is torch.ops.aten.rand.default for node in leaves) else []

    def writes_to_state(self) -> int:
        """How many operators have written to the model's own tensors so far."""
        return sum(map(self.writes_to, self._state))

    def writes_to(self, storage: int) -> int:
        """How many operators have so far. A tensor's version misses some, as batch norm's of its statistics."""
        self._catch_up()
        return len(self._writes.get(storage, ()))

    def is_drawn(self, x: Tensor) -> bool:
        return any(node.meta.get("is_drawn") for node in self._needed(_torch.node_of(x)))

    def _note(self, node: fx.Node, value: Tensor | None, source: Source) -> None:
        self._known[node], self._sources[node] = value, Source.GUESSES if value is None else source

    def _catch_up(self) -> None:
        node = self._last.next if self._last else next(iter(self._graph.nodes))
        while node.op != "root":
            if node not in self._sources:
                own = Source.INPUTS if is_symbolic(node.meta.get("val")) else Source.CONSTANTS
                own = Source.GUESSES if _is_opaque(node) else own
                self._sources[node] = max([own, *map(self._source_now, node.all_input_nodes)])
            for target in targets(node) if is_mutation(node) else ():
                self._writes[_storage(target)].append(node)
            self._last, node = node, node.next

    def _source_now(self, node: fx.Node) -> Source:
        return max(self._sources[each] for each in (node, *self._writes.get(_storage(node), ())))

    def _is_made_up(self, node: fx.Node) -> bool:
        if node in self._known:
            return self._known[node] is None
        value = node.meta.get("val")
        is_float = isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
        return self._sources[node] is Source.GUESSES and (is_float or _is_opaque(node))

    def _needed(self, wanted: fx.Node) -> set[fx.Node]:
        found, stack = {wanted}, [wanted]
        while stack:
            if not self._is_made_up(node := stack.pop()) and not is_symbolic(node.meta.get("val")):
                inputs = () if node in self._known else node.all_input_nodes
                fresh = {*inputs, *self._writes.get(_storage(node), ())} - found
                found |= fresh
                stack += fresh
        return found

    def _compute(self, node: fx.Node, found: dict[fx.Node, Any]) -> Any:
        if is_symbolic(value := node.meta.get("val")):
            return hint(value)
        if self._is_made_up(node):
            return map_leaves(value, made_up)
        if node in self._known or node.op == "get_attr":
            tensor = self._known[node] if node in self._known else getattr(self._root, str(node.target))
            return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), found.__getitem__)
        is_view = node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
        function: Any = torch.reshape if is_view else node.target
        return function(*args, **kwargs)


def made_up(like: Tensor) -> Tensor:
    """The same on every rank."""
    if like.is_floating_point() or like.is_complex():
        return torch.randn(size_hints(like.shape), generator=torch.Generator().manual_seed(0), device="cpu").to(
            like.dtype
        )
    return torch.ones(size_hints(like.shape), dtype=like.dtype, device="cpu")


def size_hints(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(hint, shape))


def _is_opaque(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, _torch.OpOverload):
        return False
    return (
        op in host.FUNCTIONS or op is torch.ops.autopar.uniform.default or torch.Tag.nondeterministic_seeded in op.tags
    )


def _storage(node: fx.Node) -> int:
    return _torch.storage_id(x) if isinstance(x := node.meta.get("val"), Tensor) else 0


def _bytes(value: Any) -> int:
    return math.prod(size_hints(value.shape)) * value.dtype.itemsize if isinstance(value, Tensor) else 0
