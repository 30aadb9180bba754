"""`DistributedDataParallel`: DDP's numbers, with a sharded model's memory."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import fx, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.distributed.device_mesh import DeviceMesh

from autopar import api
from autopar.distributed import launched
from autopar.distributed.deputy import Errand
from autopar.errors import UsageError
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.integrations.transformers.model import TRANSFORMERS
from autopar.planner.plan import Plan
from autopar.runtime.checksums import checksum_of
from autopar.runtime.joining import join_hook
from autopar.runtime.module import CompiledModule, Integration, wrap
from autopar.runtime.parameters.ledger import meet
from autopar.runtime.parameters.tensors import Sharded, Spread
from autopar.runtime.replica import Replica
from autopar.runtime.runner import Runner, device_of

_TORCHS = torch.nn.parallel.distributed.DistributedDataParallel
_TUNING = frozenset(
    """output_device dim init_sync bucket_cap_mb bucket_cap_mb_list find_unused_parameters check_reduction
    gradient_as_bucket_view static_graph skip_all_reduce_unused_params batched_grad_copy""".split()
)
"""DDP's arguments that are no options of `compile`."""
_POSITIONAL = """output_device dim broadcast_buffers init_sync process_group bucket_cap_mb find_unused_parameters
check_reduction gradient_as_bucket_view static_graph""".split()
_REFUSED: dict[str, tuple[Any, ...]] = {
    "strategy": ("auto", "ddp", "fsdp"),
    "microbatches": ("auto", 1),
    "stages": ("auto", 1),
    "schedule": ("auto",),
    "tune": (False,),
    **dict.fromkeys(("batch", "compress", "pin", "plan", "example_args", "example_kwargs"), (None,)),
    **dict.fromkeys(("delay_all_reduce_named_params", "param_to_hook_all_reduce", "mixed_precision"), (None,)),
}
"""Arguments, with the only values that they may have."""
_AVERAGING = (default_hooks.allreduce_hook, default_hooks.fp16_compress_hook, default_hooks.bf16_compress_hook)


class DistributedDataParallel(CompiledModule, _TORCHS):  # type: ignore[misc]
    """Takes the place of torch's class. Each rank's call is its own, and gradients are averaged.

    It takes DDP's arguments and `compile`'s options. The state is sharded if the cap calls for that, and each rank
    plans its calls for the rest of the cap. docs/ddp.md has the differences.
    """

    def __init__(self, module: nn.Module, device_ids: Any = None, *more: Any, **arguments: Any) -> None:
        nn.Module.__init__(self)
        Joinable.__init__(self)
        arguments = launched.take_options() | dict(zip(_POSITIONAL, more, strict=False)) | arguments
        _check(module, arguments)
        group, mesh = arguments.pop("process_group", None), arguments.pop("device_mesh", None)
        if group not in (None, dist.group.WORLD):
            mesh = DeviceMesh.from_group(group, device_of(module).type)
        at_calls, always = (arguments.pop(name, None) for name in ("forward_sync_buffers", "broadcast_buffers"))
        self.broadcast_buffers = next((x for x in (at_calls, always) if x is not None), True)
        self.shares_buffers = arguments.get("init_sync", True) and (at_calls is not None or self.broadcast_buffers)
        """Whether the ranks start with the first one's buffers."""
        self.find_unused_parameters = arguments.get("find_unused_parameters", False)
        self.static_graph = arguments.get("static_graph", False)
        options = {name: x for name, x in arguments.items() if name not in _TUNING and x is not None}
        options.setdefault("outputs", "all")

        unsynced = [] if arguments.get("init_sync", True) else list(module.parameters())
        checksum = checksum_of(x for x in unsynced if type(x) is nn.Parameter)
        owner = api.runner_for(module, {"mesh": mesh, "batch": "local"} | options, True, self.shares_buffers)
        self._autopar_runner, self.module = owner, module
        self.process_group: Any = group or (mesh.get_group() if mesh else dist.group.WORLD)
        self._share_parameters()
        if unsynced and owner.world.sync("wrapping the model", checksum)[0].differs:
            raise UsageError("with init_sync=False the ranks' weights must be equal, as the ranks share one copy")
        self._runner: Runner = Replica(owner) if owner.world.size > 1 and owner.store.parameters else owner
        vars(self)["_compiled"] = wrap(self._runner, Integration(TRANSFORMERS.call, lambda *_: {}))  # no submodule
        owner.follow = self._follow
        self.device, self.device_type = owner.world.device, owner.world.device.type
        self.device_ids, self.output_device = device_ids and [self.device.index], self.device.index
        self.require_backward_grad_sync = self.require_forward_param_sync = True

    @property
    def plan(self) -> Plan | None:
        """That of this rank's latest call."""
        return self._runner.plan if isinstance(self._runner, Replica) else super().plan

    @property
    def graphs(self) -> list[fx.GraphModule]:
        return program.graphs if (program := self._runner.program) else []

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            args, kwargs = map_tensors((args, kwargs), lambda x: x.to(self.device, non_blocking=x.is_cpu))
        self.prepare_call()
        return vars(self)["_compiled"](*args, **kwargs)

    @property
    def runner(self) -> Runner:
        """What runs this rank's calls."""
        return self._runner

    def prepare_call(self) -> None:
        """Do what DDP does before its module runs: broadcast the buffers, and note whether backward is to sync."""
        if isinstance(self._runner, Replica):
            order = ("follow", self._autopar_runner, "forward", self.require_forward_param_sync)
            with self._autopar_runner.world.mirrored("calling the model", lambda: order):
                is_still_due = self._sync_buffers_if(self.require_forward_param_sync, is_source=True)
            will_step = torch.is_grad_enabled() and self.require_backward_grad_sync
            self.require_forward_param_sync = will_step or is_still_due
            if will_step:  # as under DDP, a call under `no_sync()` does not take back an earlier call's wish
                self.prepare_backward()

    def prepare_backward(self) -> None:
        """Have the next backward pass average the gradients, or under `no_sync()`, not."""
        if isinstance(self._runner, Replica):
            self._runner.averager.is_syncing = self.require_backward_grad_sync

    def broadcast_state(self, shares_buffers: bool) -> None:
        """Do what a new DDP around the module would: give all ranks the first one's parameters, and perhaps buffers."""
        self.require_forward_param_sync = True
        if isinstance(self._runner, Replica):
            self._autopar_runner.world.sync("broadcasting the model")
            self._share_parameters()
            if shares_buffers:
                self._runner.broadcast_buffers(0)

    def _share_parameters(self) -> None:
        """After a sync: broadcast those that the ranks have changed in different ways."""
        for x in self._autopar_runner.store.parameters:
            if isinstance(x, Spread) and x.share.is_disputed:
                dist.broadcast(x.detach(), group=self.process_group, group_src=0)

    def train(self, mode: bool = True) -> "DistributedDataParallel":
        return nn.Module.train(self, mode)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's. Sharded gradients are averaged all the same, which gives the same sum."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def join(
        self, divide_by_initial_world_size: bool = True, enable: bool = True, throw_on_early_termination: bool = False
    ) -> Any:
        if not isinstance(self._runner, Replica):
            return contextlib.nullcontext()
        return Join(
            [self], enable, throw_on_early_termination, divide_by_initial_world_size=divide_by_initial_world_size
        )

    def join_hook(self, joinable: Joinable | None = None, **kwargs: Any) -> JoinHook:
        """`joinable` is what stands for it in the list of `Join`, if that is another object."""
        if isinstance(self._runner, Replica):
            self._runner.averager.divides_by_all = kwargs.get("divide_by_initial_world_size", True)
        return join_hook(self if joinable is None else joinable, self._autopar_runner, divides_by_all=False)

    def register_comm_hook(self, state: object, hook: Any) -> None:
        """Torch's hooks that only average are taken. The gradients then keep their own precision."""
        if hook not in _AVERAGING:
            raise UsageError("autopar averages the gradients itself, in shards, and cannot run a communication hook")

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """A copy for averaging or evaluating: it has the same names and shards, and runs in plain PyTorch."""
        return _Copy(averaging_copy(self.module, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file gets the plain module under the name `module`, in a class that needs no process group."""
        return nn.DataParallel, (self.module, [])

    def _sync_buffers_if(self, is_due: bool, is_source: bool) -> bool:
        """As under DDP, from the first rank, or under `Join` from the last that has batches left.

        Returns whether it is still due, as this rank is alone.
        """
        world = self._autopar_runner.world
        if is_due and self.broadcast_buffers and next(self.module.buffers(), None) is not None:
            assert isinstance(self._runner, Replica) and world.control_group is not None
            if (found := meet(world, "broadcasting buffers", Errand.BOUNDARY, 0, is_source)) is None:
                return True
            last = max(ranks[-1] for ranks, is_one in found[0].spans() if is_one)
            self._runner.broadcast_buffers(last if world.control_group.mirror or found[0].differs else 0)
        return False

    def _follow(self, what: str, flag: bool) -> None:
        """Take part in what the other ranks do, on a rank that has no batches left."""
        assert isinstance(self._runner, Replica)
        if what == "forward":
            self._sync_buffers_if(flag, is_source=False)
        elif what == "backward":
            self._runner.averager.follow(is_syncing=flag)
        else:
            self._sync_buffers_if(is_due=True, is_source=flag)


class _Copy(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def averaging_copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A deep copy whose gradients are averaged, as those of a copy of DDP are. Any other copy's are each rank's own."""
    result = copy.deepcopy(module, memo)
    for x in (x for x in result.parameters() if isinstance(x, Sharded)):
        x.is_averaged = True
    return result


def refused_in(arguments: Mapping[str, Any]) -> str | None:
    """The name of an argument whose value `DistributedDataParallel` does not take, if there is one."""
    return next((name for name, allowed in _REFUSED.items() if arguments.get(name, allowed[0]) not in allowed), None)


def _check(module: nn.Module, arguments: dict[str, Any]) -> None:
    if name := refused_in(arguments):
        raise UsageError(
            f"DistributedDataParallel does not take {name}={arguments[name]!r}: each rank makes a call of its own,"
            " and only the state is sharded. See `autopar.compile`."
        )
    if getattr(module, "_ddp_params_and_buffers_to_ignore", None):
        raise UsageError("the module has tensors that DDP is to ignore, but the ranks hold one copy of each parameter")
