"""Giving values to a model that was built on the meta device. No rank ever holds all of it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.frontend.python_state.state import State
from autopar.frontend.quantization import Codec
from autopar.integrations.transformers.files import converted_tensors, initialized_by_contract
from autopar.ir.layout import Layout, Shape, Shard, replicated
from autopar.runtime.offload.folder import Folder
from autopar.runtime.offload.tier import Slab, Tier
from autopar.runtime.parameters.aliases import aliases_in
from autopar.runtime.parameters.constructors import forgotten_in_constructor, forgotten_in_script
from autopar.runtime.parameters.initialization import OneAtATime, initializers
from autopar.runtime.parameters.shards import spread
from autopar.runtime.parameters.store import parameter_from, replace_tensors
from autopar.runtime.parameters.weights import Weights


def materialize(
    model: nn.Module, world: World, weights: Weights | None, tier: Tier | None, codecs: Mapping[str, Codec]
) -> None:
    """With `weights`, the model's own initialization runs only for what a checkpoint leaves out. If anything is
    missing, the model is left as it was. With a `tier`, the parameters go there one by one. Those with
    `codecs` are quantized as they are read."""
    state, names = State(model), _names(model)
    for alias in (alias for index, alias in aliases_in(state).items() if state.tensors[index].is_meta):
        raise UsageError(f"{alias}, which the meta device cannot carry over. Build those two on a real device.")
    saved = {index: names[tensor] for index, tensor in enumerate(state.tensors) if tensor in names}
    keys = world.together(lambda: _keys(model, state, saved, weights) if weights else {})
    packing = {index: codecs[state.names[index]] for index in keys if state.names[index] in codecs}
    layouts = [
        spread(x.shape[:-1] if index in packing else x.shape, world)
        if index < state.parameters
        else replicated(world.mesh)
        for index, x in enumerate(state.tensors)
    ]
    lacking = [index for index, tensor in enumerate(state.tensors) if tensor.is_meta and index not in keys]
    shards = _initialized(model, state, layouts, lacking, bool(keys), world, tier)

    def read() -> None:
        for index, key in keys.items() if weights else ():
            like, part = state.tensors[index], _part(tuple(state.tensors[index].shape), layouts[index], world)
            shape, is_away = tuple(cut.stop - cut.start for cut in part), index < state.parameters and tier
            assert weights is not None
            if codec := packing.get(index):
                weights.read(key, part, dense := torch.empty(shape, dtype=like.dtype, device=world.device))
                shards[index] = tier.stash(codec.encode(dense))() if tier else codec.encode(dense)
            elif is_away and isinstance(tier, Folder) and (source := weights.source_of(key, part, like.dtype)):
                shards[index] = tier.borrow(shape, like.dtype, source)
            elif is_away and tier:
                shards[index] = slab = tier.allocate(shape, like.dtype)
                weights.read(key, part, slab.tensor())
            else:
                shards[index] = own = torch.empty(shape, dtype=like.dtype, device=world.device)
                weights.read(key, part, own)

    world.together(read)
    new = list(state.tensors)
    for index, shard in shards.items():
        is_parameter = index < state.parameters
        new[index] = (
            parameter_from(shard, new[index], layouts[index], world, codec=packing.get(index))
            if is_parameter
            else _on(shard, world)
        )
    replace_tensors(state, new)


def _on(shard: Tensor | Slab, world: World) -> Tensor:
    return shard.tensor().to(world.device, copy=True) if isinstance(shard, Slab) else shard


def _names(model: nn.Module) -> dict[Tensor, list[str]]:
    found = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            found[tensor].append(name)
    return dict(found)


def _keys(model: nn.Module, state: State, saved: Mapping[int, Sequence[str]], weights: Weights) -> dict[int, str]:
    for name, shape, tiles in converted_tensors(model, weights.stored()):
        weights.assemble(name, shape, tiles)
    keys, faults = {}, []
    for index, names in saved.items():
        key, shape = weights.find(names, getattr(model, "base_model_prefix", "")), tuple(state.tensors[index].shape)
        if key is None:
            if state.tensors[index].is_meta:
                faults.append(f"{names[0]} is missing")
        elif stored := weights.quantized_as(key, state.tensors[index].dtype):
            faults.append(f"{key} is quantized there, as {stored}, in a format that autopar does not know")
        elif weights.shape(key) != shape:
            faults.append(f"{key} is {list(weights.shape(key))} there, and {list(shape)} in the model")
        else:
            keys[index] = key
    if faults:
        raise UsageError(f"the weights {weights.source} do not fit the model: {_some(faults)}")
    return keys


def _initialized(
    model: nn.Module,
    state: State,
    layouts: Sequence[Layout],
    wanted: Sequence[int],
    is_partial: bool,
    world: World,
    tier: Tier | None,
) -> dict[int, Tensor | Slab]:
    """If it `is_partial`, only the modules that own what is wanted are initialized. Other tensors keep their values."""
    if not wanted:
        return {}
    lacking = {id(state.tensors[index]) for index in wanted}
    calls = [call for module, call in initializers(model) if not is_partial or _owns(module, lacking)]
    seed = world.broadcast(int(torch.randint(2**62, (), device="cpu")))  # all draw, so that generators stay in step
    by_contract = initialized_by_contract(model)
    for name, module in model.named_modules():
        own = chain(module.named_parameters(), module.named_buffers())
        names = {path.rpartition(".")[2] for path, x in own if id(x) in lacking and id(x) not in by_contract}
        if names and (where := forgotten_in_constructor(module, names)):
            raise _forgotten(f"the construction of {name or 'the model'}", where)
    names = {path.rpartition(".")[2] for path, x in model.named_parameters() if id(x) in lacking}
    in_script = forgotten_in_script(model, names) if names else None
    mode = OneAtATime(state.tensors, layouts, world, tier)
    places = [(table, key, x) for m in model.modules() for table in _torch.module_tables(m) for key, x in table.items()]
    homes: dict[int, tuple[Any, Any]] = {id(tensor): (table, key) for table, key, tensor in places}

    def run() -> dict[int, Tensor | Slab]:
        gpus = [world.device] if world.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), torch.no_grad(), mode:
            torch.manual_seed(seed)
            for call in calls:
                call()
        # An initializer may have put a new tensor in a module, instead of filling the old one.
        now = {i: table[key] for i in wanted for table, key in [homes.get(id(state.tensors[i]), (mode.tensors, i))]}
        shards = {index: mode.shard(tensor, layouts[index]) for index, tensor in now.items()}
        if missing := [state.names[index] for index, shard in shards.items() if shard is None]:
            raise UsageError(
                f"no `_init_weights` or `reset_parameters` gives a value to {_some(missing)}. Add one that does, or"
                " build those tensors on a real device."
            )
        if in_script:
            raise _forgotten("the script", in_script)
        own = {index: x for index, x in now.items() if id(state.tensors[index]) not in by_contract}
        if partly := [state.names[index] for index, x in own.items() if not mode.has_repeated(state.tensors[index], x)]:
            raise UsageError(
                f"the model's construction does more to {_some(partly)} than `reset_parameters` and `_init_weights`"
                " repeat. Move that initialization into one of those, or build the tensors on a real device."
            )
        return {index: shard for index, shard in shards.items() if shard is not None}

    state.replace(mode.tensors)
    try:
        return world.together(run)
    finally:
        for table, key, tensor in places:
            table[key] = tensor
        state.replace(state.tensors)


def _forgotten(who: str, where: str) -> UsageError:
    return UsageError(
        f"{who} uses `.data` at {where}, or sets a new `Parameter` there. The meta device forgets both. Move that"
        " initialization into `reset_parameters` or after `compile`, or build the tensors on a real device."
    )


def _owns(module: nn.Module, tensors: set[int]) -> bool:
    return any(
        id(item) in tensors for table in (*_torch.module_tables(module), vars(module)) for item in table.values()
    )


def _part(shape: Shape, layout: Layout, world: World) -> tuple[slice, ...]:
    bounds = [(0, size) for size in shape]
    for placement, size, own in zip(layout, world.mesh, world.place.coordinate, strict=True):
        if isinstance(placement, Shard):
            start, end = bounds[placement.dim]
            step = -(-(end - start) // size)
            bounds[placement.dim] = min(end, start + own * step), min(end, start + (own + 1) * step)
    return tuple(slice(*pair) for pair in bounds)


def _some(items: Sequence[str]) -> str:
    return "; ".join(items if len(items) <= 8 else [*items[:8], f"and {len(items) - 8} more"])
