"""`save` and `load`."""

import contextlib
import io
import os
import pickle
import random
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.optim import Optimizer

from autopar.checkpoint import folder, recipe
from autopar.codegen.transport import Place
from autopar.errors import UsageError
from autopar.files import write_atomically
from autopar.planning.plan import Plan
from autopar.runtime.module import runner_of
from autopar.runtime.world import World

_REST, _PLAN = "rest.pt", "plan.json"


def save(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, **extras: Any) -> None:
    """Save a run in the folder `path`, with the random state. Every rank calls it.

    An extra is something with a `state_dict`, such as a scheduler, or plain data such as the step's number.
    """
    world, runner = _world(model), runner_of(model)
    if runner and optimizer is not None:
        runner.store.attach(optimizer)
    tensors = {"model": model.state_dict()}
    rest: dict[str, Any] = {"random": world.gather(_random_state())}

    def describe() -> bytes:
        rest["states"] = {name: item.state_dict() for name, item in extras.items() if hasattr(item, "state_dict")}
        rest["values"] = {name: item for name, item in extras.items() if name not in rest["states"]}
        if optimizer is not None:
            names = _names(model, optimizer)
            state = {names[p]: entry for p, entry in optimizer.state.items()}
            tensors["optimizer"] = {n: {k: x for k, x in e.items() if isinstance(x, Tensor)} for n, e in state.items()}
            rest["state"] = {
                n: {k: None if isinstance(x, Tensor) else x for k, x in e.items()} for n, e in state.items()
            }
            rest["groups"] = [
                group | {"params": [names[p] for p in group["params"]]} for group in optimizer.param_groups
            ]
        return _loadable(rest)

    data = world.together(describe)
    draft = world.from_first(lambda: folder.begin(Path(path)))
    with explained(f"cannot save to {path}"):
        dcp.save(tensors, checkpoint_id=draft, process_group=world.control, no_dist=world.control is None)

    def finish() -> None:
        with open(draft / _REST, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        write_atomically(draft / recipe.FILE, recipe.describe(model))
        if runner and (plan := runner.planner.first):
            plan.save(draft / _PLAN)
        folder.commit(draft)

    world.from_first(finish)


def load(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, **extras: Any
) -> dict[str, Any]:
    """Resume from `save`, on any number of ranks or in a plain model. Returns the extras that were plain data.

    It changes nothing if the checkpoint does not fit.
    """
    world, runner = _world(model), runner_of(model)
    if runner and optimizer is not None:
        runner.store.attach(optimizer)
    version = world.from_first(lambda: folder.current(Path(path)))

    def read() -> tuple[dict[str, Any], dict[str, Any], Plan | None]:
        with explained(f"the checkpoint {path} is damaged"):
            rest = torch.load(version / _REST, map_location="cpu", weights_only=True)
            stored = dcp.FileSystemReader(version).read_metadata().state_dict_metadata
        _check(model, optimizer, extras, rest, stored, path)
        return rest, stored, Plan.load(version / _PLAN) if (version / _PLAN).exists() else None

    rest, stored, plan = world.together(read)
    if runner:
        runner.resume(plan)
    tensors, own = {"model": model.state_dict()}, dict(model.named_parameters())
    if optimizer is not None:
        tensors["optimizer"] = {
            name: {
                key: _like(stored[at], key, own[name]) for key in entry if (at := f"optimizer.{name}.{key}") in stored
            }
            for name, entry in rest["state"].items()
        }
    with explained(f"the checkpoint {path} is damaged"):
        dcp.load(tensors, checkpoint_id=version, process_group=world.control, no_dist=world.control is None)
    model.load_state_dict(tensors["model"])
    if optimizer is not None:
        state = {name: entry | tensors["optimizer"][name] for name, entry in rest["state"].items()}
        optimizer.load_state_dict({"state": state, "param_groups": rest["groups"]})
    for name, item in extras.items():
        item.load_state_dict(rest["states"][name])
    states = rest["random"]
    _set_random_state(states[world.rank if len(states) == world.size else 0])
    return rest["values"]  # type: ignore[no-any-return]


def _world(model: nn.Module) -> World:
    return runner.world if (runner := runner_of(model)) else World(torch.device("cpu"), Place.first((1,)))


def _names(model: nn.Module, optimizer: Optimizer) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    if any(parameter not in names for group in optimizer.param_groups for parameter in group["params"]):
        raise UsageError("the optimizer has a parameter that is not the model's")
    return names


def _check(model: nn.Module, optimizer: Optimizer | None, extras: Any, rest: Any, stored: Any, path: object) -> None:
    theirs = {
        k.removeprefix("model."): list(x.size)
        for k, x in stored.items()
        if k.startswith("model.") and hasattr(x, "size")
    }
    ours = {name: list(x.shape) for name, x in model.state_dict().items() if isinstance(x, Tensor)}
    for name in (name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        there, here = theirs.get(name, "missing"), ours.get(name, "missing")
        raise UsageError(f"the checkpoint {path} is for another model: {name} is {there} there, and {here} here")
    for name in extras.keys() - rest["states"].keys():
        raise UsageError(f"the checkpoint {path} has no state for {name}")
    if optimizer is not None:
        names = _names(model, optimizer)
        groups = [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]
        if groups != [group["params"] for group in rest.get("groups", ())]:
            raise UsageError(f"the checkpoint {path} has no optimizer with these parameter groups")


def _like(stored: Any, key: str, parameter: Tensor) -> Tensor:
    if stored.size == parameter.shape and key != "step":
        return torch.empty_like(parameter, dtype=stored.properties.dtype, requires_grad=False)
    return torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")


def _loadable(rest: dict[str, Any]) -> bytes:
    """What could not be loaded is refused now, and not when the run has to resume."""
    file = io.BytesIO()
    try:
        torch.save(rest, file)
        torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise UsageError("an extra, or its state_dict, holds more than tensors and plain Python data") from error
    return file.getvalue()


def _random_state() -> dict[str, Any]:
    state: Any = np.random.get_state()
    kind, keys, *others = state
    cards = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return {
        "python": random.getstate(),
        "numpy": (kind, keys.tolist(), *others),
        "torch": torch.get_rng_state(),
        "cuda": cards,
    }


def _set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for card in state["cuda"] if torch.cuda.is_available() else ():
        torch.cuda.set_rng_state(card)


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:
        raise UsageError(f"{what}: {next(iter(error.failures.values()))[0]}") from error
    except (OSError, RuntimeError, EOFError, pickle.PickleError) as error:
        raise UsageError(f"{what}: {error}") from error
