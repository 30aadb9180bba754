"""A group of operators as Inductor's code."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from autopar import _torch
from autopar.codegen.backend.stored import compile_once
from autopar.codegen.unhooked import Unhooked
from autopar.garbage import collecting_seldom, with_room_for_frames
from autopar.ir.graph import TensorType

log = logging.getLogger("autopar")


class Compiled(Unhooked):
    """A group of operators that Inductor compiles on first use, for the strides that its inputs turn out to have."""

    def __init__(self, module: fx.GraphModule, types: list[TensorType], allowance: int) -> None:
        """`allowance` is the most that a call can allocate without passing the cap."""
        super().__init__()
        self.module, self._types, self._allowance = module, types, allowance
        self._compiled: dict[Any, tuple[Callable[[list[Tensor]], Sequence[Tensor]], set[int]]] = {}
        self._ahead: dict[Any, Any] = {}

    def compile_ahead(self, device: torch.device) -> None:
        """Compile for the strides that the inputs were traced with, which nearly always are the real ones."""
        traced = [node.meta["val"] for node in self.module.graph.find_nodes(op="placeholder")]
        with _torch.clean_slate(), _torch.fake_mode():
            inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) for x in traced]
        self._ahead[tuple(x.stride() for x in traced)] = self._compile(inputs)

    def forward(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        key = tuple(map(Tensor.stride, inputs))
        if key in self._compiled:
            compiled, aliases = self._compiled[key]
            outputs = compiled(inputs)
        else:
            compiled = self._ahead.pop(key, None) or self._compile(inputs)
            storages = set(map(_weak_storage, inputs))
            if (excess := _torch.bytes_allocated_by(compiled) - self._allowance) > 0:
                log.warning(
                    "autopar: Inductor needs more memory than planned, and may pass the cap by %d bytes", excess
                )
            outputs = compiled(inputs)
            assert [TensorType.of(output) for output in outputs] == self._types, "Inductor changed a result's type"
            aliases = set(_aliases(outputs, storages))
            self._compiled[key] = _torch.after_first_call(compiled), aliases
        return [x.clone() if index in aliases else x for index, x in enumerate(outputs)] if aliases else outputs

    @with_room_for_frames
    @collecting_seldom()
    def _compile(self, inputs: Sequence[Tensor]) -> Any:
        return compile_once(self.module, inputs)


def unshared(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    aliases = set(_aliases(outputs, set(map(_weak_storage, inputs))))
    return [x.clone() if index in aliases else x for index, x in enumerate(outputs)]


def _weak_storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _aliases(outputs: Sequence[Tensor], taken: set[StorageWeakRef]) -> Iterator[int]:
    """The outputs that share memory with an input or an earlier output.

    Inductor drops copies, and may then return one buffer twice. Clipping would scale such a gradient twice.
    """
    for index, storage in enumerate(map(_weak_storage, outputs)):
        if storage in taken:
            yield index
        taken.add(storage)
