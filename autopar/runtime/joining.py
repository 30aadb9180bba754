"""`torch.distributed.algorithms.Join`, for ranks that have unequal numbers of batches.

A rank that has run out still holds a part of every weight, so it cannot just wait. Before each call, backward pass,
optimizer step and operator on a sharded tensor, the first rank that is left sends it an order, and it does the same
with no rows.
"""

import contextlib
import functools
import operator
import weakref
import zlib
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.distributed.algorithms.join import Join, JoinHook

from autopar import _torch
from autopar._torch.groups import around_join
from autopar._torch.subclasses import step_hooks
from autopar.distributed.control_group import ABSENT
from autopar.distributed.whereabouts import name_ranks
from autopar.errors import UsageError
from autopar.frontend.gradients import functions_behind
from autopar.frontend.structure import Arguments, Template, split
from autopar.ir.graph import leaves
from autopar.runtime.checksums import checksum_of
from autopar.runtime.parameters.ledger import Ledger
from autopar.runtime.parameters.optimizers import ELEMENTWISE
from autopar.runtime.parameters.shards import Share
from autopar.runtime.parameters.tensors import Sharded, Spread, gathered
from autopar.runtime.runner import Runner

Settings = Sequence[dict[str, Any]]
"""An optimizer's groups, less their parameters."""
Name = tuple[str, int]
"""Of a sharded tensor: "parameter" or "gradient" with the parameter's index, or "result" with a running number."""
_DIVERGED = (
    "a rank has run out of batches, and has not repeated the others' optimizer step or hooks on gradients exactly. It"
    " runs them with their settings in `param_groups`, but with no arguments and with its own variables. Keep what"
    " changes from step to step in `param_groups`, or give all ranks the same number of batches."
)


@dataclass(frozen=True)
class _Order:
    kind: str
    details: Any
    holdings: list[tuple[Name, Name | None]]
    """What each parameter's data and gradient are now, as the script may have assigned to them."""
    alive: set[int]
    next_result: int


class Joining:
    """The state of one `with Join(...)`. All compiled models in its list share it."""

    def __init__(self, joinable: Any, runner: Runner, divides_by_all: bool) -> None:
        self.runners, self._joinable, self._world = [runner], joinable, runner.world
        self.divisor, self._divides_by_all = runner.world.size, divides_by_all
        self.timeout, self._is_busy = runner.world.timeout, False
        self._numbers: weakref.WeakKeyDictionary[Share, int] = weakref.WeakKeyDictionary()
        self._next_result = 0
        self._results: dict[int, Tensor] = {}
        self._calls: dict[int, tuple[Any, list[Tensor]]] = {}
        """On an absent rank: by number, each call's autograd node, and the results that keep it alive."""
        self._own_gradients: dict[int, Tensor] | None = None
        """On an absent rank: the gradients of its own that it had when it ran out, by the parameter's index."""
        self._has_absent = self._is_stepping = False
        self._operators = 0
        """A checksum of those that the script's own code has run, where absent ranks run that code too."""

    @contextlib.contextmanager
    def doing(self, what: str, order: Callable[[], Any] | None) -> Iterator[list[Any]]:
        """On a rank that still has batches. The block adds its results to the list, for later orders to name."""
        results: list[Any] = []
        if self._is_busy or not self._notify():
            yield results
            return
        with self._busy():
            absent, leader = self._count_off(what)
            if absent:
                with self._world.all_or_none():
                    if order is None:
                        raise UsageError(f"{name_ranks(absent)} ran out of batches, and cannot take part in {what}")
                    written = self._write(*order())
                self._world.broadcast(written, leader)
                self._world.raise_first(None)
            yield results
        for x in split(results)[1] if absent else ():
            if isinstance(x, Sharded):
                self._numbers.setdefault(x.share, self._next_result)
            self._next_result += 1

    def forget(self, share: Share) -> None:
        """This rank has put other values in it than absent ranks have in theirs."""
        self._numbers.pop(share, None)

    def see_operator(self, op: Any, args: Any, kwargs: Any, written: Sequence[Tensor]) -> None:
        """Before elementwise work or a write on sharded tensors."""
        is_in_hook = _torch.is_in_backward() and not self._world.has_own_calls
        if self._has_absent and (self._is_stepping or is_in_hook):
            read = (x for x in leaves((args, kwargs)) if not any(x is each for each in written))
            operands = [x for x in read if not isinstance(x, Spread | torch.device)]
            numbers = [checksum_of([x]) if isinstance(x, Tensor) else x for x in operands]
            self._operators = zlib.crc32(f"{op}{numbers}".encode(), self._operators)

    def follow(self) -> None:
        """On a rank that has run out: carry out one order."""
        if self._own_gradients is None:
            own = ((index, x) for index, x in enumerate(self._parameters) if not _has_shared_gradient(x))
            self._own_gradients = {index: x.grad for index, x in own if x.grad is not None}
        with self._busy():
            _, leader = self._count_off(ABSENT)
            self._world.raise_first(None)
            order: Any = self._world.broadcast(None, leader)
            work = self._world.together(lambda: self._read(order))
            work()

    def finish(self, is_last_joiner: bool) -> None:
        """The last ranks may have assigned to parameters and learning rates since their last order."""
        self.end()
        ledger = Ledger.of(self._world)
        assert ledger is not None
        with ledger.unsettled():
            are_last, operators = self._world.sync("leaving Join", is_last_joiner, self._operators)
            if operators.differs:
                raise UsageError(_DIVERGED)
            order: Any = self._world.together(lambda: self._write("end") if is_last_joiner else None)
            order = self._world.broadcast(order, next(ranks[0] for ranks, is_last in are_last.spans() if is_last))
            self._world.together(lambda: is_last_joiner or self._read(order)())
        self._results = {}
        self._restore_gradients()
        for follow in filter(None, (runner.follow for runner in self.runners)):
            follow("end", is_last_joiner)

    def _restore_gradients(self) -> None:
        """A rank gets back what it had accumulated. It then holds no part of the others' average, so they take all."""
        own, parameters = self._own_gradients or {}, self._parameters
        for index in sorted(set[int]().union(*self._world.gather(list(own)))):
            if isinstance(average := parameters[index].grad, Spread):
                with self._world.guarding():
                    parameters[index].grad = gathered(average).detach()
            parameters[index].grad = own.get(index, parameters[index].grad)

    def end(self) -> None:
        assert self._world.control_group is not None
        self._world.control_group.mirror = None

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = self._is_stepping = False

    def _notify(self) -> bool:
        """Tell `Join` that this rank has batches left. False if that is disabled."""
        with self._busy():
            return Join.notify_join_context(self._joinable) is not None

    def _count_off(self, what: str) -> tuple[list[int], int]:
        """The ranks that are absent, and the first that is not."""
        assert self._world.control_group is not None
        spans = list(self._world.control_group.sync(what, (self._operators,), self.timeout).spans())
        if len({operators for _, (_, operators) in spans}) > 1:
            raise UsageError(_DIVERGED)
        absent = [rank for ranks, (doing, _) in spans if doing == ABSENT for rank in ranks]
        self._has_absent = bool(absent)
        self.divisor = self._world.size - (0 if self._divides_by_all else len(absent))
        return absent, next(ranks[0] for ranks, (doing, _) in spans if doing != ABSENT)

    @property
    def _parameters(self) -> list[Any]:
        return [parameter for runner in self.runners for parameter in runner.model.parameters()]

    def _write(self, kind: str, *details: Any) -> _Order:
        names: dict[int, Name] = {}
        for index, p in enumerate(self._parameters):
            names.update(
                (id(x.share), (role, index))
                for role, x in (("parameter", p), ("gradient", p.grad))
                if isinstance(x, Sharded)
            )
        names.update((id(share), ("result", number)) for share, number in self._numbers.items())

        def name(x: Tensor) -> Any:
            if not isinstance(x, Spread):
                return x.detach().cpu()
            if not isinstance(x, Sharded) or id(x.share) not in names:
                raise UsageError("a rank has run out of batches, and cannot repeat an operator on this sharded tensor")
            return names[id(x.share)]

        if kind == "call":
            details = self._write_call(*details)
        elif kind == "step":
            store, optimizer = details
            self._is_stepping = _runs_the_scripts_code(optimizer)
            settings = _settings(optimizer)
            scaling = {
                key: name(x)
                for key in ("grad_scale", "found_inf")
                if isinstance(x := getattr(optimizer, key, None), Tensor)
            }
            details = (
                [runner.store for runner in self.runners].index(store),
                store.optimizers.index(optimizer),
                settings,
                scaling,
                [_outline(optimizer.state.get(x, {}), names, name) for x in _sharded_in(optimizer)],
            )
        elif kind == "end":
            details = tuple([_settings(each) for each in runner.store.optimizers] for runner in self.runners)
        elif kind == "follow":
            if details[0] not in self.runners:
                raise UsageError("a rank has run out of batches, and this model is not in the list of `Join`")
            details = (self.runners.index(details[0]), *details[1:])
        elif kind == "operator":
            template, tensors = split(details[1])
            details = details[0], template, list(map(name, tensors))
        holdings = [(name(p), name(p.grad) if _has_shared_gradient(p) else None) for p in self._parameters]
        return _Order(kind, details, holdings, set(self._numbers.values()), self._next_result)

    def _write_call(self, runner: Runner, module: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
        if runner not in self.runners:
            raise UsageError("a rank has run out of batches, and this compiled model is not in the list of `Join`")
        arguments, kind = Arguments.of(runner.entry(module).names, args, kwargs), self._world.device.type
        tensors = [
            (x[:0] if runner.options.has_own_rows(name, x.ndim) else x)
            .detach()
            .to("cpu", copy=True)
            .requires_grad_(x.requires_grad)
            for name, x in zip(arguments.names, arguments.tensors, strict=True)
        ]
        modules = list(runner.model.modules())
        modes = (
            [each.training for each in modules],
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(kind),
            torch.get_autocast_dtype(kind),
        )
        return self.runners.index(runner), modules.index(module), arguments.fill(tensors), modes

    def _read(self, order: _Order) -> Callable[[], object]:
        """Whatever can fail on this rank alone fails here, before any collective."""
        own = {number: Sharded(share) for share, number in self._numbers.items()}  # from when it had batches
        self._results = {number: x for number, x in (own | self._results).items() if number in order.alive}
        parameters = self._parameters

        def find(name: Any) -> Any:
            if isinstance(name, Tensor):
                return name.to(self._world.device)
            role, index = name
            found = (
                self._results.get(index)
                if role == "result"
                else parameters[index]
                if role == "parameter"
                else parameters[index].grad
            )
            if found is None:
                raise UsageError("this rank has run out of batches, and lacks a sharded tensor that the others use")
            return found

        for parameter, (data, gradient) in zip(parameters, order.holdings, strict=True):
            if data[0] == "result":
                parameter.data = find(data)
            parameter.grad = None if gradient is None else find(gradient)
        if order.kind == "operator":
            name, template, names = order.details
            return functools.partial(self._operate, name, template, list(map(find, names)), order.next_result)
        if order.kind == "follow":
            follow = self.runners[order.details[0]].follow
            assert follow is not None
            return functools.partial(follow, *order.details[1:])
        if order.kind == "function":
            return order.details[0]  # type: ignore[no-any-return]
        if order.kind == "end":
            return functools.partial(self._catch_up, order.details)
        if order.kind == "step":
            runner, index, settings, scaling, outlines = order.details
            if index >= len(optimizers := self.runners[runner].store.optimizers):
                raise UsageError("a rank ran out of batches before its optimizer's first step. Give each rank a batch.")
            for parameter, outline in zip(_sharded_in(optimizers[index]), outlines, strict=True):
                _follow_state(optimizers[index].state, parameter, outline, find)
            self._is_stepping = _runs_the_scripts_code(optimizers[index])
            return functools.partial(_step, optimizers[index], settings, {key: find(x) for key, x in scaling.items()})
        if order.kind == "backward":
            number, ports, retains = order.details
            if number not in self._calls:
                raise UsageError("a rank ran out of batches between a call and its backward pass")
            return functools.partial(self._backward, number, ports, retains)
        return functools.partial(self._call, *order.details)

    def _backward(self, number: int, ports: Sequence[int], retains: bool) -> None:
        """From the program's own outputs, as the script may have views of those, or the model may store them."""
        node, _results = self._calls[number] if retains else self._calls.pop(number)
        types, device = map(node.types.__getitem__, ports), self._world.device
        zeros = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in types]
        torch.autograd.backward([GradientEdge(node, port) for port in ports], zeros, retain_graph=retains)

    def _catch_up(self, settings: Sequence[Sequence[Settings]]) -> None:
        for runner, theirs in zip(self.runners, settings, strict=True):
            for pair in zip(runner.store.optimizers, theirs, strict=False):
                _adopt(*pair)

    def _operate(self, name: str, template: Template, tensors: Sequence[Tensor], first: int) -> None:
        args, kwargs = template.fill(tensors)
        with torch.no_grad():
            self._results.update(enumerate(split([operator.attrgetter(name)(torch.ops)(*args, **kwargs)])[1], first))

    def _call(self, index: int, position: int, arguments: Any, modes: Any) -> None:
        runner, (training, grad, casts, dtype) = self.runners[index], modes
        modules = list(runner.model.modules())
        for module, flag in zip(modules, training, strict=True):
            module.training = flag
        with torch.set_grad_enabled(grad), torch.autocast(self._world.device.type, dtype, casts):
            outputs = split(runner.call(modules[position], *arguments))[1]
        self._calls.update((x.number, (x, outputs)) for x in functions_behind(outputs) if hasattr(x, "number"))


def _has_shared_gradient(parameter: Any) -> bool:
    """Under DistributedDataParallel, a plain gradient is a rank's own."""
    is_own = getattr(parameter, "on_gradient", None) and not isinstance(parameter.grad, Spread)
    return parameter.grad is not None and not is_own


def _settings(optimizer: Any) -> Settings:
    return [{key: item for key, item in group.items() if key != "params"} for group in optimizer.param_groups]


def _adopt(optimizer: Any, settings: Settings) -> None:
    for group, theirs in zip(optimizer.param_groups, settings, strict=True):
        group.update(theirs)


def _runs_the_scripts_code(optimizer: Any) -> bool:
    """Whether its step may depend on more than its settings and state."""
    modules = (getattr(hook, "__module__", "") or "" for hook in step_hooks(optimizer))
    return type(optimizer) not in ELEMENTWISE or not all(x.startswith(("autopar.", "torch.")) for x in modules)


def _sharded_in(optimizer: Any) -> list[Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"] if isinstance(x, Spread)]


def _outline(state: dict[str, Any], names: Container[int], name: Callable[[Tensor], Any]) -> dict[str, Any]:
    """A parameter's optimizer state, which the script may have reset. None stands for what each rank has a part of."""
    outline: dict[str, Any] = {}
    for key, item in state.items():
        template, tensors = split(item)
        is_known = all(not isinstance(x, Spread) or id(x.share) in names for x in tensors)
        outline[key] = (template, list(map(name, tensors)), [x.is_cpu for x in tensors]) if is_known else None
    return outline


def _follow_state(states: Any, parameter: Tensor, outline: dict[str, Any], find: Callable[[Any], Tensor]) -> None:
    own = states.pop(parameter, {})
    for key, item in outline.items():
        if item is None and key not in own:
            raise UsageError(f"this rank has run out of batches, and lacks the optimizer's {key!r}")
        if item is not None:
            template, names, on_host = item
            pairs = zip(names, on_host, strict=True)
            own[key] = template.fill([x if is_cpu and isinstance(x, Tensor) else find(x) for x, is_cpu in pairs])
    if outline:
        states[parameter] = {key: own[key] for key in outline}


def _step(optimizer: Any, settings: Settings, scaling: dict[str, Tensor]) -> None:
    """Plain parameters are this rank's own, and have had their last step."""
    own = [(x, x.grad) for group in optimizer.param_groups for x in group["params"] if not isinstance(x, Spread)]
    _adopt(optimizer, settings)
    vars(optimizer).update(scaling)
    for parameter, _ in own:
        parameter.grad = None
    optimizer.step()
    for parameter, gradient in own:
        parameter.grad = gradient
    for key in scaling:
        delattr(optimizer, key)


@dataclass
class _Hook(JoinHook):
    """A compiled model in the list of a `Join`. The first one's hook acts for all."""

    joinable: Any
    runner: Runner
    divides_by_all: bool
    joining: Joining | None = None

    def main_hook(self) -> None:
        if self.joining:
            self.joining.follow()

    def post_hook(self, is_last_joiner: bool) -> None:
        if self.joining:
            self.joining.finish(is_last_joiner)


def _begin(hooks: Sequence[JoinHook]) -> None:
    for hook in (x for x in hooks if isinstance(x, _Hook)):
        group = hook.runner.world.control_group
        assert group is not None
        if not isinstance(group.mirror, Joining):
            group.mirror = hook.joining = Joining(hook.joinable, hook.runner, hook.divides_by_all)
        elif hook.runner not in group.mirror.runners:
            group.mirror.runners.append(hook.runner)


def _end(hooks: Sequence[JoinHook]) -> None:
    for hook in hooks:
        if isinstance(hook, _Hook) and hook.joining:
            hook.joining.end()
            hook.joining = None


def join_hook(joinable: Any, runner: Runner, divides_by_all: bool) -> JoinHook:
    if runner.options.batch != "local" or runner.world.control_group is None:
        raise UsageError("Join needs several ranks, and a model that is compiled with batch='local'")
    around_join(_begin, _end)
    return _Hook(joinable, runner, divides_by_all)
