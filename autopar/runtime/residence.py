"""Where the state of the models under `DistributedDataParallel` lies: whole, in shards, or offloaded.

The ranks' programs differ, so that is decided from sizes alone, and for all such models of a device together. It is
decided again when a model joins, and after a backward pass if any rank has met another model's plan or a larger loss.
State only ever gives way.
"""

import functools
import logging
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from autopar.ir.layout import Layout, local_shape, replicated
from autopar.runtime.parameters.shards import spread
from autopar.runtime.parameters.tensors import Spread
from autopar.runtime.runner import Runner
from autopar.runtime.sharing.averager import Averager
from autopar.runtime.tenancy.budget import Needs
from autopar.runtime.tenancy.tenant import NEGLIGIBLE, Tenant

log = logging.getLogger("autopar")

BUCKET = 25 * 2**20
BESIDE_SHARE = 1 / 4
"""Beside a trained model, a frozen one stays whole if all state takes at most this share of the room."""
WHOLE_SHARE = 1 / 2
"""The same for any other."""
RESIDENT_SHARE = 3 / 4
"""Shards that would take more than this share of the room are offloaded."""
_OFFLOADS = ("none", "optimizer", "parameters")
"""Each includes those before it."""


@dataclass(frozen=True)
class Residence:
    """Where one model's state lies."""

    is_sharded: bool
    offload: str
    """One of `_OFFLOADS`."""


class Resident:
    """One model's state, and what averages its gradients. All ranks make it together."""

    def __init__(self, owner: Runner, cap: int) -> None:
        assert owner.tenant is not None
        self._owner, self._tenant, self.cap = owner, owner.tenant, cap
        options = owner.options
        offload = {"all": "parameters", "activations": "none", "auto": "none"}.get(options.offload, options.offload)
        self._asked_for = Residence(options.strategy == "fsdp", offload)
        self.residence, self._layouts = self._asked_for, list[Layout]()
        self.memory: Mapping[str, int] = {}
        """What one device holds beside a call's own memory, in bytes by kind."""
        self._rearrange()
        parameters, has_news = owner.store.parameters, lambda: self._tenant.has_news
        self.averager = Averager(parameters, owner, _bucket(cap), has_news, self._after_backward)
        _residents()[self._tenant] = weakref.ref(self)

    def _after_backward(self, has_news: bool) -> None:
        """After the sync that ends a backward pass. The script may have replaced parameters' data, or loaded it.

        Weights may still differ, as in SAM's second pass. Each rank then keeps its own, and the step checks them.
        """
        store = self._owner.store
        if (ledger := store.ledger) and not ledger.is_settled:  # under `no_sync()` the ranks have only met
            self._owner.world.sync("comparing weights that some ranks have changed")
        if store.have_moved() and not self._is_disputed:
            self._place()
        if has_news and self._can_move:
            self._rearrange()

    def _rearrange(self) -> None:
        """Decide anew for this model, and for the others that can move now. The ranks must have synced."""
        world, neighbours = self._owner.world, self._tenant.others_that_matter(self.cap)
        found = (reference() for x in neighbours if (reference := _residents().get(x)))
        peers = {x._tenant.key: x for x in found if x and self._shares_its_cap_with(x)}
        keys = set(peers).intersection(*world.gather([key for key, x in peers.items() if x._can_move]))
        members = sorted([self, *(peers[key] for key in keys)], key=lambda x: repr(x._tenant.key))
        tenants = [x._tenant for x in members]
        (outside,) = world.largest(Tenant.left_by(tenants, [x for x in neighbours if x not in tenants]))
        room = min(x._tenant.shared_cap(x.cap) for x in members) - outside
        arranged = world.broadcast(_arranged({x: x.residence for x in members}, room))
        for member, residence in zip(members, arranged, strict=True):
            member._move_to(residence)
        ledger = self._owner.store.ledger
        assert ledger is not None
        ledger.room = (room - sum(sum(x.memory.values()) for x in members)) // 2
        for x in (self, *peers.values()):  # one that is in its backward pass tries again at the end of that
            x._tenant.has_news = x not in members

    def _shares_its_cap_with(self, other: "Resident") -> bool:
        caps = {self._owner.options.memory, other._owner.options.memory} - {None}
        return len(caps) <= 1 and other._owner.world.control_group is self._owner.world.control_group

    @property
    def _can_move(self) -> bool:
        return self.averager.is_idle and not (self._is_disputed or self._owner.store.is_joined)

    @property
    def _is_disputed(self) -> bool:
        return any(x.share.is_disputed for x in self._owner.store.parameters if isinstance(x, Spread))

    def _move_to(self, residence: Residence) -> None:
        is_first = not self._layouts
        if residence == self.residence and not is_first:
            return
        log.info("the state of %s lies as %s", type(self._owner.model).__name__, residence)
        self.residence, self._layouts = residence, self._layouts_in(residence)
        self._owner.store.offloads |= residence.offload != "none"
        self._place()
        if not is_first:
            self.averager.follow_parameters()
        self.memory = self._memory_in(residence, self.cap)
        peak = sum(self.memory.values())
        self._tenant.occupy(Needs(state=peak - self.memory["communication"], peak=peak))

    def _memory_in(self, residence: Residence, cap: int) -> dict[str, int]:
        largest = max(x.numel() * x.itemsize for x in self._owner.store.parameters)
        buffers = 3 * _bucket(cap) + 2 * largest  # one that fills, one in flight and its result
        return {**self.bytes_in(residence), "communication": buffers}

    def cap_for(self, call: int) -> int:
        """A cap under which a new run of this model alone would have `call` bytes left for a call.

        A higher cap has larger buckets, and may leave the state whole. So it is raised until it has room for those too.
        """
        cap = self.cap
        while True:
            (residence,) = _arranged({self: self._asked_for}, cap)
            if (needed := call + sum(self._memory_in(residence, cap).values())) <= cap:
                return cap
            cap = needed

    def _place(self) -> None:
        """Put the parameters where they belong. The ranks must have synced."""
        owner, offload = self._owner, self.residence.offload
        place = (None, False) if offload == "none" else (owner.compiler.tier, offload == "parameters")
        owner.store.lay_out(self._layouts, owner.world, [place] * len(self._layouts))

    def _layouts_in(self, residence: Residence) -> list[Layout]:
        world, shares = self._owner.world, [x.share for x in self._owner.store.parameters if isinstance(x, Spread)]
        if not residence.is_sharded:
            return [replicated(world.mesh)] * len(shares)
        return [spread(() if x.alias else x.form.shape, world) for x in shares]

    def bytes_in(self, residence: Residence) -> dict[str, int]:
        """The state that one device would hold, by kind."""
        options, weights, gradients, optimizer = self._owner.options, 0, 0, 0
        for x, layout in zip(self._owner.store.parameters, self._layouts_in(residence), strict=True):
            assert isinstance(x, Spread)
            count = math.prod(local_shape(x.share.form.shape, layout, self._owner.world.mesh))
            weights += count * x.share.held.dtype.itemsize
            if x.requires_grad and not options.inference:
                gradients += count * x.itemsize
                optimizer += int(count * options.optimizer_bytes(x.itemsize))
        return {
            "parameters": 0 if residence.offload == "parameters" else weights,
            "gradients": 0 if residence.offload == "parameters" else gradients,
            "optimizer": optimizer if residence.offload == "none" else 0,
        }

    @property
    def is_frozen(self) -> bool:
        return self._owner.options.inference or not any(x.requires_grad for x in self._owner.store.parameters)

    def sharded(self, residence: Residence) -> Residence:
        """The same in shards, if its options allow that."""
        return replace(residence, is_sharded=True) if self._owner.options.strategy == "auto" else residence

    def offloaded(self, residence: Residence, what: str) -> Residence:
        """The same with `what` offloaded, if its options and its tensors allow that."""
        owner = self._owner
        has_alias = any(x.share.alias for x in owner.store.parameters if isinstance(x, Spread))
        if has_alias or not owner.options.may_offload(owner.world.device.type):
            return residence
        return replace(residence, offload=max(residence.offload, what, key=_OFFLOADS.index))


def _bucket(cap: int) -> int:
    return min(BUCKET, cap // 128)


def _arranged(members: Mapping[Resident, Residence], room: int) -> list[Residence]:
    """Each model's next residence, with `room` bytes for the state and the calls of all. The largest give way first."""
    found = dict(members)
    frozen, trained = [x for x in members if x.is_frozen], [x for x in members if not x.is_frozen]

    def size(x: Resident) -> int:
        return sum(x.bytes_in(found[x]).values())

    def give_way(models: Sequence[Resident], share: float, how: Callable[[Resident, Residence], Residence]) -> None:
        for x in sorted(models, key=size, reverse=True):
            if sum(map(size, members)) > share * room and size(x) > NEGLIGIBLE * room:
                found[x] = how(x, found[x])

    give_way(frozen, BESIDE_SHARE if trained else WHOLE_SHARE, Resident.sharded)
    give_way(trained, WHOLE_SHARE, Resident.sharded)
    for models, what in ((frozen, "parameters"), (trained, "optimizer"), (trained, "parameters")):
        give_way(models, RESIDENT_SHARE, functools.partial(Resident.offloaded, what=what))
    return list(found.values())


@functools.cache
def _residents() -> weakref.WeakKeyDictionary[Tenant, weakref.ref[Resident]]:
    return weakref.WeakKeyDictionary()
