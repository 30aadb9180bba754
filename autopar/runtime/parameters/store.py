"""The one owner of a model's parameter state: where each parameter, its gradient and its optimizer state live."""

import contextlib
import operator
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autopar import _torch
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.frontend import successors, surface
from autopar.frontend.python_state.state import State
from autopar.frontend.quantization import Codec
from autopar.integrations.torchao import steps_plain_tensors
from autopar.ir.layout import Layout, replicated
from autopar.runtime.offload.tier import Tier
from autopar.runtime.parameters import shards
from autopar.runtime.parameters.aliases import aliases_in, followers_of
from autopar.runtime.parameters.composite import tensors_in
from autopar.runtime.parameters.ledger import Ledger
from autopar.runtime.parameters.optimizers import speed_up
from autopar.runtime.parameters.owners.moves import OwnerForm
from autopar.runtime.parameters.quantized import Quantized
from autopar.runtime.parameters.replacing import parameter_from, replace_tensors
from autopar.runtime.parameters.shards import Form, Share
from autopar.runtime.parameters.sources import Source
from autopar.runtime.parameters.stepping import stores
from autopar.runtime.parameters.tensors import Sharded, Spread, View, gathered, shard, shard_gradient, viewed
from autopar.runtime.parameters.ties import Ties

Residence = tuple[Tier | None, bool]
"""Where a parameter's optimizer state is offloaded to, and whether the parameter and its gradient are too."""

_TIE_EARLY = "Tie them before `compile`, or register the same `nn.Parameter` in both places."
_UNEQUAL_RATES = (
    "the ranks differ in their learning rates, or in another setting of the optimizer. Each holds a part of the"
    " weights, so all must step alike."
)
_UNEQUAL_GRADIENTS = (
    "the ranks have not done the same to the gradients, or their optimizers have different parameters. Each rank holds"
    " a part of every weight, so all must step alike. An optimizer that shares the parameters out among the ranks is"
    " not needed, as they are sharded already."
)


class ParameterStore:
    """On several ranks each parameter is `Sharded`, and its gradient and optimizer state share its layout.

    Optimizers are not searched for. Each comes forward when it steps, or is passed to `save` or `load`.
    """

    def __init__(self, world: World, fuses: bool = False, is_trained: bool = True) -> None:
        """If it `fuses`, Adam's steps run as one kernel."""
        self.offloads = False
        """Once it does, the parameters are `Sharded` on one rank too."""
        self.world, self._fuses = world, fuses
        self.on_step: Callable[[Sequence[Tensor]], None] | None = None
        """Gets an optimizer's parameters before it steps."""
        self.on_stepped: Callable[[], None] | None = None
        self._steps = 0
        self._parameters: dict[int, Tensor] = {}
        """By id."""
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()
        """Each with what `attach` last saw, so that it need not look again at every step."""
        self._quickened = weakref.WeakSet[Optimizer]()
        self._epoch = 0
        self._forms: list[Form] = []
        self._ties: Ties | None = None
        self._stepping = contextlib.ExitStack()
        if is_trained:
            stores()[self] = None

    @property
    def parameters(self) -> list[Tensor]:
        return list(self._parameters.values())

    @property
    def optimizers(self) -> list[Optimizer]:
        """In the same order on all ranks."""
        position = {key: index for index, key in enumerate(self._parameters)}
        return sorted(self._optimizers, key=lambda o: (type(o).__name__, [position.get(id(p), -1) for p in _held(o)]))

    @property
    def ledger(self) -> Ledger | None:
        return Ledger.of(self.world)

    @property
    def is_joined(self) -> bool:
        """Whether the script is inside `Join`."""
        return bool(self.world.control_group and self.world.control_group.mirror)

    def take_steps(self) -> int:
        """A checksum of the optimizers' steps since this was last asked, for the ranks to compare."""
        steps, self._steps = self._steps, 0
        return steps

    def check_agreed(self) -> None:
        """After a sync: raise on all ranks if some have changed a parameter by themselves, and not put it back."""
        if ledger := self.ledger:
            ledger.check_parameters(self._shares())

    def begin_call(self) -> None:
        """After the sync with which a call of the model begins."""
        self._end_visits()
        for share in self._shares():
            share.loss = None
            if share.source:
                share.source.see_call(share.form.name, share.identity.history)
        self.refresh_sources()
        self._refresh_mirrors()
        if self._ties:
            self._ties.check()
        if ledger := self.ledger:
            ledger.end_step()  # if one has raised, or has called the model

    def begin_own_call(self) -> None:
        """The same under DDP, where a rank calls the model without a sync."""
        if (ledger := self.ledger) and ledger.is_stepping:
            self._end_visits()
            ledger.end_step()
        for share in self._shares():
            if source := share.source:
                source.see_call(share.form.name, share.identity.history)
                if source.is_stale:
                    source.check(share.form.name)
                    source.refresh(Sharded(share).full_tensor(), share.identity.history)
        self._refresh_mirrors()
        if self._ties:
            self._ties.check()

    def _end_visits(self) -> None:
        """After an optimizer's step that has raised, or that calls the model."""
        if (ledger := self.ledger) and ledger.visits:
            ledger.visits.finish()

    def _shares(self) -> list[Share]:
        return [x.share for x in self._parameters.values() if isinstance(x, Spread)] if self.wraps else []

    @property
    def has_offloaded_parameters(self) -> bool:
        return any(isinstance(x, Spread) and x.share.is_offloaded for x in self._parameters.values())

    @property
    def wraps(self) -> bool:
        """Whether the parameters are `Spread` tensors."""
        return self.offloads or self.world.device_mesh is not None

    def adopt(self, state: State, buffers: bool = False) -> bool:
        """Make each plain parameter a replicated one with the first rank's values. Returns whether there was one.

        With `buffers`, those get the first rank's values too. The ranks must have synced.
        """
        world, tensors = self.world, list(state.tensors)
        own = tensors[: state.parameters]
        self._check(own, state.names)
        plain = [index for index, x in enumerate(own) if self.wraps and not isinstance(x, Sharded | Quantized)]
        aliases = aliases_in(state) if plain else {}
        followers = followers_of({i: own[i] for i in plain if i not in aliases}, state)
        with _torch.clean_slate():
            for buffer in state.buffers if buffers and world.device_mesh else ():
                if buffer.device == world.device and not isinstance(buffer, DTensor):
                    shards.from_first(buffer.detach(), world)
            for index, old in ((index, own[index]) for index in plain):
                whole = shards.from_first(gathered(old).detach().to(world.device), world)
                whole = whole if index in aliases else whole.contiguous()
                tensors[index] = new = parameter_from(whole, old, replicated(world.mesh), world, wraps=True)
                assert isinstance(new, Sharded)
                new.share.alias = aliases.get(index, "")
                if old.grad is not None:
                    new.grad = shard_gradient(old.grad.to(world.device), new.share.form)
            if plain:
                earlier = [(index, successors.successor(own[index])) for index in plain]
                replace_tensors(state, tensors, followers)
                for index, other in (*earlier, *((index, own[index]) for index in plain)):
                    if type(other) is nn.Parameter or (other is not own[index] and isinstance(other, Sharded)):
                        self._ties = self._ties or Ties()
                        self._ties.add(state.names[index], tensors[index], other)
                self._agree_on_sources([x.share for x in tensors[: state.parameters] if isinstance(x, Spread)])
        self._parameters = {id(x): x for x in tensors[: state.parameters]}
        self._epoch += 1
        for name, parameter in zip(state.names, self._parameters.values(), strict=False):
            if isinstance(parameter, Spread) and not parameter.share.form.name:
                parameter.share.form = replace(parameter.share.form, name=name)
            if isinstance(parameter, Spread):
                parameter.share.is_parameter = True
            if isinstance(parameter, Sharded):
                parameter.shard_gradients()
        if (ledger := self.ledger) and (unnamed := [x for x in self._shares() if not x.identity.birth]):
            ledger.name(unnamed)
            ledger.parts.pin()
            ledger.release_with(self)
        return bool(plain)

    def refresh_sources(self, has_stepped: bool = False) -> None:
        """Give the parameters' values to the plain memory that they would share. All ranks call it together."""
        shares = []
        for x in self._parameters.values() if self.wraps else ():
            source = x.share.source if isinstance(x, Spread) else None
            if source and (x.requires_grad if has_stepped else source.is_stale):
                shares.append(x.share)  # type: ignore[attr-defined]
        if not shares:
            return
        self.world.sync("updating tensors that share a parameter's memory")
        self._agree_on_sources(shares)
        sources = [(share, share.source) for share in shares if share.source]
        with _torch.clean_slate():
            with self.world.all_or_none():
                for share, source in sources:
                    source.check(share.form.name)
            for share, source in sources:
                source.refresh(share.whole(), share.identity.history)

    def _refresh_mirrors(self, has_stepped: bool = False) -> None:
        """Those of the parameters and their gradients. One rank may hold arrays alone, and then reads by itself."""
        tensors = (x for p in self._parameters.values() for x in (p, p.grad)) if self.wraps else ()
        for share in (x.share for x in tensors if isinstance(x, Spread) and x.share.mirrors):
            share.check_mirrors()
            for mirror in share.mirrors.values():
                if has_stepped or mirror.history != share.identity.history:
                    mirror.refreshed(mirror.view(share), share.identity.history)

    def _agree_on_sources(self, shares: Sequence[Share]) -> None:
        """Afterwards a share has a source on all ranks if the script holds it on any, and otherwise on none."""
        own = [index for index, share in enumerate(shares) if share.source and share.source.is_held]
        held = set[int]().union(*self.world.gather(own))
        for index, share in enumerate(shares):
            share.source = (share.source or Source(None)) if index in held else None

    def quantize(self, state: State, codecs: Mapping[str, Codec]) -> None:
        """Pack these parameters, with the first rank's values, unless they are packed."""
        tensors, world = list(state.tensors), self.world
        for alias in (alias for index, alias in aliases_in(state).items() if state.names[index] in codecs):
            raise UsageError(f"{alias}, and would no longer if it were quantized. Clone it first.")
        with _torch.clean_slate():
            for index, (name, old) in enumerate(zip(state.names[: state.parameters], state.tensors, strict=False)):
                if name in codecs and not isinstance(old, Quantized):
                    packed = shards.from_first(codecs[name].encode(gathered(old)).to(world.device), world)
                    tensors[index] = parameter_from(packed, old, replicated(world.mesh), world, codec=codecs[name])
            replace_tensors(state, tensors)

    def lay_out(
        self, layouts: Sequence[Layout], world: World, places: Sequence[Residence] | None = None, is_first: bool = True
    ) -> None:
        """Move the parameters to these layouts and `places`, with their gradients and known optimizers' state.

        If it `is_first`, and no change between programs, the copies that the script has taken so far move too.
        """
        self._end_visits()
        before = [(share.form, share) for share in self._shares()]
        self.world, wanted = world, dict[Share, Form]()
        for index, (parameter, layout) in enumerate(zip(self._parameters.values(), layouts, strict=True)):
            if not isinstance(parameter, Spread):
                continue
            form, share = parameter.share.form.laid_out(layout, world), parameter.share
            if wanted.setdefault(share, form) != form:
                raise UsageError(f"{form.name} has come to share its memory with another parameter. {_TIE_EARLY}")
            place = places[index] if places else (share.tier, share.is_offloaded)
            if (share.form, share.tier, share.is_offloaded) != (form, *place):
                self._epoch += 1
                for tensor in (parameter, parameter.grad):
                    if isinstance(tensor, Spread) and tensor.shape == parameter.shape:
                        tensor.share.move(form)
                        tensor.share.put(*place)
        if is_first and (ledger := self.ledger):
            self._move_copies(ledger.parts.shares, before)
        self._forms = self._read_forms()
        for optimizer in self.optimizers:
            self.attach(optimizer)
        if ledger := self.ledger:
            ledger.parts.add(ledger.parts.shares)

    def _move_copies(self, alive: Sequence[Share], before: Sequence[tuple[Form, Share]]) -> None:
        """Lay out as its parameter each tensor that still has the form which that had `before`, if all ranks hold it.

        What is computed from a parameter element by element, as an average of it is, gets that very form.
        """
        sources = {id(form): share for form, share in before if share.form is not form}
        if not sources:  # a rank that has put its weights back comes here alone
            return
        copies = [x for x in alive if id(x.form) in sources and x.identity.birth]
        found = {(x.identity.birth, x.identity.history): x for x in copies}
        for key in sorted(set(found).intersection(*self.world.gather(list(found)))):
            source = sources[id(found[key].form)]
            found[key].move(source.form)
            found[key].put(source.tier, is_offloaded=source.tier is not None)

    def have_moved(self) -> bool:
        """Since `lay_out`, as by another compiled model that has the same parameters."""
        return not all(map(operator.is_, self._read_forms(), self._forms))

    def _read_forms(self) -> list[Form]:
        return [x.share.form for x in self._parameters.values()] if self.wraps else []  # type: ignore[attr-defined]

    def change_device(self, world: World) -> None:
        """After `model.to(device)`, which moves the shards but leaves them on the old device's mesh."""
        self.lay_out([x.share.form.layout if isinstance(x, Spread) else () for x in self.parameters], world)

    def spread(self, places: Sequence[Residence] | None = None) -> None:
        """Shard every parameter somehow, so that nothing need be whole before there is a plan."""
        shapes = (x.share.form.shape if isinstance(x, Spread) and not x.share.alias else () for x in self.parameters)
        self.lay_out([shards.spread(shape, self.world) for shape in shapes], self.world, places)

    def attach(self, optimizer: Optimizer) -> bool:
        """Point an optimizer at the parameters as they are now, and give its state their layouts.

        Returns whether it has any of them.
        """
        seen = (self._epoch, id(optimizer.state), [len(group["params"]) for group in optimizer.param_groups])
        if self._optimizers.get(optimizer) == seen:
            return True
        for group in optimizer.param_groups:
            for index, held in enumerate(group["params"]):
                if id(parameter := successors.current(held, self._parameters)) not in self._parameters:
                    continue
                if optimizer not in self._quickened and (self.wraps or self._fuses):
                    speed_up(optimizer, self._fuses, lambda: self.offloads)
                    self._quickened.add(optimizer)
                self._optimizers[optimizer] = seen
                if parameter is not held:  # it was built before `compile`
                    group["params"][index] = parameter
                    if held in optimizer.state:
                        optimizer.state[parameter] = optimizer.state.pop(held)
                if isinstance(parameter, Sharded):
                    if group.get("fused") and parameter.share.alias and not parameter.share.local.is_contiguous():
                        raise UsageError(f"{parameter.share.alias}, in an order that `fused=True` cannot step")
                    if not steps_plain_tensors(optimizer):
                        self._align(optimizer.state.get(parameter, {}), parameter)
        return optimizer in self._optimizers

    def is_attached(self, optimizer: Optimizer) -> bool:
        return optimizer in self._optimizers

    def before_step(self, optimizer: Optimizer) -> None:
        """For an attached optimizer. The ranks sync, so that none overwrites what another still reads."""
        if (ledger := self.ledger) is None:
            return
        self._end_visits()
        names = {"lr": None, **getattr(optimizer, "defaults", {})}
        numbers = [_floats(group.get(name)) for group in optimizer.param_groups for name in names]
        self._stepping.close()
        held = _held(optimizer)
        if self.on_step:
            self.on_step(held)
        order = ("step", self, optimizer)
        self._stepping.enter_context(self.world.mirrored("stepping an optimizer", lambda: order))
        if is_joined := self.is_joined:
            # Ranks that have plain parameters to step run other operators, and so get other histories.
            self._stepping.callback(lambda: ledger.name(_shares_of(optimizer)))
        own = [x for x in held if isinstance(x, Sharded) and id(x) in self._parameters]
        if self.world.has_own_calls and len(own) < len(held):
            _set_apart(held, ledger)
        pairs = [(x.share, gradient.share) for x in own if isinstance(gradient := x.grad, Sharded)]
        if any(x.share.is_disputed or not x.share.form.is_whole for x in own):
            histories = 0 if is_joined else hash(tuple(x.identity.history for _, x in pairs))
            rate, gradients = self.world.sync("stepping an optimizer", zlib.crc32(repr(numbers).encode()), histories)
            if rate.differs or gradients.differs:
                raise UsageError(_UNEQUAL_RATES if rate.differs else _UNEQUAL_GRADIENTS)
            self.check_agreed()
        self._steps = zlib.crc32(repr(numbers).encode(), self._steps + 1)
        ledger.begin_step(pairs)

    def after_step(self) -> None:
        self.refresh_sources(has_stepped=True)
        if ledger := self.ledger:
            ledger.end_step()
        self._stepping.close()
        self._refresh_mirrors(has_stepped=True)

    def _align(self, state: dict[str, Any], parameter: Sharded) -> None:
        form = parameter.share.form
        for name, item in state.items():
            if not isinstance(item, Tensor) or name == "step" or item.shape != parameter.shape:
                continue
            if isinstance(item, Sharded) and isinstance(item.share.form, OwnerForm) and not parameter.share.tier:
                continue
            if not isinstance(item, Sharded):
                if item.ndim:
                    self.world.sync("laying out an optimizer's state")
                    state[name] = shard(item, form)
            elif item.share.form != form:
                self.world.sync("laying out an optimizer's state")
                item.share.move(form)
            if isinstance(state[name], Sharded):
                state[name].share.put(tier := parameter.share.tier, is_offloaded=tier is not None)

    def _is_free(self, view: View, parameters: Sequence[Tensor]) -> bool:
        """Whether no other parameter has its elements, as when a layer is cut down or cut in parts."""
        share = view.share
        if share.is_parameter and not any(isinstance(x, Spread) and x.share is share for x in self.parameters):
            return False  # another model's
        users = torch.zeros(share.like().shape, dtype=torch.uint8, device="cpu")
        for x in (x for x in parameters if isinstance(x, Spread) and x.share is share):
            viewed(users, x).add_(1)
        return not (users > 1).any()

    def _check(self, parameters: Sequence[Tensor], names: Sequence[str]) -> None:
        mesh = self.world.device_mesh
        ranks = mesh.mesh.flatten().tolist() if mesh else None
        for parameter, name in zip(parameters, names, strict=False):
            if isinstance(parameter, successors.Alias):
                raise UsageError(
                    f"{name} belongs to another compiled model. Compile modules that share one as one model."
                )
            if self.wraps and surface.has_own_operators(parameter) and not issubclass(type(parameter), nn.Parameter):
                raise UsageError(
                    f"{name} is a {type(parameter).__name__}, which would lose its own operators if it were sharded."
                    " Use a plain parameter."
                )
            if isinstance(parameter, View) and not self._is_free(parameter, parameters):
                raise UsageError(f"{name} is a view of a sharded tensor. {_TIE_EARLY}")
            is_ours = (
                isinstance(parameter, Spread) and parameter.share.form.world.control_group is self.world.control_group
            )
            if (
                isinstance(parameter, DTensor)
                and not is_ours
                and parameter.device_mesh.mesh.flatten().tolist() != ranks
            ):
                raise UsageError(
                    "the model has parameters that something else has already sharded. Compile the plain model."
                )


def _held(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _floats(setting: object) -> object:
    """What the ranks compare of one of an optimizer's settings. The host would have to wait for a GPU's tensor."""
    if type(setting) is Tensor and setting.is_cpu:
        return setting.tolist()
    if isinstance(setting, tuple | list):
        return list(map(_floats, setting))
    return setting if isinstance(setting, float) else None


def _set_apart(parameters: Sequence[Tensor], ledger: Ledger) -> None:
    """Under DDP, a copy's gradients are each rank's own. So are its values, once it has been stepped beside a model."""
    for x in parameters:
        if isinstance(x, Sharded) and not x.on_gradient and type(x.grad) is Tensor:
            with torch.no_grad():
                ledger.make_own(x.share, x.full_tensor())


def _shares_of(optimizer: Optimizer) -> list[Share]:
    """Those of its sharded parameters, and of their gradients and state."""
    own = (x for x in _held(optimizer) if isinstance(x, Spread))
    tensors = tensors_in([(x, x.grad, optimizer.state.get(x)) for x in own])
    return list(dict.fromkeys(x.share for x in tensors if isinstance(x, Spread)))
