"""Torch's and NumPy's settings for the whole process. They lie in C++, behind functions."""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from autopar.frontend.watch import Slot

_FLAGS = {
    "are_deterministic_algorithms_enabled use_deterministic_algorithms is_deterministic_algorithms_warn_only_enabled"
    " get_deterministic_debug_mode set_deterministic_debug_mode": Slot(
        torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    ),
    "get_float32_matmul_precision set_float32_matmul_precision": Slot(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    ),
    "set_default_dtype": Slot(torch.get_default_dtype, torch.set_default_dtype),
    "get_num_threads set_num_threads": Slot(torch.get_num_threads, torch.set_num_threads),
    "is_anomaly_enabled": Slot(torch.is_anomaly_enabled),
}
"""By the functions that get or set each."""
_AUTOCAST = frozenset(("autocast", "get_autocast_dtype", "get_autocast_cpu_dtype", "get_autocast_gpu_dtype"))
_NUMPY = frozenset(("np", "numpy"))


def consulted(names: frozenset[str]) -> Iterator[tuple[str, Slot]]:
    """Those that such code may go by, and changes only within a `with`. Autocast has a dtype also while it is off."""
    for device in ("cpu", "cuda") if names & _AUTOCAST else ():
        read, write = (functools.partial(f, device) for f in (torch.get_autocast_dtype, torch.set_autocast_dtype))
        yield f"torch.get_autocast_dtype({device})", Slot(read, write)
    if names & _NUMPY:
        yield "numpy.geterr", Slot(lambda: "raise" in np.geterr().values(), lambda _: None)


def named(names: frozenset[str]) -> Iterator[tuple[str, Slot]]:
    """The settings that code with these names may get or set, each with a path for it."""
    for functions, slot in _FLAGS.items():
        if not names.isdisjoint(functions.split()):
            yield f"torch.{functions.split()[0]}", slot
