"""The state of torch's profiler."""

import torch


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled
