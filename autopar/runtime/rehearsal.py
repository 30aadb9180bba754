"""Making a call once more, forward and backward, so that it leaves no trace. `verify` and `tune` do."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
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
        self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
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
        return self.runner.run_compiled(self.module, *self._copied_arguments())

    def run_plainly(self) -> Any:
        return self.runner.run_plainly(self.module, *self._copied_arguments())

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Put back what one run changes: Python state, tensors and random generators.

        The tensors wait whole on the host, as the cap has no room for them and another plan may lay them out anew.
        """
        model, traced, first = self.runner.model, self.variant.traced, self.state.parameters

        def tensors() -> list[Tensor]:
            return [*model.parameters(), *self.state.tensors[first:]]

        watch, chance = State(model).watch, Chance.now(self.runner.world.device)
        for effect in (effect for effect in traced.capture.effects if not effect.is_message):
            watch.anything(effect.change.container, effect.change.key)
        written = {traced.used[port] for port in self.variant.program.updates}
        written |= {i for i, x in enumerate(self.state.tensors) if i >= first and not isinstance(x, Spread)}
        saved = {i: whole(x.detach()).to("cpu", copy=True) for i, x in enumerate(tensors()) if i in written}
        try:
            yield
        finally:
            for change in reversed(watch.changes()):
                change.undo()
            for i, x in enumerate(tensors()):
                if i in saved:
                    x.data.copy_(saved[i].to(x.device))
            chance.restore()

    def _copied_arguments(self) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """With copies of the tensors, as the model may write to them."""
        copies = [whole(x).detach().requires_grad_(x.requires_grad).clone() for x in self.arguments.tensors]
        return self.arguments.fill(self.arguments.shared(copies))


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
