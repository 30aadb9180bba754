"""Process groups and functional collectives."""

import contextlib
import datetime
from typing import Any

import torch

collectives = torch.ops._c10d_functional


def arrived(x: torch.Tensor) -> torch.Tensor:
    """The result of a collective, once it has finished."""
    return collectives.wait_tensor(x)  # type: ignore[no-any-return]


def backend_name(group: torch.distributed.ProcessGroup, device_type: str) -> str:
    """Of the library that carries this kind of tensor in the group, such as "gloo" or "nccl"."""
    return str(group._get_backend(torch.device(device_type)).name())


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def group_named(name: str) -> torch.distributed.ProcessGroup:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def register_group(name: str, group: torch.distributed.ProcessGroup) -> None:
    """So that functional collectives find it."""
    torch._C._distributed_c10d._register_process_group(name, group)  # type: ignore[arg-type]


def finished_work(result: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)


def disconnect(group: torch.distributed.ProcessGroup) -> None:
    """Close a group's gloo connections, which it does when a receive times out. NCCL's cannot be closed from here."""
    with contextlib.suppress(RuntimeError):
        backend: Any = group._get_backend(torch.device("cpu"))
        never = backend.recv([torch.zeros(1, device="cpu")], (group.rank() + 1) % group.size(), 2**20)
        never.wait(datetime.timedelta(milliseconds=1))


def timeout_of(group: torch.distributed.ProcessGroup) -> datetime.timedelta:
    return group._get_backend(group._device_types[0]).options._timeout  # type: ignore[no-any-return]
