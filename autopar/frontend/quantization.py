"""Which of a model's parameters are quantized, and how."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from autopar.integrations import torchao
from autopar.ir.layout import Shape
from autopar.ops.packing import FORMATS, pack, unpack

_NOT_MATMULS = (nn.Embedding, nn.EmbeddingBag, nn.Conv1d, nn.ConvTranspose1d, nn.LayerNorm, nn.RMSNorm)


@dataclass(frozen=True)
class Codec:
    """How one weight is packed."""

    format: str
    block: int
    dtype: torch.dtype
    """Of the weight that it stands for."""

    def packed(self, shape: Shape) -> tuple[Shape, torch.dtype]:
        return FORMATS[self.format].packed_shape(shape, self.block), torch.uint8

    def encode(self, x: Tensor) -> Tensor:
        if torchao.is_torchaos(x):
            return torchao.repacked(x, self.format, self.block)
        return pack(x.detach(), self.format, self.block)  # type: ignore[no-any-return]

    def decode(self, x: Tensor) -> Tensor:
        return unpack(x, self.format, self.dtype)  # type: ignore[no-any-return]


def codecs_of(model: nn.Module, format: str | None) -> dict[str, Codec]:
    """By name: the parameters that are quantized already, and with a `format`, the other frozen matmul weights."""
    others = {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if isinstance(module, _NOT_MATMULS)
        or not (name.endswith("weight") or (parameter.ndim == 3 and "bias" not in name))
    }
    found = {}
    for name, x in model.named_parameters():
        is_wanted = format and not x.requires_grad and x.is_floating_point() and x.ndim in (2, 3) and x not in others
        if own := getattr(x, "codec", None):
            found[name] = own
        elif torchao.is_torchaos(x):
            found[name] = Codec(*torchao.format_of(name, x), x.dtype)
        elif format and is_wanted and min(x.shape) > 1 and (block := FORMATS[format].block_of(x.size(-1))):
            found[name] = Codec(format, block, x.dtype)
    return found
