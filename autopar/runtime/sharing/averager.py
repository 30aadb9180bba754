"""Averaging the gradients of ranks that may make them in different orders, or not at all.

A rank that has a bucket of gradients names them at a meeting. All ranks then reduce all that any has named, each with
what it has so far, or with zeros. The results add up, so a rank that is late has its own reduced later.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence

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
from autopar.runtime.parameters.tensors import Sharded, Spread, shard
from autopar.runtime.sharing.streams import SideStream

_ENDING = "ending a backward pass"


class Averager:
    """The gradients of one model. It is a `Service` of the ranks' control group, and parameters go by their index.

    Autograd gives a parameter this rank's own gradient, as under DDP, and the averager takes it from there. Whole
    parameters keep theirs under `no_sync()`. Sharded ones have no room for that, so they are averaged in every pass.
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
        self._homes: dict[int, Tensor] = {}
        """The plain gradients that the pass has found. The script may hold them, so the averages go there."""
        self._views = weakref.WeakValueDictionary[int, Tensor]()
        """Those of them that cannot be a share's memory, as views of a flat buffer cannot. They stay plain."""
        self._spared: frozenset[int] = frozenset()
        """The sharded parameters that keep their own gradients in this pass, as the script's hooks will read those."""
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
        return index is not None and self._reduces and count_hooks(parameter) == 1 + (index in self._hooked)

    def see_gradient(self, index: int) -> None:
        """Before autograd stores a gradient of this parameter."""
        if index not in self._hooked:
            self._hooked.add(index)
            hook = functools.partial(_see_stored, weakref.ref(self), index)
            self._parameters[index].register_post_accumulate_grad_hook(hook)
        self.begin()

    def see_stored(self, index: int) -> None:
        if self._pass and self._reduces:
            self._take_ready()
            self.offer()
            self._ready.append(index)

    def begin(self) -> None:
        """Inside a backward pass that stores gradients. Only the first call counts."""
        if self._pass is None:
            self._open()
            _torch.after_backward(self._end)

    def follow(self, is_syncing: bool) -> None:
        """Take part in the others' backward pass, on a rank that has no batches left."""
        self.is_syncing = is_syncing
        for x in (x for x in self._parameters if not isinstance(x.grad, Spread)):
            x.grad = None
        self._open()
        self._end()

    def abandon(self) -> None:
        """Before a call: forget a backward pass that has raised."""
        if self._pass and not _torch.is_in_backward():
            self._pass.close()
            self._pass, self._pending, self._sums, self._used, self._ready = None, {}, {}, set(), []
            self._homes = {}

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        """One of this rank's own. It counts as a gradient only if the parameter is also `used`."""
        index = self._indices[id(parameter)]
        if isinstance(earlier := parameter.grad, Tensor):
            parameter.grad, gradient = None, earlier + gradient
            self._used.add(index)
        self._pending[index] = self._pending[index] + gradient if index in self._pending else gradient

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
        self.is_syncing = False
        for share in (x.grad.share for x in own if isinstance(x.grad, Spread) and x.grad.share.is_interim):
            raise interim.refusal(share)
        if own := [x for x in own if x.grad is not None and not isinstance(x.grad, Spread)]:
            gradients = [x.grad for x in own if x.grad is not None]
            sums = [x.to_dense().sum(dtype=torch.float64 if x.is_floating_point() else None) for x in gradients]
            if self._world.sync("stepping on gradients that are not averaged", checksum_of(sums))[0].differs:
                raise UsageError(
                    "the ranks' gradients differ, so their weights would drift apart. The last backward pass before a"
                    " step must follow a call of the DistributedDataParallel module itself, outside `no_sync()`."
                )
            for x, gradient in zip(own, gradients, strict=True):
                if self._views.get(index := self._indices[id(x)]) is not gradient:
                    x.grad = shard(as_dense(gradient), self._forms[index])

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

    def _open(self) -> None:
        """Take the averages of earlier passes from the parameters, so that autograd stores only this rank's own."""
        self._stream.follow()
        self._stream.join()
        with contextlib.ExitStack() as stack, _torch.clean_slate():
            self._check_ahead()
            held = {i: x.grad for i, x in enumerate(self._parameters) if isinstance(x.grad, Spread)}
            kept: dict[int, Sharded] = {}
            if self._reduces:
                order = ("follow", self._runner, "backward", self.is_syncing)
                stack.enter_context(self._world.mirrored("running backward", lambda: order))
                if self._are_alike(held):
                    kept = {i: x for i, x in held.items() if isinstance(x, Sharded) and x.share.form == self._forms[i]}
                stack.enter_context(self._ledger.parts.changing(x.share for x in kept.values()))
            for index, gradient in held.items():
                gradient.share.is_interim = False
                self._parameters[index].grad = None if index in kept else gradient.full_tensor()
            self._homes = self._find_homes() if self._reduces else {}
            self._stream.join()
            for index, gradient in kept.items():
                if self._sums.get(index, gradient) is not gradient:  # ranks that were sooner have begun
                    _add_to(gradient.share, self._sums[index].share.local)
                self._sums[index] = gradient
            self._used |= kept.keys() - self._ahead.keys()
            self._pass, self._ahead = stack.pop_all(), {}

    def _find_homes(self) -> dict[int, Tensor]:
        plain = ((index, x.grad) for index, x in enumerate(self._parameters) if type(x.grad) is Tensor)
        dense = ((index, x) for index, x in plain if x is not None and x.layout == torch.strided)
        return {index: x for index, x in dense if self._can_hold(index, x) or _torch.base_of(x) is not None}

    def _can_hold(self, index: int, home: Tensor) -> bool:
        """Whether a plain gradient can be the memory of the average's share."""
        return self._forms[index].is_whole and self._places[index][0] is None and home.is_contiguous()

    def _are_alike(self, gradients: Mapping[int, Spread]) -> bool:
        """Meet the other ranks. False if one has treated these earlier averages otherwise, as by dropping them.

        Also if a hook of the script's is to find them in `.grad`.
        """
        shares = [x.share for x in gradients.values()]
        early = next((index for index, x in gradients.items() if x.share.is_interim), -1)
        are_read = early < 0 and any(map(self._is_read, gradients))
        histories = hash((are_read, *gradients, *(x.identity.history for x in shares)))
        unaveraged = (i for i in range(len(self._parameters)) if early < 0 or i not in gradients)
        read = () if self.is_syncing else tuple(filter(self._is_read, unaveraged))
        columns = self._ledger.begin_backward(self._world, shares, histories, early, bool(self._ahead), hash(read))
        is_together = columns is not None and not (self._group.mirror or any(columns[2].distinct))
        self._spared = frozenset(read if columns and is_together and not columns[3].differs else ())
        if not (columns and is_together and (are_read or columns[0].differs)):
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
            parameter = self._parameters[index := self._ready.pop()]
            if (gradient := parameter.grad) is not None and (self.is_syncing or index not in self._spared):
                parameter.grad = None
                self.add(parameter, gradient)
                self._used.add(index)

    def _end(self) -> None:
        assert self._pass is not None
        with self._pass, _torch.clean_slate():
            self._pass = None
            if not self._reduces:
                return
            self._ready = list(range(len(self._parameters)))
            self._take_ready()
            numbers = hash(tuple(sorted(self._used))), self._has_news()
            with self._offering():
                if self.is_syncing:
                    columns = self._world.sync(f"{_ENDING} ({self._name})", *numbers)
                elif (found := meet(self._world, f"{_ENDING} ({self._name})", Errand.BOUNDARY, 0, *numbers)) is None:
                    self._go_ahead()
                    return
                else:
                    columns = found
            self._publish(set().union(*self._world.gather(self._used)) if columns[0].differs else self._used)
            self._on_sync(any(columns[1].distinct))
            if running_autograd_node() is None:  # otherwise it is a part of a pass, as under a reentrant checkpoint
                self.is_syncing = False

    def _publish(self, used: set[int]) -> None:
        self._stream.join()
        sums, self._sums, self._used, self._in_flight = self._sums, {}, set(), []
        gradients = {index: sums[index] for index in sorted(used)}
        for index, gradient in gradients.items():
            self._parameters[index].grad, gradient.share.is_interim = gradient, not self.is_syncing
        self._ledger.name([x.share for x in gradients.values()])
        self._ledger.parts.pin()
        homes, self._homes = self._homes, {}
        for index in sorted(homes.keys() & used):
            self._parameters[index].grad = self._views[index] = homes[index].copy_(gradients[index].full_tensor())

    def _go_ahead(self) -> None:
        """The sums are not complete, as another rank is in a later pass or in none. They cannot be read until then."""
        self._stream.join()
        self._ready, self._spared = list(self._spared), frozenset()
        self._take_ready()
        for index, x in enumerate(self._parameters):
            if x.requires_grad and index not in self._sums:
                self._sums[index] = Sharded(Share(self._forms[index].cut(x.new_zeros(x.shape)), self._forms[index]))
        for index, gradient in self._sums.items():
            gradient.share.identity = self._ahead[index] = Identity(0, 0)
            self._parameters[index].grad, gradient.share.is_interim = gradient, True

    def _reduce(self, indices: Sequence[int]) -> None:
        world, mirror = self._world, self._group.mirror
        ranks = mirror.divisor if mirror and not self.divides_by_all else world.size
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
        home, earlier = self._homes.get(index), self._sums.get(index)
        if home is not None and self._parameters[index].grad is None and self._can_hold(index, home):
            total = torch.div(total, divisor, out=self._homes.pop(index).detach())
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


def _add_to(share: Share, part: Tensor) -> None:
    (local := share.local).add_(part.to(local.device))


def _see_gradient(averager: "weakref.ref[Averager]", index: int) -> None:
    """A gradient that `autograd.grad` returns stays this rank's own, as under DDP."""
    if (found := averager()) and will_store(running_autograd_node()):
        found.see_gradient(index)


def _see_stored(averager: "weakref.ref[Averager]", index: int, _parameter: Tensor) -> None:
    if found := averager():
        found.see_stored(index)
