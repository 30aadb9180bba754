"""What a finished trace needs of its inputs' memory: which must be contiguous, and which a call must copy."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from autopar import _torch
from autopar.frontend import aliasing
from autopar.frontend.captured import Capture
from autopar.frontend.functionalize import storages
from autopar.frontend.hints import Escape
from autopar.frontend.intercept import Interceptor
from autopar.ir.graph import leaves

_PACKED = (torch.uint8, torch.int8, torch.int16, torch.int32)
"""A buffer of these may be a quantized weight, which is too large to copy at each call."""


class InputAliasing:
    """For a graph that is not functionalized yet. The first `state` of the `inputs` are the model's own tensors."""

    def __init__(
        self, captured: Capture, graph: fx.Graph, inputs: Sequence[Tensor], state: int, seen: Interceptor
    ) -> None:
        self._captured, self._graph, self._inputs, self._state, self._seen = captured, graph, inputs, state, seen

    def note(self, checked: set[int] | None) -> None:
        """Put what the runtime must know into the capture. Autograd has saved the `checked` storages, if not all."""
        captured, graph, inputs, seen = self._captured, self._graph, self._inputs, self._seen
        strided = seen.asked_for_layout | aliasing.read_by_strides(graph)
        told = aliasing.told_from_copies(graph, seen.scripts_views)
        strided |= aliasing.laying_out(graph, seen.script_asked_for_layout | told)
        captured.contiguous = self._places(strided | (seen.perhaps_copied & aliasing.written(graph)))
        buffers = (x for x in inputs[captured.parameters : self._state] if x.dtype not in _PACKED)
        saved = seen.blocks.with_repeats(aliasing.saved(graph))
        unsaved = set(map(_torch.storage_id, [*buffers, *inputs[self._state :]])) - saved
        captured.copied = self._places(aliasing.copied(graph) | unsaved)
        own = inputs[captured.parameters : self._state]
        captured.saved = self._places(saved - {_torch.storage_id(x) for x in own if x.dtype in _PACKED})
        if checked is not None:
            captured.read_late = captured.saved - self._places(checked) - set(range(captured.parameters))
        made = saved - set(map(_torch.storage_id, inputs))
        outputs = leaves(graph.output_node().args)[: len(captured.reach)]
        captured.saved_outputs = frozenset(i for i, x in enumerate(outputs) if storages(x) & made)
        captured.rebound = self._places(aliasing.rebound(graph))

    def check_rereads(self, has_own_backward: bool) -> None:
        """Of the inputs that the call writes to and its backward reads. That would see the next call's write.

        Autograd raises for it, unless the write is through `.data` or the reader is the model's own code. A trained
        weight is left to the runtime, as a clamp or a mask changes nothing the second time.
        """
        for place in sorted(self._places(aliasing.overwritten_and_reread(self._graph))):
            x = self._inputs[place]
            is_unchecked = has_own_backward or _torch.storage_id(x) in self._seen.through_data
            if is_unchecked and place < self._state and not x.requires_grad:
                name = self._captured.names[place]
                raise Escape(f"its backward pass reads {name}, which the next call overwrites. Compute with a clone")

    def _places(self, storages: set[int]) -> frozenset[int]:
        storages = self._seen.blocks.with_repeats(storages)
        return frozenset(place for place, x in enumerate(self._inputs) if _torch.storage_id(x) in storages)
