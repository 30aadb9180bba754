"""Reading a sharded tensor without a collective: each other rank's server sends its part, whatever its script does."""

import contextlib
import functools
import sys
import time
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.distributed.deputy import GRACE
from autopar.distributed.peers import Peers
from autopar.errors import AutoparError, UsageError
from autopar.ir.layout import Layout
from autopar.ir.mesh import Mesh
from autopar.runtime.parameters.shards import Form, Identity, Share

Key = tuple[int, int, Mesh, Layout]
"""A part's birth and history, and how the parts are cut."""


def key_of(identity: Identity, form: Form) -> Key:
    return identity.birth, identity.history, form.world.mesh, form.layout


def _keys_of(share: Share) -> set[Key]:
    """Those by which another rank may ask for its values."""
    identity, former = share.identity, share.former
    return {key_of(x, share.form) for x in (identity, former) if x and x.history == identity.history}


class Parts:
    """What this rank can give to the others, and how it asks them.

    A part goes by its identity, so no read mixes two steps' values. A rank that runs ahead keeps what a slower one may
    still ask for: it `pin`s what the script may drop, and `keep`s a copy of what the script is about to overwrite.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers, peers.on_request = peers, self._answer
        self._shares: weakref.WeakValueDictionary[int, Share] = weakref.WeakValueDictionary()
        self._pinned: list[Share] = []
        self._kept: dict[Key, Share] = {}
        self._uncopied: list[Key] = []
        self._changing: set[Share] = set()

    @property
    def shares(self) -> list[Share]:
        """Those that are alive. Any thread may ask."""
        return [share for ref in self._shares.valuerefs() if (share := ref()) is not None]

    def add(self, shares: Iterable[Share]) -> None:
        """From now on, others may ask for these. Whatever makes their values must have been started."""
        event = None
        for share in shares:
            self._shares[id(share)] = share
            if share.device.type == "cuda":
                share.ready = event = event or _recorded(share.device)

    def remove(self, share: Share) -> None:
        """Let go of one that no rank will ask for again."""
        self._shares.pop(id(share), None)
        self._pinned = [x for x in self._pinned if x is not share]

    def pin(self) -> None:
        """Hold the shares that the script has now, until they are `release`d."""
        self._pinned = self.shares
        if self._pinned and self._pinned[0].form.world.device.type == "cuda":
            self.add(self._pinned)

    def unpin(self) -> None:
        self._pinned = []

    def in_use(self) -> list[Share]:
        """Those that the script still has. A pinned share is alive either way, so its references are counted."""
        self._pinned = self.shares
        shares, unused = self._pinned, [object()]
        counts, (least,) = list(map(sys.getrefcount, shares)), map(sys.getrefcount, unused)
        return [share for share, count in zip(shares, counts, strict=True) if count > least]

    def release(self, wanted: Container[int]) -> None:
        """Let go of what the script has dropped, but for the shares with these births."""
        in_use = self.in_use()
        self._pinned = in_use + [x for x in self._pinned if x.identity.birth in wanted]

    def keep(self, shares: Iterable[Share], copies: bool = True) -> None:
        """Go on answering for these as they are now. Copies lie in the host's memory."""
        for share in shares:
            if keys := _keys_of(share) - self._kept.keys():
                with _torch.clean_slate():
                    kept = Share(share.local.to("cpu", copy=True) if copies else share.held, share.form)
                if not copies:
                    kept.ready = share.ready
                    self._uncopied += keys
                self._kept.update(dict.fromkeys(keys, kept))

    def drop_uncopied(self) -> None:
        """Before the script may write again."""
        while self._uncopied:
            del self._kept[self._uncopied.pop()]

    def forget(self, has_differed: bool) -> None:
        """Drop what was kept, and the recipes, once no rank needs them.

        A copy gives up its source's history, as an optimizer changes either without giving it a new one.
        """
        self._kept = {}
        for share in self.shares:
            birth, history, recipe = share.identity
            if birth and (recipe or has_differed):
                share.identity, share.former = Identity(birth, hash((birth, history))), None

    @contextlib.contextmanager
    def changing(self, shares: Iterable[Share]) -> Iterator[None]:
        """Around a write, until the shares have their new identities."""
        self._changing.update(shares := set(shares) - self._changing)
        try:
            yield
        finally:
            self._changing -= shares

    def find(self, key: Key) -> Share | None:
        """The share that holds this rank's part."""
        for share in () if key in self._kept else self.shares:
            if share.identity.history == key[1] and share not in self._changing and key in _keys_of(share):
                return share
        return self._kept.get(key)

    def whole(self, share: Share) -> Tensor:
        """All of a share, on the CPU, and packed if it is."""

        def part(rank: int) -> Tensor:
            if rank == share.form.world.rank:
                return share.local.cpu()
            return self._part(share.form, rank, share.identity)

        with _torch.clean_slate():
            return share.form.joined(part)

    def _part(self, form: Form, rank: int, identity: Identity) -> Tensor:
        """A new tensor: another rank's part, or if it never made that, what it would have been."""
        try:
            found = self._peers.ask(rank, key_of(identity, form), form.world.timeout)
        except OSError as error:
            raise AutoparError(
                f"this rank reads {form.describe()} by itself, but rank {rank}, which holds a part, has ended or does"
                f" not answer ({error!r})"
            ) from error
        if found is not None:
            return found
        if identity.recipe is None:
            raise UsageError(
                f"this rank reads {form.describe()} by itself, but rank {rank} does not have its part of those values."
                " It has overwritten or dropped them, or has not done the same to the tensor. Read it on all ranks."
            )
        return identity.recipe(functools.partial(self._part, form, rank))

    def _answer(self, key: Key) -> Tensor | None:
        """In the server's thread. If the script starts a write meanwhile, the copy is void."""
        while share := self.find(key):
            if not _has_arrived(share):
                return None
            copy = _on_host(share)
            if self.find(key) is share:
                return copy
        return None


def _recorded(device: torch.device) -> Any:
    (event := torch.cuda.Event()).record(torch.cuda.current_stream(device))
    return event


def _has_arrived(share: Share) -> bool:
    """Wait for its values. One with a recipe may lie behind a collective of the script's that waits for the reader."""
    deadline = time.monotonic() + GRACE
    while share.ready and not share.ready.query():
        if share.identity.recipe and time.monotonic() > deadline:
            return False
        time.sleep(1e-3)
    return True


def _on_host(share: Share) -> Tensor:
    """A copy. It starts no kernel, and stays off the script's stream, as a barrier may hold that up."""
    local = share.local.detach()
    if not local.is_cuda:
        return local.clone(memory_format=torch.contiguous_format)
    with torch.cuda.device(local.device), torch.cuda.stream(torch.cuda.Stream(local.device)):
        return local.cpu().contiguous()
