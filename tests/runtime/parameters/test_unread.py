"""A weight that is still in its file gives a script the plain tensor's results, and any part of it can be read."""

import copy
import io
import itertools
import os

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import autopar
from autopar.runtime.parameters.unread import Unread
from autopar.runtime.parameters.weights import Weights


@pytest.fixture(params=["model.safetensors", "pytorch_model.bin"])
def pair(request, tmp_path):
    plain = {"a": torch.randn(4, 6), "b": torch.randn(4, 6), "scalar": torch.tensor(3)}
    (save_file if request.param.endswith("tensors") else torch.save)(plain, tmp_path / request.param)
    return plain, {key: Unread.of(reader) for key, reader in Weights(tmp_path).stored.items()}


STAYING = [
    lambda a, b, scalar: scalar.float(),
    lambda a, b, scalar: a.T.contiguous(),
    lambda a, b, scalar: a.bfloat16().float(),
    lambda a, b, scalar: torch.cat([torch.stack([a, b]), torch.stack([b, a.half()])], 1).mT,
    lambda a, b, scalar: torch.stack([a, b], -1),
    lambda a, b, scalar: a.chunk(2, 1)[1][1:],
    lambda a, b, scalar: a.view(2, 2, 6).transpose(0, 1).reshape(4, 6),
    lambda a, b, scalar: a.flatten()[4:9],
    lambda a, b, scalar: a[::2, 1].expand(3, 2),
]


@pytest.mark.parametrize("inference", [False, True])
def test_views_casts_and_joins_read_nothing_and_then_any_part(pair, inference):
    for function in STAYING:
        with torch.inference_mode(inference):
            wanted, found = (function(**tensors) for tensors in pair)
        spans = ([slice(0, n), slice(1, n), slice(n - 1, n), slice(n, n)] for n in wanted.shape)
        for part in itertools.product(*spans):
            torch.testing.assert_close(found.reader.new(part, "cpu"), wanted[part], rtol=0, atol=0)
        assert found.tolist() == wanted.tolist()
    assert all(x.reader for x in pair[1].values())


def test_a_script_may_read_write_copy_and_save_it(pair):
    def script(a, b, scalar):
        a, other = nn.Parameter(a), nn.Parameter(torch.zeros(4, 6))
        row, twin = a.data[1], copy.deepcopy(a)
        (a @ b.T).sum().backward()
        a.data[1:3] *= scalar
        seen = row.clone()
        a.data = torch.cat([a.data, torch.ones(1, 6)]).double()
        other.data = b
        b.add_(1)
        torch.save(twin, file := io.BytesIO())
        return seen, a + 0, a.grad, other + 0, torch.load(io.BytesIO(file.getvalue())), b.numpy()

    torch.testing.assert_close(*(script(**tensors) for tensors in pair), rtol=0, atol=0)


def test_a_file_that_changed_is_not_read(pair, tmp_path):
    os.utime(next(tmp_path.iterdir()), (0, 0))
    with pytest.raises(autopar.UsageError, match="changed or removed before its weights were read"):
        pair[1]["a"].sum()


class Unsafe:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_in_a_file_runs(tmp_path):
    torch.save({"weight": torch.ones(2, 2), "bias": Unsafe(str(tmp_path / "made"))}, tmp_path / "pytorch_model.bin")
    with pytest.raises(autopar.UsageError, match="cannot read the weights"):
        autopar.compile(nn.Linear(2, 2, device="meta"), weights=tmp_path)
    assert not (tmp_path / "made").exists()
