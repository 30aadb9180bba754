"""What the tests of the training frameworks share."""

import os
from unittest import mock

import torch
import torch.distributed as dist

from tests.parity import SLOW_CHIPS, whole
from tests.ranks import Ranks

OPTIONS = {"strategy": "fsdp", "backend": "eager", "hardware": SLOW_CHIPS}


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def launched(function, *args):
    """With the environment that torchrun would have set."""
    rank, size = dist.get_rank(), dist.get_world_size()
    names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT OMP_NUM_THREADS TORCHELASTIC_RUN_ID GROUP_RANK"
    with mock.patch.dict(
        os.environ, zip(names.split(), map(str, (rank, rank, size, size, "127.0.0.1", 1, 1, 0, 0)), strict=True)
    ):
        torch.manual_seed(0)
        return function(*args)


def fresh_ranks():
    """Accelerate's state lasts as long as its process, so the tests cannot use the shared ranks."""
    ranks = Ranks(2)
    yield lambda *args: ranks.run(launched, *args)[0]
    ranks.close()


def weights(model):
    return {name: whole(tensor).tolist() for name, tensor in model.state_dict().items()}


def assert_same_weights(ours, theirs, start=None):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5)
    assert start is None or ours != start
