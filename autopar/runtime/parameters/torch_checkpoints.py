"""The parts of `torch.distributed.checkpoint` that go past a tensor's own account of its blocks."""

import dataclasses
import functools
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.format_utils import BroadcastingTorchSaveReader
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter

from autopar._torch.saving import around_staging
from autopar._torch.subclasses import wrapper
from autopar.errors import UsageError


class Staged(Tensor):
    """A copy on the host of one rank's blocks of a tensor, which `async_save` writes on a thread or in a process."""

    items: list[Any]
    blocks: dict[torch.Size, Tensor]
    """By their offsets."""

    def __new__(cls, like: Tensor, items: list[Any], blocks: dict[torch.Size, Tensor]) -> "Staged":
        staged: Staged = wrapper(cls, like, torch.device("cpu"))
        staged.items, staged.blocks = items, blocks
        return staged

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise UsageError(f"a sharded tensor that is staged for a checkpoint can only be saved, and {op} reads it")

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return _restaged, (self.shape, self.dtype, self.items, self.blocks)

    def __create_write_items__(self, fqn: str, _object: Any) -> list[Any]:
        return [dataclasses.replace(x, index=type(x.index)(fqn, x.index.offset)) for x in self.items]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.blocks[index.offset]


def _restaged(shape: torch.Size, dtype: torch.dtype, items: list[Any], blocks: dict[torch.Size, Tensor]) -> Staged:
    return Staged(torch.empty(shape, dtype=dtype, device="meta"), items, blocks)


@functools.cache
def teach_distributed_checkpoint(kind: type[Any]) -> None:
    """Wrap those parts, for tensors of this `kind`."""
    write, read = HuggingFaceStorageWriter.write_data, BroadcastingTorchSaveReader.read_data

    def stage_blocks(x: Any) -> Any:
        """Torch would copy its storage."""
        if not isinstance(x, kind):
            return None
        if not hasattr(x, "__create_write_items__"):  # a view
            return x.detach().full_tensor().to("cpu", copy=True)
        items = x.__create_write_items__("", x)
        return Staged(x, items, {y.index.offset: x.__get_tensor_shard__(y.index).to("cpu", copy=True) for y in items})

    def write_in_turns(writer: Any, plan: Any, planner: Any) -> Any:
        """A safetensors file has one entry for a name, so each further block of a tensor goes to a further file."""
        seen, turns = Counter[str](), defaultdict[int, list[Any]](list)
        for item in plan.items:
            turns[seen[item.index.fqn]].append(item)
            seen[item.index.fqn] += 1
        if len(turns) <= 1:
            return write(writer, plan, planner)
        if "shard_index" not in plan.storage_data:
            raise UsageError("HuggingFaceStorageWriter needs save_distributed=True for sharded tensors")
        results, future = list[Any](), torch.futures.Future[Any]()
        for turn, items in turns.items():
            number = plan.storage_data["shard_index"] + turn * torch.distributed.get_world_size()
            part = dataclasses.replace(plan, items=items, storage_data=plan.storage_data | {"shard_index": number})
            results += write(writer, part, planner).wait()
        future.set_result(results)
        return future

    def read_plain(reader: Any, plan: Any, planner: Any) -> Any:
        """The first rank would broadcast a whole tensor, and the others wait for it with a sharded one."""
        if any(isinstance(x, kind) for x in planner.state_dict.values()):
            raise UsageError(
                "BroadcastingTorchSaveReader cannot fill sharded tensors. Use `set_model_state_dict` with"
                " `broadcast_from_rank0`, or `load_state_dict`."
            )
        return read(reader, plan, planner)

    around_staging(stage_blocks)
    HuggingFaceStorageWriter.write_data = write_in_turns  # type: ignore[method-assign, assignment]
    BroadcastingTorchSaveReader.read_data = read_plain  # type: ignore[method-assign, assignment]
