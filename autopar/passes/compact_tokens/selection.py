"""Which nodes may run on the live tokens alone, by what a proof knows of their results."""

from collections import defaultdict

import torch

from autopar import ops
from autopar.analysis.linearity import keeps_zeros
from autopar.analysis.propagation import strategy_keeping
from autopar.analysis.rules import Fusion, fusion_of, is_recomputable, rule_of
from autopar.analysis.rules.experts import is_experts
from autopar.analysis.rules.microbatches import is_marker
from autopar.analysis.strategies import read_through
from autopar.ir.decisions import Strategy
from autopar.ir.graph import Node, Use, Value, leaves
from autopar.ir.layout import Layout, P, R, Shard
from autopar.ir.sizes import hint, is_same
from autopar.passes.dead_tokens.attention import ATTENTIONS, BACKWARDS
from autopar.passes.dead_tokens.proof import Proof, Tokens, Unproved
from autopar.passes.editing import arguments_of
from autopar.passes.narrowing import narrowed

aten = torch.ops.aten


def select(proof: Proof) -> dict[Node, Strategy]:
    """The nodes, each with where the tokens lie in its tensors. Raises Unproved.

    They spread forward from the matmuls that skip, for as long as dead tokens are wrong or zero anyway. Then they
    spread backward, to the nodes whose dead tokens nothing reads any more, such as the embedding and dropout's masks.
    """
    selection, nodes = _Selection(proof), list(proof.step.origins)
    for node in nodes[proof.step.start :]:
        if node.call and (strategy := selection.by_proof(node)):
            selection.add(node, strategy)
    wanted: dict[Value, set[Layout | None]] = defaultdict(set)
    for node in reversed(nodes[proof.step.start :]):
        if node.call and node not in selection.found and (strategy := selection.by_readers(node, wanted)):
            selection.add(node, strategy)
        layouts = selection.found[node].operands if node in selection.found else [None] * len(node.uses)
        for use, layout in zip(node.uses, layouts, strict=True):
            wanted[use.value].add(layout and root_layout(proof, use, layout))
    for node in nodes:
        tied = rule_of(node.call).tied if node.call else None
        if tied is not None and (node in selection.found) != (node.uses[tied].value in selection.values):
            raise Unproved  # only its maker can lay that operand out, so it cannot be moved
    return selection.found


def has_tokens(layout: Layout) -> bool:
    return all(isinstance(placement, Shard) for placement in layout)


def through_views(proof: Proof, use: Use, root: Layout) -> list[Layout] | None:
    """Where the tokens lie after each view, unless one cuts or repeats them."""
    found = [root]
    for view in use.views:
        if view.op is aten.slice.Tensor and any(at.dim == view.args[1] for at in found[-1] if isinstance(at, Shard)):
            return None
        if not (layout := proof.moved(found[-1], proof.whole, [view])) or not has_tokens(layout):
            return None
        found.append(layout)
    return found


def root_layout(proof: Proof, use: Use, layout: Layout) -> Layout | None:
    """Where the tokens lie in a value that is read in this layout, if its views carry them all."""
    root = read_through(tuple(map(proof.step.hinted, use.views)), layout, proof.mesh(proof.whole)).root
    layouts = through_views(proof, use, root) if has_tokens(root) else None
    return root if layouts and layouts[-1] == layout else None


class _Selection:
    def __init__(self, proof: Proof) -> None:
        self._proof, self._step, self._mesh = proof, proof.step, proof.mesh(proof.whole)
        self.found: dict[Node, Strategy] = {}
        self.values = set[Value]()
        self._has_heads = all(is_same(x.span, proof.whole) or hint(x.span.length) == 1 for x in proof.gates)
        """If the logits are shifted, they would have to be restored. The heads' inputs are smaller."""

    def add(self, node: Node, strategy: Strategy) -> None:
        self.found[node] = strategy
        self.values.update(node.results)

    def by_proof(self, node: Node) -> Strategy | None:
        if is_marker(node, *ATTENTIONS, *BACKWARDS):
            return self._of_attention(node)
        if node in self._proof.skips:
            return self._of_matmul(node)
        read = ((i, self._proof.read(use)) for i, use in enumerate(node.uses))
        known = {i: x for i, x in read if x and is_same(x.span, self._proof.whole)}
        first = next((i for i in known if node.uses[i].value in self.values), None)
        if first is None or (strategy := self._keeping(node, first, known[first].layout)) is None:
            return None
        zeros = {i for i, x in known.items() if x.zero and x.layout == strategy.operands[i]}
        adds_nothing = keeps_zeros(node, zeros, self._step.producer)
        results = zip(node.results, strategy.results, strict=True)
        is_exact = all(adds_nothing if set(at) == {P} else self._is_spare(value, at) for value, at in results)
        return strategy if is_exact else None

    def by_readers(self, node: Node, wanted: dict[Value, set[Layout | None]]) -> Strategy | None:
        """If all that read its results take only their live tokens."""
        assert node.call is not None
        is_light = is_recomputable(node) and fusion_of(node.call) is not Fusion.NONE
        read = {i: layout for i, value in enumerate(node.results) for layout in wanted[value]}
        if not (is_light or is_marker(node, aten.mm.default, aten.addmm.default)) or node in self._proof.skips:
            return None
        if not read or any(None in wanted[value] or len(wanted[value]) > 1 for value in node.results):
            return None
        index, layout = next(iter(read.items()))
        assert layout is not None
        if node.call.op is ops.uniform:
            return self._of_samples(node, layout)
        strategy = self._keeping(node, len(node.uses) + index, layout)
        is_as_read = strategy and all(strategy.results[i] == at for i, at in read.items())
        return strategy if strategy and is_as_read and all(map(has_tokens, strategy.results)) else None

    def _is_spare(self, value: Value, layout: Layout) -> bool:
        """Whether a value's dead tokens need not be computed."""
        known = self._proof.known.get(value)
        return bool(known and (known.wrong or known.zero) and known.is_at(Tokens(layout, self._proof.whole)))

    def _of_matmul(self, node: Node) -> Strategy | None:
        skip, a = self._proof.skips[node], len(node.uses) - 2
        is_head = not self._step.at_heads.isdisjoint(use.value for use in node.uses)
        if not is_same(skip.span, self._proof.whole) or (is_head and not self._has_heads):
            return None
        return self._keeping(node, a, self._proof.flat(int(skip.op is ops.live_outer), skip.span, skip.is_by_position))

    def _of_samples(self, node: Node, layout: Layout) -> Strategy | None:
        """A sample's hash starts from the index of its row, which must be its token's."""
        shape, proof = node.type.shape, self._proof
        by_row = proof.along(0, 1) if is_same(shape[:-1], proof.grid) else None
        is_flat = is_same(shape[:-1], [proof.count(proof.whole)]) and layout == proof.flat(0, proof.whole)
        if self._step.origins[node].backward or not (layout == by_row or is_flat):
            return None
        return Strategy((), ((R,) * len(layout),), (layout,))

    def _of_attention(self, node: Node) -> Strategy | None:
        """Marks must say all that a query sees. Anything else goes by a key's position in its row, as dropout does."""
        proof, named = self._proof, arguments_of(node)
        tokens, marks = proof.along(0, 2), [named["query_marks"], named["key_marks"]]
        if is_marker(node, *BACKWARDS):
            if named["out"].value not in self.values:
                return None
        elif not (
            node in proof.idle
            and is_same(named["k"].type.shape[:3:2], proof.grid)
            and any((known := proof.read(named[name])) and known.wrong for name in "kv")
            and not any(named.get(name) for name in ("mask", "bias", "draws"))
        ):
            return None
        if not all(self._is_spare(value, tokens) for value in node.results):
            raise Unproved
        operands = tuple((R,) * len(tokens) if use in marks else tokens for use in node.uses)
        return Strategy((), operands, (tokens,) * len(node.results))

    def _keeping(self, node: Node, position: int, layout: Layout) -> Strategy | None:
        """The strategy that keeps a tensor's tokens apart, if it makes the same call for any of them."""
        assert node.call is not None
        call = self._step.hinted(node.call)
        if (strategy := strategy_keeping(call, position, layout, self._mesh)) is None or None in strategy.splits:
            return None
        if is_experts(node):
            return strategy if node in self._proof.idle else None
        for size, placements in zip(self._mesh, zip(*strategy.operands, *strategy.results, strict=True), strict=True):
            one = narrowed(call, placements, size, 1)
            if one is None or (call.op is not aten.full.default and leaves(one.args) != leaves(call.args)):
                return None
        is_pointwise = torch.Tag.pointwise in call.op.tags or call.op in (ops.rotary, ops.rotary_backward)
        layouts = [at for at in strategy.operands if not has_tokens(at)]
        is_read_whole = all(at == R or (is_pointwise and isinstance(at, Shard)) for each in layouts for at in each)
        return strategy if is_read_whole else None
