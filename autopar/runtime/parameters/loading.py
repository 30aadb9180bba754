"""Giving values to a model that is on the meta device, or has not been read. No rank ever holds all of it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.codegen.transport import Place
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.frontend.python_state.state import State
from autopar.frontend.quantization import Codec
from autopar.integrations.peft import name_in_base
from autopar.integrations.transformers.files import initialized_by_contract
from autopar.ir.layout import Layout, boxes, replicated
from autopar.runtime.offload.folder import Folder
from autopar.runtime.offload.tier import Slab, Tier
from autopar.runtime.parameters.aliases import aliases_in
from autopar.runtime.parameters.constructors import forgotten_in_constructor, forgotten_in_script
from autopar.runtime.parameters.initialization import OneAtATime, initializers
from autopar.runtime.parameters.readers import Part, Reader, shape_of
from autopar.runtime.parameters.replacing import parameter_from, replace_tensors
from autopar.runtime.parameters.shards import spread
from autopar.runtime.parameters.unread import Unread
from autopar.runtime.parameters.weights import Weights, some


def has_unread(model: nn.Module) -> bool:
    return any(isinstance(x, Unread) for x in chain(model.parameters(), model.buffers()))


def materialize(
    model: nn.Module, world: World, weights: Weights | None, tier: Tier | None, codecs: Mapping[str, Codec]
) -> None:
    """Read this rank's shards of the `Unread` tensors, and of those that are in `weights`.

    The model's own initialization runs for what is still on the meta device. If anything is missing, the model is left
    as it was. With a `tier`, the parameters go there one by one. Those with `codecs` are quantized as they are read.
    """
    _keep_whole(model, world)
    state = State(model)
    for alias in (alias for index, alias in aliases_in(state).items() if state.tensors[index].is_meta):
        raise UsageError(f"{alias}, which the meta device cannot carry over. Build those two on a real device.")
    stored = world.together(lambda: weights.readers_for(model, not world.is_first) if weights else {})
    found = (x.reader if isinstance(x, Unread) else stored.get(x) for x in state.tensors)
    readers = {index: reader for index, reader in enumerate(found) if reader}
    packing = {index: codecs[state.names[index]] for index in readers if state.names[index] in codecs}
    layouts = [
        spread(x.shape[:-1] if index in packing else x.shape, world)
        if index < state.parameters
        else replicated(world.mesh)
        for index, x in enumerate(state.tensors)
    ]
    lacking = [index for index, tensor in enumerate(state.tensors) if tensor.is_meta and index not in readers]
    shards = _initialized(model, state, layouts, lacking, bool(readers), world, tier)
    with world.all_or_none(), _torch.clean_slate():
        for index, reader in readers.items():
            ((part, _),) = boxes(reader.shape, layouts[index], world.mesh, world.place.coordinate)
            home = tier if index < state.parameters else None
            shards[index] = _read(reader, part, packing.get(index), home, world.device)
    new = list(state.tensors)
    for index, shard in shards.items():
        is_parameter = index < state.parameters
        new[index] = (
            parameter_from(shard, new[index], layouts[index], world, codec=packing.get(index))
            if is_parameter
            else _on(shard, world)
        )
    replace_tensors(state, new)


def point_at(model: nn.Module, weights: Weights, is_quiet: bool) -> None:
    """Make the tensors that are in `weights` `Unread` ones, on which a library can work before `compile`.

    It may call the model too, so the buffers that no file holds are initialized.
    """
    state, readers = State(model), weights.readers_for(model, is_quiet)
    replace_tensors(state, [_in_place_of(x, Unread.of(readers[x])) if x in readers else x for x in state.tensors])
    state, alone = State(model), World(torch.device("cpu"), Place.first((1,)))
    lacking = [index for index, x in enumerate(state.tensors) if x.is_meta and index >= state.parameters]
    layouts = [replicated(alone.mesh)] * len(state.tensors)
    made = _initialized(model, state, layouts, lacking, True, alone, None)
    replace_tensors(state, [_on(made[i], alone) if i in made else x for i, x in enumerate(state.tensors)])


def read_whole(model: nn.Module) -> None:
    """Make the `Unread` tensors plain ones, for a model that is not going to be compiled."""
    state = State(model)
    replace_tensors(state, [_in_place_of(x, x.read(keeps=True)) if isinstance(x, Unread) else x for x in state.tensors])


def _keep_whole(model: nn.Module, world: World) -> None:
    """Make plain the `Unread` tensors that are in memory on some rank, and those that share theirs with another."""
    state = State(model)
    unread = {index: x for index, x in enumerate(state.tensors) if isinstance(x, Unread)}
    users = Counter(x.unread_memory for x in unread.values())
    whole = set[int]().union(
        *world.gather([i for i, x in unread.items() if not x.reader or users[x.unread_memory] > 1])
    )
    with world.all_or_none():
        plain = {index: _in_place_of(x, x.read(keeps=True)) for index, x in unread.items() if index in whole}
    replace_tensors(state, [plain.get(index, x) for index, x in enumerate(state.tensors)])


def _in_place_of(old: Tensor, values: Tensor) -> Tensor:
    new = nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values
    _torch.move_attributes(old, new)
    new.grad = old.grad
    return new


def _read(reader: Reader, part: Part, codec: Codec | None, tier: Tier | None, device: torch.device) -> Tensor | Slab:
    if codec:
        packed = reader.packed(part, codec, device)
        return tier.stash(packed)() if tier else packed
    if tier is None:
        return reader.new(part, device)
    if isinstance(tier, Folder) and (source := reader.source_of(part)):
        return tier.borrow(shape_of(part), reader.dtype, source)
    slab = tier.allocate(shape_of(part), reader.dtype)
    reader.read(part, slab.tensor())
    return slab


def _on(shard: Tensor | Slab, world: World) -> Tensor:
    return shard.tensor().to(world.device, copy=True) if isinstance(shard, Slab) else shard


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
    adapters = [i for i in wanted if i < state.parameters and name_in_base(model, state.names[i]) is None]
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
                f"no `_init_weights` or `reset_parameters` gives a value to {some(missing)}. Add one that does, or"
                " build those tensors on a real device."
            )
        if in_script:
            raise _forgotten("the script", in_script)
        if loaded := [state.names[i] for i in adapters if not mode.has_repeated(state.tensors[i], now[i], True)]:
            raise UsageError(
                f"{some(loaded)} got values on the meta device, which forgets them. Load the base with"
                " `autopar.huggingface.from_pretrained`, or load the adapter after `compile`."
            )
        own = {index: x for index, x in now.items() if id(state.tensors[index]) not in by_contract}
        if partly := [state.names[index] for index, x in own.items() if not mode.has_repeated(state.tensors[index], x)]:
            raise UsageError(
                f"the model's construction does more to {some(partly)} than `reset_parameters` and `_init_weights`"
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
