"""The hash that random numbers come from."""

from torch import Tensor

LOW_BITS = 2**32 - 1


def mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit numbers. The multipliers are from the Hash Prospector's search, and cannot overflow."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & LOW_BITS
    x = ((x ^ (x >> 15)) * 0x735A2D97) & LOW_BITS
    return x ^ (x >> 15)
