"""Collectives through shared memory give what gloo's give, and are used only within a node."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from autopar.codegen.backend.cpu import immediate
from autopar.distributed.shared_memory import BUFFER, shared_group
from autopar.distributed.world import join
from tests.models import Stack
from tests.parity import assert_same_step, pair


def like_gloo():
    size, rank, group = dist.get_world_size(), dist.get_rank(), shared_group(dist.group.WORLD)
    torch.manual_seed(rank)
    for count in (0, 1, 7, BUFFER // 3 + 5):
        for dtype, op in ((torch.float64, "SUM"), (torch.bfloat16, "MAX"), (torch.int32, "MIN")):
            options, x = dist.AllreduceOptions(), (100 * torch.randn(count, 3)).to(dtype)
            options.reduceOp, wanted = getattr(dist.ReduceOp, op), x.clone()
            group.allreduce([x], options)
            dist.all_reduce(wanted, options.reduceOp)
            torch.testing.assert_close(x, wanted)
        options, x = dist.BroadcastOptions(), torch.rand(count) > 0.5
        options.rootRank, wanted = size - 1, x.clone()
        group.broadcast([x], options)
        dist.broadcast(wanted, size - 1)
        assert torch.equal(x, wanted)
        sent = [count * ((rank + 2 * other) % 3) for other in range(size)]
        received = [count * ((other + 2 * rank) % 3) for other in range(size)]
        x, (got, wanted) = torch.randn(sum(sent), 2), torch.empty(2, sum(received), 2)
        group.all_to_all_single(got, x, received, sent, None)
        dist.all_to_all_single(wanted, x, received, sent)
        assert torch.equal(got, wanted)
    return join(None, "cpu").shares_memory


def test_it_gives_what_gloo_gives(three):
    assert three.run(like_gloo) == [(True,)] * 3


def called_directly():
    compiled, plain = pair(Stack(depth=2), strategy="fsdp")
    x = torch.randn(12, 8)
    with torch.inference_mode():  # what it keeps of the buffers must serve outside this mode too
        torch.testing.assert_close(compiled(x), plain(x))
    assert_same_step(compiled, plain, x)
    targets = {node.target for graph in compiled.graphs for node in graph.graph.nodes if node.op == "call_function"}
    assert not [target for target in targets if "c10d" in str(target)]
    return {target.__name__ for target in targets if target.__module__ == immediate.__name__}


def test_a_program_calls_it_without_the_dispatcher(three):
    assert all(names >= {"broadcast_", "all_to_all_single"} for names in three.run(called_directly))


def is_shared(name, values):
    with mock.patch.dict(os.environ, {name: values[dist.get_rank()]}):
        return shared_group(dist.group.WORLD) is not None


@pytest.mark.parametrize(
    ("name", "values", "wanted"),
    [("GROUP_RANK", "00", True), ("GROUP_RANK", "01", False), ("AUTOPAR_SHARED_MEMORY", "10", False)],
)
def test_it_is_only_for_ranks_of_one_node_that_all_want_it(two, name, values, wanted):
    assert two.run(is_shared, name, values) == [wanted] * 2


def left_alone():
    group = shared_group(dist.group.WORLD)
    if dist.get_rank():
        group.disconnect()
    else:
        with pytest.raises(dist.DistError, match="left a collective"):
            group.allreduce([torch.ones(8)], dist.AllreduceOptions())
    dist.barrier()


def test_a_rank_that_gives_up_wakes_the_other(two):
    two.run(left_alone)
