"""Each Triton kernel against its reference, on odd sizes and strides."""

import pytest
import torch

import autopar_kernels as kernels
from tests.kernels.cases import ATTENTIONS, attend, check, choose, decode, multiply, route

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
