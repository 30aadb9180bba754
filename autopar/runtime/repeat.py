"""Running one program again and again, as for tokens, with no work on the host for each parameter."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from autopar import _torch
from autopar.codegen.program import Program
from autopar.frontend.structure import Arguments
from autopar.ir.layout import R
from autopar.ops.prepared import Prepared
from autopar.runtime.agreement import Agreement
from autopar.runtime.debugging.mode import debugging
from autopar.runtime.feeding import Feeder, Owner
from autopar.runtime.host import Attempts
from autopar.runtime.jit.variants import Variant
from autopar.runtime.parameters.tensors import Spread
from autopar.runtime.runner import Runner


class Repeater(Runner):
    """A runner for a loop of calls without gradients, in which nothing else touches the model."""

    def program_for(self, args: Sequence[Any], kwargs: Mapping[str, Any], is_repeated: bool = False) -> Program:
        """That of a call without gradients. No parameter moves."""
        arguments, request = self.request(self.model, args, kwargs, grad=False)
        return self._variant(arguments, replace(request, is_repeated=is_repeated), Attempts())[0].program

    def repeat(self, calls: int, /, *args: Any, **kwargs: Any) -> Any:
        """A call in a loop that treats the model alike each time. If the last `calls` found it untouched, so is it now.

        Looking a model over takes a few milliseconds, which is as long as a token may take.
        """
        self._variants.is_trusted = self._variants.calm >= calls
        try:
            return self.call(self.model, args, kwargs)
        finally:
            self._variants.is_trusted = False

    def bound(self, calls: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
        """`repeat` for the rest of a loop, which all ranks are in. Calls like this one go straight to their program."""
        arguments, request = self.request(self.model, args, kwargs, grad=False)
        variant, usual = self._variants.find(request, ()), functools.partial(self.repeat, calls)
        is_calm = self._variants.calm >= calls and not (self.store.have_moved() or debugging())
        is_ready = variant is not None and variant.program is self.program and can_repeat(variant)
        if not all(self.world.gather(is_calm and is_ready)) or variant is None:
            return usual
        repeat: Repeat | None = Repeat(variant, arguments, self, self._feeder, self.agreement)

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal repeat
            given = Arguments.of(self.entry(self.model).names, args, kwargs, self.state.holds)
            repeat = repeat if repeat and repeat.takes(given) else None  # another call may move the parameters
            return repeat(given) if repeat else usual(*args, **kwargs)

        return call

    def release_graphs(self) -> None:
        """Destroy its CUDA graphs. Each is recorded again when it is next needed."""
        self._variants.release_graphs()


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
