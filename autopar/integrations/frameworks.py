"""What the adapters of training frameworks put where DDP would be.

That is `DistributedDataParallel`, which gives the framework's own numbers for any batch. Only options that split one
call's work over the ranks need `compile` with `batch="local"`, which joins the ranks' rows.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from autopar import api
from autopar.ddp import DistributedDataParallel, refused_in
from autopar.distributed import launched
from autopar.errors import UsageError
from autopar.runtime.module import Integration, runner_of, wrap
from autopar.runtime.runner import Runner


def compiled_for_framework(
    model: nn.Module,
    options: Mapping[str, Any],
    reads_outputs: bool = True,
    ddp_arguments: Mapping[str, Any] | None = None,
    evaluates_unwrapped: bool = False,
) -> nn.Module:
    """The model, compiled for a framework that gives each rank its own rows. It may have been compiled already.

    A framework that `evaluates_unwrapped` makes calls without gradients past DDP, so they broadcast no buffers.
    """
    if runner := runner_of(model):
        if runner.options.batch != "local":
            raise UsageError("each rank gets its own rows here, so the model must be compiled with batch='local'")
        if reads_outputs and options.get("outputs") != "auto":
            (ddp.runner if (ddp := ddp_of(model)) else runner).return_everything()
        return model
    options = {"outputs": "all" if reads_outputs else "auto", **launched.take_options(), **options}
    has_axes = isinstance(mesh := options.get("mesh"), tuple | list) and len(mesh) > 1
    if has_axes or refused_in(options):
        options["batch"] = options.get("batch") or "local"
        return api.compile(model, **options)
    return _as_its_module(DistributedDataParallel(model, **{**(ddp_arguments or {}), **options}), evaluates_unwrapped)


def ddp_of(model: object) -> DistributedDataParallel | None:
    """What runs a compiled model's calls, if each rank's is its own. None if the ranks' rows are joined."""
    return model if isinstance(model, DistributedDataParallel) else vars(type(model)).get("_autopar_ddp")


def _as_its_module(ddp: DistributedDataParallel, evaluates_unwrapped: bool) -> nn.Module:
    """A compiled module with the class, names and methods of DDP's module. Its calls go through DDP."""

    def call(owner: Runner, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if owner.is_bypassed:
            return owner.model.forward(*args, **kwargs)
        if torch.is_grad_enabled() or not evaluates_unwrapped:
            ddp.prepare_call()
        return api.TRANSFORMERS.call(ddp.runner, args, kwargs)

    def methods(owner: Runner, forward: Callable[..., Any]) -> dict[str, Any]:
        return {
            **api.TRANSFORMERS.methods(owner, forward),
            **{name: getattr(ddp, name) for name in ("no_sync", "join", "join_hook")},
            "plan": property(lambda _: ddp.plan),
            "graphs": property(lambda _: ddp.graphs),
            "_autopar_ddp": ddp,
            "__deepcopy__": lambda _, memo: copy.deepcopy(ddp.module, memo),
        }

    owner = runner_of(ddp)
    assert owner is not None
    return wrap(owner, Integration(call, methods))
