"""Letting any rank use sharded tensors by itself, as if it had whole copies of its own.

| The script       | If all ranks come for it | If not                                                      |
|------------------|--------------------------|-------------------------------------------------------------|
| Reads a tensor   | An all-gather            | An all-gather at the others' next sync, or else parts.py    |
| Elementwise work | Each on its part         | The same, with a recipe for the other parts (history.py)    |
| Overwrites it    | Each its part            | This rank keeps its old part, for as long as others need it |

When the ranks next sync, they *settle*: a tensor that only some have, or that differs between them, becomes whole on
each that has it. A parameter is sharded again if all ranks have the same values, and otherwise cannot be trained.
A rank that drops a tensor keeps its part until all have.
"""

import contextlib
import operator
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from autopar import _torch
from autopar.distributed.control_group import ControlGroup
from autopar.distributed.deputy import Errand
from autopar.distributed.tree import ByRank, Runs
from autopar.distributed.whereabouts import line_number
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.ir.layout import R, replicated
from autopar.runtime.offload.host import HostMemory
from autopar.runtime.parameters.history import History
from autopar.runtime.parameters.parts import Key, Parts, key_of
from autopar.runtime.parameters.shards import Identity, Share, from_first, wholes_of
from autopar.runtime.parameters.sources import Source

ROUNDING = 4
"""By how many units in the last place a parameter may differ, after a rank has undone a change of its own."""


class _Note(NamedTuple):
    journal: int
    wishes: tuple[Key, ...]
    """The shares that the rank wants whole."""
    census: int | None
    """The sum of the births of the sharded tensors that the script has. None at the frequent syncs."""


class Reading(NamedTuple):
    wholes: list[Tensor]
    columns: list[ByRank[int]] | None
    """What each rank has brought for each number. None unless all have come."""


class Visits(Protocol):
    """Runs operators on the ranks that own their operands, during an optimizer's step. See owners/visits.py."""

    def run(self, op: Any, facts: Any, args: Any, kwargs: Any, tensors: Any, written: Any) -> Any: ...

    def run_instead_of_gathering(
        self, op: Any, facts: Any, args: Any, kwargs: Any, tensors: Any, written: Any
    ) -> Any: ...

    def reshape(self, x: Tensor, like: Tensor) -> bool: ...

    def finish(self) -> None: ...


class Ledger:
    """The sharded tensors of all models on one set of ranks. It is a `Service` of their control group."""

    def __init__(self, group: ControlGroup) -> None:
        self._group, self.parts, self.history = group, Parts(group.deputy.peers), History()
        self.room = 0
        """Bytes of the device for whole parameters that this rank keeps reading by itself."""
        self.visits: Visits | None = None
        self._wishes: list[Share] = []
        self._granted: list[Tensor] | None = None
        self._is_settled, self._may_settle, self._is_disturbed = True, True, False
        self._lines: dict[int, set[tuple[int, str]]] = {}
        """For each line that has met the others for a write, the operators and parameters that it has had since."""
        self._cache: dict[Key, Tensor | None] = {}
        """What this rank has read alone. A parameter is kept from the second time."""
        self.host: HostMemory | None = None
        """On a GPU, where the tensors wait that this rank has made its own."""
        self._gaps: Runs[int] = []
        """By how much the ranks' censuses differed when they last compared their tensors."""
        self._uneven: set[int] = set()
        """The births of those that only some ranks' scripts have. The others keep their parts."""

    @staticmethod
    def of(world: World) -> "Ledger | None":
        """None on one rank."""
        if (group := world.control_group) is None:
            return None
        if not isinstance(ledger := group.services.get("shards"), Ledger):
            ledger = group.services["shards"] = Ledger(group)
        return ledger

    @property
    def is_stepping(self) -> bool:
        """Whether an optimizer's step has begun, and has not been seen to end."""
        return self._group.deputy.is_stepping

    @property
    def is_in_step(self) -> bool:
        """Whether all ranks are known to be doing the same: in a backward pass, an optimizer's step, or `Join`."""
        return self.is_stepping or self._group.mirror is not None or _torch.is_in_backward()

    @property
    def is_settled(self) -> bool:
        """Right after a sync or a meeting of all ranks: whether they have the same sharded tensors."""
        return self._is_settled

    @property
    def is_aside(self) -> bool:
        """Whether the caller is a thread beside the one that trains. It reads alone, and gets plain tensors."""
        return self._group.is_aside

    def name(self, shares: Sequence[Share]) -> None:
        """Give new histories to shares that all ranks have just made or written together."""
        stamp = self.history.stamp(self._group.count)
        for index, share in enumerate(shares):
            share.identity = Identity(share.identity.birth or hash((stamp, index)), hash((stamp, index)))
            share.is_disputed = False
        self.parts.add(shares)

    def check_parameters(self, shares: Sequence[Share]) -> None:
        """After a sync: raise on all ranks if one of these has other values on some."""
        for share in (x for x in shares if x.is_disputed):
            with _torch.clean_slate():
                if (rank := self._shard_again(share)) is not None:
                    raise UsageError(
                        f"ranks 0 and {rank} have not done the same to {share.form.name}. A rank may change weights by"
                        " itself if it puts them back before all train on. Otherwise change them on all ranks, or"
                        " broadcast them."
                    )

    def begin_backward(self, world: World, gradients: Sequence[Share], *numbers: int) -> list[ByRank[int]] | None:
        """Before a backward pass of ranks that need not make it together. It adds to these earlier `gradients`.

        Returns what each rank has brought for each number, if all have come.
        """
        columns = meet(world, "starting a backward pass", Errand.BOUNDARY, 0, *numbers)
        if columns is None or not self._is_settled:
            self.parts.keep(x for x in gradients if x.identity.birth and not x.form.is_whole)
        return columns

    def begin_step(self, gradients: Sequence[tuple[Share, Share]]) -> None:
        """Before an optimizer steps these parameters, each with its gradient, and perhaps past the dispatch."""
        self._group.deputy.is_stepping = True
        histories = [gradient.identity.history for share, gradient in gradients if share.form.is_whole]
        if histories:  # ranks may step different ones, and then broadcast them
            self.history.stamp(*histories)
        for share, history in zip((share for share, _ in gradients if share.form.is_whole), histories, strict=True):
            share.identity = Identity(share.identity.birth, hash((share.identity.history, history)))

    def end_step(self) -> None:
        self._group.deputy.is_stepping = False
        self.parts.pin()

    def hand_over(self, old: Share, new: Share) -> None:
        """After `x.data = y`. A birth names a tensor, so x keeps its own, and the two shares swap theirs."""
        first, second = old.identity, new.identity
        self.history.stamp(first.birth, second.history)
        old.identity = Identity(second.birth, first.history, first.same)
        new.identity = Identity(first.birth, second.history, second.same)
        old.former, new.former = old.former or first, new.former or second

    def release_with(self, owner: object) -> None:
        """Stop pinning once all ranks have dropped their `owner`, so that a model's memory goes with it."""
        weakref.finalize(owner, self._group.deputy.after_all, self._group.count, self.parts.unpin).atexit = False

    def read(self, shares: Sequence[Share], what: str, errand: Errand, key: int, *numbers: int) -> Reading:
        """The whole of each share, packed if it is, and not to be changed. Ranks with equal `key`s mean the same."""
        if errand is Errand.READ and self.is_aside:
            with self._group.between_passes():
                return Reading([x.local.to(x.device) if x.form.is_whole else self._whole(x) for x in shares], None)
        wanted = [x for x in shares if not x.form.is_whole]
        known = [self._cache.get(key_of(x.identity, x.form)) for x in wanted]
        is_alone_often = errand in (Errand.READ, Errand.EVALUATE)
        if is_alone_often and all(x is not None for x in known):
            found, columns = [x for x in known if x is not None], None
        else:
            self._wishes, self._granted = wanted, None
            is_served = (lambda: False) if errand is Errand.WRITE else lambda: self._granted is not None
            try:
                columns = meet(shares[0].form.world, what, errand, key, *numbers, is_served=is_served)
                found = self._granted or list(map(self._read_alone, wanted))
            finally:
                self._wishes, self._granted = [], None
            if columns is None and is_alone_often:
                self._remember(wanted, found)
        packed = dict(zip(wanted, found, strict=True))
        return Reading([packed[x] if x in packed else x.local.to(x.device).contiguous() for x in shares], columns)

    def lends(self, whole: Tensor) -> bool:
        """Whether a result of `read` is one that later reads will get too."""
        return any(whole is x for x in self._cache.values())

    def await_readers(self, shares: Sequence[Share], tag: int, numbers: int) -> None:
        """Before an elementwise write with the operator `tag`: wait for ranks that still read the old values.

        A loop over the parameters meets the other ranks only at its first turn, unless one of them has read alone.
        Ranks with other checksums of the operator's `numbers` each write alone.
        """
        if not (shares := [x for x in shares if not x.form.is_whole]) or self.is_in_step:
            return
        line, turn = line_number(), (tag, shares[0].form.name)
        if self._is_disturbed or turn in self._lines.get(line, {turn}):
            key = hash((tag, numbers, *[x.identity.birth for x in shares]))
            is_together = meet(shares[0].form.world, f"writing to {shares[0].form.describe()}", Errand.WRITE, key)
            self._is_settled &= is_together is not None
            self._lines[line] = set()
        self._lines[line].add(turn)
        if not self._is_settled:
            self.parts.keep(shares)

    @contextlib.contextmanager
    def overwriting(self, shares: Sequence[Share], is_together: bool) -> Iterator[None]:
        """Around a write that has met the other ranks, or has tried to."""
        if not (is_together and (self._is_settled or self.is_in_step)):
            self.parts.keep(x for x in shares if not x.form.is_whole)
        with self.parts.changing(shares):
            yield

    def make_own(self, share: Share, whole: Tensor, history: int | None = None) -> None:
        """Have a share hold all of a tensor, which is packed if it is. Unless given, its history is no other rank's."""
        world, device = share.form.world, share.device
        if share.form.is_whole:
            share.local.copy_(whole)
        else:
            share.held, share.form = whole.detach(), share.form.laid_out(replicated(world.mesh))
            if device.type == "cuda" or share.tier:  # the cap has no room for it
                self.host = self.host or HostMemory(world.device)
                share.put(share.tier or self.host, is_offloaded=True)
        stamp = self.history.stamp(history or world.rank)
        share.identity = Identity(share.identity.birth or stamp, history or stamp)
        self.parts.add([share])

    def lay_out_alike(self, share: Share) -> None:
        """On all ranks: if this one has made a share its own and another has not, cut it as it was."""
        whole, layouts = replicated(share.form.world.mesh), share.form.world.gather(share.form.layout)
        if share.form.layout != (layout := next((x for x in layouts if x != whole), whole)):
            share.move(share.form.laid_out(layout))
            if share.tier is self.host:
                share.put(None, is_offloaded=False)

    @contextlib.contextmanager
    def unsettled(self) -> Iterator[None]:
        """Around a collective of the script's, which takes each rank's own values."""
        self._may_settle = False
        try:
            yield
        finally:
            self._may_settle = True

    def note(self) -> _Note:
        wishes = self._wishes if self._granted is None else ()
        errand, journal = self._group.errand, self.history.journal
        is_due = errand >= Errand.BOUNDARY or (journal and errand is not Errand.READ)
        census = sum(_births(self.parts.in_use())) if is_due else None
        return _Note(journal, tuple(key_of(x.identity, x.form) for x in wishes), census)

    def hear(self, notes: ByRank[_Note], together: Errand | None) -> None:
        if any(note.wishes for _, note in notes.runs):
            self._grant(notes, together is not None)
        if together is None:
            self._is_disturbed = True
            return
        self._cache = {}
        if together is Errand.READ:
            return
        if together >= Errand.BOUNDARY:
            self._lines, self._is_disturbed = {}, False
        journals = {note.journal for _, note in notes.runs}
        self._is_settled = len(journals) == 1
        if self._group.mirror:
            self.parts.release(())
        elif self._may_settle and self._is_settled and notes[0].census is not None:
            self._is_settled = self._release(notes.map(lambda note: (note.census or 0) - notes[0].census))
        if self._may_settle and self._group.mirror is None and not (self._is_settled and journals == {0}):
            self._is_settled = self._is_settled or self._settle(together > Errand.WRITE)
            if self._is_settled:
                self.parts.forget(has_differed=len(journals) > 1)
                self.history.restart(self._group.count)

    def _release(self, gaps: ByRank[int]) -> bool:
        """Let go of the parts of what all ranks have dropped. False if one has no part of what another still has."""
        if not gaps.differs:
            self._uneven = set()
        elif gaps.runs != self._gaps:
            everyones = self._group.all_gather((_births(self.parts.in_use()), _births(self.parts.shares)))
            used, alive = zip(*(theirs for _, theirs in everyones), strict=True)
            self._uneven = set.union(*used) - set.intersection(*used)
            if self._uneven - set.intersection(*alive):
                self._gaps = []
                return False
        self._gaps = gaps.runs
        self.parts.release(self._uneven)
        return True

    def _grant(self, notes: ByRank[_Note], is_together: bool) -> None:
        """All-gather what any rank wishes for, if all have their parts of it."""
        own = {key_of(x.identity, x.form): x for x in self._wishes}
        if is_together and not notes.map(lambda note: note.wishes).differs:
            self._granted = wholes_of(self._wishes)
            return
        wanted = list(dict.fromkeys(key for _, note in notes.runs for key in note.wishes))
        shares = [own.get(key) or self.parts.find(key) for key in wanted]
        missing = self._group.largest([share is None or not key[0] for key, share in zip(wanted, shares, strict=True)])
        found = {}
        for key, share, is_missing in zip(wanted, shares, missing, strict=True):
            if share and not is_missing and (whole := wholes_of([share])) and key in own:
                found[key] = whole[0]
        if own and found.keys() == own.keys():
            self._granted = [found[key_of(x.identity, x.form)] for x in self._wishes]

    def _read_alone(self, share: Share) -> Tensor:
        known = self._cache.get(key_of(share.identity, share.form))
        return self._whole(share) if known is None else known

    def _whole(self, share: Share) -> Tensor:
        return self.parts.whole(share).to(share.device)

    def _remember(self, shares: Sequence[Share], wholes: Sequence[Tensor]) -> None:
        used = sum(x.nbytes for x in self._cache.values() if x is not None)
        for share, whole in zip(shares, wholes, strict=True):
            if not share.is_parameter or self._cache.get(key := key_of(share.identity, share.form)) is not None:
                continue
            is_kept = key in self._cache and used + whole.nbytes <= self.room
            self._cache[key], used = whole if is_kept else None, used + whole.nbytes if is_kept else used

    def _settle(self, is_required: bool) -> bool:
        """Make the ranks' sharded tensors the same ones again. If parameters differ, only if that `is_required`."""
        self.parts.keep(self.parts.shares, copies=False)
        self.parts.unpin()
        shares = [x for x in self.parts.shares if x.identity.birth]
        try:
            odd = self._differing(Counter(key_of(x.identity, x.form) for x in shares))
            shares = sorted((x for x in shares if x.identity.birth in odd), key=lambda x: x.identity.birth)
            parameters = [x for x in shares if x.is_parameter]
            births = self._group.all_gather([x.identity.birth for x in parameters]) if odd else []
            shared = set.intersection(*(set(theirs) for _, theirs in births)) if births else set()
            if shared and not is_required:
                return False
            with _torch.clean_slate():
                for share in (x for x in shares if not (x.is_parameter and x.identity.birth in shared)):
                    self._take_over(share)
                for share in (x for x in parameters if x.identity.birth in shared):
                    share.is_disputed = True  # if parts are lost, it stays so, and only its own model raises
                    with contextlib.suppress(UsageError):
                        self._shard_again(share)
            if odd:
                self._group.all_gather(None)  # until now, another rank may have been reading
            return True
        finally:
            self.parts.drop_uncopied()
            self.parts.pin()

    def _differing(self, keys: Counter[Key]) -> set[int]:
        """The births of the shares that not all ranks have alike."""
        if len(self._group.all_gather(sum(hash((*key[:2], key[3].count(R))) * n for key, n in keys.items()))) == 1:
            return set()
        everyones = [theirs for _, theirs in self._group.all_gather(keys)]
        return {key[0] for key in set().union(*everyones) if len({theirs[key] for theirs in everyones}) > 1}

    def _take_over(self, share: Share) -> None:
        """Make it this rank's own. If parts of it are lost, that is an error only when the script reads it."""
        if not share.form.is_whole:
            try:
                self.make_own(share, self.parts.whole(share))
            except UsageError:
                share.identity = Identity(0, 1 + share.form.world.rank)  # so no gather joins what is left

    def _shard_again(self, share: Share) -> int | None:
        """Give a parameter the first rank's values, if all have those. Otherwise, return a rank that has others."""
        world = share.form.world
        own = world.together(lambda: self.parts.whole(share)).to(world.device)
        kinds = world.gather((own.shape, own.dtype))
        if any(are_other := [kind != kinds[0] for kind in kinds]):
            return self._dispute(share, own, are_other.index(True))
        first = from_first(own.clone(), world)
        error = ROUNDING * torch.finfo(own.dtype).eps if own.is_floating_point() else 0
        largest = float(first.nan_to_num(0, 0, 0).abs().max()) if error and first.numel() else 0
        is_close = torch.allclose(own, first, rtol=0, atol=error * largest, equal_nan=True)
        if False in (are_close := world.gather(is_close)):
            return self._dispute(share, own, are_close.index(False))
        self.lay_out_alike(share)
        share.local.copy_(share.form.cut(first))
        if any(world.gather(bool(share.source and share.source.is_held))):
            share.source = share.source or Source(None)
            share.source.is_stale = True
        else:
            share.source = None
        share.identity = Identity(share.identity.birth, hash((share.identity.birth, self._group.count)))
        share.is_disputed = False
        return None

    def _dispute(self, share: Share, own: Tensor, rank: int) -> int:
        self.make_own(share, own)
        share.is_disputed = True
        return rank


def meet(
    world: World, what: str, errand: Errand, key: int, *numbers: int, is_served: Callable[[], bool] = lambda: False
) -> list[ByRank[int]] | None:
    """As `World.sync`, for work that this rank can also do alone. None unless all ranks come, with the same `key`."""
    if world.control_group is None:
        return [ByRank([(1, number)]) for number in numbers]
    if errand is Errand.READ and world.control_group.is_aside:
        return None
    with world.mirrored(what, None) if errand is Errand.WRITE else contextlib.nullcontext():
        rows = world.control_group.meet(what, (f"{what} {key}", numbers), errand, world.timeout, is_served)
    if rows is None:
        return None
    return [rows.map(operator.itemgetter(1)).map(operator.itemgetter(index)) for index in range(len(numbers))]


def _births(shares: Sequence[Share]) -> set[int]:
    """Of those of which no rank has all."""
    return {x.identity.birth for x in shares if not x.form.is_whole} - {0}


def key_for(shares: Sequence[Share], read: Sequence[Share]) -> int:
    """Equal on ranks that use the same tensors, and have done the same to those that they `read`."""
    names = zlib.crc32(repr([(x.form.name, x.form.layout) for x in shares]).encode())
    return hash((names, *[x.identity.history for x in read]))
