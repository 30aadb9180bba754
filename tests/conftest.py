import os

import pytest
import torch

import autopar
from tests.cards import interpreters
from tests.parity import rules_restored
from tests.ranks import Ranks, collect_seldom

os.environ.update(HF_HUB_OFFLINE="1", AUTOPAR_CACHE="")


def pytest_collection_finish():
    collect_seldom()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def _pool(size, backend="gloo"):
    """What the fork server has imported may have started CUDA, which a fork cannot use."""
    ranks = Ranks(size, "spawn" if backend == "nccl" else "forkserver", backend)
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def two():
    yield from _pool(2)


@pytest.fixture(scope="session")
def three():
    yield from _pool(3)


@pytest.fixture(scope="session")
def four():
    yield from _pool(4)


@pytest.fixture(scope="session")
def two_gpus():
    yield from _pool(2, "nccl")


@pytest.fixture(scope="session")
def four_gpus():
    yield from _pool(4, "nccl")


@pytest.fixture
def replace_rule():
    with rules_restored():
        yield lambda op, maker: autopar.register_rule(op)(maker)


@pytest.fixture(scope="session")
def interpreter():
    yield from interpreters(1)


@pytest.fixture(scope="session")
def two_interpreters():
    yield from interpreters(2)
