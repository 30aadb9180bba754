"""`save`, `save_in_background` and `load`."""

import contextlib
import copy
import functools
import io
import os
import pickle
import random
import weakref
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autopar.checkpoint import extra_state, folder, optimizer_state, own_state, recipe, resizing
from autopar.checkpoint.background import BackgroundSave
from autopar.checkpoint.manifest import FROZEN, Manifest
from autopar.checkpoint.reading import read_into, read_metadata
from autopar.checkpoint.writing import Snapshot, explained, write
from autopar.codegen.transport import Place
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.files import expanded
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.frontend.structure import split
from autopar.planner.plan import Plan
from autopar.runtime.module import original, runner_of
from autopar.runtime.offload.tier import Slab, Tier
from autopar.runtime.parameters.quantized import Quantized
from autopar.runtime.parameters.shards import Share
from autopar.runtime.parameters.tensors import Sharded, Spread
from autopar.runtime.whole import whole

_REST, _PLAN = "rest.pt", "plan.json"
_METADATA = "_metadata"
_WEIGHTS, _MOMENTS = "buffers", "moments"
"""Where `rest` has a rank's own tensors: the model's by name, and the optimizer's by name and key."""


@dataclass
class _Saves:
    """The saves of one model."""

    latest: Path | None = None
    pending: Future[None] | None = None


_SAVES: weakref.WeakKeyDictionary[nn.Module, _Saves] = weakref.WeakKeyDictionary()


def save(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, **extras: Any) -> None:
    """Save a run in the folder `path`, with the random state. Every rank calls it.

    An extra is something with a `state_dict`, such as a scheduler, or plain data such as the step's number.
    """
    world, saves = _begin("saving a checkpoint", model, optimizer)
    target = expanded(path)
    write(_snapshot(model, optimizer, extras, world), target, saves.latest, world)
    saves.latest = target.absolute()


def save_in_background(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, **extras: Any
) -> Future[None]:
    """As `save`, but it returns once each rank has copied its shards to the CPU's memory.

    The future's `result()` waits for the files. So do the model's next save or load, and the end of the program.
    Each reports a failure: the last by its exit code.
    """
    world, saves = _begin("starting to save a checkpoint", model, optimizer)
    snapshot = _snapshot(model, optimizer, extras, world)
    staged, target = world.together(lambda: _staged(snapshot)), expanded(path).absolute()
    writing = functools.partial(write, staged, target, saves.latest, beside := world.for_background())
    saves.pending, saves.latest = BackgroundSave(writing, beside), target
    return saves.pending


def load(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, **extras: Any
) -> dict[str, Any]:
    """Resume from `save`, on any number of ranks or in a plain model. Returns the extras that were plain data.

    It changes nothing if the checkpoint is damaged or does not fit.
    """
    world, _ = _begin("loading a checkpoint", model, optimizer)
    path = expanded(path)
    with contextlib.ExitStack() as held:
        version, format = world.from_first(lambda: held.enter_context(folder.reading(path)))
        manifest = world.together(lambda: Manifest.read(version, format))
        manifest.verify(version, world)
        sources = [version, version / FROZEN] if manifest.frozen else [version]

        def read() -> tuple[dict[str, Any], list[dict[str, Any]], Plan | None]:
            with explained(f"the checkpoint {path} is damaged"):
                rest = torch.load(version / _REST, map_location="cpu", weights_only=True)
                stored = [read_metadata(source).state_dict_metadata for source in sources]
                own_state.restore(rest, version, stored[0], len(rest["random"]), world)
                rest["modules"] = extra_state.read(rest.get("modules"), version, model.state_dict())
            _check(model, optimizer, extras, rest, _with_ties(stored, manifest), path)
            return rest, stored, Plan.load(version / _PLAN) if (version / _PLAN).exists() else None

        rest, stored, plan = world.together(read)
        if runner := runner_of(model):
            runner.resume(plan)
        apart = set[Any]().union(*world.gather([*rest.get(_WEIGHTS, ()), *rest.get(_MOMENTS, ())]))
        weights, state = _read_tensors(
            model, rest["state"] if optimizer else {}, dict(zip(sources, stored, strict=True)), apart, world
        )
        feedback = runner.feedback.blank(_sizes_under("feedback.", stored[0]), runner.world) if runner else {}
        with explained(f"the checkpoint {path} is damaged"):
            if feedback:
                read_into({"feedback": feedback}, version, world)
    weights |= rest.get(_WEIGHTS, {})
    for (name, key), x in rest.get(_MOMENTS, {}).items() if optimizer else ():
        state[name][key] = x
    weights |= {name: weights[first] for name, first in manifest.ties.items()} | rest["modules"]
    with contextlib.ExitStack() as undoing:
        with world.all_or_none():
            resizing.offer_new_shapes(model, weights, undoing, path)
            for name, item in extras.items():
                undoing.callback(item.load_state_dict, copy.deepcopy(item.state_dict()))
                item.load_state_dict(rest["states"][name])
        undoing.pop_all()
    for name, x in (own := model.state_dict()).items():
        if isinstance(x, Quantized):
            x.packed.copy_(weights.pop(name))
    weights = OrderedDict(weights)
    vars(weights)[_METADATA] = rest.get("versions", _versions(own))
    model.load_state_dict(weights, strict=not rest.get("quantized"))
    if runner:
        runner.feedback.restore(feedback)
    if optimizer is not None:
        optimizer.load_state_dict(optimizer_state.put_together(state, rest))
    _set_random_state(_own_random_state(rest["random"], world))
    return rest["values"]  # type: ignore[no-any-return]


def _begin(what: str, model: nn.Module, optimizer: Optimizer | None) -> tuple[World, _Saves]:
    """Wait for the other ranks, and for a save in the background, whose error this raises."""
    runner, saves = runner_of(model), _SAVES.setdefault(original(model), _Saves())
    world = runner.world if runner else _world_of(model)
    world.sync(what)
    if pending := saves.pending:
        saves.pending = None
        pending.result()
    if runner:
        runner.adopt()
        if optimizer is not None:
            runner.store.attach(optimizer)
    return world, saves


def _world_of(model: nn.Module) -> World:
    """Of a model that is not itself compiled. It may hold sharded tensors all the same, as `ddp.module` does."""
    worlds = (x.share.form.world for x in (*model.parameters(), *model.buffers()) if isinstance(x, Spread))
    return next(worlds, None) or World(torch.device("cpu"), Place.first((1,)))


def _snapshot(model: nn.Module, optimizer: Optimizer | None, extras: dict[str, Any], world: World) -> Snapshot:
    """All that a save writes. It shares the model's memory."""
    rest: dict[str, Any] = {"random": world.collect(_random_state())}
    with world.all_or_none():
        own, firsts, ties = model.state_dict(keep_vars=True), dict[Hashable, str](), {}
        for name, item in own.items():
            if _is_dense(item) and (first := firsts.setdefault(id(item), name)) != name:
                ties[name] = first
        once = {name: _storable(x) for name, x in own.items() if _is_dense(x) and name not in ties}
        rest["modules"] = {name: x for name, x in own.items() if not _is_dense(x)}
        rest["quantized"], rest["versions"] = _formats(own), _versions(own)
        frozen = {n: x for n, x in once.items() if isinstance(own[n], nn.Parameter) and not own[n].requires_grad}
        tensors: dict[str, Any] = {"model": {name: x for name, x in once.items() if name not in frozen}}
        rest["states"] = {name: item.state_dict() for name, item in extras.items() if hasattr(item, "state_dict")}
        rest["values"] = {name: item for name, item in extras.items() if name not in rest["states"]}
        if optimizer is not None:
            tensors["optimizer"], others = optimizer_state.taken_apart(model, optimizer)
            rest |= others
        runner = runner_of(model)
        if runner and runner.feedback.state:
            tensors["feedback"] = runner.feedback.stored(runner.world)
        files = recipe.describe(model, runner.source if runner else None)
        if runner and (plan := runner.compiler.planner.first):
            files[_PLAN] = plan.to_json().encode()
    rest = whole(rest, world)  # an extra, such as a moving average, may hold sharded tensors
    with world.all_or_none():
        files[_REST], rest = _loadable(rest | {"modules": extra_state.pickled(rest["modules"])})
    states = tensors.get("optimizer", {})
    moments = {(name, key): x for name, entry in states.items() for key, x in entry.items()}
    wholes = {_WEIGHTS: _held_whole(once), _MOMENTS: _held_whole(moments)}
    changes = own_state.unlike_the_firsts(wholes | {part: x for part, x in rest.items() if part != "random"}, world)
    differing = own_state.applied([x for x in changes if x[0][0] in wholes], {})
    for name in differing.get(_WEIGHTS, ()):  # of a tensor that several ranks bring, torch would take any one's
        del (frozen if name in frozen else tensors["model"])[name]
    for name, key in differing.get(_MOMENTS, ()):
        del states[name][key]
    return Snapshot(tensors | own_state.stored_as(changes, world), frozen, ties, files)


def _held_whole(tensors: dict[Any, Tensor]) -> dict[Any, Tensor]:
    """Those of which this rank has all, and so perhaps values of its own."""
    return {
        name: x
        for name, x in tensors.items()
        if (x.share.form.is_whole if isinstance(x, Sharded) else not isinstance(x, Spread | DTensor))
    }


def _is_dense(item: object) -> bool:
    """Any other entry of a `state_dict`, such as a sparse buffer, is stored as a module's extra state is."""
    return isinstance(item, Tensor) and item.layout == torch.strided


def _storable(x: Tensor) -> Tensor:
    return x.packed if isinstance(x, Quantized) else x.detach()


def _formats(state: dict[str, Any]) -> dict[str, tuple[str, torch.dtype]]:
    return {name: (x.codec.format, x.dtype) for name, x in state.items() if isinstance(x, Quantized)}


def _versions(state: dict[str, Any]) -> dict[str, Any]:
    """The modules' versions in a `state_dict`. Without them, a module takes its entries to be of its oldest format."""
    return dict(getattr(state, _METADATA, {}))


def _staged(snapshot: Snapshot) -> Snapshot:
    """A copy that training does not change. Offloaded tensors are copied where they are."""
    sizes = Counter[Tier]()
    for x in split((snapshot.tensors, snapshot.frozen))[1]:
        if isinstance(x, Sharded) and isinstance(slab := x.share.held, Slab):
            sizes[slab.tier] += slab.nbytes
    for tier, size in sizes.items():
        tier.reserve(size, "a checkpoint")
    tensors, frozen = map_tensors((snapshot.tensors, snapshot.frozen), _copied)
    return replace(snapshot, tensors=tensors, frozen=frozen)


def _copied(x: Tensor) -> Tensor:
    if isinstance(x, Sharded) and x.share.is_offloaded:
        return x.clone()
    if isinstance(x, Sharded):
        return Sharded(Share(x.share.local.to("cpu", copy=True), x.share.form))
    return x.detach().to("cpu", copy=True)


def _with_ties(stored: list[dict[str, Any]], manifest: Manifest) -> dict[str, Any]:
    found = {key: entry for part in stored for key, entry in part.items()}
    return found | {f"model.{name}": found[f"model.{first}"] for name, first in manifest.ties.items()}


def _read_tensors(
    model: nn.Module, entries: dict[str, Any], sources: dict[Path, dict[str, Any]], apart: set[Any], world: World
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's and the optimizer's state, in new tensors. `entries` is the optimizer's, less its tensors.

    A buffer keeps the dtype and shape that it was saved in, as a module may take the tensor itself. Those in which
    the ranks are `apart` are plain.
    """
    own, parameters, weights, state = (
        {name: _storable(x) for name, x in model.state_dict().items() if isinstance(x, Tensor)},
        dict(model.named_parameters()),
        dict[str, Any](),
        copy.deepcopy(entries),
    )
    for source, stored in sources.items():
        tensors: dict[str, Any] = {
            "model": {
                name: _plain(stored[at]) if name in apart else _like_weight(stored[at], x, name in parameters)
                for name, x in own.items()
                if hasattr(stored.get(at := f"model.{name}"), "size")
            },
            "optimizer": {
                name: {
                    key: _plain(stored[at]) if (name, key) in apart else _like(stored[at], key, parameters[name])
                    for key in entry
                    if (at := f"optimizer.{name}.{key}") in stored
                }
                for name, entry in entries.items()
            },
        }
        with explained(f"the checkpoint in {source} is damaged"):
            read_into(tensors, source, world)
        weights |= tensors["model"]
        for name, entry in state.items():
            entry.update(tensors["optimizer"][name])
    return weights, state


def _sizes_under(prefix: str, stored: dict[str, Any]) -> dict[str, torch.Size]:
    return {key.removeprefix(prefix): entry.size for key, entry in stored.items() if key.startswith(prefix)}


def _check(model: nn.Module, optimizer: Optimizer | None, extras: Any, rest: Any, stored: Any, path: object) -> None:
    """Raises UsageError unless the checkpoint is for this model, this optimizer and these extras."""
    theirs: dict[str, object] = dict.fromkeys(rest["modules"], "extra state")
    inside = tuple(f"model.{name}." for name in theirs)
    for key, entry in stored.items():
        if key.startswith("model.") and hasattr(entry, "size") and not key.startswith(inside):
            theirs.setdefault(key.removeprefix("model."), list(entry.size))
    theirs |= {name: list(x.shape) for name, x in rest.get(_WEIGHTS, {}).items()}
    here_as, there_as = (
        {name: x[0] for name, x in each.items()} for each in (_formats(model.state_dict()), rest.get("quantized", {}))
    )
    for name in (name for name in here_as | there_as if here_as.get(name) != there_as.get(name)):
        raise UsageError(
            f"in the checkpoint {path}, {name} is {there_as.get(name, 'not quantized')}, and here it is"
            f" {here_as.get(name, 'not quantized')}. Compile with the same `quantize`, or start from `autopar export`."
        )
    ours: dict[str, object] = {
        name: list(_storable(x).shape) if isinstance(x, Tensor) and name not in rest["modules"] else "extra state"
        for name, x in model.state_dict().items()
    }
    ours |= {name: theirs[name] for name in resizing.resizable(model) & ours.keys() & theirs.keys()}
    for name in (name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        there, here = theirs.get(name, "missing"), ours.get(name, "missing")
        raise UsageError(f"the checkpoint {path} is for another model: {name} is {there} there, and {here} here")
    for name in extras.keys() - rest["states"].keys():
        raise UsageError(f"the checkpoint {path} has no state for {name}")
    if optimizer is not None:
        groups = optimizer_state.names_by_group(model, optimizer)
        if groups != [group["params"] for group in rest.get("groups", ())]:
            raise UsageError(f"the checkpoint {path} has no optimizer with these parameter groups")


def _like_weight(stored: Any, own: Tensor, is_parameter: bool) -> Tensor:
    if is_parameter:
        return torch.empty_like(own)
    dtype = stored.properties.dtype
    return torch.empty_like(own, dtype=dtype) if stored.size == own.shape else own.new_empty(stored.size, dtype=dtype)


def _like(stored: Any, key: str, parameter: Tensor) -> Tensor:
    if stored.size == parameter.shape and key != "step":
        return torch.empty_like(parameter, dtype=stored.properties.dtype, requires_grad=False)
    return _plain(stored)


def _plain(stored: Any) -> Tensor:
    return torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")


def _loadable(rest: dict[str, Any]) -> tuple[bytes, dict[str, Any]]:
    """`rest` as a file, and as that loads. What could not is refused now, and not when the run has to resume."""
    file = io.BytesIO()
    try:
        torch.save(rest, file)
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise UsageError(
            "an extra, or its state_dict or the optimizer's, holds more than tensors and plain Python data"
        ) from error
    return file.getvalue(), loaded


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Around a `load` that takes a checkpoint's weights, and does not go back to its point in the run."""
    state = _random_state()
    try:
        yield
    finally:
        _set_random_state(state)


def _random_state() -> dict[str, Any]:
    state: Any = np.random.get_state()
    kind, keys, *others = state
    gpus = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return {
        "python": random.getstate(),
        "numpy": (kind, keys.tolist(), *others),
        "torch": torch.get_rng_state(),
        "cuda": gpus,
    }


def _own_random_state(saved: Sequence[dict[str, Any]], world: World) -> dict[str, Any]:
    """On another number of ranks it is the first's. Ranks with their own rows keep generators that are seeded apart."""
    if len(saved) == world.size:
        return saved[world.rank]
    apart = own_state.unlike_the_firsts(_random_state(), world) if world.has_own_rows else []
    return own_state.applied(apart, saved[0])


def _set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"][0])
