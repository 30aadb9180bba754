"""Each Triton kernel against its reference, on odd sizes and strides."""

from unittest import mock

import pytest
import torch

import autopar_kernels as kernels
from autopar.ops.scans import ssd
from tests.codegen import test_rounding
from tests.kernels.cases import ATTENTIONS, attend, check, choose, decode, multiply, route
from tests.ops.test_scans import assert_matches
from tests.scans import OPERANDS

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


@DTYPES
def test_the_operators(dtype):
    assert check(dtype, "cuda") == set(map(str, kernels.REFERENCES))


@DTYPES
def test_chosen_experts(dtype):
    torch.testing.assert_close(*choose(dtype, "cuda"))


@DTYPES
def test_a_few_rows_times_several_weights(dtype):
    torch.testing.assert_close(*multiply(dtype, "cuda"))


@DTYPES
def test_routing(dtype):
    torch.testing.assert_close(*route(dtype, "cuda"))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)], ids=str)
def test_decoding(dtype, tolerance):
    torch.testing.assert_close(*decode(dtype, "cuda"), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("width", "features"), [(20, 33), (32, 64), (16, 128), (64, 128)])
def test_the_scan(width, features):
    tensors = OPERANDS["ssd"](length=131, heads=4, width=width, features=features, dtype=torch.bfloat16, rate=0.05)
    with mock.patch("autopar.ops.scans.operators.Recurrence.way", return_value=ssd.TRITON):
        assert_matches("ssd", [x.cuda() for x in tensors], 1e-2)


@pytest.mark.parametrize("kind", ATTENTIONS)
def test_attention(kind):
    attend(torch.bfloat16, 64, kind, 600, 700, "cuda")


@pytest.mark.parametrize(
    ("dtype", "width", "kind"),
    [
        (torch.float32, 24, "window"),
        (torch.float32, 128, "dropout"),
        (torch.float16, 80, "documents"),
        (torch.bfloat16, 128, "bias"),
        (torch.bfloat16, 256, "padded"),
        (torch.bfloat16, 256, "bias"),
    ],
    ids=str,
)
def test_attention_at_other_widths(dtype, width, kind):
    attend(dtype, width, kind, 333, 333, "cuda")


@pytest.mark.parametrize("case", test_rounding.CASES)
def test_inductor_rounds_where_that_shows(case):
    case("cuda")
