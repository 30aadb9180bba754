"""`accumulate=n`: gradients that only need an all-reduce stay partial sums until the n-th backward pass.

Whatever reads one earlier finishes its sum first, and so sees the right values.
"""

from collections.abc import Mapping

from torch import Tensor

from autopar import _torch
from autopar.runtime.parameters.shards import Form, Share, finish_sums
from autopar.runtime.parameters.tensors import Sharded
from autopar.runtime.world import World


class Accumulation:
    def __init__(self, passes: int) -> None:
        self._passes, self._done = passes, 0

    def begin(self, deferred: Mapping[Tensor, Form], world: World) -> None:
        """At the start of a backward pass that gives these parameters gradients of these forms."""
        if not _waiting(deferred):
            self._done = 0
        for parameter, form in deferred.items():
            if isinstance(parameter.grad, Sharded):
                parameter.grad.share.move(form)
        if not (world.meeting and world.meeting.mirror):  # absent ranks count their passes otherwise
            _torch.after_backward(lambda: self._end(deferred, world))

    def _end(self, deferred: Mapping[Tensor, Form], world: World) -> None:
        self._done += 1
        if self._done >= self._passes:
            self._done = 0
            with world.guarding():
                finish_sums(_waiting(deferred))


def _waiting(parameters: Mapping[Tensor, Form]) -> list[Share]:
    return [p.grad.share for p in parameters if isinstance(p.grad, Sharded) and p.grad.share.form.is_partial]
