"""One rank's share of the machine that it runs on."""

import os

ADAM_RATE = 15e9
"""Bytes/s at which one thread passes over memory in fused Adam."""
_MOST_THREADS = 8
"""By then the memory is the limit."""


def local_ranks() -> int:
    """The number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def local_rank() -> int:
    """This rank's number among them."""
    return int(os.environ.get("LOCAL_RANK", 0)) % local_ranks()


def host_threads() -> int:
    """The number of CPU threads that step one GPU's offloaded state, whatever torchrun has set OMP_NUM_THREADS to."""
    return max(1, min(_MOST_THREADS, len(os.sched_getaffinity(0)) // local_ranks()))
