"""A script may leave a call's inputs on the host. In plain PyTorch, each goes to the GPU where it meets that."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autopar import _torch
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.frontend.patched import past_patches
from autopar.ir.graph import leaves


def call_mixed(func: Any, args: Any, kwargs: Any) -> Any:
    """Call a torch function. If it refuses operands on both the host and a GPU, it gets copies on the GPU."""
    try:
        return func(*args, **kwargs)
    except RuntimeError:
        operands = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        on_host, gpu = [x for x in operands if x.is_cpu], next((x.device for x in operands if x.is_cuda), None)
        if gpu is None or not on_host:
            raise
    is_grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):  # so that the copies have versions
        copies = {id(x): x.to(gpu) for x in on_host}
    versions = {key: _torch.version(x) for key, x in copies.items()}
    args, kwargs = map_tensors((args, kwargs), lambda x: copies.get(id(x), x))
    result = func(*args, **kwargs)
    for x in on_host:
        if _torch.version(copy := copies[id(x)]) != versions[id(x)]:
            x.copy_(copy)
            result = x if result is copy else result
    return result


class Mixing(TorchFunctionMode):
    @past_patches
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_mixed(func, args, kwargs or {})
