"""What the control plane costs a rank, measured on local ranks and derived for a cluster.

    python benchmarks/control.py [--ranks 2 4 8 16] [--derived 16384]

Messages, bytes and sockets are counted in training steps of a small model, on the rank that has the most. A sync
is timed on its own. With more ranks than cores, that is mostly the time that ranks wait for a core.
"""

import argparse
import datetime
import multiprocessing
import os
import statistics
import tempfile
import time

import psutil
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar.distributed.control_group import ControlGroup
from autopar.distributed.tree import subtrees
from autopar.distributed.world import join

STEPS, SYNCS = 5, 200


def sockets_of_a_meeting(store: dist.Store) -> int:
    """As the system counts them, so that none is overlooked."""
    before = len(psutil.Process().net_connections())
    group = ControlGroup(range(dist.get_world_size()), dist.PrefixStore("probe", store), 600)
    group.sync("connecting", (), 600)
    count = len(psutil.Process().net_connections()) - before
    group.sync("leaving", (), 600)
    return count


def measure(rank: int, size: int) -> tuple[float, ...]:
    torch.set_num_threads(1)
    store = dist.FileStore(os.environ["STORE"], size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=datetime.timedelta(minutes=10))
    sockets = sockets_of_a_meeting(store)
    torch.manual_seed(0)
    layers, x = nn.Sequential(nn.Linear(16, 16), nn.Dropout()), torch.randn(16 * size, 16)
    model = autopar.compile(layers, (size,), strategy="fsdp", backend="eager", hardware="h100")
    optimizer, world = torch.optim.SGD(model.parameters(), 0.1), join((size,), "cpu")
    assert world.control_group is not None
    tree = world.control_group.tree
    for step in range(2 + STEPS):
        if step == 2:
            before = world.control_group.count, tree.messages, tree.bytes
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    after, times = (world.control_group.count, tree.messages, tree.bytes), []
    for _ in range(SYNCS):
        start = time.perf_counter()
        world.sync("timing", 1, 2, 3)
        times.append(time.perf_counter() - start)
    dist.barrier()
    dist.destroy_process_group()
    return sockets, *((end - start) / STEPS for start, end in zip(before, after, strict=True)), statistics.median(times)


def hops(size: int) -> int:
    """Up the tree and down again, from its deepest rank."""
    rank, depth = 0, 0
    while below := subtrees(rank, size):
        rank, depth = below[0][0], depth + 1
    return 2 * depth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--derived", type=int, default=16384)
    args = parser.parse_args()
    print("| ranks | sockets | syncs a step | messages a step | bytes a step | hops a sync | ms a sync |")
    print("|---|---|---|---|---|---|---|")
    for size in args.ranks:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(STORE=f"{folder}/store", GLOO_SOCKET_IFNAME="lo", AUTOPAR_CACHE="")
            with multiprocessing.get_context("fork").Pool(size, maxtasksperchild=1) as pool:
                results = pool.starmap(measure, [(rank, size) for rank in range(size)], chunksize=1)
        *counts, seconds = map(max, zip(*results, strict=True))
        print(f"| {size} | {' | '.join(f'{x:.0f}' for x in counts)} | {hops(size)} | {1e3 * seconds:.2f} |", flush=True)
    print(f"On {args.derived} ranks, a sync takes {hops(args.derived)} hops.")


if __name__ == "__main__":
    main()
