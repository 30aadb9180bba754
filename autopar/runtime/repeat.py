"""Running one program again and again, as for tokens, with no work on the host for each parameter."""

from typing import Any

import torch

from autopar import _torch
from autopar.frontend.structure import Arguments
from autopar.ir.layout import R
from autopar.ops.prepared import Prepared
from autopar.runtime.agreement import Agreement
from autopar.runtime.feeding import Feeder, Owner
from autopar.runtime.jit.variants import Variant
from autopar.runtime.parameters.tensors import Spread


def can_repeat(variant: Variant) -> bool:
    """Whether a call is nothing but its program's forward pass, from whole tensors to new ones."""
    capture, program = variant.traced.capture, variant.program
    asks = capture.guards or capture.contiguous or capture.asks_for_grad
    varies = variant.lengths or variant.counts or program.seed_count
    changes = capture.effects or capture.rebound or capture.updates_arguments or program.updates
    is_whole = all(x == R for layout in (*program.input_layouts.values(), *program.output_layouts) for x in layout)
    shares = capture.views or capture.shared_result or capture.fetched or capture.orders or capture.expanded
    return is_whole and not (asks or varies or changes or shares or program.gradients or program.fetched)


class Repeat:
    """A variant that is bound to the model's tensors. It is valid for as long as nothing touches the model."""

    def __init__(self, variant: Variant, like: Arguments, owner: Owner, feeder: Feeder, agreement: Agreement) -> None:
        self._variant, self._owner, self._feeder, self._agreement = variant, owner, feeder, agreement
        self._kind, self._is_replayed = _kind(like), False
        program, traced, held = variant.program, variant.traced, owner.state.tensors
        ports = traced.ports([*held, *like.tensors])
        for port in program.input_layouts:
            ports[port] = feeder.on_device(ports[port])
        given = (ports[port] for port in program.reads)
        self._box = [(x.share.local if isinstance(x, Spread) else x).contiguous() for x in given]
        places = enumerate(traced.used[port] - len(held) for port in program.reads)
        self._places = {at: index for at, index in places if 0 <= index < len(like.tensors)}
        """For each place in the box that is an argument's, which argument that is."""

    def takes(self, arguments: Arguments) -> bool:
        return _kind(arguments) == self._kind

    def __call__(self, arguments: Arguments) -> Any:
        """The ranks still sync, so that one which has drawn another token gets an error, and does not wait for ever.

        While calls are replayed, they do that after the launch, when the host would only wait for the GPU.
        """
        variant, owner, box, syncs_late = self._variant, self._owner, list(self._box), self._is_replayed
        if not syncs_late:
            self._sync(arguments)
        for at, index in self._places.items():
            box[at] = self._feeder.on_device(arguments.tensors[index]).contiguous()
        running, guarding = owner.recorder.running(variant.program.plan), owner.world.guarding()
        with torch.no_grad(), _torch.without_autocast(), Prepared(has_fixed_sizes=True).shared(), running, guarding:
            if variant.replay:
                results, lease = variant.replay.forward(box, is_in_place=self._is_replayed)
                self._is_replayed = lease is not None
            else:
                results = variant.program.forward(box)
        if syncs_late:
            self._sync(arguments)
        return variant.traced.capture.result.fill(results)

    def _sync(self, arguments: Arguments) -> None:
        self._agreement.have_same_program(self._variant.serial, 0, arguments.tensors, 0, 0, self._owner.state)


def _kind(arguments: Arguments) -> object:
    return arguments.parts, arguments.repeats, [(x.shape, x.dtype, type(x)) for x in arguments.tensors]
