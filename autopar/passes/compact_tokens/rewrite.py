"""Rewriting the selected nodes for the compact tokens, with moves between them and the others."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from autopar import ops
from autopar.analysis.rules.experts import is_experts
from autopar.analysis.rules.microbatches import is_marker
from autopar.frontend.origin import Origin
from autopar.ir.decisions import Strategy
from autopar.ir.graph import Call, Node, Role, TensorType, Use, Value
from autopar.ir.layout import Layout, Shape, Shard
from autopar.ir.sizes import hint, settled
from autopar.passes.compact_tokens.moves import Compaction, Moves, New
from autopar.passes.compact_tokens.selection import has_tokens, root_layout, select, through_views
from autopar.passes.dead_tokens.attention import ATTENTIONS, BACKWARDS
from autopar.passes.dead_tokens.flags import Flags
from autopar.passes.dead_tokens.proof import Dead, Proof, Skip, Unproved
from autopar.passes.dead_tokens.step import Step
from autopar.passes.editing import arguments_of, calling, new_node
from autopar.passes.live_tokens import find_proofs, skipping, with_arguments, with_flags, with_live
from autopar.passes.views import expand, narrow, permute, reshape

aten = torch.ops.aten


def compact_tokens(origins: Mapping[Node, Origin], device: str, compaction: Compaction) -> Mapping[Node, Origin]:
    """The nodes, on the compact tokens of the first grid that attention goes over. Raises Unproved."""
    step = Step(origins)
    proofs, flags = find_proofs(step), Flags(step, is_mirrored=device != "cpu")
    if not (proofs and proofs[0].sights):
        raise Unproved
    others, selected = skipping(step, proofs, flags), select(proofs[0])
    rewrite = _Rewrite(proofs[0], Moves(proofs[0], compaction, flags), flags)
    for node in list(origins)[step.start :]:
        if node in selected:
            rewrite.add_compact(node, selected[node])
        else:
            rewrite.add_whole(node, others.get(node, [node]))
    return with_flags(step, flags, rewrite.nodes)


class _Rewrite:
    def __init__(self, proof: Proof, moves: Moves, flags: Flags) -> None:
        self._proof, self._moves, self._flags = proof, moves, flags
        self.nodes: dict[Node, list[Node]] = defaultdict(list)
        """What takes each node's place. A move follows the node that makes its value, so all readers share it."""
        self._compact: dict[Value, tuple[Use, Layout]] = {}
        """The results of the selected nodes."""
        self._compacted = functools.cache(self._find_compacted)
        self._restored = functools.cache(self._find_restored)
        self._marks = functools.cache(self._find_marks)
        self._choices = functools.cache(self._find_choices)
        self._reader: Node

    def add_whole(self, node: Node, replacement: list[Node]) -> None:
        self._reader = node
        found = [
            replace(x, uses=uses) if (uses := tuple(map(self._whole, x.uses))) != x.uses else x for x in replacement
        ]
        self.nodes[node] += found

    def add_compact(self, node: Node, strategy: Strategy) -> None:
        assert node.call is not None
        self._reader, pairs = node, list(zip(node.results, strategy.results, strict=True))
        uses = tuple(self._operand(node, strategy, index) for index in range(len(node.uses)))
        results = tuple(Value(x.name, replace(x.type, shape=self._moves.shape(x.type.shape, at))) for x, at in pairs)
        call = replace(node.call, operands=tuple(x.type for x in uses), results=tuple(x.type for x in results))
        new = self._adapted(node, replace(node, uses=uses, results=results, call=call))
        self.nodes[node].append(new)
        for (value, layout), result, made in zip(pairs, results, new.results, strict=True):
            self._compact[value] = reshape(Use(made), result.type.shape), layout

    def _adapted(self, old: Node, new: Node) -> Node:
        """For the operators that need more than their tensors' new types."""
        assert new.call is not None
        if (skip := self._proof.skips.get(old)) and skip.dead is Dead.UNREAD:
            return with_live(new, skip, self._read_tokens(skip))
        if is_marker(new, *ATTENTIONS, *BACKWARDS):
            return self._attention(old, new)
        if is_experts(new):
            shape = {"shape": list(new.results[1].type.shape)} if new.call.op is ops.routed_experts else {}
            return with_arguments(new, choices=self._choices(arguments_of(new)["choices"]), **shape)
        if new.call.op is aten.full.default:
            return replace(new, call=replace(new.call, args=[list(new.results[0].type.shape), *new.call.args[1:]]))
        if new.call.op is ops.uniform:
            return self._samples(old, new)
        return new

    def _samples(self, old: Node, new: Node) -> Node:
        """A token draws what it would in its own place."""
        sizes = settled(math.prod(self._proof.grid)), old.type.shape[-1]
        tokens, columns = (self._flags.new(aten.arange.default, [n], (n,), torch.int64) for n in sizes)
        result = Value(old.results[0].name, TensorType((*self._moves.grid, sizes[1]), torch.float32))
        args = [new.uses[0], self._early(reshape(tokens, self._proof.grid)), columns]
        return calling(replace(new, results=(result,)), ops.uniform_at, args)

    def _attention(self, old: Node, new: Node) -> Node:
        """The tokens keep their order, so the causal flag holds. `window` tells the cost model of the rows."""
        named = arguments_of(old)
        marks = (named[name] and self._flags.copied(named[name]) for name in ("query_marks", "key_marks"))
        new = with_arguments(new, **dict(zip(("query_marks", "key_marks"), map(self._marks, marks), strict=True)))
        assert old.call is not None and new.call is not None
        row = max(1, hint(self._proof.grid[1]) // (2 if named["causal"] else 1))
        return replace(new, call=replace(new.call, kwargs={"window": min(row, old.call.named["window"] or row)}))

    def _find_marks(self, own: Use | None) -> Use:
        """With two more, by which a token sees only its row. The dead ones see each other, as if they were a row."""
        grid, new = self._moves.grid, self._flags.new
        rows = reshape(self._moves.rows, (*grid, 1))
        parts = [rows, new(aten.neg.default, [rows], rows.type.shape, torch.int64)]
        if own:
            marks = self._early(expand(own, (*self._proof.grid, own.type.shape[2])))
            is_dead = reshape(self._is_dead(), rows.type.shape)
            parts.append(new(aten.masked_fill.Scalar, [marks, is_dead, 0], marks.type.shape, marks.type.dtype))
        shape = (*grid, sum(part.type.shape[2] for part in parts))
        return self._flags.mirrored(new(aten.cat.default, [parts, 2], shape, torch.int64))

    def _find_choices(self, own: Use) -> Use:
        """Dead tokens choose no expert. They are all alike, and would crowd one."""
        args = [own, reshape(self._is_dead(), (own.type.shape[0], 1)), -1]
        node = new_node(f"{self._reader.name}.live", aten.masked_fill.Scalar, args, own.type, self._reader)
        self.nodes[self._reader].append(node)
        return Use(node.results[0])

    def _is_dead(self) -> Use:
        return self._flags.new(aten.eq.Scalar, [self._moves.rows, 0], self._moves.grid)

    def _read_tokens(self, skip: Skip) -> Use:
        """A flag for each compact token, for a matmul that needs only those that are read."""
        live = self._early(self._flags.live(self._proof, Dead.UNREAD))
        live = permute(live, (1, 0)) if skip.is_by_position else live
        return self._flags.mirrored(reshape(live, (settled(math.prod(self._moves.grid)),)))

    def _early(self, x: Use) -> Use:
        """The compact tokens of a tensor that starts with the grid's dims, and is made along with the flags."""
        return self._moves.compacted(x, self._proof.along(0, 1), self._flags.new)

    def _operand(self, node: Node, strategy: Strategy, index: int) -> Use:
        use, layout = node.uses[index], strategy.operands[index]
        if not any(isinstance(at, Shard) for at in layout):
            return self._whole(use)
        if not has_tokens(layout):  # it is broadcast over rows or positions, as a rotary embedding's tables are
            shape, layout = node.results[0].type.shape, strategy.results[0]
            own = (1,) * (len(shape) - use.type.ndim) + use.type.shape
            dims = {at.dim for at in layout if isinstance(at, Shard)}
            full = tuple(shape[dim] if dim in dims else size for dim, size in enumerate(own))
            return self._compacted(expand(reshape(use, own), full), layout)
        if (root := root_layout(self._proof, use, layout)) is None:
            return self._compacted(use, layout)
        made, at = self._compact.get(use.value, (None, None))
        x = made if made and at == root else self._compacted(Use(use.value), root)
        layouts = through_views(self._proof, use, root) or []
        for view, after in zip(use.views, layouts[1:], strict=True):
            x = _viewed(x, view, self._moves.shape(view.results[0].shape, after))
        return x

    def _whole(self, use: Use) -> Use:
        if use.value not in self._compact:
            return use
        x = self._restored(use.value)
        for view in use.views:
            x = _viewed(x, view, view.results[0].shape)
        return x

    def _find_compacted(self, use: Use, layout: Layout) -> Use:
        return self._moves.compacted(self._whole(use), layout, self._after(use.value, "compact"))

    def _find_restored(self, value: Value) -> Use:
        x, layout = self._compact[value]
        if not has_tokens(layout):  # a sum over them
            return x
        known = self._proof.known[value]
        new = self._after(value, "restored")
        return self._moves.restored(x, value.type.shape, layout, new, with_zeros=bool(known.zero or known.gates))

    def _after(self, value: Value, kind: str) -> New:
        """What makes nodes as early as they can read a value."""
        maker = self._proof.step.producer[value]
        place = self._reader if maker.role is Role.TANGENT else maker
        if maker.role is not Role.TANGENT and not (maker.call and maker in self.nodes):
            return self._flags.new

        def new(op: Any, args: list[Any], shape: Shape, dtype: torch.dtype) -> Use:
            name = f"{value.name}.{kind}.{len(self.nodes[place])}"
            self.nodes[place].append(node := new_node(name, op, args, TensorType(shape, dtype), place))
            return Use(node.results[0])

        return new


def _viewed(x: Use, view: Call, shape: Shape) -> Use:
    """A view like this one, which gives that shape."""
    if view.op is aten.permute.default:
        return permute(x, view.args[1])
    if view.op is aten.slice.Tensor:
        _, dim, start, _, step = view.args
        return narrow(x, dim, start, shape[dim], step)
    return expand(x, shape) if view.op is aten.expand.default else reshape(x, shape)
