"""The control plane: its cost does not grow with the ranks, and what it reports does not depend on the tree's shape."""

import json
import math
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist

from autopar.distributed import control_group, whereabouts
from autopar.distributed.control_group import ControlGroup
from autopar.distributed.tree import ByRank, Tree, subtrees
from autopar.errors import AutoparError, UsageError


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def on_threads(size, work):
    """Calls `work(group, rank)` on as many threads as ranks, once they are connected. An error is a result."""
    store, ranks = dist.HashStore(), range(size)

    def run(group):
        group.sync("connecting", (), 60)
        try:
            return work(group, group.tree.rank)
        except AutoparError as error:
            return error

    with mock.patch.object(dist, "get_rank", side_effect=ranks):
        groups = [ControlGroup(ranks, store, 60, is_scripts=False) for _ in ranks]
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, groups))


@pytest.mark.parametrize("size", [1, 2, 3, 7, 100, 16384])
def test_the_tree_holds_each_rank_once_and_is_shallow(size):
    def depth(ranks):
        below = subtrees(ranks[0], size)
        assert len(below) <= 2 and [ranks[0], *(rank for each in below for rank in each)] == list(ranks)
        return 1 + max(map(depth, below), default=0)

    assert depth(range(size)) == math.floor(math.log2(size)) + 1


def test_runs_read_as_the_list_that_they_stand_for():
    found = ByRank([(2, 5), (1, 5), (1, 8), (2, 5)])
    assert list(found) == [found[rank] for rank in range(len(found))] == [5, 5, 5, 8, 5, 5]
    assert found.differs and found.distinct == {5, 8} and not found.map(lambda x: x % 3).differs


def test_while_ranks_agree_what_one_sends_does_not_grow_with_their_number():
    def cost(group, rank):
        before = group.tree.messages, group.tree.bytes
        rows = group.sync("calling", (7, 2**60 * (rank == 0)), 60)
        assert rows[0] == ("calling", (7, 2**60)) and rows[-1] == ("calling", (7, 0))
        return group.tree.messages - before[0], group.tree.bytes - before[1]

    few, many = (max(on_threads(size, cost)) for size in (8, 64))
    assert few == many and many[0] == 3


def test_the_largest_of_numbers_that_all_differ_takes_no_more_bytes_on_more_ranks():
    def cost(group, rank):
        before = group.tree.bytes
        assert group.largest([(rank + 3) % group.tree.size, -1 - rank]) == (group.tree.size - 1, -1)
        return group.tree.bytes - before

    assert max(on_threads(8, cost)) == max(on_threads(64, cost))


def test_a_large_item_of_one_rank_travels_once_along_each_connection():
    def sent(group, rank):
        runs = group.all_gather(None if rank else bytes(range(256)) * 2**14)
        assert runs == [(range(1), bytes(range(256)) * 2**14), (range(1, 11), None)]
        return group.tree.bytes

    assert sum(on_threads(11, sent)) < 10.01 * 2**22


def test_gathering_and_scattering_keep_the_ranks_order():
    def both(group, rank):
        found = group.gather(bytes([rank // 2]))
        return found, group.scatter([bytes([100 + other]) for other in range(len(found))])

    gathered, scattered = zip(*on_threads(13, both), strict=True)
    assert gathered == ([bytes([rank // 2]) for rank in range(13)], *[[]] * 12)
    assert scattered == tuple(bytes([100 + rank]) for rank in range(13))


def test_all_learn_which_rank_is_out_of_step_and_can_go_on():
    def work(group, rank):
        with pytest.raises(UsageError, match="and 3 more are calling.*; rank 13 is saving"):
            group.sync("saving" if rank == 13 else "calling", (), 60)
        return [row[1][0] for row in group.sync("counting", [rank], 60)]

    assert on_threads(20, work) == [list(range(20))] * 20


@pytest.mark.parametrize("missing", [0, 1, 29], ids=["the root", "an inner rank", "a leaf"])
def test_all_learn_which_rank_is_missing_and_few_look_it_up(missing):
    def work(group, rank):
        return rank == missing or group.sync("calling", (), 3)

    read_all = mock.patch.object(whereabouts.Board, "_read_all", autospec=True, side_effect=whereabouts.Board._read_all)
    with mock.patch.object(control_group, "NOTICE", 0.01), read_all as lookups:
        errors = on_threads(30, work)
    assert all(f"but rank {missing} did not come" in str(error) for error in errors if error is not True)
    assert errors.count(True) == 1 and lookups.call_count == whereabouts.READERS


def test_a_rank_that_ends_is_noticed_long_before_the_timeout():
    def work(group, rank):
        return group.tree.close() if rank == 4 else group.sync("calling", (), 1e9)

    errors = on_threads(6, work)
    assert all(isinstance(error, AutoparError) for rank, error in enumerate(errors) if rank != 4)


def test_a_caller_that_is_no_rank_is_turned_away():
    store, first, second = dist.HashStore(), Tree(0, 2), Tree(1, 2)
    listening = threading.Thread(target=first.connect, args=(store, 60))
    listening.start()
    host, port, _ = json.loads(store.get("1"))
    with socket.create_connection((host, port), 60) as stranger:
        stranger.sendall(b"x" * 32)
        assert stranger.recv(1) == b""
    second.connect(store, 60)
    listening.join()
    with ThreadPoolExecutor(2) as pool:
        assert (
            list(pool.map(lambda tree: list(tree.all_gather(tree.rank, lambda: 60)), (first, second))) == [[0, 1]] * 2
        )


def test_a_wrong_interface_is_explained(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        (store := dist.HashStore()).set("1", json.dumps([*deaf.getsockname(), ""]))
        with pytest.raises(AutoparError, match="cannot reach another at 127.0.0.1.*GLOO_SOCKET_IFNAME"):
            Tree(1, 2).connect(store, 60)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(AutoparError, match="no network interface 'absent0'"):
        Tree(0, 2).connect(store, 60)
