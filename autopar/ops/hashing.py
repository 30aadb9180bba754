"""The hash that random numbers come from."""

import torch
from torch import Tensor

LOW_BITS = 2**32 - 1


def mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit numbers. The multipliers are from the Hash Prospector's search, and cannot overflow."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & LOW_BITS
    x = ((x ^ (x >> 15)) * 0x735A2D97) & LOW_BITS
    return x ^ (x >> 15)


def mix_32(x: Tensor) -> Tensor:
    """`mix` in place, on the same bits in int32, whose products wrap and whose shifts repeat the sign."""
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        x.bitwise_xor_((x >> shift).bitwise_and_(LOW_BITS >> shift)).mul_(multiplier)
    return x.bitwise_xor_((x >> 15).bitwise_and_(LOW_BITS >> 15))


def sample(seed: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """A float32 from [0, 1) for each pair of indices, which broadcast."""
    low, high = seed & LOW_BITS, (seed >> 32) & LOW_BITS
    row_key = mix(mix((row & LOW_BITS) ^ low) ^ (row >> 32) ^ high)
    column_key = mix((mix((column & LOW_BITS) ^ high) + low + (column >> 32)) & LOW_BITS)
    return (mix(row_key ^ column_key) >> 8).to(torch.float32) * 2**-24
