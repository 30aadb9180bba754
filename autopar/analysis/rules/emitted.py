"""Operators that only emitted code calls. They need no rule, but take part in fusion or need scratch memory."""

import torch

import autopar_kernels as kernels
from autopar import _torch, ops
from autopar.analysis.rules import scratch
from autopar.analysis.rules.rule import Fusion
from autopar.analysis.rules.table import describe
from autopar.ops.linears import linears

aten, c10d = torch.ops.aten, _torch.collectives

describe(aten.scalar_tensor.default, aten.zeros.default, aten.zeros_like.default, fusion=Fusion.POINTWISE)
describe(aten.stack.default, aten.sum.default, fusion=Fusion.REDUCTION)
describe(aten.addmm_.default, aten.linear.default, ops.live_outer_, scratch=scratch.matmul)
describe(linears, scratch=scratch.linears)
describe(kernels.norm_backward, scratch=scratch.norm_kernel_backward)
describe(c10d.all_gather_into_tensor.default, c10d.reduce_scatter_tensor.default, scratch=scratch.gloo_copy)
describe(c10d.all_reduce_.default, scratch=scratch.gloo_ring)
