"""What stands in for operators on one row gives their results."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from autopar import _torch
from autopar.codegen.peephole.vectors import ONE_ROW
from autopar.ops import attention
from autopar.ops.packing import pack, packed_mm

aten = torch.ops.aten


def few_queries():
    """The first row sees some keys, and the second none."""
    k, v = torch.randn(2, 2, 2, 16, 8)
    marks = torch.tensor([9, 4, -1, -1]).view(2, 2, 1), torch.arange(16).view(1, 16, 1)
    return torch.randn(2, 6, 2, 8), k, v, *marks, None, False, 0.3


CASES = {
    aten.mm.default: lambda: (torch.randn(1, 256), torch.randn(512, 256).T),
    aten.addmm.default: lambda: (torch.randn(512), torch.randn(1, 256), torch.randn(512, 256).T),
    packed_mm: lambda: (torch.randn(2, 128), pack(torch.randn(8, 128), "int8", 64), "int8"),
    attention: few_queries,
}


@pytest.mark.parametrize("op", ONE_ROW, ids=str)
def test_it_agrees_with_the_operator(op):
    torch.manual_seed(0)
    arguments = CASES[op]()
    torch.testing.assert_close(ONE_ROW[op](*arguments), op(*arguments), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("block", [16, 64])
def test_nf4_codes_are_read_by_the_word(block):
    arguments = torch.randn(2, 128), pack(torch.randn(8, 128), "nf4", block), "nf4"
    torch.testing.assert_close(ONE_ROW[packed_mm](*arguments), packed_mm(*arguments), atol=1e-4, rtol=1e-4)


def test_codes_that_spell_a_nan_or_a_denormal_pass_through_inductor():
    x, weight = torch.randn(1, 128), pack(torch.randn(8, 128), "int8", 64)
    weight[..., :12] = torch.tensor([0x7F800001, -1, 1], dtype=torch.int32).view(torch.uint8)
    module = make_fx(lambda x, weight: [ONE_ROW[packed_mm](x, weight, "int8")])(x, weight)
    (result,) = _torch.compile_boxed(module, [x, weight])([x, weight])
    torch.testing.assert_close(result, packed_mm(x, weight, "int8"), atol=1e-4, rtol=1e-4)
