"""torchao: its quantized weights in autopar's packed form, with the same codes and scales, and its optimizers."""

from typing import Any

import torch
from torch import Tensor

from autopar.errors import UsageError
from autopar.ops.packing import FORMATS, assemble, unpack

_FORMAT_OF = {"NF4Tensor": "nf4", "Int8Tensor": "int8", "Float8Tensor": "float8"}


def is_torchaos(x: Tensor) -> bool:
    return type(x).__module__.startswith("torchao.")


def steps_plain_tensors(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is one of torchao's Adams, which step each parameter by itself, under `torch.compile`.

    They cannot compile a step on sharded tensors, and would quantize their state in blocks that depend on the shards.
    """
    return type(optimizer).step.__module__ == "torchao.optim.adam"


def format_of(name: str, x: Any) -> tuple[str, int]:
    """The format and the block size that hold one of torchao's tensors exactly. Raises if there is none."""
    kind = type(x).__name__
    if kind in _FORMAT_OF and getattr(x, "act_quant_kwargs", None) is None:
        run = x.block_size if kind == "NF4Tensor" else x.block_size[-1]
        if x.ndim > 1 and x.size(-1) % run == 0 and (block := FORMATS[_FORMAT_OF[kind]].block_of(run)):
            return _FORMAT_OF[kind], block
    raise UsageError(
        f"{name} is a {kind} of torchao in a form that autopar does not know. It takes {', '.join(_FORMAT_OF)}, for"
        " weights only, with a scale for every 16 elements of a row or a multiple of that."
    )


def repacked(x: Any, format: str, block: int) -> Tensor:
    """One of torchao's tensors, packed in the form that `format_of` gave."""
    blocks = (*x.shape[:-1], x.size(-1) // block)
    if format == "nf4":
        codes, wanted = torch.stack([x.quantized_data >> 4, x.quantized_data & 15], -1), x.get_original_weight()
        scales = x.dequantize_scalers(x.quantized_scalers, x.quantization_factor, x.scaler_block_size)
        scales = scales.repeat_interleave(x.block_size // block)
    else:
        codes, scales, wanted = x.qdata.contiguous().view(torch.uint8), x.scale, x.dequantize()
        scales = scales.reshape([size // run for size, run in zip(x.shape, x.block_size, strict=True)])
        for dim, size in enumerate(blocks):
            scales = scales.repeat_interleave(size // scales.size(dim), dim)
    packed = assemble(codes.reshape(*blocks, block), scales.reshape(*blocks, 1), format)
    if not torch.allclose(unpack(packed, format, x.dtype), wanted, rtol=4 * torch.finfo(x.dtype).eps, atol=0):
        raise UsageError(f"a {type(x).__name__} of torchao has an offset or a layout that autopar does not know")
    return packed
