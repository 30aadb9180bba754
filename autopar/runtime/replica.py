"""One rank's copy of a model under `DistributedDataParallel`.

Each call is planned for one device, on which all parameters are offloaded. The place that they are offloaded to is the
other ranks (sharing/exchange.py): a fetch is an all-gather, and the stash of a gradient a reduction.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from autopar import _torch
from autopar.codegen.program import Program
from autopar.codegen.transport import Place
from autopar.compiler.call import ModelCall
from autopar.compiler.driver import Compiler
from autopar.compiler.planning import Room
from autopar.compiler.settings import Settings
from autopar.distributed import gpus
from autopar.distributed.deputy import Errand
from autopar.distributed.profile import quick_profile
from autopar.distributed.world import World
from autopar.errors import InfeasibleError, Uncompilable
from autopar.frontend.structure import Arguments
from autopar.ir.hardware import ELSEWHERE, Hardware, as_configured
from autopar.ir.options import Options
from autopar.ir.sizes import Lengths
from autopar.ir.units import show_bytes
from autopar.ops.raw import bytes_of
from autopar.passes.traced import Traced
from autopar.planner.plan import Plan
from autopar.runtime import uncompiled
from autopar.runtime.jit.request import Request
from autopar.runtime.parameters.shards import from_rank
from autopar.runtime.parameters.tensors import Spread
from autopar.runtime.residence import Resident
from autopar.runtime.runner import Runner
from autopar.runtime.sharing.exchange import Exchange

_NO_FOLDER = "the other ranks"
"""What a CPU's planner takes for `offload_to`, as it knows no other place to offload to."""


class _OwnCompiler(Compiler):
    """Compiles for one device, in what the state and other models leave of the cap. No other rank takes part."""

    def __init__(
        self, settings: Settings, world: World, exchange: Exchange, state: Resident, may_offload: bool
    ) -> None:
        super().__init__(settings, world, lambda *_: exchange)
        self._hardware, self._resident, self._may_offload = settings.hardware, state, may_offload

    def _solved(
        self, call: ModelCall, traced: Traced, lengths: Lengths | None, options: Options, room: Room | None
    ) -> Plan:
        """Activations are offloaded too if nothing else fits."""
        resident = self._resident
        left, held = room or Room(resident.cap), sum(resident.memory.values())
        between = max(0, left.between - resident.memory["communication"])  # those buffers are free by then
        try:
            return super()._solved(call, traced, lengths, self.settings.options, Room(left.cap - held, between))
        except InfeasibleError as error:
            needed = error.min_memory
        if self._may_offload and lengths is None and self.settings.options.offload != "all":
            self.settings = replace(self.settings, options=replace(self.settings.options, offload="all"))
            return self._solved(call, traced, lengths, options, room)
        least = needed + held if room else resident.cap_for(needed)
        sharding = "" if resident.residence.is_sharded else " shard the state with strategy='fsdp',"
        raise InfeasibleError(
            f"this rank's call needs {show_bytes(needed)} beside {show_bytes(held)} for its share of the state. Raise"
            f" the cap to {show_bytes(least)} (memory={least}),{sharding} pass fewer rows, or use `autopar.compile`,"
            " which can also split the work of one call.",
            least,
        )


class Replica(Runner):
    """Runs a rank's own calls, on the parameters of an `owner` that spans all ranks and runs none."""

    def __init__(self, owner: Runner) -> None:
        """All ranks make it together. It lays the parameters out."""
        world, options, store = owner.world, owner.options, owner.store
        tenant = owner.tenant
        assert tenant is not None
        hardware = as_configured(owner.settings.hardware or quick_profile(world))
        if world.device.type == "cuda" and not options.memory:
            counted = gpus.bytes_with_gradients(store.parameters) + tenant.allocated_by_others()
            available = gpus.available_bytes(world.device, counted)
            hardware = gpus.within(hardware, min(world.gather(available)))
        self._owner, self._resident = owner, Resident(owner, cap := options.cap(hardware))
        self.averager, ledger = self._resident.averager, store.ledger
        assert ledger is not None
        store.on_step = self.averager.before_step
        self.exchange = Exchange(world, ledger, self.averager, lambda: owner.compiler.tier)
        own_options, own_hardware = _own_options(options, cap, world), _own_hardware(hardware, world)
        settings = Settings(1, own_options, {}, own_hardware, verify=owner.settings.verify)
        alone = World(world.device, Place.first((1,), world.device.type))
        compiler = _OwnCompiler(settings, alone, self.exchange, self._resident, options.may_offload(world.device.type))
        super().__init__(owner.model, compiler, is_trained=False)
        self.store, self.tenant, compiler.sharing = store, tenant, tenant
        self.recorder = owner.recorder

    @property
    def plan(self) -> Plan | None:
        """That of this rank's latest program, with the memory of the whole device."""
        if self.program is None:
            return None
        plan, held = self.program.plan, self._resident.memory
        memory = {
            kind: plan.predicted.memory.get(kind, 0) + held.get(kind, 0) for kind in {**plan.predicted.memory, **held}
        }
        peak = plan.peak_memory + sum(held.values())
        time = dict(plan.predicted.time)
        if self._resident.residence.offload == "none" and plan.options.offload != "all":
            time["communication"] = time.pop("offload", 0.0)  # all that it fetches and stashes goes between ranks
        predicted = replace(plan.predicted, peak_memory=peak, memory_cap=self._resident.cap, memory=memory, time=time)
        assert isinstance(plan, Plan)
        return replace(plan, predicted=predicted, options=self._owner.options, offload=None)

    def call(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.averager.abandon()
        self.store.begin_own_call()
        assert self.exchange is not None
        self.exchange.errand = Errand.STEP if torch.is_grad_enabled() else Errand.EVALUATE
        return super().call(module, args, kwargs)

    def request(
        self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], grad: bool
    ) -> tuple[Arguments, Request]:
        """A program cannot be differentiated twice. A script that does so, for a gradient penalty, marks its input."""
        arguments, request = super().request(module, args, kwargs, grad)
        marked = [x for x in arguments.tensors if x.requires_grad and x.is_leaf and not isinstance(x, nn.Parameter)]
        if grad and marked and not self.obstacle():
            raise Uncompilable("the script wants the gradient of an input, and may differentiate that again")
        return arguments, request

    def obstacle(self) -> str | None:
        return uncompiled.obstacle(self._owner.options, self.world)

    def run_plainly(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], cause: str = "") -> Any:
        if cause:
            self._owner.warn_once(f"this call runs uncompiled, and gathers each weight as it reads it: {cause}")
        with uncompiled.in_precision(self.options, self.world.device):
            return module.forward(*args, **kwargs)

    def _follow_parameters(self) -> None:
        if next(self.model.parameters()).device != self.world.device:
            raise Uncompilable("the model has left its device")

    def _lay_out(self, program: Program) -> None:
        """The program takes the parameters as they lie."""
        if len(program.fetched) < len(program.layouts):
            raise Uncompilable("it changes a parameter in place")
        if self._adopted is not self.state:
            uncompiled.check_parameters(self.state, are_sharded=True)
        self._adopted, self.program = self.state, program

    def broadcast_buffers(self, source: int) -> None:
        """Give all ranks the buffers of one. They must have synced."""
        world = self._owner.world
        if buffers := [x for x in self.model.buffers() if not isinstance(x, Spread) and x.numel()]:
            with _torch.clean_slate(), world.guarding():
                buffers.sort(key=lambda x: -x.itemsize)  # so that each starts at a multiple of its own size
                flat = torch.cat([bytes_of(x.detach()).to(world.device) for x in buffers])
                from_rank(flat, world, source)
                for x, part in zip(buffers, flat.split([x.nbytes for x in buffers]), strict=True):
                    if world.rank != source:
                        x.data.copy_(part.view(x.dtype).view(x.shape))


def _own_options(options: Options, cap: int, world: World) -> Options:
    """For one device that holds no state. A call has one pass, as other ranks wait for its gradients."""
    return replace(
        options,
        memory=cap,
        optimizer="sgd",
        strategy="auto",
        batch="global",
        accumulate=1,
        microbatches=1,
        stages=1,
        offload="all" if options.offload in ("activations", "all") else "parameters",
        offload_to=_NO_FOLDER if world.device.type == "cpu" else None,
    )


def _own_hardware(hardware: Hardware, world: World) -> Hardware:
    """Its host is the other ranks, which step their shares at once."""
    return replace(
        hardware,
        host_memory=ELSEWHERE,
        host_bandwidth=hardware.link(world.mesh, 0)[0],
        host_memory_bandwidth=hardware.memory_bandwidth * world.size,
    )
