"""The store in which the ranks that a launcher has started first meet."""

import datetime
import os
import time

import torch.distributed as dist

from autopar.errors import AutoparError, UsageError

_POLL = 0.01


def missing_variables() -> list[str]:
    """Those that `meet` needs, and no launcher has set."""
    return [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]


def meet(timeout: datetime.timedelta) -> tuple[dist.Store, int, int]:
    """An empty store that all ranks share, this rank, and their number.

    torchrun keeps its store when it restarts the ranks, with the addresses of those that have ended. Each node counts
    its own restarts, so the ranks have to agree on a new prefix.
    """
    if missing := missing_variables():
        raise UsageError(
            f"WORLD_SIZE is {os.environ.get('WORLD_SIZE')}, but {missing[0]} is not set. Launch with `autopar run`,"
            " torchrun or srun, or call `init_process_group` first."
        )
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    rounds = dist.PrefixStore("autopar/rounds", store)
    number = _take_part(rounds) if rank else _open_round(rounds, size, timeout)
    return dist.PrefixStore(f"autopar/round {number}", store), rank, size


def _take_part(store: dist.Store) -> int:
    """Draw a ticket that no earlier process has had, and return the round's number that rank 0 files under it."""
    number = int(store.get(f"answer {store.add('tickets', 1)}"))
    store.add(f"arrived {number}", 1)
    return number


def _open_round(store: dist.Store, size: int, timeout: datetime.timedelta) -> int:
    """Answer tickets until all ranks have arrived. Those of processes that have ended do no harm."""
    number, deadline = store.add("number", 1), time.monotonic() + timeout.total_seconds()
    answered = store.add("answered", 0)
    while (arrived := 1 + store.add(f"arrived {number}", 0)) < size:
        if time.monotonic() > deadline:
            raise AutoparError(f"only {arrived} of {size} ranks have started within {timeout.total_seconds():g} s")
        for ticket in range(answered + 1, store.add("tickets", 0) + 1):
            store.set(f"answer {ticket}", str(number))
            answered = store.add("answered", 1)
        time.sleep(_POLL)
    return number
