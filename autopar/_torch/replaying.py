"""Traced nodes that are made by hand, at a small part of what an operator costs under `make_fx`."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import _ProxyTensor, get_proxy_mode, get_proxy_slot, set_proxy_slot
from torch.utils._mode_utils import no_dispatch

from autopar._torch.fakes import FakeMaker


class GraphBuilder:
    """Adds nodes to the graph that `make_fx` is tracing."""

    def __init__(self) -> None:
        self._tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]

    def fake_maker(self) -> FakeMaker:
        return FakeMaker.of(torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE))

    def last_node(self) -> fx.Node:
        return self._tracer.graph._root.prev  # type: ignore[no-any-return]

    def node_of(self, x: Tensor) -> fx.Node | None:
        """None unless it is a fake that the trace knows."""
        slot = get_proxy_slot(x, self._tracer, None)
        return slot.proxy.node if slot is not None and isinstance(x, FakeTensor) else None

    def known_values(self, x: Any) -> list[str]:
        """Torch follows the values of tiny tensors that come from `torch.tensor`, for fakes and for nodes."""
        constants = (x.constant, get_proxy_slot(x, self._tracer).constant)
        with no_dispatch():
            return [repr(None if constant is None else constant.tolist()) for constant in constants]

    def add(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        return self._tracer.create_node("call_function", function, args, {})  # type: ignore[no-any-return]

    def bind(self, x: Tensor, node: fx.Node) -> None:
        """From now on, an operator on `x` reads `node`."""
        set_proxy_slot(x, self._tracer, _ProxyTensor(fx.Proxy(node, self._tracer), None))


def insert_before(anchor: fx.Node, name: str, op: str, target: Any, args: Any, kwargs: Any) -> fx.Node:
    """A new node, in a third of the time of `Graph.create_node`. The name must be unique already."""
    graph = anchor.graph
    node = fx.Node(graph, name, op, target, args, kwargs)
    anchor.prepend(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node


def has_saved_tensors_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None  # type: ignore[attr-defined]


def surrounding_code() -> list[Any]:
    """The torch function modes and the hooks on saved tensors that are in force."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[attr-defined]
    return [*torch.overrides._get_current_function_mode_stack(), *(hooks or ())]


def dispatch_modes() -> list[Any]:
    """Those that are in force."""
    return torch.utils._python_dispatch._get_current_dispatch_mode_stack()


@contextlib.contextmanager
def without_saved_tensors_hooks() -> Iterator[None]:
    engine: Any = torch._C._autograd
    with contextlib.ExitStack() as stack:
        while hooks := engine._top_saved_tensors_default_hooks(True):
            engine._pop_saved_tensors_default_hooks()
            stack.callback(engine._push_saved_tensors_default_hooks, *hooks)
        yield


def ambient_state() -> Hashable:
    """What an operator's trace depends on besides its arguments. None under hooks or transforms, which run any code."""
    if has_saved_tensors_hooks():
        return None
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return None
    if torch._C._len_torch_dispatch_stack() != 2 or get_proxy_mode() is None:  # fakes and proxies, and no other mode
        return None
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        torch.get_autocast_dtype("cpu"),
        torch.get_autocast_dtype("cuda"),
    )
