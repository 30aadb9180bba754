"""Making a call once more, forward and backward, so that it leaves no trace. `verify` and `tune` do."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.compiler.driver import Compiler
from autopar.distributed.world import World
from autopar.errors import Uncompilable
from autopar.frontend.data_dependent.chance import Chance
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import Arguments
from autopar.planner.plan import Plan
from autopar.runtime.host import Attempts
from autopar.runtime.jit.request import Request
from autopar.runtime.jit.variants import Variant
from autopar.runtime.local_batch import LocalBatch
from autopar.runtime.monitor.recorder import Recorder
from autopar.runtime.outputs.tensors import SplitTensor
from autopar.runtime.parameters.tensors import Spread


class Owner(Protocol):
    """The runner whose calls are rehearsed."""

    model: nn.Module
    compiler: Compiler
    recorder: Recorder

    @property
    def world(self) -> World: ...

    @property
    def state(self) -> State: ...

    def request(
        self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], grad: bool
    ) -> tuple[Arguments, Request]: ...

    def prepare(self, arguments: Arguments, request: Request, attempts: Attempts) -> tuple[Variant, int]: ...

    def run_compiled(
        self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], see: Callable[[Variant | None], None]
    ) -> tuple[Variant | None, Any]: ...

    def run_plainly(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...

    def start_afresh(self, preferred: Plan | None) -> None: ...


@dataclass(frozen=True)
class Rehearsal:
    """A call that all ranks can make together, any number of times."""

    runner: Owner
    module: nn.Module
    arguments: Arguments
    batch: LocalBatch | None
    variant: Variant
    """The one that would serve the call now. It may change other things than the one that served the last."""
    state: State
    """That of the variant's trace."""
    _tried: list[tuple[Variant | None, State]] = field(default_factory=list)
    """The others that have run in its place, as a guard has failed. None stands for an uncompiled call."""
    _snapshots: list["_Snapshot"] = field(default_factory=list)
    """That of the running `undone`."""

    @staticmethod
    def of(runner: Owner, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Rehearsal | None":
        """Find or compile the call's variant, and lay the parameters out for it. None if it cannot be compiled."""
        chance = Chance.now(runner.world.device)
        try:
            arguments, request = runner.request(module, args, kwargs, torch.is_grad_enabled())
            variant, _ = runner.prepare(arguments, request, Attempts())
            return Rehearsal(runner, module, arguments, request.batch, variant, runner.state)
        except Uncompilable:
            return None
        finally:
            chance.restore()

    def run_compiled(self) -> tuple[Variant | None, Any]:
        """The variant that has run, unless the call ran uncompiled, and the result."""
        return self.runner.run_compiled(self.module, *self._copied_arguments(), self._see)

    def run_plainly(self) -> Any:
        return self.runner.run_plainly(self.module, *self._copied_arguments())

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Put back what one run changes: Python state, tensors and random generators."""
        self._snapshots.append(snapshot := _Snapshot(self.runner.model, self.runner.world.device))
        try:
            for variant, state in [(self.variant, self.state), *self._tried]:
                snapshot.cover(variant, state)
            yield
        finally:
            self._snapshots.pop().restore()

    def _see(self, variant: Variant | None) -> None:
        """Before a variant runs."""
        if not any(variant is known for known, _ in [(self.variant, self.state), *self._tried]):
            self._tried.append((variant, self.runner.state))
            for snapshot in self._snapshots:
                snapshot.cover(variant, self.runner.state)

    def _copied_arguments(self) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """With copies of the tensors, as the model may write to them."""
        copies = [whole(x).detach().requires_grad_(x.requires_grad).clone() for x in self.arguments.tensors]
        return self.arguments.fill(self.arguments.shared(copies))


class _Snapshot:
    """The tensors wait whole on the host, as the cap has no room for them and another plan may lay them out anew."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._watch, self._chance = model, State(model).watch, Chance.now(device)
        self._parameters: dict[int, Tensor] = {}
        """By place, as the model may get other objects for them."""
        self._others: dict[int, tuple[Tensor, Tensor]] = {}

    def cover(self, variant: Variant | None, state: State) -> None:
        """Add what a variant may change. An uncompiled call may change any tensor."""
        written = set(range(len(state.tensors)))
        if variant:
            written = {variant.traced.used[port] for port in variant.program.updates}
            for effect in (effect for effect in variant.traced.capture.effects if not effect.is_message):
                self._watch.anything(effect.change.container, effect.change.key)
        for place, parameter in enumerate(self._model.parameters()):
            if place in written and place not in self._parameters:
                self._parameters[place] = _on_host(parameter)
        for place, x in enumerate(state.tensors[state.parameters :], state.parameters):
            if (place in written or not isinstance(x, Spread)) and id(x) not in self._others:
                self._others[id(x)] = x, _on_host(x)

    def restore(self) -> None:
        for change in reversed(self._watch.changes()):
            change.undo()
        parameters = ((x, self._parameters.get(place)) for place, x in enumerate(self._model.parameters()))
        for x, values in (*parameters, *self._others.values()):
            if values is not None:
                _torch.data_of(x).copy_(values.to(x.device))
        self._chance.restore()


def _on_host(x: Tensor) -> Tensor:
    return whole(x.detach()).to("cpu", copy=True)


def gradients(
    roots: Sequence[Tensor], leaves: Sequence[Tensor], tangents: Sequence[Tensor] | None = None
) -> Sequence[Tensor | None]:
    """They are not stored, and the script's hooks on the `leaves` do not see them."""
    with _torch.without_hooks(leaves):
        return torch.autograd.grad(roots, leaves, tangents, allow_unused=True)


def whole(x: Tensor) -> Tensor:
    if isinstance(x, SplitTensor):
        return x.plain()
    return x.full_tensor() if isinstance(x, Spread) else x
