"""What happens when a compiled model is called."""

import contextlib
import copy
import gc
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.codegen.program import Program
from autopar.compiler.driver import Compiler
from autopar.compiler.planning import Planner
from autopar.compiler.settings import Settings
from autopar.distributed.deputy import Errand
from autopar.distributed.whereabouts import line_number
from autopar.distributed.world import World
from autopar.errors import CaptureError, KeepsAlive, RaisesLate, Uncompilable
from autopar.frontend.devices import HOST
from autopar.frontend.hints import CallHints
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.frontend.mixing import Mixing
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import Arguments, positional_names
from autopar.ir.options import Options
from autopar.ir.plan import PlanData
from autopar.passes.traced import Traced
from autopar.planner.plan import Plan
from autopar.runtime import malloc, uncompiled
from autopar.runtime.agreement import Agreement
from autopar.runtime.copies import refuse_stale
from autopar.runtime.debugging.mode import Debugging, debugging
from autopar.runtime.debugging.plain import on_whole_batch
from autopar.runtime.debugging.verify import verify
from autopar.runtime.feeding import Feeder
from autopar.runtime.host import Attempts, GuardFailure, Host, draw_seed, use_up_seed
from autopar.runtime.jit.cache import VariantCache
from autopar.runtime.jit.compact import Compactor
from autopar.runtime.jit.refusals import Refusals
from autopar.runtime.jit.request import Request
from autopar.runtime.jit.variants import Variant
from autopar.runtime.local_batch import local_batch
from autopar.runtime.monitor.recorder import Recorder
from autopar.runtime.offload import tier_for
from autopar.runtime.outputs.tensors import SplitTensor
from autopar.runtime.parameters.ledger import meet
from autopar.runtime.parameters.store import ParameterStore
from autopar.runtime.parameters.tensors import Spread
from autopar.runtime.progress import progress_on_terminal
from autopar.runtime.sharing.exchange import Exchange
from autopar.runtime.tenancy.tenant import Outgrown, Tenant
from autopar.runtime.tuning import tune

log = logging.getLogger("autopar")

MAX_GUARD_FAILURES = 256


class _Entry:
    """A module's `forward`, looked up when it is traced, as a script may replace it."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self.names = module, positional_names(module.forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._module.forward(*args, **kwargs)


class Runner:
    """For each call: agree with the other ranks, find or compile the program, lay the parameters out, and run it."""

    exchange: Exchange | None = None
    """Set if the programs are one rank's own, and take their parameters from there."""
    follow: Callable[..., None] | None = None
    """Under `Join`: does the part of a rank that has no batches left, in what a wrapper of the model has ordered."""

    def __init__(self, model: nn.Module, compiler: Compiler, is_trained: bool = True) -> None:
        self.model, self.compiler = model, compiler
        self._feeder = Feeder(self)
        self.feedback = self._feeder.accumulation.feedback
        self.source: str | None = None
        """What `weights=` named."""
        self.is_bypassed = False
        """While the model holds whole parameters, as for saving, a call is a plain one."""
        self.returns_shares = False
        """Whether a framework takes each rank's loss for a share of the whole batch's. See `losses.as_share`."""
        self.needs_one_length = ""
        """Once set, to the reason, a call at unequal lengths is refused before it is traced."""
        self._is_trained = is_trained
        """If not, it borrows another runner's parameters, and leaves it to that one where their state waits."""
        self._warned = set[str]()
        self._entries: dict[int, _Entry] = {}
        self._original: Planner | None = None
        """Until its first call, the planner of the model that this one is a copy of."""
        self.store = ParameterStore(compiler.world, self.options.backend == "inductor", is_trained)
        self.tenant = Tenant(self) if is_trained else None
        self.recorder = Recorder(self.store)
        self.store.on_stepped = self.recorder.see_optimizer_step
        self._verified = weakref.WeakSet[Program]()
        self._may_tune = compiler.settings.tune
        model.to(compiler.world.device)
        self._start(compiler)

    def _start(self, compiler: Compiler) -> None:
        """On the compiler's device, with nothing compiled."""
        self.compiler, compiler.sharing = compiler, self.tenant
        self.program: Program | None = None
        """The one that ran last, or that a compact one has stood in for."""
        self.agreement = Agreement(compiler.world)
        self._variants = VariantCache(self.model, compiler, self.agreement)
        self._compactor = Compactor(compiler)
        self._adopted: State | None = None
        self._refusals = Refusals()

    @property
    def world(self) -> World:
        return self.compiler.world

    @property
    def settings(self) -> Settings:
        return self.compiler.settings

    @property
    def options(self) -> Options:
        return self.compiler.settings.options

    @property
    def state(self) -> State:
        return self._variants.state

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.model, args, kwargs)

    def call(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the `forward` of the model, or of one of its submodules, as a compiled program."""
        if self.is_bypassed:
            return module.forward(*args, **kwargs)
        if (self.options.inference or not torch.is_grad_enabled()) and self.is_alone("calling the model"):
            return self.by_itself(module.forward, *args, **kwargs)
        if self._may_tune and torch.is_grad_enabled() and not self.options.inference and not debugging():
            self._may_tune = False
            tune(self, module, args, kwargs)
        if self.tenant:
            self.tenant.begin_call()
        if self._is_the_scripts:
            self.recorder.begin_call(trains=torch.is_grad_enabled() and not self.options.inference)
        if debugging() is Debugging.PLAIN:
            self.world.sync("calling the model")
            if self.program is None and self.world.size > 1 and self.options.strategy != "ddp":
                self.store.spread()  # nothing is traced, so no plan lays the parameters out
            return self.run_plainly(module, args, kwargs, "AUTOPAR_DEBUG=plain asks for that")
        may_verify = self.settings.verify and self._is_the_scripts
        given = may_verify and Arguments.of((), args, kwargs, self.state.holds)  # the model may change them
        variant, result = self.run_compiled(module, args, kwargs)
        laid_out = self.program
        is_due = variant and variant.program not in self._verified
        if given and variant and is_due and verify(self, module, *given.fill(given.tensors)):
            self._verified.add(variant.program)
            self._lay_out(laid_out or variant.program)
        return result

    @property
    def _is_the_scripts(self) -> bool:
        """Whether its calls are the script's own, and not the steps of `generate()`."""
        return self._is_trained or self.exchange is not None

    def run_compiled(
        self,
        module: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        see: Callable[[Variant | None], None] = lambda _: None,
    ) -> tuple[Variant | None, Any]:
        """The variant that has run, unless the call ran uncompiled, and the result. `see` hears of each run before."""
        with self.world.mirrored("calling the model", lambda: ("call", self, module, args, kwargs)):
            try:
                arguments, request = self.request(module, args, kwargs, torch.is_grad_enabled())
                variant, outputs, host = self._attempt(arguments, request, see)
            except Uncompilable as error:
                if obstacle := self.obstacle():
                    if isinstance(error, RaisesLate) and (own := error.__cause__):
                        own.add_note(
                            f"What the model did before this is undone, as it cannot run uncompiled: {obstacle}."
                        )
                        raise own from None
                    raise CaptureError(
                        f"the call cannot be compiled: {error}\nNor can it run uncompiled: {obstacle}."
                    ) from None
                variant, cause, has_garbage = None, str(error), isinstance(error, KeepsAlive)
        if variant is None:
            if has_garbage:
                gc.collect()
            see(None)
            self.recorder.uncompiled[cause] += 1
            return None, self.run_plainly(module, args, kwargs, cause)
        self.recorder.see_call(variant.program.plan, request.example.tensors, outputs)
        given = (*args, *(kwargs[name] for name in sorted(kwargs)))
        result = self._feeder.finish(variant, outputs, host, given, arguments, request.batch)
        self.agreement.settle(self.state)
        return variant, result

    def run_plainly(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], cause: str = "") -> Any:
        """The call in plain PyTorch, with the meaning that its program has. With a `cause`, the user is told."""
        if cause:
            self.warn_once(f"this call runs uncompiled, whole on every rank: {cause}")
        if self.world.has_own_rows and self.world.size > 1:
            arguments, request = self.request(module, args, kwargs, torch.is_grad_enabled())
            assert request.batch is not None
            if request.ragged:
                raise request.batch.refusal("plain PyTorch needs the whole batch in one tensor")
            with uncompiled.as_compiled(self.options, self.world):
                return on_whole_batch(module.forward, arguments, request.batch, self.world)
        # Only the outermost tensors are gathered, as the model may change a list or a dict that it is passed.
        args, kwargs = list(map(self._whole, args)), {name: self._whole(x) for name, x in kwargs.items()}
        has_host_inputs = any(isinstance(x, Tensor) and x.is_cpu for x in (*args, *kwargs.values()))
        mixing = Mixing() if has_host_inputs and self.world.device != HOST else contextlib.nullcontext()
        with uncompiled.as_compiled(self.options, self.world), mixing:
            return module.forward(*args, **kwargs)

    def _whole(self, item: Any) -> Any:
        """A plain tensor on the host stays there, as the model may ask where it is."""
        stays = not isinstance(item, Tensor) or (item.is_cpu and not isinstance(item, DTensor | Spread))
        return item if stays else self._feeder.on_device(item)

    def obstacle(self) -> str | None:
        """Why a call cannot run uncompiled."""
        return uncompiled.obstacle(self.options, self.world)

    def warn_once(self, message: str) -> None:
        if message not in self._warned and self.world.is_first:
            log.warning("autopar: %s", message)
        self._warned.add(message)

    def on_device(self, tree: Any) -> Any:
        """These arguments, with each tensor whole and on the model's device."""
        self._follow_parameters()
        return map_tensors(tree, self._feeder.on_device)

    def is_alone(self, what: str) -> bool:
        """Whether this rank does something without gradients that the others do not, or with other weights."""
        group = self.world.control_group
        if group is None or group.mirror or not self._is_trained:
            return False
        # With its own rows a rank gets another loss alone, so only proof that the others are absent will do.
        errand, line = (Errand.STEP, 0) if self.world.has_own_rows else (Errand.EVALUATE, line_number())
        weights = [x.share for x in self.model.parameters() if isinstance(x, Spread)]
        key = hash((line, *[share.identity.birth for share in weights]))
        if meet(self.world, f"{what} without gradients", errand, key) is None:
            return True
        return any(share.is_disputed for share in weights)

    def by_itself(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run one of the model's methods in plain PyTorch, on a rank that is alone."""
        device, was_bypassed = device_of(self.model), self.is_bypassed
        args, kwargs = map_tensors((args, kwargs), lambda x: x.to(device))
        self.is_bypassed = True
        try:
            with uncompiled.in_precision(self.options, device):
                return method(*args, **kwargs)
        finally:
            self.is_bypassed = was_bypassed

    def compile_ahead(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        with torch.random.fork_rng(devices=[]), contextlib.suppress(Uncompilable):  # the call itself will say so
            arguments, request = self.request(self.model, args, kwargs, grad=True)
            self.prepare(arguments, replace(request, is_example=True), Attempts())

    def reclaim(self) -> None:
        """After another runner has had the parameters: give them training's layouts again, if there is training."""
        if self.program and self.program.gradients and self.store.have_moved():
            self.store.lay_out(self.program.layouts, self.world, is_first=False)

    def entry(self, module: nn.Module) -> "_Entry":
        if id(module) not in self._entries:
            self._entries[id(module)] = _Entry(module)
        return self._entries[id(module)]

    def return_everything(self) -> None:
        """From now on, as under `outputs="all"`."""
        self.compiler.settings = replace(self.settings, options=replace(self.options, outputs="all"))

    def adopt(self) -> None:
        """Take in parameters that the script has added. The ranks must have synced."""
        self._follow_parameters()
        self.store.check_agreed()
        self.store.adopt(State(self.model))
        self._adopted = None

    def offload_early(self) -> None:
        """Before there is a plan, for state that the device could not hold."""
        self.store.offloads = True
        self.store.adopt(State(self.model))
        self.store.spread([(self.compiler.tier, True)] * len(self.store.parameters))

    def resume(self, plan: Plan | None) -> None:
        """Before a checkpoint is loaded, so that the optimizer's state need not be whole until the first call."""
        if self.program is None:
            self.compiler.planner.resumed = plan
            self.store.spread()

    def request(
        self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], grad: bool
    ) -> tuple[Arguments, Request]:
        self._follow_original()
        self._follow_parameters()
        with self.agreement.or_fail():
            arguments = Arguments.of((entry := self.entry(module)).names, args, kwargs, self.state.holds)
            uncompiled.check_call(module, arguments.tensors, self.store.wraps)
        if any(isinstance(x, SplitTensor) for x in arguments.tensors):
            arguments = replace(
                arguments, tensors=[x.plain() if isinstance(x, SplitTensor) else x for x in arguments.tensors]
            )
        mode = self.settings.mode(self.world.device, grad, self.world.place.device).passed(arguments.tensors)
        if self.options.batch == "global" or self.world.process_group is None:
            return arguments, Request(self.model, entry, arguments, mode)
        batch = local_batch(arguments, self.options, self.world, self.agreement)
        self._feeder.copies.compare(self.world)
        if batch.is_ragged and self.needs_one_length:
            raise batch.refusal(self.needs_one_length)
        return arguments, Request(self.model, entry, batch.example(arguments), mode, batch)

    def _attempt(
        self, arguments: Arguments, request: Request, see: Callable[[Variant], None]
    ) -> tuple[Variant, Sequence[Tensor], Host]:
        """Run variants until one's guards all hold. Each gets further than the one before, as it knows more."""
        attempts = Attempts(self._is_the_scripts, may_run_uncompiled=not self.obstacle())
        while len(attempts.stopped) < MAX_GUARD_FAILURES:
            variant, seed = self.prepare(arguments, request, attempts)
            see(variant)
            variant, seen = self._compactor.see(variant, request, self.state, arguments)
            host = Host(variant, self.state, self.world, attempts)
            try:
                with torch.set_grad_enabled(torch.is_grad_enabled() or variant.traced.enables_grad):
                    outputs = self._feeder.run(variant, arguments, seen, request.batch, seed, host)
                use_up_seed(variant)
                self._refusals.see_served(request)
                return variant, outputs, host
            except GuardFailure as failure:
                attempts.stop(variant, failure)
            except Uncompilable:
                attempts.rewind()
                raise
            except (IndexError, RuntimeError) as error:
                has_effects = variant.traced.capture.effects or variant.program.updates
                if not (has_effects and _torch.BAD_VALUES.search(str(error))):
                    raise
                if self.world.size > 1:  # the others may not have come to it
                    error.add_note("What the model did before this is undone.")
                    raise
                attempts.rewind()
                raise RaisesLate(f"it raises {type(error).__name__}, perhaps after it has changed its state") from error
        raise CaptureError(f"the model took {MAX_GUARD_FAILURES} different ways through one call, and came to no end")

    def prepare(self, arguments: Arguments, request: Request, attempts: Attempts) -> tuple[Variant, int]:
        """The variant for a call, with the parameters laid out for it, and the seed of its random numbers."""
        variant, seed = self._variant(arguments, request, attempts)
        self._lay_out(variant.program)
        return variant, seed

    def _variant(self, arguments: Arguments, request: Request, attempts: Attempts) -> tuple[Variant, int]:
        if attempts.answers:
            request = replace(request, call_hints=CallHints(answers=attempts.answers))
        with self.agreement.or_fail():
            is_stale = bool(self.tenant and self.tenant.is_stale)
            if variant := None if is_stale else self._variants.find(request, attempts.stopped):
                self._check_inputs(variant.traced, arguments)
        are_own = request.batch.has_rows if request.batch else [False] * len(arguments.tensors)
        shared = [
            x for x, own in zip(arguments.tensors, are_own, strict=True) if not (own or isinstance(x, DTensor | Spread))
        ]
        drawn, steps = draw_seed(variant), self.store.take_steps()
        agreed, seed = self.agreement.have_same_program(
            variant.serial if variant else 0, request.checksum, shared, drawn, steps, self.state
        )
        if not (variant and agreed):
            attempts.teach(hints := self._variants.hints.copy())
            values = request.batch.integers(arguments, request.example, self.world) if request.batch else None
            has_room = uncompiled.has_room(self.model, self.compiler.planner.latest, self.world.size)
            may_give_up = attempts.may_give_up and has_room and not self.obstacle()
            known = CallHints(hints, dict(attempts.answers), values, may_give_up, may_set_up=not request.is_example)
            request = replace(request, call_hints=known)
            with self._refusals.compiling(request), progress_on_terminal(self.world.is_first):
                variant = self._add(request, attempts.stopped, is_stale)
            self.recorder.see_trace(self._variants.cause)
            with self.world.all_or_none():
                self._check_inputs(variant.traced, arguments)
            self.agreement.check_same_state(self.state)
            seed = self.world.broadcast(drawn or draw_seed(variant))
        return variant, seed

    def _add(self, request: Request, stopped: Sequence[Variant], is_stale: bool) -> Variant:
        """Compile a call. If the model must make room for others on any rank, it drops all earlier programs first."""
        starts_afresh = any(self.world.largest(is_stale))
        while True:
            if starts_afresh and self.tenant:
                self.start_afresh(self.compiler.planner.resumed)
            try:
                return self._variants.add(request, stopped)
            except Outgrown:
                starts_afresh = True

    def start_afresh(self, preferred: Plan | None) -> None:
        """Drop all plans and programs. The next call takes the `preferred` plan, if that is one for it."""
        assert self.tenant is not None
        self.tenant.start_afresh()
        self.compiler.forget_plans(preferred)
        self._variants, self.program = VariantCache(self.model, self.compiler, self.agreement), None

    def _check_inputs(self, traced: Traced, arguments: Arguments) -> None:
        uncompiled.check_inputs(traced.capture, self.state, arguments.tensors)
        uncompiled.check_copies(traced.capture, self.state, arguments)
        if self.options.batch == "local":
            refuse_stale(traced.ports([*self.state.tensors, *arguments.tensors]))

    def _lay_out(self, program: Program) -> None:
        self.store.check_agreed()
        if program.offloaded_state and not self.store.offloads:
            self.store.offloads, self._adopted = True, None
        if self._adopted is not self.state:
            uncompiled.check_parameters(self.state, self.store.wraps)
            if self.store.adopt(self.state):
                self._variants.refresh()
            self._adopted, self.program = self.state, None
        if self.program is not program or self.store.have_moved():
            tiers = (self.compiler.tier if i in program.offloaded_state else None for i in range(len(program.layouts)))
            places = [(tier, index in program.fetched) for index, tier in enumerate(tiers)]
            is_first = self._is_trained and self.program is None
            self.store.lay_out(program.layouts, self.world, places if self._is_trained else None, is_first)
            malloc.plug_holes()
            if ledger := self.store.ledger:
                ledger.room = _spare_between_steps(program.plan)
        self.program = program
        self.store.begin_call()

    def start_again(self, world: World | None = None) -> None:
        """Forget all plans and programs, so that the next call lays the parameters out anew."""
        compiler = Compiler(self.settings, world or self.world, tier_for)
        compiler.planner.resumed = self.compiler.planner.resumed
        if world:  # `to` assigns each `.data`, which a pending backward pass would take for a write
            self.model.to(world.device)
        self._start(compiler)

    def for_a_copy(self, model: nn.Module) -> "Runner":
        """The runner of a deep copy of the model. It keeps to the layouts that this one has by its first call."""
        other = Runner(model, self.compiler.for_a_copy())
        other._original = self._original or self.compiler.planner
        return other

    def _follow_original(self) -> None:
        original, self._original = self._original, None
        if original and original.latest and not self.compiler.planner.latest:
            self.compiler.planner = copy.copy(original)

    def _follow_parameters(self) -> None:
        """If the script has moved the model, as `.cuda()` does, start again on that kind of device."""
        first = next(chain(self.model.parameters(), self.model.buffers()), None)
        if first is not None and first.device != self.world.device:
            self.start_again(world := self.world.on(self.world.mesh, first.device.type))
            self.store.adopt(self.state)
            self.store.change_device(world)


def device_of(model: nn.Module) -> torch.device:
    devices = (tensor.device for tensor in chain(model.parameters(), model.buffers()))
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


def _spare_between_steps(plan: PlanData) -> int:
    """Half of what the cap has left beside the state. The other half is for a call's activations."""
    parameters, optimizer = (plan.predicted.memory.get(kind, 0) for kind in ("parameters", "optimizer"))
    return (plan.predicted.memory_cap - 2 * parameters - optimizer) // 2  # the gradients may still be there
