"""Writes that autograd does not count, as through `.data` or NumPy, between a call and its backward pass.

Plain PyTorch's backward then reads the new values of what it has saved, beside activations from the old ones. A program
*follows* that if it reads the tensor where it lies, and recomputes nothing. Otherwise its backward pass raises.
The same goes for any write to a tensor that only a hook or a custom `backward` reads, as autograd checks none of those.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar._torch.subclasses import is_memory_shared
from autopar.codegen.program import Program
from autopar.errors import UsageError
from autopar.passes.traced import Traced
from autopar.runtime.arriving import Arriving
from autopar.runtime.parameters.fingerprints import differs, fingerprint
from autopar.runtime.parameters.overwrites import Rereads

Verdicts = deque[tuple[list[str], Arriving]]
"""Of one model's earlier passes on a GPU, on their way to the host: names, and whether each has changed."""


class _Noted(NamedTuple):
    """A tensor whose `.data` cannot be watched, with its fingerprint at the end of a call."""

    name: str
    tensor: Tensor
    fingerprint: Tensor
    version: int | None
    """If set, a write that autograd counts is left to that."""


class UnseenWrites:
    """Looks for them after one call. A GPU's verdict is read at a later backward pass, so the host never waits."""

    def __init__(self, verdicts: Verdicts) -> None:
        self._verdicts, self._noted = verdicts, list[_Noted]()
        self._weights: Rereads | None = None

    def watch(
        self,
        traced: Traced,
        program: Program,
        given: Sequence[Tensor],
        fed: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        """At the end of the call. By port, the script has `given` the tensors, and the program was `fed` its parts."""
        capture, decisions, rereads = traced.capture, program.schedule.decisions, set(program.rereads)
        is_direct = not (decisions.recompute or decisions.replays or decisions.pipeline)
        followed, others = list[Tensor](), list[Tensor]()
        for port, (place, x) in enumerate(zip(traced.used, given, strict=True)):
            is_saved, is_written = place in capture.saved, port in program.updates
            is_followed = is_direct and is_saved and port in rereads and not is_written
            if not isinstance(x, nn.Parameter):
                is_alike = is_followed and port not in traced.copied and fed[port] is x and x.is_contiguous()
                if place in capture.read_late and not (is_alike or is_written):
                    self._noted.append(_Noted(capture.names[place], x, fingerprint(x), None))
                elif is_saved and not (is_alike or is_written) and x.device == fed[port].device:
                    self._note(capture.names[place], x)
            elif is_saved and is_written:  # the next call writes to it too
                self._noted.append(_Noted(capture.names[place], x, fingerprint(x), None))
            elif is_followed and not decisions.held:
                followed.append(x)
            elif is_saved or (port in rereads and not is_written):
                others.append(x)
                if type(x) is nn.Parameter and is_memory_shared(x):  # the script may hold its `.data` already
                    self._noted.append(_Noted(capture.names[place], x, fingerprint(x), _torch.version(x)))
        for port in capture.saved_outputs:
            self._note(f"output {port}", outputs[port])
        self._weights = Rereads(followed, others)

    def check(self, is_last: bool) -> None:
        """At the start of a backward pass."""
        weights, noted = self._weights, [x for x in self._noted if x.version in (None, _torch.version(x.tensor))]
        if is_last:
            self._weights, self._noted = None, []
        if weights:
            weights.check()
        if noted:
            flags = [differs(x.tensor, x.fingerprint) for x in noted]
            device = next((flag.device for flag in flags if flag.is_cuda), None)
            names, verdict = [x.name for x in noted], torch.stack([x.to(device, non_blocking=True) for x in flags])
            self._verdicts.append((names, Arriving(verdict)))
        while self._verdicts and self._verdicts[0][1].has_arrived:
            _refuse(*self._verdicts.popleft())

    def _note(self, name: str, x: Tensor) -> None:
        if type(x) is Tensor and not x.is_inference():
            self._noted.append(_Noted(name, x.detach(), fingerprint(x), _torch.version(x)))


def _refuse(names: Sequence[str], verdict: Arriving) -> None:
    for name, has_changed in zip(names, verdict.wait().tolist(), strict=True):
        if has_changed:
            raise UsageError(
                f"{name} has changed between a call and its backward pass, perhaps through `.data` or NumPy. The"
                " gradients would differ from plain PyTorch's. Change it after that pass, or change a clone."
            )
