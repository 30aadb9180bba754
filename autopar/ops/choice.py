"""Choosing between ways to compute the same thing, by trying them on the card. Verdicts are kept on disk."""

import functools
import json
import logging
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopar import _torch, cache

log = logging.getLogger("autopar")

Ways = Mapping[str, Callable[..., Any]]

ROUNDS, CALLS = 3, 3
LONG = 0.05
"""Seconds. A call that takes longer is timed only once."""
_VERDICTS: dict[Hashable, str] = {}


def on_card(x: Tensor) -> bool:
    return x.is_cuda


def fastest(key: Hashable, ways: Ways, trial: Callable[[], Sequence[Any]]) -> Callable[..., Any]:
    """The fastest of `ways` that agrees with the first, on the arguments that `trial` makes. Tried once for a key."""
    return ways[name_of_fastest(key, ways, trial)]


def name_of_fastest(key: Hashable, ways: Ways, trial: Callable[[], Sequence[Any]]) -> str:
    return _choose(key, ways, trial, times=True)


def preferred(key: Hashable, ways: Ways, trial: Callable[[], Sequence[Any]]) -> Callable[..., Any]:
    """The last of `ways` that runs and agrees with the first."""
    return ways[_choose(key, ways, trial, times=False)]


def agree(ours: Any, theirs: Any, given: Sequence[Any] = ()) -> bool:
    """Whether two results are equal but for rounding in the narrowest dtype among them and the `given` arguments."""
    pairs = list(zip(_tensors(ours), _tensors(theirs), strict=True))
    dtypes = {x.dtype for x in (*_tensors(given), *_tensors(theirs)) if x.is_floating_point()}
    tolerance = max([2e-3 if uses_tf32() else 1e-4, *(2 * torch.finfo(dtype).eps for dtype in dtypes)])
    return all(_is_close(a, b, tolerance) for a, b in pairs)


def uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def seconds(run: Callable[[], object], device: torch.device, calls: int) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize()
    return time.perf_counter() - start


@functools.cache
def card_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "no card"


def _choose(key: Hashable, ways: Ways, trial: Callable[[], Sequence[Any]], times: bool) -> str:
    if len(ways) == 1:
        return next(iter(ways))
    if (key := (key, *ways)) not in _VERDICTS:
        with _torch.clean_slate():
            args = trial()
            device = _tensors(args)[0].device
            stored = (key, card_name(device), device.type == "cuda" and torch.backends.cudnn.version())
            ranking = cache.load("choices", stored, json.loads)
            if not isinstance(ranking, list) or not ranking or not all(name in list(ways) for name in ranking):
                try:
                    ranking = _ranking(ways, args, device, times)
                except torch.OutOfMemoryError:  # which says nothing about the ways
                    ranking = [next(iter(ways))]
                else:
                    cache.store("choices", stored, json.dumps(ranking))
        _VERDICTS[key] = _as_other_ranks(repr(key), ranking)
    return _VERDICTS[key]


def _ranking(ways: Ways, args: Sequence[Any], device: torch.device, times: bool) -> list[str]:
    """The ways that work, the best first."""
    first, *others = ways
    wanted, working = ways[first](*args), [first]
    for name in others:
        try:
            is_right = agree(ways[name](*args), wanted, args)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the card or its libraries may lack it
            log.info("%s is not available: %s", name, error)
            continue
        working += [name] * is_right
        if not is_right:
            log.warning("autopar: %s differs from %s, and is not used", name, first)
    del wanted
    if not times or len(working) == 1:
        return working[::-1]
    once = {name: seconds(functools.partial(ways[name], *args), device, 1) for name in working}
    if max(once.values()) > LONG:
        return sorted(working, key=once.__getitem__)
    rounds = [
        {name: seconds(functools.partial(ways[name], *args), device, CALLS) for name in working} for _ in range(ROUNDS)
    ]
    return sorted(working, key=lambda name: statistics.median(taken[name] for taken in rounds))


def _as_other_ranks(key: str, ranking: Sequence[str]) -> str:
    """The first rank to decide does so for all, or replicas would round differently. No rank waits for another."""
    if not dist.is_initialized():
        return ranking[0]
    theirs = _torch.default_store().compare_set(f"autopar/choice/{key}", "", ranking[0]).decode()
    return theirs if theirs in ranking else ranking[0]


def _is_close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    if ours.shape != theirs.shape or not theirs.is_floating_point():
        return torch.equal(ours, theirs)
    if not torch.equal(ours.isfinite(), theirs.isfinite()):
        return False
    error, size = (torch.linalg.vector_norm(x.float().nan_to_num(0, 0, 0)) for x in (ours - theirs, theirs))
    return bool(error <= size * tolerance)


def _tensors(item: Any) -> list[Tensor]:
    return [x for x in (item if isinstance(item, list | tuple) else [item]) if isinstance(x, Tensor)]
