"""Whether a model may be given a cache of a fixed size. passes/padding.py has the proof, and this its trace."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import CaptureError
from autopar.frontend.capture import capture
from autopar.frontend.hints import CallHints
from autopar.frontend.structure import Arguments
from autopar.integrations.transformers.decoding.decoder import Decoder
from autopar.ir.sizes import Symbols
from autopar.passes.padding import reader_of_padding, reads_place
from autopar.runtime.runner import Runner


class Proof:
    """The proof that spare slots do not change a token's logits. Making it raises CaptureError if there is none."""

    def __init__(self, runner: Runner, position: Tensor, inputs: Mapping[str, Any], mask: str) -> None:
        """`inputs` are the token's, of which `mask` names the one that says which slots are in use."""
        decoder, world = runner.model, runner.world
        assert isinstance(decoder, Decoder)
        self._symbols, self._shortest = Symbols(), decoder.capacity + 1
        self._slots = self._symbols.new(decoder.capacity)
        used = inputs[mask][:, : decoder.capacity]
        real = Arguments.of(("position", "slots"), (position, used), {**inputs, mask: used})
        masks = [index for index, x in enumerate(real.tensors) if x is used]
        with _torch.clean_slate(), self._symbols.fake_mode():
            shapes = ((len(x), self._slots) if x is used else x.shape for x in real.tensors)
            fakes = [torch.empty(s, dtype=x.dtype, device="cpu") for s, x in zip(shapes, real.tensors, strict=True)]
        mode = runner.settings.mode(world.device, False, world.place.device).passed(real.tensors)
        call_hints = CallHints(arguments=real.tensors)

        def traced(arguments: Arguments) -> Any:
            return capture(decoder, decoder.outline, arguments, mode, call_hints)[0]

        captured = None
        with contextlib.suppress(CaptureError):
            captured = traced(replace(real, tensors=fakes))
        if captured is None:  # only a trace at plain sizes can learn which functions must stay outside the graph
            traced(real)
            captured = traced(replace(real, tensors=fakes))
        first = len(captured.names) - len(fakes)
        reader = functools.partial(reader_of_padding, captured.module, self._slots, [first + index for index in masks])
        # Under a sliding window, a key lies elsewhere than in transformers' cache. Only its masks know where.
        slides = any(0 < slots.window < decoder.capacity for slots in decoder.slots.values())
        if found := reader(lambda line: not slides or _is_of_masks(line)):
            raise CaptureError(f"its {found} may give other results with a cache of a fixed size")
        self.ignores_left_padding = not (reader(_is_of_masks) or reads_place(captured.module, first, _is_of_masks))
        """Whether only masks go by a token's place in the cache, which padding before it shifts."""

    def holds_from(self, length: int) -> bool:
        """Whether the model's Python takes the traced way with any number of keys from `length` up to the capacity."""
        while self._shortest > length and self._symbols.admits(
            self._symbols.lengths([(self._slots, self._shortest - 1)])
        ):
            self._shortest -= 1
        return self._shortest <= length


def _is_of_masks(line: str) -> bool:
    return line.startswith("masking_utils.py:")
