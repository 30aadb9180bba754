"""Work for a background thread, whose tensors are freed when the plan says so."""

import functools
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

T = TypeVar("T")


def started(thread: Executor, work: Callable[..., T], *args: Any) -> Callable[[], T]:
    """Start `work(*args)`. The result waits for it, and gives what it returned.

    An executor holds a job's arguments and result until its thread next runs, which on a busy machine is after the
    caller has gone on. So both pass through lists that are emptied.
    """
    job, results = [functools.partial(work, *args)], list[T]()
    future = thread.submit(lambda: results.append(job.pop()()))

    @functools.cache
    def wait() -> T:
        future.result()
        return results.pop()

    return wait
