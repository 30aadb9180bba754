"""Pipelines under NCCL's rules, on CPU ranks: messages have no tags, and any of them may be waited for at once.

A kernel that loads waits for the whole device, and so for each send and receive that has been started. Here every
message blocks its rank until the peer has come to it, which is the worst that such waits can do.
"""

import contextlib
import datetime
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from autopar._torch.groups import group_of_own
from autopar.distributed import channels
from tests.models import Lambda, Stack
from tests.parity import assert_same_step, pair
from tests.runtime.test_pipelines import skipping

PATIENCE = datetime.timedelta(seconds=30)


@contextlib.contextmanager
def as_under_nccl():
    """Yields the groups that carry messages."""
    used = set()

    def blocking(start):
        def run(x, **where):
            used.add(where["group"])
            start(x, **where).wait(PATIENCE)
            return mock.Mock()

        return run

    with (
        mock.patch.object(channels, "_has_nccl", lambda *_: True),
        mock.patch.multiple(dist, isend=blocking(dist.isend), irecv=blocking(dist.irecv)),
    ):
        yield used


def crossing(m, x):
    """Each end of the model reads a weight of the other, so the stages' first messages go both ways."""
    return skipping(m, x + m.blocks[-1].up.weight[0])


def trains(mesh, schedule, microbatches, is_inside):
    ending = (lambda y: y.square().mean()) if is_inside else (lambda y: y)
    model = Lambda(lambda m, x: ending(crossing(m, x)), blocks=Stack(depth=2 * mesh[0]).blocks).double()
    x = torch.randn(8, 8, dtype=torch.float64)
    with as_under_nccl() as used:
        compiled, plain = pair(model, mesh, stages=mesh[0], microbatches=microbatches, schedule=schedule)
        assert_same_step(compiled, plain, x)
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), plain(x))
    assert len(used) > 1 and {group.size() for group in used} == {2}


@pytest.mark.parametrize(
    "case", [("1f1b", 1, True), ("1f1b", 4, False), ("interleaved", 4, True), ("zero-bubble", 4, True)], ids=str
)
def test_three_stages_end_though_every_message_blocks(three, case):
    three.run(trains, (3,), *case)


def test_each_line_of_sharded_stages_has_its_own_groups(four):
    four.run(trains, (2, 2), "1f1b", 2, True)


def makes_pairs():
    """Rank 1 is in two groups, and the others in one, so their counts of groups part ways."""
    rank, everyone, bound = dist.get_rank(), dist.group.WORLD, []
    helper = dist.distributed_c10d._new_process_group_helper

    def watched(*args, **kwargs):
        bound.append((everyone.bound_device_id, kwargs["device_id"]))
        return helper(*args, **kwargs)

    everyone.bound_device_id, total = torch.device("cuda", 0), torch.tensor([rank])
    try:
        with mock.patch.object(dist.distributed_c10d, "_new_process_group_helper", watched):
            for ranks in ([0, 1], [1, 2]):
                if rank in ranks:
                    dist.all_reduce(total, group=group_of_own(ranks, f"test {ranks}", None, PATIENCE))
        assert everyone.bound_device_id == torch.device("cuda", 0)
    finally:
        everyone.bound_device_id = None
    dist.all_reduce(total, group=dist.new_group())
    return bound, total.item()


def test_a_pairs_group_takes_no_split_and_no_other_rank(three):
    """Torch splits the default group's communicator, on all ranks, if that is bound to a card."""
    unbound = [(None, None)]
    assert three.run(makes_pairs) == [(unbound, 7), (2 * unbound, 7), (unbound, 7)]
