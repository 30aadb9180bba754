"""A compiled model as one of those that share a device's cap.

Each plan is made for the room that the other models leave. Where that is too little, they give way in this order:

1. Frozen models are sharded.
2. The model that is being planned shards, recomputes and chunks.
3. Frozen models are offloaded.
4. The model takes its smallest plan, and the others are planned again around that.

A model that has to give way moves its parameters at once, and drops its programs at its next call.

Under `DistributedDataParallel` each rank plans alone, so a plan moves no parameters. runtime/residence.py does that.
"""

import functools
import gc
import itertools
import logging
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from torch import Tensor, nn

from autopar import _torch
from autopar.analysis.cost import local_bytes
from autopar.codegen.transport import Place
from autopar.compiler.driver import Compiler, Solve
from autopar.compiler.planning import Room
from autopar.distributed import gpus
from autopar.distributed.world import World
from autopar.errors import InfeasibleError
from autopar.ir.graph import Role
from autopar.ir.hardware import Hardware
from autopar.ir.layout import parse_layout
from autopar.ir.options import Options
from autopar.ir.units import show_bytes
from autopar.passes.traced import Traced
from autopar.planner.plan import Plan
from autopar.runtime.parameters.composite import leaves_of, tensors_in
from autopar.runtime.parameters.store import ParameterStore
from autopar.runtime.parameters.tensors import Spread
from autopar.runtime.tenancy.budget import Claim, Needs, Squeeze, fits, least_beside, room_for
from autopar.runtime.tenancy.gauge import Gauge

log = logging.getLogger("autopar")

NEGLIGIBLE = 0.01
"""Others that take less than this share of a device with no stated cap are left to its reserve."""
COLLECTIONS = 4
"""At most, to free a dropped model. Each can release objects that only tensors held."""
EASE = 1.1
"""A model that needs more than the others leave takes this many times its least, as the last bytes cost the most."""
WORTH_MOVING = 0.9
"""A model gives way only if that leaves less than this share of its parameters' bytes."""
GROWTH = 1.1
"""The loss is measured again once the outputs are this many times larger."""


class Outgrown(Exception):
    """The model must drop its programs and its layouts, and be planned afresh."""


class Owner(Protocol):
    """The runner of a tenant's model."""

    model: nn.Module
    compiler: Compiler
    store: ParameterStore

    def offload_early(self) -> None: ...


class _Wait:
    """The time between a forward pass and its backward pass. Autograd's graph keeps it alive."""

    def __init__(self, gauge: Gauge | None, report: Callable[[int, int], None]) -> None:
        self.gauge, self.is_open, self._report = gauge, True, report

    def close(self, tangents: Sequence[Tensor | None]) -> None:
        for each in _gauges():  # what follows is a model's own backward pass
            each.pause()
        gauge, self.gauge, self.is_open = self.gauge, None, False
        if gauge:
            self._report(*gauge.result(sum(_torch.local_of(x).nbytes for x in tangents if x is not None)))


class Tenant:
    """One model's part in the sharing. All of its ranks plan together, on the first rank's view of the claims."""

    def __init__(self, owner: Owner) -> None:
        self._owner, group = owner, owner.compiler.world.control_group
        syncs = group.count if group else 0
        self.key: Hashable = group and tuple(group.ranks), syncs, next(_serials(group, syncs))
        """It counts from the latest sync, so a copy that one rank has made alone does not shift later models' keys."""
        self._level, self._needs = Squeeze.FREE, Needs()
        self._inside: set[Hashable] = set()
        self._loss = self._lingering = self._measured_outputs = 0
        self._waits = weakref.WeakSet[_Wait]()
        self._is_stale = self._is_cornered = self._has_trained = self._has_run = self._has_failed = False
        self._is_resigned = False
        """Whether it has warned that it cannot keep to the shared cap. It no longer tries."""
        self._cap = 0
        """That of its latest plan."""
        self._held: Needs | None = None
        """Under DDP: its state, and that with the buffers of its exchanges. Its plans do not count those."""
        self.has_news = False
        """Whether it has seen a larger loss, or there has been a plan for a shared cap. Its reader resets it."""
        self._free_idle: Callable[[], None] | None = None
        self._free_idle_memory()
        _tenants().add(self)

    @property
    def is_stale(self) -> bool:
        """Whether its programs no longer fit. They stay for as long as a backward pass may need their layouts."""
        return self._is_stale and not self._is_waiting

    @property
    def _is_waiting(self) -> bool:
        return any(wait.is_open for wait in self._waits)

    @property
    def _options(self) -> Options:
        return self._owner.compiler.settings.options

    @property
    def _planners(self) -> World:
        """The ranks that make its plans together."""
        world = self._owner.compiler.world
        return world if self._held is None else World(world.device, Place.first((1,), world.device.type))

    @property
    def _neighbours(self) -> list["Tenant"]:
        """A model that has fitted nowhere is none: the error may keep it alive while the script tries again."""
        model, device = self._owner.model, self._owner.compiler.world.device
        others = (x for x in _tenants() if x._owner.model is not model and not x._has_failed)
        return [x for x in others if x._owner.compiler.world.device == device]

    def start_afresh(self) -> None:
        self._needs, self._is_stale, self._is_cornered, self._measured_outputs = Needs(), False, False, 0

    def keep_while_idle(self, free: Callable[[], None]) -> None:
        """Leave memory that no plan counts in place, for as long as no compiled model needs any. Then call `free`."""
        self._free_idle = free
        tenants = list(_tenants())
        if any(x._is_waiting or any(p.grad is not None for p in x._owner.store.parameters) for x in tenants):
            self._free_idle_memory()  # a backward pass or an optimizer's step is to come

    def take_back(self, free: Callable[[], None]) -> None:
        """Have all idle memory freed, but for what was kept with `free`, which is in use again."""
        if self._free_idle == free:
            self._free_idle = None
        self._free_idle_memory()

    @staticmethod
    def _free_idle_memory() -> None:
        for tenant in _tenants():
            free, tenant._free_idle = tenant._free_idle, None
            if free:
                free()

    def begin_call(self) -> None:
        self._free_idle_memory()
        for gauge in _gauges():
            gauge.pause()
        for other in _tenants():
            if other is not self and self.key not in other._inside and other._is_waiting:
                other._inside.add(self.key)
                self._check()

    def end_call(self, outputs: Sequence[Tensor], has_its_loss: bool) -> None:
        """With the program's outputs. The first loss that the script computes from them is measured."""
        self._has_run = True
        if node := next((x.grad_fn for x in outputs if x.grad_fn), None):
            size, gauge = sum(x.nbytes for x in outputs), None
            if size > GROWTH * self._measured_outputs and not has_its_loss and self._has_a_stated_cap():
                gauge = Gauge(self._owner.compiler.world.device)
            self._waits.add(wait := _Wait(gauge, functools.partial(self._see_loss, size)))
            node.register_prehook(wait.close)
        for gauge in _gauges():
            gauge.resume()

    def held_by_others(self) -> int:
        """The bytes that the other models hold between their calls."""
        return sum(x._claim().needs.resting for x in self.others_that_matter(0))

    def occupy(self, held: Needs) -> None:
        """For a model under DDP, whose state has got a place. Each rank plans its calls alone."""
        self._held, self._is_stale = held, bool(self._needs.peak)
        self._is_cornered = self._is_resigned = False
        for other in self._neighbours:
            other._check()

    def shared_cap(self, own: int) -> int:
        """Its `own`, or if it was given no `memory`, the least of that and the other models'."""
        return self._options.memory or min([own, *filter(None, (x._options.memory for x in self._neighbours))])

    @staticmethod
    def left_by(tenants: Sequence["Tenant"], others: Sequence["Tenant"]) -> int:
        """What these leave to the state of the `others`, and to one of their calls or to a loss."""
        needs = [x._claim().needs for x in others]
        between = max([*(x.rise for x in needs), *(x._loss for x in tenants)])
        return sum(x.resting for x in needs) + sum(x._lingering for x in tenants) + between

    def allocated_by_others(self) -> int:
        """The bytes on a GPU, right now, that the other models' claims account for."""
        total = 0
        for other in self._neighbours:
            store, needs = other._owner.store, other._claim().needs
            states = tensors_in([list(optimizer.state.values()) for optimizer in store.optimizers])
            states = [leaf for x in states for leaf in leaves_of(x)]
            total += gpus.bytes_with_gradients([*store.parameters, *states])
            total += max(0, needs.waiting - needs.resting) if other._is_waiting else 0
        return total

    def plan(self, traced: Traced, hardware: Hardware, solve: Solve, stored: Plan | None) -> Plan:
        """The `stored` plan, or one for the room that the others leave. Raises Outgrown or InfeasibleError."""
        if traced.model.grad and not self._has_trained and self._trained_share():
            self._has_trained = True
            if self._level:  # it was taken for frozen
                self._level = Squeeze.FREE
                raise Outgrown
        neighbours = self.others_that_matter(self._options.cap(hardware))  # none may be collected meanwhile
        own, others = self._agreed_claims(neighbours)
        own = replace(own, is_frozen=not self._has_trained)
        self._cap = self._options.memory or min([self._options.cap(hardware), *(x.cap for x in others if x.cap)])
        self._has_failed = not (self._has_run or self._needs.peak)  # until it has a plan
        if stored:
            plan, deepest = stored, Squeeze.OFFLOADED
        elif self._is_resigned or not (others or own.loss):
            plan, deepest = solve(self._options_at(self._level, traced), None), Squeeze.FREE
        else:
            plan, deepest = self._fitted(own, others, traced, solve)
        outputs, self._has_failed = _output_bytes(plan, traced), False
        holds_gradients = self._has_trained and self._held is None
        self._needs |= Needs.of(plan, outputs, self._trained_share() if holds_gradients else 0)
        for tenant in (self, *neighbours) if others else ():
            tenant.has_news = True
        if others and not self._is_resigned:
            own = replace(own, needs=self._needs.on_top_of(self._held or Needs()), is_cornered=self._is_cornered)
            self._settle([own, *others], neighbours, deepest)
        return plan

    def _fitted(self, own: Claim, others: Sequence[Claim], traced: Traced, solve: Solve) -> tuple[Plan, Squeeze]:
        """A plan in the order above, and how far it counts on the frozen models to give way."""
        options, rooms = self._options_at(self._level, traced), dict[Room, Squeeze]()
        levels = [Squeeze.FREE] if own.is_frozen else [Squeeze.SHARDED, Squeeze.OFFLOADED]
        for level in levels:
            for guesses in (True, False):
                rooms.setdefault(room_for(own, [x.squeezed(level) for x in others], self._cap, guesses), level)
        for room, level in rooms.items():
            try:
                plan = solve(options, room)
            except InfeasibleError as error:
                smallest = error
                continue
            is_too_soon = plan.offload and options.offload == "auto" and level < max(rooms.values())
            if not is_too_soon:
                return plan, level
        if own.is_frozen and own.least_parameters:
            self._level = min(own.least_parameters)
            raise Outgrown
        return self._cornered(own, others, functools.partial(solve, options), room, smallest), Squeeze.OFFLOADED

    def _cornered(
        self,
        own: Claim,
        others: Sequence[Claim],
        solve: Callable[[Room | None], Plan],
        room: Room,
        why: InfeasibleError,
    ) -> Plan:
        """A plan that needs more than the `room`. It raises, or warns, if the others cannot make up for that."""
        beside = own.lingering + least_beside(others, self._planners.size)
        if why.min_memory + beside <= self._cap:
            self._is_cornered = True
            return solve(replace(room, cap=min(self._cap - beside, int(EASE * why.min_memory))))
        parts = [f"{show_bytes(least_beside([x], self._planners.size))} for {x.name}" for x in others]
        if own.loss:
            parts.append(f"{show_bytes(own.loss + own.lingering)} for the loss")
        message = (
            f"{own.name} does not fit in {show_bytes(self._cap)} per device beside {', '.join(parts)}. `memory` is the"
            f" cap of all compiled models together, and they need at least {show_bytes(why.min_memory + beside)}."
        )
        is_one_cap = all(x.cap == own.cap for x in others)
        if is_one_cap and not own.loss and (self._needs.peak or not self._has_run):
            raise InfeasibleError(message, why.min_memory + beside) from why
        is_possible = is_one_cap and why.min_memory - room.between <= self._cap
        plan = solve(replace(room, cap=why.min_memory) if is_possible else None)
        self._resign(message)
        return plan

    def _resign(self, message: str) -> None:
        if not self._is_resigned and self._planners.is_first:
            log.warning("autopar: the cap will be passed. %s", message)
        self._is_resigned = True

    def _settle(self, claims: list[Claim], neighbours: Sequence["Tenant"], deepest: Squeeze) -> None:
        """After a new plan, whose claim is the first: have the others give way until all fit."""
        tenants = {x.key: x for x in neighbours} | {claims[0].key: self}

        def crowded() -> Iterator[Claim]:
            for claim in claims:
                tenant, rest = tenants[claim.key], [x for x in claims if x is not claim]
                if not (tenant._is_resigned or fits(claim, rest, claim.cap or self._cap)):
                    yield claim

        for level in (level for level in Squeeze if level <= deepest):
            for index in sorted(range(1, len(claims)), key=lambda index: -claims[index].needs.parameters):
                claim = claims[index]
                gains = claim.least_parameters.get(level, math.inf) < WORTH_MOVING * claim.needs.parameters
                if gains and any(x is not claim for x in crowded()):
                    tenants[claim.key]._give_way(level)
                    claims[index] = claim.squeezed(level)
        for claim in crowded():
            tenant = tenants[claim.key]
            if tenant._owner.compiler.settings.given:
                tenant._resign(f"The given plan of {claim.name} leaves too little of it to the other compiled models.")
            elif tenant is not self and not claim.is_cornered:
                tenant._is_stale = True
            elif not any(x.needs.peak and not x.is_cornered for x in claims[1:]) and not claims[0].is_frozen:
                self._resign("Each of the compiled models has its smallest plan, and together they need more.")

    def _give_way(self, level: Squeeze) -> None:
        log.info("%s is %s to make room", type(self._owner.model).__name__, level.name.lower())
        if level is Squeeze.OFFLOADED:
            self._owner.offload_early()
        else:
            self._owner.store.spread()
        self._needs = self._needs.with_parameters(self._lying())
        self._level, self._is_stale = level, bool(self._needs.peak)

    def _check(self) -> None:
        """After this rank alone has learnt of more need. The others hear of it at the next call."""
        others = [x._claim() for x in self._neighbours]
        if self._is_resigned or self._is_cornered or fits(own := self._claim(), others, self._cap):
            return
        if self._owner.compiler.settings.given:
            self._resign(f"The given plan of {own.name} leaves too little of it to the loss and the other models.")
        else:
            self._is_stale = True

    def _see_loss(self, outputs: int, loss: int, lingering: int) -> None:
        self._measured_outputs = outputs
        if loss > self._loss or lingering > self._lingering:
            self._loss, self._lingering = max(self._loss, _rounded_up(loss)), max(self._lingering, lingering)
            self._is_cornered, self.has_news = False, True
            self._check()

    def _has_a_stated_cap(self) -> bool:
        return any(x._options.memory for x in (self, *self._neighbours))

    def others_that_matter(self, cap: int) -> list["Tenant"]:
        """Python frees a model that the script has dropped only when it collects garbage, so it does that first."""

        def matter() -> bool:
            held = sum(x._claim().needs.resting for x in self._neighbours)
            return bool(self._neighbours) and (self._has_a_stated_cap() or held > NEGLIGIBLE * cap)

        for _ in range(COLLECTIONS):
            if not (matter() and gc.collect()):
                break
        return self._neighbours if matter() else []

    def _agreed_claims(self, others: Sequence["Tenant"]) -> tuple[Claim, list[Claim]]:
        """Its own, and those of the models that are alive on all ranks."""
        world = self._planners
        views = world.gather((sorted((x.key for x in others), key=repr), self._loss, self._lingering))
        self._loss, self._lingering = max(view[1] for view in views), max(view[2] for view in views)
        shared = [x for x in others if all(x.key in keys for keys, _, _ in views)]
        can_move = [self._held is None and x._planners.control_group is world.control_group for x in shared]
        claims = [self._claim(), *map(Tenant._claim, shared, can_move)]
        own, *rest = world.broadcast(claims) if shared else claims
        return own, sorted(rest, key=lambda claim: repr(claim.key))

    def _claim(self, can_move: bool = True) -> Claim:
        if self._held is not None:
            needs, can_move = self._needs.on_top_of(self._held), False
        else:
            needs = self._needs if self._needs.peak else Needs(self._lying())
        is_frozen = not self._has_trained and (self._has_run or bool(needs.peak) or not self._trained_share())
        return Claim(
            key=self.key,
            name=type(self._owner.model).__name__,
            cap=self._options.memory,
            needs=needs,
            is_frozen=is_frozen,
            least_parameters=self._ways_to_give_way(needs, is_frozen) if can_move else {},
            inside=frozenset(self._inside),
            loss=self._loss,
            lingering=self._lingering,
            is_cornered=self._is_cornered,
        )

    def _ways_to_give_way(self, needs: Needs, is_frozen: bool) -> dict[Squeeze, int]:
        """A model that has no plan yet may be sharded until it has one, even if it is to be trained."""
        settings, world = self._owner.compiler.settings, self._owner.compiler.world
        options, ways = settings.options, dict[Squeeze, int]()
        if settings.given or self._has_trained or (options.count_of("stages") or 1) > 1:
            return ways
        if options.strategy != "ddp":
            whole = sum(map(_stored_bytes, self._owner.store.parameters))
            ways[Squeeze.SHARDED] = min(needs.parameters, whole // world.size)
        if is_frozen and options.may_offload(settings.hardware.device if settings.hardware else world.device.type):
            ways[Squeeze.OFFLOADED] = 0
        return {level: size for level, size in ways.items() if level > self._level}

    def _options_at(self, level: Squeeze, traced: Traced) -> Options:
        options = self._options
        if level >= Squeeze.SHARDED and not traced.model.grad:
            options = replace(options, inference=True)  # no room is left for an optimizer
        if level >= Squeeze.SHARDED and options.strategy == "auto" and self._owner.compiler.world.size > 1:
            options = replace(options, strategy="fsdp")
        return replace(options, offload="parameters") if level is Squeeze.OFFLOADED else options

    def _lying(self) -> int:
        """The bytes of the parameters that are on the device now."""
        here = (x for x in self._owner.store.parameters if not (isinstance(x, Spread) and x.share.is_offloaded))
        return sum(_torch.local_of(x).nbytes for x in here)

    def _trained_share(self) -> float:
        sizes = [(_stored_bytes(x), x.requires_grad) for x in self._owner.model.parameters()]
        trained = 0 if self._options.inference else sum(size for size, is_trained in sizes if is_trained)
        return trained and trained / sum(size for size, _ in sizes)


def _gauges() -> list[Gauge]:
    return [wait.gauge for tenant in _tenants() for wait in tenant._waits if wait.gauge]


def _stored_bytes(x: Tensor) -> int:
    return x.share.form.like(x.share.held.dtype).nbytes if isinstance(x, Spread) else x.nbytes


def _output_bytes(plan: Plan, traced: Traced) -> int:
    total = 0
    for node in (node for node in traced.graph.nodes if node.role is Role.OUTPUT):
        layout = plan.boundary.get(node.name)
        total += local_bytes(node.type, parse_layout(layout), plan.stage_mesh) if layout else node.type.nbytes
    return total


def _rounded_up(size: int) -> int:
    """To five binary digits, so that a measurement's noise seldom changes a plan."""
    dropped = max(0, size.bit_length() - 5)
    return -(-size >> dropped) << dropped


@functools.cache
def _serials(_control_group: object, _syncs: int) -> Iterator[int]:
    return itertools.count()


@functools.cache
def _tenants() -> weakref.WeakSet[Tenant]:
    """The compiled models of this process."""
    return weakref.WeakSet()
