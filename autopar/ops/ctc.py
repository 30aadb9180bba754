"""CTC loss as one operator with fixed shapes. Torch's own keeps a table whose size depends on the longest target."""

import torch
from torch import Tensor

aten = torch.ops.aten


@torch.library.custom_op("autopar::ctc", mutates_args=())
def _ctc(
    log_probs: Tensor, targets: Tensor, starts: Tensor, lengths: Tensor, sizes: Tensor, blank: int, zero_infinity: bool
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient. It has `lengths` frames, and `sizes` flat `targets` from `starts`."""
    frames, labels = lengths.tolist(), sizes.tolist()
    places = starts[:, None] + torch.arange(max(labels), device=starts.device)
    padded = targets[places.clamp(max=len(targets) - 1)].long()
    losses, table = aten._ctc_loss(log_probs, padded, frames, labels, blank, zero_infinity)
    ones = torch.ones_like(losses)
    gradient = aten._ctc_loss_backward(ones, log_probs, padded, frames, labels, losses, table, blank, zero_infinity)
    return losses.masked_fill(losses.isposinf() & zero_infinity, 0), gradient.contiguous()


_ctc.register_fake(lambda log_probs, *_: (log_probs.new_empty(log_probs.size(1)), log_probs.new_empty(log_probs.shape)))

ctc = torch.ops.autopar.ctc.default
