"""What the adapters of training frameworks put where DDP would be.

That is `DistributedDataParallel`, which gives the framework's own numbers for any batch. Only options that split one
call's work over the ranks need `compile` with `batch="local"`, which joins the ranks' rows.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from autopar import api
from autopar.ddp import DistributedDataParallel, averaging_copy, refused_in
from autopar.distributed import launched
from autopar.errors import UsageError
from autopar.monitoring import metrics
from autopar.runtime.module import Integration, runner_of, with_copied_wrapper, wrap
from autopar.runtime.runner import Runner

_LOGGED = """step_time predicted_step_time tokens_per_second mfu peak_memory waiting_time time_between_steps
slowest_rank""".split()


def compiled_for_framework(
    model: nn.Module,
    options: Mapping[str, Any],
    reads_outputs: bool = True,
    ddp_arguments: Mapping[str, Any] | None = None,
) -> nn.Module:
    """The model, compiled for a framework that gives each rank its own rows. It may have been compiled already.

    It stands for the model inside DDP, whose calls neither broadcast buffers nor average gradients. See `wrapped`.
    """
    if runner := runner_of(model):
        if runner.options.batch != "local":
            raise UsageError("each rank gets its own rows here, so the model must be compiled with batch='local'")
        if reads_outputs and options.get("outputs") != "auto":
            (ddp.runner if (ddp := ddp_of(model)) else runner).return_everything()
        return unwrapped(model)
    options = {"outputs": "all" if reads_outputs else "auto", **launched.take_options(), **options}
    has_axes = isinstance(mesh := options.get("mesh"), tuple | list) and len(mesh) > 1
    if has_axes or refused_in(options):
        options["batch"] = options.get("batch") or "local"
        return api.compile(model, **options)
    return _as_its_module(DistributedDataParallel(model, **{**(ddp_arguments or {}), **options}))


def figures_to_log(model: nn.Module) -> dict[str, float]:
    """The main ones of `autopar.metrics`, under the names that a framework's logger gets."""
    return {f"autopar/{name}": x for name, x in metrics(model).as_dict().items() if name in _LOGGED}


def ddp_of(model: object) -> DistributedDataParallel | None:
    """What runs a compiled model's calls, if each rank's is its own. None if the ranks' rows are joined."""
    return model if isinstance(model, DistributedDataParallel) else vars(type(model)).get("_autopar_ddp")


def wrapped(model: nn.Module) -> nn.Module:
    """What the framework's DDP around a compiled model would be: the same model, whose calls go through DDP.

    All ranks make it together. Where their rows are joined, it is the model itself.
    """
    if (ddp := ddp_of(model)) is None or ddp is model:
        return model
    ddp.broadcast_state(ddp.shares_buffers)

    def call(owner: Runner, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not owner.is_bypassed:
            ddp.prepare_call()
        return model.forward(*args, **kwargs)

    names = [name for name in ("generate", "save_pretrained") if callable(getattr(model, name, None))]
    methods = {
        **{name: staticmethod(getattr(model, name)) for name in names},
        **_methods_of(ddp),
        **({} if hasattr(model, "module") else {"module": model}),
        "_autopar_unwrapped": model,
        "__deepcopy__": lambda _, memo: averaging_copy(ddp.module, memo),
    }
    return wrap(_owner_of(ddp), Integration(call, lambda *_: methods))


def unwrapped(model: nn.Module) -> nn.Module:
    """The model that was `wrapped`, or else the model itself."""
    return vars(type(model)).get("_autopar_unwrapped", model)  # type: ignore[no-any-return]


def _as_its_module(ddp: DistributedDataParallel) -> nn.Module:
    """A compiled module with the class, names and methods of DDP's module, which runs this rank's programs."""

    def call(owner: Runner, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if owner.is_bypassed:
            return owner.model.forward(*args, **kwargs)
        return api.TRANSFORMERS.call(ddp.runner, args, kwargs)

    def methods(owner: Runner, forward: Callable[..., Any]) -> dict[str, Any]:
        return {
            **api.TRANSFORMERS.methods(owner, forward),
            **_methods_of(ddp),
            "__deepcopy__": lambda own, memo: with_copied_wrapper(copy.deepcopy(ddp.module, memo), own, memo),
        }

    return wrap(_owner_of(ddp), Integration(call, methods))


def _methods_of(ddp: DistributedDataParallel) -> dict[str, Any]:
    """Those that a compiled module takes from the DDP that runs it."""
    return {
        "no_sync": ddp.no_sync,
        "join": ddp.join,
        "join_hook": lambda self, **kwargs: ddp.join_hook(self, **kwargs),
        "plan": property(lambda _: ddp.plan),
        "graphs": property(lambda _: ddp.graphs),
        "_autopar_ddp": ddp,
    }


def _owner_of(ddp: DistributedDataParallel) -> Runner:
    owner = runner_of(ddp)
    assert owner is not None
    return owner
