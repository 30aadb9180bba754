"""Under `batch="local"` a rank gets its part of each output's dim 0, so that must really be the batch."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from autopar.errors import UsageError
from autopar.frontend.hints import CallHints
from autopar.ir.graph import Role, TensorType
from autopar.ir.sizes import hint, is_symbolic
from autopar.runtime.jit.request import Request
from autopar.runtime.local_batch import OR_DDP, LocalBatch

log = logging.getLogger("autopar")


def check_output_rows(request: Request, batch: LocalBatch) -> None:
    """If the number of rows is also another size or a result's length, trace twice as many to tell them apart."""
    rows, pairs = sum(batch.counts), zip(request.example.tensors, batch.has_rows, strict=True)
    others = [*(x.shape for x in request.state.tensors), *(x.shape[1:] if has else x.shape for x, has in pairs)]
    holders, has_rows = _holders_of(rows, request), any(x.ndim for x in _outputs(request))
    numbers = _numbers_in(request) if has_rows else []
    if not (holders or numbers or (has_rows and any(rows in shape for shape in others))):
        return

    def doubled(tensors: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(tensors, batch.has_rows, strict=True)
        return [torch.cat([x.detach()] * 2).requires_grad_(x.requires_grad) if has else x for x, has in pairs]

    example, known = replace(request.example, tensors=doubled(request.example.tensors)), request.call_hints
    hints = CallHints(known.learned.copy(), arguments=doubled(known.arguments or request.example.tensors))
    try:
        outputs = _outputs(twice := request.but(example=example, call_hints=hints))
    except Exception as error:  # the model may take only so many rows
        log.info("the outputs are taken to have the batch first, as twice the rows cannot be traced: %s", error)
        return
    batch.check(outputs, times=2)
    if holders and (grown := holders - _holders_of(rows, twice)):
        raise UsageError(
            f"with batch='local', a rank gets its own rows only of tensors, but the model returns a {next(iter(grown))}"
            f" for all {rows} rows. Return a tensor with the batch first, and make that from it. {OR_DDP}"
        )
    if numbers and numbers != _numbers_in(twice):
        raise UsageError(
            "with batch='local', a rank gets its own rows of tensors, but beside them the model returns a number or a"
            f" shape that counts all {rows} rows. Take that from a returned tensor, or return the whole batch's count"
            f" as a scalar tensor. {OR_DDP}"
        )


def _holders_of(rows: int, request: Request) -> Counter[str]:
    """By class, the objects in the result that may have this many rows, and cannot be cut as a tensor is."""
    found = Counter[str]()
    for item, entries in _objects_in(request):
        if isinstance(item, list | tuple | dict):
            has_rows = len(entries) == rows and not any(isinstance(x, Tensor) and x.ndim for x in entries)
        else:
            has_rows = isinstance(item, Distribution) and item.batch_shape[:1] == (rows,)
        found[type(item).__name__] += has_rows
    return +found


def _numbers_in(request: Request) -> list[float]:
    """Those in the result that are known before the call, and so may come from sizes."""
    return [x for _, entries in _objects_in(request) for x in entries if type(x) in (int, float) and math.isfinite(x)]


def _objects_in(request: Request) -> Iterator[tuple[object, list[Any]]]:
    """Each in the result that is no tensor, with its entries or attributes."""
    traced = request.trace()
    types = {node.port: node.type for node in traced.graph.nodes if node.role is Role.OUTPUT}
    tensors = [torch.empty(list(map(hint, types[port].shape)), device="meta") for port in range(traced.returned)]
    pending, seen = [traced.capture.result.fill(tensors)], set(map(id, traced.capture.result.references))
    for item in pending:
        if id(item) not in seen and not isinstance(item, Tensor):
            seen.add(id(item))
            holder = item if isinstance(item, list | tuple | dict) else getattr(item, "__dict__", {})
            pending += (entries := list(holder.values() if isinstance(holder, dict) else holder))
            yield item, entries


def _outputs(request: Request) -> list[TensorType]:
    """Those that the script gets, unless their rows depend on values."""
    traced = request.trace()
    types = (node.type for node in traced.graph.nodes if node.role is Role.OUTPUT and node.port < traced.returned)
    return [x for x in types if not any(map(is_symbolic, x.shape[:1]))]
