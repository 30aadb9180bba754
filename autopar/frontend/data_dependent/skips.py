"""Layer drop: a loop that skips each layer by a draw on the host. Each pattern of skips would need a trace of its own.

    if torch.rand([]) > rate:                 x = torch.where(torch.rand([]) > rate, layer(x), x)
        x = layer(x)                    ->

compiler/layer_drop.py accepts that only if really skipping the even layers, or the odd, gives the same graph.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from autopar import _torch
from autopar.errors import CaptureError
from autopar.frontend.callers import running
from autopar.frontend.data_dependent.guards import Guard, Guards, site_of
from autopar.frontend.hints import Answer, Skip
from autopar.frontend.python_state.state import State
from autopar.ops import host


@dataclass(frozen=True)
class _Gate:
    skip: Skip
    runs: Tensor | bool
    handle: int | None
    """Of the guard that tells the runtime, as a skipped layer's parameters get no gradient."""


class Skips:
    def __init__(self, model: nn.Module, state: State, guards: Guards) -> None:
        self._modules, self._state, self._guards = set(model.modules()), state, guards
        self._waiting: _Gate | None = None
        self._running: tuple[nn.Module, _Gate, Tensor, list[Tensor]] | None = None

    def branch(self, x: Tensor) -> bool | None:
        """The side to take, if this test decides a skip."""
        if not self._guards.hints.skips or not (skip := self._guards.hints.skips.get(site_of(frames := running()))):
            return None
        if self._waiting or self._running:
            raise CaptureError("no layer follows the draw")
        key = self._guards.key(frames)
        if skip.parity is None:
            host.guard(self._guards.add(Guard(key, (), (None,)), Answer((skip.runs,))), x)
            self._waiting = _Gate(skip, x if skip.runs else ~x, len(self._guards.found) - 1)
        elif key[1] % 2 == skip.parity:
            self._waiting = _Gate(skip, False, None) if skip.pretends else None
            return skip.runs == skip.pretends
        return skip.runs

    @contextlib.contextmanager
    def gating(self) -> Iterator[None]:
        with register_module_forward_pre_hook(self._enter), register_module_forward_hook(self._leave):
            yield
        if self._waiting:
            raise CaptureError("no layer follows the draw")

    def _enter(self, module: nn.Module, args: Any) -> Any:
        """A skipped layer passes no gradient on, as a zero that has met an overflow in there is NaN."""
        if not ((gate := self._waiting) and module in self._modules and args and isinstance(args[0], Tensor)):
            return None
        self._running, self._waiting = (module, gate, args[0], [x.clone() for x in module.buffers()]), None
        if isinstance(runs := gate.runs, bool):
            return None
        return tuple(torch.where(runs, x, x.detach()) if getattr(x, "requires_grad", False) else x for x in args)

    def _leave(self, module: nn.Module, _args: Any, output: Any) -> Any:
        if not self._running or self._running[0] is not module:
            return None
        (_, gate, given, buffers), self._running = self._running, None

        def chosen(new: Tensor, old: Tensor) -> Tensor:
            return old if isinstance(gate.runs, bool) else torch.where(gate.runs, new, old)

        for buffer, old in zip(module.buffers(), buffers, strict=True):
            with _torch.version_kept(buffer):  # if this changes it, the layer's gradients are zero anyway
                buffer.copy_(chosen(buffer, old))
        if gate.handle is not None:
            places = (self._state.every_place[id(x)] for x in module.parameters())
            idle = frozenset(place for place in places if self._state.names[place] in gate.skip.idle)
            self._guards.found[gate.handle] = replace(self._guards.found[gate.handle], skip=(gate.skip.runs, idle))
        return chosen(output, given) if isinstance(output, Tensor) else (chosen(output[0], given), *output[1:])
