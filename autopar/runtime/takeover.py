"""Taking a model's parameters over before there is a plan: loading, quantizing and, if need be, offloading them."""

import math
from collections.abc import Mapping
from itertools import chain

from torch import nn

from autopar.compiler.driver import Compiler
from autopar.frontend.python_state.state import State
from autopar.frontend.quantization import Codec, codecs_of
from autopar.ir.hardware import this_machine
from autopar.runtime import malloc
from autopar.runtime.offload.host import HostMemory
from autopar.runtime.offload.tier import Tier
from autopar.runtime.parameters.loading import has_unread, materialize
from autopar.runtime.parameters.store import ParameterStore
from autopar.runtime.parameters.weights import Weights
from autopar.runtime.runner import Runner


def take_over(model: nn.Module, compiler: Compiler, files: Weights | None, shares_buffers: bool) -> Runner:
    """The runner that owns the model's parameters from now on. One on `meta` gets its values from `files`, or anew."""
    world, options = compiler.world, compiler.settings.options
    if options.memory and world.device.type == "cpu":
        malloc.return_freed_memory(compiler)
    codecs = world.together(lambda: codecs_of(model, options.quantize))
    tier = world.together(lambda: _early_tier(model, compiler, codecs))
    if is_meta(model) or has_unread(model):
        materialize(model, world, files, tier, codecs)
    if codecs:
        ParameterStore(world, is_trained=False).quantize(State(model), codecs)
    runner = Runner(model, compiler)
    runner.source = files.source if files else None
    runner.store.adopt(runner.state, buffers=shares_buffers)
    if tier:
        runner.offload_early()
    return runner


def is_meta(model: nn.Module) -> bool:
    """Whether any of the model's tensors has no values yet."""
    return any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers()))


def _early_tier(model: nn.Module, compiler: Compiler, codecs: Mapping[str, Codec]) -> Tier | None:
    """Where the parameters wait until there is a plan, if the device may not hold them with their optimizer's state."""
    world, options = compiler.world, compiler.settings.options
    hardware = compiler.settings.hardware or this_machine(world.device)
    named = model.named_parameters()
    weights = sum(math.prod(codecs[n].packed(tuple(x.shape))[0]) if n in codecs else x.nbytes for n, x in named)
    if options.may_offload(hardware.device):
        trained = (x for x in model.parameters() if x.requires_grad and not options.inference)
        state = weights + sum(x.nbytes + int(x.numel() * options.optimizer_bytes(x.itemsize)) for x in trained)
        leave = state / world.size > options.cap(hardware)
    else:
        leave = options.offload in ("parameters", "all")
    if not leave:
        return None
    tier: Tier = compiler.tier
    if isinstance(tier, HostMemory):
        tier.reserve(weights // world.size)
    return tier
