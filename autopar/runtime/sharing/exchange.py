"""The other ranks, as the place where a single-device program's parameters and gradients wait."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from autopar.distributed.deputy import Errand
from autopar.distributed.world import World
from autopar.runtime.offload.tier import Slab, Tier
from autopar.runtime.parameters.ledger import Ledger, key_for
from autopar.runtime.parameters.shards import Share
from autopar.runtime.sharing.averager import Averager
from autopar.runtime.sharing.streams import SideStream


class Exchange:
    """The tier of a rank's programs. A parameter's handle is its share. Activations go on to a real tier."""

    def __init__(self, world: World, ledger: Ledger, averager: Averager, tier: Callable[[], Tier]) -> None:
        self._device, self._ledger, self.averager, self._tier = world.device, ledger, averager, tier
        self._stream = SideStream(world.device)
        self.errand = Errand.STEP
        """Of the call that is running."""
        self._early: dict[int, Tensor] = {}
        """By port, the parameters whose gradients go to the averager as soon as they are made."""

    def reserve(self, _size: int) -> None:
        """The plan counts whole parameters, which are in no one place."""

    def begin_backward(self, parameters: dict[int, Tensor], watched: Sequence[int], is_syncing: bool) -> None:
        """Before a program's backward pass, which gives these parameters, by port, gradients that are to be stored.

        The nodes that store those of the `watched` ports have hooks.
        If its call was made outside `no_sync()`, the pass `is_syncing`, even if it is not the first since then.
        """
        self.errand, self._early = Errand.STEP, {}
        if parameters:
            self.averager.is_syncing |= is_syncing
            self.averager.begin([parameters[port] for port in watched if port in parameters])
            self._early = {port: x for port, x in parameters.items() if self.averager.takes_early(x)}

    def end_backward(self, reached: frozenset[int]) -> frozenset[int]:
        """Of the ports that have got a gradient, those for which it is autograd's."""
        early, self._early = self._early, {}
        self.averager.use([x for port, x in early.items() if port in reached])
        return reached.difference(early)

    def fetch_each(self, handles: Sequence[Share | Slab | Tensor], _narrow: object) -> list[Callable[[], Tensor]]:
        shares = [x for x in handles if isinstance(x, Share)]
        wholes = {x: x.local for x in shares if x.form.is_whole and not x.is_offloaded}
        if rest := [x for x in shares if x not in wholes]:
            self._stream.follow()
            with self._stream.running():
                found, _ = self._ledger.read(rest, "gathering weights", self.errand, key_for(rest, rest))
            wholes.update(zip(rest, found, strict=True))

        def arrived(whole: Tensor) -> Tensor:
            if rest:
                self._stream.join()
            return whole.contiguous()

        return [
            self._tier().fetch(x)
            if isinstance(x, Slab)
            else functools.partial(arrived, wholes[x] if isinstance(x, Share) else x)
            for x in handles
        ]

    def stash_each(self, tensors: Sequence[Tensor], ports: Sequence[Sequence[int]]) -> list[Callable[[], Any]]:
        """A gradient that autograd is to get, for a hook or `autograd.grad`, stays as it is."""
        waits: list[Callable[[], Any]] = []
        for x, own in zip(tensors, ports, strict=True):
            for port in (port for port in own if port in self._early):
                self.averager.add(self._early[port], x)
            kept = None if self._early.keys() >= set(own) else x
            waits.append(functools.partial(_same, kept) if own else self._tier().stash(x))
        self.averager.offer()
        return waits


def _same(x: Tensor | None) -> Tensor | None:
    return x
