"""The autotuner: choosing between kernels that compute the same thing, by trying them on the GPU.

The first kernel is the reference, which the others must agree with. Verdicts are kept on disk. It chooses those of
attention and matmuls as they first run, Triton's or Inductor's code when a program is built, and CUDA graphs.
"""

import functools
import json
import logging
import math
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopar import _torch, cache

log = logging.getLogger("autopar")

Kernels = Mapping[str, Callable[..., Any]]
Trial = Callable[[], Sequence[Any]]
"""Makes the arguments to try them on."""

ROUNDS = 5
MOST_CALLS = 10
"""In a round."""
LONG = 0.05
"""Seconds. A round takes about so long, and a call that takes longer is timed only once."""
HOPELESS = 8
"""A kernel whose first call is this many times slower than another's is timed no further."""
HEAD_START = 3e-4
"""Seconds that the host gets to launch a call before the GPU's clock runs."""
_VERDICTS: dict[Hashable, str] = {}


class Clock(Enum):
    """What a race is timed by."""

    GPU = auto()
    """In a step the host runs ahead of the GPU, or a CUDA graph stands in for it. So a launch costs nothing."""
    WALL = auto()
    """For ways that differ in how much they ask of the host."""


def on_gpu(x: Tensor) -> bool:
    """Whether an operator on `x` has the GPU's ways to choose from."""
    return x.is_cuda


def fastest(key: Hashable, kernels: Kernels, trial: Trial) -> Callable[..., Any]:
    """The fastest of `kernels` that agrees with the first, on the arguments of `trial()`. Tried once for a key."""
    return kernels[name_of_fastest(key, kernels, trial)]


def name_of_fastest(key: Hashable, kernels: Kernels, trial: Trial, clock: Clock = Clock.GPU) -> str:
    """The name of `fastest`'s result."""
    return _choose(key, kernels, trial, clock)


def preferred(key: Hashable, kernels: Kernels, trial: Trial) -> Callable[..., Any]:
    """The last of `kernels` that runs and agrees with the first."""
    return kernels[_choose(key, kernels, trial, None)]


def ranking(key: Hashable, kernels: Kernels, trial: Trial, clock: Clock | None = Clock.GPU) -> list[str]:
    """The kernels that work on this rank's GPU, the best first. It is tried once for each key and kind of GPU."""
    with _torch.clean_slate():
        args = trial()
        device = _tensors(args)[0].device
        stored = (key, *kernels, _gpu_name(device), device.type == "cuda" and torch.backends.cudnn.version())
        names = cache.load("choices", stored, json.loads)
        if isinstance(names, list) and names and all(name in list(kernels) for name in names):
            return names
        try:
            names = _ranking(kernels, args, device, clock)
        except torch.OutOfMemoryError:  # which says nothing about the kernels
            return [next(iter(kernels))]
    cache.store("choices", stored, json.dumps(names))
    return names


def agree(ours: Any, theirs: Any, given: Sequence[Any] = (), again: Any = None) -> bool:
    """Whether two results are equal but for rounding in the narrowest dtype among them and the `given` arguments.

    Sums by atomics come in any order, so a gradient that is zero but for rounding differs from call to call. If
    `theirs` was computed `again`, ours may be a few times as far off as that.
    """
    results = zip(_tensors(ours), _tensors(theirs), _tensors(theirs if again is None else again), strict=True)
    dtypes = {x.dtype for x in (*_tensors(given), *_tensors(theirs)) if x.is_floating_point()}
    tolerance = max([2e-3 if uses_tf32() else 1e-4, *(2 * torch.finfo(dtype).eps for dtype in dtypes)])
    return all(_is_close(*each, tolerance) for each in results)


def uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def seconds(run: Callable[[], object], device: torch.device, calls: int, clock: Clock) -> float:
    """Of so many calls in a row."""
    if clock is Clock.GPU and device.type == "cuda":
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.device(device):
            _torch.keep_gpu_busy(calls * HEAD_START)
            first.record()
            for _ in range(calls):
                run()
            last.record()
        last.synchronize()
        return float(first.elapsed_time(last)) / 1000
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize()
    return time.perf_counter() - start


@functools.cache
def _gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"


def _choose(key: Hashable, kernels: Kernels, trial: Trial, clock: Clock | None) -> str:
    if len(kernels) == 1:
        return next(iter(kernels))
    if (both := (key, *kernels)) not in _VERDICTS:
        _VERDICTS[both] = _as_other_ranks(repr(both), ranking(key, kernels, trial, clock))
    return _VERDICTS[both]


def _ranking(kernels: Kernels, args: Sequence[Any], device: torch.device, clock: Clock | None) -> list[str]:
    """The kernels that agree with the first: the fastest first if there is a `clock`, and otherwise the last first."""
    working = {name: functools.partial(kernels[name], *args) for name in _agreeing(kernels, args)}
    if clock is None or len(working) == 1:
        return list(working)[::-1]
    once = {name: seconds(run, device, 1, clock) for name, run in working.items()}
    by_first_call = sorted(working, key=once.__getitem__)
    close = [name for name in by_first_call if once[name] <= HOPELESS * once[by_first_call[0]]]
    if len(close) == 1 or once[close[-1]] > LONG:
        return by_first_call
    calls = min(MOST_CALLS, math.ceil(LONG / once[close[-1]]))
    rounds = [{name: seconds(working[name], device, calls, clock) for name in close} for _ in range(ROUNDS)]
    close.sort(key=lambda name: statistics.median(taken[name] for taken in rounds))
    return close + by_first_call[len(close) :]


def _agreeing(kernels: Kernels, args: Sequence[Any]) -> Iterator[str]:
    """The first kernel, and the others that run and give its result."""
    first, *others = kernels
    wanted = kernels[first](*args)
    yield first
    for name in others:
        try:
            found = kernels[name](*args)
            is_right = agree(found, wanted, args) or agree(found, wanted, args, kernels[first](*args))
            del found
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the GPU or its libraries may lack it
            log.info("%s is not available: %s", name, error)
            continue
        if is_right:
            yield name
        else:
            log.warning("autopar: %s differs from %s, and is not used", name, first)


def _as_other_ranks(key: str, names: Sequence[str]) -> str:
    """The verdict of the first rank to decide, or replicas would round differently. No rank waits for another."""
    if not dist.is_initialized():
        return names[0]
    theirs = _torch.default_store().compare_set(f"autopar/choice/{key}", "", names[0]).decode()
    return theirs if theirs in names else names[0]


def _is_close(ours: Tensor, theirs: Tensor, again: Tensor, tolerance: float) -> bool:
    if ours.shape != theirs.shape or not theirs.is_floating_point():
        return torch.equal(ours, theirs)
    if not torch.equal(ours.isfinite(), theirs.isfinite()):
        return False
    return bool(_norm(ours - theirs) <= _norm(theirs) * tolerance + 4 * _norm(again - theirs))


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x.float().nan_to_num(0, 0, 0))  # type: ignore[no-any-return]


def _tensors(item: Any) -> list[Tensor]:
    return [x for x in (item if isinstance(item, list | tuple) else [item]) if isinstance(x, Tensor)]
