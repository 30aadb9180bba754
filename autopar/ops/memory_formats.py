"""How an image, or a convolution's weight, lies in memory."""

from collections.abc import Sequence


def may_have_channels_last(strides: Sequence[int]) -> bool:
    """Whether a convolution may take a tensor for one with its channels last. It errs on the side of yes."""
    return not (strides[-1] == 1 and strides[1] >= strides[2])
