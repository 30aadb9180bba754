import pytest
import torch

from autopar.codegen.backend.cpu import matmuls

LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "gaps": lambda x: x.repeat(1, 2)[:, : x.size(1)],
}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("scratch", [0, 2**17, matmuls.MAX_SCRATCH])
@pytest.mark.parametrize("first", LAYOUTS)
@pytest.mark.parametrize("second", LAYOUTS)
def test_every_layout_and_block_size_gives_the_product(scratch, first, second):
    a, b, total = LAYOUTS[first](torch.randn(301, 130)), LAYOUTS[second](torch.randn(130, 67)), torch.randn(301, 67)
    product, close = (a.double() @ b.double()).float(), {"rtol": 0, "atol": 1e-4}
    for bias in (None, total[0], total[:, :1], total):
        torch.testing.assert_close(
            matmuls.matmul(a, b, bias, scratch), product if bias is None else product + bias, **close
        )
    wanted = total + product
    assert matmuls.add_matmul(a, b, total, scratch) is total
    torch.testing.assert_close(total, wanted, **close)
