"""The worker processes of data loaders."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.data._utils import worker


def before_each_worker(prepare: Callable[[], None]) -> None:
    """From now on, each new worker calls this module-level function first, however it is started."""
    worker._worker_loop = functools.partial(_run_worker, prepare)  # type: ignore[assignment]


_LOOP = worker._worker_loop


def _run_worker(prepare: Callable[[], None], *args: Any, **kwargs: Any) -> None:
    prepare()
    _LOOP(*args, **kwargs)
