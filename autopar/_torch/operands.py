"""Putting fakes in place of the real tensors that reach a trace's operators by a way that no Python sees."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode, get_proxy_mode
from torch.utils._pytree import tree_map_only


def replace_real_operands(stand_in: Callable[[Tensor], Tensor]) -> None:
    """From inside a traced function, for the rest of the trace: each operator gets `stand_in(x)` for a real tensor."""
    mode: Any = get_proxy_mode()
    if not isinstance(mode, ReplacingMode):
        mode.__class__ = ReplacingMode
    mode.stand_in = stand_in


class ReplacingMode(ProxyTorchDispatchMode):
    stand_in: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or each operator would pay for leaving Dynamo, which is not running

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if self.stand_in and _has_real((args, tuple((kwargs or {}).values()))):
            args, kwargs = tree_map_only(_is_real, self.stand_in, (args, kwargs))
        return super().__torch_dispatch__(op, types, args, kwargs)


def _is_real(item: Any) -> bool:
    return isinstance(item, Tensor) and not isinstance(item, FakeTensor)


def _has_real(item: Any) -> bool:
    return any(map(_has_real, item)) if isinstance(item, list | tuple) else _is_real(item)
