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
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "GROUP_RANK": 0}
    names |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "OMP_NUM_THREADS": 1, "TORCHELASTIC_RUN_ID": 0}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in names.items()}):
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
