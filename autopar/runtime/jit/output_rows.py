"""Under `batch="local"` a rank gets its part of each output's dim 0, so that must really be the batch."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from autopar.frontend.hints import CallHints
from autopar.ir.graph import Role, TensorType
from autopar.ir.sizes import is_symbolic
from autopar.runtime.jit.request import Request
from autopar.runtime.local_batch import LocalBatch

log = logging.getLogger("autopar")


def check_output_rows(request: Request, batch: LocalBatch) -> None:
    """If the number of rows is another of the call's sizes too, trace it with twice as many to tell them apart."""
    rows, pairs = sum(batch.counts), zip(request.example.tensors, batch.has_rows, strict=True)
    others = [*(x.shape for x in request.state.tensors), *(x.shape[1:] if has else x.shape for x, has in pairs)]
    if not (any(x.ndim for x in _outputs(request)) and any(rows in shape for shape in others)):
        return

    def doubled(tensors: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(tensors, batch.has_rows, strict=True)
        return [torch.cat([x.detach()] * 2).requires_grad_(x.requires_grad) if has else x for x, has in pairs]

    example, known = replace(request.example, tensors=doubled(request.example.tensors)), request.call_hints
    hints = CallHints(known.learned.copy(), arguments=doubled(known.arguments or request.example.tensors))
    try:
        outputs = _outputs(request.but(example=example, call_hints=hints))
    except Exception as error:  # the model may take only so many rows
        log.info("the outputs are taken to have the batch first, as twice the rows cannot be traced: %s", error)
        return
    batch.check(outputs, times=2)


def _outputs(request: Request) -> list[TensorType]:
    """Those that the script gets, unless their rows depend on values."""
    traced = request.trace()
    types = (node.type for node in traced.graph.nodes if node.role is Role.OUTPUT and node.port < traced.returned)
    return [x for x in types if not any(map(is_symbolic, x.shape[:1]))]
