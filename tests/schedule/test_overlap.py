"""The order in which a step starts collectives, computes, and waits."""

from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.models import Stack
from tests.parity import SLOW_CHIPS, assert_same_step, pair

LETTERS = {"broadcast_": "g", "all_to_all_single": "r", "all_reduce_": "a", "wait_tensor": "w", "addmm": "m", "mm": "m"}


def events(strategy):
    hardware = replace(SLOW_CHIPS, link_bandwidth=1e6)
    compiled, plain = pair(Stack(depth=4), strategy=strategy, hardware=hardware)
    x, seen = torch.randn(512, 8), []
    assert_same_step(compiled, plain, x)

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(LETTERS.get(func.overloadpacket.__name__, ""))
            return func(*args, **kwargs or {})

    with Spy():
        loss = compiled(x).sum()
        seen.append(" ")
        loss.backward()
    return "".join(seen).split()


def test_a_blocks_weights_are_gathered_in_one_bucket_while_the_one_before_computes(two):
    forward, backward = two.run(events, "fsdp")[0]
    assert forward.count("ggmm") == 3  # one broadcast from each rank, and no wait until the block is done
    assert backward.count("r") == 4


def test_a_blocks_gradients_are_reduced_in_one_bucket_while_the_next_computes(two):
    _, backward = two.run(events, "ddp")[0]
    assert backward.count("a") == 4
    assert backward.count("amm") == 3
