"""Measuring the hardware. Every rank takes part at once, as in a step, and all get the same result."""

import functools
import socket
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from autopar import _torch, cache, ops
from autopar.analysis.conversions import Move
from autopar.analysis.cost import KEY_BLOCK
from autopar.codegen.backend.cpu import matmuls
from autopar.codegen.transport import Collective, communicate
from autopar.distributed.world import World, join
from autopar.ir.hardware import Hardware, Link, as_configured, this_machine
from autopar.ir.mesh import stride_of

IN_A_ROW = 4
"""So many small collectives are timed together. The first alone would measure how unevenly the ranks start."""
BANDWIDTH_BOUND = 4
"""A large collective grows until it takes this many times as long as a small one."""
_COLLECTIVES = [move for move in Move if move.is_collective]


def profile(device_type: str, repeats: int = 60) -> Hardware:
    """Measure this job's devices and links.

    Each collective is timed on each group of ranks that an axis of a mesh could be.
    """
    world = join(None, device_type)
    ranks = world.size
    links: list[Link] = []
    for size, stride in ((a, b) for a in range(2, ranks + 1) for b in range(1, ranks) if ranks % (a * b) == 0):
        outer = [ranks // (size * stride)] if ranks > size * stride else []
        inner = [stride] if stride > 1 else []
        links += _links(join((*outer, size, *inner), device_type), len(outer), repeats)
    return _assembled(world, links, repeats)


def quick_profile(world: World) -> Hardware:
    """Measure the device and this mesh's axes, in a few repeats. It is kept on disk, so that plans repeat."""
    if world not in _MEASURED:
        estimate = this_machine(world.device)
        key = (as_configured(estimate), world.mesh, world.shares_memory, world.gather(socket.gethostname()))
        known = world.from_first(lambda: cache.load("hardware", key, Hardware.from_json))
        if known is None:
            axes = (axis for axis, size in enumerate(world.mesh) if size > 1)
            known = _assembled(world, [link for axis in axes for link in _links(world, axis, repeats=5)], repeats=5)
            world.from_first(lambda: cache.store("hardware", key, known.to_json()))
        _MEASURED[world] = known
    return _MEASURED[world]


_MEASURED: dict[World, Hardware] = {}


def _assembled(world: World, links: list[Link], repeats: int) -> Hardware:
    estimate, hosts = this_machine(world.device), world.gather(socket.gethostname())
    together = hosts.count(hosts[0])
    if hosts != [host for host in dict.fromkeys(hosts) for _ in range(together)]:
        together = 1  # the machines differ in their ranks, so no axis can be counted on to stay within one
    found = replace(
        estimate,
        **_rates(world, repeats),
        devices_per_node=together if together < len(hosts) else None,
        links=tuple(links),
        skew=_skew(world, repeats),
        overlap=_overlap(world, estimate.overlap),
    )
    # Groups that were not measured go by the largest that were.
    for link in sorted(
        (link for link in links if link.kind == Move.ALL_GATHER), key=lambda link: (-link.stride, link.size)
    ):
        hop = link.latency / (link.size - 1)
        if together % (link.size * link.stride) == 0:
            found = replace(found, link_bandwidth=link.bandwidth, link_latency=hop)
        else:
            pooled = max(1, min(link.size, together // link.stride))
            found = replace(found, network_bandwidth=link.bandwidth / pooled, network_latency=hop * pooled)
    return world.broadcast(found)


def affordable_side(seconds: Callable[[int], float]) -> int:
    """The side of the matrices to time a GPU on. A fast one needs large ones, on which a slow one would spend hours."""
    return next((side for side in (256, 512, 1024, 2048) if seconds(side) > 0.01), 4096)


def _rates(world: World, repeats: int) -> dict[str, Any]:
    is_gpu = world.device.type == "cuda"

    def rate(work: float, run: Callable[..., object], shape: tuple[int, ...], dtype: torch.dtype) -> float:
        x = torch.rand(shape, device=world.device, generator=torch.Generator(world.device)).to(dtype)
        y = x.clone()
        return work / _seconds(world, lambda: run(x, y), repeats)

    def matmul_seconds(side: int) -> float:
        return max(1 / rate(1, torch.mm, (side, side), dtype) for dtype in (torch.float32, torch.bfloat16))

    def layer_rate(mm: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> float:
        """The FLOP/s of a linear layer's three matmuls, less the time of packing, which the cost model adds."""
        rows = side if is_gpu else 256  # on a CPU: few rows, and a weight that is not in the cache

        def layer(weight: torch.Tensor, x: torch.Tensor) -> None:
            y = mm(x[:rows], weight.T)
            mm(y, weight), mm(y.T, x[:rows])

        seconds = 1 / rate(3, layer, (4 * side, side), torch.float32)
        packing = this_machine(world.device).packing * 4 * side * (4 * side + 5 * rows) / bandwidth
        return 8 * rows * side**2 / max(seconds - packing, seconds / 2)

    def attend(q: torch.Tensor, k: torch.Tensor) -> None:
        visibility = (None, None, None, True, 0.1)
        ops.attention_backward(q, q, k, k, *ops.attention(q, k, k, *visibility), *visibility)

    with _torch.clean_slate():
        side = affordable_side(matmul_seconds) if is_gpu else 1024
        tokens, count = (side, 2**25) if is_gpu else (KEY_BLOCK, 2**24)  # the last is beyond a cache
        bandwidth = rate(12 * count, torch.Tensor.add_, (count,), torch.float32)
        compiled = wide = layer_rate(torch.mm)
        if not is_gpu and matmuls.prefers_onednn():
            compiled = layer_rate(functools.partial(matmuls.matmul, bias=None, scratch=matmuls.MAX_SCRATCH))
        small = side if is_gpu else 256  # some CPUs only emulate 16 bits
        narrow = rate(2 * small**3, torch.mm, (small, small), torch.bfloat16)
        heads = (1, 16 if is_gpu else 4, tokens, 128 if is_gpu else 64)
        attention = rate(
            7 * heads[1] * tokens**2 * heads[3], attend, heads, torch.bfloat16 if is_gpu else torch.float32
        )
        return {
            "flops": narrow,
            "float32_flops": wide,
            "compiled_gain": compiled / wide,
            "attention_share": min(1.0, attention / (narrow if is_gpu else wide)),
            "memory_bandwidth": bandwidth,
            "kernel_latency": 1 / rate(100, lambda x, y: [x + y for _ in range(100)], (1,), torch.float32),
        }


def _skew(world: World, repeats: int) -> float:
    """How long ranks wait for the slowest.

    Equal work takes CPU ranks unequal times. This is for about as much as lies between a block's collectives.
    """
    if world.device.type != "cpu" or world.size == 1:
        return 0.0
    with _torch.clean_slate():
        x = torch.ones(768, 768, device="cpu")
        rounds = _times(world, lambda: x @ x, max(16, repeats))
    return statistics.fmean(sorted(max(times) - statistics.fmean(times) for times in rounds)[:-1])


def _overlap(world: World, least: float) -> float:
    """The share of a collective's time that compute can hide. On CPUs, that is the share in which it needs no core."""
    if any(world.shares_memory) and all(world.shares_memory):
        return 0.0
    if world.device.type != "cpu" or world.size == 1:
        return least
    axis = next(axis for axis, size in enumerate(world.mesh) if size > 1)
    with _torch.clean_slate():
        collective, idle = Collective(Move.ALL_REDUCE, axis, torch.zeros(2**20, device="cpu"), "sum"), []
        for _ in range(3):
            world.gather(None)
            start, used = time.perf_counter(), time.process_time()
            communicate([collective], world.place)
            idle.append(1 - (time.process_time() - used) / (time.perf_counter() - start))
    return max(least, round(min(world.gather(min(idle))), 2))


def _links(world: World, axis: int, repeats: int) -> Iterator[Link]:
    if world.device.type == "cpu":  # from then on malloc reuses smaller blocks, as it does in a training loop
        torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")
    size, sizes = world.mesh[axis], _large_sizes(world)
    for move in _COLLECTIVES:
        seconds = functools.partial(_collective_seconds, world, move, axis, repeats)
        latency, rate = latency_and_rate(seconds, size, sizes)
        sent = (size - 1) / size * (2 if move is Move.ALL_REDUCE else 1)
        yield Link(move.value, size, stride_of(world.mesh, axis), latency, rate * sent)


def latency_and_rate(seconds: Callable[[int, int], float], ranks: int, sizes: Sequence[int]) -> tuple[float, float]:
    """Of a collective that takes `seconds(share, calls)` for so many floats a rank, when called so often in a row.

    The rate is in bytes of the whole tensor a second. A ring's latency grows with its `ranks`, so on a large one the
    first of the `sizes`, in bytes, would measure little else. The later ones are tried until one does.
    """
    small = max(1, min(256, sizes[0] // (64 * ranks)))
    latency = seconds(small, IN_A_ROW)
    for size in sizes:
        large = max(2 * small, size // (4 * ranks))
        if (taken := seconds(large, 1)) >= BANDWIDTH_BOUND * latency:
            break
    return latency, 4 * ranks * (large - small) / max(taken - latency, taken / 16)  # below that, noise decides


def _large_sizes(world: World) -> list[int]:
    """The sizes to time collectives on: up to what the fullest GPU has room for, as one holds several copies."""
    if world.device.type == "cpu":
        return [2**23, 2**25]
    room = min(world.gather(torch.cuda.mem_get_info(world.device)[0]))
    return [2**26, *(size for size in (2**28, 2**30, 2**32) if 4 * size <= room)]


def _collective_seconds(world: World, move: Move, axis: int, repeats: int, share: int, calls: int) -> float:
    with _torch.clean_slate():
        shape = (share,) if move is Move.ALL_GATHER else (world.mesh[axis], share)
        collective = Collective(move, axis, torch.zeros(shape, device=world.device), "sum")
        return _seconds(world, functools.partial(_repeated, collective, world, calls), repeats) / calls


def _repeated(collective: Collective, world: World, calls: int) -> None:
    for _ in range(calls):
        communicate([collective], world.place)


def _seconds(world: World, run: Callable[[], object], repeats: int) -> float:
    """A step waits for its slowest rank and pays for stalls, so this is the mean of the slowest, less the worst run."""
    return statistics.fmean(sorted(map(max, _times(world, run, repeats)))[:-1])


def _times(world: World, run: Callable[[], object], repeats: int) -> list[list[float]]:
    """Each rank's seconds, for each run after the first."""
    synchronize, times = torch.get_device_module(world.device).synchronize, []
    for _ in range(repeats + 1):
        synchronize()
        world.gather(None)
        start = time.perf_counter_ns()
        run()
        synchronize()
        times.append(time.perf_counter_ns() - start)
    return [[x / 1e9 for x in each] for each in zip(*world.gather(times[1:]), strict=True)]
