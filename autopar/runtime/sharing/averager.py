"""Averaging the gradients of ranks that may make them in different orders, or not at all.

A rank that has a bucket of gradients names them at a meeting. All ranks then reduce all that any has named, each with
what it has so far, or with zeros. The results add up, so a rank that is late has its own reduced later.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import NoneType

import torch
from torch import Tensor

from autopar import _torch
from autopar._torch.autograd import count_hooks, count_storing_hooks, running_autograd_node, will_store
from autopar.codegen.collectives import converted_together
from autopar.distributed.deputy import Errand
from autopar.distributed.tree import ByRank
from autopar.errors import UsageError
from autopar.frontend.lowerings.sparse import as_dense
from autopar.ir.layout import P
from autopar.runtime.checksums import checksum_of
from autopar.runtime.parameters import interim
from autopar.runtime.parameters.ledger import Ledger, meet
from autopar.runtime.parameters.shards import Identity, Share
from autopar.runtime.parameters.tensors import Sharded, Spread, View, shard
from autopar.runtime.parameters.tensors.classes import named
from autopar.runtime.sharing.homes import Homes
from autopar.runtime.sharing.streams import SideStream
from autopar.runtime.sharing.taken import Taken, taken_from

_ENDING = "ending a backward pass"
_LOST = (
    "a backward pass has raised outside the model, while the gradients of earlier passes were being averaged with its"
    " own. They are lost. Call `zero_grad()`, and begin the step again."
)
_TORN = (
    "a backward pass has raised on some ranks, or at different points, while the ranks were averaging its gradients."
    " They are lost. Call `zero_grad()` on all ranks, and begin the step again."
)


class Averager:
    """The gradients of one model. It is a `Service` of the ranks' control group, and parameters go by their index.

    Autograd gives a parameter this rank's own gradient, as under DDP, and the averager takes it from there. Whole
    parameters keep theirs under `no_sync()`. Sharded ones have no room for that, so they are averaged in every pass,
    unless they are *spared*: those stay whole and this rank's own until a pass that syncs ends.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        runner: object,
        bucket: int,
        has_news: Callable[[], bool],
        on_sync: Callable[[bool], None],
    ) -> None:
        """`runner` is the parameters' owner, and `bucket` the bytes that are reduced at a time.

        `on_sync` runs on all ranks at the end of each pass that they make together, and hears whether any `has_news`.
        """
        self._has_news, self._on_sync = has_news, on_sync
        self._parameters = [x for x in parameters if isinstance(x, Sharded)]
        self._indices = {id(x): index for index, x in enumerate(self._parameters)}
        self.follow_parameters()
        self._world, self._runner, self._bucket = self._forms[0].world, runner, bucket
        ledger, group = Ledger.of(self._world), self._world.control_group
        assert ledger is not None and group is not None
        self._ledger, self._group, self._name = ledger, group, f"gradients {group.count}"
        self.is_syncing = False
        """Whether the next backward pass averages. As under DDP, a call sets it, and the pass clears it."""
        self.divides_by_all = True
        """Under `Join`: also by the ranks that have no batches left."""
        self._pass: contextlib.ExitStack | None = None
        """Open during a backward pass."""
        self._pending: dict[int, Tensor] = {}
        """This rank's own gradients, which have yet to be reduced."""
        self._sums: dict[int, Sharded] = {}
        """This rank's parts of the averages so far. They become the parameters' gradients at the end of the pass."""
        self._used: set[int] = set()
        self._ready: list[int] = []
        """The parameters that autograd has given a gradient. It is taken once their other hooks have seen it."""
        self._ahead: dict[int, Identity] = {}
        """Of the sums that are the gradients while this rank makes more passes under `no_sync()` than another."""
        self._homes = Homes(self._parameters)
        self._known: set[int] = set()
        """The parameters whose plain gradients the script may hold, and the pass has yet to take."""
        self._spared: frozenset[int] = frozenset()
        self._has_taken_earlier = False
        """Whether the pass takes gradients of earlier ones from the parameters."""
        self._earlier_own: set[int] = set()
        """The parameters that had gradients of this rank's own when the pass began."""
        self._reductions, self._broken_off = 0, 0
        """How many buckets the ranks have reduced, and a checksum of that count wherever this one gave up its sums."""
        self._hooked: set[int] = set()
        self._is_offering = False
        self._stream, self._in_flight = SideStream(self._world.device), list[Tensor]()
        group.models_services[self._name] = self
        for x in self._parameters:
            x.on_gradient = functools.partial(_see_gradient, weakref.ref(self), self._indices[id(x)])

    def follow_parameters(self) -> None:
        """From now on, gradients lie as the parameters do now. It must be idle on all ranks."""
        self._forms = [x.share.form for x in self._parameters]
        self._places = [(x.share.tier, x.share.is_offloaded) for x in self._parameters]
        self._is_sharded = not all(form.is_whole for form in self._forms)

    @property
    def is_idle(self) -> bool:
        """Whether no average is under way."""
        return self._pass is None and not (self._sums or self._pending)

    @property
    def _reduces(self) -> bool:
        return self.is_syncing or self._is_sharded

    def takes_early(self, parameter: Tensor) -> bool:
        """Whether its gradient may go past autograd, as no hook of the script's waits for it."""
        index = self._indices.get(id(parameter))
        return (
            index is not None
            and self._reduces
            and count_hooks(parameter) == 1 + (index in self._hooked)
            and index not in self._spared
        )

    def see_gradient(self, index: int) -> None:
        """Before autograd stores a gradient of this parameter."""
        if index not in self._hooked:
            self._hooked.add(index)
            hook = functools.partial(_see_stored, weakref.ref(self), index)
            self._parameters[index].register_post_accumulate_grad_hook(hook)
        self.begin()
        _unmark([self._parameters[index]])

    def see_stored(self, index: int) -> None:
        if self._pass and self._reduces:
            self._take_ready()
            self.offer()
            if index not in self._spared:
                self._ready.append(index)

    def begin(self, watched: Sequence[Tensor] = ()) -> None:
        """Inside a backward pass that stores gradients. Only the first call counts.

        The `watched` parameters have hooks on the nodes that store theirs.
        """
        if self._pass is None:
            self._open({self._indices[id(x)] for x in watched})
            _torch.after_backward(self._end)

    def follow(self, is_syncing: bool) -> None:
        """Take part in the others' backward pass, on a rank that has no batches left."""
        self.is_syncing = is_syncing
        for x in (x for x in self._parameters if not isinstance(x.grad, Spread)):
            x.grad = None
        self._open(())
        for x in self._parameters:
            x.grad = None
        self._end()

    def give_back(self) -> None:
        """From inside a backward pass that is raising: the parameters get what there is of their gradients."""
        if self._pass is None:
            return
        if any(i in self._pending or _has_gradient(self._parameters[i]) for i in self._earlier_own & self._sums.keys()):
            return  # no tensor can be both a rank's own and an average, so the pass is left to `abandon`
        self._stream.join()
        for index, gradient in self._pending.items():
            self._parameters[index].grad = gradient
        for index, total in self._sums.items():
            self._parameters[index].grad, total.share.is_interim = total, True
        self._forget()

    def abandon(self) -> None:
        """Before a call or a step: forget a backward pass that has raised outside the model."""
        if self._pass and not _torch.is_in_backward():
            self._forget()
            if self._has_taken_earlier:
                raise UsageError(_LOST)

    def _forget(self) -> None:
        assert self._pass is not None
        self._pass.close()
        if self._sums:
            self._broken_off = hash((self._broken_off, self._reductions, True))
        self._pass, self._pending, self._sums, self._used, self._ready = None, {}, {}, set(), []

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        """One of this rank's own. It counts as a gradient only if the parameter is also `used`."""
        index = self._indices[id(parameter)]
        self._take(index)
        self._add_pending(index, gradient)

    def _add_pending(self, index: int, gradient: Tensor) -> None:
        self._pending[index] = self._pending[index] + gradient if index in self._pending else gradient
        self._parameters[index].grad = taken_from(self._parameters[index])

    def use(self, parameters: Sequence[Tensor]) -> None:
        self._used.update(self._indices[id(x)] for x in parameters)

    def offer(self) -> None:
        """Have the pending gradients reduced, if they fill a bucket and no rank is waiting elsewhere."""
        if sum(x.numel() * x.itemsize for x in self._pending.values()) >= self._bucket:
            with self._offering():
                meet(self._world, "reducing gradients", Errand.STEP, 0, is_served=lambda: not self._pending)

    def before_step(self, parameters: Sequence[Tensor]) -> None:
        """Gradients that were never reduced must be equal, as after a script's own `all_reduce`."""
        if not (own := [x for x in parameters if id(x) in self._indices]):
            return
        self.abandon()
        self.is_syncing = False
        for share in (x.grad.share for x in own if isinstance(x.grad, Spread) and x.grad.share.is_interim):
            raise interim.refusal(share)
        if own := [x for x in own if x.grad is not None and not isinstance(x.grad, Spread)]:
            indices = [self._indices[id(x)] for x in own]
            sums = (x.grad.to_dense().sum(dtype=torch.float64 if x.is_floating_point() else None) for x in own)  # type: ignore[union-attr]
            numbers = checksum_of(list(sums)), hash(held := tuple(filter(self._must_stay_plain, indices)))
            values, holders = self._world.sync("stepping on gradients that are not averaged", *numbers)
            if values.differs:
                raise UsageError(
                    "the ranks' gradients differ, so their weights would drift apart. The last backward pass before a"
                    " step must follow a call of the DistributedDataParallel module itself, outside `no_sync()`."
                )
            for index in sorted(set(indices) - self._of_any_rank(held, holders)):
                parameter, form = self._parameters[index], self._forms[index]
                gradient = as_dense(parameter.grad)  # type: ignore[arg-type]
                is_in_place = self._homes.can_be_a_share(index, gradient)
                parameter.grad = named(Share(gradient.detach(), form)) if is_in_place else shard(gradient, form)

    def _must_stay_plain(self, index: int) -> bool:
        return not self._homes.can_be_a_share(index, self._parameters[index].grad) and self._homes.is_held(index)  # type: ignore[arg-type]

    def _of_any_rank(self, indices: Collection[int], hashes: ByRank[int]) -> set[int]:
        """After all ranks have compared the `hashes` of their indices."""
        return set[int]().union(*self._world.gather(indices)) if hashes.differs else set(indices)

    def note(self) -> tuple[int, ...]:
        return tuple(sorted(self._pending)) if self._is_offering else ()

    def hear(self, notes: ByRank[tuple[int, ...]], _together: Errand | None) -> None:
        bucket: list[int] = []
        wanted = sorted(set().union(*notes.distinct))
        for index in wanted:
            bucket.append(index)
            if index == wanted[-1] or sum(self._parameters[i].nbytes for i in bucket) >= self._bucket:
                self._reduce(bucket)
                bucket = []

    @contextlib.contextmanager
    def _offering(self) -> Iterator[None]:
        self._is_offering = True
        try:
            yield
        finally:
            self._is_offering = False

    def _open(self, watched: Collection[int]) -> None:
        """Take the averages of earlier passes from the parameters, so that autograd stores only this rank's own."""
        self._stream.follow()
        self._stream.join()
        with contextlib.ExitStack() as stack, _torch.clean_slate():
            self._check_ahead()
            stack.callback(_unmark, self._parameters)
            self._homes.begin_pass()
            held = {i: x.grad for i, x in enumerate(self._parameters) if isinstance(x.grad, Spread)}
            self._known = {i for i, x in enumerate(self._parameters) if x.grad is not None}
            kept: dict[int, Sharded] = {}
            are_alike, self._spared = False, frozenset()
            if self._reduces:
                order = ("follow", self._runner, "backward", self.is_syncing)
                stack.enter_context(self._world.mirrored("running backward", lambda: order))
                if are_alike := self._meet(held, self._wishes(watched, held)):
                    rest = ((i, x) for i, x in held.items() if i not in self._spared)
                    kept = {i: x for i, x in rest if isinstance(x, Sharded) and x.share.form == self._forms[i]}
                stack.enter_context(self._ledger.parts.changing(x.share for x in kept.values()))
            for index in sorted(held.keys() - kept.keys()):
                self._homes.lend(index, held[index], are_alike and index in self._spared)
            self._stream.join()
            for index, gradient in kept.items():
                self._parameters[index].grad, gradient.share.is_interim = taken_from(gradient), False
                self._add_up_in(index, gradient)
            self._has_taken_earlier = self._reduces and bool(
                self._known if self.is_syncing else self._known - self._spared
            )
            self._earlier_own = self._known - kept.keys()
            self._known = (self._known | self._spared) - kept.keys()
            self._used |= kept.keys() - self._ahead.keys()
            self._pass, self._ahead = stack.pop_all(), {}

    def _add_up_in(self, index: int, gradient: Sharded) -> None:
        if self._sums.get(index, gradient) is not gradient:  # ranks that were sooner have begun
            _add_to(gradient.share, self._sums[index].share.local)
        self._sums[index] = gradient

    def _wishes(self, watched: Collection[int], averages: Mapping[int, Spread]) -> tuple[int, ...]:
        """The parameters that this rank would have spared: those whose gradients a hook may read, or are whole anyway.

        Under `Join` it may be all, as DDP leaves out what a rank had when it ran out.
        """
        indices, mirror = range(len(self._parameters)), self._group.mirror
        if mirror and (not self.is_syncing or (averages and mirror.divisor < self._world.size)):
            return tuple(indices)
        whole = {i for i, x in averages.items() if isinstance(x, View)}
        whole |= set() if self.is_syncing else self._known.difference(averages)
        return tuple(i for i in indices if i in watched or i in whole or self._is_read(i))

    def _meet(self, averages: Mapping[int, Spread], wishes: tuple[int, ...]) -> bool:
        """Agree on what is spared. False if a rank has treated the earlier averages otherwise, as by dropping them."""
        shares = [x.share for x in averages.values()]
        early = [index for index, x in averages.items() if x.share.is_interim]
        histories = hash((*averages, *(x.identity.history for x in shares if not self._group.mirror)))
        numbers = histories, min(early, default=-1), bool(self._ahead), hash(wishes)
        columns = self._ledger.begin_backward(self._world, shares, *numbers)
        if columns is None or any(columns[2].distinct):
            self._spared = frozenset(wishes).difference(averages)
            return True
        self._spared = frozenset(self._of_any_rank(wishes, columns[3]))
        if not columns[0].differs:
            for index in () if self._group.mirror else self._spared.intersection(early):
                raise interim.refusal(averages[index].share)
            return True
        if (index := max(columns[1].distinct)) >= 0:
            raise interim.uneven(self._forms[index].name)
        return False

    def _is_read(self, index: int) -> bool:
        """Whether the script has a hook that runs once this parameter's gradient is stored."""
        return count_storing_hooks(self._parameters[index]) > (index in self._hooked)

    def _check_ahead(self) -> None:
        for index, identity in self._ahead.items():
            if self._parameters[index].grad is not self._sums[index] or self._sums[index].share.identity != identity:
                raise UsageError(
                    "this rank has made a backward pass that another has not, and has changed the gradients since."
                    " Each rank holds a part of all ranks' gradients, so make the same passes on all."
                )

    def _take_ready(self) -> None:
        while self._ready:
            self._take(self._ready.pop())

    def _take(self, index: int) -> None:
        """Move the gradient that autograd has stored, if there is one, to the pending ones."""
        if not _has_gradient(parameter := self._parameters[index]):
            return
        if index in self._known:
            self._known.remove(index)
            if (zeros := self._homes.vacate(index)) is not None:
                self._stream.join()
                self._add_up_in(index, zeros)
                if mirror := self._group.mirror:
                    mirror.forget(zeros.share)
        assert parameter.grad is not None
        self._add_pending(index, parameter.grad)
        self._used.add(index)

    def _end(self) -> None:
        assert self._pass is not None
        with self._pass, _torch.clean_slate():
            self._pass = None
            if not self._reduces:
                return
            self._ready = [i for i in range(len(self._parameters)) if self.is_syncing or i not in self._spared]
            self._take_ready()
            hashes = (hash(tuple(sorted(indices))) for indices in (self._used, self._homes.lasting))
            numbers = *hashes, self._has_news(), self._broken_off
            with self._offering():
                if self.is_syncing:
                    columns = self._world.sync(f"{_ENDING} ({self._name})", *numbers)
                elif (found := meet(self._world, f"{_ENDING} ({self._name})", Errand.BOUNDARY, 0, *numbers)) is None:
                    self._go_ahead()
                    return
                else:
                    columns = found
            if columns[3].differs:
                self._stream.join()
                self._sums, self._used, self._broken_off, self.is_syncing = {}, set(), 0, False
                raise UsageError(_TORN)
            used = self._of_any_rank(self._used, columns[0])
            self._publish(used, self._of_any_rank(list(self._homes.lasting), columns[1]))
            self._on_sync(any(columns[2].distinct))
            if running_autograd_node() is None:  # otherwise it is a part of a pass, as under a reentrant checkpoint
                self.is_syncing = False

    def _publish(self, used: set[int], lasting: set[int]) -> None:
        """Give the `used` parameters their averages. The `lasting` ones are plain, as a rank's script holds them."""
        self._stream.join()
        sums, self._sums, self._used, self._in_flight = self._sums, {}, set(), []
        gradients = {index: sums[index] for index in sorted(used)}
        for index in () if self.is_syncing else used & self._spared:  # another rank has not spared it
            raise interim.uneven(self._forms[index].name)
        for index, gradient in gradients.items():
            self._parameters[index].grad, gradient.share.is_interim = gradient, not self.is_syncing
        self._ledger.name([x.share for x in gradients.values()])
        self._ledger.parts.pin()
        homes = self._homes.end_pass()
        for index in sorted(lasting):
            whole = gradients[index].full_tensor()
            self._parameters[index].grad = homes[index].copy_(whole) if index in homes else whole.clone()

    def _go_ahead(self) -> None:
        """The sums are not complete, as another rank is in a later pass or in none. They cannot be read until then."""
        self._stream.join()
        for index, x in enumerate(self._parameters):
            if x.requires_grad and index not in self._sums and index not in self._spared:
                self._sums[index] = Sharded(Share(self._forms[index].cut(x.new_zeros(x.shape)), self._forms[index]))
        for index, gradient in ((i, x) for i, x in self._sums.items() if i not in self._spared):
            gradient.share.identity = self._ahead[index] = Identity(0, 0)
            self._parameters[index].grad, gradient.share.is_interim = gradient, True

    def _reduce(self, indices: Sequence[int]) -> None:
        world, mirror = self._world, self._group.mirror
        ranks = mirror.divisor if mirror and not self.divides_by_all else world.size
        self._reductions += 1
        self._stream.join()  # so at most one bucket is in flight
        with _torch.clean_slate(), self._stream.running(), world.guarding():
            self._in_flight = [self._own(index) for index in indices]
            forms, partial = [self._forms[index] for index in indices], (P,) * len(world.mesh)
            own = (x / ranks if x.dtype == torch.float16 else x for x in self._in_flight)  # a sum could overflow
            wanted = [(x, to.shape, partial, to.layout, None) for x, to in zip(own, forms, strict=True)]
            for index, total in zip(indices, converted_together(wanted, world.place), strict=True):
                self._store(index, total.contiguous(), 1 if total.dtype == torch.float16 else ranks)
        if world.device.type == "cpu":
            self._in_flight = []

    def _store(self, index: int, total: Tensor, divisor: int) -> None:
        """Add a part of a sum over the ranks to the average. That moves to its home, once autograd is done there."""
        home, earlier = self._homes.reused.pop(index, None), self._sums.get(index)
        if home is not None:
            total = torch.div(total, divisor, out=home.detach())
            total = total if earlier is None else total.add_(earlier.share.local)
        elif earlier is None:
            total.div_(divisor)
        else:
            _add_to(earlier.share, total.div_(divisor))
            return
        self._sums[index] = Sharded(share := Share(total, self._forms[index]))
        share.put(*self._places[index])

    def _own(self, index: int) -> Tensor:
        """This rank's pending gradient, or zeros."""
        if index in self._pending:
            return as_dense(self._pending.pop(index))
        return torch.zeros(self._forms[index].shape, dtype=self._parameters[index].dtype, device=self._world.device)


def _has_gradient(parameter: Tensor) -> bool:
    return type(parameter.grad) not in (NoneType, Taken)


def _unmark(parameters: Sequence[Tensor]) -> None:
    for x in parameters:
        if type(x.grad) is Taken:
            x.grad = None


def _add_to(share: Share, part: Tensor) -> None:
    (local := share.local).add_(part.to(local.device))


def _see_gradient(averager: "weakref.ref[Averager]", index: int) -> None:
    """A gradient that `autograd.grad` returns stays this rank's own, as under DDP."""
    if (found := averager()) and will_store(running_autograd_node()):
        found.see_gradient(index)


def _see_stored(averager: "weakref.ref[Averager]", index: int, _parameter: Tensor) -> None:
    if found := averager():
        found.see_stored(index)
