"""Trying a call of a Triton kernel against Inductor's code for the same work."""

import functools
import importlib.metadata
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

import autopar_kernels as kernels
from autopar import _torch
from autopar.codegen.backend.compiled import Compiled
from autopar.codegen.fakes import fakes, for_device
from autopar.codegen.peephole.nodes import tensors
from autopar.frontend.functionalize import functionalize
from autopar.ir.graph import TensorType
from autopar.ops import autotune

log = logging.getLogger("autopar")


def describe(call: fx.Node) -> str:
    """The call as text, which is equal for calls that share a verdict."""
    args = fx.node.map_arg(call.args, lambda node: f"{TensorType.of(node.meta['val'])}{node.meta['val'].stride()}")
    return f"{call.target}{args}"


def reference(call: fx.Node, device: torch.device) -> fx.GraphModule:
    """The call's work in plain operators. It takes the call's `all_input_nodes`, and returns a list."""
    operands = [node.meta["val"] for node in call.all_input_nodes]

    def laid_out_alike(x: Tensor, *args: Any) -> Any:
        """Later views count on a rotation lying in memory as its input does, and matmuls on aligned rows."""
        result = kernels.REFERENCES[call.target](x, *args)
        if call.target is kernels.logits_gradient:
            return kernels.aligned(result)
        return torch.empty_like(x, dtype=result.dtype).copy_(result) if call.target is kernels.rotary else result

    with _torch.clean_slate():
        module = _torch.trace(
            _bound(call, laid_out_alike),
            fakes([(x.shape, x.stride(), x.dtype) for x in operands], operands[0].fake_mode),
        )
        module = functionalize(module)
    for_device(module.graph, device)
    module.recompile()
    return module


def is_better(call: fx.Node, device: torch.device) -> bool:
    """Whether the kernel agrees with Inductor on random inputs of the call's shapes, and is faster."""

    @functools.cache
    def inductors() -> Compiled:
        return Compiled(reference(call, device), list(map(TensorType.of, tensors(call))), 2**62)

    def trial() -> list[Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        return [_sample(node.meta["val"], generator) for node in call.all_input_nodes]

    ways = {"Inductor's code": lambda *inputs: inductors()(list(inputs)), str(call.target): _bound(call, call.target)}
    triton = [package.version for package in importlib.metadata.distributions(name="triton")]
    working = autotune.ranking((describe(call), *triton), ways, trial)
    if str(call.target) not in working:  # Triton may be missing, or the GPU short of registers
        log.warning("autopar: %s failed its trial, and Inductor's code is used instead", describe(call))
    return working[0] == str(call.target)


def _bound(call: fx.Node, function: Any) -> Callable[..., list[Tensor]]:
    def run(*inputs: Tensor) -> list[Tensor]:
        found = dict(zip(call.all_input_nodes, inputs, strict=True))
        results = function(*fx.node.map_arg(call.args, found.__getitem__))
        return [results] if isinstance(results, Tensor) else list(results)

    return run


def _sample(like: Tensor, generator: torch.Generator) -> Tensor:
    count = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    flat = torch.empty(count, dtype=like.dtype, device=generator.device)
    flat = flat.normal_(generator=generator) if like.is_floating_point() else flat.random_(8, generator=generator)
    return flat.as_strided(like.shape, like.stride())
