"""Under DDP a parameter's `.grad` stays one tensor, which the script may hold. So an average goes where it lay."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from autopar._torch.subclasses import is_memory_shared
from autopar.ir.layout import replicated
from autopar.runtime.parameters.shards import Identity, Share
from autopar.runtime.parameters.tensors import Sharded, Spread


class Homes:
    """The memory of one model's gradients while they are a rank's own. Parameters go by their index."""

    def __init__(self, parameters: Sequence[Sharded]) -> None:
        self._parameters = parameters
        self.reused: dict[int, Tensor] = {}
        """Plain gradients that are to be the memory of the average's share."""
        self.lasting: dict[int, Tensor] = {}
        """Those that cannot be, as under sharded state, and that the script holds. They stay plain."""
        self._lenders: dict[int, Share] = {}
        """Earlier averages, made whole, whose memory is now a plain gradient."""

    def can_be_a_share(self, index: int, gradient: Tensor) -> bool:
        share = self._parameters[index].share
        is_dense = gradient.layout == torch.strided and gradient.is_contiguous()
        return is_dense and share.form.is_whole and share.tier is None

    def is_held(self, index: int) -> bool:
        """Whether anything but the parameter has its plain gradient's memory."""
        parameter = self._parameters[index]
        if parameter.grad is None or parameter.grad.layout != torch.strided:
            return False
        original, parameter.grad = weakref.ref(parameter.grad), parameter.grad.detach()
        if (held := original()) is not None:
            parameter.grad = held
        return held is not None or is_memory_shared(parameter.grad)

    def lend(self, index: int, average: Spread, is_together: bool) -> None:
        """Make an average this rank's own gradient. If all ranks do so together, the script's aliases follow."""
        share = average.share
        share.is_interim = False
        if share.form.is_whole or is_together:
            with share.form.world.guarding():
                share.move(share.form.laid_out(replicated(share.form.world.mesh)))
            share.put(None, is_offloaded=False)
            if isinstance(average, Sharded):
                self._lenders[index] = share
        self._parameters[index].grad = average.full_tensor()

    def end_pass(self) -> dict[int, Tensor]:
        """Returns the lasting ones."""
        lasting, self.lasting = self.lasting, {}
        return lasting

    def begin_pass(self) -> None:
        """Forget the gradients that the script has dropped or replaced."""
        self.reused, self.lasting = {}, {}
        self._lenders = {i: x for i, x in self._lenders.items() if self._has_memory_of(i, x)}

    def vacate(self, index: int) -> Sharded | None:
        """Before a plain gradient that the script may know is taken. Returns its lender, now zeros to add up in."""
        parameter, lender = self._parameters[index], self._lenders.pop(index, None)
        assert parameter.grad is not None
        if self.can_be_a_share(index, parameter.grad):
            self.reused[index] = parameter.grad
            return None
        if lender := lender if lender and self._has_memory_of(index, lender) else None:
            own = parameter.share
            lender.held, lender.form = lender.local.new_zeros(own.held.shape), own.form
            lender.identity = Identity(0, 0)
            lender.put(own.tier, own.is_offloaded)
        if self.is_held(index):
            self.lasting[index] = parameter.grad
        return Sharded(lender) if lender else None

    def _has_memory_of(self, index: int, lender: Share) -> bool:
        gradient = self._parameters[index].grad
        return type(gradient) is Tensor and not gradient.is_sparse and gradient.data_ptr() == lender.local.data_ptr()
