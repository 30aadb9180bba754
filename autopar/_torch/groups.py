"""Process groups and functional collectives."""

import contextlib
import datetime
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.distributed.algorithms.join import Join, JoinHook

collectives = torch.ops._c10d_functional


def arrived(x: torch.Tensor) -> torch.Tensor:
    """The result of a collective, once it has finished."""
    return collectives.wait_tensor(x)  # type: ignore[no-any-return]


def backend_name(group: torch.distributed.ProcessGroup, device_type: str) -> str:
    """Of the library that carries this kind of tensor in the group, such as "gloo" or "nccl"."""
    return str(group._get_backend(torch.device(device_type)).name())


@functools.cache
def around_join(begin: Callable[[Sequence[JoinHook]], None], end: Callable[[Sequence[JoinHook]], None]) -> None:
    """Call these with its hooks as a `Join` that is enabled begins and ends. It tells the hooks of neither."""
    enter, leave = Join.__enter__, Join.__exit__

    def entering(join: Join) -> Any:
        begin(join._join_hooks if join._enable else ())
        return enter(join)

    def leaving(join: Join, *error: Any) -> Any:
        try:
            return leave(join, *error)
        finally:
            end(join._join_hooks)

    Join.__enter__, Join.__exit__ = entering, leaving  # type: ignore[method-assign, assignment]


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def group_named(name: str) -> torch.distributed.ProcessGroup:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def register_group(name: str, group: torch.distributed.ProcessGroup) -> None:
    """So that functional collectives find it."""
    torch._C._distributed_c10d._register_process_group(name, group)  # type: ignore[arg-type]


def register_as_made(group: torch.distributed.ProcessGroup, ranks: Sequence[int], backend: str) -> None:
    """So that `torch.distributed` takes a group of these of the job's ranks as one that it has made itself."""
    world: Any = torch.distributed.distributed_c10d._world
    world.pg_map[group] = backend, default_store()
    world.pg_names[group] = f"{backend}/{len(world.pg_names)}"
    world.pg_backend_config[group] = f"cpu:{backend}"
    world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}


def group_of_own(
    ranks: Sequence[int], name: str, backend: str | None, timeout: datetime.timedelta
) -> torch.distributed.ProcessGroup:
    """A new group, of which only these ranks need to know.

    Torch would name it by how many groups this rank has made, in which ranks may differ. And if the default group is
    bound to a GPU, it would split that one's communicator, for which all ranks of the job must come.
    """
    c10d: Any = torch.distributed.distributed_c10d
    everyone = c10d.group.WORLD
    before = c10d._process_group_name, everyone.bound_device_id
    c10d._process_group_name, everyone.bound_device_id = lambda *_, **__: name, None
    try:
        return c10d.new_group(list(ranks), timeout, backend, use_local_synchronization=True)  # type: ignore[no-any-return]
    finally:
        c10d._process_group_name, everyone.bound_device_id = before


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


def timeout_of(group: Any) -> datetime.timedelta:
    """A group that is written in Python has no backend, and keeps its own `timeout`."""
    devices = group._device_types
    return group._get_backend(devices[0]).options._timeout if devices else group.timeout  # type: ignore[no-any-return]


@contextlib.contextmanager
def timeouts_set(groups: Iterable[Any], timeout: datetime.timedelta) -> Iterator[None]:
    """For the collectives and messages that start meanwhile. The groups may be the script's, so they are restored."""
    before = {group: own for group in groups if (own := timeout_of(group)) != timeout}
    for group in before:
        group.set_timeout(timeout)
    try:
        yield
    finally:
        for group, own in before.items():
            group.set_timeout(own)


def counter_of(group: Any) -> Callable[[], int]:
    """Counts the collectives and messages that this rank has started in a group. Not all backends count them."""
    counters = []
    for device in group._device_types if group else ():
        with contextlib.suppress(RuntimeError):
            (counter := group._get_backend(device)._get_sequence_number_for_group)()
            counters.append(counter)
    return lambda: sum(counter() for counter in counters)


@contextlib.contextmanager
def before_using_a_group(check: Callable[..., None]) -> Iterator[None]:
    """Meanwhile each function of `torch.distributed` that takes a group runs `check`, two frames below its own."""
    c10d: Any = torch.distributed.distributed_c10d
    original = c10d._rank_not_in_group

    def checking(group: Any) -> Any:
        check(group)
        return original(group)

    c10d._rank_not_in_group = checking
    try:
        yield
    finally:
        c10d._rank_not_in_group = original
