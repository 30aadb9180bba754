"""Code is traced on fake CPU tensors, whatever the device. These are the ways into that, and out of it."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from autopar import _torch
from autopar.ir.layout import Shape

Spec = tuple[Shape, tuple[int, ...] | None, torch.dtype]
"""A shape, strides unless it is contiguous, and a dtype."""


def fakes(specs: Sequence[Spec], mode: _torch.FakeTensorMode) -> list[Tensor]:
    with _torch.clean_slate(), mode:
        return [
            torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            if strides
            else torch.empty(shape, dtype=dtype, device="cpu")
            for shape, strides, dtype in specs
        ]


def for_device(graph: fx.Graph, device: torch.device) -> fx.Graph:
    """Make code that was traced on the CPU create its tensors on `device`. It changes the graph in place."""
    for node in graph.nodes:
        if node.kwargs.get("device") is not None:
            node.update_kwarg("device", device)
    return graph
