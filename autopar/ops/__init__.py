"""autopar's own operators, in `torch.ops.autopar`.

They stand in for what PyTorch would lower differently on each device, so that one graph serves all of them.
"""

from autopar.ops.attention import attention, attention_backward
from autopar.ops.markers import tangent, uniform

__all__ = ["attention", "attention_backward", "tangent", "uniform"]
