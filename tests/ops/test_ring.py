"""The ring's operators, against attention over the whole sequence."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from autopar import _torch
from autopar.ops import tiles
from autopar.ops.prepared import Prepared
from autopar.ops.ring import Ring, blocks, ring_attention, ring_attention_backward
from autopar.ops.sdpa import token_major
from tests.cards import as_on_a_gpu

KINDS = ("none", "documents", "window", "padded on the left")


def marks_of(kind, length):
    """Of the queries and of the keys, for two rows."""
    positions = torch.arange(length)[None]
    if kind == "none":
        return None, None
    if kind == "window":
        return -positions[..., None], -positions[..., None] - 3
    if kind == "documents":
        documents = torch.cat([positions // 5, (positions > 0).long()])
        return (torch.stack([documents, -documents], -1),) * 2
    is_padding = positions < torch.tensor([[0], [length // 2]])
    return torch.zeros(2, length, 1, dtype=torch.int64), is_padding.long()[..., None]


def reference(q, k, v, grad, query_marks, key_marks, causal):
    """The output and the gradients, by autograd in float64. A query that sees no key gives zeros."""
    q, k, v = leaves = [x.detach().double().requires_grad_() for x in (q, k, v)]
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    visible = torch.ones(q.size(2), q.size(2), dtype=torch.bool).tril(0 if causal else q.size(2))
    if query_marks is not None:
        visible = visible & (query_marks[:, None, :, None] >= key_marks[:, None, None]).all(-1)
    weights = (0.3 * q @ k.mT).exp() * visible
    out = weights / weights.sum(-1, keepdim=True).clamp(min=1e-100) @ v
    return out.detach(), *torch.autograd.grad(out, leaves, grad.double())


def share(x, ring, dim=2):
    return x.unflatten(dim, (-1, ring.ranks, ring.run)).select(dim + 1, ring.rank).flatten(dim, dim + 1)


def agrees(kind, causal, tokens, run, dtype=torch.float64, width=4):
    """Each rank has so many `tokens`. Some queries are zero and some values too, so a block's results can all be 0."""
    ring = Ring(run, dist.group.WORLD.group_name, dist.get_world_size(), dist.get_rank())
    length = tokens * ring.ranks
    q, grad, k, v = (token_major(torch.randn(2, heads, length, width).to(dtype)) for heads in (4, 4, 2, 2))
    q[:, :, :6], v[:, :, 0] = 0, 0
    query_marks, key_marks = marks_of(kind, length)
    wanted = [share(x, ring) for x in reference(q, k, v, grad, query_marks, key_marks, causal)]
    q, grad, k, v = (share(x, ring) for x in (q, grad, k, v))
    rest = (query_marks if query_marks is None else share(query_marks, ring, 1), key_marks, causal, 0.3, *ring)
    with Prepared().shared():
        out, lse = ring_attention(q, k, v, *rest)
        found = [out, *ring_attention_backward(grad, q, k, v, out, lse, *rest)]
    assert all(x.dtype == dtype and x.transpose(1, 2).is_contiguous() for x in found)
    tolerance = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 5e-2}[dtype]
    torch.testing.assert_close([x.double() for x in found], wanted, rtol=tolerance, atol=tolerance)


def always_agrees():
    for kind, causal, (tokens, run) in itertools.product(KINDS, (True, False), [(7, 1), (9, 3), (5, 5), (1, 1)]):
        agrees(kind, causal, tokens, run)
    agrees("documents", True, 11, 1, torch.bfloat16)


@pytest.mark.parametrize("ranks", ["two", "three", "four"])
def test_any_marks_and_any_runs(ranks, request):
    request.getfixturevalue(ranks).run(always_agrees)


@contextlib.contextmanager
def as_under_nccl():
    """A message blocks its rank, as a kernel that loads makes it do, and yet is NaN until it has been waited for.

    Yields what each message is like.
    """
    send, wait, messages, pending = _torch.collectives.all_to_all_single, _torch.arrived, [], {}

    def start(x, *where):
        assert x.is_contiguous()
        messages.append((x.dtype, tuple(x.shape)))
        value = wait(send(x, *where))
        result = torch.full_like(value, torch.nan)
        pending[result.data_ptr()] = result, value, x, x.clone()
        return result

    def arrived(x):
        if x.data_ptr() in pending:
            result, value, sent, before = pending.pop(x.data_ptr())
            assert torch.equal(sent, before)
            result.copy_(value)
        return x

    with mock.patch.multiple(_torch, collectives=mock.Mock(all_to_all_single=start), arrived=arrived):
        yield messages
    assert not pending


def messages_of_a_step():
    with as_under_nccl() as messages:
        agrees("documents", True, 5, 5, torch.float32)  # the first rank needs no other's keys
        agrees("window", True, 7, 1, torch.float32)
    return messages


def test_all_ranks_start_the_same_messages_and_wait_before_they_read(three):
    first, *others = three.run(messages_of_a_step)
    assert len(first) == 2 * (2 + 2 + 3) and others == [first, first]


def through_the_tiles():
    with as_on_a_gpu(), as_under_nccl(), mock.patch.object(tiles, "backward", wraps=tiles.backward) as kernel:
        agrees("documents", True, 13, 1, torch.float32, width=16)
    return kernel.call_count


def test_on_pretend_cards(two_interpreters):
    assert two_interpreters(through_the_tiles) >= 2


@pytest.mark.parametrize("documents", [[4096], [3000, 96, 1000], [500, 500, 3096]], ids=str)
def test_tokens_that_are_dealt_out_give_each_step_even_work(documents):
    ranks, document = 4, torch.arange(len(documents)).repeat_interleave(torch.tensor(documents))

    def pairs(rank, source, run):
        here, there = (Ring(run, "", ranks, index) for index in (rank, source))
        queries, keys = (share(document, ring, 0) for ring in (here, there))
        found = blocks(here, source, len(queries), True)
        visible = ((queries[rows, None] == keys[seen], causal) for rows, seen, causal in found)
        return sum(int((x.tril() if causal else x).sum()) for x, causal in visible)

    def busiest_over_mean(run):
        steps = [[pairs(rank, (rank - step) % ranks, run) for rank in range(ranks)] for step in range(ranks)]
        assert sum(map(sum, steps)) == sum(n * (n + 1) // 2 for n in documents)
        return ranks * sum(map(max, steps)) / sum(map(sum, steps))

    assert busiest_over_mean(1) < 1.01 and busiest_over_mean(1024) > 1.4
