"""What the proofs for all grids ask about a step's nodes."""

import functools
import math
from collections.abc import Iterator, Mapping

import torch

from autopar import ops
from autopar.analysis.cost import is_heavy
from autopar.analysis.rules import is_barrier, is_recomputable
from autopar.analysis.rules.microbatches import is_marker
from autopar.frontend.origin import Origin
from autopar.ir.graph import Node, Role, Value
from autopar.ir.sizes import hint

aten = torch.ops.aten


class Step:
    """The nodes of forward and backward, in order."""

    def __init__(self, origins: Mapping[Node, Origin]) -> None:
        self.origins, self.producer = origins, {value: node for node in origins for value in node.results}
        self.start = max((i + 1 for i, node in enumerate(origins) if is_barrier(node)), default=0)
        """The first node after the last guard. The flags cannot be made earlier."""
        self.hinted = functools.cache(lambda call: call.at(hint))
        self.cheap = {node.results[0] for node in origins if node.role is Role.INPUT}
        """The values that can be made again from the inputs, before all else."""
        for node in origins:
            is_exact = is_marker(node, aten.argmax.default) and not node.uses[0].type.dtype.is_floating_point
            is_light = is_exact or (is_recomputable(node) and not is_heavy(node))
            if is_light and all(use.value in self.cheap for use in node.uses):
                self.cheap.update(node.results)
        softmaxes = (x for x in origins if is_marker(x, ops.top_logit, aten._log_softmax.default))
        self.heads = dict.fromkeys(head for node in softmaxes for head in self._matmuls_behind(node.uses[0].value))
        """The matmuls that make logits."""
        self.at_heads = {use.value for head in self.heads for use in head.uses[-2:]}
        """Their operands, but for a bias."""

    def _matmuls_behind(self, logits: Value) -> Iterator[Node]:
        size, stack, seen = hint(math.prod(logits.type.shape)), [logits], set[Value]()
        while stack:
            if is_marker(node := self.producer[stack.pop()], aten.mm.default, aten.addmm.default):
                yield node
            elif not is_heavy(node):
                values = dict.fromkeys(use.value for use in node.uses if use.value not in seen)
                stack += [x for x in values if hint(math.prod(x.type.shape)) >= size]
                seen.update(values)
