"""A short way through `make_fx` for the common call: an operator that only reads plain fakes which the trace knows.

It makes the node that torch would, less metadata that autopar never reads. Any other call goes torch's way.
"""

import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import (
    _ProxyTensor,
    disable_proxy_modes_tracing,
    get_proxy_mode,
    set_proxy_slot,
    track_tensor_tree,
)

from autopar._torch.fake_cache import PLAIN, call_on_fakes, detached, is_plain_fake
from autopar._torch.fakes import without_function_modes
from autopar._torch.operands import ReplacingMode

_DEVICE = torch.ops.prim.device.default
_SPECIAL = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


def make_nodes_quickly() -> None:
    """From inside a traced function, for the rest of the trace."""
    get_proxy_mode().__class__ = _QuickMode


def add_inputs(inputs: Sequence[Any]) -> None:
    """From inside a traced function that has no arguments: make these the graph's inputs."""
    tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
    with without_function_modes(), disable_proxy_modes_tracing():
        for index, x in enumerate(inputs):
            _tracked(x, fx.Proxy(tracer.create_node("placeholder", f"arg{index}_1", (), {}), tracer))


def _tracked(value: Any, proxy: fx.Proxy) -> Any:
    """`value`, as the result of the proxy's node."""
    tracer: Any = proxy.tracer
    if not is_plain_fake(value):
        return track_tensor_tree(value, proxy, constant=None, tracer=tracer)
    proxy.node.meta["val"] = detached(value)
    set_proxy_slot(value, tracer, _ProxyTensor(proxy, None))
    return value


class _Uncommon(Exception):
    pass


class _QuickMode(ReplacingMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is _DEVICE and type(args[0]) is FakeTensor and not args[0].fake_mode.in_kernel_invocation:
            return args[0].fake_device
        if _only_reads(op) and op not in self._decompositions and not torch.is_inference_mode_enabled():
            with without_function_modes():
                if given := self._arguments(args, kwargs := kwargs or {}):
                    return self._recorded(op, args, kwargs, given)
        return super().__torch_dispatch__(op, types, args, kwargs)

    @property
    def _decompositions(self) -> Container[Any]:
        """Older releases of torch keep them in a global."""
        table = vars(self).get("decomposition_table")
        return vars(proxy_tensor)["CURRENT_DECOMPOSITION_TABLE"] if table is None else table  # type: ignore[no-any-return]

    def _arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """With nodes in place of tensors. None if one is uncommon."""
        try:
            return tuple(map(self._argument, args)), {name: self._argument(x) for name, x in kwargs.items()}
        except _Uncommon:
            return None

    def _argument(self, item: Any) -> Any:
        if type(item) in PLAIN:
            return item
        if type(item) is list:
            return list(map(self._argument, item))
        slot = self.tracer.tensor_tracker.get(item) if is_plain_fake(item) else None
        if slot is None or slot.constant is not None:
            raise _Uncommon
        return slot.proxy.node

    def _recorded(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], given: Any) -> Any:
        tracer = self.tracer
        name = tracer.graph._target_to_str(op.overloadpacket.__name__)
        proxy = fx.Proxy(tracer.create_node("call_function", op, given[0], given[1], name), tracer)
        return _tracked(call_on_fakes(op, args, kwargs), proxy)


@functools.cache
def _only_reads(op: Any) -> bool:
    """Whether it becomes one node, whose results are tensors and follow from its operands' types."""
    if not isinstance(op, OpOverload) or op.namespace not in ("aten", "autopar") or op._can_decompose():
        return False
    gives_tensors = all(str(result.type) in ("Tensor", "List[Tensor]") for result in op._schema.returns)
    is_special = op._schema.is_mutable or _SPECIAL.intersection(op.tags) or op is torch.ops.aten.lift_fresh.default
    return gives_tensors and not is_special
