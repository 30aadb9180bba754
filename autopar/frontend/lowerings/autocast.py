"""CUDA autocast's policy, applied by hand, since the trace runs on CPU fakes whatever the target.

What the policy is for a function is found out from torch, by calling its operator on fake CUDA tensors.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.graph import map_leaves

_OPERATOR_OF = {
    "__matmul__": "matmul",
    "__rmatmul__": "matmul",
    "linalg_matmul": "matmul",
    "__pow__": "pow",
    "__rpow__": "pow",
    "__rdiv__": "reciprocal",
    "__rtruediv__": "reciprocal",
    "cross_entropy": "nll_loss",
    "ctc_loss": "nll_loss",
    "grid_sample": "grid_sampler",
    "interpolate": "upsample_bilinear2d",
    "normalize": "norm",
    "softmin": "softmax",
}
"""For the functions whose name is not that of the operator which decides their dtype."""
_PLACEHOLDERS = {
    "int": 1,
    "float": 1.0,
    "number": 1.0,
    "bool": False,
    "str": "",
    "List[int]": [1],
    "List[bool]": [False],
}


class Policy(Enum):
    NONE = auto()
    NARROW = auto()  # matmuls and convolutions
    FLOAT32 = auto()  # what needs range or precision
    WIDEST = auto()  # what needs its operands in one dtype


@dataclass(frozen=True)
class Autocast:
    dtype: torch.dtype | None = None
    """What matmuls compute in when the call begins; None if autocast is off."""
    cuda_policy: bool = False
    """If False, torch's own CPU autocast does the work."""
    device: str = "cpu"
    """The kind that the model finds its tensors on."""

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Set the flags of its own devices, and clear the others."""
        before = [(device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in _DEVICES]
        for device in _DEVICES:
            torch.set_autocast_enabled(device, self.dtype is not None and device in self._devices)
            torch.set_autocast_dtype(device, self.dtype or torch.get_autocast_dtype(device))
        try:
            yield
        finally:
            torch.clear_autocast_cache()
            for device, enabled, dtype in before:
                torch.set_autocast_enabled(device, enabled)
                torch.set_autocast_dtype(device, dtype)

    def current(self) -> torch.dtype | None:
        enabled = [device for device in self._devices if torch.is_autocast_enabled(device)]
        switched_off = self.dtype is not None and len(enabled) < len(self._devices)
        return torch.get_autocast_dtype(enabled[0]) if enabled and not switched_off else None

    def call(self, func: Any, args: Any, kwargs: Any, work: Callable[[Any, Any, Any], Any] | None = None) -> Any:
        """Call a torch function, or have `work` do so, under the flags as they are now."""
        is_ours = self.cuda_policy and "autocast" not in getattr(func, "__name__", "")
        if is_ours and (narrow := self.current()):
            args, kwargs = cast_arguments(func, args, kwargs, narrow)
        with _torch.without_autocast() if is_ours else contextlib.nullcontext():
            return work(func, args, kwargs) if work else func(*args, **kwargs)

    @property
    def _devices(self) -> tuple[str, ...]:
        """Those whose flags count. Under CUDA's policy on a CPU, a model may switch off either."""
        return _DEVICES if self.cuda_policy and self.device == "cpu" else (self.device,)


_DEVICES = ("cpu", "cuda")


def cast_arguments(function: Callable[..., Any], args: Any, kwargs: Any, narrow: torch.dtype) -> tuple[Any, Any]:
    policy, dtypes = policy_of(getattr(function, "__name__", "")), [narrow]
    if policy is Policy.NONE:
        return args, kwargs
    if policy is not Policy.NARROW:
        map_leaves((args, kwargs), lambda x: _is_eligible(x) and dtypes.append(x.dtype))  # type: ignore[func-returns-value]
    dtype = torch.float32 if policy is Policy.FLOAT32 else functools.reduce(torch.promote_types, dtypes)
    return map_tensors((args, kwargs), lambda x: x.to(dtype) if _is_eligible(x) else x)  # type: ignore[no-any-return]


@functools.cache
def policy_of(name: str) -> Policy:
    packet = getattr(torch.ops.aten, _OPERATOR_OF.get(name, name), None) if name else None
    overloads = [getattr(packet, x) for x in packet.overloads()] if isinstance(packet, _torch.OpOverloadPacket) else ()
    if (op := next(filter(_torch.has_cuda_autocast, overloads), None)) is None:
        return Policy.NONE
    return {torch.float16: Policy.NARROW, torch.float32: Policy.FLOAT32}.get(_first_dtype(op), Policy.WIDEST)


def _first_dtype(op: _torch.OpOverload) -> Any:
    """Under float16 autocast, the dtype of the first thing that `op` computes from bfloat16 tensors. Operators that
    promote to the widest dtype refuse that mixture."""
    seen: list[torch.dtype | None] = []

    class Spy(_torch.TorchDispatchMode):
        def __torch_dispatch__(self, inner: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if inner.is_view or inner.namespace != "aten":
                return inner(*args, **kwargs or {})
            named = _torch.named_arguments(inner, args, kwargs or {})
            first = next((x.dtype for x in named.values() if isinstance(x, Tensor)), None)
            seen.append(torch.float32 if named.get("half_to_float") else named.get("dtype") or first)
            raise StopIteration  # the made-up arguments may not suit it

    def made_up(kind: str) -> Any:
        tensor = torch.empty(2, 2, dtype=torch.bfloat16, device="cuda")
        return {"Tensor": tensor, "List[Tensor]": [tensor], "List[Optional[Tensor]]": [], **_PLACEHOLDERS}.get(kind)

    with _torch.without_dispatch_modes(), torch.no_grad(), _torch.fake_mode(), Autocast(torch.float16, True).entered():
        needed = (parameter for parameter in _torch.schema(op).arguments if not parameter.has_default_value())
        arguments = {parameter.name: made_up(str(parameter.type)) for parameter in needed}
        with Spy(), contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):  # the casts come first
            op(**arguments)
    return seen[0] if seen else None


def map_tensors(tree: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Unlike `map_leaves`, keeps tuples and sizes as they are, which indexing tells apart from lists."""
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)(map_tensors(item, function) for item in tree)
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make(map_tensors(item, function) for item in tree)
    if type(tree) is slice:
        return slice(*map_tensors((tree.start, tree.stop, tree.step), function))
    if type(tree) is dict:
        return {key: map_tensors(item, function) for key, item in tree.items()}
    return tree


def _is_eligible(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
