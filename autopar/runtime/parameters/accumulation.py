"""`accumulate=n`: gradients that only need an all-reduce stay partial sums until the n-th backward pass.

Whatever reads one earlier finishes its sum first, and so sees the right values.
"""

from collections.abc import Mapping

from torch import Tensor

from autopar import _torch
from autopar.distributed.world import World
from autopar.ir.decisions import Compression
from autopar.runtime.parameters.powersgd import Feedback
from autopar.runtime.parameters.shards import Form, Share, finish_sums
from autopar.runtime.parameters.tensors import Sharded
from autopar.runtime.tangents import TangentCheck


class Accumulation:
    def __init__(self, passes: int) -> None:
        self._passes, self._done = passes, 0
        self.feedback, self.tangents = Feedback(), TangentCheck()

    def begin(self, deferred: Mapping[Tensor, Form], world: World, compression: Compression | None) -> None:
        """At the start of a backward pass that gives these parameters gradients of these forms."""
        if not _waiting(deferred):
            self._done = 0
        for parameter, form in deferred.items():
            if isinstance(parameter.grad, Sharded):
                parameter.grad.share.move(form)
        if not (world.control_group and world.control_group.mirror):  # absent ranks count their passes otherwise
            _torch.after_backward(lambda: self._end(deferred, world, compression))

    def _end(self, deferred: Mapping[Tensor, Form], world: World, compression: Compression | None) -> None:
        self._done += 1
        if self._done >= self._passes:
            self._done = 0
            with world.guarding(), _torch.clean_slate():
                if compression and compression.kind == "powersgd":
                    self.feedback.reduce(_waiting(deferred), compression, world)
                finish_sums(list(_waiting(deferred).values()), compression)


def _waiting(parameters: Mapping[Tensor, Form]) -> dict[int, Share]:
    """By position."""
    gradients = enumerate(parameter.grad for parameter in parameters)
    return {index: x.share for index, x in gradients if isinstance(x, Sharded) and x.share.form.is_partial}
