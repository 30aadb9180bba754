"""autopar's own operators, in `torch.ops.autopar`.

They stand in for what PyTorch would lower differently on each device, so that one graph serves all of them.
"""

from autopar.ops.attention import attention, attention_backward, general_attention, general_attention_backward
from autopar.ops.ctc import ctc
from autopar.ops.experts.operators import routed_experts, routed_experts_backward
from autopar.ops.grouped import grouped_mm, grouped_outer
from autopar.ops.layers import (
    DEFINITIONS,
    gated,
    gated_backward,
    logits_gradient,
    rms_norm,
    rms_norm_backward,
    rotary,
    rotary_backward,
    sum_exp,
    top_logit,
    uniform_at,
)
from autopar.ops.live import blind_rows, live_first, live_mm, live_outer, live_outer_, seen_tokens
from autopar.ops.markers import DRAWS, own_uniform, tangent, uniform
from autopar.ops.mirrors import mirrored
from autopar.ops.selected import on_selected
